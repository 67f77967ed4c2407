//! A run's state, folded from its journals. This is the shape that `--json` prints.

mod account;
mod reader;
mod take;

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;
use oarlock_types::{
    Beginning, Failure, NodeStart, Outcome, Queued, Training, Value, ousted_report, short_job_id,
    split_job_id,
};
use serde::{Deserialize, Serialize};

pub use self::account::Account;
pub use self::reader::RunReader;
pub use self::take::Take;
use crate::metrics::{Latest, Metrics};
use crate::{Error, Result, Store};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl Status {
    pub fn of(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Succeeded { .. } => Self::Succeeded,
            Outcome::Failed { .. } => Self::Failed,
            Outcome::Cancelled { .. } => Self::Cancelled,
        }
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }

    pub fn name(self) -> &'static str {
        ["pending", "running", "succeeded", "failed", "cancelled"][self as usize]
    }
}

#[derive(Serialize)]
pub struct RunView {
    pub run: String,
    pub name: String,
    pub experiment: Option<String>,
    pub status: Status,
    pub created: Timestamp,
    pub ended: Option<Timestamp>,
    /// How often the user has resumed it.
    pub resumed: u32,
    #[serde(skip)]
    pub generation: u32,
    /// Why the scheduler does not run the workflow's function now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// The job in which that function runs, or will.
    #[serde(skip)]
    pub queued_driver: Option<Queued>,
    /// These three are filled in by `describe`.
    pub inputs: Option<serde_json::Value>,
    pub result: Option<serde_json::Value>,
    /// Those in the result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<serde_json::Value>,
    pub error: Option<String>,
    pub jobs: Vec<JobView>,
    /// Those that the workflow no longer called when it was resumed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier_jobs: Vec<JobView>,
    #[serde(skip)]
    pub beginning: Beginning,
    #[serde(skip)]
    pub value: Option<Value>,
    /// Once it is narrowed to a job: the results of the jobs among that one's inputs.
    #[serde(skip)]
    pub input_results: HashMap<String, Value>,
    /// The workflow's function may still call tasks.
    #[serde(skip)]
    pub is_driven: bool,
    /// No driver or agent holds a job that these journals do not show yet.
    #[serde(skip)]
    pub is_settled: bool,
}

#[derive(Clone, Serialize)]
pub struct JobView {
    pub id: String,
    pub task: String,
    pub parent: Option<String>,
    /// The jobs whose results were among its inputs, as handles.
    pub after: Vec<String>,
    pub status: Status,
    pub cached: bool,
    /// The job whose result the cache gave.
    pub cached_from: Option<String>,
    /// Why no stored result would do.
    pub miss: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_job: Option<String>,
    /// Why the scheduler does not run it now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// Who cancelled it, if that was not Oarlock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    pub retries: u32,
    pub failure: Option<Failure>,
    pub attempts: Vec<AttemptView>,
    pub account: Option<Account>,
    /// The latest of each `Checkpointer` that was stored, and the latest that could not be if it is newer.
    pub checkpoints: Vec<CheckpointView>,
    /// Filled in by `add_metrics`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, Latest>,
    /// One for each generation that called it.
    #[serde(skip)]
    pub takes: Vec<Take>,
}

#[derive(Clone, Default, Serialize)]
pub struct AttemptView {
    pub attempt: u32,
    pub world_size: u32,
    pub nodes: u32,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    pub starts: Vec<NodeStart>,
    pub failure: Option<Failure>,
    pub training: Option<Training>,
    /// The steps that a later attempt did again, and the time from its last step until that one could go on.
    pub steps_lost: Option<u64>,
    pub recovery_seconds: Option<f64>,
}

#[derive(Clone, Serialize)]
pub struct CheckpointView {
    /// A path, or a number among the job's own.
    pub series: String,
    pub index: u64,
    pub step: u64,
    pub error: Option<String>,
}

/// A line of `ls`.
#[derive(Serialize, Deserialize)]
pub struct RunSummary {
    pub run: String,
    pub name: String,
    pub experiment: Option<String>,
    pub status: Status,
    pub created: Timestamp,
    pub ended: Option<Timestamp>,
    pub job_count: usize,
    pub cached_count: usize,
}

