//! The job that a steward answers for, and what it records of that.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use oarlock_os::off_loop;
use oarlock_store::{Journal, Owner, Run, Store, Take};
use oarlock_types::{
    Beginning, Call, Departure, Event, Failure, JobSpec, Outcome, Policy, Program, RunId, Value, split_job_id,
};
use serde::{Deserialize, Serialize};

use super::history;
use crate::cluster::Posted;
use crate::cluster::posting::Terms;
use crate::{Error, Launched};

/// Stands for a job's last stint, whatever its number.
const LAST: u32 = u32::MAX;

/// A call of a task, as it waits for its steward.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Commission {
    pub(crate) spec: JobSpec,
    pub(crate) share_gpus: bool,
    pub(crate) prefix: String,
    /// From a dry run, for the run that it becomes.
    pub(crate) beginning: Option<Beginning>,
    pub(crate) is_whole_run: bool,
}

impl Commission {
    fn call(&self) -> Result<(&Call, serde_json::Value), Error> {
        let call = self.spec.call().ok_or(Error::Refused("the job is no task's".into()))?;
        Ok((call, serde_json::from_str(&call.brief).map_err(io::Error::from)?))
    }

    /// Blocks.
    pub(crate) fn retrieve_inputs(&self, store: &Store, owner: &Owner) -> Result<(), Error> {
        let (_, brief) = self.call()?;
        let results = brief["results"].as_object().into_iter().flat_map(|results| results.values());
        let mut values = results.chain([&brief["inputs"]]).filter_map(|json| Value::deserialize(json).ok());
        (values.try_for_each(|value| store.retrieve(owner, &value)))
            .map_err(|error| Error::Refused(format!("the inputs of {} are lost: {error}", self.spec.name)))
    }

    /// Makes a dry run's call that of `run`.
    pub(super) fn adopt(&mut self, run: &RunId) -> Result<(), Error> {
        let (_, mut brief) = self.call()?;
        if let Program::Task(call) = &mut self.spec.program {
            (call.job, call.run, call.generation) =
                (format!("{}-{}", run.id, split_job_id(&call.job).1), run.clone(), 0);
            (brief["scope"]["run"], brief["scope"]["parent"]) =
                (run.id.clone().into(), call.job.clone().into());
            (brief["scope"]["generation"], brief["code"]) = (0.into(), call.code.to_string_lossy().into());
            call.brief = brief.to_string();
        }
        self.is_whole_run = true;
        Ok(())
    }

    pub(super) fn posted(self) -> Posted {
        Posted::Task { spec: Box::new(self.spec), share_gpus: self.share_gpus }
    }
}

pub(super) struct Charge {
    pub(super) run: Run,
    pub(super) generation: u32,
    pub(super) job: String,
    pub(super) name: String,
    pub(super) key: String,
    pub(super) policy: Policy,
    pub(super) prefix: String,
    pub(super) journal: Journal,
    work: Posted,
    /// The run may have nobody else to file it away.
    is_whole_run: bool,
}

impl Charge {
    /// `is_new` says that nobody has recorded the run yet.
    pub(super) fn of_launch(
        run: Run,
        (name, policy): (String, Policy),
        args: Vec<OsString>,
        sources: Option<PathBuf>,
        is_new: bool,
    ) -> Self {
        let journal =
            if is_new { Journal::begin_script(&run, &name, policy.retries) } else { Journal::open(&run, 0) };
        journal.record(None, Event::Orphaned);
        let (job, work, (key, prefix)) =
            (run.id.script_job(), Posted::Launch { args, sources }, Default::default());
        Self { run, generation: 0, job, name, key, policy, prefix, journal, work, is_whole_run: true }
    }

    pub(super) fn of_task(run: Run, commission: Commission, is_new: bool) -> Result<Self, Error> {
        let (name, policy, (call, brief)) =
            (commission.spec.name.clone(), commission.spec.policy.clone(), commission.call()?);
        let (job, generation, key) = (call.job.clone(), call.generation, call.key.clone());
        let journal = Journal::open(&run, generation);
        if is_new {
            commission.retrieve_inputs(&run.store, &Owner(job.clone()))?;
            let foreign =
                || Error::Refused("this script is another run's; --dry-run makes one to submit".into());
            let (beginning, inputs) = (
                commission.beginning.clone().ok_or_else(foreign)?,
                Value::deserialize(&brief["inputs"]).ok(),
            );
            journal.record(None, Event::Began(Box::new(Beginning { inputs: inputs.clone(), ..beginning })));
            let (task, retries) = (name.clone(), policy.retries);
            journal
                .record(Some(&job), Event::Called { task, retries, parent: None, inputs, after: Vec::new() });
        }
        journal.record(None, Event::Orphaned);
        let (prefix, is_whole_run) = (commission.prefix.clone(), commission.is_whole_run);
        Ok(Self {
            run,
            generation,
            job,
            name,
            key,
            policy,
            prefix,
            journal,
            work: commission.posted(),
            is_whole_run,
        })
    }

    pub(super) fn record(&self, event: Event) {
        self.journal.record(Some(&self.job), event);
    }

    pub(super) fn end(&self, outcome: Outcome) -> Outcome {
        self.record(Event::Ended { outcome: outcome.clone() });
        outcome
    }

    pub(super) fn launched(&self, outcome: Outcome) -> Launched {
        Launched::new(outcome, &self.name, self.policy.retries, Some(&self.job))
    }

    pub(super) async fn is_cancelled(&self) -> bool {
        super::is_cancelled(&self.run, self.generation, &self.job).await
    }

    /// It reads all of the run's journals, so a job's first start does without it.
    pub(super) async fn past(&self) -> Result<Take, Error> {
        self.journal.stored().await.ok();
        let run = self.run.clone();
        let view = off_loop(move || run.view()).await?;
        let job = view.all_jobs().find(|job| job.id == self.job);
        Ok(job.and_then(|job| job.take_in(self.generation)).cloned().unwrap_or_default())
    }

    pub(super) fn depart(&self, past: &Take, stint: u32, attempt: Option<u32>, failure: Option<Failure>) {
        let progress =
            failure.as_ref().map(|_| history::progress(past, &self.run, &self.job)).unwrap_or_default();
        self.record(Event::Departed(Departure { stint, attempt, failure, progress }));
    }

    /// Says that the job's last output has been written.
    pub(super) fn depart_for_good(&self) {
        self.depart(&Take::default(), LAST, None, None);
    }

    /// For the stint that follows `past`.
    pub(super) fn next(&self, past: &Take) -> Result<(Posted, Terms), Error> {
        let ((stint, first_attempt), mut work) = (history::next(past, &self.policy), self.work.clone());
        if let Posted::Task { spec, .. } = &mut work
            && let Program::Task(call) = &mut spec.program
        {
            // Its key stands for a job that had all its nodes throughout.
            call.cache
                .take_if(|_| past.attempts.iter().any(|attempt| attempt.nodes != self.policy.max_nodes));
        }
        Ok((
            work,
            Terms { run: self.run.id.clone(), secret: oarlock_os::new_secret()?, stint, first_attempt },
        ))
    }

    pub(super) async fn close(&self) {
        self.journal.close().await.ok();
        if self.is_whole_run {
            let run = self.run.clone();
            off_loop(move || run.summarise()).await.ok();
        }
    }
}
