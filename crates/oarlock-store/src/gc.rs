//! Frees the blobs that no run, cache entry or model needs. `blobs/pins.rs` says why runs may go on meanwhile.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::blobs::pins::{DOOM_LASTS, DOOMED, Doom, PINS};
use crate::blobs::{BLOBS, CONTENTS, SHARED_VIEWS, VIEWS};
use crate::cache::{CACHE, LATEST};
use crate::objects::{Directory, Listed, Objects};
use crate::threads::{side_by_side, try_side_by_side};
use crate::{Result, Store};

/// Files this old that belong to nothing were left by a crash.
const ABANDONED: SignedDuration = SignedDuration::from_hours(24);
const BATCH: usize = 10_000;

#[derive(Default)]
pub struct Collection {
    /// Also remove the runs that ended, and the cache entries that were made, longer ago than this.
    pub older_than: Option<Duration>,
    pub whole_cache: bool,
    pub dry_run: bool,
}

#[derive(Default, Serialize)]
pub struct Collected {
    pub runs: usize,
    pub cache_entries: usize,
    pub blobs: usize,
    pub bytes: u64,
}

/// The blobs that are pinned, by runs other than `ignored`.
struct Pinned<'a> {
    objects: &'a dyn Objects,
    ignored: &'a HashSet<String>,
    read: HashSet<String>,
    hashes: HashSet<String>,
}

impl Pinned<'_> {
    fn refresh(&mut self) -> io::Result<()> {
        let mut pins = self.objects.list(PINS)?;
        pins.retain(|pin| !self.ignored.contains(first_name(pin)) && self.read.insert(pin.name.clone()));
        for text in
            side_by_side(self.objects.width(), &pins, |pin| self.objects.get(&format!("{PINS}/{}", pin.name)))
        {
            self.hashes.extend(String::from_utf8_lossy(&text?.unwrap_or_default()).lines().map(String::from));
        }
        Ok(())
    }
}

fn first_name(listed: &Listed) -> &str {
    listed.name.split('/').next().unwrap_or_default()
}

fn last_name(listed: &Listed) -> &str {
    listed.name.rsplit('/').next().unwrap_or_default()
}

fn keys<'a>(prefix: &str, listed: impl IntoIterator<Item = &'a Listed>) -> Vec<String> {
    listed.into_iter().map(|each| format!("{prefix}/{}", each.name)).collect()
}

impl Store {
    pub fn collect(&self, collection: &Collection) -> Result<Collected> {
        let now = Timestamp::now();
        let is_old = |time: Timestamp| {
            collection
                .older_than
                .is_some_and(|age| now.duration_since(time).unsigned_abs() > age && time < now)
        };
        let (runs, mut collected, mut gone) = (self.runs()?, Collected::default(), HashSet::new());
        if collection.older_than.is_some() {
            for (id, summary) in runs.iter().zip(self.summaries(&runs)) {
                if summary.is_ok_and(|run| run.status.has_ended() && is_old(run.ended.unwrap_or(run.created)))
                {
                    let run = self.run(id.clone());
                    let view = run.view()?;
                    if view.status.has_ended()
                        && (collection.dry_run || run.keep_from_resuming(view.generation)?)
                    {
                        gone.insert(id.id.clone());
                        if !collection.dry_run {
                            run.remove()?;
                        }
                    }
                }
            }
        }
        collected.runs = gone.len();
        let recorded: HashSet<_> = runs.iter().map(|run| run.id.clone()).collect();
        let mut cached = |known: &mut HashSet<String>| {
            let unknown = |error| io::Error::other(format!("what the models need is not known: {error}"));
            let of_models = self.model_blobs(known).map_err(unknown)?.into_iter().map(|blob| blob.hash);
            let of_cache = self.sweep_cache(collection, &is_old, known, &mut collected.cache_entries)?;
            Ok(of_models.chain(of_cache).collect())
        };
        (collected.blobs, collected.bytes) =
            sweep(&*self.objects, &recorded, &gone, collection.dry_run, &mut cached)?;
        if collection.whole_cache && !collection.dry_run {
            self.blobs.directory.delete_below(crate::urls::IMPORTS)?;
        }
        if !collection.dry_run {
            self.remove_stray_batches(&recorded, now - ABANDONED)?;
            self.tidy_batches(&runs)?;
        }
        if self.is_remote() && !collection.dry_run {
            self.sweep_mirror(&recorded)?;
        }
        Ok(collected)
    }

