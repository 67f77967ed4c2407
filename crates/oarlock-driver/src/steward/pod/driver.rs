//! The pod in which a detached workflow's function runs.

use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;

use oarlock_backends::kubernetes::{Api, BEGUN};
use oarlock_os::off_loop;
use oarlock_types::Signal;

use super::{Exit, Pod};
use crate::Error;
use crate::steward::is_cancelled;
use crate::steward::resuming::{self, settled, view};

/// For the submitter to let go of the run, and for a driver to record its last word.
const PATIENCE: Duration = Duration::from_secs(40);

/// A container ends with its first process, and the driver is still storing what the function printed.
async fn outlive_all() {
    let reap = || while rustix::process::wait(rustix::process::WaitOptions::empty()).is_ok() {};
    tokio::time::timeout(Duration::from_secs(5), off_loop(reap)).await.ok();
}

impl Pod {
    pub(super) async fn drive(&mut self) -> Result<Exit, Error> {
        let (run, locker) = (self.run.clone(), self.bulletins.0.clone());
        let is_again = !off_loop(move || locker.create(BEGUN, &oarlock_os::new_secret()?)).await?;
        if !is_again {
            settled(&run, PATIENCE).await;
        }
        let before = view(&run).await?;
        if !resuming::is_due(&run, &before, is_again).await {
            return Ok(Exit::Done);
        }
        let mut command =
            resuming::command(&self.installation.python, &run, &self.orders.job, &self.sources());
        let child = command.stderr(Stdio::piped()).spawn()?;
        let pid = child.id() as i32;
        // Once the run has been resumed, what it prints goes to the store.
        let Some(output) =
            self.unless_evicted(off_loop(move || child.wait_with_output())).await.transpose()?
        else {
            let (theirs, name, profile) =
                (run.clone(), self.orders.job.clone(), self.parcel.heritage.profile.clone());
            // With its Job deleted, no pod will come to see the workflow's jobs through.
            let cancel_if_deleted = move || match Api::of_profile(&profile)?.has(&name)? {
                true => Ok(()),
                false => theirs.ask_to_cancel(before.generation + 1, ""),
            };
            off_loop(cancel_if_deleted).await.ok();
            if is_cancelled(&run, before.generation + 1, "").await {
                settled(&run, PATIENCE).await;
            }
            // Its driver then leaves the jobs to the next.
            oarlock_os::send_signal(pid, Signal::KILL);
            outlive_all().await;
            return Ok(Exit::Evicted);
        };
        outlive_all().await;
        io::stderr().write_all(&output.stderr).ok();
        match output.status.code() {
            Some(0) => Ok(Exit::Done),
            None => Err(Error::Refused(format!("its function's process ended by {}", output.status))),
            _ if view(&run).await?.generation > before.generation => Ok(Exit::Failed),
            _ => Err(Error::Refused(
                String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ").into(),
            )),
        }
    }
}
