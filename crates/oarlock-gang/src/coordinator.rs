use std::time::Duration;

use oarlock_types::{
    Event, Failure, FailureKind, Order, Outcome, Policy, Predecessor, Report, Signal, counted, duration,
};

use crate::attempt::Attempt;
use crate::ledger::Ledger;
use crate::roster::Roster;
use crate::{Command, Input, NodeId};

/// How long a job that is told to stop may go on, to save one last step.
const LAST_STEP: Duration = Duration::from_secs(5);
/// How long a part of a divided gang holds back, so that a larger part wins the next term.
const HEAD_START: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Held,
    /// With the size of the gang that may have been divided.
    Needed(u32),
    Asked,
}

enum Phase {
    /// `after` is the failure that this wait follows.
    Gathering {
        since: Duration,
        enough_since: Option<Duration>,
        after: Option<Box<Failure>>,
    },
    Running(Box<Attempt>),
    /// The newest snapshots are being stored, and then the job ends, or is left to an heir.
    Closing(Option<Box<Outcome>>),
    Ended,
}

pub struct Coordinator {
    policy: Policy,
    roster: Roster,
    phase: Phase,
    attempts: u32,
    retries_used: u32,
    cancelled: Option<Signal>,
    ledger: Ledger,
    /// Nodes that leave once their snapshots are stored.
    leaving: Vec<NodeId>,
    /// The coordinator's own node was told to stop, and leaves the job to the others if they are enough.
    abdicates: Option<Signal>,
    /// A node has been warned or lost.
    ends_stint: bool,
    claim: Claim,
    /// Of the latest attempt.
    nodes: u32,
    /// The end of the predecessor's last attempt, until it is published.
    inherited: Option<Event>,
}

impl Coordinator {
    /// Times are measured from this moment.
    pub fn new(policy: Policy) -> Self {
        let mut coordinator = Self {
            attempts: policy.first_attempt,
            roster: Roster::default(),
            phase: Phase::Gathering { since: Duration::ZERO, enough_since: None, after: None },
            retries_used: policy.stint.map_or(0, |stint| stint.retries_used),
            cancelled: None,
            ledger: Ledger::default(),
            leaving: Vec::new(),
            abdicates: None,
            ends_stint: false,
            claim: Claim::Held,
            nodes: 0,
            inherited: None,
            policy: policy.clone(),
        };
        if let Some(Predecessor { retries_used, nodes, failure, .. }) = policy.predecessor.as_deref().cloned()
        {
            let (attempt, uses_retry) = (policy.first_attempt - 1, policy.uses_retry(failure.kind, nodes));
            coordinator.retries_used = retries_used + u32::from(uses_retry);
            coordinator.inherited =
                Some(Event::AttemptEnded { attempt, failure: Some(failure), again: true, uses_retry });
            coordinator.claim = if policy.is_contested { Claim::Needed(nodes) } else { Claim::Held };
        }
        coordinator
    }

