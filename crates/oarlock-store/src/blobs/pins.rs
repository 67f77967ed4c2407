//! How writers and `gc` keep out of each other's way without a lock.
//!
//! A writer pins blobs, and then looks for a `gc` that has doomed them. A `gc` dooms blobs, and then
//! looks for pins. So one of the two always sees the other.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use oarlock_types::{Blob, ProcessId, split_job_id};
use serde::{Deserialize, Serialize};

use crate::objects::Objects;

pub(crate) const PINS: &str = "pins";
pub(crate) const DOOMED: &str = "gc";
/// A `gc` acts on its list within half of this time, or not at all.
pub(crate) const DOOM_LASTS: SignedDuration = SignedDuration::from_mins(10);

/// The id of the run or job whose removal frees a blob.
#[derive(Clone, Debug)]
pub struct Owner(pub String);

impl Owner {
    /// Its run's id and its own part, if it is a job.
    pub(crate) fn job(&self) -> Option<(&str, &str)> {
        Some(split_job_id(&self.0)).filter(|(_, own)| !own.is_empty())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Doom {
    pub(crate) collector: ProcessId,
    pub(crate) time: Timestamp,
    pub(crate) blobs: HashSet<String>,
}

/// Afterwards, each of `blobs` that exists stays for as long as `owner` does.
pub(crate) fn pin<'a>(
    objects: &dyn Objects,
    owner: &Owner,
    blobs: impl IntoIterator<Item = &'a Blob>,
) -> io::Result<()> {
    let hashes: Vec<_> = blobs.into_iter().map(|blob| blob.hash.as_str()).collect();
    if hashes.is_empty() {
        return Ok(());
    }
    let (run, name) = owner.job().unwrap_or((&owner.0, "run"));
    objects.put(&format!("{PINS}/{run}/{name}.{}", crate::unique_name()?), hashes.join("\n").as_bytes())?;
    for listed in objects.list(DOOMED)? {
        let threatens = |doom: Doom| {
            Timestamp::now() < doom.time + DOOM_LASTS
                && oarlock_os::is_alive(&doom.collector) != Some(false)
                && hashes.iter().any(|hash| doom.blobs.contains(*hash))
        };
        let key = format!("{DOOMED}/{}", listed.name);
        while objects.get(&key)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()).is_some_and(threatens)
        {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
    Ok(())
}
