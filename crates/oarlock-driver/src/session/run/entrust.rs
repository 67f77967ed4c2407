//! The parts of a run that a cluster has, and that go on without this driver.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use oarlock_backends::Needs;
use oarlock_os::off_loop;
use oarlock_store::Status;
use oarlock_types::{Event, Image};
use tokio::time::Instant;

use super::RunState;
use crate::Error;
use crate::cluster::{Cargo, Errand, SOURCES, Seat, keep_sources};
use crate::session::Driver;
use crate::session::protocol::Ending;
use crate::session::requests::refuse;

/// A driver mostly waits, so a small share of a pod's machine will do.
const DRIVER_CPUS: f64 = 0.25;
const DRIVER_RETRIES: u32 = 3;

impl Driver {
    pub(in crate::session) async fn settle(&self) {
        for run in self.open_runs().iter().filter(|_| self.cluster.is_some()) {
            run.held.subscribe().wait_for(|count| *count == 0).await.ok();
            run.calls_stored(u64::MAX).await;
        }
    }

    /// `entrusts` says that the whole generation was this driver's.
    async fn leave(&self, run: &Rc<RunState>, entrusts: bool) {
        if entrusts {
            run.record(None, Event::Entrusted);
        }
        if let Some(journal) = &run.journal {
            journal.close().await.ok();
        }
        self.forget(run);
    }

    /// The caller has gone, and a login node is no place to linger.
    pub(super) async fn leave_to_queue(self: Rc<Self>, run: Rc<RunState>) {
        run.held.subscribe().wait_for(|count| *count == 0).await.ok();
        if !run.is_idle() && run.stopping.get().is_none() {
            self.leave(&run, run.origin.is_some()).await;
        }
    }

    /// The job in which the workflow's function ran is being requeued.
    pub(super) async fn leave_to_next_driver(self: Rc<Self>, run: Rc<RunState>) {
        if let Some(cluster) = &self.cluster {
            cluster.fall_still().await;
            // So that the jobs which it has just queued are recorded.
            tokio::task::yield_now().await;
        }
        self.leave(&run, true).await;
    }

    pub(in crate::session) async fn defer(
        &self,
        id: &str,
        image: Option<Image>,
        images: Vec<Image>,
        variables: BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let Some(((run, origin), cluster)) =
            self.run(id).and_then(|run| Some((run.clone(), run.origin.clone()?))).zip(self.cluster.as_ref())
        else {
            return refuse(format!("run {id} has ended"));
        };
        let (stored, generation) = (run.watcher.run.clone(), run.generation);
        let (directory, file) = (origin.directory.clone(), stored.batch_directory(generation).join(SOURCES));
        let files = vec![file.clone()];
        let shared = Some(origin.directory).filter(|it| cluster.venue.sees(it));
        off_loop(move || keep_sources(origin.file.as_deref(), shared.as_deref(), &file)).await?;
        run.calls_stored(u64::MAX).await;
        let mut needs = Needs::plain(&run.name, 1, 1, Duration::from_secs(15));
        if let Some(submitter) = cluster.kubernetes() {
            let cannot = |error| Error::Refused(format!("{} cannot run: {error}", run.name));
            // Its pod may have no way to a registry, and nothing to build with.
            for image in images {
                submitter.image(id, Some(image), true, true).await.map_err(cannot)?;
            }
            let own = submitter.image(id, None, true, true).await;
            needs.image = if own.is_ok() { own } else { submitter.image(id, image, true, true).await }
                .map_err(cannot)?;
            (needs.groups[0].resources.cpu, needs.retries) = (Some(DRIVER_CPUS), DRIVER_RETRIES);
        }
        let errand = Errand {
            run: stored,
            generation,
            job: id.into(),
            needs,
            directory,
            cargo: Cargo::Drive,
            files,
            variables,
            is_preview: false,
            export: None,
        };
        let handed = cluster.hand_over(errand, &mut tokio::sync::mpsc::unbounded_channel().1).await?;
        if let Some(Seat::Queue(place)) = handed.map(|handed| handed.seat) {
            run.record(None, Event::Queued { key: String::new(), place });
        }
        self.leave(&run, true).await;
        Ok(())
    }

    /// On a cluster, the jobs that tasks submit have other drivers. Returns a failure of one that nobody saw.
    pub(super) async fn await_offspring(&self, run: &RunState) -> Option<Ending> {
        self.cluster.as_ref().filter(|_| !run.is_dry())?;
        let mut has_asked = false;
        let quiet = run.watcher.until(Instant::now(), |now| {
            let offspring = || {
                let jobs = now.view.jobs.iter().filter(|job| job.parent.is_some());
                jobs.filter_map(|job| {
                    Some((job, job.takes.last().filter(|take| take.generation == run.generation)?))
                })
            };
            if offspring().any(|(_, take)| take.outcome.is_none()) {
                if run.stopping.get().is_some() && !std::mem::replace(&mut has_asked, true) {
                    run.cancel_in_store(run.generation, run.id());
                }
                return None;
            }
            Some(
                offspring()
                    .find(|(job, take)| job.status == Status::Failed && !take.handled)
                    .map(|(job, _)| Ending::of(job)),
            )
        });
        quiet.await.ok().flatten()
    }
}
