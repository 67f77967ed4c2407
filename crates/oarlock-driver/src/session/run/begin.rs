//! Begins a run, or its next generation.

use std::collections::HashSet;
use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::{Run, Status};
use oarlock_types::{Beginning, Event, RunId, Signal};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::RunState;
use crate::Error;
use crate::session::Driver;
use crate::session::protocol::{Begin, End, Kind};
use crate::supervisor::Interrupt;

impl Driver {
    pub(in crate::session) async fn begin(self: &Rc<Self>, begin: Begin) -> Result<u32, Error> {
        let Begin { run, name, experiment, origin, inputs, kind, resume, dry_run, export } = begin;
        if export.is_some() && !self.address.in_pods {
            return Err(Error::Refused("an export needs a profile whose backend is kubernetes".into()));
        }
        let (run, generation) = match resume {
            true => self.take_over(&run).await?,
            false => (self.store.run(RunId { created: jiff::Timestamp::now(), id: run }), 0),
        };
        if self.store.is_remote() && !dry_run {
            self.publish(&run.id.id, &inputs).await?;
        }
        let is_resumable = self.is_recording && origin.name.is_some();
        let state = Rc::new(RunState {
            is_resumable,
            export,
            origin: Some(origin.clone()),
            name: name.clone(),
            ..RunState::new(run, generation, kind, dry_run)
        });
        let caller = (kind != Kind::Submission).then(|| self.caller.clone());
        let beginning = Beginning {
            name,
            experiment,
            origin: Some(origin),
            inputs: Some(inputs),
            caller,
            is_job: kind != Kind::Workflow,
        };
        state.record(None, Event::Began(Box::new(beginning)));
        if state.has_many_jobs() {
            self.live.say(format!(
                "run {} of {} {}",
                state.id(),
                state.name,
                if resume { "resumes" } else { "begins" }
            ));
        }
        self.open(&state);
        if let Some(resumed) = state.resumed {
            self.leave_room_for_earlier_jobs(&state, resumed).await?;
        }
        Ok(generation)
    }

    /// Claims a run's next generation.
    async fn take_over(&self, id: &str) -> Result<(Run, u32), Error> {
        let watcher = self.watcher(id).await?;
        let refuse = |why: &str| {
            Err(Error::Refused(format!("run {id} {why}; `oarlock wait` or `oarlock cancel` comes first")))
        };
        let settled = watcher.until(Instant::now(), |now| {
            (now.view.is_driven || now.view.is_settled).then_some((now.view.is_driven, now.view.generation))
        });
        let (is_driven, last) = settled.await?;
        if is_driven {
            return refuse("is still running");
        }
        for generation in last + 1.. {
            let run = watcher.run.clone();
            match off_loop(move || run.claim_generation(generation)).await? {
                None => return Ok((watcher.run.clone(), generation)),
                // It died before it recorded anything.
                Some(holder) if oarlock_os::is_alive(&holder) == Some(false) => {}
                Some(_) => break,
            }
        }
        refuse("is being resumed by another process")
    }

    async fn leave_room_for_earlier_jobs(
        self: &Rc<Self>,
        run: &Rc<RunState>,
        since: Instant,
    ) -> Result<(), Error> {
        for job in run.watcher.read(since).await?.view.all_jobs() {
            let Some(take) = job.takes.iter().find(|take| take.status() == Status::Running) else { continue };
            let (driver, run, id, generation, holds) =
                (self.clone(), run.clone(), job.id.clone(), take.generation, take.holds.clone());
            spawn_local(async move {
                let _share = driver.machine.occupy(holds);
                let is_open = |job: &oarlock_store::JobView| {
                    job.take_in(generation).is_some_and(|take| take.outcome.is_none())
                };
                run.watcher.until(since, |now| (!now.job(&id).is_some_and(is_open)).then_some(())).await
            });
        }
        Ok(())
    }

    /// Takes charge of a run's jobs, and of requests to cancel them that come through the store.
    pub(in crate::session) fn open(self: &Rc<Self>, state: &Rc<RunState>) {
        self.runs.send_modify(|runs| runs.push(state.clone()));
        let (driver, state) = (self.clone(), Rc::downgrade(state));
        let interval = self.store.poll_interval();
        spawn_local(async move {
            let mut cancelled = HashSet::new();
            loop {
                tokio::time::sleep(interval).await;
                let state = state.upgrade()?;
                let run = state.watcher.run.clone();
                let Some(asked) =
                    off_loop(move || run.cancellations()).await.ok().filter(|asked| !asked.is_empty())
                else {
                    continue;
                };
                if asked.cover(state.generation, "") {
                    // The run ends now, even if its workflow is busy with something else.
                    match state.kind == Kind::Borrowed {
                        true => state.stop(Interrupt::Signal(Signal::TERM)),
                        false => driver.end(&state, End::Interrupted(Signal::TERM)),
                    }
                    return Some(());
                }
                for job in state.jobs.borrow().values().filter(|job| asked.cover(state.generation, &job.id)) {
                    if cancelled.insert(job.ticket) {
                        job.interrupts.send(Interrupt::Signal(Signal::TERM)).ok();
                    }
                }
            }
        });
    }
}
