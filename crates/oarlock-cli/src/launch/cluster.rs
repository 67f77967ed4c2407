//! `oarlock launch` and clusters: as a task of the user's `srun`, as the submitter, and on the nodes.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use clap::Parser;
use oarlock_backends::slurm::Step;
use oarlock_driver::Job;
use oarlock_driver::cluster::{self, Launch, Venue};
use oarlock_driver::steward::slurm::Duty;
use oarlock_os::variable;
use oarlock_store::Store;
use oarlock_types::{Installation, Location, counted, variables};

use super::values::Procs;
use super::{Args, conclude, job, nodes, refuse};
use crate::{Cli, Command, Ending, Error, one_line};

impl Args {
    /// The user has said where the nodes meet.
    pub(super) fn is_wired(&self) -> bool {
        self.rdzv_endpoint.as_ref().is_some_and(|endpoint| !endpoint.is_empty())
            || self.master_port.is_some()
            || self.master_addr != "127.0.0.1"
    }

    /// Slurm numbers the nodes, and any range of them will do.
    fn unwired(self) -> Self {
        Self { rdzv_backend: "c10d".into(), rdzv_endpoint: None, ..self }
    }
}

/// `None` unless this launcher is one of an `srun`'s, and is to find the others by that.
pub(super) fn in_step(
    args: &Args,
    location: &Location,
    installation: &Installation,
) -> Result<Option<Job>, Error> {
    let is_alone = args.standalone || args.nnodes == Some((1, 1));
    let Some(step) = Step::of_launchers().filter(|step| step.tasks > 1 && !is_alone && !args.is_wired())
    else {
        return Ok(None);
    };
    let (tasks, range) = (step.tasks, args.nnodes.unwrap_or((step.tasks, step.tasks)));
    if tasks > step.nodes {
        let nodes = counted(step.nodes, "node");
        return refuse(format!(
            "srun has started {tasks} launchers on {nodes}; give it --ntasks-per-node=1, and Oarlock --nproc-per-node"
        ));
    } else if !(range.0..=range.1).contains(&tasks) {
        return refuse(format!(
            "srun has started {tasks} nodes, which --nnodes does not allow; leave that flag out"
        ));
    }
    let mut job =
        job(&Args { nnodes: Some((range.0, tasks)), ..args.clone() }.unwired(), None, installation)?;
    let secret =
        Store::create(location.clone())?.secret()? + &variable(variables::SECRET).unwrap_or_default();
    cluster::meeting(&mut job, &step, &secret);
    Ok(Some(job))
}

/// The command line, less what only concerns its submission.
fn for_nodes(args: &Args, line: &[OsString]) -> Vec<OsString> {
    let (mut options, mut kept) = (line[2..line.len() - args.command.len()].iter(), Vec::new());
    while let Some(word) = options.next() {
        let text = word.to_string_lossy();
        let abbreviates = |flag: &str| text.len() > 3 && flag.starts_with(&*text);
        if text == "--on" {
            options.next();
        } else if !(text.starts_with("--on=") || abbreviates("--dry-run") || abbreviates("--detach")) {
            kept.push(word.clone());
        }
    }
    [kept, args.command.clone()].concat()
}

pub(super) fn submit(
    args: Args,
    line: &[OsString],
    venue: Venue,
    location: Location,
    installation: Installation,
) -> Result<Ending, Error> {
    let mut words = for_nodes(&args, line);
    let mut args = args.unwired();
    if let Some(grace) = venue.grace().filter(|_| args.shutdown_timeout.is_none()) {
        args.shutdown_timeout = Some(grace);
        words.insert(0, format!("--shutdown-timeout={}", grace.as_secs_f64()).into());
    }
    let held = venue
        .allocation()
        .filter(|_| !args.standalone)
        .map(|allocation| (allocation.nodes, allocation.nodes));
    args.nnodes = args.nnodes.or(held);
    // Each node counts its own. This number only sets how many CPUs are asked for.
    if !matches!(args.nproc_per_node, Procs::Count(_)) {
        args.nproc_per_node = Procs::Count(venue.gpus().unwrap_or(1).max(1));
    }
    let is_unseen = (venue.has_own_programs() && (args.module || args.no_python)).then(PathBuf::new);
    let launch = Launch {
        spec: job(&args, is_unseen, &installation)?.spec,
        venue,
        args: words,
        location,
        installation,
    };
    if args.dry_run {
        return Ok(std::io::stdout().write_all(launch.preview()?.as_bytes()).map(|()| Ending::Success)?);
    }
    Ok(cluster::launch(launch, args.detach)?.map_or(Ending::Success, conclude))
}

fn parse(words: Vec<OsString>) -> Result<Args, Error> {
    match Cli::try_parse_from(["oarlock".into(), "launch".into()].into_iter().chain(words))
        .map(|cli| cli.command)
    {
        Ok(Command::Launch(args)) => Ok(args.unwired()),
        Ok(_) => unreachable!("the line begins with launch"),
        Err(error) => refuse(one_line(&error)),
    }
}

pub(crate) fn duty(words: Vec<OsString>) -> Result<Duty, Error> {
    let args = parse(words.clone())?;
    let name = args.command.first().map(|script| script.display().to_string()).unwrap_or_default();
    Ok(Duty::Launch { name, policy: Box::new(nodes(&args)?.0), args: words })
}

pub(crate) fn of_node(
    words: Vec<OsString>,
    sources: Option<PathBuf>,
    installation: &Installation,
) -> Result<Job, Error> {
    let mut args = parse(words)?;
    // Where a cluster does not bind tasks to CPUs, a process sees all of its machine's.
    let has_gpus = || super::ranks_per_node(Procs::Gpu).is_ok() || oarlock_os::gpus::has_uncounted();
    let counts_cpus = matches!(args.nproc_per_node, Procs::Cpu)
        || (matches!(args.nproc_per_node, Procs::Auto) && !has_gpus());
    if let Some(cpus) = Step::here()
        .and_then(|step| step.cpus)
        .or_else(|| variable(variables::POD_CPUS)?.parse().ok())
        .filter(|_| counts_cpus)
    {
        args.nproc_per_node = Procs::Count(cpus);
    }
    job(&args, sources, installation)
}
