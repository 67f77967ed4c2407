//! One job, from its call to its end.

mod execute;
mod far;
mod prepare;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::Status;
use oarlock_types::{Event, Holding, Outcome, Parts, Value, short_job_id};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::Driver;
use super::fit::Fitted;
use super::machine::Share;
use super::protocol::{Arguments, Definition, Ending, Scope};
use super::run::RunState;
use super::scheduler::Ticket;
use crate::Error;
use crate::display::Shown;
use crate::supervisor::Interrupt;

/// Beyond this many jobs of one task, only failures get a line of their own.
const MOST_ANNOUNCED: u64 = 10;

/// What the jobs of one submission share.
pub(super) struct Submission {
    pub(super) scope: Scope,
    pub(super) task: Definition,
    pub(super) fitted: Fitted,
}

pub(super) struct JobState {
    pub(super) id: String,
    pub(super) task: String,
    pub(super) parent: Option<String>,
    pub(super) depth: u32,
    pub(super) after: Vec<String>,
    pub(super) ticket: Ticket,
    pub(super) urgency: Cell<u32>,
    pub(super) status: Cell<Status>,
    pub(super) interrupts: mpsc::UnboundedSender<Interrupt>,
    pub(super) ending: watch::Sender<Option<Rc<Ending>>>,
    /// Somebody has seen how it ended.
    pub(super) observed: Cell<bool>,
    /// A scheduler has it, or it has ended, so it needs this driver no more.
    pub(super) is_let_go: Cell<bool>,
    pub(super) shown: RefCell<Vec<Shown>>,
}

impl JobState {
    pub(super) async fn ended(&self) -> Rc<Ending> {
        let ending =
            self.ending.subscribe().wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone());
        ending.unwrap_or_default()
    }
}

struct Life {
    driver: Rc<Driver>,
    run: Rc<RunState>,
    job: Rc<JobState>,
    submission: Rc<Submission>,
    /// How many jobs of its task the run had before it.
    number: u64,
    submitted: Instant,
    /// Its place among the run's recorded calls, once it is one.
    recorded: Cell<Option<u64>>,
    reused: Cell<bool>,
}

/// All that is known of a job that has to run.
struct Ready<'a> {
    parts: Parts,
    key: String,
    results: Vec<Option<Value>>,
    first_attempt: u32,
    holding: Holding,
    /// Why no stored result would do.
    reasons: Vec<String>,
    _share: Option<Share<'a>>,
}

pub(super) fn submit(driver: &Rc<Driver>, run: &Rc<RunState>, submission: &Rc<Submission>, call: Arguments) {
    let (interrupts, mut inbox) = mpsc::unbounded_channel();
    let job = Rc::new(JobState {
        id: call.job.clone(),
        task: submission.task.name.clone(),
        parent: submission.scope.parent.clone(),
        depth: submission.scope.depth,
        after: call.after.clone(),
        ticket: driver.machine.ticket(),
        urgency: Cell::new(0),
        status: Cell::new(Status::Pending),
        interrupts,
        ending: watch::Sender::new(None),
        observed: Cell::new(false),
        is_let_go: Cell::new(false),
        shown: RefCell::default(),
    });
    let number = run.add(&job);
    let (driver, run, submission) = (driver.clone(), run.clone(), submission.clone());
    let life = Life {
        driver,
        run,
        job,
        submission,
        number,
        submitted: Instant::now(),
        recorded: Cell::new(None),
        reused: Cell::new(false),
    };
    // The workflow's own calls belong to this driver alone. Those of a task may reach several.
    if life.job.parent.is_none() {
        life.record_call(&call);
    }
    tokio::task::spawn_local(async move {
        let ending = (life.live(&call, &mut inbox).await).unwrap_or_else(|error| Ending {
            refusal: Some(error.to_string()),
            ..life.end(Outcome::unable(&error))
        });
        life.announce(&ending);
        life.set_status(ending.status);
        life.job.ending.send_replace(Some(Rc::new(ending)));
        life.run.let_go(&life.job);
        life.run.job_ended();
    });
}

impl Life {
    fn record(&self, event: Event) {
        if self.recorded.get().is_some() {
            self.run.record(Some(&self.job.id), event);
        }
    }

    fn record_call(&self, call: &Arguments) {
        self.recorded.set(Some(self.run.count_call()));
        self.record(Event::Called {
            task: self.job.task.clone(),
            retries: self.submission.task.retries,
            parent: self.job.parent.clone(),
            inputs: Some(call.inputs.clone()),
            after: call.after.clone(),
        });
    }

