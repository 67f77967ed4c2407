//! What one generation of a run did with one job.

use std::collections::BTreeMap;

use jiff::Timestamp;
use oarlock_types::{
    Departure, Event, Failure, FailureKind, Holding, Outcome, Queued, Standing, Uses, Value,
};

use super::{AttemptView, CheckpointView, JobView, Status, account};

#[derive(Clone, Default)]
pub struct Take {
    pub generation: u32,
    pub key: Option<String>,
    pub holds: Holding,
    pub outcome: Option<Outcome>,
    /// The outcome is in a journal, and not inferred from its writers' deaths.
    pub is_recorded: bool,
    /// The result, or the exception.
    pub value: Option<Value>,
    pub uses: Uses,
    pub inputs: Option<Value>,
    pub ended: Option<Timestamp>,
    /// Its parent has seen it fail.
    pub handled: bool,
    pub attempts: Vec<AttemptView>,
    pub queued: Option<Queued>,
    /// By stint.
    pub departures: BTreeMap<u32, (Departure, Timestamp)>,
    /// Why the scheduler does not run it now.
    pub(super) waiting: Option<String>,
    pub(super) remark: Option<String>,
    /// When, and as which line of its journal.
    pub(super) called: Option<(Timestamp, usize)>,
    pub(super) parent: Option<String>,
    pub(super) reused_from: Option<String>,
    /// The journals of the driver and the agent that answer for it.
    pub(super) driver: Option<usize>,
    pub(super) agent: Option<usize>,
    pub(super) watchers: Vec<usize>,
    pub term: u32,
    pub checkpoints: Vec<CheckpointView>,
    /// When each checkpoint was stored, with its step.
    pub saves: Vec<(Timestamp, u64)>,
    task: String,
    retries: u32,
    after: Vec<String>,
    miss: Vec<String>,
}

fn note_checkpoint(known: &mut Vec<CheckpointView>, new: CheckpointView) {
    let replaces = |a: &CheckpointView, b: &CheckpointView| {
        a.series == b.series && a.index >= b.index && (a.error.is_none() || b.error.is_some())
    };
    known.retain(|old| !replaces(&new, old));
    if !known.iter().any(|old| replaces(old, &new)) {
        known.push(new);
    }
}

