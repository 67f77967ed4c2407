//! The `oarlock` command: arguments in, terminal output and an exit status out.

mod among;
mod batch;
pub mod config;
mod get;
mod launch;
mod logs;
mod lookup;
mod ls;
mod metrics;
mod models;
mod run;
pub mod scale;
mod show;
mod stacks;
mod steer;
mod ui;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
pub use oarlock_backends::kubernetes::yaml;
use oarlock_types::{Installation, Signal};

use crate::run::ForPython;

#[derive(Parser)]
#[command(name = "oarlock", bin_name = "oarlock", version)]
#[command(about = "Runs Python training as a gang of processes, and keeps it training through failures")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a workflow or a task
    Run(run::RunArgs),
    /// Run a script on several ranks, in place of torchrun
    Launch(Box<launch::Args>),
    /// List runs, newest first
    Ls(ls::Args),
    /// Describe a run or a job: its result, why it missed the cache, and why it failed
    Show(lookup::Query),
    /// Print what a run's ranks wrote
    Logs(logs::Args),
    /// Print a run's metrics as CSV, or write them for TensorBoard
    Metrics(metrics::Args),
    /// List, describe, fetch or remove saved models
    Models(models::Args),
    /// Serve the web page of runs and models
    Ui(ui::Args),
    /// Print where each rank of a running job is, with identical stacks grouped
    Stacks(lookup::Query),
    /// Copy a result with its files and arrays, or the weights of a checkpoint, into a directory
    Get(get::Args),
    /// Wait for a run to end, and give its result
    Wait(lookup::Query),
    /// Stop a run or a job
    Cancel(lookup::Query),
    /// Go on with a run, with today's code and without repeating what it finished
    Resume(run::ResumeArgs),
    /// Remove runs or jobs that have ended
    Rm(steer::RmArgs),
    /// Free the data that no run, cached result or model needs
    Gc(steer::GcArgs),
    /// Run a task at several numbers of nodes, and give its speed-up as a table, a CSV file and a plot
    Scale(scale::Args),
    /// Check a profile with a tiny job, and say how to mend what is wrong
    Doctor(run::DoctorArgs),
    /// Export a workflow as a graph or a Kubeflow pipeline, or a task as a Kubeflow job
    Compile(run::CompileArgs),
    /// The first process of a pod. Its manifest starts it.
    #[command(hide = true)]
    Pod(batch::PodArgs),
    /// The steward of a Slurm job. Its batch script starts it.
    #[command(hide = true)]
    Batch(batch::Args),
    /// One node of a cluster's job. Its steward starts it.
    #[command(hide = true)]
    Node,
    /// Runs nodes of jobs. A driver starts it.
    #[command(hide = true)]
    Agent { control: RawFd, output: RawFd, deposit: RawFd, withdraw: RawFd, scratch: PathBuf },
    /// The driver of a Python process's tasks. The SDK starts it.
    #[command(hide = true)]
    Drive {
        lifeline: RawFd,
        own_output: Option<RawFd>,
        #[arg(long)]
        within: Option<PathBuf>,
    },
}

/// What follows when `main` returns.
pub enum Next {
    Exit(i32),
    /// JSON for `oarlock._command`.
    Python(String),
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] oarlock_store::Error),
    #[error(transparent)]
    Driver(#[from] oarlock_driver::Error),
    #[error("{0}")]
    Usage(String),
}

/// Every way in which the command ends.
#[derive(Clone, Copy)]
enum Ending {
    Success,
    FailedRun,
    WrongCall,
    Signalled(Signal),
    OfPod(i32),
}

impl Ending {
    fn exit(self) -> Next {
        Next::Exit(match self {
            Self::Success => 0,
            Self::FailedRun => 1,
            Self::WrongCall => 2,
            Self::Signalled(signal) => 128 + signal.0,
            Self::OfPod(status) => status,
        })
    }
}

