//! What each rank is to run, and whether that is there.

use std::ffi::OsString;
use std::path::Path;

use oarlock_types::{Installation, Program};

use super::{Args, refuse};
use crate::Error;

/// The job's name and its program.
pub(super) fn program(
    args: &Args,
    is_here: bool,
    installation: &Installation,
) -> Result<(String, Program), Error> {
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
