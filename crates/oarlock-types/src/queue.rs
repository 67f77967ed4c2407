//! Jobs that a cluster's scheduler has.

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Failure, KubernetesJob, SlurmJob};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Queued {
    Slurm(SlurmJob),
    Kubernetes(KubernetesJob),
}

impl Queued {
    pub fn id(&self) -> &str {
        match self {
            Self::Slurm(job) => &job.id,
            Self::Kubernetes(job) => &job.name,
        }
    }
}

impl std::fmt::Display for Queued {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Slurm(job) => write!(f, "Slurm job {}", job.id),
            Self::Kubernetes(job) => write!(f, "Job {}/{}", job.namespace, job.name),
        }
    }
}

/// For each node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Resources {
    pub cpu: Option<f64>,
    pub memory: Option<f64>,
    pub gpu: Option<u32>,
    pub gpu_type: Option<String>,
    pub disk: Option<f64>,
}

/// What the scheduler says of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// With its reason.
    Waiting(String),
    /// Or nothing else is known.
    Running,
    Failed(Failure),
    Cancelled(String),
    /// It has no record of the job, and left no word.
    Forgotten(String),
}

impl Standing {
    pub fn is_in_queue(&self) -> bool {
        matches!(self, Self::Waiting(_) | Self::Running)
    }
}

/// One start of a job's nodes. The job goes on in another after a preemption, or after it has lost an agent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stint {
    pub number: u32,
    pub retries_used: u32,
    pub nodes: u32,
    /// An earlier generation of the run, perhaps with other code, has had attempts.
    pub is_resumed: bool,
}

/// How a stint ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    /// The highest number stands for the job's last.
    pub stint: u32,
    /// Its last, if it had one.
    pub attempt: Option<u32>,
    /// `None` if the job has ended. The kind is `timeout` at a time limit, which an attempt shows as a preemption.
    pub failure: Option<Failure>,
    /// Differs from the stint before's if the job has stored a later checkpoint or other state.
    pub progress: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or text")]
enum Amount {
    Number(f64),
    Text(String),
}

/// Of a setting.
pub(crate) fn text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Ok(match Amount::deserialize(from)? {
        Amount::Number(number) => number.to_string(),
        Amount::Text(text) => text,
    })
}
