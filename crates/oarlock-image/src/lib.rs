//! What a pod runs: container images, built with no daemon, and the project's files.

mod apt;
mod build;
mod layer;
mod packages;
mod registry;
pub mod source;

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use oarlock_types::lines::last_lines;

pub use build::Builder;
pub use registry::{check_push, pin};

/// The error of a program that has failed holds the end of what it printed.
fn run(command: &mut Command) -> io::Result<()> {
    let output = command.stdin(Stdio::null()).output()?;
    if output.status.success() {
        return Ok(());
    }
    let printed = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
    let program = Path::new(command.get_program()).file_name().unwrap_or_default().display();
    Err(io::Error::other(format!("{program} failed:\n{}", last_lines(&printed, 30))))
}
