//! `oarlock launch`: turns a torchrun command line into a job.

mod args;
mod cluster;
mod detach;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use clap::CommandFactory;
use oarlock_driver::cluster::Venue;
use oarlock_driver::{Job, Launched, Nodes};
use oarlock_os::{gpus, variable};
use oarlock_types::{
    Gang, Installation, JobSpec, Outcome, OutputSpec, Policy, Program, Rendezvous, Terminal, TorchSpec,
    counted, duration, variables,
};

pub(crate) use self::args::Args;
pub(crate) use self::cluster::{duty, of_node};
use self::values::Procs;
use crate::{Ending, Error, print_error, printable};

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;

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

/// The job's name and its program.
fn program(args: &Args, is_here: bool, installation: &Installation) -> Result<(String, Program), Error> {
    let Some((target, rest)) = args.command.split_first() else { return refuse("name the script to run") };
    // As in torchrun, whose parser takes a `--` right after the script for its own.
    let rest = rest.strip_prefix(&["--".into()]).unwrap_or(rest).to_vec();
    let name = target.to_string_lossy().into_owned();
    let (module, no_python) =
        (args.module && !args.foreign.run_path, args.no_python && !args.foreign.run_path);
    if module && no_python {
        return refuse("--module and --no-python cannot be used together");
    }
    if is_here
        && !module
        && !no_python
        && let Err(error) = std::fs::File::open(target)
    {
        return refuse(format!("cannot open the script {name}: {error}"));
    }
    let program = match std::env::var_os("PYTHON_EXEC").filter(|_| !args.foreign.run_path) {
        _ if no_python => Program::Command { program: target.clone(), args: rest },
        Some(python) => {
            let flags = ["-u", "-m"].into_iter().take(1 + usize::from(module)).map(OsString::from);
            Program::Command { program: python, args: flags.chain([target.clone()]).chain(rest).collect() }
        }
        None if module && is_here && is_missing(&name, installation)? => {
            return refuse(format!("there is no module named {name}"));
        }
        None if module => Program::Module { name: name.clone(), args: rest },
        None => Program::Script { path: target.clone(), args: rest },
    };
    if let Program::Command { program, .. } = &program
        && is_here
        && which::which(program).is_err()
    {
        let cause = if Path::new(program).exists() {
            "it is neither executable nor on PATH"
        } else {
            "no such program"
        };
        return refuse(format!("cannot run {}: {cause}", program.display()));
    }
    Ok((name, program))
}

/// Asks only for the top-level package, since finding a submodule would run that package's code.
fn is_missing(module: &str, installation: &Installation) -> Result<bool, Error> {
    const MISSING: i32 = 3;
    let find =
        format!("import sys, importlib.util as u; sys.exit(0 if u.find_spec(sys.argv[1]) else {MISSING})");
    let package = module.split('.').next().unwrap_or(module);
    let asked = std::process::Command::new(&installation.python).args(["-c", &find, package]).output()?;
    Ok(asked.status.code() == Some(MISSING))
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

/// The policy, this node's place, and the `TORCHELASTIC_RUN_ID` that the user chose.
fn nodes(args: &Args) -> Result<(Policy, Nodes, Option<String>), Error> {
    let conf = args.rdzv_conf.clone().unwrap_or_default();
    let endpoint = args.rdzv_endpoint.as_deref().filter(|endpoint| !endpoint.trim().is_empty());
    let is_static = match args.rdzv_backend.as_str() {
        _ if args.standalone => false,
        "static" => true,
        "c10d" => false,
        other => return refuse(format!("--rdzv-backend {other} is not supported; use c10d or static")),
    };
    let (min_nodes, max_nodes) = match args.nnodes.unwrap_or((1, 1)) {
        (1, _) if args.standalone => (1, 1),
        (min, _) if args.standalone => {
            return refuse(format!("--standalone is one node, but --nnodes asks for {min}"));
        }
        (_, max) if is_static => (max, max),
        range => range,
    };
    let defaults = Policy::of_size(max_nodes);
    let torchruns_grace =
        variable("TORCH_ELASTIC_SHUTDOWN_TIMEOUT").map(|text| duration::parse(&text)).transpose();
    let torchruns_grace =
        torchruns_grace.or_else(|error| refuse(format!("TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}")))?;
    let policy = Policy {
        min_nodes,
        retries: args.max_restarts,
        stall_timeout: args.stall_timeout,
        silence: conf.silence(),
        is_contested: max_nodes > 1 && (min_nodes < max_nodes || args.max_restarts > 0),
        grace: args.shutdown_timeout.or(torchruns_grace).unwrap_or(defaults.grace),
        join_timeout: conf.join_timeout.unwrap_or(defaults.join_timeout),
        last_call: conf.last_call.unwrap_or(defaults.last_call),
        ..defaults
    };

    let alone = max_nodes == 1;
    if args.standalone || (is_static && alone && endpoint.is_none() && args.master_port.is_none()) {
        let rendezvous = Rendezvous::private(oarlock_os::new_secret()?);
        return Ok((policy, Nodes::One { rendezvous, node_rank: None }, None));
    }
    if is_static && args.node_rank >= max_nodes {
        return refuse(format!(
            "--node-rank {} is outside --nnodes {max_nodes}; nodes count from 0",
            args.node_rank
        ));
    }
    let parsed = |flag, text| values::endpoint(text).or_else(|error| refuse(format!("{flag}: {error}")));
    let (host, port) = match endpoint {
        None if is_static => {
            (parsed("--master-addr", &args.master_addr)?.0, args.master_port.unwrap_or(STATIC_PORT))
        }
        _ => match parsed("--rdzv-endpoint", endpoint.unwrap_or("localhost"))? {
            (host, Some(port)) => (host, port),
            (_, None) if is_static => return refuse("--rdzv-endpoint needs a port with the static backend"),
            (host, None) => (host, if alone { 0 } else { C10D_PORT }),
        },
    };
    if port == 0 && !alone {
        return refuse("port 0 picks a free port, which the other nodes cannot know; name one");
    }
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let rendezvous = Rendezvous {
        host,
        port,
        spare_ports: 0,
        coordinates: if is_static {
            Some(args.node_rank == 0)
        } else {
            alone.then_some(true).or(conf.is_host)
        },
        public: !alone && !is_loopback,
        secret: format!("{}\0{}", args.rdzv_id, variable(variables::SECRET).unwrap_or_default()),
    };
    Ok((
        policy,
        Nodes::One { rendezvous, node_rank: is_static.then_some(args.node_rank) },
        Some(args.rdzv_id.clone()),
    ))
}

fn output(args: &Args) -> Result<OutputSpec, Error> {
    let log_dir =
        args.log_dir.as_ref().filter(|dir| !["", "/dev/null"].iter().any(|none| *dir == Path::new(none)));
    if let Some(Err(error)) = log_dir.map(fs_err::create_dir_all) {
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
