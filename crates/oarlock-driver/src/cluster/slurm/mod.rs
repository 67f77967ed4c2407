//! Submits jobs to Slurm.

mod batch;
mod dispatch;

use std::path::PathBuf;

use oarlock_backends::Needs;
use oarlock_backends::slurm::{Allocation, Script, Work};
use oarlock_store::uses;
use oarlock_types::{Location, SlurmProfile};

pub(crate) use self::batch::{Batch, private};
pub(super) use self::dispatch::Dispatcher;
use crate::Error;

/// A Slurm cluster as a profile describes it, or the part of one that the user holds.
#[derive(Clone)]
pub struct SlurmVenue {
    pub(super) name: String,
    pub(super) profile: SlurmProfile,
    pub(super) allocation: Option<Allocation>,
}

impl SlurmVenue {
    pub(super) fn has_own_python(&self) -> bool {
        let SlurmProfile { venv, container, python, .. } = &self.profile;
        venv.is_some() || python.is_some() || !container.is_empty()
    }

    pub(super) fn environment(&self) -> Option<String> {
        let SlurmProfile { setup, venv, container, python, sbatch, .. } = &self.profile;
        let gpus: Vec<_> = sbatch
            .iter()
            .filter(|option| ["--g", "-G", "--exclusive"].iter().any(|start| option.starts_with(start)))
            .collect();
        let prefixes =
            venv.as_deref().into_iter().chain(python.as_ref().and_then(|python| python.ancestors().nth(2)));
        let images = container.iter().map(PathBuf::from).filter(|word| word.is_file());
        let stamps: Vec<_> =
            prefixes.map(uses::installed_in).chain(images.map(|path| uses::modified(&path))).collect();
        let all = format!("{:?}", (setup, venv, container, python, &gpus, stamps.concat()));
        (self.has_own_python() || !setup.is_empty() || !gpus.is_empty()).then_some(all)
    }

    pub(super) fn script(&self, needs: &Needs, work: Work<'_>, at: &Site<'_>) -> Result<String, Error> {
        let Site { directory, store, python } = *at;
        let (profile, profile_name, allocation) = (&self.profile, &*self.name, self.allocation.as_ref());
        let script = Script { profile, profile_name, allocation, needs, work, directory, store, python };
        script.render().map_err(|problem| {
            Error::Refused(format!("{} cannot run on {profile_name}: {problem}", needs.name))
        })
    }
}

/// Where a job is submitted.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) directory: &'a std::path::Path,
    pub(super) store: &'a Location,
    pub(super) python: &'a std::path::Path,
}
