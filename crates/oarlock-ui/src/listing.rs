//! The list of runs. Their summaries are kept, since a store may have tens of thousands.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use oarlock_store::{Result, RunSummary, Status};
use oarlock_types::RunId;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::Site;

/// A run that has ended may be resumed. That shows after the first time among the newest runs, and the second among all.
const TRUSTED_FOR: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(120)];
const UNREADABLE: &str = "(unreadable)";
const NEWEST: usize = 100;
/// A request reads no more of a bucket, and says how many runs it has left for the next.
const AT_ONCE: usize = 200;

#[derive(Default)]
pub(crate) struct Listing(Mutex<HashMap<String, (Instant, RunSummary)>>);

#[derive(Deserialize)]
pub(crate) struct Filter {
    #[serde(default)]
    search: String,
    status: Option<Status>,
    experiment: Option<String>,
    limit: Option<usize>,
}

/// A damaged run is listed, so that its page can say what is wrong.
fn unreadable(RunId { created, id }: &RunId) -> RunSummary {
    let (run, name, created) = (id.clone(), UNREADABLE.into(), *created);
    RunSummary {
        run,
        name,
        experiment: None,
        status: Status::Failed,
        created,
        ended: Some(created),
        job_count: 0,
        cached_count: 0,
    }
}

pub(crate) fn list(site: &Site, filter: Filter) -> Result<Json> {
    let (ids, mut known) = (site.store.runs()?, site.listing.0.lock());
    let is_stale = |(place, id): &(usize, &RunId)| {
        let trusted_for = TRUSTED_FOR[usize::from(*place >= NEWEST)];
        known.get(&id.id).is_none_or(|(read, run)| {
            !run.status.has_ended() || run.name == UNREADABLE || read.elapsed() > trusted_for
        })
    };
    let at_once = if site.store.is_remote() { AT_ONCE } else { usize::MAX };
    let stale: Vec<_> =
        ids.iter().enumerate().filter(is_stale).take(at_once).map(|(_, id)| id.clone()).collect();
    for (id, summary) in stale.iter().zip(site.store.summaries(&stale)) {
        known.insert(id.id.clone(), (Instant::now(), summary.unwrap_or_else(|_| unreadable(id))));
    }

    let all: Vec<_> = ids.iter().filter_map(|id| Some(&known.get(&id.id)?.1)).collect();
    let experiments: BTreeSet<_> = all.iter().filter_map(|run| run.experiment.as_ref()).collect();
    let search = filter.search.to_lowercase();
    let is_found = |run: &&&RunSummary| {
        let text = format!("{} {} {}", run.run, run.name, run.experiment.as_deref().unwrap_or_default())
            .to_lowercase();
        search.split_whitespace().all(|word| text.contains(word))
            && (filter.experiment.is_none() || filter.experiment == run.experiment)
    };
    let mut found: Vec<_> = all.iter().filter(is_found).collect();
    let mut counts = BTreeMap::<_, usize>::new();
    found.iter().for_each(|run| *counts.entry(run.status.name()).or_default() += 1);
    found.retain(|run| filter.status.is_none_or(|status| status == run.status));
    Ok(json!({
        "store": site.store.location.place.to_string(),
        "total": ids.len(),
        "unread": ids.len() - all.len(),
        "found": found.len(),
        "counts": counts,
        "experiments": experiments,
        "runs": found[..filter.limit.unwrap_or(NEWEST).min(found.len())],
    }))
}
