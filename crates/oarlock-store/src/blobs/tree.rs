//! A `File` or `Dir` as blobs.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err::{self as fs, File};
use oarlock_types::Blob;
use serde::{Deserialize, Serialize};

use super::{Blobs, Hash, Owner};
use crate::objects::Objects;
use crate::threads::try_side_by_side;

pub(crate) const MOST_FILES: usize = 1_000_000;
/// File times are coarse, so one that changed this lately may change again unseen.
const SETTLED: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    pub name: String,
    pub(crate) files: Vec<TreeFile>,
    /// `None` for a single file, whose path is empty.
    pub(crate) directories: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TreeFile {
    pub(crate) path: String,
    pub(crate) blob: Blob,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) executable: bool,
}

/// Data that stays where it is.
#[derive(Deserialize)]
pub(crate) struct Reference {
    pub(crate) location: String,
    pub(crate) is_dir: bool,
    pub(crate) stamp: String,
}

/// A file's device, inode, size, time of writing and time of any change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Stamp(u64, pub(super) u64, u64, (i64, i64), Option<(i64, i64)>);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self(
            file.dev(),
            file.ino(),
            file.len(),
            (file.mtime(), file.mtime_nsec()),
            Some((file.ctime(), file.ctime_nsec())),
        )
    }

    /// Each new link to a blob counts as a change.
    pub(super) fn of_link(file: &Metadata) -> Self {
        Self { 4: None, ..Self::of(file) }
    }
}

struct Listing {
    files: Vec<(String, PathBuf, Metadata)>,
    directories: Vec<String>,
}

pub(super) fn refuse<T>(path: &Path, problem: &str) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::InvalidInput, format!("{} {problem}", path.display())))
}

/// Follows links. The store is left out, for a `Dir(".")` that holds it.
fn list(root: &Path, is_dir: bool, store: &Path) -> io::Result<Listing> {
    if fs::metadata(root)?.is_dir() != is_dir {
        return refuse(root, if is_dir { "is not a directory; use File" } else { "is a directory; use Dir" });
    }
    let (root, store) = (fs::canonicalize(root)?, store.canonicalize().unwrap_or_default());
    let mut listing = Listing { files: Vec::new(), directories: Vec::new() };
    let walk = walkdir::WalkDir::new(&root).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| entry.path() != store) {
        let path = entry.map_err(io::Error::other)?.into_path();
        let Some(name) = path.strip_prefix(&root).ok().and_then(Path::to_str).map(String::from) else {
            return refuse(&path, "has a name that is not UTF-8");
        };
        match fs::metadata(&path)? {
            about if about.is_file() => listing.files.push((name, path, about)),
            about if about.is_dir() => listing.directories.push(name),
            _ => return refuse(&path, "is neither a file nor a directory"),
        }
        if listing.files.len() + listing.directories.len() > MOST_FILES {
            return refuse(&root, &format!("holds more than {MOST_FILES} files; pack them into fewer"));
        }
    }
    Ok(listing)
}

impl Blobs {
    /// Of the sizes and times of data that is not copied.
    pub fn stamp(&self, root: &Path, is_dir: bool) -> io::Result<String> {
        let mut hasher = blake3::Hasher::new();
        for (name, _, about) in list(root, is_dir, &self.directory.0)?.files {
            hasher.update(
                format!("{name}\0{} {} {}\0", about.len(), about.mtime(), about.mtime_nsec()).as_bytes(),
            );
        }
        Ok(hasher.finalize().to_string())
    }

    /// Without an `owner`, nothing is stored.
    pub fn put_tree(&self, owner: Option<&Owner>, root: &Path, is_dir: bool) -> io::Result<Tree> {
        let Listing { files, directories } = list(root, is_dir, &self.directory.0)?;
        let width = self.directory.width();
        let blobs = try_side_by_side(width, &files, |(_, path, about)| self.hash_file(path, about))?;
        if let Some(owner) = owner {
            self.pin(owner, &blobs)?;
            let pairs: Vec<_> = files.iter().zip(&blobs).collect();
            try_side_by_side(width, &pairs, |((_, path, about), blob)| self.copy_in(path, about, blob))?;
        }
        let described = |((path, _, about), blob): ((_, _, Metadata), _)| TreeFile {
            path,
            blob,
            executable: about.mode() & 0o100 != 0,
        };
        let named = if root.file_name().is_some() { root.into() } else { fs::canonicalize(root)? };
        Ok(Tree {
            name: named.file_name().map_or("root".into(), |name| name.to_string_lossy().into()),
            files: files.into_iter().zip(blobs).map(described).collect(),
            directories: is_dir.then_some(directories),
        })
    }

    fn hash_file(&self, path: &Path, about: &Metadata) -> io::Result<Blob> {
        let stamps = [Stamp::of(about), Stamp::of_link(about)];
        if let Some(blob) = stamps.iter().find_map(|stamp| self.known().files.get(stamp).cloned()) {
            return Ok(blob);
        }
        let is_settled = about.ctime() < (jiff::Timestamp::now() - SETTLED).as_second();
        let blob = Hash::of_file(&File::open(path)?)?;
        if is_settled {
            self.known().files.insert(stamps[0], blob.clone());
        }
        Ok(blob)
    }

    fn copy_in(&self, path: &Path, about: &Metadata, blob: &Blob) -> io::Result<()> {
        if self.has(blob)? {
            return Ok(());
        }
        let (mut from, mut to) = (File::open(path)?, self.directory.begin()?);
        let copied = io::copy(from.file_mut(), to.as_file_mut());
        let copied =
            copied.or_else(|error| refuse(path, &format!("cannot be copied into the store: {error}")))?;
        if copied != blob.size || Stamp::of_link(&from.metadata()?) != Stamp::of_link(about) {
            return refuse(path, "changed while it was being stored; close whatever writes to it first");
        }
        self.adopt(to, blob)
    }
}

impl Tree {
    /// A bucket lists its objects in another order than a directory is walked in.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let sorted = |tree: &Self| {
            let (mut files, mut directories) =
                (tree.files.clone(), tree.directories.clone().unwrap_or_default());
            files.sort_by(|a, b| a.path.cmp(&b.path));
            directories.sort();
            (files, directories)
        };
        sorted(self) == sorted(other)
    }
}