/// Runs the command in `args`, whose first item is the program's name.
pub fn main(args: Vec<OsString>, installation: Installation) -> Next {
    let parsed = among::parse(Cli::command(), &args)
        .and_then(|(matches, late)| Ok((Cli::from_arg_matches(&matches)?.command, late)));
    // What runs in each of a thousand jobs must not ask the controller about them all.
    if !matches!(parsed, Ok((Command::Batch(_) | Command::Pod(_) | Command::Node | Command::Agent { .. }, _)))
    {
        oarlock_store::consult(&oarlock_backends::Schedulers);
    }
    let next = match parsed {
        Ok((Command::Run(args), late)) => ForPython::Run(args).next(late),
        Ok((Command::Scale(args), late)) => {
            args.with_cases().and_then(|args| ForPython::Scale(args).next(late))
        }
        Ok((Command::Compile(args), late)) => ForPython::Compile(args).next(late),
        Ok((Command::Doctor(args), late)) => ForPython::Doctor(args).next(late),
        Ok((Command::Resume(args), late)) => {
            args.drop_checkpoints().and_then(|()| ForPython::Resume(args.where_it_ran()).next(late))
        }
        Ok((command, _)) => run(command, &args, installation).map(Ending::exit),
        Err(error)
            if error.use_stderr()
                && error.kind() != clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            Err(Error::Usage(one_line(&error)))
        }
        Err(help) => help
            .print()
            .map(|()| if help.use_stderr() { Ending::WrongCall } else { Ending::Success }.exit())
            .map_err(Error::from),
    };
    next.unwrap_or_else(|error| match error {
        // The reader has seen enough, as with `| head`.
        Error::Io(error) | Error::Store(oarlock_store::Error::Io(error))
            if error.kind() == io::ErrorKind::BrokenPipe =>
        {
            Ending::Success.exit()
        }
        error => {
            print_error(&error.to_string());
            Ending::WrongCall.exit()
        }
    })
}

fn run(command: Command, line: &[OsString], installation: Installation) -> Result<Ending, Error> {
    oarlock_os::take_over_from_python();
    match command {
        Command::Launch(args) => return launch::run(*args, line, installation),
        Command::Batch(args) => return batch::run(args),
        Command::Pod(args) => return batch::pod(args, installation),
        Command::Node => batch::node(installation)?,
        Command::Wait(args) => return steer::wait(&args),
        Command::Ls(args) => ls::run(&args)?,
        Command::Show(args) => show::run(&args)?,
        Command::Logs(args) => logs::run(&args)?,
        Command::Metrics(args) => metrics::run(&args)?,
        Command::Models(args) => models::run(&args)?,
        Command::Ui(args) => ui::run(&args)?,
        Command::Stacks(args) => stacks::run(&args)?,
        Command::Get(args) => get::run(&args)?,
        Command::Cancel(args) => steer::cancel(&args)?,
        Command::Rm(args) => steer::rm(&args)?,
        Command::Gc(args) => steer::gc(&args)?,
        Command::Agent { control, output, deposit, withdraw, scratch } => {
            oarlock_os::name_process(c"oarlock-agent");
            let lifelines = [passed(deposit)?, passed(withdraw)?];
            oarlock_agent::run(
                oarlock_agent::DriverFds { control: passed(control)?, output: passed(output)?, lifelines },
                &scratch,
            )?;
        }
        Command::Drive { lifeline, own_output, within } => {
            oarlock_os::name_process(c"oarlock-driver");
            oarlock_driver::session::serve(
                passed(lifeline)?,
                own_output.map(passed).transpose()?,
                within,
                installation,
            )?;
        }
        Command::Run(_)
        | Command::Resume(_)
        | Command::Scale(_)
        | Command::Doctor(_)
        | Command::Compile(_) => {
            unreachable!("Python runs these")
        }
    }
    Ok(Ending::Success)
}

fn passed(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the parent opened each of these for this process, and names each once.
    unsafe { oarlock_os::inherited(fd) }
}

/// clap's message and its tip, without the usage summary.
fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let parts =
        text.split("\n\n").take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let parts: Vec<_> = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    parts.join("; ").trim_start_matches("error: ").into()
}

fn print_error(message: &str) {
    writeln!(io::stderr(), "error: {message}").ok();
}

/// Names and messages come from users' programs, and must not steer the reader's terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
