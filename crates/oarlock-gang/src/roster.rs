//! The nodes that are connected and have been admitted.

use std::collections::{BTreeMap, HashMap};

use oarlock_types::{Join, MAX_LOCAL_RANKS, Policy};

use crate::NodeId;

#[derive(Default)]
pub(crate) struct Roster {
    nodes: BTreeMap<NodeId, Join>,
    by_node_rank: HashMap<u32, NodeId>,
}

impl Roster {
    /// The error says why the node cannot belong to this gang.
    pub(crate) fn admit(&mut self, id: NodeId, join: Join, policy: &Policy) -> Result<(), String> {
        let size = |min: u32, max: u32| if min == max { min.to_string() } else { format!("{min}:{max}") };
        let (theirs, ours) = (size(join.min_nodes, join.max_nodes), size(policy.min_nodes, policy.max_nodes));
        if theirs != ours {
            return Err(format!("this node has --nnodes {theirs}, but the job has --nnodes {ours}"));
        }
        if !(1..=MAX_LOCAL_RANKS).contains(&join.ranks) {
            return Err(format!("a node cannot have {} ranks", join.ranks));
        }
        if let Some(node_rank) = join.node_rank {
            if let Some(holder) = self.by_node_rank.get(&node_rank) {
                return Err(format!("--node-rank {node_rank} is taken by {}", self.nodes[holder].name));
            }
            self.by_node_rank.insert(node_rank, id);
        }
        self.nodes.insert(id, join);
        Ok(())
    }

    pub(crate) fn remove(&mut self, id: NodeId) -> Option<Join> {
        let join = self.nodes.remove(&id)?;
        if let Some(node_rank) = join.node_rank {
            self.by_node_rank.remove(&node_rank);
        }
        Some(join)
    }

    pub(crate) fn len(&self) -> u32 {
        self.nodes.len() as u32
    }

    pub(crate) fn has(&self, id: NodeId) -> bool {
        self.nodes.contains_key(&id)
    }

    /// The nodes of the next attempt, in order: the host, then by node rank, then as they came.
    pub(crate) fn line_up(&self, max_nodes: u32) -> Vec<(NodeId, &Join)> {
        let mut nodes: Vec<_> = self.nodes.iter().map(|(id, join)| (*id, join)).collect();
        nodes.sort_by_key(|(id, join)| (*id != NodeId::HOST, join.node_rank));
        nodes.truncate(max_nodes as usize);
        nodes
    }

    /// Fixed node ranks that nobody holds. Empty where nodes have no fixed rank.
    pub(crate) fn missing(&self, nodes: u32) -> impl Iterator<Item = u32> {
        (0..nodes).filter(|rank| !self.by_node_rank.is_empty() && !self.by_node_rank.contains_key(rank))
    }
}
