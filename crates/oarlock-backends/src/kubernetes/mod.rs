//! Kubernetes: manifests for it, its API, and what its objects' states mean.

mod api;
mod board;
mod fate;
mod kubeflow;
mod manifests;

pub use self::api::Api;
pub(crate) use self::board::{standing, withdraw};
pub use self::fate::{DEATHS, Death, VERDICT};
pub use self::manifests::{EVICTED, HOME, Manifests, job_name, shares, yaml};
