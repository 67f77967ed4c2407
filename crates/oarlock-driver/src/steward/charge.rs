//! Finds the job that a script is for, and begins a run for one that was given to `sbatch` by hand.

use std::ffi::OsString;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use oarlock_backends::slurm::OwnJob;
use oarlock_store::{Journal, Owner, Run, Store};
use oarlock_types::{Beginning, Event, JobSpec, Policy, Program, RunId, Value, split_job_id};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::cluster::{Posted, SOURCES, private};

/// A call of a task, as it waits in a file beside its script.
#[derive(Serialize, Deserialize)]
pub(crate) struct Commission {
    pub(crate) spec: JobSpec,
    pub(crate) share_gpus: bool,
    pub(crate) prefix: String,
    /// From a dry run, for the run that it becomes.
    pub(crate) beginning: Option<Beginning>,
    pub(crate) is_whole_run: bool,
}

pub enum Duty {
    Tasks(PathBuf),
    Launch { name: String, policy: Box<Policy>, args: Vec<OsString> },
}

pub(super) struct Charge {
    pub(super) run: Run,
    pub(super) generation: u32,
    pub(super) job: String,
    pub(super) name: String,
    pub(super) policy: Policy,
    pub(super) work: Posted,
    pub(super) prefix: String,
    pub(super) journal: Journal,
    /// The run may have nobody else to file it away.
    pub(super) is_whole_run: bool,
}

/// The run of a script that has none yet, and whether it is new. Its id lets a requeued job find it.
fn own_run(store: &Store, own: &OwnJob) -> Result<(Run, bool), Error> {
    let start = &blake3::hash(format!("{} {}", own.place.cluster, own.place.id).as_bytes()).to_hex()[..8];
    let earlier = if own.restarts > 0 { store.runs()? } else { Vec::new() };
    if let Some(id) = earlier.into_iter().find(|run| run.id.starts_with(start)) {
        return Ok((store.run(id), false));
    }
    let new = oarlock_os::new_run_id()?;
    let run = store.run(RunId { id: format!("{start}{}", &new.id[start.len()..]), ..new });
    run.claim_generation(0)?;
    fs_err::create_dir_all(run.batch_directory(0))?;
    Ok((run, true))
}

fn commission(file: &Path, index: usize) -> Result<Commission, Error> {
    let gone = |error| {
        Error::Refused(format!(
            "{error}; its job has ended or `oarlock gc` has run, and --dry-run makes a new script"
        ))
    };
    let line = io::BufReader::new(fs_err::File::open(file).map_err(gone)?).lines().nth(index);
    let line = line.ok_or_else(|| Error::Refused(format!("{} has no job {index}", file.display())))??;
    serde_json::from_str(&line).map_err(|_| {
        Error::Refused(format!("{} is damaged, or another version of Oarlock wrote it", file.display()))
    })
}

/// Makes a dry run's call that of `run`, with files of its own, since `gc` may remove the dry run's while it trains.
fn adopt(mut commission: Commission, run: &Run, file: &Path) -> Result<Commission, Error> {
    if let Program::Task(call) = &mut commission.spec.program {
        for entry in fs_err::read_dir(call.code.with_file_name(""))? {
            let entry = entry?;
            if entry.path().extension().is_none() {
                fs_err::copy(entry.path(), file.with_file_name(entry.file_name()))?;
            }
        }
        call.code = file.with_file_name(call.code.file_name().unwrap_or_default());
        (call.job, call.run) = (format!("{}-{}", run.id.id, split_job_id(&call.job).1), run.id.clone());
        let mut brief: serde_json::Value = serde_json::from_str(&call.brief).map_err(io::Error::from)?;
        (brief["scope"]["run"], brief["scope"]["parent"]) =
            (run.id.id.clone().into(), call.job.clone().into());
        (call.generation, brief["scope"]["generation"], brief["code"]) =
            (0, 0.into(), call.code.to_string_lossy().into());
        call.brief = brief.to_string();
    }
    commission.is_whole_run = true;
    serde_json::to_writer(private(file)?, &commission).map_err(io::Error::from)?;
    Ok(commission)
}

