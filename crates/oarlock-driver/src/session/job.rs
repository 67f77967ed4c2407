//! One job, from its call to its end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::{CacheKey, Owner, Status};
use oarlock_types::{
    Call, Event, Failure, FailureKind, FailureReport, Holding, Outcome, Parts, Program, Value, duration,
    short_job_id,
};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::Driver;
use super::machine::{Fitted, Share};
use super::protocol::{Arguments, Definition, Ending, Kind, Scope};
use super::reuse::{self, Stored};
use super::run::RunState;
use super::scheduler::Ticket;
use crate::Error;
use crate::display::Shown;
use crate::nodes::Plan;
use crate::supervisor::{Interrupt, Supervision};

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
    _share: Share<'a>,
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
        let ending = life.live(&call, &mut inbox).await.unwrap_or_else(|error| {
            let failure = Failure::new(FailureKind::Startup, error.to_string());
            Ending {
                refusal: Some(error.to_string()),
                ..life.end(Outcome::Failed { attempt: None, failure })
            }
        });
        life.announce(&ending);
        life.set_status(ending.status);
        life.job.ending.send_replace(Some(Rc::new(ending)));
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
        let mut ending = self.blank().with(outcome);
        if let Outcome::Failed { attempt, failure } = outcome {
            let (task, retries) = (&self.job.task, first_attempt + self.submission.task.retries);
            let job = self.driver.is_recording.then_some(self.job.id.as_str());
            ending.report = Some(
                FailureReport {
                    task,
                    failure,
                    attempt: *attempt,
                    retries,
                    job,
                    resumable: self.run.is_resumable,
                }
                .to_string(),
            );
        }
        ending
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
        let run = &self.run.watcher.run;
        if self.job.parent.is_some() {
            let (theirs, generation, job) = (run.clone(), self.run.generation, self.job.id.clone());
            match off_loop(move || theirs.claim_job(generation, &job)).await? {
                None => self.record_call(call),
                Some(holder) => return self.follow_other_driver(holder).await,
            }
        }
        let prepared = tokio::select! {
            biased;
            Some(_) = inbox.recv() => Err(self.end(Outcome::CANCELLED)),
            prepared = self.prepare(call) => prepared?,
        };
        match prepared {
            Ok(ready) => self.execute(call, ready, inbox).await,
            Err(ending) => Ok(ending),
        }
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

    /// Waits for its inputs and its turn. The inner error is the end of a job that need not, or cannot, run.
    async fn prepare(&self, call: &Arguments) -> Result<Result<Ready<'_>, Ending>, Error> {
        let Submission { scope, task, fitted } = &*self.submission;
        let results = match self.inputs(call).await? {
            Ok(results) => results,
            Err(ending) => return Ok(Err(ending)),
        };
        let parts = self.parts(call, &results);
        let key = CacheKey::new(&task.name, &parts).whole;
        let (mut reasons, mut first_attempt) = (Vec::new(), 0);
        if let Some(resumed) = self.run.resumed {
            // A parent that was picked up may have submitted this job since.
            let since = if self.job.parent.is_some() { self.submitted } else { resumed };
            let picked_up = || {
                self.tell("is still running, and is picked up");
                self.set_status(Status::Running);
            };
            let past =
                reuse::before_resume(&self.run, &self.job.id, &key, &task.setting, since, picked_up).await?;
            self.set_status(Status::Pending);
            match past.found {
                Some(Ok(stored)) => return Ok(Err(self.reuse(key, stored, "had finished"))),
                missed => {
                    (reasons, first_attempt) =
                        (missed.and_then(Result::err).unwrap_or_default(), past.next_attempt)
                }
            }
        }
        if task.cache && scope.no_cache {
            reasons.push("the run was told not to use the cache".into());
        } else if task.cache {
            match reuse::in_cache(&self.driver.store, &self.job.id, &task.name, &parts, &task.setting).await?
            {
                Ok(stored) => return Ok(Err(self.reuse(key, stored, "is cached"))),
                Err(more) => reasons.extend(more),
            }
        }
        if self.run.is_dry() {
            self.run.plan(json!({"task": task.name, "cached": false, "size": fitted.size, "miss": reasons}));
            return Ok(Err(self.blank()));
        }
        if !reasons.is_empty() {
            self.record(Event::Missed { reasons });
        }
        if self.driver.store.is_remote() {
            let (store, owner, inputs) =
                (self.driver.store.clone(), Owner(self.job.id.clone()), call.inputs.clone());
            off_loop(move || store.publish(&owner, &inputs)).await?;
        }
        let (share, holding) =
            self.driver.machine.acquire(self.job.ticket, self.job.urgency.get(), fitted.demand).await;
        self.run.calls_stored(self.recorded.get().unwrap_or_default()).await;
        Ok(Ok(Ready { parts, key, results, first_attempt, holding, _share: share }))
    }

    /// The results of the jobs among its arguments.
    async fn inputs(&self, call: &Arguments) -> Result<Result<Vec<Option<Value>>, Ending>, Error> {
        let mut results = Vec::new();
        for id in &call.after {
            let ending = self.driver.ending(id, true).await?;
            self.driver.observe(id, None);
            let message =
                format!("its input, job {} of {}, {}", short_job_id(id), ending.task, ending.status.name());
            match (ending.status, &ending.refusal) {
                (Status::Succeeded, None) => results.push(ending.value.clone()),
                (Status::Succeeded, Some(refusal)) => return Err(Error::Refused(refusal.clone())),
                (Status::Failed, _) => {
                    // Its caller is told of the failure that began it all.
                    self.end(Outcome::Failed {
                        attempt: None,
                        failure: Failure::new(FailureKind::Startup, message),
                    });
                    return Ok(Err((*ending).clone()));
                }
                (Status::Pending, _) => {
                    let miss = [format!("it needs the result of {}", ending.task)];
                    self.run.plan(json!({"task": self.job.task, "cached": null, "size": self.submission.fitted.size, "miss": miss}));
                    return Ok(Err(self.blank()));
                }
                _ => return Ok(Err(self.end(Outcome::CANCELLED))),
            }
        }
        Ok(Ok(results))
    }

    fn parts(&self, call: &Arguments, results: &[Option<Value>]) -> Parts {
        let Submission { task, fitted, .. } = &*self.submission;
        let digests = results.iter().map(|result| result.as_ref().map_or("none", |value| &value.digest));
        let digests: std::collections::HashMap<_, _> = call.after.iter().zip(digests).collect();
        let mut parts = task.parts.clone();
        parts.extend(
            call.parts
                .iter()
                .map(|(name, digest)| (name.clone(), digests.get(digest).copied().unwrap_or(digest).into())),
        );
        parts.extend([("gang size".into(), fitted.size.clone()), ("device".into(), fitted.device.clone())]);
        parts
    }

    fn reuse(&self, key: String, Stored { from, value, uses }: Stored, how: &str) -> Ending {
        self.reused.set(true);
        if self.run.is_dry() {
            self.run.plan(json!({"task": self.job.task, "cached": true, "size": self.submission.fitted.size, "miss": []}));
        } else if self.run.has_many_jobs() {
            self.tell(how);
        } else {
            self.driver.live.say(format!("{} {how}", self.name()));
        }
        self.record(Event::Reused { key, from });
        self.record(Event::Produced { value: value.clone(), uses: uses.clone() });
        Ending { value, uses, ..self.end(Outcome::REUSED) }
    }

    async fn execute(
        &self,
        call: &Arguments,
        ready: Ready<'_>,
        inbox: &mut mpsc::UnboundedReceiver<Interrupt>,
    ) -> Result<Ending, Error> {
        let Submission { scope, task, fitted } = &*self.submission;
        let results: serde_json::Map<_, _> =
            call.after.iter().cloned().zip(ready.results.iter().map(|value| json!(value))).collect();
        let brief = json!({
            "code": task.code,
            "inputs": call.inputs,
            "results": results,
            "call": call.for_ranks,
            "scope": Scope { parent: Some(self.job.id.clone()), depth: scope.depth + 1, ..scope.clone() },
            "driver": self.driver.address,
        });
        let program = Program::Task(Box::new(Call {
            run: self.run.watcher.run.id.clone(),
            generation: self.run.generation,
            job: self.job.id.clone(),
            key: ready.key,
            cache: task.cache.then_some(ready.parts),
            holds: ready.holding.clone(),
            tethered: self.run.kind == Kind::Call,
            setting: task.setting.clone(),
            code: task.code.clone(),
            brief: brief.to_string(),
        }));
        let mut job = fitted.job(&self.driver.machine, program, &ready.holding.gpus);
        job.spec.policy.first_attempt = ready.first_attempt;
        let is_one_of_many = self.run.has_many_jobs() || self.job.parent.is_some();
        let is_one_rank =
            task.gang.is_none() || job.spec.output.ranks.as_ref().is_some_and(|ranks| ranks.len() <= 1);
        let name = self.name().replace(char::is_control, " ");
        job.spec.output.label = match (is_one_of_many, is_one_rank) {
            (false, true) => None,
            (false, false) => Some("[rank ${rank}] ".into()),
            (true, true) => Some(format!("[{name}] ")),
            (true, false) => Some(format!("[{name} rank ${{rank}}] ")),
        };
        let plan = Plan::new(job, &self.driver.agents, Some(&self.driver.store))?;
        self.set_status(Status::Running);
        self.tell("started");
        let (started, prefix) =
            (Instant::now(), if is_one_of_many { format!("{name}: ") } else { String::new() });
        // Boxed, so that the thousands of jobs that only wait stay small.
        let finished =
            Box::pin(Supervision::new(plan, &self.driver.agents, prefix).run(inbox, &|_| {})).await?;
        if finished.agent_died {
            self.record(Event::Ended { outcome: finished.outcome.clone() });
        }
        if matches!(finished.outcome, Outcome::Succeeded { .. }) {
            self.tell(&format!("succeeded in {}", duration::brief(started.elapsed())));
        }
        self.job.shown.replace(finished.shown);
        Ok(Ending {
            value: finished.value,
            uses: finished.uses,
            ..self.ending(&finished.outcome, ready.first_attempt)
        })
    }
}
