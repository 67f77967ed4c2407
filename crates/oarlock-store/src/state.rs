//! The directory in which a job's ranks keep state of their own, through its attempts and resumes.
//!
//! In a directory store it is a part of the run. With a bucket it is on each machine's disk, and each machine
//! commits a list of the files that it has written, once they have stopped changing.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use fs_err::File;
use serde::{Deserialize, Serialize};

use crate::objects::{Bucket, Objects, absent_is_none};
use crate::threads::{side_by_side, try_side_by_side};

const LISTS: &str = "lists";
const FILES: &str = "files";
/// A log that never stops growing must not keep checkpoints from the bucket.
const MOST_RESTLESS: u32 = 5;

/// A file's size and time of writing. `None` is a directory.
type Stamp = Option<(u64, SystemTime)>;

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    stamp: Stamp,
    object: String,
}

pub struct State {
    pub path: PathBuf,
    bucket: Option<Bucket>,
    /// This machine's list.
    list: String,
    own: BTreeMap<PathBuf, Stored>,
    /// What other machines have written.
    theirs: BTreeMap<PathBuf, Stamp>,
    last_seen: BTreeMap<PathBuf, Stamp>,
    /// How many looks in a row have found a change.
    restless: u32,
}

impl State {
    pub(crate) fn new(path: PathBuf, bucket: Option<Bucket>, node: &str) -> Self {
        let (own, theirs, last_seen) = Default::default();
        Self {
            path,
            bucket,
            list: blake3::hash(node.as_bytes()).to_hex()[..16].into(),
            own,
            theirs,
            last_seen,
            restless: 0,
        }
    }

