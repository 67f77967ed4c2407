//! Slurm's jobs and settings.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::queue::text;
use crate::{duration, size};

/// A job's place in Slurm.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SlurmJob {
    /// `12`, or `12_3` in an array.
    pub id: String,
    pub cluster: String,
    pub user: u32,
    /// The file with its standard error, where Slurm says why it ended a job.
    pub errors: PathBuf,
}

/// A profile's settings, as `docs/slurm.md` describes them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmProfile {
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    #[serde(deserialize_with = "time_limit")]
    pub time: Option<String>,
    pub constraint: Option<String>,
    pub cpus: Option<u32>,
    #[serde(deserialize_with = "memory")]
    pub memory: Option<u64>,
    pub gpus: Option<u32>,
    pub gpu_type: Option<String>,
    pub setup: Vec<String>,
    pub venv: Option<PathBuf>,
    pub container: Vec<String>,
    pub python: Option<PathBuf>,
    pub sbatch: Vec<String>,
    pub srun: Vec<String>,
    pub driver_sbatch: Option<Vec<String>>,
    #[serde(deserialize_with = "grace")]
    pub grace: Option<Duration>,
    pub idle_requeues: Option<u32>,
    pub max_jobs: Option<u32>,
}

/// In Slurm's own form.
fn time_limit<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let text = text(from)?;
    if text.parse::<f64>().is_ok() {
        return Err(de::Error::custom(format!(
            "{text} is minutes to Slurm and seconds to Oarlock; write \"{text}m\" or \"4h\""
        )));
    }
    if text.chars().all(|c| c.is_ascii_digit() || ":-".contains(c)) {
        return Ok(Some(text));
    }
    let minutes = duration::parse(&text).map_err(de::Error::custom)?.as_secs().div_ceil(60).max(1);
    Ok(Some(format!("{}:{:02}:00", minutes / 60, minutes % 60)))
}

fn memory<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    match size::parse(&text(from)?).map_err(de::Error::custom)? as u64 {
        small @ ..1_048_576 => Err(de::Error::custom(format!("{small} bytes is too little; write \"8Gi\""))),
        bytes => Ok(Some(bytes)),
    }
}

fn grace<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    duration::parse(&text(from)?).map(Some).map_err(de::Error::custom)
}
