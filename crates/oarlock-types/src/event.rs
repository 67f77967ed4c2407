//! What a job's journal holds.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Failure, Signal};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub created: Timestamp,
    pub id: String,
}

impl RunId {
    pub fn job_id(&self, index: u32) -> String {
        format!("{}-{index}", self.id)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Submitted {
        task: String,
        retries: u32,
        writer: ProcessId,
    },
    AttemptStarted {
        attempt: u32,
        world_size: u32,
        nodes: u32,
    },
    RanksStarted {
        attempt: u32,
        start: NodeStart,
    },
    /// An attempt ends without a failure when it succeeds, is cancelled, makes room for more nodes or starts over.
    AttemptEnded {
        attempt: u32,
        failure: Option<Failure>,
        again: bool,
    },
    Ended {
        outcome: Outcome,
    },
    /// A task's result as JSON text, if it is small and plain data.
    Returned {
        value: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Outcome {
    /// `result_rank` is the lowest rank that returned a value.
    Succeeded {
        attempt: u32,
        result_rank: Option<u32>,
    },
    /// `attempt` is `None` if the job failed before or between attempts.
    Failed {
        attempt: Option<u32>,
        failure: Failure,
    },
    Cancelled {
        signal: Signal,
    },
}

/// How one node's ranks came to be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStart {
    pub node: String,
    pub mode: StartMode,
    /// Modules that were imported before the ranks started.
    pub preloaded: Vec<String>,
    /// Why more could not be.
    pub reason: Option<String>,
}

/// From warmest to coldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartMode {
    Forked,
    /// A new interpreter that did its imports during the attempt before.
    Standby,
    Fresh,
}

/// Names one process for all time, so that a reader can tell a running job from a dead one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    /// The boot and the PID namespace in which `pid` has meaning.
    pub space: String,
    pub pid: i32,
    pub start_ticks: u64,
}
