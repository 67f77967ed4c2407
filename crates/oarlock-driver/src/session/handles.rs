//! What a `Job` asks: about this driver's own jobs from memory, and about others from the store.

use std::rc::Rc;

use futures_util::future::join_all;
use oarlock_os::off_loop;
use oarlock_store::{Owner, Status};
use oarlock_types::{Event, Signal, short_job_id};
use tokio::time::Instant;

use super::Driver;
use super::machine::Loan;
use super::protocol::{Ending, Kind};
use super::requests::refuse;
use crate::Error;
use crate::display::Shown;
use crate::supervisor::Interrupt;

fn missing(job: &str) -> Error {
    Error::Refused(format!("there is no job {job}; it may have been deleted"))
}

impl Driver {
    /// Waits for a job's end. With `value`, what it produced is on this machine afterwards.
    pub(super) async fn ending(&self, id: &str, value: bool) -> Result<Rc<Ending>, Error> {
        if let Some((_, job)) = self.job(id) {
            return Ok(job.ended().await);
        }
        let watcher = self.watcher(id).await?;
        let ending = watcher.until(Instant::now(), |now| match now.job(id) {
            Some(job) => job.status.has_ended().then(|| Ok(Ending::of(job))),
            None => Some(Err(missing(id))),
        });
        let ending = ending.await??;
        Ok(Rc::new(if value { self.retrieve(ending).await } else { ending }))
    }

    pub(super) async fn retrieve(&self, mut ending: Ending) -> Ending {
        let (store, owner, value) = (self.store.clone(), Owner(ending.job.clone()), ending.value.clone());
        if let Some(Err(error)) = off_loop(move || value.map(|value| store.retrieve(&owner, &value))).await {
            // A failure stands without its exception.
            ending.refusal = (ending.status == Status::Succeeded)
                .then(|| format!("the result of {} is lost: {error}", ending.task));
            ending.value = None;
        }
        ending
    }

    pub(super) fn observe(&self, id: &str, observer: Option<&str>) {
        if let Some((run, job)) = self.job(id) {
            job.observed.set(true);
            if job.status.get() != Status::Succeeded
                && observer.is_some()
                && observer == job.parent.as_deref()
            {
                run.record(Some(id), Event::Handled);
            }
        }
    }

    /// A job that waits for others lends its share to them, and to all that they need first.
    fn lend(&self, waiter: Option<&str>, wanted: &[String]) -> Option<Loan<'_>> {
        let (_, waiter) = self.job(waiter?)?;
        let (urgency, mut wanted) = (waiter.urgency.get().max(waiter.depth) + 1, wanted.to_vec());
        while let Some(id) = wanted.pop() {
            if let Some((_, job)) = self.job(&id).filter(|(_, job)| job.urgency.get() < urgency) {
                job.urgency.set(urgency);
                self.machine.urge(job.ticket, urgency);
                wanted.extend(job.after.iter().cloned());
            }
        }
        Some(self.machine.lend(waiter.ticket))
    }

    pub(super) async fn wait(
        &self,
        jobs: &[String],
        waiter: Option<&str>,
        values: bool,
        is_caller: bool,
    ) -> Result<Vec<Rc<Ending>>, Error> {
        let _loan = self.lend(waiter, jobs);
        let own: Vec<_> = jobs.iter().filter_map(|id| self.job(id)).collect();
        let mut endings = Vec::new();
        for id in jobs {
            endings.push(self.ending(id, values).await?);
        }
        jobs.iter().for_each(|id| self.observe(id, waiter));
        for (run, job) in own.iter().filter(|_| is_caller) {
            let shown = job.shown.take();
            join_all(shown.into_iter().map(Shown::wait)).await;
            // So that whoever has a lone job's result finds its run ended.
            if run.kind == Kind::Submission && run.is_idle() {
                run.closing().await;
            }
        }
        Ok(endings)
    }

    pub(super) async fn status(self: &Rc<Self>, id: String, waiter: Option<String>) -> Result<Status, Error> {
        let status = match self.job(&id) {
            Some((_, job)) => job.status.get(),
            None => {
                self.watcher(&id)
                    .await?
                    .read(Instant::now())
                    .await?
                    .job(&id)
                    .ok_or_else(|| missing(&id))?
                    .status
            }
        };
        if status.has_ended() {
            self.observe(&id, waiter.as_deref());
        } else if let Some(waiter) =
            waiter.filter(|waiter| self.polling.borrow_mut().insert((waiter.clone(), id.clone())))
        {
            // A rank that asks will likely ask until the job has ended, and that is a wait too.
            let driver = self.clone();
            tokio::task::spawn_local(async move {
                let _loan = driver.lend(Some(&waiter), std::slice::from_ref(&id));
                driver.ending(&id, false).await.ok();
                driver.polling.borrow_mut().remove(&(waiter, id));
            });
        }
        Ok(status)
    }

    pub(super) async fn find(&self, query: &str) -> Result<String, Error> {
        if self.job(query).is_some() {
            return Ok(query.into());
        }
        let snapshot = self.watcher(query).await?.read(Instant::now()).await?;
        let view = &snapshot.view;
        match view.job(query)?.or(view.jobs.first().filter(|_| view.beginning.is_job)) {
            Some(job) => Ok(job.id.clone()),
            None => {
                refuse(format!("{query} is a run of {} jobs; `oarlock show` lists them", view.jobs.len()))
            }
        }
    }

    /// Returns once they have ended.
    pub(super) async fn cancel(&self, jobs: &[String], signal: Signal) -> Result<(), Error> {
        for id in jobs {
            if let Some((_, job)) = self.job(id) {
                job.interrupts.send(Interrupt::Signal(signal)).ok();
            }
            // It may be a job that this run has only picked up.
            if self.job(id).is_none_or(|(run, _)| run.resumed.is_some()) {
                let (watcher, id) = (self.watcher(id).await?, id.clone());
                let now = watcher.read(Instant::now()).await?;
                if now.job(&id).is_some_and(|job| !job.status.has_ended()) {
                    let (run, generation) = (watcher.run.clone(), now.view.generation);
                    off_loop(move || run.cancel(generation, &id)).await?;
                }
            }
        }
        self.wait(jobs, None, false, true).await.map(drop)
    }

    pub(super) async fn delete(&self, id: String) -> Result<(), Error> {
        self.cancel(std::slice::from_ref(&id), Signal::TERM).await?;
        if let Some((run, _)) = self.job(&id) {
            run.calls_stored(u64::MAX).await;
        }
        let watcher = self.watcher(&id).await?;
        let now = watcher.read(Instant::now()).await?;
        let is_whole_run = now.view.status.has_ended()
            && now.view.beginning.is_job
            && now.view.jobs.first().is_some_and(|job| job.id == id);
        let (run, generation) = (watcher.run.clone(), now.view.generation);
        self.watchers.borrow_mut().remove(&run.id.id);
        if let Some((_, job)) = self.job(&id) {
            let refusal = Some(format!("job {} has been deleted", short_job_id(&id)));
            job.ending.send_modify(|ending| {
                *ending = ending.take().map(|ending| Rc::new(Ending { refusal, ..(*ending).clone() }))
            });
        }
        Ok(off_loop(move || if is_whole_run { run.remove() } else { run.remove_job(generation, &id) })
            .await?)
    }
}
