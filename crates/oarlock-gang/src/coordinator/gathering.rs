//! Before each attempt: waits for enough nodes and for the term, and then starts it.

use std::time::Duration;

use oarlock_types::{Failure, FailureKind, Outcome, counted, duration};

use super::{Claim, Coordinator, Phase};
use crate::attempt::Attempt;
use crate::{Command, NodeId};

/// How long a part of a divided gang holds back, so that a larger part wins the next term.
pub(super) const HEAD_START: Duration = Duration::from_secs(3);

impl Coordinator {
    pub(super) fn gather(&mut self, now: Duration, out: &mut Vec<Command>) {
        let Phase::Gathering { since, enough_since, after } = &mut self.phase else { return };
        if let Some(signal) = self.cancelled {
            return self.end(Outcome::Cancelled { signal }, now, out);
        }
        let present = self.roster.len();
        if self.policy.stint.is_some() && (self.ends_stint || present < self.nodes) {
            return self.leave_to_others(now, out);
        }
        match self.abdicates {
            Some(signal) if present <= self.policy.min_nodes => {
                return self.end(Outcome::Cancelled { signal }, now, out);
            }
            Some(_) => return self.leave_to_others(now, out),
            None => {}
        }
        if present < self.policy.min_nodes || !self.roster.has(NodeId::HOST) {
            *enough_since = None;
            if now >= *since + self.policy.join_timeout {
                let after = after.take();
                let failure = self.too_few_nodes(after);
                self.end(Outcome::Failed { attempt: None, failure }, now, out);
            }
            return;
        }
        // The next attempt restores what a leaving node is still writing.
        if !self.leaving.is_empty() && self.ledger.is_writing() {
            return *enough_since = None;
        }
        let enough_since = *enough_since.get_or_insert(now);
        if let Claim::Needed(before) = self.claim {
            // Of two equal parts, the one with the coordinator goes first.
            let leads = match self.inherited {
                Some(_) => present + 1 >= before && 2 * present > before,
                None => 2 * present >= before,
            };
            if leads || now >= enough_since + HEAD_START {
                self.claim = Claim::Asked;
                out.push(Command::Claim);
            }
        }
        // Only the first attempt waits for latecomers: a restart goes on with whoever is there.
        let is_restart = self.nodes > 0 || (self.inherited.is_some() && self.policy.is_contested);
        let expected = self.policy.stint.map_or(self.policy.max_nodes, |stint| stint.nodes);
        let is_time = present >= expected || is_restart || now >= enough_since + self.policy.last_call;
        if is_time && self.claim == Claim::Held {
            out.extend(self.inherited.take().map(Command::Publish));
            let nodes = self.roster.line_up(self.policy.max_nodes);
            self.nodes = nodes.len() as u32;
            let attempt = Attempt::start(self.attempts, self.retries_used, &nodes, &self.policy, now, out);
            self.attempts += 1;
            self.phase = Phase::Running(Box::new(attempt));
        }
    }

    fn too_few_nodes(&self, after: Option<Box<Failure>>) -> Failure {
        let mut shortfall = format!(
            "only {} of {} joined within {}",
            self.roster.len(),
            counted(self.policy.min_nodes, "node"),
            duration::brief(self.policy.join_timeout)
        );
        if let Some(node_rank) = self.roster.missing(self.policy.min_nodes).next() {
            shortfall += &format!("; node {node_rank} is missing");
        }
        match after {
            Some(failure) => {
                Failure { message: format!("{}, and then {shortfall}", failure.message), ..*failure }
            }
            None => Failure::new(FailureKind::Startup, shortfall),
        }
    }
}
