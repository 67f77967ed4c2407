//! Watches a job's agents on this machine, replaces those that die, and passes signals on.

mod losses;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::select_all;
use oarlock_os::sleep_until;
use oarlock_types::{
    Control, Event, Failure, FailureKind, Notice, Outcome, RunId, Signal, Uses, Value, duration,
};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::Error;
use crate::agents::{Agents, Worker};
use crate::display::Shown;
use crate::nodes::Plan;
use crate::remarks::Remarks;

/// After the grace period, how long an agent has to finish before it counts as stuck.
const AGENT_SLACK: Duration = Duration::from_secs(120);
/// The same, once the user has run out of patience.
const LAST_CHANCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) enum Interrupt {
    /// The first stops the ranks, and a SIGINT after that kills them.
    Signal(Signal),
    /// Whoever waited for the job was killed.
    Abandon,
    /// The job is to save and start again, as for a preemption.
    Warn,
    /// The same, whether or not it can save, since its node is about to go.
    Evict,
}

pub(crate) struct Finished {
    pub(crate) outcome: Outcome,
    /// The result, or the exception.
    pub(crate) value: Option<Value>,
    pub(crate) uses: Uses,
    /// The run, if the store has it.
    pub(crate) recorded: Option<RunId>,
    /// The agent did not live to write the outcome.
    pub(crate) agent_died: bool,
    /// The job goes on in a later stint.
    pub(crate) has_yielded: bool,
    pub(crate) shown: Vec<Shown>,
}

pub(crate) struct Supervision<'a> {
    plan: Plan,
    agents: &'a Agents,
    /// Begins each message, where several jobs share the terminal.
    prefix: String,
    pub(crate) remarks: Option<Remarks>,
    /// By node, the agents that have not finished their work.
    working: BTreeMap<u32, Worker>,
    port: u16,
    replaced: u32,
    retries_used: u32,
    /// The number and the size of the attempt that began last.
    attempt: Option<(u32, u32)>,
    /// The nodes whose agents have started since then.
    new: BTreeSet<u32>,
    /// Node 0 was lost, and all start again once the others have left.
    is_regrouping: bool,
    /// Another node has heard how the last attempt ended the job, and may leave before node 0 has recorded that.
    is_decided: bool,
    cancelled: Option<Signal>,
    kill_agents_at: Option<Instant>,
    /// When to look whether a lone agent is stopped, and how often in a row it was.
    look_at: Option<Instant>,
    times_stopped: u32,
    end: Option<Result<Outcome, Error>>,
    finished: Finished,
}

impl<'a> Supervision<'a> {
    pub(crate) fn new(plan: Plan, agents: &'a Agents, prefix: String) -> Self {
        let outcome = Outcome::CANCELLED;
        let retries_used = plan.first.job.policy.stint.map_or(0, |stint| stint.retries_used);
        Self {
            plan,
            agents,
            prefix,
            remarks: None,
            working: BTreeMap::new(),
            port: 0,
            replaced: 0,
            retries_used,
            attempt: None,
            new: BTreeSet::new(),
            is_regrouping: false,
            is_decided: false,
            cancelled: None,
            kill_agents_at: None,
            look_at: None,
            times_stopped: 0,
            end: None,
            finished: Finished {
                outcome,
                value: None,
                uses: Uses::default(),
                recorded: None,
                agent_died: false,
                has_yielded: false,
                shown: Vec::new(),
            },
        }
    }

    pub(crate) async fn run(
        mut self,
        interrupts: &mut mpsc::UnboundedReceiver<Interrupt>,
        joined: &dyn Fn(&RunId),
    ) -> Result<Finished, Error> {
        self.start(0);
        self.plan_look();
        while !self.working.is_empty() || self.regroup() {
            let news = self
                .working
                .iter_mut()
                .map(|(index, worker)| Box::pin(async { (*index, worker.agent.next().await) }));
            tokio::select! {
                (index, news) = async { select_all(news).await.0 } => match news {
                    Ok(notice) => self.hear(index, notice, joined),
                    Err(exit) => {
                        // Its ranks' lifelines stay open until they have been swept up.
                        let dead = self.working.remove(&index);
                        self.agents.backend.bury().await;
                        drop(dead);
                        self.replace(index, &exit.to_string());
                    }
                },
                Some(interrupt) = interrupts.recv() => self.interrupted(interrupt),
                () = sleep_until(self.look_at) => self.look(),
                () = sleep_until(self.kill_agents_at) => {
                    self.kill_agents_at = None;
                    self.working.values().for_each(|worker| worker.agent.kill());
                }
            }
        }
        let outcome =
            self.end.unwrap_or(Err(Error::Refused("the job's agents ended without an outcome".into())))?;
        Ok(Finished { outcome, ..self.finished })
    }

    fn say(&self, message: &str) {
        self.agents.live.say(format!("{}{message}", self.prefix));
        let attempt = self.attempt.map_or(self.plan.first.job.policy.first_attempt, |(attempt, _)| attempt);
        self.remarks.iter().for_each(|remarks| remarks.add(attempt, message));
    }

    fn tell(&self, nodes: impl std::ops::RangeBounds<u32>, request: &Control) {
        self.working.range(nodes).for_each(|(_, worker)| worker.agent.tell(request));
    }

