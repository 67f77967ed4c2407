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

use crate::objects::{Bucket, Objects, absent_is_none, side_by_side};

const LISTS: &str = "lists";
const FILES: &str = "files";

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
        }
    }

    fn look(&self) -> io::Result<BTreeMap<PathBuf, Stamp>> {
        let mut found = BTreeMap::new();
        // Trainers remove old checkpoints meanwhile.
        for entry in walkdir::WalkDir::new(&self.path).follow_links(true).min_depth(1).into_iter().flatten() {
            if let Some(about) =
                absent_is_none(entry.path().metadata())?.filter(|about| about.is_dir() || about.is_file())
            {
                let stamp = about.is_file().then_some((about.len(), about.modified()?));
                found.insert(entry.path().strip_prefix(&self.path).map_err(io::Error::other)?.into(), stamp);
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
        side_by_side(bucket.width(), &due, |(name, file)| download(bucket, file, &target.join(name)))
            .into_iter()
            .collect::<io::Result<()>>()?;
        if target != self.path && !due.is_empty() {
            fs_err::rename(&target, &self.path)?;
        }
        let is_theirs =
            |(name, file): &(PathBuf, Stored)| self.own.get(name).is_none_or(|own| own.object != file.object);
        let has_any = !newest.is_empty() || !here.is_empty();
        self.theirs = newest.into_iter().filter(is_theirs).map(|(name, file)| (name, file.stamp)).collect();
        Ok(has_any)
    }

    /// While ranks `are_running`, it does nothing unless all is as it was at the last call.
    pub fn send(&mut self, are_running: bool) -> io::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let found = self.look()?;
        let is_settled = std::mem::replace(&mut self.last_seen, found.clone()) == found || !are_running;
        let ours: Vec<_> =
            found.iter().filter(|(name, stamp)| self.theirs.get(*name) != Some(stamp)).collect();
        let known = |name: &PathBuf, stamp: &Stamp| self.own.get(name).filter(|own| own.stamp == *stamp);
        let is_unchanged =
            ours.len() == self.own.len() && ours.iter().all(|(name, stamp)| known(name, stamp).is_some());
        if !is_settled || is_unchanged || !self.path.exists() {
            return Ok(());
        }
        let sent = side_by_side(bucket.width() / 4, &ours, |(name, stamp)| {
            if let Some(file) = known(name, stamp) {
                return Ok(((*name).clone(), file.clone()));
            }
            let object = format!("{FILES}/{}/{}", self.list, crate::unique_name()?);
            if let Some((size, _)) = stamp {
                bucket.upload(&object, File::open(self.path.join(name))?, *size)?;
            }
            Ok(((*name).clone(), Stored { stamp: **stamp, object }))
        });
        // What was added meanwhile does no harm, and a slow line must not keep all checkpoints from the bucket.
        let after = self.look()?;
        let has_changed = |name: &PathBuf| after.get(name) != found.get(name);
        if are_running && found.keys().any(has_changed) {
            self.own.extend(sent.into_iter().flatten().filter(|(name, _): &(PathBuf, _)| !has_changed(name)));
            // Its list is behind now, so the next call must not find it unchanged.
            self.own.insert(PathBuf::new(), Stored { stamp: None, object: String::new() });
            return Ok(());
        }
        let own = sent.into_iter().collect::<io::Result<BTreeMap<_, _>>>()?;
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
