//! One generation of a run, from its beginning to its conclusion.

mod begin;
mod end;
mod entrust;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use oarlock_store::{Journal, Run, Status};
use oarlock_types::{Beginning, Conclusion, Event, Operator, Origin, Signal};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::job::JobState;
use super::protocol::{Ending, Kind};
use crate::display::Table;
use crate::supervisor::Interrupt;
use crate::watcher::Watcher;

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
    pub(super) origin: Option<Origin>,
    pub(super) export: Option<Operator>,
    pub(super) jobs: RefCell<HashMap<String, Rc<JobState>>>,
    pub(super) table: RefCell<Table>,
    /// Set once the whole run is being stopped.
    pub(super) stopping: Cell<Option<Interrupt>>,
    closed: watch::Sender<Option<Closing>>,
    /// `None` in a dry run.
    journal: Option<Journal>,
    plan: RefCell<Vec<serde_json::Value>>,
    unfinished: watch::Sender<usize>,
    /// How many of those need this driver.
    held: watch::Sender<usize>,
    /// How many calls have been recorded, and how many of them are known to be in the store.
    calls: Cell<(u64, u64)>,
    is_ending: Cell<bool>,
    concluded: Cell<Option<Status>>,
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
            origin: None,
            export: None,
            jobs: RefCell::default(),
            table: RefCell::default(),
            stopping: Cell::new(None),
            closed: watch::Sender::new(None),
            plan: RefCell::default(),
            unfinished: watch::Sender::new(0),
            held: watch::Sender::new(0),
            calls: Cell::default(),
            is_ending: Cell::new(false),
            concluded: Cell::new(None),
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

    /// The jobs of this generation that were called before that one.
    pub(super) fn called_before(&self, job: &str) -> std::collections::HashSet<String> {
        let jobs = self.jobs.borrow();
        let ticket = jobs.get(job).map(|job| job.ticket);
        jobs.values().filter(|other| Some(other.ticket) < ticket).map(|other| other.id.clone()).collect()
    }

    pub(super) fn has_many_jobs(&self) -> bool {
        self.kind == Kind::Workflow && !self.is_dry()
    }

    pub(super) fn is_idle(&self) -> bool {
        *self.unfinished.borrow() == 0
    }

    /// Waits until the run has ended.
    pub(super) async fn closing(&self) -> Option<Closing> {
        self.closed.subscribe().wait_for(Option::is_some).await.ok().and_then(|closing| closing.clone())
    }

    pub(super) fn record(&self, job: Option<&str>, event: Event) {
        if let Some(journal) = &self.journal {
            journal.record(job, event);
        }
    }

    /// An export is a run of its own, so that `gc` spares what it needs until it is removed.
    pub(super) async fn record_export(&self) {
        let Some(operator) = self.export else { return };
        let (journal, name) =
            (Journal::open(&self.watcher.run, 0), format!("{} as a {operator:?}", self.name));
        journal.record(None, Event::Began(Box::new(Beginning { name, ..Beginning::default() })));
        journal.record(None, Event::Finished(Conclusion::Succeeded { result: None }));
        journal.close().await.ok();
    }

    pub(super) fn plan(&self, job: serde_json::Value) {
        self.plan.borrow_mut().push(job);
    }

    /// Returns how many jobs of its task came before.
    pub(super) fn add(&self, job: &Rc<JobState>) -> u64 {
        self.jobs.borrow_mut().insert(job.id.clone(), job.clone());
        self.unfinished.send_modify(|count| *count += 1);
        self.held.send_modify(|count| *count += 1);
        self.stopping.get().inspect(|interrupt| _ = job.interrupts.send(*interrupt));
        self.table.borrow_mut().add(&job.task)
    }

    pub(super) fn let_go(&self, job: &JobState) {
        if !job.is_let_go.replace(true) {
            self.held.send_modify(|count| *count -= 1);
        }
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

    pub(super) fn warn(&self) {
        let jobs = self.jobs.borrow();
        let running = jobs.values().filter(|job| job.status.get() == Status::Running);
        running.for_each(|job| _ = job.interrupts.send(Interrupt::Warn));
    }

    /// The workflow has gone, so its jobs that have not begun will not be asked for. Those in a
    /// cluster's queue keep their place, for a resume.
    fn drop_queued_jobs(&self) {
        let jobs = self.jobs.borrow();
        let queued = jobs.values().filter(|job| {
            job.parent.is_none() && job.status.get() == Status::Pending && !job.is_let_go.get()
        });
        queued.for_each(|job| _ = job.interrupts.send(Interrupt::Signal(Signal::TERM)));
    }

    fn conclude(&self, conclusion: Conclusion) {
        if self.concluded.get().is_none() {
            self.concluded.set(Some(match conclusion {
                Conclusion::Succeeded { .. } => Status::Succeeded,
                Conclusion::Failed { .. } => Status::Failed,
                Conclusion::Cancelled => Status::Cancelled,
            }));
            self.record(None, Event::Finished(conclusion));
        }
    }
}
