//! Kubernetes: manifests for it, its API, and what its objects' states mean.

mod api;
mod board;
mod fate;
mod kubeflow;
mod manifests;
mod scheduler;

pub use self::api::Api;
pub use self::fate::{BEGUN, DEATHS, Death, VERDICT};
pub use self::manifests::{EVICTED, HOME, Manifests, job_name, shares, yaml};
pub(crate) use self::scheduler::{standing, withdraw};
