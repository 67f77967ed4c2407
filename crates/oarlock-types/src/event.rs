//! What a run's journals hold.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Departure, Failure, FailureKind, Queued, Signal, Training, Uses, Value};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub created: Timestamp,
    pub id: String,
}

impl RunId {
    /// The only job of a launched script.
    pub fn script_job(&self) -> String {
        format!("{}-0", self.id)
    }
}

/// A job's id is its run's, a hyphen, and its own part.
pub fn split_job_id(id: &str) -> (&str, &str) {
    id.split_once('-').unwrap_or((id, ""))
}

/// As much of a job's id as people need to type.
pub fn short_job_id(id: &str) -> &str {
    id.get(..split_job_id(id).0.len() + 9).unwrap_or(id)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// A journal's first line. A run's generation is 0, and one more with each resume.
    Opened {
        writer: ProcessId,
        generation: u32,
    },
    /// This agent has lost its driver, and takes no further job.
    Orphaned,

    Began(Box<Beginning>),
    /// The workflow's function has ended.
    Finished(Conclusion),
    /// The generation's driver has gone, and left the run to what is queued.
    Entrusted,

    Called {
        task: String,
        retries: u32,
        parent: Option<String>,
        inputs: Option<Value>,
        /// The jobs whose results are among its inputs.
        after: Vec<String>,
    },
    /// Why no stored result would do.
    Missed {
        reasons: Vec<String>,
    },
    /// The result is that of `from`: another job through the cache, or this one before a resume.
    Reused {
        key: String,
        from: String,
    },
    /// A scheduler has the job, so it lives with no writer. Without a job, it has the run's next driver.
    Queued {
        key: String,
        place: Queued,
    },
    Departed(Departure),
    /// Who cancelled the job, if that was not Oarlock.
    Ousted {
        remark: String,
    },
    /// This journal's agent runs the job.
    Taken {
        key: String,
        holds: Holding,
        /// Higher for each coordinator that has taken over from a lost one.
        #[serde(default)]
        term: u32,
    },
    /// The job goes on for as long as this journal's writer lives, even if its coordinator is lost.
    Watching,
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
        #[serde(default)]
        uses_retry: bool,
    },
    Trained {
        attempt: u32,
        training: Training,
    },
    /// A snapshot is durable, or could not be written.
    Checkpointed {
        series: String,
        index: u64,
        step: u64,
        error: Option<String>,
    },
    /// The result, or the exception if the job is about to end as failed.
    Produced {
        value: Option<Value>,
        uses: Uses,
    },
    Ended {
        outcome: Outcome,
    },
    /// The job that submitted this one has seen it fail.
    Handled,
    Deleted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Beginning {
    pub name: String,
    pub experiment: Option<String>,
    /// `None` for a launched script.
    pub origin: Option<Origin>,
    pub inputs: Option<Value>,
    /// The process that runs the workflow's function, while the run depends on it.
    pub caller: Option<ProcessId>,
    /// The run is one job, and has that job's outcome.
    pub is_job: bool,
}

/// A job's share of its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub millicpus: u64,
    pub memory: u64,
    pub gpus: Vec<String>,
}

/// How `oarlock resume` calls the function again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub directory: PathBuf,
    pub path: Vec<PathBuf>,
    pub module: String,
    /// The script, if `module` is `__main__`.
    pub file: Option<PathBuf>,
    pub package: Option<String>,
    /// `None` if the function cannot be found by name.
    pub name: Option<String>,
    /// The inputs that were given by position.
    pub positional: Vec<String>,
    pub is_map: bool,
    pub no_cache: bool,
    #[serde(default)]
    pub profile: Option<String>,
    /// The defaults that are numbers, by their flags' names, such as `hp.lr`. Text may be a secret.
    #[serde(default)]
    pub defaults: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Conclusion {
    Succeeded { result: Option<Value> },
    Failed { error: String },
    Cancelled,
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

impl Outcome {
    /// Of a job that had no attempt of its own.
    pub const REUSED: Self = Self::Succeeded { attempt: 0, result_rank: None };
    pub const CANCELLED: Self = Self::Cancelled { signal: Signal::TERM };

    /// Of a job that could not be started.
    pub fn unable(cause: &impl ToString) -> Self {
        Self::Failed { attempt: None, failure: Failure::new(FailureKind::Startup, cause.to_string()) }
    }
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
