//! Messages between the driver, agents and the coordinator. None between agents names a command to run.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Event, Fault, NodeSpec, NodeStart, Part, ProcessId, Product, RunId, Signal, Snapshot};

/// The coordinator's first word to a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub run: RunId,
    /// The run's first coordinator. A node that finds its claim in the store shares that store.
    pub founder: ProcessId,
}

/// A node asks for a place in the gang.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub name: String,
    pub ranks: u32,
    pub node_rank: Option<u32>,
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// Where its ranks will listen, if their framework needs all to know.
    pub endpoint: Option<String>,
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
    /// The rank will never finish, and serves the others until they have.
    Serving {
        rank: u32,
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
    /// The node was warned of a preemption. One that `leaves` stays until it gets `Order::Release`.
    Warned {
        signal: Signal,
        leaves: bool,
    },
    /// A rank has a `Checkpointer`, so a warning leads to a save.
    Checkpointing,
    /// All its ranks have captured their parts.
    Captured(Snapshot),
    /// All its ranks have saved after a warning, and wait to be stopped.
    Parked,
    Kept(Kept),
    /// A rank waits for the newest snapshot to be durable.
    Awaited,
    /// Sent when it changes. An attempt begins as moving.
    Paced(Pace),
    Saw(Vec<Sighting>),
    /// From the coordinator's node, for `oarlock stacks`.
    StacksWanted,
    Heartbeat,
}

/// What a node's ranks have done in the time that a stall takes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pace {
    /// One has finished a step or begun a collective.
    Moving,
    /// None has, but all are computing.
    Quiet,
    Stuck,
}

/// Where a rank is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    pub rank: u32,
    pub responsiveness: Responsiveness,
    /// How many it has begun in PyTorch's default group.
    pub collectives: Option<u64>,
    /// Its main thread waits for another of its threads, as it does for a collective.
    pub is_blocked: bool,
    /// The main thread's, with the latest call last. Other threads follow after a blank line.
    pub stack: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Responsiveness {
    Running,
    Unresponsive,
    Stopped,
}

/// What a node is to do with the snapshots that it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Keeping {
    /// Of those `up_to` this index, only the newest complete one and those `pending` a write are still needed.
    Hold {
        series: String,
        up_to: u64,
        newest: Option<u64>,
        pending: Vec<u64>,
    },
    Write {
        series: String,
        index: u64,
    },
    Commit {
        series: String,
        index: u64,
        parts: Vec<Part>,
    },
    Settled {
        series: String,
        index: u64,
        error: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kept {
    Written { series: String, parts: Result<Vec<Part>, String> },
    Committed { series: String, error: Option<String> },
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
    /// The ranks are to save at their next step, and wait.
    WindUp,
    /// A node that is leaving holds nothing that is still needed.
    Release,
    Keep(Keeping),
    Inspect,
    /// These three are for the coordinator's own node: the term that it has won, a message for the user, and the
    /// answer to `StacksWanted`.
    Term(u32),
    Say(String),
    Stacks(String),
    /// Like `Say`, for a job that succeeds with a part of its work undone, and so is not cached.
    Unfinished(String),
    Heartbeat,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub attempt: u32,
    pub retries_used: u32,
    pub node_rank: u32,
    pub nodes: u32,
    pub first_rank: u32,
    pub world_size: u32,
    /// The nodes' endpoints, in order.
    pub peers: Vec<String>,
    /// These two are filled in by the coordinator's shell, which owns the sockets and the claims.
    pub term: u32,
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
    /// Of a preemption.
    Warn,
    /// The node is about to be taken away.
    Evict,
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
    /// The coordinator has left the job to a later stint, so the `Ended` that follows is not its outcome.
    Yielded,
    /// The agent could not take part at all.
    Unable(String),
    /// Bytes of a result that have gone to S3, and how many there are.
    Progress(u64, u64),
    /// Its ranks are gone and its logs are stored. If it `showed` output, that ends with a `Done` chunk.
    Done {
        showed: bool,
    },
}
