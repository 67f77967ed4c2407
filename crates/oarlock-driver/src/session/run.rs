//! One generation of a run, from its beginning to its conclusion.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::{Journal, Owner, Run, Status};
use oarlock_types::{Beginning, Conclusion, Event, RunId, Signal, duration};
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::Driver;
use super::job::JobState;
use super::protocol::{Begin, End, Ending, Kind};
use super::watcher::Watcher;
use crate::Error;
use crate::display::Table;
use crate::supervisor::Interrupt;

/// What the caller is told when its run has ended.
#[derive(Clone, Serialize)]
pub(super) struct Closing {
    status: Status,
    /// A failure that nobody looked at.
    unobserved: Option<Ending>,
    /// Of a dry run.
    plan: Vec<serde_json::Value>,
}

pub(super) struct RunState {
    pub(super) watcher: Watcher,
    pub(super) generation: u32,
    pub(super) kind: Kind,
    /// When this generation began, unless it is the first.
    pub(super) resumed: Option<Instant>,
    pub(super) is_resumable: bool,
    pub(super) jobs: RefCell<HashMap<String, Rc<JobState>>>,
    pub(super) table: RefCell<Table>,
    /// Set once the whole run is being stopped.
    pub(super) stopping: Cell<Option<Interrupt>>,
    pub(super) closed: watch::Sender<Option<Closing>>,
    /// `None` in a dry run.
    journal: Option<Journal>,
    plan: RefCell<Vec<serde_json::Value>>,
    unfinished: watch::Sender<usize>,
    /// How many calls have been recorded, and how many of them are known to be in the store.
    calls: Cell<(u64, u64)>,
    is_ending: Cell<bool>,
    is_concluded: Cell<bool>,
    name: String,
    began: Instant,
}

impl RunState {
    pub(super) fn new(run: Run, generation: u32, kind: Kind, dry_run: bool) -> Self {
        Self {
            journal: (!dry_run).then(|| Journal::open(&run, generation)),
            watcher: Watcher::new(run),
            generation,
            kind,
            resumed: (generation > 0).then(Instant::now),
            is_resumable: false,
            jobs: RefCell::default(),
            table: RefCell::default(),
            stopping: Cell::new(None),
            closed: watch::Sender::new(None),
            plan: RefCell::default(),
            unfinished: watch::Sender::new(0),
            calls: Cell::default(),
            is_ending: Cell::new(false),
            is_concluded: Cell::new(false),
            name: String::new(),
            began: Instant::now(),
        }
    }

    pub(super) fn id(&self) -> &str {
        &self.watcher.run.id.id
    }

    pub(super) fn is_dry(&self) -> bool {
        self.journal.is_none()
    }

    pub(super) fn has_many_jobs(&self) -> bool {
        self.kind == Kind::Workflow && !self.is_dry()
    }

    pub(super) fn is_idle(&self) -> bool {
        *self.unfinished.borrow() == 0
    }

    pub(super) fn record(&self, job: Option<&str>, event: Event) {
        if let Some(journal) = &self.journal {
            journal.record(job, event);
        }
    }

    pub(super) fn plan(&self, job: serde_json::Value) {
        self.plan.borrow_mut().push(job);
    }

    /// Returns how many jobs of its task came before.
    pub(super) fn add(&self, job: &Rc<JobState>) -> u64 {
        self.jobs.borrow_mut().insert(job.id.clone(), job.clone());
        self.unfinished.send_modify(|count| *count += 1);
        self.stopping.get().inspect(|interrupt| _ = job.interrupts.send(*interrupt));
        self.table.borrow_mut().add(&job.task)
    }

    pub(super) fn job_ended(&self) {
        self.unfinished.send_modify(|count| *count -= 1);
    }

    pub(super) fn count_call(&self) -> u64 {
        self.calls.update(|(recorded, stored)| (recorded + 1, stored));
        self.calls.get().0
    }

    /// A job that runs before its call is in the store would be unknown to a resume.
    pub(super) async fn calls_stored(&self, count: u64) {
        let (recorded, stored) = self.calls.get();
        if let Some(journal) = self.journal.as_ref().filter(|_| stored < count) {
            journal.stored().await.ok();
            self.calls.update(|(now, stored)| (now, stored.max(recorded)));
        }
    }

