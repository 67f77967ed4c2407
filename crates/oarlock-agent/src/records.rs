//! The agent's journal, which it keeps open from one job of a run to the next.

use std::io;

use oarlock_os::off_loop;
use oarlock_store::{Journal, Run, Store};
use oarlock_types::{Event, Holding, JobSpec, Location, ProcessId};

use crate::Notices;

pub(crate) struct Records {
    notices: Notices,
    store: Option<Store>,
    /// With its run's id and generation.
    journal: Option<(Journal, String, u32)>,
}

impl Records {
    pub(crate) fn new(notices: Notices) -> Self {
        Self { notices, store: None, journal: None }
    }

    /// All of a driver's jobs have the same store.
    pub(crate) fn store(&mut self, location: Option<&Location>) -> io::Result<Option<Store>> {
        if self.store.is_none() {
            self.store = location.cloned().map(Store::attach).transpose()?;
        }
        Ok(self.store.clone())
    }

    pub(crate) fn record(&self, job: Option<&str>, event: Event) {
        self.journal.iter().for_each(|(journal, ..)| journal.record(job, event.clone()));
    }

    /// Only if the open journal is that run's.
    pub(crate) fn record_in(&self, run: Option<&Run>, job: &str, event: Event) {
        if self.journal.as_ref().zip(run).is_some_and(|((_, id, _), run)| *id == run.id.id) {
            self.record(Some(job), event);
        }
    }

    /// A resume that finds this agent's journal waits for its word. So the journal must be there before the
    /// agent makes sure of its driver and starts anything.
    pub(crate) async fn open_for(&mut self, run: &Run, generation: u32) {
        if self.journal.as_ref().is_none_or(|(_, id, open)| (id, *open) != (&run.id.id, generation)) {
            self.close().await;
            let journal = Journal::open(run, generation);
            journal.stored().await.ok();
            self.journal = Some((journal, run.id.id.clone(), generation));
        }
    }

    /// Of the launchers that share a store, the first to come records the run. The others learn which that is.
    pub(crate) async fn begin_script(&mut self, run: &Run, job: &JobSpec) -> io::Result<Option<ProcessId>> {
        let theirs = run.clone();
        let recorder = off_loop(move || theirs.claim_generation(0)).await?;
        if recorder.is_none() {
            let (journal, id) =
                (Journal::begin_script(run, &job.name, job.policy.retries), run.id.script_job());
            journal
                .record(Some(&id), Event::Taken { key: String::new(), holds: Holding::default(), term: 0 });
            journal.stored().await.map_err(io::Error::other)??;
            self.journal = Some((journal, run.id.id.clone(), 0));
        }
        Ok(recorder)
    }

    pub(crate) fn orphaned(&self) {
        self.record(None, Event::Orphaned);
        self.journal.iter().for_each(|(journal, ..)| drop(journal.stored()));
    }

    pub(crate) async fn close(&mut self) {
        if let Some((journal, ..)) = self.journal.take()
            && let Ok(Err(error)) = journal.close().await
        {
            self.notices.warn(format!("the run's record is incomplete: {error}"));
        }
    }
}
