//! Notices that an attempt has stalled, and collects its ranks' stacks when they are needed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oarlock_types::{Order, Pace, Sighting};

use crate::{Command, NodeId};

/// A node that has not shown its ranks by then is left out.
const INSPECTION: Duration = Duration::from_secs(5);

struct Inspection {
    awaited: BTreeSet<NodeId>,
    sightings: Vec<Sighting>,
    until: Duration,
}

#[derive(Default)]
pub(crate) struct Vigil {
    /// The nodes that make no progress.
    slow: BTreeMap<NodeId, Pace>,
    stuck: usize,
    /// The progress of a node that has finished counts until then.
    calm_until: Option<Duration>,
    /// This stall has had its diagnosis.
    pub(crate) is_diagnosed: bool,
    /// `oarlock stacks` is waiting.
    pub(crate) is_asked: bool,
    inspection: Option<Inspection>,
}

impl Vigil {
    pub(crate) fn paced(&mut self, node: NodeId, pace: Pace) {
        let before =
            if pace == Pace::Moving { self.slow.remove(&node) } else { self.slow.insert(node, pace) };
        self.stuck = self.stuck + usize::from(pace == Pace::Stuck) - usize::from(before == Some(Pace::Stuck));
        self.is_diagnosed &= pace != Pace::Moving && self.stuck > 0;
    }

    /// Peers that have waited for it get as long to go on as if it had stayed.
    pub(crate) fn finished(&mut self, node: NodeId, until: Duration) {
        if !self.slow.contains_key(&node) {
            self.calm_until = Some(until);
        }
    }

    pub(crate) fn calm_until(&self) -> Option<Duration> {
        self.calm_until
    }

    pub(crate) fn has_stalled(&mut self, nodes: usize, now: Duration) -> bool {
        self.calm_until.take_if(|until| now >= *until);
        self.calm_until.is_none() && self.stuck > 0 && self.slow.len() >= nodes
    }

    pub(crate) fn inspect(&mut self, nodes: &BTreeSet<NodeId>, now: Duration, out: &mut Vec<Command>) {
        self.inspection.get_or_insert_with(|| {
            out.extend(nodes.iter().map(|node| Command::Send(*node, Order::Inspect)));
            Inspection { awaited: nodes.clone(), sightings: Vec::new(), until: now + INSPECTION }
        });
    }

    pub(crate) fn saw(&mut self, node: NodeId, sightings: Vec<Sighting>) {
        if let Some(inspection) = &mut self.inspection
            && inspection.awaited.remove(&node)
        {
            inspection.sightings.extend(sightings);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.inspection.as_ref().map(|inspection| inspection.until)
    }

    /// What an inspection has found, once it is over.
    pub(crate) fn findings(&mut self, now: Duration) -> Option<Vec<Sighting>> {
        let over =
            self.inspection.take_if(|inspection| inspection.awaited.is_empty() || now >= inspection.until);
        let mut sightings = over?.sightings;
        sightings.sort_by_key(|each| each.rank);
        Some(sightings)
    }
}
