//! Finds a stored result for a call: from before a resume, or in the cache. Where there is none, it says why.

use std::collections::HashSet;
use std::io::ErrorKind;

use oarlock_os::off_loop;
use oarlock_store::uses::Surroundings;
use oarlock_store::{CacheKey, JobView, Owner, Status, Store, Take};
use oarlock_types::{Parts, Uses, Value, split_job_id};
use tokio::time::Instant;

use super::run::RunState;
use crate::Error;
use crate::watcher::Snapshot;

const MOST_REASONS: usize = 8;

pub(super) struct Stored {
    pub(super) from: String,
    pub(super) value: Option<Value>,
    pub(super) uses: Uses,
}

pub(super) type Found = Result<Stored, Vec<String>>;

impl Stored {
    /// Blocks. What it accepts is whole, on this machine, and safe from `gc`.
    fn check(
        self,
        store: &Store,
        job: &str,
        around: &Surroundings,
        comes_later: &dyn Fn(&str) -> bool,
    ) -> Result<Found, Error> {
        let changes = [around.changes(&self.uses), store.changed_models(comes_later, &self.uses)?].concat();
        if !changes.is_empty() {
            return Ok(Err(changes));
        }
        if let Some(value) = &self.value {
            match store.retrieve(&Owner(job.into()), value) {
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    return Ok(Err(vec![format!("its stored result is not whole: {error}")]));
                }
                retrieved => retrieved?,
            }
            if let Some(location) = store.changed_reference(value)? {
                return Ok(Err(vec![format!("{location}, which its stored result refers to, has changed")]));
            }
        }
        Ok(Ok(self))
    }
}

pub(super) async fn in_cache(
    store: &Store,
    job: &str,
    task: &str,
    parts: &Parts,
    around: &Surroundings,
) -> Result<Found, Error> {
    let (store, job, key, parts, around) =
        (store.clone(), job.to_owned(), CacheKey::new(task, parts), parts.clone(), around.clone());
    let found = off_loop(move || match store.cached(&key)? {
        Some(entry) => Stored { from: entry.job, value: entry.value, uses: entry.uses }.check(
            &store,
            &job,
            &around,
            &|_| false,
        ),
        None => Ok(Err(match store.nearest(&key)? {
            Some(nearest) => [differences(&nearest.parts, &parts), around.changes(&nearest.uses)].concat(),
            None => Vec::new(),
        })),
    });
    Ok(found.await?.map_err(|mut reasons| {
        if reasons.len() > MOST_REASONS {
            let more = reasons.drain(MOST_REASONS - 1..).count();
            reasons.push(format!("{more} more things changed"));
        }
        if reasons.is_empty() { vec!["the cache has no result of this task".into()] } else { reasons }
    }))
}

/// What changed comes before what was only added or removed, since that is mostly its consequence.
fn differences(then: &Parts, now: &Parts) -> Vec<String> {
    let changed =
        now.iter().filter_map(|(name, digest)| match then.get(name).filter(|before| *before != digest)? {
            before if ["gang size", "device", "version", "Python"].contains(&name.as_str()) => {
                Some(format!("{name} changed from {before} to {digest}"))
            }
            _ => Some(format!("{name} changed")),
        });
    let added = now.keys().filter(|name| !then.contains_key(*name)).map(|name| format!("{name} is new"));
    let removed =
        then.keys().filter(|name| !now.contains_key(*name)).map(|name| format!("{name} is no longer used"));
    changed.chain(added).chain(removed).collect()
}

/// What the run's earlier generations did with a job.
#[derive(Default)]
pub(super) struct Past {
    pub(super) next_attempt: u32,
    /// The last time that it ran, it ran to its end.
    pub(super) has_finished: bool,
    /// `None` unless it succeeded.
    pub(super) found: Option<Found>,
}

/// `None` while some of the jobs that a job submitted have not ended. Only that job could submit them again, so it
/// has to run again if one of them failed without its knowing.
fn offspring_are_sound(snapshot: &Snapshot, job: &JobView, generation: u32) -> Option<bool> {
    let ran = job
        .takes
        .iter()
        .rfind(|take| take.generation < generation && take.has_run())
        .map_or(0, |take| take.generation);
    snapshot.children(&job.id).try_fold(true, |sound, child| {
        let Some(take) = child.takes.iter().rfind(|take| (ran..generation).contains(&take.generation)) else {
            return Some(sound);
        };
        take.outcome.as_ref()?;
        let below = offspring_are_sound(snapshot, child, generation)?;
        Some(sound && (take.handled || (take.status() == Status::Succeeded && below)))
    })
}

/// Waits for the job if it is still running with the same `key`, and stops it if with another.
pub(super) async fn before_resume(
    run: &RunState,
    job: &str,
    key: &str,
    around: &Surroundings,
    since: Instant,
    picked_up: impl Fn(),
) -> Result<Past, Error> {
    let mut has_acted = false;
    let settled = run.watcher.until(since, |snapshot| {
        let Some(view) = snapshot.job(job) else { return Some((0, false, None)) };
        let earlier = || view.takes.iter().filter(|take| take.generation < run.generation);
        if let Some(open) = earlier().find(|take| take.outcome.is_none()) {
            if let Some(its_key) = open.key.as_ref().filter(|_| !std::mem::replace(&mut has_acted, true)) {
                if its_key == key { picked_up() } else { run.cancel_in_store(open.generation, job) }
            }
            return None;
        }
        let next_attempt = view.attempts.last().map_or(0, |last| last.attempt + 1);
        let succeeded = || earlier().filter(|take| take.status() == Status::Succeeded);
        let reason = |text: &str| Some(Err(vec![text.to_owned()]));
        let found = match succeeded().rfind(|take| take.key.as_deref() == Some(key)) {
            Some(take) if offspring_are_sound(snapshot, view, run.generation)? => Some(Ok(take.clone())),
            Some(_) => reason("a job that it submitted did not succeed"),
            None => {
                succeeded().next().and_then(|_| reason("its code or inputs have changed since it finished"))
            }
        };
        let last_run = earlier().rfind(|take| take.has_run());
        Some((next_attempt, last_run.is_some_and(|take| take.status() == Status::Succeeded), found))
    });
    let (next_attempt, has_finished, found) = settled.await?;
    let found = match found {
        Some(Ok(Take { value, uses, .. })) => {
            let (store, job, around) = (run.watcher.run.store.clone(), job.to_owned(), around.clone());
            let earlier = if uses.models.is_empty() { HashSet::new() } else { run.called_before(&job) };
            let check = move || {
                // What this job or a later one of the run has saved since is no reason to do this one again.
                let comes_later =
                    |maker: &str| split_job_id(maker).0 == split_job_id(&job).0 && !earlier.contains(maker);
                Stored { from: job.clone(), value, uses }.check(&store, &job, &around, &comes_later)
            };
            Some(off_loop(check).await?)
        }
        Some(Err(reasons)) => Some(Err(reasons)),
        None => None,
    };
    Ok(Past { next_attempt, has_finished, found })
}
