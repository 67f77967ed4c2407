//! The coordinator's state, and what each input does to it.

mod gathering;
mod running;

use std::time::Duration;

use oarlock_types::{Event, Failure, Order, Outcome, Policy, Predecessor, Report, Signal};

use self::gathering::HEAD_START;
use crate::attempt::Attempt;
use crate::ledger::Ledger;
use crate::roster::Roster;
use crate::{Command, Input, NodeId};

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

    fn end(&mut self, outcome: Outcome, now: Duration, out: &mut Vec<Command>) {
        self.phase = Phase::Closing(Some(Box::new(outcome)));
        self.ledger.flush(now, out);
    }

    /// The job goes on under an heir, or in a later stint.
    fn leave_to_others(&mut self, now: Duration, out: &mut Vec<Command>) {
        self.phase = Phase::Closing(None);
        self.ledger.flush(now, out);
    }
}
