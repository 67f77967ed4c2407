//! `oarlock batch`, `pod` and `node`, which clusters run.

use std::ffi::OsString;
use std::path::PathBuf;

use oarlock_driver::steward::pod;
use oarlock_driver::steward::slurm::{self as steward, Duty, Orders};
use oarlock_store::{Profile, Run};
use oarlock_types::{Installation, RunId};

use crate::{Ending, Error, launch};

fn run_id(name: &str) -> Result<RunId, &'static str> {
    Run::parse_name(name).ok_or("not a run's name")
}

#[derive(clap::Args)]
pub(crate) struct PodArgs {
    #[arg(long, value_parser = run_id)]
    run: RunId,
    #[arg(long)]
    job: String,
    #[arg(long, default_value_t = 0)]
    first_node: u32,
    #[arg(long)]
    export: bool,
    #[arg(long)]
    endpoint: Option<String>,
    #[arg(long)]
    region: Option<String>,
}

pub(crate) fn pod(args: PodArgs, installation: Installation) -> Result<Ending, Error> {
    let PodArgs { run, job, first_node, export, endpoint, region } = args;
    let orders = pod::Orders { run, job, first_node, is_export: export, endpoint, region };
    Ok(Ending::OfPod(pod::serve(orders, installation)?))
}

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(long, value_parser = run_id)]
    run: Option<RunId>,
    #[arg(long)]
    within: bool,
    #[arg(long, default_value_t = 2)]
    idle_requeues: u32,
    #[arg(long, num_args = 1.., allow_hyphen_values = true, value_terminator = ";")]
    each_node: Vec<OsString>,
    #[arg(long)]
    tasks: Option<PathBuf>,
    /// The Python that resumes the run
    #[arg(long, requires = "run")]
    drive: Option<PathBuf>,
    #[arg(last = true)]
    launch: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<Ending, Error> {
    // The script names the store, so an edit to the settings cannot harm a job that is queued.
    let location = Profile::default().location()?;
    if let Some((python, run)) = args.drive.zip(args.run.clone()) {
        return Ok(if steward::drive(location, run, &python)? { Ending::Success } else { Ending::FailedRun });
    }
    let duty = args.tasks.map_or_else(
        || launch::duty(args.launch.into_iter().skip(1).collect()),
        |file| Ok(Duty::Tasks(file)),
    )?;
    let orders = Orders {
        location,
        run: args.run,
        is_within: args.within,
        idle_requeues: args.idle_requeues,
        each_node: args.each_node,
    };
    Ok(steward::serve(orders, duty)?.map_or(Ending::Success, launch::conclude))
}

pub(crate) fn node(installation: Installation) -> Result<(), Error> {
    oarlock_driver::cluster::serve(installation.clone(), |args, sources| {
        launch::of_node(args, sources, &installation)
    })
}