impl Charge {
    /// `run` is `None` where the user has submitted the script.
    pub(super) fn new(
        store: &Store,
        own: &OwnJob,
        is_within: bool,
        run: Option<RunId>,
        duty: Duty,
    ) -> Result<Self, Error> {
        let is_by_hand = run.is_none();
        let (run, is_new) = run.map_or_else(|| own_run(store, own), |id| Ok((store.run(id), false)))?;
        let (charge, key) = match duty {
            Duty::Launch { name, policy, args } => {
                let journal = if is_new {
                    Journal::begin_script(&run, &name, policy.retries)
                } else {
                    Journal::open(&run, 0)
                };
                let work = Posted::Launch {
                    args,
                    sources: (!is_by_hand).then(|| run.batch_directory(0).join(SOURCES)),
                };
                let (job, prefix) = (run.id.script_job(), String::new());
                (
                    Self {
                        run,
                        generation: 0,
                        job,
                        name,
                        policy: *policy,
                        work,
                        prefix,
                        journal,
                        is_whole_run: true,
                    },
                    String::new(),
                )
            }
            Duty::Tasks(file) => {
                let index = own.array_index.filter(|_| !is_within).unwrap_or(0);
                let own_file = run.batch_directory(0).join("own.json");
                let commission = match (is_by_hand, is_new) {
                    (true, true) => adopt(commission(&file, index as usize)?, &run, &own_file)?,
                    (true, false) => commission(&own_file, 0)?,
                    (false, _) => commission(&file, index as usize)?,
                };
                Self::of_task(run, commission, is_new)?
            }
        };
        charge.journal.record(None, Event::Orphaned);
        if is_within {
            charge.journal.record(Some(&charge.job), Event::Watching);
        } else if is_new {
            charge.journal.record(Some(&charge.job), Event::Queued { key, place: own.place.clone() });
            charge.journal.record(None, Event::Entrusted);
        }
        Ok(charge)
    }

    fn of_task(run: Run, commission: Commission, is_new: bool) -> Result<(Self, String), Error> {
        let Commission { spec, share_gpus, prefix, beginning, is_whole_run } = commission;
        let (name, policy) = (spec.name.clone(), spec.policy.clone());
        let call = spec.call().ok_or(Error::Refused("the file holds no task".into()))?;
        let brief: serde_json::Value = serde_json::from_str(&call.brief).map_err(io::Error::from)?;
        let (job, generation, key) = (call.job.clone(), call.generation, call.key.clone());
        let journal = Journal::open(&run, generation);
        if is_new {
            let value = |json: &serde_json::Value| serde_json::from_value::<Value>(json.clone()).ok();
            let (inputs, results) =
                (value(&brief["inputs"]), brief["results"].as_object().into_iter().flatten());
            for each in results.filter_map(|(_, result)| value(result)).chain(inputs.clone()) {
                (run.store.retrieve(&Owner(job.clone()), &each))
                    .map_err(|error| Error::Refused(format!("the inputs of {name} are lost: {error}")))?;
            }
            let beginning = beginning.ok_or(Error::Refused(
                "this script is another run's; --dry-run makes one to submit".into(),
            ))?;
            journal.record(None, Event::Began(Box::new(Beginning { inputs: inputs.clone(), ..beginning })));
            let (task, retries) = (name.clone(), policy.retries);
            journal
                .record(Some(&job), Event::Called { task, retries, parent: None, inputs, after: Vec::new() });
        }
        let work = Posted::Task { spec: Box::new(spec), share_gpus };
        Ok((Self { run, generation, job, name, policy, work, prefix, journal, is_whole_run }, key))
    }
}
