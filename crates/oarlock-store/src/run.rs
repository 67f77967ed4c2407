//! One run's place in the store.

use std::io;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use oarlock_types::{Event, ProcessId, RunId, split_job_id};

use crate::blobs::VIEWS;
use crate::blobs::pins::PINS;
use crate::objects::{Growing, Objects};
use crate::{Journal, Result, RunReader, RunSummary, RunView, Shelf, State, Store};

pub(crate) const RUNS: &str = "runs";
pub(crate) const JOURNALS: &str = "journals";
pub(crate) const HEARTBEATS: &str = "alive";
pub(crate) const LOGS: &str = "logs";
pub(crate) const METRICS: [&str; 2] = ["metrics", "measurements"];
const CLAIMS: &str = "claims";
const CHECKPOINTS: &str = "checkpoints";
const STATE: &str = "state";
const SUMMARY: &str = "summary.json";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%.6f";

#[derive(Clone)]
pub struct Run {
    pub id: RunId,
    pub store: Store,
    /// It begins with the time, so listing runs in order opens no file.
    prefix: String,
}

impl Run {
    pub(crate) fn new(store: Store, id: RunId) -> Self {
        Self { prefix: format!("{RUNS}/{}-{}", id.created.strftime(TIME_FORMAT), id.id), id, store }
    }

    /// Finds the run with no listing, which NFS may give late.
    pub fn name(&self) -> &str {
        &self.prefix[RUNS.len() + 1..]
    }

    pub fn parse_name(name: &str) -> Option<RunId> {
        let (time, id) = name.split_once('-')?;
        let created = Offset::UTC.to_timestamp(DateTime::strptime(TIME_FORMAT, time).ok()?).ok()?;
        Some(RunId { created, id: id.into() })
    }

    pub(crate) fn objects(&self) -> &dyn Objects {
        &*self.store.objects
    }

    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    pub fn exists(&self) -> io::Result<bool> {
        Ok(!self.objects().directories(&self.prefix)?.is_empty())
    }

    pub fn view(&self) -> Result<RunView> {
        RunReader::new(self.clone()).read()
    }

    /// Of all processes that ask for `name`, one gets `None`, and the others learn which.
    fn claim(&self, name: &str) -> io::Result<Option<ProcessId>> {
        let key = self.key(&format!("{CLAIMS}/{name}"));
        if self.objects().create(&key, &serde_json::to_vec(oarlock_os::this_process())?)? {
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&self.objects().get(&key)?.unwrap_or_default())?))
    }

    /// `None` if this process is the one to drive the generation, or else who is.
    pub fn claim_generation(&self, generation: u32) -> io::Result<Option<ProcessId>> {
        let holder = self.claim(&generation.to_string())?;
        if holder.is_none() && generation > 0 {
            self.objects().delete(&[self.key(SUMMARY)])?;
        }
        Ok(holder)
    }

    /// `None` if this process is the one to run the job in that generation, or else who is.
    pub fn claim_job(&self, generation: u32, job: &str) -> io::Result<Option<ProcessId>> {
        self.claim(&format!("{generation}-{}", split_job_id(job).1))
    }

    /// `series` is a `Checkpointer`'s path, or its number among the job's own.
    pub fn shelf(&self, job: &str, series: &str) -> io::Result<Shelf> {
        if Shelf::is_path(series) {
            return Shelf::at(series);
        }
        Ok(Shelf::in_store(
            &self.store,
            &self.key(&format!("{CHECKPOINTS}/{}/{series}", split_job_id(job).1)),
        ))
    }

    /// `machine` tells apart those that write to it.
    pub fn state(&self, job: &str, machine: &str) -> State {
        let key = self.key(&format!("{CHECKPOINTS}/{}/{STATE}", split_job_id(job).1));
        State::new(
            self.store.location.local.join(&key),
            self.store.bucket.as_ref().map(|bucket| bucket.below(&key)),
            machine,
        )
    }

    /// Those that have no `path` of their own, and its state directory.
    pub fn drop_checkpoints(&self, job: &str) -> io::Result<()> {
        let key = self.key(&format!("{CHECKPOINTS}/{}", split_job_id(job).1));
        self.store.blobs.directory.delete_below(&key).and_then(|()| self.objects().delete_below(&key))
    }

    pub(crate) fn summary(&self) -> Result<RunSummary> {
        match self.objects().get(&self.key(SUMMARY))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(summary) => Ok(summary),
            None => Ok(self.view()?.summary()),
        }
    }

    /// Spares `ls` the journals of a run that has ended.
    pub fn summarise(&self) -> Result<()> {
        let view = self.view()?;
        if view.status.has_ended() {
            self.tidy_batches(&view);
            self.objects()
                .put(&self.key(SUMMARY), &serde_json::to_vec(&view.summary()).map_err(io::Error::from)?)?;
            // A resume that began meanwhile may have looked for the summary too soon.
            if self.objects().get(&self.key(&format!("{CLAIMS}/{}", view.generation + 1)))?.is_some() {
                self.objects().delete(&[self.key(SUMMARY)])?;
            }
            // And a run that was removed meanwhile must not come back as its summary.
            if self.objects().list(&self.key(JOURNALS))?.is_empty() {
                self.objects().delete_below(&self.prefix)?;
            }
        }
        Ok(())
    }

    /// The files that were laid out for a job.
    pub fn remove_views(&self, job: &str) -> io::Result<()> {
        self.store.blobs.directory.delete_below(&format!("{VIEWS}/{}/{}", self.id.id, split_job_id(job).1))
    }

    /// For removing a run that ended in `generation`. False if a resume has come first.
    pub fn keep_from_resuming(&self, generation: u32) -> io::Result<bool> {
        let is_ours_or_dead = |holder: ProcessId| {
            holder == *oarlock_os::this_process() || oarlock_os::is_alive(&holder) == Some(false)
        };
        Ok(self.claim(&(generation + 1).to_string())?.is_none_or(is_ours_or_dead))
    }

    /// Its blobs go with the next `gc`.
    pub fn remove(&self) -> io::Result<()> {
        self.objects().delete_below(&self.prefix)?;
        self.store.blobs.directory.delete_below(&self.prefix)?;
        self.objects().delete_below(&format!("{PINS}/{}", self.id.id))?;
        self.store.remove_batches(|run, _| run == self.id.id)?;
        self.store.forget_locally(&self.id.id)
    }

    /// Drops a job's logs, metrics and checkpoints, and its hold on its values.
    pub fn remove_job(&self, generation: u32, job: &str) -> io::Result<()> {
        let journal = Journal::open(self, generation);
        journal.record(Some(job), Event::Deleted);
        journal.close().blocking_recv().map_err(io::Error::other)??;
        self.drop_checkpoints(job)?;
        let own = split_job_id(job).1;
        let mut logs = Growing::list(self.objects(), &self.key(LOGS))?;
        for directory in METRICS {
            logs.append(&mut Growing::list(self.objects(), &self.key(directory))?);
        }
        let logs =
            logs.iter().filter(|(name, _)| split_job_id(name).0 == own).flat_map(|(_, file)| file.keys());
        self.objects().delete(&logs.chain([self.key(SUMMARY)]).collect::<Vec<_>>())?;
        let pins = format!("{PINS}/{}", self.id.id);
        for objects in [self.objects(), &self.store.blobs.directory] {
            let its = objects.list(&pins)?.into_iter().filter(|pin| pin.name.split('.').next() == Some(own));
            objects.delete(&its.map(|pin| format!("{pins}/{}", pin.name)).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}
