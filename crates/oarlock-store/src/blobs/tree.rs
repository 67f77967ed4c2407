//! A `File` or `Dir` as blobs, and back.

use std::fs::{Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use fs_err::{self as fs, File};
use oarlock_types::Blob;
use serde::{Deserialize, Serialize};

use super::{Blobs, Hash, Owner, VIEWS, key};
use crate::objects::{Objects, side_by_side};

pub(crate) const MOST_FILES: usize = 1_000_000;
/// Up to this size, each reader gets a copy of its own. Beyond it, they share the blobs through links.
const COPIED: u64 = 16 << 20;
/// File times are coarse, so one that changed this lately may change again unseen.
const SETTLED: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tree {
    pub name: String,
    pub(crate) files: Vec<TreeFile>,
    /// `None` for a single file, whose path is empty.
    pub(crate) directories: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
pub(super) struct Stamp(u64, u64, u64, (i64, i64), Option<(i64, i64)>);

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
    fn of_link(file: &Metadata) -> Self {
        Self { 4: None, ..Self::of(file) }
    }
}

/// A tree that was laid out for a reader.
pub struct Placed {
    pub path: PathBuf,
    links: Vec<(PathBuf, Stamp, Blob)>,
}

struct Listing {
    files: Vec<(String, PathBuf, Metadata)>,
    directories: Vec<String>,
}

fn refuse<T>(path: &Path, problem: &str) -> io::Result<T> {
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
        let blobs = side_by_side(width, &files, |(_, path, about)| self.hash_file(path, about));
        let blobs = blobs.into_iter().collect::<io::Result<Vec<_>>>()?;
        if let Some(owner) = owner {
            self.pin(owner, &blobs)?;
            let pairs: Vec<_> = files.iter().zip(&blobs).collect();
            let copied =
                side_by_side(width, &pairs, |((_, path, about), blob)| self.copy_in(path, about, blob));
            copied.into_iter().collect::<io::Result<()>>()?;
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

    /// Lays the tree out under its own name, read-only, in a new directory that goes with `owner`.
    pub fn place(&self, owner: &Owner, tree: &Tree) -> io::Result<Placed> {
        let (run, name) = owner.place();
        let view = self.directory.0.join(VIEWS).join(run).join(name).join(crate::unique_name()?);
        let shared = tree.files.iter().map(|file| file.blob.size).sum::<u64>() > COPIED;
        self.lay_out(tree, &below(&view, &tree.name)?, shared, 0o444)
    }

    pub(crate) fn lay_out(&self, tree: &Tree, root: &Path, shared: bool, mode: u32) -> io::Result<Placed> {
        fs::create_dir_all(root.parent().unwrap_or(root))?;
        tree.directories.iter().flatten().try_for_each(|name| fs::create_dir_all(below(root, name)?))?;
        let lay = |file: &TreeFile| {
            let (mut from, to) = (self.open(&file.blob)?, below(root, &file.path)?);
            // A file system limits the links to one file, which many empty ones can reach.
            if shared && !file.executable && std::fs::hard_link(from.path(), &to).is_ok() {
                return Ok(Some((to, Stamp::of_link(&from.metadata()?), file.blob.clone())));
            }
            let mut to = File::create_new(&to)?;
            io::copy(from.file_mut(), to.file_mut())?;
            to.set_permissions(Permissions::from_mode(mode | if file.executable { 0o111 } else { 0 }))?;
            io::Result::Ok(None)
        };
        let links = side_by_side(self.directory.width(), &tree.files, lay).into_iter();
        let links = links.filter_map(Result::transpose).collect::<io::Result<Vec<_>>>()?;
        self.known().files.extend(links.iter().map(|(_, stamp, blob)| (*stamp, blob.clone())));
        Ok(Placed { path: root.into(), links })
    }

    /// A shared file that was written to, as root can despite its mode. Its blob is removed.
    pub fn spoiled(&self, placed: &Placed) -> io::Result<Option<PathBuf>> {
        let changed = |(path, stamp, _): &&(PathBuf, Stamp, Blob)| {
            path.metadata().is_ok_and(|now| now.ino() == stamp.1 && Stamp::of_link(&now) != *stamp)
        };
        let spoiled: Vec<_> = placed.links.iter().filter(changed).collect();
        self.directory.delete(&spoiled.iter().map(|(_, _, blob)| key(&blob.hash)).collect::<Vec<_>>())?;
        Ok(spoiled.first().map(|(path, ..)| path.clone()))
    }
}

/// Names come from the store or from a bucket, and must not lead out of `root`.
fn below(root: &Path, name: &str) -> io::Result<PathBuf> {
    match Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        true if name.is_empty() => Ok(root.into()),
        true => Ok(root.join(name)),
        false => refuse(name.as_ref(), "is no name for a file inside a directory"),
    }
}