    fn blank(&self) -> Ending {
        Ending { job: self.job.id.clone(), task: self.job.task.clone(), ..Ending::default() }
    }

    fn ending(&self, outcome: &Outcome, first_attempt: u32) -> Ending {
        let retries = first_attempt + self.submission.task.retries;
        let job = self.driver.is_recording.then_some(self.job.id.as_str());
        let report = outcome.report(&self.job.task, retries, job, self.run.is_resumable);
        Ending { report, ..self.blank().with(outcome) }
    }

    /// For an outcome that no agent has recorded.
    fn end(&self, outcome: Outcome) -> Ending {
        let ending = self.ending(&outcome, 0);
        self.record(Event::Ended { outcome });
        ending
    }

    fn set_status(&self, status: Status) {
        self.run.table.borrow_mut().change(
            &self.job.task,
            self.job.status.replace(status),
            status,
            self.reused.get(),
        );
    }

    fn name(&self) -> String {
        if self.number == 0 {
            self.job.task.clone()
        } else {
            format!("{} #{}", self.job.task, self.number + 1)
        }
    }

    /// A terminal has the table for this.
    fn tell(&self, news: &str) {
        if self.run.has_many_jobs() && !self.driver.live.can_redraw.get() && self.number < MOST_ANNOUNCED {
            self.driver.live.say(format!("{} {news}", self.name()));
        }
    }

    fn announce(&self, ending: &Ending) {
        match (&ending.failure, ending.status) {
            _ if self.run.is_dry() => {}
            (Some(failure), _)
                if ending.job == self.job.id && (self.run.has_many_jobs() || self.job.parent.is_some()) =>
            {
                self.driver.live.say(format!(
                    "{} failed: {} (job {})",
                    self.name(),
                    failure.message,
                    short_job_id(&self.job.id)
                ));
            }
            (_, Status::Cancelled) => self.tell("was cancelled"),
            _ => {}
        }
    }

    async fn live(
        &self,
        call: &Arguments,
        inbox: &mut mpsc::UnboundedReceiver<Interrupt>,
    ) -> Result<Ending, Error> {
        if self.job.parent.is_some() {
            match self.claim().await? {
                None => self.record_call(call),
                Some(holder) => return self.follow_other_driver(holder).await,
            }
        }
        let prepared = tokio::select! {
            biased;
            () = async { while matches!(inbox.recv().await, Some(Interrupt::Warn)) {} } => Err(self.end(Outcome::CANCELLED)),
            prepared = self.prepare(call) => prepared?,
        };
        match prepared {
            Ok(ready) => self.execute(call, ready, inbox).await,
            Err(ending) => Ok(ending),
        }
    }

    /// Returns a process to wait for, unless the job is this driver's. The drivers of its parent's earlier stints are gone, so
    /// a job that they had not yet handed to the cluster is this stint's.
    async fn claim(&self) -> Result<Option<oarlock_types::ProcessId>, Error> {
        let (generation, stint) = (self.run.generation, self.submission.scope.stint);
        let claim = |name: String| {
            let run = self.run.watcher.run.clone();
            off_loop(move || run.claim_job(generation, &name))
        };
        if stint == 0 {
            return Ok(claim(self.job.id.clone()).await?);
        }
        let now = self.run.watcher.read(self.submitted).await?;
        let take = now.job(&self.job.id).and_then(|job| job.take_in(generation));
        if take.is_some_and(|it| it.queued.is_some() || it.is_recorded || it.has_run()) {
            return Ok(Some(self.driver.caller.clone()));
        }
        Ok(claim(format!("{}.{stint}", self.job.id)).await?)
    }

    async fn follow_other_driver(&self, holder: oarlock_types::ProcessId) -> Result<Ending, Error> {
        self.job.observed.set(true);
        let mut was_dead = false;
        let ending = self.run.watcher.until(Instant::now(), |snapshot| {
            let job = snapshot
                .job(&self.job.id)
                .filter(|job| job.takes.iter().any(|take| take.generation >= self.run.generation));
            match job {
                Some(job) => job.status.has_ended().then(|| Ending::of(job)),
                None => std::mem::replace(&mut was_dead, oarlock_os::is_alive(&holder) == Some(false))
                    .then(|| self.blank().with(&Outcome::CANCELLED)),
            }
        });
        Ok(self.driver.retrieve(ending.await?).await)
    }
}
