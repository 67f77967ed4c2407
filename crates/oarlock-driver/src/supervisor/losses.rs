//! What follows an agent's death: it is replaced, all nodes start again, or the job is given up.

use std::time::Duration;

use oarlock_types::{Control, Failure, FailureKind, Outcome, Predecessor};
use tokio::time::Instant;

use super::Supervision;

/// Agents may die between attempts too, which costs no retry.
const SPARE_AGENTS: u32 = 3;
/// Counted in looks, so that a pause of the whole job is not held against its agent.
const LOOKS: u32 = 10;
const LEAST_SILENCE: Duration = Duration::from_secs(1);

impl Supervision<'_> {
    /// The node's agent is gone, which is news if the job has not ended.
    pub(super) fn replace(&mut self, index: u32, how: &str) {
        if index == 0 {
            self.lose_coordinator(how);
        } else if self.end.is_none() && self.cancelled.is_none() && !self.is_regrouping && !self.is_decided {
            if self.may_replace() {
                self.start(index);
            } else if (self.working.len() as u32) < self.plan.first.job.policy.min_nodes {
                self.give_up(Outcome::Failed { attempt: None, failure: self.lost(index, how) });
            }
        }
    }

    /// Its part of the snapshots is gone with it, so the other nodes have nothing worth keeping.
    pub(super) fn lose_coordinator(&mut self, how: &str) {
        if self.end.is_some() || self.is_regrouping {
            return;
        }
        let (failure, policy) = (self.lost(0, how), &self.plan.first.job.policy);
        let next = self
            .attempt
            .filter(|_| self.plan.is_all_here() && policy.stint.is_none() && self.cancelled.is_none())
            .and_then(|(attempt, nodes)| {
                let (term, retries_used, failure) = (policy.term(), self.retries_used, failure.clone());
                policy.after_loss(attempt, Predecessor { term, retries_used, nodes, failure })
            });
        match (next.filter(|_| self.may_replace()), self.cancelled) {
            (Some(policy), _) => (self.plan.first.job.policy, self.is_regrouping) = (policy, true),
            (None, Some(signal)) => self.give_up(Outcome::Cancelled { signal }),
            (None, None) => self.give_up(Outcome::Failed { attempt: None, failure }),
        }
        if self.is_regrouping {
            self.tell(.., &Control::Kill);
        }
    }

    /// Agents on one machine find each other's silence, and launchers go on without a silent node. But a job of one
    /// node would wait for its stopped agent for ever, and so would a stint, which ends only with all its nodes.
    pub(super) fn plan_look(&mut self) {
        let policy = &self.plan.first.job.policy;
        let is_waited_for =
            self.plan.first.nodes_here == 1 && (policy.stint.is_some() || self.plan.is_all_here());
        self.look_at = is_waited_for.then(|| Instant::now() + policy.silence.max(LEAST_SILENCE) / LOOKS);
    }

    pub(super) fn look(&mut self) {
        self.plan_look();
        let stopped = self.working.get(&0).map(|worker| &worker.agent).filter(|agent| agent.is_stopped());
        self.times_stopped = if stopped.is_some() { self.times_stopped + 1 } else { 0 };
        if let Some(agent) = stopped.filter(|_| self.times_stopped > LOOKS) {
            agent.kill();
            self.lose_coordinator("was stopped");
        }
    }

    /// Returns whether there is an agent again.
    pub(super) fn regroup(&mut self) -> bool {
        match (std::mem::take(&mut self.is_regrouping), self.cancelled) {
            (true, None) => self.start(0),
            (true, Some(signal)) => self.give_up(Outcome::Cancelled { signal }),
            (false, _) => {}
        }
        !self.working.is_empty()
    }

    fn may_replace(&mut self) -> bool {
        self.replaced += 1;
        self.replaced <= self.plan.first.job.policy.retries.saturating_add(SPARE_AGENTS)
    }

    fn lost(&self, index: u32, how: &str) -> Failure {
        Failure::of_node(FailureKind::NodeLost, &self.plan.name(index), &format!("was lost: its agent {how}"))
    }

    fn give_up(&mut self, outcome: Outcome) {
        self.finished.agent_died = true;
        self.conclude(Ok(outcome));
    }
}
