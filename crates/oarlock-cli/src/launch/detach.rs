//! `launch --detach`.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use oarlock_types::{Installation, variables};

use crate::{Ending, Error};

/// Runs the same command line in a session of its own, and stays until that has a run or has failed.
pub(super) fn detach(line: &[OsString], installation: &Installation) -> Result<Ending, Error> {
    let mut command = Command::new(&installation.python);
    command.args(installation.engine_args()).args(&line[1..]);
    command.env(variables::DETACHED, "1").stdin(Stdio::null()).stdout(Stdio::piped());
    // SAFETY: `setsid` is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let (mut launcher, mut id) = (command.spawn()?, String::new());
    launcher.stdout.take().map(|output| BufReader::new(output).read_line(&mut id)).transpose()?;
    if id.is_empty() {
        return Ok(if launcher.wait()?.code() == Some(1) { Ending::FailedRun } else { Ending::WrongCall });
    }
    io::stdout().write_all(id.as_bytes())?;
    Ok(Ending::Success)
}