    /// For work that other drivers, or none, are in charge of.
    pub(super) fn cancel_in_store(&self, generation: u32, job: &str) {
        let (run, job) = (self.watcher.run.clone(), job.to_owned());
        if !self.is_dry() {
            tokio::task::spawn_blocking(move || run.cancel(generation, &job));
        }
    }

    pub(super) fn stop(&self, interrupt: Interrupt) {
        self.stopping.set(Some(interrupt));
        self.jobs.borrow().values().for_each(|job| _ = job.interrupts.send(interrupt));
    }

    /// The workflow has gone, so its jobs that have not begun will not be asked for.
    fn drop_queued_jobs(&self) {
        let jobs = self.jobs.borrow();
        let queued = jobs.values().filter(|job| job.parent.is_none() && job.status.get() == Status::Pending);
        queued.for_each(|job| _ = job.interrupts.send(Interrupt::Signal(Signal::TERM)));
    }

    fn conclude(&self, conclusion: Conclusion) {
        if !self.is_concluded.replace(true) {
            self.record(None, Event::Finished(conclusion));
        }
    }
}

impl Driver {
    pub(super) async fn begin(self: &Rc<Self>, begin: Begin) -> Result<u32, Error> {
        let Begin { run, name, experiment, origin, inputs, kind, resume, dry_run } = begin;
        let (run, generation) = match resume {
            true => self.take_over(&run).await?,
            false => (self.store.run(RunId { created: jiff::Timestamp::now(), id: run }), 0),
        };
        if self.store.is_remote() && !dry_run {
            let (store, owner, inputs) = (self.store.clone(), Owner(run.id.id.clone()), inputs.clone());
            off_loop(move || store.publish(&owner, &inputs)).await?;
        }
        let is_resumable = self.is_recording && origin.name.is_some();
        let state = Rc::new(RunState {
            is_resumable,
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
                    job.takes.iter().any(|take| take.generation == generation && take.outcome.is_none())
                };
                run.watcher.until(since, |now| (!now.job(&id).is_some_and(is_open)).then_some(())).await
            });
        }
        Ok(())
    }

    /// Takes charge of a run's jobs, and of requests to cancel them that come through the store.
    pub(super) fn open(self: &Rc<Self>, state: &Rc<RunState>) {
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
                    match state.name.is_empty() {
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

    /// May be called again, to stop a run that is waiting for its last jobs.
    pub(super) fn end(self: &Rc<Self>, run: &Rc<RunState>, how: End) {
        match how {
            End::Interrupted(signal) => run.stop(Interrupt::Signal(signal)),
            End::Raised(_) => run.drop_queued_jobs(),
            End::Returned(_) | End::AsItsJob => {}
        }
        if !run.is_ending.replace(true) {
            spawn_local(self.clone().close(run.clone(), Some(how)));
        }
    }

    /// The process that began the run has exited or was killed.
    pub(super) fn lose_caller(self: &Rc<Self>, run: &Rc<RunState>) {
        match run.kind {
            Kind::Submission => {}
            Kind::Call => run.stop(Interrupt::Abandon),
            _ if run.stopping.get().is_some() || run.name.is_empty() => {}
            // Said at once, so that a resume need not wait for the jobs that go on.
            Kind::Workflow | Kind::Command => {
                let error = format!(
                    "{} was cut short: its process died\n\n  resume: oarlock resume {}",
                    run.name,
                    run.id()
                );
                run.drop_queued_jobs();
                run.conclude(Conclusion::Failed { error });
            }
        }
        if !run.is_ending.replace(true) {
            // Without a name, this driver only served a rank's calls, and the run is not its to conclude.
            spawn_local(self.clone().close(run.clone(), (!run.name.is_empty()).then_some(End::AsItsJob)));
        }
    }

    async fn close(self: Rc<Self>, run: Rc<RunState>, how: Option<End>) {
        run.unfinished.subscribe().wait_for(|count| *count == 0).await.ok();
        let mut jobs: Vec<_> = run.jobs.borrow().values().cloned().collect();
        jobs.sort_by_key(|job| job.ticket);
        let ending = |job: &Rc<JobState>| job.ending.borrow().as_deref().cloned();
        let unobserved = jobs
            .iter()
            .find(|job| job.status.get() == Status::Failed && !job.observed.get())
            .and_then(ending);
        let failed =
            |ending: &Ending| Conclusion::Failed { error: ending.report.clone().unwrap_or_default() };
        let conclusion = how.map(|how| match (how, jobs.first().and_then(ending), &unobserved) {
            _ if run.stopping.get().is_some() => Conclusion::Cancelled,
            (End::Raised(error), ..) => Conclusion::Failed { error },
            (End::AsItsJob, Some(first), _) if first.status == Status::Failed => failed(&first),
            (_, _, Some(unobserved)) => failed(unobserved),
            (End::Returned(result), ..) => Conclusion::Succeeded { result },
            (End::AsItsJob, Some(first), _) if first.status == Status::Succeeded => {
                Conclusion::Succeeded { result: first.value }
            }
            _ => Conclusion::Cancelled,
        });
        let mut status = Status::Cancelled;
        if let Some(conclusion) = conclusion.filter(|_| !run.is_concluded.get()) {
            let conclusion = self.secure(&run, conclusion).await;
            status = match conclusion {
                Conclusion::Succeeded { .. } => Status::Succeeded,
                Conclusion::Failed { .. } => Status::Failed,
                Conclusion::Cancelled => Status::Cancelled,
            };
            run.conclude(conclusion);
        }
        self.file_away(&run).await;
        if run.has_many_jobs() && !run.name.is_empty() {
            if self.live.can_redraw.get() && !jobs.is_empty() {
                self.live.print(run.table.borrow().lines().join("\n"));
            }
            let (took, totals) = (duration::brief(run.began.elapsed()), run.table.borrow().totals());
            let how = if status == Status::Cancelled {
                "was cancelled after".into()
            } else {
                format!("{} in", status.name())
            };
            self.live.say(format!("run {} {how} {took}: {totals}", run.id()));
        }
        run.closed.send_replace(Some(Closing { status, unobserved, plan: run.plan.take() }));
        self.runs.send_modify(|runs| runs.retain(|other| !Rc::ptr_eq(other, &run)));
    }

    /// Leaves nothing of earlier generations running, and the result safe in the store.
    async fn secure(&self, run: &RunState, conclusion: Conclusion) -> Conclusion {
        if let Some(since) = run.resumed {
            let mut asked = false;
            let quiet = run.watcher.until(since, |now| {
                let mut takes = now.view.all_jobs().flat_map(|job| &job.takes);
                let is_quiet = takes.all(|take| take.generation >= run.generation || take.outcome.is_some());
                // After a failure they may yet be of use.
                if !is_quiet
                    && !matches!(conclusion, Conclusion::Failed { .. })
                    && !std::mem::replace(&mut asked, true)
                {
                    run.cancel_in_store(run.generation - 1, run.id());
                }
                (is_quiet || !asked).then_some(())
            });
            quiet.await.ok();
        }
        let Conclusion::Succeeded { result: Some(value) } = conclusion.clone() else { return conclusion };
        let (store, owner, is_dry) = (self.store.clone(), Owner(run.id().into()), run.is_dry());
        match off_loop(move || {
            if is_dry { Ok(()) } else { store.publish(&owner, &value).and_then(|()| store.sync(&value)) }
        })
        .await
        {
            Ok(()) => conclusion,
            Err(error) => {
                let error = format!("the run's result could not be stored: {error}");
                self.live.say(error.clone());
                Conclusion::Failed { error }
            }
        }
    }

    async fn file_away(&self, state: &RunState) {
        let closing = state.journal.as_ref().map(Journal::close);
        self.agents.end_run(state.id()).await;
        if let Some(Ok(Err(error))) = futures_util::future::OptionFuture::from(closing).await {
            self.live.say(format!("the run's record is incomplete: {error}"));
        }
        let (run, is_dry) = (state.watcher.run.clone(), state.is_dry());
        let code = self.agents.scratch.join(format!("{}.{}", state.id(), state.generation));
        off_loop(move || {
            std::fs::remove_dir_all(code).ok();
            if is_dry { run.remove().map_err(Into::into) } else { run.summarise() }
        })
        .await
        .ok();
    }
}