impl RunView {
    pub(crate) fn summary(&self) -> RunSummary {
        RunSummary {
            run: self.run.clone(),
            name: self.name.clone(),
            experiment: self.experiment.clone(),
            status: self.status,
            created: self.created,
            ended: self.ended,
            job_count: self.jobs.len(),
            cached_count: self.jobs.iter().filter(|job| job.cached).count(),
        }
    }

    /// Reads the inputs and the result, which may lie in blobs. One that is damaged is left out.
    pub fn describe(&mut self, store: &Store) {
        self.inputs = self.beginning.inputs.as_ref().and_then(|value| store.plain(value).ok());
        if let Some(shown) = self.value.as_ref().and_then(|value| store.shown(value, &HashMap::new()).ok()) {
            (self.result, self.models) = (Some(shown.value), shown.models);
        }
    }

    pub fn add_metrics(&mut self, metrics: &mut Metrics) -> Result<()> {
        let read = metrics.read(&self.jobs, false);
        self.jobs.iter_mut().for_each(|job| job.metrics = metrics.latest(job));
        read
    }

    pub fn all_jobs(&self) -> impl Iterator<Item = &JobView> {
        self.jobs.iter().chain(&self.earlier_jobs)
    }

    /// The job that `query` names after the run's id and a hyphen, by the start of its id or by its task.
    pub fn job(&self, query: &str) -> Result<Option<&JobView>> {
        let wanted = split_job_id(query).1;
        let mut found: Vec<_> = self.jobs.iter().filter(|job| job.task == wanted).collect();
        if found.is_empty() {
            found.extend(self.all_jobs().filter(|job| split_job_id(&job.id).1.starts_with(wanted)));
        }
        match found[..] {
            _ if wanted.is_empty() => Ok(None),
            [job] => Ok(Some(job)),
            [] => Err(Error::NoSuchJob { query: wanted.into(), run: self.run.clone() }),
            _ => {
                let ids = found.iter().take(8).map(|job| short_job_id(&job.id).into()).collect();
                Err(Error::Ambiguous { query: query.into(), ids })
            }
        }
    }

    /// Those of the jobs among that job's inputs.
    pub fn results_for(&self, id: &str) -> HashMap<String, Value> {
        let after: HashSet<_> =
            self.all_jobs().filter(|job| job.id == id).flat_map(|job| &job.after).collect();
        let inputs = self.all_jobs().filter(|job| job.status == Status::Succeeded && after.contains(&job.id));
        inputs.filter_map(|job| Some((job.id.clone(), job.takes.last()?.value.clone()?))).collect()
    }

    /// Turns this into the view of one of its jobs.
    pub fn narrow(&mut self, id: &str) {
        self.jobs.append(&mut self.earlier_jobs);
        self.input_results = self.results_for(id);
        self.jobs.retain(|job| job.id == id);
        if let Some((job, take)) = self.jobs.first().and_then(|job| Some((job, job.takes.last()?))) {
            (self.status, self.ended, self.error) =
                (job.status, take.ended, job.report(self.beginning.origin.is_some()));
            self.beginning.inputs.clone_from(&take.inputs);
            self.value = take.value.clone().filter(|_| job.status == Status::Succeeded);
        }
    }

    /// Narrows this to the job that `query` names, if it names one, and returns that job's id.
    pub fn narrow_by(&mut self, query: &str) -> Result<Option<String>> {
        let id = self.job(query)?.map(|job| job.id.clone());
        Ok(id.inspect(|id| self.narrow(id)))
    }
}

impl JobView {
    pub fn take_in(&self, generation: u32) -> Option<&Take> {
        self.takes.iter().find(|take| take.generation == generation)
    }

    pub fn queued(&self) -> Option<&Queued> {
        self.takes.iter().rev().find_map(|take| take.queued.as_ref())
    }

    pub fn report(&self, resumable: bool) -> Option<String> {
        let take = self.takes.last()?;
        let first_attempt = take.attempts.first().map_or(0, |first| first.attempt);
        let retries = first_attempt + self.retries;
        let failed =
            take.outcome.as_ref().and_then(|it| it.report(&self.task, retries, Some(&self.id), resumable));
        failed.or_else(|| Some(ousted_report(&self.task, self.remark.as_ref()?)))
    }
}
