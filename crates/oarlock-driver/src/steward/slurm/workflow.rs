//! The Slurm job in which a detached workflow's function runs.

use std::path::Path;
use std::time::Duration;

use oarlock_backends::slurm::Fate;
use oarlock_os::off_loop;
use oarlock_store::{RunView, Store};
use oarlock_types::{Conclusion, Event, Location, RunId, Signal, cut_short_report};

use super::{SIGNALS, own_job, requeue};
use crate::Error;
use crate::cluster::SOURCES;
use crate::steward::resuming::{self, record, settled, view};

/// Returns whether the job has done its part.
pub fn drive(location: Location, run: RunId, python: &Path) -> Result<bool, Error> {
    oarlock_os::block_on(async {
        let (mut signals, own) = (oarlock_os::signals(&SIGNALS)?, own_job()?);
        let run = Store::attach(location)?.run(run);
        let before = view(&run).await?;
        if !resuming::is_due(&run, &before, own.restarts > 0).await {
            return Ok(true);
        }
        let sources = own.place.errors.with_file_name(SOURCES);
        let mut child = resuming::command(python, &run, &own.place.id, &sources).spawn()?;
        let pid = child.id() as i32;
        let signal = tokio::select! {
            status = off_loop(move || child.wait()) => return Ok(status?.success()),
            Some(signal) = signals.recv() => signal,
        };
        let theirs = own.clone();
        let verdict = off_loop(move || theirs.verdict(0)).await;
        let is_over = ![Signal::TERM, Signal::USR1].contains(&signal)
            || (verdict.fate == Some(Fate::Cancelled) && !verdict.is_requeued);
        if is_over {
            let theirs = run.clone();
            off_loop(move || theirs.cancel(before.generation + 1, "")).await?;
            settled(&run, Duration::from_secs(60)).await;
        }
        // Its driver then leaves the jobs to the next.
        oarlock_os::send_signal(pid, Signal::KILL);
        settled(&run, Duration::from_secs(2)).await;
        let after = view(&run).await?;
        if is_over || verdict.is_requeued || after.queued_driver.is_none() {
            return Ok(!is_over);
        }
        let ended = |view: &RunView| {
            view.all_jobs()
                .filter(|job| job.takes.iter().any(|take| take.has_run() && take.is_recorded))
                .count()
        };
        let is_idle = after.jobs.iter().all(|job| job.status.has_ended()) && ended(&after) == ended(&before);
        let problem = match is_idle && own.restarts > 0 && verdict.fate.is_none() {
            true => "its own function takes longer than the time limit".into(),
            false => match requeue(&own).await {
                Ok(()) => return Ok(true),
                Err(error) => format!("it could not be requeued: {error}"),
            },
        };
        let error = cut_short_report(&after.name, &problem, &run.id.id);
        record(&run, after.generation, Event::Finished(Conclusion::Failed { error })).await;
        Ok(false)
    })?
}
