//! Knows which snapshots are complete, and decides which of them go to the store and when.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use oarlock_types::{Event, Keeping, Kept, Order, Part, Snapshot, Urgency};

use crate::{Command, NodeId};

/// Writing takes CPU time from training, so after a write the store rests this many times as long.
const REST_FACTOR: u32 = 50;
const SHORTEST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_mins(10);

pub(crate) type Nodes = Rc<BTreeSet<NodeId>>;

#[derive(Clone)]
struct Held {
    snapshot: Snapshot,
    holders: Nodes,
}

struct Writing {
    held: Held,
    since: Duration,
    /// Empty once the commit is under way.
    awaited: BTreeSet<NodeId>,
    parts: Vec<Part>,
    error: Option<String>,
}

#[derive(Default)]
struct Series {
    /// By index, how many nodes have captured it.
    arriving: BTreeMap<u64, usize>,
    newest: Option<Held>,
    /// Those that must be written.
    queue: VecDeque<Held>,
    writing: Option<Writing>,
    /// The highest index whose write has begun, and whether that failed.
    tried: u64,
    has_failed: bool,
    rests_until: Duration,
}

#[derive(Default)]
pub(crate) struct Ledger(BTreeMap<String, Series>);

fn tell(nodes: &Nodes, order: &Keeping, out: &mut Vec<Command>) {
    out.extend(nodes.iter().map(|node| Command::Send(*node, Order::Keep(order.clone()))));
}

impl Ledger {
    pub(crate) fn captured(
        &mut self,
        snapshot: Snapshot,
        gang: &Nodes,
        now: Duration,
        out: &mut Vec<Command>,
    ) {
        let new = || Series { rests_until: now + SHORTEST_REST, ..Series::default() };
        let series = self.0.entry(snapshot.series.clone()).or_insert_with(new);
        let count = series.arriving.entry(snapshot.index).or_default();
        *count += 1;
        if *count == gang.len() {
            series.arriving.remove(&snapshot.index);
            let held = Held { snapshot, holders: gang.clone() };
            series.queue.extend((held.snapshot.urgency == Urgency::Certainly).then(|| held.clone()));
            series.newest = Some(held.clone());
            series.write_next(now, out);
            series.announce(&held, out);
        }
    }

    pub(crate) fn hear(&mut self, node: NodeId, kept: Kept, now: Duration, out: &mut Vec<Command>) {
        let (Kept::Written { series, .. } | Kept::Committed { series, .. }) = &kept;
        let Some(series) = self.0.get_mut(series) else { return };
        match kept {
            Kept::Written { parts, .. } => series.written(node, parts, now, out),
            Kept::Committed { error, .. } if node == NodeId::HOST => series.finish(error, now, out),
            Kept::Committed { .. } => {}
        }
    }

    pub(crate) fn attempt_ended(&mut self) {
        self.0.values_mut().for_each(|series| series.arriving.clear());
    }

    pub(crate) fn lose(&mut self, node: NodeId, now: Duration, out: &mut Vec<Command>) {
        for series in self.0.values_mut() {
            series.queue.retain(|held| !held.holders.contains(&node));
            let lost = series.newest.take_if(|held| held.holders.contains(&node));
            series.written(node, Err("a node was lost meanwhile".into()), now, out);
            lost.inspect(|lost| series.announce(lost, out));
        }
    }

    /// Has the newest snapshots written. One whose write has failed gets another try.
    pub(crate) fn flush(&mut self, now: Duration, out: &mut Vec<Command>) {
        for series in self.0.values_mut() {
            let is_due = |held: &Held| held.snapshot.index > series.tried || series.has_failed;
            let newest = series.newest.clone().filter(is_due).filter(|newest| {
                series.queue.back().is_none_or(|last| last.snapshot.index < newest.snapshot.index)
            });
            series.queue.extend(newest);
            series.write_next(now, out);
        }
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.0.values().any(|series| series.writing.is_some())
    }
}

impl Series {
    fn write_next(&mut self, now: Duration, out: &mut Vec<Command>) {
        if self.writing.is_some() {
            return;
        }
        let is_rested = now >= self.rests_until;
        let is_due = |Held { snapshot, .. }: &Held| {
            snapshot.index > self.tried
                && (is_rested || (snapshot.urgency == Urgency::Soon && !self.has_failed))
        };
        let newest = self.newest.clone().filter(is_due);
        let Some(held) = self.queue.pop_front().or(newest) else { return };
        let Snapshot { series, index, .. } = held.snapshot.clone();
        tell(&held.holders, &Keeping::Write { series, index }, out);
        (self.tried, self.has_failed) = (index, false);
        let awaited = (*held.holders).clone();
        self.writing = Some(Writing { held, since: now, awaited, parts: Vec::new(), error: None });
    }

    /// Frees the memory of all that are no longer needed, up to `held`.
    fn announce(&self, held: &Held, out: &mut Vec<Command>) {
        let pending = self.writing.iter().map(|writing| &writing.held).chain(&self.queue);
        let order = Keeping::Hold {
            series: held.snapshot.series.clone(),
            up_to: held.snapshot.index,
            newest: self.newest.as_ref().map(|held| held.snapshot.index),
            pending: pending.map(|held| held.snapshot.index).collect(),
        };
        tell(&held.holders, &order, out);
    }

    fn written(
        &mut self,
        node: NodeId,
        parts: Result<Vec<Part>, String>,
        now: Duration,
        out: &mut Vec<Command>,
    ) {
        let Some(writing) = &mut self.writing else { return };
        if !writing.awaited.remove(&node) {
            return;
        }
        match parts {
            Ok(parts) => writing.parts.extend(parts),
            Err(error) => _ = writing.error.get_or_insert(error),
        }
        match writing.error.clone() {
            _ if !writing.awaited.is_empty() => {}
            None => {
                let (snapshot, parts) = (writing.held.snapshot.clone(), std::mem::take(&mut writing.parts));
                let Snapshot { series, index, .. } = snapshot;
                out.push(Command::Send(NodeId::HOST, Order::Keep(Keeping::Commit { series, index, parts })));
            }
            error => self.finish(error, now, out),
        }
    }

    fn finish(&mut self, error: Option<String>, now: Duration, out: &mut Vec<Command>) {
        let Some(Writing { held, since, .. }) = self.writing.take() else { return };
        self.rests_until = now + ((now - since) * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST);
        self.has_failed = error.is_some();
        let Snapshot { series, index, step, .. } = held.snapshot.clone();
        let event = Event::Checkpointed { series: series.clone(), index, step, error: error.clone() };
        out.push(Command::Send(NodeId::HOST, Order::Record(event)));
        // A later attempt's ranks may be waiting for it, on other nodes.
        let nodes = self.newest.iter().chain([&held]).flat_map(|held| held.holders.iter().copied());
        tell(&Rc::new(nodes.collect()), &Keeping::Settled { series, index, error }, out);
        self.write_next(now, out);
        self.announce(self.newest.as_ref().unwrap_or(&held), out);
    }
}
