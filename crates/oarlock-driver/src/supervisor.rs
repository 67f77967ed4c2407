//! Watches a job's agents on this machine, replaces those that die, and passes signals on.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use oarlock_backends::{AgentEvent, Local};
use oarlock_os::{Exit, sleep_until};
use oarlock_store::Store;
use oarlock_types::{Control, Event, Failure, FailureKind, Notice, Outcome, Signal, duration};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::live::Live;
use crate::nodes::Plan;
use crate::{Error, Finished};

/// After the grace period, how long an agent has to finish before it counts as stuck.
const AGENT_SLACK: Duration = Duration::from_secs(120);
/// The same, once the user has run out of patience.
const LAST_CHANCE: Duration = Duration::from_secs(5);
/// Agents may die between attempts too, which costs no retry.
const SPARE_AGENTS: u32 = 3;

struct Supervisor<'a> {
    plan: Plan,
    store: Option<Store>,
    live: &'a Live,
    backend: Local,
    port: u16,
    /// Nodes whose agent has not finished its work.
    working: BTreeSet<u32>,
    replaced: u32,
    retries_used: u32,
    cancelled: Option<Signal>,
    kill_agents_at: Option<Instant>,
    joined: Option<(oarlock_types::RunId, bool)>,
    end: Option<Result<Outcome, Error>>,
    /// The agent did not live to write the outcome.
    unrecorded: bool,
}

pub(crate) async fn supervise(
    plan: Plan,
    store: Option<Store>,
    live: &Live,
    signals: &mut mpsc::UnboundedReceiver<Signal>,
    caller_gone: impl Future<Output = ()>,
) -> Result<Finished, Error> {
    let mut this = Supervisor {
        plan,
        store,
        live,
        backend: Local::new()?,
        port: 0,
        working: BTreeSet::new(),
        replaced: 0,
        retries_used: 0,
        cancelled: None,
        kill_agents_at: None,
        joined: None,
        end: None,
        unrecorded: false,
    };
    this.start(0);
    let (mut caller_gone, mut orphaned) = (pin!(caller_gone), false);
    while !this.backend.is_empty() {
        tokio::select! {
            Some((index, event)) = this.backend.next() => match event {
                AgentEvent::Notice(notice) => this.hear(index, *notice),
                AgentEvent::Exited(exit) => {
                    this.backend.bury(index).await;
                    this.exited(index, exit);
                }
            },
            Some(signal) = signals.recv() => this.signalled(signal),
            () = &mut caller_gone, if !orphaned => {
                orphaned = true;
                this.cancelled.get_or_insert(Signal::TERM);
                this.backend.tell(.., Control::Abandon);
            }
            () = sleep_until(this.kill_agents_at) => {
                this.kill_agents_at = None;
                this.working.iter().for_each(|index| this.backend.kill(*index));
            }
        }
    }
    this.finish()
}

impl Supervisor<'_> {
    fn start(&mut self, index: u32) {
        let spec = self.plan.node(index, self.port, self.store.as_ref());
        match spec.and_then(|spec| self.backend.start(index, &spec)) {
            Ok(output) => {
                self.working.insert(index);
                self.live.show(output);
            }
            Err(error) => self.conclude(Err(error.into())),
        }
    }

    fn conclude(&mut self, end: Result<Outcome, Error>) {
        self.end.get_or_insert(end);
        self.backend.tell(.., Control::Stop(Signal::TERM));
        self.kill_agents_within(self.plan.first.job.policy.grace + AGENT_SLACK);
    }

    fn kill_agents_within(&mut self, patience: Duration) {
        let at = Instant::now() + patience;
        self.kill_agents_at = Some(self.kill_agents_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn hear(&mut self, index: u32, notice: Notice) {
        match notice {
            Notice::Joined { run, port, recorded } if index == 0 => {
                (self.joined, self.port) = (Some((run, recorded)), port);
                if self.cancelled.is_none() {
                    (1..self.plan.first.nodes_here).for_each(|index| self.start(index));
                }
            }
            Notice::Event(Event::Ended { outcome }) if index == 0 => self.conclude(Ok(outcome)),
            Notice::Event(Event::AttemptEnded { failure, again: true, .. }) if index == 0 => {
                self.restarting(failure)
            }
            Notice::Warning(warning) => self.live.say(warning),
            // A replacement may arrive just as the job ends, and node 0 is about to say how.
            Notice::Unable(reason) if index == 0 => self.conclude(Err(Error::Refused(reason))),
            Notice::Done => _ = self.working.remove(&index),
            _ => {}
        }
    }

    fn restarting(&mut self, failure: Option<Failure>) {
        let Some(failure) = failure else {
            return self.live.say("restarting with the nodes that are here now, which uses no retry");
        };
        self.retries_used += 1;
        let retry = format!("retry {} of {}", self.retries_used, self.plan.first.job.policy.retries);
        self.live.say(format!("{}; restarting ({retry})", failure.message));
    }

    fn exited(&mut self, index: u32, exit: Exit) {
        self.working.remove(&index);
        if self.end.is_some() {
            return;
        }
        let policy = &self.plan.first.job.policy;
        if index > 0 && self.cancelled.is_some() {
            return;
        }
        if index > 0 && self.replaced < policy.retries.saturating_add(SPARE_AGENTS) {
            self.replaced += 1;
            return self.start(index);
        }
        let failure = Failure::of_node(
            FailureKind::NodeLost,
            &self.plan.name(index),
            &format!("was lost: its agent {exit}"),
        );
        let lost = Outcome::Failed { attempt: None, failure };
        self.unrecorded = true;
        self.conclude(Ok(self.cancelled.map_or(lost, |signal| Outcome::Cancelled { signal })));
    }

    fn signalled(&mut self, signal: Signal) {
        let grace = self.plan.first.job.policy.grace;
        if self.working.is_empty() {
            // The agents are only waiting for the terminal to take their last output.
            (0..self.plan.first.nodes_here).for_each(|index| self.backend.kill(index));
            self.live.abandon();
        } else if self.cancelled.is_none() {
            self.cancelled = Some(signal);
            let hurry = if signal == Signal::INT { "; Ctrl-C again kills them now" } else { "" };
            self.live
                .say(format!("got {signal}, so the ranks have {} to stop{hurry}", duration::brief(grace)));
            self.backend.tell(..1, Control::Stop(signal));
            self.kill_agents_within(grace + AGENT_SLACK);
        } else if signal == Signal::INT {
            // Schedulers repeat SIGTERM, and that must not cut a final save short.
            self.backend.tell(.., Control::Kill);
            self.kill_agents_within(LAST_CHANCE);
        }
    }

    fn finish(self) -> Result<Finished, Error> {
        let outcome =
            self.end.unwrap_or(Err(Error::Refused("the job's agents ended without an outcome".into())))?;
        let (run, recorded) = self.joined.unwrap_or((self.plan.first.run, false));
        let records = self.store.filter(|_| recorded).map(|store| store.run(run.clone()));
        let finished = Finished { outcome, run, records };
        // Where other launchers may share the store, the job's outcome is not this one's to write.
        if self.unrecorded && self.plan.first.nodes_here == self.plan.first.job.policy.max_nodes {
            finished.record(Event::Ended { outcome: finished.outcome.clone() });
        }
        Ok(finished)
    }
}
