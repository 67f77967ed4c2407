//! One try of the job, from its start until every node is idle.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use oarlock_types::{
    Assignment, Duty, Event, Failure, FailureKind, Join, Order, Pace, Policy, Report, Sighting, Signal,
    StoreAddress, duration,
};

use crate::blame::{self, Evidence};
use crate::ledger::Nodes;
use crate::vigil::Vigil;
use crate::{Command, NodeId, hang};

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
    pub(crate) gang: Nodes,
    busy: BTreeSet<NodeId>,
    vigil: Vigil,
    stall_timeout: Option<Duration>,
    stall_warning: Duration,
    has_checkpointer: bool,
    /// When the ranks must have saved, and the signal that then stops them.
    winding_up: Option<(Duration, Signal)>,
    parked: usize,
    preemption: Option<Failure>,
    grace: Duration,
    time_limit: Option<(Duration, Duration)>,
    settle_by: Option<Duration>,
    stop_by: Option<Duration>,
    /// Once it has succeeded: until when its evaluator may go on.
    afterwork_until: Option<Duration>,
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
        let peers: Vec<_> = nodes.iter().filter_map(|(_, join)| join.endpoint.clone()).collect();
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
                peers: peers.clone(),
                term: 0,
                store,
            };
            out.push(Command::Send(*id, Order::Start(assignment)));
            members
                .insert(*id, Member { name: join.name.clone(), ranks: first_rank..first_rank + join.ranks });
            first_rank += join.ranks;
        }
        let (evidence, mut vigil) = (Evidence::new(world_size, &policy.duties), Vigil::default());
        // An evaluator's work is no sign that training goes on.
        let evaluators = members.iter().filter(|(_, member)| evidence.follows(member.ranks.start));
        evaluators.for_each(|(node, _)| vigil.paced(*node, Pace::Quiet));
        Self {
            number,
            evidence,
            gang: Nodes::new(members.keys().copied().collect()),
            busy: members.keys().copied().collect(),
            vigil,
            stall_timeout: policy.stall_timeout,
            stall_warning: policy.stall_warning,
            has_checkpointer: false,
            winding_up: None,
            parked: 0,
            preemption: None,
            members,
            grace: policy.grace,
            time_limit: policy.timeout.map(|limit| (now + limit, limit)),
            settle_by: None,
            stop_by: None,
            afterwork_until: None,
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
        let of_running = [self.settle_by, self.time_limit.map(|(at, _)| at)].into_iter().flatten().min();
        let due = [
            self.vigil.deadline().or(of_running),
            self.winding_up.map(|(at, _)| at),
            self.vigil.calm_until(),
        ];
        self.stop_by.or(self.afterwork_until).or(due.into_iter().flatten().min())
    }

    pub(crate) fn hear(&mut self, node: NodeId, report: Report, now: Duration, out: &mut Vec<Command>) {
        self.vigil.is_asked |= report == Report::StacksWanted;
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
                if self.afterwork_until.is_some() && self.evidence.duty(rank) != Duty::Serve {
                    let text = format!(
                        "the job has succeeded, but rank {rank} then {}\n{}",
                        fault.summary, fault.detail
                    );
                    out.push(Command::Send(NodeId::HOST, Order::Unfinished(text.trim_end().into())));
                }
                self.evidence.faulted(rank, fault)
            }
            Report::Finished { rank, has_result } if member.ranks.contains(&rank) => {
                self.evidence.finished(rank, has_result);
            }
            Report::Serving { rank } if member.ranks.contains(&rank) => self.evidence.serves(rank),
            Report::Checkpointing => self.has_checkpointer = true,
            Report::Parked => self.parked += 1,
            Report::Paced(pace) if !self.evidence.follows(member.ranks.start) => self.vigil.paced(node, pace),
            Report::Saw(mut sightings) => {
                sightings.retain(|each| member.ranks.contains(&each.rank));
                self.vigil.saw(node, sightings);
            }
            Report::StartOver if !self.evidence.has_symptoms() => self.stop(Signal::TERM, now, out),
            Report::Idle if self.stop_by.is_none() => {
                self.vigil.finished(node, now + self.stall_timeout.unwrap_or(self.stall_warning));
                self.lose(node, "went idle without a word of its ranks")
            }
            Report::Idle => drop(self.busy.remove(&node)),
            _ => {}
        }
    }

    /// The node has no more to do with this attempt. That is a failure if it had ranks running.
    pub(crate) fn lose(&mut self, node: NodeId, how: &str) {
        self.vigil.paced(node, Pace::Moving);
        self.vigil.saw(node, Vec::new());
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
        if self.afterwork_until.is_some() || (self.evidence.all_finished() && !self.evidence.has_cause()) {
            self.round_off(now, out);
            return BTreeSet::new();
        }
        let timed_out = self.time_limit.filter(|(at, _)| now >= *at);
        let mut has_settled = false;
        if self.evidence.has_symptoms() {
            has_settled = now >= *self.settle_by.get_or_insert(now + SETTLE) || timed_out.is_some();
            if self.evidence.all_accounted_for() {
                self.evidence.blame_the_absent(&[], |rank| node_of(&self.members, rank));
            }
        } else if let Some((_, limit)) = timed_out.filter(|_| !self.evidence.all_accounted_for()) {
            let message = format!("it ran past its timeout of {}", duration::brief(limit));
            self.evidence.struck(Failure::new(FailureKind::Timeout, message));
        }
        let has_stalled = self.vigil.has_stalled(self.busy.len(), now) && !self.vigil.is_diagnosed;
        if let Some(sightings) = self.vigil.findings(now) {
            self.judge(sightings, has_settled, has_stalled, out);
        } else if has_settled || has_stalled || self.vigil.is_asked {
            self.vigil.inspect(&self.busy, now, out);
        }
        let is_over = self.evidence.has_cause() || self.evidence.all_accounted_for();
        match self.winding_up {
            Some((by, signal)) if is_over || now >= by || self.parked == self.busy.len() => {
                self.stop(signal, now, out)
            }
            _ if is_over => self.stop(Signal::TERM, now, out),
            _ => {}
        }
        BTreeSet::new()
    }

    /// All ranks that must finish have. Servers are stopped, and an evaluator is given its time.
    fn round_off(&mut self, now: Duration, out: &mut Vec<Command>) {
        let (afterwork, is_first) = (self.evidence.afterwork(), self.afterwork_until.is_none());
        let until = *self.afterwork_until.get_or_insert(
            (now + afterwork.unwrap_or_default()).min(self.time_limit.map_or(Duration::MAX, |(at, _)| at)),
        );
        if afterwork.is_some() && now >= until {
            out.push(Command::Send(
                NodeId::HOST,
                Order::Unfinished("the evaluator is stopped, since its time is up".into()),
            ));
        }
        if afterwork.is_none() || now >= until {
            self.stop(Signal::TERM, now, out);
        } else if is_first {
            let servers = self
                .busy
                .iter()
                .filter(|node| self.evidence.duty(self.members[node].ranks.start) == Duty::Serve);
            out.extend(
                servers.map(|node| Command::Send(*node, Order::Stop { signal: Signal::TERM, spare: None })),
            );
        }
    }

    fn judge(
        &mut self,
        mut sightings: Vec<Sighting>,
        has_settled: bool,
        has_stalled: bool,
        out: &mut Vec<Command>,
    ) {
        if std::mem::take(&mut self.vigil.is_asked) {
            out.push(Command::Send(NodeId::HOST, Order::Stacks(hang::grouped(&sightings, None, usize::MAX))));
        }
        sightings.retain(|each| self.evidence.is_running(each.rank) && !self.evidence.follows(each.rank));
        let node_of = |rank| node_of(&self.members, rank);
        if has_settled || (has_stalled && self.evidence.has_symptoms()) {
            self.evidence.blame_the_absent(&sightings, node_of);
        } else if has_stalled {
            self.vigil.is_diagnosed = true;
            let failure = blame::stall(&sightings, self.stall_timeout.unwrap_or(self.stall_warning), node_of);
            match self.stall_timeout {
                Some(_) => self.evidence.struck(failure),
                None => {
                    let Failure { message, detail, .. } = failure;
                    let text =
                        format!("{message}. Nothing is stopped, since there is no stall timeout\n{detail}");
                    out.push(Command::Send(NodeId::HOST, Order::Say(text)));
                }
            }
        }
    }

    /// Stops the ranks once they have saved, or after `patience`.
    pub(crate) fn wind_up(
        &mut self,
        signal: Signal,
        patience: Duration,
        now: Duration,
        out: &mut Vec<Command>,
    ) {
        if !self.has_checkpointer || !self.is_undisturbed() {
            return self.stop(signal, now, out);
        }
        if self.winding_up.is_none() {
            out.extend(self.busy.iter().map(|node| Command::Send(*node, Order::WindUp)));
        }
        let by = self.winding_up.map_or(now + patience, |(earlier, _)| earlier.min(now + patience));
        self.winding_up = Some((by, signal));
    }

    pub(crate) fn preempt(&mut self, node: NodeId, signal: Signal, now: Duration, out: &mut Vec<Command>) {
        let is_news = self.stop_by.is_none() && !self.evidence.has_cause();
        if let Some(member) = self.members.get(&node).filter(|_| is_news) {
            let how = format!("was preempted ({signal})");
            self.preemption.get_or_insert(Failure::of_node(FailureKind::Preempted, &member.name, &how));
            // Ranks that are finishing anyway are left to.
            if !self.evidence.any_finished() {
                self.wind_up(Signal::TERM, self.grace, now, out);
            }
        }
    }

    pub(crate) fn stop(&mut self, signal: Signal, now: Duration, out: &mut Vec<Command>) {
        if self.stop_by.is_none() {
            self.stop_by = Some(now + self.grace + STOP_SLACK);
            let spare = self.evidence.culprit();
            out.extend(self.busy.iter().map(|node| Command::Send(*node, Order::Stop { signal, spare })));
        }
    }

    pub(crate) fn verdict(&self) -> Option<Failure> {
        if self.afterwork_until.is_some() {
            return None;
        }
        // What takes the machine may take a rank or its workers first.
        let preemption =
            self.preemption.clone().filter(|_| !self.evidence.all_finished() && !self.evidence.is_fatal());
        preemption.or_else(|| self.evidence.verdict(|rank| node_of(&self.members, rank)))
    }
}

fn node_of(members: &BTreeMap<NodeId, Member>, rank: u32) -> &str {
    members.values().find(|member| member.ranks.contains(&rank)).map_or("", |member| &member.name)
}