    fn look(&self) -> io::Result<BTreeMap<PathBuf, Stamp>> {
        let mut found = BTreeMap::new();
        for entry in walkdir::WalkDir::new(&self.path).follow_links(true).min_depth(1) {
            let described = entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path())));
            // Trainers remove old checkpoints meanwhile.
            let described = absent_is_none(described.map_err(io::Error::from))?;
            if let Some((about, path)) = described.filter(|(about, _)| about.is_dir() || about.is_file()) {
                let stamp = about.is_file().then_some((about.len(), about.modified()?));
                found.insert(path.strip_prefix(&self.path).map_err(io::Error::other)?.into(), stamp);
            }
        }
        Ok(found)
    }

    /// Brings what this machine lacks, and returns whether there is any state.
    pub fn bring(&mut self) -> io::Result<bool> {
        let here = self.look()?;
        let Some(bucket) = &self.bucket else { return Ok(!here.is_empty()) };
        let mut newest = BTreeMap::<PathBuf, Stored>::new();
        for list in bucket.list(LISTS)? {
            let files: BTreeMap<PathBuf, Stored> =
                serde_json::from_slice(&bucket.get(&format!("{LISTS}/{}", list.name))?.unwrap_or_default())?;
            if list.name == self.list {
                self.own = files.clone();
                // Of its own files, one that is gone was removed on purpose.
                if self.path.exists() {
                    continue;
                }
            }
            for (name, file) in files
                .into_iter()
                .filter(|(name, _)| name.components().all(|part| matches!(part, Component::Normal(_))))
            {
                if newest.get(&name).is_none_or(|known| time(known.stamp) < time(file.stamp)) {
                    newest.insert(name, file);
                }
            }
        }
        let is_due = |(name, file): &(&PathBuf, &Stored)| {
            here.get(*name).is_none_or(|stamp| time(*stamp) < time(file.stamp))
        };
        let due: Vec<_> = newest.iter().filter(is_due).collect();
        // So that a download that is cut short is not taken for the state.
        let target = if self.path.exists() { self.path.clone() } else { self.path.with_extension("new") };
        try_side_by_side(bucket.width(), &due, |(name, file)| download(bucket, file, &target.join(name)))?;
        if target != self.path && !due.is_empty() {
            fs_err::rename(&target, &self.path)?;
        }
        let is_theirs =
            |(name, file): &(PathBuf, Stored)| self.own.get(name).is_none_or(|own| own.object != file.object);
        let has_any = !newest.is_empty() || !here.is_empty();
        self.theirs = newest.into_iter().filter(is_theirs).map(|(name, file)| (name, file.stamp)).collect();
        Ok(has_any)
    }

    /// While ranks `are_running`, it waits a few calls for all files to stop changing, and then sends those that have.
    pub fn send(&mut self, are_running: bool) -> io::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let found = self.look()?;
        let before = std::mem::replace(&mut self.last_seen, found.clone());
        self.restless = if before == found || !are_running { 0 } else { (self.restless + 1) % MOST_RESTLESS };
        let ours: Vec<_> =
            found.iter().filter(|(name, stamp)| self.theirs.get(*name) != Some(stamp)).collect();
        let is_known =
            |(name, stamp): &(&PathBuf, &Stamp)| self.own.get(*name).is_some_and(|own| own.stamp == **stamp);
        if self.restless > 0
            || (ours.len() == self.own.len() && ours.iter().all(is_known))
            || !self.path.exists()
        {
            return Ok(());
        }
        let is_still = |(name, stamp): &(&PathBuf, &Stamp)| !are_running || before.get(*name) == Some(stamp);
        let due: Vec<_> = ours.iter().copied().filter(|file| !is_known(file) && is_still(file)).collect();
        let sent = side_by_side(bucket.width() / 4, &due, |(name, stamp)| {
            let object = format!("{FILES}/{}/{}", self.list, crate::unique_name()?);
            if let Some((size, _)) = stamp {
                bucket.upload(&object, File::open(self.path.join(name))?, *size)?;
            }
            io::Result::Ok(Stored { stamp: **stamp, object })
        });
        // A file that is changing keeps the version that the bucket has.
        let (after, mut own) = (self.look()?, self.own.clone());
        let mut is_whole = ours.iter().all(|(name, _)| !are_running || before.contains_key(*name));
        for ((name, stamp), stored) in due.into_iter().zip(sent) {
            match after.get(name) == Some(stamp) {
                true => _ = own.insert(name.clone(), stored?),
                false => is_whole &= after.contains_key(name),
            }
        }
        // What was removed stays until that which replaces it is there.
        own.retain(|name, _| !is_whole || ours.binary_search_by_key(&name, |(name, _)| name).is_ok());
        bucket.put(&format!("{LISTS}/{}", self.list), &serde_json::to_vec(&own)?)?;
        let (needed, dir): (HashSet<_>, _) =
            (own.values().map(|file| &file.object).collect(), format!("{FILES}/{}", self.list));
        let all = bucket.list(&dir)?.into_iter().map(|each| format!("{dir}/{}", each.name));
        bucket.delete(&all.filter(|object| !needed.contains(object)).collect::<Vec<_>>())?;
        self.own = own;
        Ok(())
    }

    /// For a job that has ended, once all is in the bucket.
    pub fn forget(&self) -> io::Result<()> {
        self.bucket.as_ref().map_or(Ok(()), |_| absent_is_none(fs_err::remove_dir_all(&self.path)).map(drop))
    }
}

fn time(stamp: Stamp) -> Option<SystemTime> {
    stamp.map(|(_, time)| time)
}

fn download(bucket: &Bucket, file: &Stored, to: &Path) -> io::Result<()> {
    let (Some((_, written)), Some(dir)) = (file.stamp, to.parent()) else {
        return fs_err::create_dir_all(to);
    };
    fs_err::create_dir_all(dir)?;
    let missing = || io::Error::other(format!("the store has lost {}", to.display()));
    let mut copy = tempfile::NamedTempFile::new_in(dir)?;
    bucket.download(&bucket.about(&file.object)?.ok_or_else(missing)?, &mut copy)?;
    copy.as_file().set_modified(written)?;
    Ok(copy.persist(to).map(drop)?)
}
