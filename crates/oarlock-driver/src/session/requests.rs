//! Answers the SDK, about this driver's own jobs from memory and about others from the store.

use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::{Owner, Status};
use oarlock_types::{Event, Signal, short_job_id, split_job_id};
use serde_json::{Value as Json, json};
use tokio::time::Instant;

use super::job::{self, JobState, Submission};
use super::machine::Loan;
use super::protocol::{Arguments, Definition, Ending, Kind, Request, Scope};
use super::run::RunState;
use super::watcher::Watcher;
use super::{Driver, own_output};
use crate::Error;
use crate::supervisor::Interrupt;

const MOST_JOBS: usize = 200_000;
const DEEPEST: u32 = 32;
const MOST_WATCHERS: usize = 64;

fn refuse<T>(message: String) -> Result<T, Error> {
    Err(Error::Refused(message))
}

fn missing(job: &str) -> Error {
    Error::Refused(format!("there is no job {job}; it may have been deleted"))
}

impl Driver {
    pub(super) async fn answer(self: &Rc<Self>, request: Request, is_caller: bool) -> Result<Json, Error> {
        let store = self.store.clone();
        Ok(match request {
            Request::Inspect { run } => self.inspect(run).await?,
            Request::Begin(begin) => {
                let id = begin.run.clone();
                let generation = self.begin(*begin).await?;
                if let Some((run, pipe)) = self.run(&id).zip(self.own_output.take()) {
                    own_output::store(pipe, &run.watcher.run);
                    // Whoever is given the id must find the run.
                    run.calls_stored(u64::MAX).await;
                }
                json!(generation)
            }
            Request::Submit { scope, task, calls } => json!(self.submit(scope, *task, calls).await?),
            Request::Wait { jobs, waiter, values } => json!(
                self.wait(&jobs, waiter.as_deref(), values, is_caller)
                    .await?
                    .iter()
                    .map(Rc::as_ref)
                    .collect::<Vec<_>>()
            ),
            Request::Status { job, waiter } => json!(self.status(job, waiter).await?),
            Request::Flush { job } => {
                if let Some((run, _)) = self.job(&job) {
                    run.calls_stored(u64::MAX).await;
                }
                Json::Null
            }
            Request::Find { query } => json!(self.find(&query).await?),
            Request::Cancel { jobs, signal } => json!(self.cancel(&jobs, signal).await?),
            Request::Delete { job } => json!(self.delete(job).await?),
            Request::End { run, how, wait } => {
                let Some(run) = self.run(&run) else { return Ok(Json::Null) };
                self.end(&run, how);
                if !wait {
                    run.calls_stored(u64::MAX).await;
                    return Ok(Json::Null);
                }
                let closing = run
                    .closed
                    .subscribe()
                    .wait_for(Option::is_some)
                    .await
                    .ok()
                    .and_then(|closing| closing.clone());
                let shown: Vec<_> = run.jobs.borrow().values().flat_map(|job| job.shown.take()).collect();
                futures_util::future::join_all(shown.into_iter().map(|shown| shown.wait())).await;
                json!(closing)
            }
            Request::View { run } => {
                let mut view = off_loop(move || store.find(&run)?.view()).await?;
                let store = self.store.clone();
                json!(off_loop(move || (view.describe(&store), view).1).await)
            }
            Request::Stamp { location, is_dir } => {
                json!(off_loop(move || store.stamp(&location, is_dir)).await?)
            }
            Request::Import { owner, url, is_dir } => {
                json!(off_loop(move || store.import(&Owner(owner), &url, is_dir)).await?)
            }
        })
    }

    fn run(&self, id: &str) -> Option<Rc<RunState>> {
        self.runs.borrow().iter().rfind(|run| run.id() == id).cloned()
    }

    fn job(&self, id: &str) -> Option<(Rc<RunState>, Rc<JobState>)> {
        let runs = self.runs.borrow();
        let mut runs = runs.iter().rev().filter(|run| run.id() == split_job_id(id).0);
        runs.find_map(|run| Some((run.clone(), run.jobs.borrow().get(id)?.clone())))
    }

