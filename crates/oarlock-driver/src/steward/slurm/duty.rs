//! Finds the job that a script is for, and begins a run for one that was given to `sbatch` by hand.

use std::ffi::OsString;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use oarlock_backends::slurm::OwnJob;
use oarlock_store::{Run, Store};
use oarlock_types::{Event, Policy, Program, Queued, RunId};

use crate::Error;
use crate::cluster::{SOURCES, private};
use crate::steward::charge::{Charge, Commission};

pub enum Duty {
    Tasks(PathBuf),
    Launch { name: String, policy: Box<Policy>, args: Vec<OsString> },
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

/// It gets files of its own, since `gc` may remove the dry run's while it trains.
fn adopt(mut commission: Commission, run: &Run, file: &Path) -> Result<Commission, Error> {
    if let Program::Task(call) = &mut commission.spec.program {
        for entry in fs_err::read_dir(call.code.with_file_name(""))? {
            let entry = entry?;
            if entry.path().extension().is_none() {
                fs_err::copy(entry.path(), file.with_file_name(entry.file_name()))?;
            }
        }
        call.code = file.with_file_name(call.code.file_name().unwrap_or_default());
    }
    commission.adopt(&run.id)?;
    serde_json::to_writer(private(file)?, &commission).map_err(io::Error::from)?;
    Ok(commission)
}

impl Duty {
    /// `run` is `None` where the user has submitted the script.
    pub(super) fn charge(
        self,
        store: &Store,
        own: &OwnJob,
        is_within: bool,
        run: Option<RunId>,
    ) -> Result<Charge, Error> {
        let is_by_hand = run.is_none();
        let (run, is_new) = run.map_or_else(|| own_run(store, own), |id| Ok((store.run(id), false)))?;
        let charge = match self {
            Self::Launch { name, policy, args } => {
                let sources = (!is_by_hand).then(|| run.batch_directory(0).join(SOURCES));
                Charge::of_launch(run, (name, *policy), args, sources, is_new)
            }
            Self::Tasks(file) => {
                let index = own.array_index.filter(|_| !is_within).unwrap_or(0);
                let own_file = run.batch_directory(0).join("own.json");
                let commission = match (is_by_hand, is_new) {
                    (true, true) => adopt(commission(&file, index as usize)?, &run, &own_file)?,
                    (true, false) => commission(&own_file, 0)?,
                    (false, _) => commission(&file, index as usize)?,
                };
                Charge::of_task(run, commission, is_new)?
            }
        };
        if is_within {
            charge.record(Event::Watching);
        } else if is_new {
            charge.record(Event::Queued { key: charge.key.clone(), place: Queued::Slurm(own.place.clone()) });
            charge.journal.record(None, Event::Entrusted);
        }
        Ok(charge)
    }
}
