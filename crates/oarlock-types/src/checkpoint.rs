//! Snapshots in the agents' memory, and the checkpoints that they become. `docs/store.md` has the format.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The state of all ranks after one step. Each rank has a part of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// A `Checkpointer`'s path, or its number among the job's own.
    pub series: String,
    /// Rises within a series, through attempts and runs.
    pub index: u64,
    pub step: u64,
    pub world_size: u32,
    pub keep: u32,
    pub urgency: Urgency,
}

/// When a snapshot goes to the store. The newest always does when its job ends or is preempted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Urgency {
    /// Now and then.
    Sometime,
    /// As soon as the store is free, unless there is a newer one by then.
    Soon,
    Certainly,
}

/// One rank's file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub rank: u32,
    pub file: String,
    pub size: u64,
    pub xxh128: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub index: u64,
    pub step: u64,
    pub created: Timestamp,
    /// The job and the key of the one call that did all this training.
    pub origin: Option<String>,
    pub parts: Vec<Part>,
}

/// What a `Checkpointer` saw of one attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub first_step: u64,
    pub last_step: u64,
    /// When it was restored, and when its last step ended.
    pub began: Timestamp,
    pub ended: Timestamp,
    pub saving_seconds: f64,
    pub snapshots: u64,
    pub restored_from: Option<Restored>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restored {
    Memory,
    Store,
}