    /// `id` is a run's or a job's whole id.
    pub(super) async fn watcher(&self, id: &str) -> Result<Rc<Watcher>, Error> {
        let id = split_job_id(id).0;
        if let Some(watcher) = self.watchers.borrow().get(id) {
            return Ok(watcher.clone());
        }
        let (store, query) = (self.store.clone(), id.to_owned());
        let watcher = Rc::new(Watcher::new(off_loop(move || store.find(&query)).await?));
        let mut watchers = self.watchers.borrow_mut();
        if watchers.len() >= MOST_WATCHERS {
            watchers.clear();
        }
        Ok(watchers.entry(watcher.run.id.id.clone()).or_insert(watcher).clone())
    }

    async fn inspect(&self, query: String) -> Result<Json, Error> {
        let store = self.store.clone();
        off_loop(move || {
            let view = store.find(&query)?.view()?;
            let Some((origin, inputs)) = view.beginning.origin.zip(view.beginning.inputs) else {
                return refuse(format!("run {} is a launched script; launch it again", view.run));
            };
            store
                .retrieve(&Owner(view.run.clone()), &inputs)
                .or_else(|error| refuse(format!("the run's inputs are lost: {error}")))?;
            Ok(json!({"run": view.run, "name": view.name, "origin": origin, "inputs": inputs}))
        })
        .await
    }

    async fn submit(
        self: &Rc<Self>,
        scope: Scope,
        mut task: Definition,
        calls: Vec<Arguments>,
    ) -> Result<(), Error> {
        let is_it = |run: &Rc<RunState>| run.id() == scope.run && run.generation == scope.generation;
        let mut run = self.open_runs().into_iter().find(is_it);
        if run.is_none() && scope.parent.is_some() {
            // The rank has lost the driver that started it, and has started this one.
            let stored = self.watcher(&scope.run).await?.run.clone();
            run = self.open_runs().into_iter().find(is_it).or_else(|| {
                let run = Rc::new(RunState::new(stored, scope.generation, Kind::Workflow, false));
                self.open(&run);
                Some(run)
            });
        }
        let Some(run) = run else { return refuse(format!("run {} has ended", scope.run)) };
        if run.jobs.borrow().len() + calls.len() > MOST_JOBS {
            return refuse(format!("a run can have {MOST_JOBS} jobs; give each job more of the work"));
        }
        if scope.depth >= DEEPEST {
            return refuse(format!("tasks can submit tasks {DEEPEST} deep, and {} goes deeper", task.name));
        }
        let fitted =
            self.machine.fit(&task).or_else(|error| refuse(format!("{} cannot run: {error}", task.name)))?;
        if fitted.lacks_gpus && self.told.borrow_mut().insert(task.name.clone()) {
            self.live.say(format!(
                "this machine lacks the GPUs that {} asks for, so it runs on the CPU",
                task.name
            ));
        }
        task.setting.libraries = oarlock_store::uses::stamp(&task.setting);
        let submission = Rc::new(Submission { scope, task, fitted });
        for call in calls {
            if !run.jobs.borrow().contains_key(&call.job) {
                job::submit(self, &run, &submission, call);
            }
        }
        Ok(())
    }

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

    async fn wait(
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
            futures_util::future::join_all(shown.into_iter().map(|shown| shown.wait())).await;
            // So that whoever has a lone job's result finds its run ended.
            if run.kind == Kind::Submission && run.is_idle() {
                run.closed.subscribe().wait_for(Option::is_some).await.ok();
            }
        }
        Ok(endings)
    }

    async fn status(self: &Rc<Self>, id: String, waiter: Option<String>) -> Result<Status, Error> {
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

    async fn find(&self, query: &str) -> Result<String, Error> {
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
    async fn cancel(&self, jobs: &[String], signal: Signal) -> Result<(), Error> {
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

    async fn delete(&self, id: String) -> Result<(), Error> {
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
