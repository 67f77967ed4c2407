//! Takes jobs out of the queue, and waits until they are gone.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use oarlock_types::{Signal, SlurmJob};

use super::commands::{answer, command_for};
use super::listing::{Listing, Owner, list};

/// A node that hangs keeps its job in the queue until an administrator steps in.
const LONGEST_CLEAN_UP: Duration = Duration::from_secs(90);
/// The same, once the user has run out of patience.
const HURRIED_CLEAN_UP: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const MOST_FAILED_QUERIES: u32 = 3;

/// A job that runs is left to its steward, since `scancel` would not wait for the whole grace period.
pub(super) fn withdraw(owner: &Owner, jobs: &[&SlurmJob], signal: Signal) -> io::Result<Listing> {
    let (mut pause, mut failures, mut signalled) = (Duration::from_millis(100), 0, HashSet::new());
    let mut last_active = Instant::now();
    let scancel = |options: &[&str], ids: Vec<&str>| match ids.is_empty() {
        true => Ok(String::new()),
        false => answer(command_for("scancel", &owner.0).args(options).args(abridged(&ids))),
    };
    loop {
        let ids = || jobs.iter().map(|job| job.id.as_str());
        let listing = match list(owner) {
            Ok(listing) => listing,
            // Their stewards will find the request in the store.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Listing::new()),
            Err(_) => return scancel(&[], ids().collect()).map(|_| Listing::new()),
        };
        let those = |states: &[&str]| {
            ids()
                .filter(|id| listing.get(*id).is_some_and(|(state, _)| states.contains(&&**state)))
                .collect::<Vec<_>>()
        };
        let (mut running, ending) = (those(&["RUNNING"]), those(&["COMPLETING"]));
        let waiting = those(&[
            "PENDING",
            "CONFIGURING",
            "SUSPENDED",
            "STOPPED",
            "REQUEUED",
            "REQUEUE_HOLD",
            "SPECIAL_EXIT",
        ]);
        if running.is_empty() && waiting.is_empty() && ending.is_empty() {
            return Ok(listing);
        }
        if !running.is_empty() || !waiting.is_empty() {
            last_active = Instant::now();
        } else if last_active.elapsed()
            > if signal == Signal::INT { HURRIED_CLEAN_UP } else { LONGEST_CLEAN_UP }
        {
            return Err(io::Error::other(format!(
                "Slurm is still cleaning up after job {}",
                abridged(&ending).join(", ")
            )));
        }
        running.retain(|id| !signalled.contains(id));
        let told = scancel(&[], waiting)
            .and(scancel(&["--batch", &format!("--signal={}", signal.0)], running.clone()));
        match told {
            Ok(_) => signalled.extend(running),
            // It fails for a job that has just ended, too.
            Err(_) if failures < MOST_FAILED_QUERIES => failures += 1,
            Err(error) => return Err(error),
        }
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(LONGEST_PAUSE);
    }
}

/// An array's elements as `12_[1,2]`, which is one request to the controller.
fn abridged(ids: &[&str]) -> Vec<String> {
    let mut arrays: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for id in ids {
        let (job, index) = id.split_once('_').map_or((*id, None), |(job, index)| (job, Some(index)));
        arrays.entry(job).or_default().extend(index);
    }
    let each = |(job, indexes): (&str, Vec<&str>)| match indexes.is_empty() {
        true => job.into(),
        false => format!("{job}_[{}]", indexes.join(",")),
    };
    arrays.into_iter().map(each).collect()
}
