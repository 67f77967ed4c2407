//! Jobs on Slurm, from the submitter's side. `steward` is the other side.

mod batch;
mod dispatch;
mod follow;
mod launch;
pub(crate) mod posting;
mod sources;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use oarlock_backends::slurm::{Allocation, Needs, Script, Work};
use oarlock_store::{Profile, uses};
use oarlock_types::{Location, SlurmProfile, variables};
use tokio::sync::Notify;

pub(crate) use self::batch::{Cargo, Errand, Seat, private};
pub use self::launch::{Launch, launch, preview};
pub use self::posting::{Posted, Posting, meeting, serve};
pub(crate) use self::sources::{SOURCES, keep_sources};
use crate::Error;
use crate::display::Live;

/// A Slurm cluster as a profile describes it, or the part of one that the user holds.
#[derive(Clone)]
pub struct Venue {
    name: String,
    pub profile: SlurmProfile,
    pub allocation: Option<Allocation>,
}

impl Venue {
    /// `None` where jobs run on this machine.
    pub fn of(chosen: &Profile) -> Option<Self> {
        let allocation = Allocation::here();
        let is_implied = chosen.name.is_none()
            && allocation.as_ref().is_some_and(Allocation::reaches_further)
            && std::env::var_os(variables::CONTEXT).is_none();
        let mut profile = chosen.slurm.clone().or(is_implied.then(SlurmProfile::default))?;
        profile.gpus = allocation.as_ref().map(Allocation::gpus_per_node).or(profile.gpus);
        Some(Self { name: chosen.name.clone().unwrap_or("slurm".into()), profile, allocation })
    }

    /// Its jobs wait in the queue, and need nothing of this machine once they are there.
    pub fn queues(&self) -> bool {
        self.allocation.is_none()
    }

    /// Ranks get another Python than the caller's.
    pub(crate) fn has_own_python(&self) -> bool {
        let SlurmProfile { venv, container, python, .. } = &self.profile;
        venv.is_some() || python.is_some() || !container.is_empty()
    }

    /// For the cache's key: what the nodes may have otherwise than this machine, if anything.
    pub(crate) fn environment(&self) -> Option<String> {
        let SlurmProfile { setup, venv, container, python, sbatch, .. } = &self.profile;
        let gpus: Vec<_> = sbatch
            .iter()
            .filter(|option| ["--g", "-G", "--exclusive"].iter().any(|start| option.starts_with(start)))
            .collect();
        let prefixes =
            venv.as_deref().into_iter().chain(python.as_ref().and_then(|python| python.ancestors().nth(2)));
        let libraries = prefixes.flat_map(|prefix| std::fs::read_dir(prefix.join("lib"))).flatten().flatten();
        let images = container.iter().map(PathBuf::from).filter(|word| word.is_file());
        let stamps: Vec<_> = libraries
            .map(|each| each.path().join("site-packages"))
            .chain(images)
            .map(|path| uses::modified(&path))
            .collect();
        let all = format!("{:?}", (setup, venv, container, python, &gpus, stamps.concat()));
        (self.has_own_python() || !setup.is_empty() || !gpus.is_empty())
            .then(|| blake3::hash(all.as_bytes()).to_hex()[..32].into())
    }

    fn script(&self, needs: &Needs, work: Work<'_>, at: &Site<'_>) -> Result<String, Error> {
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
struct Site<'a> {
    directory: &'a std::path::Path,
    store: &'a Location,
    python: &'a std::path::Path,
}

pub(crate) struct Cluster {
    pub(crate) venue: Venue,
    python: PathBuf,
    live: Rc<Live>,
    waiting: RefCell<std::collections::VecDeque<dispatch::Waiting>>,
    /// How many of our jobs are in the queue.
    queued: Cell<usize>,
    is_dispatching: Cell<bool>,
    /// A job has left the queue, or dispatching has ended.
    change: Notify,
    withdrawals: RefCell<Vec<follow::Withdrawal>>,
}

impl Cluster {
    pub(crate) fn new(venue: Venue, python: PathBuf, live: Rc<Live>) -> Rc<Self> {
        let (waiting, queued, is_dispatching, change, withdrawals) = Default::default();
        Rc::new(Self { venue, python, live, waiting, queued, is_dispatching, change, withdrawals })
    }
}
