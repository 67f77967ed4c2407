//! Messages between the driver, agents and the coordinator. None between agents names a command to run.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Event, Fault, NodeSpec, NodeStart, Product, RunId, Signal};

/// A node asks for a place in the gang.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub name: String,
    pub ranks: u32,
    pub node_rank: Option<u32>,
    pub min_nodes: u32,
    pub max_nodes: u32,
}

/// From a node to the coordinator, about the attempt that the node was last told to start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Started(NodeStart),
    Faulted {
        rank: u32,
        fault: Fault,
    },
    Finished {
        rank: u32,
        has_result: bool,
    },
    /// Its blobs are in the store. The coordinator's shell keeps it until the job ends.
    Produced {
        rank: u32,
        product: Product,
    },
    /// The node started its ranks wrongly. That is no fault of theirs, and uses no retry.
    StartOver,
    /// Every process of the attempt is gone.
    Idle,
    /// The node's own launcher was told to stop. From the coordinator's node, this cancels the job.
    Leaving(Signal),
}

/// From the coordinator to a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Start(Assignment),
    /// `spare` is a rank that is already on its way out, and may finish.
    Stop {
        signal: Signal,
        spare: Option<u32>,
    },
    Record(Event),
    Refuse(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub attempt: u32,
    pub retries_used: u32,
    pub node_rank: u32,
    pub nodes: u32,
    pub first_rank: u32,
    pub world_size: u32,
    /// Filled in by the coordinator's shell, which owns the sockets.
    pub store: StoreAddress,
}

/// Where the ranks' `init_process_group` meets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoreAddress {
    pub port: u16,
    /// The coordinator's agent serves it, rather than rank 0.
    pub served: bool,
    /// The address by which other machines reached the coordinator, if any did.
    pub coordinator_ip: Option<IpAddr>,
}

/// From a driver to an agent that it started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Control {
    /// An agent runs one node of one job at a time, and keeps its fork servers for the next.
    Start(Box<NodeSpec>),
    /// For an idle agent: finish the journal, and answer `Done`.
    EndRun,
    /// For an idle agent: exit.
    Dismiss,
    Stop(Signal),
    /// Whoever submitted the job was killed, so nobody waits for a long goodbye.
    Abandon,
    Kill,
}

/// From an agent to the driver that started it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The node is in touch with its coordinator.
    Joined {
        run: RunId,
        port: u16,
        recorded: bool,
    },
    Event(Event),
    Warning(String),
    /// The agent could not take part at all.
    Unable(String),
    /// Bytes of a result that have gone to S3, and how many there are.
    Progress(u64, u64),
    /// Its ranks are gone and its logs are stored. If it `showed` output, that ends with a `Done` chunk.
    Done {
        showed: bool,
    },
}
