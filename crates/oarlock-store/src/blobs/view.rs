//! A `File` or `Dir` laid out from its blobs, for a reader.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use fs_err::{self as fs, File};
use oarlock_types::Blob;

use super::tree::{Stamp, refuse};
use super::{Blobs, CONTENTS, Owner, SHARED_VIEWS, Tree, TreeFile, VIEWS, key};
use crate::objects::Objects;
use crate::threads::try_side_by_side;

/// Up to this size, a view is a copy. Beyond it, it shares the blobs through links.
const COPIED: u64 = 16 << 20;

/// A tree that was laid out for a reader.
pub struct Placed {
    pub path: PathBuf,
    links: Vec<(PathBuf, Stamp, Blob)>,
}

impl Blobs {
    /// Lays the tree out under its own name, read-only. A job has views of its own, which go with it.
    ///
    /// The path follows from the content, so that it can be passed on as text and still name the same call.
    pub fn place(&self, owner: &Owner, tree: &Tree) -> io::Result<Placed> {
        let home = owner.job().map_or(SHARED_VIEWS.into(), |(run, job)| format!("{VIEWS}/{run}/{job}"));
        let name = &blake3::hash(&serde_json::to_vec(tree)?).to_hex()[..24];
        for count in 1.. {
            let view = self.directory.0.join(&home).join(if count == 1 {
                name.into()
            } else {
                format!("{name}-{count}")
            });
            let is_new = !view.exists() && self.create_view(tree, &view)?;
            let path = below(&view, &tree.name)?;
            let placed = Placed { links: self.links(tree, &path)?, path };
            // One that its reader has changed is left to that reader.
            if is_new
                || self
                    .put_tree(None, &placed.path, tree.directories.is_some())
                    .is_ok_and(|found| found.is_like(tree))
            {
                return Ok(placed);
            }
        }
        unreachable!("some name is free")
    }

    /// False if another process has made it meanwhile.
    fn create_view(&self, tree: &Tree, view: &Path) -> io::Result<bool> {
        let unfinished = view.with_file_name(format!(".{}", crate::unique_name()?));
        let shared = tree.files.iter().map(|file| file.blob.size).sum::<u64>() > COPIED;
        let hashes: Vec<_> = tree.files.iter().map(|file| file.blob.hash.as_str()).collect();
        let made = self
            .lay_out(tree, &below(&unfinished, &tree.name)?, shared, 0o444)
            .and_then(|()| fs::write(unfinished.join(CONTENTS), hashes.join("\n")))
            .map(|()| fs::rename(&unfinished, view));
        std::fs::remove_dir_all(&unfinished).ok();
        made?.map(|()| true).or_else(|error| if view.exists() { Ok(false) } else { Err(error) })
    }

    /// The view's files that are its blobs themselves, and so need no hashing.
    fn links(&self, tree: &Tree, root: &Path) -> io::Result<Vec<(PathBuf, Stamp, Blob)>> {
        let mut links = Vec::new();
        for file in &tree.files {
            let path = below(root, &file.path)?;
            if let Some(about) = path.metadata().ok().filter(|about| about.nlink() > 1)
                && self.open(&file.blob)?.metadata()?.ino() == about.ino()
            {
                self.known().files.insert(Stamp::of_link(&about), file.blob.clone());
                links.push((path, Stamp::of_link(&about), file.blob.clone()));
            }
        }
        Ok(links)
    }

    pub(crate) fn lay_out(&self, tree: &Tree, root: &Path, shared: bool, mode: u32) -> io::Result<()> {
        fs::create_dir_all(root.parent().unwrap_or(root))?;
        tree.directories.iter().flatten().try_for_each(|name| fs::create_dir_all(below(root, name)?))?;
        let lay = |file: &TreeFile| {
            let (mut from, to) = (self.open(&file.blob)?, below(root, &file.path)?);
            // A file system limits the links to one file, which many empty ones can reach.
            if shared && !file.executable && std::fs::hard_link(from.path(), &to).is_ok() {
                return Ok(());
            }
            let mut to = File::create_new(&to)?;
            io::copy(from.file_mut(), to.file_mut())?;
            to.set_permissions(Permissions::from_mode(mode | if file.executable { 0o111 } else { 0 }))?;
            Ok(())
        };
        try_side_by_side(self.directory.width(), &tree.files, lay).map(drop)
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
