//! Kubernetes' jobs and settings, and the images that its pods run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};

use crate::queue::text;
use crate::{Blob, duration, size};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KubernetesJob {
    /// Of its first Job, which owns its other objects.
    pub name: String,
    pub namespace: String,
    /// The API server, as the submitter's kubeconfig has it. A reader asks no other.
    pub server: String,
    /// Tried first, of the reader's contexts that lead there.
    pub context: Option<String>,
}

/// A profile's settings, as `docs/kubernetes.md` describes them. Durations are in seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesProfile {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub image: Option<String>,
    pub registry: Option<String>,
    pub python: String,
    pub pod: Map<String, Value>,
    pub container: Map<String, Value>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub gpus: Option<u32>,
    pub gpu_resource: String,
    pub gpu_label: String,
    #[serde(deserialize_with = "seconds")]
    pub grace: f64,
    #[serde(deserialize_with = "seconds")]
    pub join_timeout: f64,
    #[serde(deserialize_with = "seconds")]
    pub keep: f64,
    #[serde(deserialize_with = "bytes")]
    pub max_source: u64,
    pub max_jobs: u32,
}

impl Default for KubernetesProfile {
    fn default() -> Self {
        Self {
            context: None,
            namespace: None,
            image: None,
            registry: None,
            python: "python3".into(),
            pod: Map::new(),
            container: Map::new(),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            gpus: None,
            gpu_resource: "nvidia.com/gpu".into(),
            gpu_label: "nvidia.com/gpu.product".into(),
            grace: 30.0,
            join_timeout: 3600.0,
            keep: 60.0,
            max_source: 100 << 20,
            max_jobs: 100,
        }
    }
}

fn seconds<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    duration::parse(&text(from)?).map(|time| time.as_secs_f64()).map_err(de::Error::custom)
}

fn bytes<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    size::parse(&text(from)?).map(|bytes| bytes as u64).map_err(de::Error::custom)
}

/// What a pod has from its submitter, so that it submits further jobs as that would.
#[derive(Clone, Serialize, Deserialize)]
pub struct Heritage {
    pub profile_name: String,
    /// With its namespace filled in.
    pub profile: KubernetesProfile,
    /// `None` in an export, which may be given to any cluster.
    pub server: Option<String>,
    /// The project's root, which has this path in the pods too.
    pub root: PathBuf,
    /// The project's files, unless the pods share them.
    pub source: Option<Blob>,
    /// By the id of an `Image`, what it was built as.
    pub images: BTreeMap<String, String>,
}

impl Heritage {
    /// In the directory that `variables::POD` names.
    pub const FILE: &str = "heritage.json";
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum Image {
    Ready(String),
    Recipe(Box<Recipe>),
}

/// An `oarlock.Image`.
#[derive(Clone, Debug, Deserialize)]
pub struct Recipe {
    /// The digest of its arguments as they were written, by which a process knows that it runs in it.
    pub id: String,
    pub packages: Vec<String>,
    pub apt: Vec<String>,
    pub python: String,
    pub cuda: Option<String>,
    pub base: Option<String>,
    pub env: BTreeMap<String, String>,
    pub registry: Option<String>,
}

/// A Kubeflow operator's resource.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operator {
    PyTorchJob,
    TFJob,
    TrainJob,
}