    /// The blobs of the entries that stay, leaving out the entries in `known`.
    fn sweep_cache(
        &self,
        collection: &Collection,
        is_old: &dyn Fn(Timestamp) -> bool,
        known: &mut HashSet<String>,
        removed: &mut usize,
    ) -> io::Result<Vec<String>> {
        let mut entries = self.objects.list(CACHE)?;
        entries.retain(|entry| known.insert(format!("{} {}", entry.name, entry.modified)));
        let (old, mut kept): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| collection.whole_cache || is_old(entry.modified));
        *removed += old.iter().filter(|entry| last_name(entry) != LATEST).count();
        if !collection.dry_run {
            self.objects.delete(&keys(CACHE, old))?;
        }
        kept.retain(|entry| last_name(entry) != LATEST);
        let blobs = try_side_by_side(self.objects.width(), &keys(CACHE, kept), |key| {
            let Some(value) = self.cache_entry(key)?.and_then(|entry| entry.value) else {
                return Ok(Vec::new());
            };
            match self.contents(&value) {
                Err(error) if error.kind() == ErrorKind::InvalidData => Ok(Vec::new()),
                contents => Ok(contents?.blobs(&value)),
            }
        })?;
        Ok(blobs.into_iter().flatten().map(|blob| blob.hash).collect())
    }

    /// The mirror keeps only what runs that are still going have pinned.
    fn sweep_mirror(&self, recorded: &HashSet<String>) -> Result<()> {
        let mirror = &self.blobs.directory;
        let pinning: HashSet<_> = mirror.directories(PINS)?.into_iter().collect();
        let runs: Vec<_> = self.runs()?.into_iter().filter(|run| pinning.contains(&run.id)).collect();
        for (run, summary) in runs.iter().zip(self.summaries(&runs)) {
            if summary.is_ok_and(|summary| summary.status.has_ended()) {
                self.forget_locally(&run.id)?;
            }
        }
        Ok(sweep(mirror, recorded, &HashSet::new(), false, &mut |_| Ok(Vec::new())).map(drop)?)
    }

    pub(crate) fn forget_locally(&self, run: &str) -> io::Result<()> {
        [PINS, VIEWS].iter().try_for_each(|kind| self.blobs.directory.delete_below(&format!("{kind}/{run}")))
    }
}

/// Returns the count and size of the blobs that it removed.
fn sweep(
    objects: &dyn Objects,
    recorded: &HashSet<String>,
    gone: &HashSet<String>,
    dry_run: bool,
    cached: &mut dyn FnMut(&mut HashSet<String>) -> io::Result<Vec<String>>,
) -> io::Result<(usize, u64)> {
    if !dry_run {
        let abandoned = Timestamp::now() - ABANDONED;
        // A run pins its inputs a moment before it is recorded.
        let is_stray = |each: &&Listed| each.modified < abandoned && !recorded.contains(first_name(each));
        for prefix in [PINS, DOOMED, Directory::UNFINISHED] {
            objects.delete(&keys(prefix, objects.list(prefix)?.iter().filter(is_stray)))?;
        }
    }
    let mut unwanted = objects.list(BLOBS)?;
    let mut pinned = Pinned { objects, ignored: gone, read: HashSet::new(), hashes: HashSet::new() };
    let mut entries = HashSet::new();
    // Pins first: a cache entry or a model is written while its run still pins its blobs.
    let mut keep_unwanted = |blobs: &mut Vec<Listed>| {
        pinned.refresh()?;
        pinned.hashes.extend(cached(&mut entries)?);
        blobs.retain(|blob| !pinned.hashes.contains(last_name(blob)));
        io::Result::Ok(())
    };
    keep_unwanted(&mut unwanted)?;
    let mut removed = Vec::new();
    while !dry_run && !unwanted.is_empty() {
        let mut batch = unwanted.split_off(unwanted.len().saturating_sub(BATCH));
        let blobs = batch.iter().map(|blob| last_name(blob).into()).collect();
        let doom = Doom { collector: oarlock_os::this_process().clone(), time: Timestamp::now(), blobs };
        let key = format!("{DOOMED}/{}", crate::unique_name()?);
        objects.put(&key, &serde_json::to_vec(&doom)?)?;
        let deleted =
            keep_unwanted(&mut batch).and_then(|()| match Timestamp::now() < doom.time + DOOM_LASTS / 2 {
                true => remove_views(objects, &batch).and_then(|()| objects.delete(&keys(BLOBS, &batch))),
                false => Err(io::Error::other("the store is too slow to be collected safely just now")),
            });
        objects.delete(&[key]).and(deleted)?;
        removed.append(&mut batch);
    }
    let removed = if dry_run { unwanted } else { removed };
    Ok((removed.len(), removed.iter().map(|blob| blob.size).sum()))
}

/// Those that callers were given, and that show one of these blobs.
fn remove_views(objects: &dyn Objects, blobs: &[Listed]) -> io::Result<()> {
    let hashes: HashSet<_> = blobs.iter().map(last_name).collect();
    for view in objects.directories(SHARED_VIEWS)? {
        let contents = objects.get(&format!("{SHARED_VIEWS}/{view}/{CONTENTS}"))?.unwrap_or_default();
        if String::from_utf8_lossy(&contents).lines().any(|hash| hashes.contains(hash)) {
            objects.delete_below(&format!("{SHARED_VIEWS}/{view}"))?;
        }
    }
    Ok(())
}
