//! The `oarlock` command: arguments in, terminal output and an exit status out.

mod launch;
mod logs;
mod runs;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};

use clap::{Parser, Subcommand};
use oarlock_types::{Installation, Signal};

#[derive(Parser)]
#[command(name = "oarlock", bin_name = "oarlock", version)]
#[command(about = "Runs Python training as a gang of processes, and keeps it training through failures")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script on several ranks, in place of torchrun
    Launch(Box<launch::Args>),
    /// List runs, newest first
    Ls(runs::LsArgs),
    /// Describe a run: its attempts, how its ranks started, and why it failed
    Show(runs::ShowArgs),
    /// Print what a run's ranks wrote
    Logs(logs::Args),
    /// One node of a job. A driver starts it.
    #[command(hide = true)]
    Agent { control: RawFd, output: RawFd, deposit: RawFd, withdraw: RawFd },
    /// The driver of one task's job. The SDK starts it.
    #[command(hide = true)]
    Drive { socket: RawFd, call: RawFd, answer: RawFd },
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
}

impl Ending {
    fn status(self) -> i32 {
        match self {
            Self::Success => 0,
            Self::FailedRun => 1,
            Self::WrongCall => 2,
            Self::Signalled(signal) => 128 + signal.0,
        }
    }
}

/// Runs the command in `args`, whose first item is the program's name, and returns the exit status.
pub fn main(args: Vec<OsString>, installation: Installation) -> i32 {
    oarlock_os::take_over_from_python();
    let ending = match Cli::try_parse_from(args) {
        Ok(cli) => run(cli.command, installation),
        Err(error)
            if error.use_stderr()
                && error.kind() != clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            Err(Error::Usage(one_line(&error)))
        }
        Err(help) => help
            .print()
            .map(|()| if help.use_stderr() { Ending::WrongCall } else { Ending::Success })
            .map_err(Error::from),
    };
    let ending = ending.unwrap_or_else(|error| match error {
        // The reader has seen enough, as with `| head`.
        Error::Io(error) | Error::Store(oarlock_store::Error::Io(error))
            if error.kind() == io::ErrorKind::BrokenPipe =>
        {
            Ending::Success
        }
        error => {
            print_error(&error.to_string());
            Ending::WrongCall
        }
    });
    ending.status()
}

fn run(command: Command, installation: Installation) -> Result<Ending, Error> {
    match command {
        Command::Launch(args) => return launch::run(*args, installation),
        Command::Ls(args) => runs::ls(&args)?,
        Command::Show(args) => runs::show(&args)?,
        Command::Logs(args) => logs::run(&args)?,
        Command::Agent { control, output, deposit, withdraw } => {
            oarlock_os::name_process(c"oarlock-agent");
            let lifelines = [passed(deposit)?, passed(withdraw)?];
            oarlock_agent::run(oarlock_agent::DriverFds {
                control: passed(control)?,
                output: passed(output)?,
                lifelines,
            })?;
        }
        Command::Drive { socket, call, answer } => {
            oarlock_os::name_process(c"oarlock-driver");
            let (call, answer) = (passed(call)?.into(), passed(answer)?.into());
            oarlock_driver::task::drive(
                oarlock_driver::task::Caller { socket: passed(socket)?, call, answer },
                installation,
            )?;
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
