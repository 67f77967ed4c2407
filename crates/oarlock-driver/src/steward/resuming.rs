//! For the job in which a detached workflow's function runs. Each of its starts is a resume.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::{Journal, Run, RunView};
use oarlock_types::{Event, variables};

use crate::Error;

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub(super) async fn view(run: &Run) -> Result<RunView, Error> {
    let run = run.clone();
    Ok(off_loop(move || run.view()).await?)
}

/// Until the latest generation's driver has had its last word.
pub(super) async fn settled(run: &Run, patience: Duration) {
    let wait = async {
        while view(run).await.is_ok_and(|view| !view.is_settled) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    };
    tokio::time::timeout(patience, wait).await.ok();
}

pub(super) async fn record(run: &Run, generation: u32, event: Event) {
    let journal = Journal::open(run, generation);
    journal.record(None, event);
    journal.close().await.ok();
}

/// Whether the function is to run. `is_again` says that the job has had an earlier start, whose driver is gone.
pub(super) async fn is_due(run: &Run, before: &RunView, is_again: bool) -> bool {
    if (is_again && before.queued_driver.is_none()) || super::is_cancelled(run, before.generation, "").await {
        return false;
    } else if is_again {
        record(run, before.generation, Event::Entrusted).await;
    }
    true
}

pub(super) fn command(python: &Path, run: &Run, own_job: &str, sources: &Path) -> Command {
    let mut command = Command::new(python);
    command.args(["-P", "-m", "oarlock", "resume", &run.id.id]).stdin(Stdio::null());
    command.env(variables::OWN_JOB, own_job).env(variables::SOURCES, sources);
    command
}
