use std::time::Duration;

use oarlock_types::{Event, Failure, FailureKind, Order, Outcome, Policy, Report, Signal, counted, duration};

use crate::attempt::Attempt;
use crate::roster::Roster;
use crate::{Command, Input, NodeId};

enum Phase {
    /// `after` is the failure that this wait follows.
    Gathering {
        since: Duration,
        enough_since: Option<Duration>,
        after: Option<Box<Failure>>,
    },
    Running(Box<Attempt>),
    Ended,
}

pub struct Coordinator {
    policy: Policy,
    roster: Roster,
    phase: Phase,
    attempts: u32,
    retries_used: u32,
    cancelled: Option<Signal>,
}

impl Coordinator {
    /// Times are measured from this moment.
    pub fn new(policy: Policy) -> Self {
        Self {
            attempts: policy.first_attempt,
            policy,
            roster: Roster::default(),
            phase: Phase::Gathering { since: Duration::ZERO, enough_since: None, after: None },
            retries_used: 0,
            cancelled: None,
        }
    }

    /// When `Input::Tick` is next due.
    pub fn deadline(&self) -> Option<Duration> {
        match &self.phase {
            Phase::Gathering { enough_since: Some(since), .. } => Some(*since + self.policy.last_call),
            Phase::Gathering { since, .. } => Some(*since + self.policy.join_timeout),
            Phase::Running(attempt) => attempt.deadline(),
            Phase::Ended => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    pub fn handle(&mut self, now: Duration, input: Input) -> Vec<Command> {
        let mut out = Vec::new();
        match input {
            Input::Joined(node, join) => {
                if let Err(reason) = self.roster.admit(node, join, &self.policy) {
                    out.push(Command::Send(node, Order::Refuse(reason)));
                }
            }
            Input::Reported(NodeId::HOST, Report::Leaving(signal)) => {
                _ = self.cancelled.get_or_insert(signal)
            }
            Input::Reported(node, Report::Leaving(signal)) => {
                self.lose(node, &format!("was stopped by {signal}"))
            }
            Input::Reported(node, report) => {
                if let Phase::Running(attempt) = &mut self.phase {
                    attempt.hear(node, report, now, &mut out);
                }
            }
            Input::Disconnected(node) => self.lose(node, "was lost: its agent died or cannot be reached"),
            Input::Tick => {}
        }
        self.advance_attempt(now, &mut out);
        self.gather(now, &mut out);
        out
    }

    fn lose(&mut self, node: NodeId, how: &str) {
        self.roster.remove(node);
        if let Phase::Running(attempt) = &mut self.phase {
            attempt.lose(node, how);
        }
    }

    fn advance_attempt(&mut self, now: Duration, out: &mut Vec<Command>) {
        let Phase::Running(attempt) = &mut self.phase else { return };
        let can_grow = self.roster.len().min(self.policy.max_nodes) > attempt.nodes();
        if let Some(signal) = self.cancelled {
            attempt.stop(signal, now, out);
        } else if can_grow && attempt.is_undisturbed() {
            attempt.stop(Signal::TERM, now, out);
        }
        for node in attempt.advance(now, out) {
            self.roster.remove(node);
            out.push(Command::Send(node, Order::Refuse("this node took too long to stop its ranks".into())));
        }
        if !attempt.is_over() {
            return;
        }

        let number = attempt.number;
        // Ranks that were told to stop fail in all sorts of ways, and none of them is news.
        let failure = attempt.verdict().filter(|_| self.cancelled.is_none());
        let outcome = match (self.cancelled, &failure) {
            (Some(signal), _) => Some(Outcome::Cancelled { signal }),
            (None, Some(failure))
                if attempt.evidence.is_fatal() || self.retries_used == self.policy.retries =>
            {
                Some(Outcome::Failed { attempt: Some(number), failure: failure.clone() })
            }
            (None, None) if attempt.evidence.all_finished() => {
                Some(Outcome::Succeeded { attempt: number, result_rank: attempt.evidence.result_rank() })
            }
            _ => None,
        };
        let again = outcome.is_none();
        out.push(Command::Publish(Event::AttemptEnded { attempt: number, failure: failure.clone(), again }));
        match outcome {
            Some(outcome) => self.end(outcome, out),
            None => {
                self.retries_used += u32::from(failure.is_some());
                self.phase =
                    Phase::Gathering { since: now, enough_since: None, after: failure.map(Box::new) };
            }
        }
    }

    fn gather(&mut self, now: Duration, out: &mut Vec<Command>) {
        let Phase::Gathering { since, enough_since, after } = &mut self.phase else { return };
        if let Some(signal) = self.cancelled {
            return self.end(Outcome::Cancelled { signal }, out);
        }
        let present = self.roster.len();
        if present < self.policy.min_nodes || !self.roster.has_host() {
            *enough_since = None;
            if now >= *since + self.policy.join_timeout {
                let after = after.take();
                let failure = self.too_few_nodes(after);
                self.end(Outcome::Failed { attempt: None, failure }, out);
            }
            return;
        }
        // Only the first attempt waits for latecomers: a restart goes on with whoever is there.
        let last_call = *enough_since.get_or_insert(now) + self.policy.last_call;
        if present >= self.policy.max_nodes || self.attempts > self.policy.first_attempt || now >= last_call {
            let nodes = self.roster.line_up(self.policy.max_nodes);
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

    fn end(&mut self, outcome: Outcome, out: &mut Vec<Command>) {
        self.phase = Phase::Ended;
        out.push(Command::Publish(Event::Ended { outcome }));
    }
}
