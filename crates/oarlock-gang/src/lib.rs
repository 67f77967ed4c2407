//! The coordinator: inputs and a time go in, commands come out. It decides membership, attempts,
//! blame and which snapshots are stored, and touches no process, socket or clock.

mod attempt;
mod blame;
mod coordinator;
mod hang;
mod ledger;
mod roster;
mod vigil;

use oarlock_types::{Event, Join, Order, Report};

pub use coordinator::Coordinator;

/// One connection of one agent. An agent that replaces another has a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The agent that the coordinator lives in. It always holds rank 0.
    pub const HOST: Self = Self(0);
}

#[derive(Clone, Debug)]
pub enum Input {
    Joined(NodeId, Join),
    Reported(NodeId, Report),
    Disconnected(NodeId),
    /// The time that `Coordinator::deadline` gave has come.
    Tick,
    /// The term that `Command::Claim` asked for is ours. A coordinator that does not get it hears nothing more.
    Claimed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Send(NodeId, Order),
    /// Every connected node is to record this.
    Publish(Event),
    /// Nodes that are out of touch may have chosen another coordinator, so the next term must be won in the store.
    Claim,
}