    /// When `Input::Tick` is next due.
    pub fn deadline(&self) -> Option<Duration> {
        match &self.phase {
            Phase::Gathering { enough_since: Some(since), .. } => match self.claim {
                Claim::Held => Some(*since + self.policy.last_call),
                Claim::Needed(_) => Some(*since + HEAD_START),
                Claim::Asked => None,
            },
            Phase::Gathering { .. } if !self.leaving.is_empty() => None,
            Phase::Gathering { since, .. } => Some(*since + self.policy.join_timeout),
            Phase::Running(attempt) => attempt.deadline(),
            Phase::Closing(_) | Phase::Ended => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    /// Another coordinator may win the next term.
    pub fn is_in_doubt(&self) -> bool {
        self.claim != Claim::Held
    }

    pub fn handle(&mut self, now: Duration, input: Input) -> Vec<Command> {
        let mut out = Vec::new();
        match input {
            Input::Joined(node, join) => {
                if let Err(reason) = self.roster.admit(node, join, &self.policy) {
                    out.push(Command::Send(node, Order::Refuse(reason)));
                }
            }
            Input::Reported(node, report) => self.hear(node, report, now, &mut out),
            Input::Disconnected(node) => {
                if self.policy.is_contested
                    && self.claim == Claim::Held
                    && self.nodes > 0
                    && self.roster.has(node)
                {
                    self.claim = Claim::Needed(self.nodes);
                }
                self.lose(node, "was lost: its agent died or cannot be reached", now, &mut out);
            }
            Input::Claimed => self.claim = Claim::Held,
            Input::Tick => {}
        }
        self.advance_attempt(now, &mut out);
        self.gather(now, &mut out);
        self.close(&mut out);
        out
    }

    fn hear(&mut self, node: NodeId, report: Report, now: Duration, out: &mut Vec<Command>) {
        match (report, &mut self.phase) {
            (Report::Leaving(signal), _) if node == NodeId::HOST => _ = self.cancelled.get_or_insert(signal),
            (Report::Leaving(signal), _) => self.lose(node, &format!("was stopped by {signal}"), now, out),
            (Report::Warned { signal, leaves }, phase) => {
                self.ends_stint = true;
                if leaves && node == NodeId::HOST {
                    self.abdicates = Some(signal);
                } else if leaves && self.roster.remove(node).is_some() {
                    self.leaving.push(node);
                    self.ledger.flush(now, out);
                }
                if let Phase::Running(attempt) = phase {
                    attempt.preempt(node, signal, now, out);
                }
            }
            (Report::Awaited, _) => self.ledger.flush(now, out),
            (Report::Kept(kept), _) => self.ledger.hear(node, kept, now, out),
            (Report::Captured(snapshot), Phase::Running(attempt)) if attempt.gang.contains(&node) => {
                self.ledger.captured(snapshot, &attempt.gang, now, out);
            }
            (report, Phase::Running(attempt)) => attempt.hear(node, report, now, out),
            _ => {}
        }
    }

    fn lose(&mut self, node: NodeId, how: &str, now: Duration, out: &mut Vec<Command>) {
        self.roster.remove(node);
        self.ledger.lose(node, now, out);
        if let Phase::Running(attempt) = &mut self.phase {
            attempt.lose(node, how);
        }
    }

    /// What has to wait for the store.
    fn close(&mut self, out: &mut Vec<Command>) {
        if self.ledger.is_writing() {
            return;
        }
        let is_needed =
            |node: &NodeId| matches!(&self.phase, Phase::Running(attempt) if attempt.gang.contains(node));
        out.extend(
            self.leaving
                .extract_if(.., |node| !is_needed(node))
                .map(|node| Command::Send(node, Order::Release)),
        );
        if let Phase::Closing(outcome) = &self.phase {
            out.push(match outcome.clone() {
                Some(outcome) => Command::Publish(Event::Ended { outcome: *outcome }),
                None => Command::Send(NodeId::HOST, Order::Release),
            });
            self.phase = Phase::Ended;
        }
    }

    fn advance_attempt(&mut self, now: Duration, out: &mut Vec<Command>) {
        let Phase::Running(attempt) = &mut self.phase else { return };
        let can_grow = self.roster.len().min(self.policy.max_nodes) > attempt.nodes();
        match self.cancelled {
            Some(Signal::TERM) => {
                attempt.wind_up(Signal::TERM, LAST_STEP.min(self.policy.grace / 3), now, out)
            }
            Some(signal) => attempt.stop(signal, now, out),
            None if can_grow && attempt.is_undisturbed() => {
                attempt.wind_up(Signal::TERM, self.policy.grace, now, out)
            }
            None => {}
        }
        for node in attempt.advance(now, out) {
            self.roster.remove(node);
            self.ledger.lose(node, now, out);
            out.push(Command::Send(node, Order::Refuse("this node took too long to stop its ranks".into())));
        }
        if !attempt.is_over() {
            return;
        }

        let number = attempt.number;
        // Ranks that were told to stop fail in all sorts of ways, and none of them is news.
        let failure = attempt.verdict().filter(|_| self.cancelled.is_none());
        let uses_retry =
            failure.as_ref().is_some_and(|failure| self.policy.uses_retry(failure.kind, attempt.nodes()));
        // Only the steward can learn what took the node, and so whether that uses a retry.
        let is_lost = failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::NodeLost);
        let is_for_steward = self.policy.stint.is_some() && is_lost;
        self.ends_stint |= is_for_steward;
        let outcome = match (self.cancelled, &failure) {
            (Some(signal), _) => Some(Outcome::Cancelled { signal }),
            (None, Some(failure))
                if attempt.evidence.is_fatal()
                    || (uses_retry && self.retries_used >= self.policy.retries && !is_for_steward) =>
            {
                Some(Outcome::Failed { attempt: Some(number), failure: failure.clone() })
            }
            (None, None) if attempt.evidence.all_finished() => {
                Some(Outcome::Succeeded { attempt: number, result_rank: attempt.evidence.result_rank() })
            }
            _ => None,
        };
        let again = outcome.is_none();
        out.push(Command::Publish(Event::AttemptEnded {
            attempt: number,
            failure: failure.clone(),
            again,
            uses_retry,
        }));
        self.ledger.attempt_ended();
        match outcome {
            Some(outcome) => self.end(outcome, now, out),
            None => {
                self.retries_used += u32::from(uses_retry);
                if failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Preempted) {
                    self.ledger.flush(now, out);
                }
                self.phase =
                    Phase::Gathering { since: now, enough_since: None, after: failure.map(Box::new) };
            }
        }
    }

    fn gather(&mut self, now: Duration, out: &mut Vec<Command>) {
        let Phase::Gathering { since, enough_since, after } = &mut self.phase else { return };
        if let Some(signal) = self.cancelled {
            return self.end(Outcome::Cancelled { signal }, now, out);
        }
        let present = self.roster.len();
        if self.policy.stint.is_some() && (self.ends_stint || present < self.nodes) {
            self.phase = Phase::Closing(None);
            return self.ledger.flush(now, out);
        }
        match self.abdicates {
            Some(signal) if present <= self.policy.min_nodes => {
                return self.end(Outcome::Cancelled { signal }, now, out);
            }
            Some(_) => {
                self.phase = Phase::Closing(None);
                return self.ledger.flush(now, out);
            }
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

    fn end(&mut self, outcome: Outcome, now: Duration, out: &mut Vec<Command>) {
        self.phase = Phase::Closing(Some(Box::new(outcome)));
        self.ledger.flush(now, out);
    }
}
