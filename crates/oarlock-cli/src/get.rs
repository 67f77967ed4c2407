//! `oarlock get`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use oarlock_store::{Owner, Status, Store};
use oarlock_types::{Value, short_job_id};

use crate::lookup::{Found, Target, print_json};
use crate::{Error, printable};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
    /// Where to put it [default: a new directory named after the run]
    dir: Option<PathBuf>,
    /// Take the newest checkpoint's weights, as for a job that has no result
    #[arg(long)]
    checkpoint: bool,
    /// Print one JSON list of the paths
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let found = args.target.find()?;
    let (id, store) = (found.id(), &found.run.store);
    let dir = args.dir.clone().unwrap_or(short_job_id(id).into());
    let has_checkpoints = found.view.jobs.iter().any(|job| !job.checkpoints.is_empty());
    let is_none = |value: &Value| has_checkpoints && store.plain(value).is_ok_and(|plain| plain.is_null());
    let paths = match found.view.value.as_ref().filter(|value| !args.checkpoint && !is_none(value)) {
        Some(value) => {
            let retrieved = with_progress(store, || store.retrieve(&Owner(id.into()), value));
            retrieved.map_err(|error| Error::Usage(format!("the result of {id} cannot be had: {error}")))?;
            store.export(value, &dir)?
        }
        None if has_checkpoints || args.checkpoint => with_progress(store, || weights(&found, &dir))?,
        None => {
            let hint = match (found.view.status, &found.job) {
                (Status::Pending | Status::Running, _) => "; `oarlock wait` waits for it",
                (Status::Failed | Status::Cancelled, None) => {
                    "; a job of it that succeeded can be named instead"
                }
                _ => "",
            };
            return Err(Error::Usage(format!(
                "{id} has no result: its status is {}{hint}",
                found.view.status.name()
            )));
        }
    };
    if args.json {
        return Ok(print_json(&paths)?);
    }
    Ok(paths.iter().try_for_each(|path| writeln!(io::stdout(), "{}", printable(&path.to_string_lossy())))?)
}

/// Where there are several `Checkpointer`s, each has a directory.
fn weights(found: &Found, dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let say = |message: String| _ = writeln!(io::stderr(), "oarlock: {}", printable(&message));
    let jobs = found.view.jobs.iter();
    let all: Vec<_> = jobs
        .flat_map(|job| {
            job.checkpoints.iter().filter(|each| each.error.is_none()).map(move |each| (job, each))
        })
        .collect();
    let mut paths = Vec::new();
    for (number, (job, checkpoint)) in all.iter().enumerate() {
        let own =
            if all.len() > 1 { dir.join(format!("{}-{number}", short_job_id(&job.id))) } else { dir.into() };
        let shelf = found.run.shelf(&job.id, &checkpoint.series)?;
        if let Some((step, files)) = shelf.export(&own, &found.run.store.scratch(), say)? {
            say(format!(
                "these weights of {} are from its checkpoint of step {step}, in {}",
                job.task, shelf.place
            ));
            paths.extend(files);
        }
    }
    if paths.is_empty() {
        return Err(Error::Usage(format!("{} has no checkpoint with a model that can be read", found.id())));
    }
    Ok(paths)
}

fn with_progress<T>(store: &Store, work: impl FnOnce() -> T) -> T {
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut stderr = io::stderr();
            while finished.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                if let (done, total @ 1..) = store.progress.get()
                    && stderr.is_terminal()
                {
                    write!(stderr, "\r{}\x1b[K", oarlock_driver::transfer_line(done, total)).ok();
                }
            }
            if stderr.is_terminal() {
                write!(stderr, "\r\x1b[K").ok();
            }
        });
        (work(), drop(working)).0
    })
}