    fn start(&mut self, index: u32) {
        self.new.insert(index);
        match self.plan.node(index, self.port).and_then(|spec| self.agents.start(spec)) {
            Ok(worker) => drop(self.working.insert(index, worker)),
            Err(error) => self.conclude(Err(error.into())),
        }
    }

    fn conclude(&mut self, end: Result<Outcome, Error>) {
        self.end.get_or_insert(end);
        self.tell(.., &Control::Stop(Signal::TERM));
        self.kill_agents_within(self.plan.first.job.policy.grace + AGENT_SLACK);
    }

    fn kill_agents_within(&mut self, patience: Duration) {
        let at = Instant::now() + patience;
        self.kill_agents_at = Some(self.kill_agents_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn hear(&mut self, index: u32, notice: Notice, joined: &dyn Fn(&RunId)) {
        match notice {
            Notice::Joined { run, port, recorded } if index == 0 => {
                if self.attempt.is_none() {
                    joined(&run);
                }
                (self.finished.recorded, self.port) = (recorded.then_some(run), port);
                if self.cancelled.is_none() {
                    (1..self.plan.first.nodes_here).for_each(|index| self.start(index));
                }
            }
            Notice::Event(Event::Produced { value, uses }) => {
                (self.finished.value, self.finished.uses) = (value, uses)
            }
            Notice::Event(Event::Ended { outcome }) if index == 0 => self.conclude(Ok(outcome)),
            Notice::Event(Event::Ended {
                outcome: Outcome::Succeeded { .. } | Outcome::Failed { attempt: Some(_), .. },
            }) => self.is_decided = true,
            // An agent that is stopped, and not dead, is only found by its silence.
            Notice::Event(Event::Ended { outcome: Outcome::Failed { attempt: None, failure } })
                if failure.kind == FailureKind::NodeLost && failure.node.is_none() && self.end.is_none() =>
            {
                self.working.get(&0).iter().for_each(|worker| worker.agent.kill());
                self.lose_coordinator("stopped answering");
            }
            Notice::Event(Event::AttemptStarted { attempt, nodes, .. }) if index == 0 => {
                self.attempt = Some((attempt, nodes));
                self.is_decided = false;
                self.new.clear();
            }
            Notice::Event(Event::AttemptEnded { failure, again: true, uses_retry, .. }) if index == 0 => {
                self.restarting(failure, uses_retry)
            }
            Notice::Yielded => self.finished.has_yielded = true,
            Notice::Warning(warning) => self.say(&warning),
            Notice::Progress(done, total) => {
                self.working.get(&index).iter().for_each(|worker| worker.feed.moved(done, total))
            }
            // A replacement may arrive just as the job ends, and node 0 is about to say how.
            Notice::Unable(reason) if index == 0 => self.conclude(Err(Error::Refused(reason))),
            Notice::Done { showed } => {
                if let Some(mut worker) = self.working.remove(&index) {
                    self.finished.shown.extend(showed.then(|| worker.feed.end_of_job()));
                    self.agents.rest(worker);
                }
                self.replace(index, "left");
            }
            _ => {}
        }
    }

    fn restarting(&mut self, failure: Option<Failure>, uses_retry: bool) {
        let ends_stint =
            |failure: &Failure| matches!(failure.kind, FailureKind::Preempted | FailureKind::NodeLost);
        if self.plan.first.job.policy.stint.is_some()
            && (self.plan.is_echo() || failure.as_ref().is_some_and(ends_stint))
        {
            return;
        }
        let Some(failure) = failure else {
            return self.say("restarting with the nodes that are here now, which uses no retry");
        };
        let is_lost = |index: &u32| {
            failure.kind == FailureKind::NodeLost
                && !self.new.contains(index)
                && failure.node == Some(self.plan.name(*index))
        };
        let lost = self.working.range(1..).filter(|(index, _)| is_lost(index));
        lost.for_each(|(_, worker)| worker.agent.kill());
        if !uses_retry {
            return self.say(&format!("{}; restarting, which uses no retry", failure.message));
        }
        self.retries_used += 1;
        let retry = format!("retry {} of {}", self.retries_used, self.plan.first.job.policy.retries);
        self.say(&format!("{}; restarting ({retry})", failure.message));
    }

    fn interrupted(&mut self, interrupt: Interrupt) {
        let grace = self.plan.first.job.policy.grace;
        match interrupt {
            Interrupt::Warn => self.tell(..1, &Control::Warn),
            Interrupt::Evict => self.tell(..1, &Control::Evict),
            Interrupt::Abandon => {
                self.cancelled.get_or_insert(Signal::TERM);
                self.tell(.., &Control::Abandon);
            }
            Interrupt::Signal(signal) if self.cancelled.is_none() => {
                self.cancelled = Some(signal);
                let hurry = if signal == Signal::INT { "; Ctrl-C again kills them now" } else { "" };
                if !self.plan.is_echo() {
                    self.say(&format!(
                        "got {signal}, so the ranks have {} to stop{hurry}",
                        duration::brief(grace)
                    ));
                }
                self.tell(..1, &Control::Stop(signal));
                self.kill_agents_within(grace + AGENT_SLACK);
            }
            // Schedulers repeat SIGTERM, and that must not cut a final save short.
            Interrupt::Signal(Signal::INT) => {
                self.tell(.., &Control::Kill);
                self.kill_agents_within(LAST_CHANCE);
            }
            Interrupt::Signal(_) => {}
        }
    }
}