impl Take {
    /// Clocks differ, so nothing here depends on the order in which journals are read.
    pub(super) fn apply(&mut self, journal: usize, line: usize, time: Timestamp, event: Event) {
        match event {
            Event::Called { task, retries, parent, inputs, after } => {
                (self.task, self.retries, self.parent, self.inputs, self.after) =
                    (task, retries, parent, inputs, after);
                (self.called, self.driver) = (Some((time, line)), Some(journal));
            }
            Event::Missed { reasons } => self.miss.extend(reasons),
            Event::Reused { key, from } => (self.key, self.reused_from) = (Some(key), Some(from)),
            Event::Taken { key, holds, term } if term >= self.term => {
                (self.key, self.holds, self.agent, self.term) = (Some(key), holds, Some(journal), term);
            }
            Event::Queued { key, place } => (self.key, self.queued) = (Some(key), Some(place)),
            Event::Departed(departure) => _ = self.departures.insert(departure.stint, (departure, time)),
            Event::Ousted { remark } => self.remark = Some(remark),
            Event::Watching => self.watchers.push(journal),
            Event::AttemptStarted { attempt, world_size, nodes } => {
                let view = self.attempt(attempt, time);
                (view.world_size, view.nodes, view.started) = (world_size, nodes, time);
            }
            Event::RanksStarted { attempt, start } => {
                let view = self.attempt(attempt, time);
                // A node reports again when one of its ranks had to start afresh.
                view.starts.retain(|earlier| earlier.node != start.node);
                view.starts.push(start);
            }
            Event::AttemptEnded { attempt, failure, .. } => {
                let view = self.attempt(attempt, time);
                // An heir knows only that the coordinator went, which may itself have said why.
                let is_lost = failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::NodeLost);
                if view.ended.is_none() || !is_lost {
                    (view.ended, view.failure) = (Some(time), failure);
                }
            }
            Event::Trained { attempt, training } => self.attempt(attempt, time).training = Some(training),
            Event::Checkpointed { series, index, step, error } => {
                self.saves.extend(error.is_none().then_some((time, step)));
                let new = CheckpointView { series, index, step, error };
                note_checkpoint(&mut self.checkpoints, new);
            }
            Event::Produced { value, uses } => (self.value, self.uses) = (value, uses),
            // The driver speaks for an agent that died, which may have had the last word after all.
            Event::Ended { outcome } if self.outcome.is_none() || self.agent == Some(journal) => {
                (self.outcome, self.ended, self.is_recorded) = (Some(outcome), Some(time), true);
            }
            Event::Handled => self.handled = true,
            _ => {}
        }
    }

    /// Several coordinators may have written of it.
    fn attempt(&mut self, attempt: u32, started: Timestamp) -> &mut AttemptView {
        let at = self.attempts.binary_search_by_key(&attempt, |view| view.attempt).unwrap_or_else(|at| {
            self.attempts.insert(at, AttemptView { attempt, started, ..AttemptView::default() });
            at
        });
        &mut self.attempts[at]
    }

    /// Whoever answered for it is dead.
    pub(super) fn lose(&mut self) {
        let failure = Failure::new(FailureKind::NodeLost, "its agent died without recording an outcome");
        self.outcome = Some(match self.attempts.last() {
            Some(_) => Outcome::Failed { attempt: None, failure },
            None => Outcome::CANCELLED,
        });
        self.end_unrecorded();
    }

    /// For a job that is queued, and has no outcome. `is_asked` says that Oarlock was to cancel it.
    pub(super) fn stand(&mut self, standing: Standing, is_asked: bool) {
        let failed = |failure| Outcome::Failed { attempt: None, failure };
        self.outcome = Some(match standing {
            Standing::Waiting(reason) => return self.waiting = Some(reason),
            Standing::Running => return,
            _ if is_asked => Outcome::CANCELLED,
            Standing::Failed(failure) => failed(failure),
            Standing::Forgotten(text) if self.is_seated() => {
                failed(Failure::new(FailureKind::NodeLost, text))
            }
            Standing::Cancelled(text) | Standing::Forgotten(text) => {
                self.remark.get_or_insert(text);
                Outcome::CANCELLED
            }
        });
        self.end_unrecorded();
    }

    fn end_unrecorded(&mut self) {
        let last_word = self.attempts.last().map(|last| last.ended.unwrap_or(last.started));
        self.ended = last_word.or(self.called());
    }

    /// An attempt whose agent died ends with the job.
    pub(super) fn close_attempts(&mut self) {
        for (Departure { attempt, failure, .. }, time) in self.departures.values() {
            let last = self.attempts.iter_mut().find(|each| Some(each.attempt) == *attempt);
            let Some((last, mut failure)) = last.zip(failure.clone()) else { continue };
            if failure.kind == FailureKind::Timeout {
                failure.kind = FailureKind::Preempted;
            }
            last.ended.get_or_insert(*time);
            // Its nodes saw only a signal or a silence, and the steward has learned what was behind it.
            let is_vague = |seen: &Failure| {
                seen.kind == FailureKind::Preempted
                    || (seen.kind == FailureKind::NodeLost
                        && (failure.kind != seen.kind || failure.node.is_some()))
            };
            if last.failure.as_ref().is_none_or(is_vague) {
                last.failure = Some(failure);
            }
        }
        if let Some((open, outcome)) =
            self.attempts.last_mut().filter(|last| last.ended.is_none()).zip(self.outcome.as_mut())
        {
            open.ended = self.ended;
            if let Outcome::Failed { attempt, failure } = outcome {
                (*attempt, open.failure) = (Some(open.attempt), Some(failure.clone()));
            }
        }
    }

    pub fn called(&self) -> Option<Timestamp> {
        self.called.map(|(time, _)| time)
    }

    pub fn has_run(&self) -> bool {
        self.agent.is_some()
    }

    /// A stint of it has begun, and has not been seen to end.
    pub fn is_seated(&self) -> bool {
        self.has_run() && self.departures.range(self.term..).next().is_none()
    }

    pub fn status(&self) -> Status {
        match &self.outcome {
            Some(outcome) => Status::of(outcome),
            None if self.is_seated() && self.waiting.is_none() => Status::Running,
            None => Status::Pending,
        }
    }
}

impl JobView {
    /// `takes` are in order of generation, and there is one at least.
    pub(super) fn new(id: String, takes: Vec<Take>) -> Option<Self> {
        let last = takes.last()?;
        // A resumed run waits for a job that is still running, or takes its result.
        let made = takes.iter().rfind(|take| take.reused_from.as_ref() != Some(&id)).unwrap_or(last);
        let is_running = takes.iter().any(|take| take.status() == Status::Running);
        let named = takes.iter().rfind(|take| take.called.is_some())?;
        let mut attempts: Vec<_> = takes.iter().flat_map(|take| take.attempts.clone()).collect();
        let place = takes.iter().rev().find_map(|take| take.queued.as_ref());
        let mut checkpoints = Vec::new();
        takes
            .iter()
            .flat_map(|take| &take.checkpoints)
            .for_each(|each| note_checkpoint(&mut checkpoints, each.clone()));
        Some(Self {
            account: account::settle(&mut attempts),
            checkpoints,
            metrics: BTreeMap::new(),
            task: named.task.clone(),
            parent: named.parent.clone(),
            after: named.after.clone(),
            retries: named.retries,
            status: if is_running { Status::Running } else { last.status() },
            cached: made.reused_from.is_some(),
            cached_from: made.reused_from.clone(),
            miss: made.miss.clone(),
            slurm_job: place.filter(|place| matches!(place, Queued::Slurm(_))).map(|place| place.id().into()),
            kubernetes_job: place
                .filter(|place| matches!(place, Queued::Kubernetes(_)))
                .map(|place| place.id().into()),
            waiting: takes.iter().find_map(|take| take.waiting.clone()),
            remark: last.remark.clone(),
            failure: match &last.outcome {
                Some(Outcome::Failed { failure, .. }) => Some(failure.clone()),
                _ => None,
            },
            attempts,
            id,
            takes,
        })
    }
}
