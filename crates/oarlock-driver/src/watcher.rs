//! Follows a run through the store, for the jobs that other processes are in charge of.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::{JobView, Run, RunReader, RunView};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::Error;

/// A run of thousands of jobs is slow to read, and the store gets this many times as long to itself.
const REST: u32 = 4;

pub(crate) struct Snapshot {
    pub(crate) view: RunView,
    /// When the reading began.
    pub(crate) taken: Instant,
    took: Duration,
    places: HashMap<String, usize>,
    children: HashMap<String, Vec<String>>,
}

impl Snapshot {
    fn new(view: RunView, taken: Instant) -> Self {
        let places = view.all_jobs().enumerate().map(|(place, job)| (job.id.clone(), place)).collect();
        let mut children: HashMap<_, Vec<_>> = HashMap::new();
        for job in view.all_jobs() {
            job.parent
                .iter()
                .for_each(|parent| children.entry(parent.clone()).or_default().push(job.id.clone()));
        }
        Self { view, taken, took: taken.elapsed().min(Duration::from_secs(1)), places, children }
    }

    pub(crate) fn job(&self, id: &str) -> Option<&JobView> {
        let place = *self.places.get(id)?;
        self.view.jobs.get(place).or_else(|| self.view.earlier_jobs.get(place - self.view.jobs.len()))
    }

    pub(crate) fn children(&self, id: &str) -> impl Iterator<Item = &JobView> {
        self.children.get(id).into_iter().flatten().filter_map(|child| self.job(child))
    }
}

/// However many wait on a run, it is read once for them all.
pub(crate) struct Watcher {
    pub(crate) run: Run,
    state: Mutex<(Option<RunReader>, Option<Rc<Snapshot>>)>,
}

impl Watcher {
    pub(crate) fn new(run: Run) -> Self {
        Self { run, state: Mutex::default() }
    }

    /// A reading that began at `since` or later.
    pub(crate) async fn read(&self, since: Instant) -> Result<Rc<Snapshot>, Error> {
        let mut state = self.state.lock().await;
        if let Some(latest) = state.1.clone().filter(|latest| latest.taken >= since) {
            return Ok(latest);
        }
        let (mut reader, taken) =
            (state.0.take().unwrap_or_else(|| RunReader::new(self.run.clone())), Instant::now());
        let (view, reader) = off_loop(move || (reader.read(), reader)).await;
        let snapshot = Rc::new(Snapshot::new(view?, taken));
        *state = (Some(reader), Some(snapshot.clone()));
        Ok(snapshot)
    }

    /// Reads until `find` has an answer, less often as the wait grows long.
    pub(crate) async fn until<T>(
        &self,
        since: Instant,
        find: impl FnMut(&Snapshot) -> Option<T>,
    ) -> Result<T, Error> {
        let longest = self.run.store.poll_interval();
        self.until_paced(since, |waited| (waited / 4).clamp(Duration::from_millis(10), longest), find).await
    }

    /// `pause` is given the time that it has waited.
    pub(crate) async fn until_paced<T>(
        &self,
        mut since: Instant,
        pause: impl Fn(Duration) -> Duration,
        mut find: impl FnMut(&Snapshot) -> Option<T>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        loop {
            let snapshot = self.read(since).await?;
            if let Some(found) = find(&snapshot) {
                return Ok(found);
            }
            let pause = pause(began.elapsed()).max(snapshot.took * REST);
            since = Instant::now();
            drop(snapshot);
            tokio::time::sleep(pause).await;
        }
    }
}
