//! The agent's journal, which it keeps open from one job of a run to the next.

use std::io;

use oarlock_os::off_loop;
use oarlock_store::{Journal, Run, Store};
use oarlock_types::{Beginning, Call, Event, Holding, JobSpec, Location};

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

    /// A resume that finds this agent's journal waits for its word. So the journal must be there before the
    /// agent makes sure of its driver and starts anything.
    pub(crate) async fn open_for(&mut self, run: &Run, call: &Call) {
        if self
            .journal
            .as_ref()
            .is_none_or(|(_, id, generation)| (id, generation) != (&call.run.id, &call.generation))
        {
            self.close().await;
            let journal = Journal::open(run, call.generation);
            journal.stored().await.ok();
            self.journal = Some((journal, call.run.id.clone(), call.generation));
        }
    }

    /// Of the launchers that share a store, the first to come records the run.
    pub(crate) async fn begin_script(&mut self, run: &Run, job: &JobSpec) -> io::Result<()> {
        let theirs = run.clone();
        if off_loop(move || theirs.claim_generation(0)).await?.is_none() {
            let (journal, id) = (Journal::open(run, 0), run.id.script_job());
            let (task, retries) = (job.name.clone(), job.policy.retries);
            journal.record(
                None,
                Event::Began(Box::new(Beginning {
                    name: task.clone(),
                    is_job: true,
                    ..Beginning::default()
                })),
            );
            journal.record(
                Some(&id),
                Event::Called { task, retries, parent: None, inputs: None, after: Vec::new() },
            );
            journal.record(Some(&id), Event::Taken { key: String::new(), holds: Holding::default() });
            journal.stored().await.map_err(io::Error::other)??;
            self.journal = Some((journal, run.id.id.clone(), 0));
        }
        Ok(())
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
