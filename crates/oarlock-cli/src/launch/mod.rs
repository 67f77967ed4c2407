//! `oarlock launch`: turns a torchrun command line into a job.

mod args;
mod cluster;
mod detach;
mod nodes;
mod program;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::CommandFactory;
use oarlock_driver::cluster::Venue;
use oarlock_driver::{Job, Launched};
use oarlock_os::{gpus, variable};
use oarlock_types::{
    Gang, Installation, JobSpec, Outcome, OutputSpec, Terminal, TorchSpec, counted, variables,
};

pub(crate) use self::args::Args;
pub(crate) use self::cluster::{duty, of_node};
use self::nodes::nodes;
use self::program::program;
use self::values::Procs;
use crate::{Ending, Error, print_error, printable};

pub(crate) fn run(args: Args, line: &[OsString], installation: Installation) -> Result<Ending, Error> {
    if let Some(shell) = args.print_completion {
        clap_complete::generate(shell, &mut crate::Cli::command(), "oarlock", &mut std::io::stdout());
        return Ok(Ending::Success);
    }
    let profile = oarlock_store::profile(args.on.as_deref())?;
    let location = profile.location()?;
    let job = match (cluster::in_step(&args, &location, &installation)?, Venue::of(&profile)) {
        (Some(job), _) => job,
        // A launcher that is told where to meet is a node already, and so is each of an `srun`'s.
        (None, Some(venue))
            if venue.allocation().is_none_or(|held| !args.is_wired() && !held.is_divided()) =>
        {
            return cluster::submit(args, line, venue, location, installation);
        }
        _ => job(&args, None, &installation)?,
    };
    let is_detached = args.detach && variable(variables::DETACHED).is_some();
    if args.dry_run {
        oarlock_driver::check(&job)?;
        let JobSpec { name, ranks_per_node, policy, .. } = &job.spec;
        let size = format!("{} of {}", counted(policy.max_nodes, "node"), counted(*ranks_per_node, "rank"));
        let restarts = counted(policy.retries, "restart");
        writeln!(
            std::io::stdout(),
            "would run {name} on {size}, with up to {restarts}, recorded in {}",
            location.place
        )?;
        return Ok(Ending::Success);
    } else if args.detach && !is_detached {
        return detach::detach(line, &installation);
    }
    Ok(conclude(oarlock_driver::launch(job, location, installation, is_detached)?))
}

pub(crate) fn conclude(finished: Launched) -> Ending {
    finished.report.as_ref().inspect(|report| print_error(&printable(report)));
    match finished.outcome {
        Outcome::Cancelled { .. } if finished.report.is_some() => Ending::FailedRun,
        Outcome::Succeeded { .. } => Ending::Success,
        Outcome::Failed { .. } => Ending::FailedRun,
        Outcome::Cancelled { signal } => Ending::Signalled(signal),
    }
}

fn refuse<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::Usage(message.into()))
}

/// With `sources`, the program need not be on this machine's disk.
fn job(args: &Args, sources: Option<PathBuf>, installation: &Installation) -> Result<Job, Error> {
    let foreign = &args.foreign;
    if foreign.numa_binding.is_some() {
        return refuse("--numa-binding is not supported; run the script under numactl with --no-python");
    }
    if let Some(name) = foreign.logs_specs.as_ref().filter(|name| *name != "default") {
        return refuse(format!(
            "--logs-specs {name} is not supported, since torchrun's plug-ins do not run here"
        ));
    }
    if let Some(name) =
        foreign.event_log_handler.as_ref().filter(|name| !["null", "console"].contains(&name.as_str()))
    {
        return refuse(format!(
            "--event-log-handler {name} is not supported; `oarlock show --json` has the events"
        ));
    }
    let (name, program) = program(args, sources.is_none(), installation)?;
    let (policy, nodes, rendezvous_id) = nodes(args)?;
    let spec = JobSpec {
        name,
        program,
        gang: Some(Gang::Torch(TorchSpec {
            role: args.role.clone(),
            rendezvous_id,
            virtual_local_rank: args.virtual_local_rank,
            horovod: args.horovod,
        })),
        ranks_per_node: ranks_per_node(args.nproc_per_node)?,
        policy,
        env: Default::default(),
        fork: !args.no_fork,
        stop_signals: args.signals_to_handle.clone(),
        output: output(args)?,
        sources,
    };
    Ok(Job { spec, nodes, share_gpus: args.share_gpus && !args.virtual_local_rank })
}

fn ranks_per_node(procs: Procs) -> Result<u32, Error> {
    let gpus = || gpus::granted_here().len() as u32;
    match procs {
        Procs::Count(count) => Ok(count),
        Procs::Gpu | Procs::Auto if gpus() > 0 => Ok(gpus()),
        Procs::Gpu | Procs::Auto if gpus::has_uncounted() => {
            refuse("--nproc-per-node cannot count this kind of GPU; give a number")
        }
        Procs::Gpu => refuse("--nproc-per-node gpu found no GPU"),
        Procs::Cpu | Procs::Auto => Ok(oarlock_os::cpus()?),
    }
}

fn output(args: &Args) -> Result<OutputSpec, Error> {
    let log_dir =
        args.log_dir.as_ref().filter(|dir| !["", "/dev/null"].iter().any(|none| *dir == Path::new(none)));
    if let Some(Err(error)) = log_dir.filter(|_| !args.dry_run).map(fs_err::create_dir_all) {
        return refuse(format!("--log-dir: {error}"));
    }
    let template = args.log_line_prefix_template.clone().filter(|template| !template.is_empty());
    let filters = [&args.duplicate_stdout_filters, &args.duplicate_stderr_filters];
    Ok(OutputSpec {
        ranks: oarlock_driver::shown_ranks(None)?,
        local_ranks: args.local_ranks_filter.clone().filter(|ranks| !ranks.is_empty()),
        redirects: args.redirects.clone().unwrap_or_default(),
        tee: args.tee.clone().unwrap_or_default(),
        prefix_template: template.or_else(|| variable("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")),
        label: None,
        log_dir: log_dir.map(std::path::absolute).transpose()?,
        duplicate_filters: filters.map(|words| words.as_deref().map(values::words).unwrap_or_default()),
        terminal: Terminal::default(),
    })
}
