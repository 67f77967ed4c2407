//! What the store has to do with a cluster's scheduler: the files that queued jobs need, and word of those jobs.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use jiff::Timestamp;
use oarlock_types::{Queued, RunId, Signal, Standing};

use crate::locker::PARCELS;
use crate::objects::Objects;
use crate::threads::side_by_side;
use crate::{Run, RunView, Store};

const BATCHES: &str = "batches";
const SECRET: &str = "secret";

/// A queued job has no writer, so only its scheduler can tell a reader that it is gone.
pub trait Scheduler: Sync {
    /// `since` is when it was queued.
    fn standing(&self, run: &Run, job: &Queued, since: Timestamp) -> Standing;
    /// Returns once they have left the queue. The stewards of those that run get `signal`.
    fn withdraw(&self, jobs: &[Queued], signal: Signal) -> io::Result<()>;
}

pub(crate) static SCHEDULER: OnceLock<&'static dyn Scheduler> = OnceLock::new();

/// For all of this process's stores. Without it, a queued job stands as its journals have it.
pub fn consult(scheduler: &'static dyn Scheduler) {
    SCHEDULER.set(scheduler).ok();
}

impl Store {
    /// Holds a directory `RUN.GENERATION` for each run that has queued jobs. The nodes must see it.
    pub fn batches(&self) -> PathBuf {
        self.location.local.join(BATCHES)
    }

    pub(crate) fn remove_batches(
        &self,
        is_doomed: impl Fn(&str, &std::path::Path) -> bool,
    ) -> io::Result<()> {
        let names = self.blobs.directory.directories(BATCHES)?;
        let mut doomed = names
            .iter()
            .filter(|name| is_doomed(name.split('.').next().unwrap_or(name), &self.batches().join(name)));
        doomed.try_for_each(|name| self.blobs.directory.delete_below(&format!("{BATCHES}/{name}")))
    }

    /// Those of dry runs, and of runs that another machine has removed from a bucket.
    pub(crate) fn remove_stray_batches(
        &self,
        recorded: &HashSet<String>,
        before: Timestamp,
    ) -> io::Result<()> {
        let is_old = |dir: &std::path::Path| {
            dir.metadata()
                .and_then(|about| about.modified())
                .is_ok_and(|time| Timestamp::try_from(time).is_ok_and(|time| time < before))
        };
        self.remove_batches(|run, dir| !recorded.contains(run) && is_old(dir))
    }

    /// For the runs that ended with nobody watching.
    pub(crate) fn tidy_batches(&self, runs: &[RunId]) -> io::Result<()> {
        let names = self.blobs.directory.directories(BATCHES)?;
        let queued: HashSet<_> = names.iter().filter_map(|name| name.split('.').next()).collect();
        let runs: Vec<_> = runs.iter().map(|id| self.run(id.clone())).collect();
        let has_leftovers = |run: &Run| {
            queued.contains(&*run.id.id)
                || run.objects().list(&run.key(PARCELS)).is_ok_and(|all| !all.is_empty())
        };
        let due = side_by_side(self.objects.width(), &runs, has_leftovers);
        for (run, _) in runs.iter().zip(due).filter(|(_, is_due)| *is_due) {
            run.view().iter().for_each(|view| run.tidy_batches(view));
        }
        Ok(())
    }

    /// Lets launchers that share nothing but the store know each other.
    pub fn secret(&self) -> io::Result<String> {
        if self.objects.get(SECRET)?.is_none() {
            self.objects.create(SECRET, oarlock_os::new_secret()?.as_bytes())?;
        }
        Ok(String::from_utf8_lossy_owned(self.objects.get(SECRET)?.unwrap_or_default()))
    }
}

impl Run {
    pub fn batch_directory(&self, generation: u32) -> PathBuf {
        self.store.batches().join(format!("{}.{generation}", self.id.id))
    }

    /// Once a run has surely ended, only its scripts and their output stay. The rest may hold a task's `env`.
    pub(crate) fn tidy_batches(&self, view: &RunView) {
        let is_sure =
            view.all_jobs().flat_map(|job| &job.takes).all(|take| take.is_recorded || !take.has_run());
        let is_over = view.status.has_ended() && is_sure;
        if is_over {
            self.objects().delete_below(&self.key(PARCELS)).ok();
        }
        let generations = (0..=view.generation).filter(|_| is_over);
        let files = generations
            .flat_map(|generation| std::fs::read_dir(self.batch_directory(generation)))
            .flatten()
            .flatten();
        let stays = |file: &PathBuf| {
            file.extension().is_some_and(|kind| kind == "sh" || kind == "err" || kind == "out")
        };
        files
            .map(|entry| entry.path())
            .filter(|file| !stays(file))
            .for_each(|file| drop(std::fs::remove_file(file)));
    }

    /// Takes what `cancel` has marked out of the queue.
    pub(crate) fn withdraw(&self) -> crate::Result<()> {
        let Some(scheduler) = SCHEDULER.get() else { return Ok(()) };
        let (view, asked) = (self.view()?, self.cancellations()?);
        let takes = view.all_jobs().flat_map(|job| job.takes.iter().map(move |take| (job, take)));
        let open =
            takes.filter(|(job, take)| take.outcome.is_none() && asked.cover(take.generation, &job.id));
        let driver = view.queued_driver.clone().filter(|_| asked.cover(view.generation, ""));
        let jobs: Vec<_> = open.filter_map(|(_, take)| take.queued.clone()).chain(driver).collect();
        Ok(scheduler.withdraw(&jobs, Signal::USR2)?)
    }
}
