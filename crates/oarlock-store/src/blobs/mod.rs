//! The blobs on this machine: those of a directory store, or the mirror of a store on S3.

mod hash;
pub(crate) mod pins;
mod tree;
mod view;

use std::collections::{HashMap, HashSet};
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err::File;
use oarlock_types::Blob;
use tempfile::NamedTempFile;

pub use self::hash::Hash;
pub use self::pins::Owner;
pub use self::tree::Tree;
pub(crate) use self::tree::{MOST_FILES, Reference, TreeFile};
pub use self::view::Placed;
use crate::objects::{Directory, Objects, absent_is_none};

pub(crate) const BLOBS: &str = "blobs";
pub(crate) const VIEWS: &str = "views";
/// For callers, whatever their run.
pub(crate) const SHARED_VIEWS: &str = "views/shared";
/// The file in a view that lists its blobs.
pub(crate) const CONTENTS: &str = ".oarlock-blobs";

pub(crate) fn key(hash: &str) -> String {
    format!("{BLOBS}/{}/{hash}", hash.get(..2).unwrap_or_default())
}

/// What this process has found out, so as not to read anything twice.
#[derive(Default)]
struct Known {
    sound: HashSet<String>,
    pinned: HashSet<(String, String)>,
    files: HashMap<tree::Stamp, Blob>,
}

pub struct Blobs {
    pub(crate) directory: Directory,
    /// Users' processes fork, and parking_lot's locks share a table that a fork may inherit locked.
    known: Mutex<Known>,
}

impl Blobs {
    pub fn new(root: &Path) -> Self {
        Self { directory: Directory(root.into()), known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn path(&self, blob: &Blob) -> PathBuf {
        self.directory.0.join(key(&blob.hash))
    }

    pub(crate) fn pin<'a>(&self, owner: &Owner, blobs: impl IntoIterator<Item = &'a Blob>) -> io::Result<()> {
        let entry = |blob: &Blob| (owner.0.clone(), blob.hash.clone());
        let new: Vec<_> =
            blobs.into_iter().filter(|blob| !self.known().pinned.contains(&entry(blob))).collect();
        pins::pin(&self.directory, owner, new.iter().copied())?;
        self.known().pinned.extend(new.into_iter().map(entry));
        Ok(())
    }

    /// Reads all of it. A damaged blob is removed, so that nothing builds on it.
    pub(crate) fn verify(&self, blob: &Blob) -> io::Result<bool> {
        let Some(file) = absent_is_none(File::open(self.path(blob)))? else { return Ok(false) };
        let is_sound = file.metadata()?.len() == blob.size && Hash::of_file(&file)? == *blob;
        if is_sound {
            self.known().sound.insert(blob.hash.clone());
        } else {
            self.directory.delete(&[key(&blob.hash)])?;
        }
        Ok(is_sound)
    }

    pub(crate) fn has(&self, blob: &Blob) -> io::Result<bool> {
        let is_known = self.known().sound.contains(&blob.hash);
        Ok((is_known && self.path(blob).metadata().is_ok_and(|file| file.len() == blob.size))
            || self.verify(blob)?)
    }

    /// `file` holds the blob, which is pinned.
    pub(crate) fn adopt(&self, file: NamedTempFile, blob: &Blob) -> io::Result<()> {
        file.as_file().set_permissions(Permissions::from_mode(
            file.as_file().metadata()?.permissions().mode() & 0o444,
        ))?;
        self.directory.commit(file, &key(&blob.hash))?;
        self.known().sound.insert(blob.hash.clone());
        Ok(())
    }

    /// `blob` is what `Hash::of_parts` gave for `parts`.
    pub fn put(&self, owner: &Owner, blob: &Blob, parts: &[&[u8]]) -> io::Result<()> {
        self.pin(owner, [blob])?;
        if self.has(blob)? {
            return Ok(());
        }
        let mut file = self.directory.begin()?;
        // Writing into reserved blocks is a third quicker. Not every file system can reserve them.
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, blob.size).ok();
        let mut writer = io::BufWriter::with_capacity(1 << 20, &mut file);
        parts.iter().try_for_each(|part| writer.write_all(part))?;
        writer.flush()?;
        drop(writer);
        self.adopt(file, blob)
    }

    /// For a blob that was just written or verified. Only its size is checked here.
    pub fn open(&self, blob: &Blob) -> io::Result<File> {
        let path = self.path(blob);
        match absent_is_none(File::open(&path))? {
            Some(file) if file.metadata()?.len() == blob.size => {
                self.known().sound.insert(blob.hash.clone());
                Ok(file)
            }
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{} is missing or damaged", path.display()),
            )),
        }
    }
}
