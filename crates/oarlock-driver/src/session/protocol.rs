//! What the SDK asks of its driver: on each connection, one request and then one reply. The other half is
//! `oarlock._client`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use oarlock_store::{JobView, Model, Status};
use oarlock_types::{
    Blob, Failure, Image, Operator, Origin, Outcome, Parts, Resources, Setting, Signal, Uses, Value,
};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// What `Begin` needs to resume a run.
    Inspect {
        run: String,
    },
    Begin(Box<Begin>),
    Submit {
        scope: Scope,
        task: Box<Definition>,
        calls: Vec<Arguments>,
    },
    /// `waiter` is the job whose rank asks. With `values`, the results are brought to this machine.
    Wait {
        jobs: Vec<String>,
        waiter: Option<String>,
        values: bool,
    },
    Status {
        job: String,
        waiter: Option<String>,
    },
    /// Answers once other processes can find the job.
    Flush {
        job: String,
    },
    /// Answers once the jobs that this driver has for a cluster need it no more.
    Settle {},
    /// Has a job on the cluster run the function of a run that has just begun.
    /// `images` are all that its tasks name, and `image` is its own unless the profile has one.
    Defer {
        run: String,
        image: Option<Image>,
        images: Vec<Image>,
        env: BTreeMap<String, String>,
    },
    /// What `oarlock doctor` finds without a job.
    Examine {},
    /// Why this process could not submit to Kubernetes, or `null`.
    Rights {},
    /// Stores the project's files and `values` with a run, and builds `images`.
    Export {
        run: String,
        values: Vec<Value>,
        images: Vec<Option<Image>>,
    },
    /// Brings one of those values, and unpacks the files.
    Fetch {
        owner: String,
        value: Value,
        source: Blob,
        into: PathBuf,
    },
    /// The whole id of the job that `query` names.
    Find {
        query: String,
    },
    Cancel {
        jobs: Vec<String>,
        signal: Signal,
    },
    Delete {
        job: String,
    },
    End {
        run: String,
        how: End,
        wait: bool,
    },
    /// As `oarlock show --json` prints it.
    View {
        run: String,
    },
    SaveModel {
        owner: String,
        model: Box<Model>,
    },
    LoadModel {
        owner: String,
        query: String,
    },
    Metrics {
        job: String,
        rank: Option<u32>,
        system: bool,
    },
    Stamp {
        location: String,
        is_dir: bool,
    },
    Import {
        owner: String,
        url: String,
        is_dir: bool,
    },
}

#[derive(Deserialize)]
pub(super) struct Begin {
    pub(super) run: String,
    pub(super) name: String,
    pub(super) experiment: Option<String>,
    pub(super) origin: Origin,
    pub(super) inputs: Value,
    pub(super) kind: Kind,
    pub(super) resume: bool,
    pub(super) dry_run: bool,
    /// The dry run's job is to become this operator's resource.
    pub(super) export: Option<Operator>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Workflow,
    /// A task that a program calls for its result alone, so it stops if that program is killed.
    Call,
    /// A task that `oarlock run` runs.
    Command,
    /// A task that is submitted, and needs nobody afterwards.
    Submission,
    /// Another driver's run, for which this one only runs the calls of a rank that has lost that driver.
    Borrowed,
}

/// Where a call is made.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Scope {
    pub(super) run: String,
    pub(super) generation: u32,
    pub(super) parent: Option<String>,
    /// How many jobs stand above it.
    pub(super) depth: u32,
    pub(super) no_cache: bool,
    /// The parent's, on a cluster.
    #[serde(default)]
    pub(super) stint: u32,
}

/// A task, as it is at the moment of a call.
#[derive(Deserialize)]
pub(super) struct Definition {
    pub(super) name: String,
    pub(super) gang: Option<Gang>,
    pub(super) resources: Resources,
    pub(super) limits: Resources,
    pub(super) image: Option<Image>,
    pub(super) retries: u32,
    pub(super) timeout: Option<f64>,
    pub(super) stall_timeout: Option<f64>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) fork: bool,
    pub(super) cache: bool,
    pub(super) parts: Parts,
    pub(super) setting: Setting,
    pub(super) code: PathBuf,
    /// That, and those that it names.
    pub(super) files: Vec<PathBuf>,
}

#[derive(Deserialize)]
pub(super) struct Gang {
    #[serde(flatten)]
    pub(super) framework: Framework,
    pub(super) min_nodes: u32,
    pub(super) nodes: u32,
    /// `None` is one for each GPU, or one.
    pub(super) procs_per_node: Option<u32>,
}

#[derive(Deserialize)]
#[serde(tag = "framework", rename_all = "lowercase")]
pub(super) enum Framework {
    Torch,
    TensorFlow { roles: Vec<Role>, evaluator_timeout: f64 },
    Jax,
}

#[derive(Deserialize)]
pub(super) struct Role {
    pub(super) name: String,
    pub(super) count: u32,
    pub(super) resources: Resources,
}

#[derive(Deserialize)]
pub(super) struct Arguments {
    pub(super) job: String,
    pub(super) inputs: Value,
    /// Where a part's digest is the id of a job in `after`, the digest of that job's result takes its place.
    pub(super) parts: Parts,
    pub(super) after: Vec<String>,
    /// Only the ranks read it.
    pub(super) for_ranks: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum End {
    Returned(Option<Value>),
    /// With the outcome of its first job.
    AsItsJob,
    Raised(String),
    Interrupted(Signal),
}

/// How a job ended. In a dry run, one that would run stays pending.
#[derive(Clone, Default, Serialize)]
pub(super) struct Ending {
    pub(super) job: String,
    pub(super) task: String,
    pub(super) status: Status,
    /// The result, or the exception.
    pub(super) value: Option<Value>,
    pub(super) uses: Uses,
    pub(super) failure: Option<Failure>,
    pub(super) report: Option<String>,
    /// It could not be run, or its result cannot be had.
    pub(super) refusal: Option<String>,
}

impl Ending {
    pub(super) fn of(job: &JobView) -> Self {
        let take = job.takes.last().cloned().unwrap_or_default();
        let (value, uses, failure) = (take.value, take.uses, job.failure.clone());
        Self {
            job: job.id.clone(),
            task: job.task.clone(),
            status: job.status,
            value,
            uses,
            failure,
            report: job.report(true),
            refusal: None,
        }
    }

    pub(super) fn with(self, outcome: &Outcome) -> Self {
        let failure =
            if let Outcome::Failed { failure, .. } = outcome { Some(failure.clone()) } else { None };
        Self { status: Status::of(outcome), failure, ..self }
    }
}
