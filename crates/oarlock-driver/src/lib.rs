//! Runs a job from the submitter's side: starts its agents, shows its output and gives its outcome.

mod console;
mod live;
mod nodes;
mod supervisor;
pub mod task;

use std::io::{self, ErrorKind};
use std::path::Path;

use oarlock_store::{Journal, Location, RunDir, Store, Writer};
use oarlock_types::{Event, FailureReport, Installation, JobSpec, Outcome, RunId};

pub use console::{Console, Labels, Screen};
pub use live::shown_ranks;
pub use nodes::Nodes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] oarlock_store::Error),
    /// The job cannot run as it was asked for.
    #[error("{0}")]
    Refused(String),
}

pub struct Job {
    pub spec: JobSpec,
    pub nodes: Nodes,
    /// The user knows that there are more ranks than granted GPUs.
    pub share_gpus: bool,
    pub installation: Installation,
}

pub struct Finished {
    pub outcome: Outcome,
    pub run: RunId,
    records: Option<RunDir>,
}

impl Finished {
    /// The failure report, if the job failed.
    pub fn report(&self, spec: &JobSpec) -> Option<String> {
        let Outcome::Failed { attempt, failure } = &self.outcome else { return None };
        let run = self.records.as_ref().map(|dir| dir.run.id.as_str());
        Some(
            FailureReport { task: &spec.name, failure, attempt: *attempt, retries: spec.policy.retries, run }
                .to_string(),
        )
    }

    /// Adds what only the driver knows. The caller has the outcome whether or not this works.
    fn record(&self, event: Event) {
        if let Some(Ok(Some(mut journal))) =
            self.records.as_ref().map(|dir| Journal::claim(dir, Writer::Driver))
        {
            journal.append(jiff::Timestamp::now(), event).ok();
        }
    }
}

/// Runs a launched script to its end.
pub fn launch(job: &Job) -> Result<Finished, Error> {
    let scratch = scratch()?;
    oarlock_os::block_on(run(job, scratch.path(), std::future::pending()))?
}

/// A private directory for one job's ranks. A read-only container may have no other place than `/dev/shm`.
fn scratch() -> io::Result<tempfile::TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let mut builder = tempfile::Builder::new();
    builder.prefix("oarlock-").permissions(std::fs::Permissions::from_mode(0o700));
    builder.tempdir().or_else(|error| builder.tempdir_in("/dev/shm").map_err(|_| error))
}

/// The store, or `None` where the job should run without one.
fn open_store(live: &live::Live) -> Result<Option<Store>, Error> {
    let location = Location::find()?;
    match Store::create(&location) {
        Err(oarlock_store::Error::Io(error))
            if !location.chosen
                || matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
        {
            live.say(format!("this run is not recorded: {error}; OARLOCK_STORE names another place"));
            Ok(None)
        }
        store => Ok(Some(store?)),
    }
}

/// The job is cancelled when `caller_gone` completes.
async fn run(job: &Job, scratch: &Path, caller_gone: impl Future<Output = ()>) -> Result<Finished, Error> {
    let mut signals = oarlock_os::signals(&job.spec.stop_signals)?;
    let mut plan = nodes::Plan::new(job, scratch)?;
    let live = live::Live::start(&job.spec)?;
    plan.set_terminal(live.terminal);
    let finished = match open_store(&live) {
        Ok(store) => supervisor::supervise(plan, store, &live, &mut signals, caller_gone).await,
        Err(error) => Err(error),
    };
    tokio::select! {
        () = live.finish() => {}
        // The job is over, and whoever signals does not want to wait for a stuck terminal.
        Some(_) = signals.recv() => {}
    }
    finished
}
