//! One try of the job, from its start until every node is idle.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use oarlock_types::{
    Assignment, Event, Failure, FailureKind, Join, Order, Policy, Report, Signal, StoreAddress, duration,
};

use crate::blame::Evidence;
use crate::{Command, NodeId};

/// How long ranks may run on after a peer's connection error, for the real cause to show itself.
const SETTLE: Duration = Duration::from_secs(15);
/// Beyond the grace period, how long a node may take to report that its ranks are gone.
const STOP_SLACK: Duration = Duration::from_secs(120);

struct Member {
    name: String,
    ranks: Range<u32>,
}

pub(crate) struct Attempt {
    pub(crate) number: u32,
    pub(crate) evidence: Evidence,
    members: BTreeMap<NodeId, Member>,
    busy: BTreeSet<NodeId>,
    grace: Duration,
    time_limit: Option<(Duration, Duration)>,
    settle_by: Option<Duration>,
    stop_by: Option<Duration>,
}

impl Attempt {
    pub(crate) fn start(
        number: u32,
        retries_used: u32,
        nodes: &[(NodeId, &Join)],
        policy: &Policy,
        now: Duration,
        out: &mut Vec<Command>,
    ) -> Self {
        let world_size = nodes.iter().map(|(_, join)| join.ranks).sum();
        let count = nodes.len() as u32;
        out.push(Command::Publish(Event::AttemptStarted { attempt: number, world_size, nodes: count }));
        let mut members = BTreeMap::new();
        let mut first_rank = 0;
        for (node_rank, (id, join)) in (0..).zip(nodes) {
            let store = StoreAddress::default();
            let assignment = Assignment {
                attempt: number,
                retries_used,
                node_rank,
                nodes: count,
                first_rank,
                world_size,
                store,
            };
            out.push(Command::Send(*id, Order::Start(assignment)));
            members
                .insert(*id, Member { name: join.name.clone(), ranks: first_rank..first_rank + join.ranks });
            first_rank += join.ranks;
        }
        Self {
            number,
            evidence: Evidence::new(world_size),
            busy: members.keys().copied().collect(),
            members,
            grace: policy.grace,
            time_limit: policy.timeout.map(|limit| (now + limit, limit)),
            settle_by: None,
            stop_by: None,
        }
    }

    pub(crate) fn nodes(&self) -> u32 {
        self.members.len() as u32
    }

    pub(crate) fn is_over(&self) -> bool {
        self.busy.is_empty()
    }

    /// No rank has ended, and none has been asked to.
    pub(crate) fn is_undisturbed(&self) -> bool {
        self.stop_by.is_none() && !self.evidence.has_symptoms() && !self.evidence.any_finished()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.stop_by.or([self.settle_by, self.time_limit.map(|(at, _)| at)].into_iter().flatten().min())
    }

    pub(crate) fn hear(&mut self, node: NodeId, report: Report, now: Duration, out: &mut Vec<Command>) {
        let Some(member) = self.members.get(&node).filter(|_| self.busy.contains(&node)) else { return };
        match report {
            Report::Started(start) => {
                let record = Order::Record(Event::RanksStarted { attempt: self.number, start });
                out.extend(
                    BTreeSet::from([NodeId::HOST, node])
                        .into_iter()
                        .map(|to| Command::Send(to, record.clone())),
                );
            }
            Report::Faulted { rank, fault } if member.ranks.contains(&rank) => {
                self.evidence.faulted(rank, fault)
            }
            Report::Finished { rank, has_result } if member.ranks.contains(&rank) => {
                self.evidence.finished(rank, has_result);
            }
            Report::StartOver if !self.evidence.has_symptoms() => self.stop(Signal::TERM, now, out),
            Report::Idle if self.stop_by.is_none() => {
                self.lose(node, "went idle without a word of its ranks")
            }
            Report::Idle => drop(self.busy.remove(&node)),
            _ => {}
        }
    }

    /// The node has no more to do with this attempt. That is a failure if it had ranks running.
    pub(crate) fn lose(&mut self, node: NodeId, how: &str) {
        if self.busy.remove(&node)
            && let Some(member) = self.members.get(&node)
            && self.evidence.vanished(member.ranks.clone())
            && self.stop_by.is_none()
        {
            self.evidence.struck(Failure::of_node(FailureKind::NodeLost, &member.name, how));
        }
    }

    /// Acts on the evidence and the time. Returns the nodes that it gave up waiting for.
    pub(crate) fn advance(&mut self, now: Duration, out: &mut Vec<Command>) -> BTreeSet<NodeId> {
        if let Some(stop_by) = self.stop_by {
            return if now >= stop_by { std::mem::take(&mut self.busy) } else { BTreeSet::new() };
        }
        let timed_out = self.time_limit.filter(|(at, _)| now >= *at);
        if self.evidence.has_symptoms() {
            let settle_by = *self.settle_by.get_or_insert(now + SETTLE);
            if now >= settle_by || timed_out.is_some() || self.evidence.all_accounted_for() {
                self.evidence.blame_the_absent(|rank| node_of(&self.members, rank));
            }
        } else if let Some((_, limit)) = timed_out.filter(|_| !self.evidence.all_accounted_for()) {
            let message = format!("it ran past its timeout of {}", duration::brief(limit));
            self.evidence.struck(Failure::new(FailureKind::Timeout, message));
        }
        if self.evidence.has_cause() || self.evidence.all_accounted_for() {
            self.stop(Signal::TERM, now, out);
        }
        BTreeSet::new()
    }

    pub(crate) fn stop(&mut self, signal: Signal, now: Duration, out: &mut Vec<Command>) {
        if self.stop_by.is_none() {
            self.stop_by = Some(now + self.grace + STOP_SLACK);
            let spare = self.evidence.culprit();
            out.extend(self.busy.iter().map(|node| Command::Send(*node, Order::Stop { signal, spare })));
        }
    }

    pub(crate) fn verdict(&self) -> Option<Failure> {
        self.evidence.verdict(|rank| node_of(&self.members, rank))
    }
}

fn node_of(members: &BTreeMap<NodeId, Member>, rank: u32) -> &str {
    members.values().find(|member| member.ranks.contains(&rank)).map_or("", |member| &member.name)
}
