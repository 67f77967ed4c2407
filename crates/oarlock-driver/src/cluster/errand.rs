//! A job on its way to a cluster, and once it is there.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

use oarlock_backends::Needs;
use oarlock_store::Run;
use oarlock_types::{JobSpec, Operator, Queued};
use serde::{Deserialize, Serialize};

use super::{kubernetes, slurm};
use crate::steward::Commission;
use crate::supervisor::Interrupt;

pub(crate) struct Errand {
    pub(crate) run: Run,
    pub(crate) generation: u32,
    pub(crate) job: String,
    pub(crate) needs: Needs,
    pub(crate) directory: PathBuf,
    pub(crate) cargo: Cargo,
    /// Its code, for nodes that do not see this machine's disk.
    pub(crate) files: Vec<PathBuf>,
    /// The submitter's, for pods that have none of these names. A task has them in its spec.
    pub(crate) variables: BTreeMap<String, String>,
    /// Nothing is started.
    pub(crate) is_preview: bool,
    /// The preview is this operator's resource, and all that it needs is stored.
    pub(crate) export: Option<Operator>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Cargo {
    Task(Box<Commission>),
    /// Each node makes a spec like this one from the arguments.
    Launch(Vec<OsString>, Box<JobSpec>),
    /// The function of a detached workflow.
    Drive,
}

pub(crate) enum Seat {
    Queue(Queued),
    /// A steward in the user's allocation.
    Child(std::process::Child),
    /// The script or the manifests. Of jobs that share a script, the first has it.
    Preview(Option<String>),
}

/// Shows a job's output, and tidies up after it.
pub(crate) enum Escort {
    Batch(Rc<slurm::Batch>),
    Pods(Option<Box<kubernetes::Lease>>),
}

pub(crate) struct Handed {
    pub(crate) seat: Seat,
    pub(super) escort: Escort,
    /// The reason for waiting that the user was last told, of this job or one like it.
    pub(super) told: Rc<RefCell<String>>,
    /// It came during the submission.
    pub(super) interrupt: Option<Interrupt>,
}
