//! Moves values' blobs between this machine and the store, and tells whether they are whole.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use fs_err::File;
use oarlock_types::{Blob, Document, Value, size};
use serde::Deserialize;

use crate::blobs::pins::pin;
use crate::blobs::{Reference, key};
use crate::objects::{Bucket, Objects, absent_is_none};
use crate::threads::try_side_by_side;
use crate::{Hash, Owner, Store, Tree};

/// Large blobs have several parts under way each, so more would only cost memory.
pub(crate) const LARGE_AT_ONCE: usize = 2;
pub(crate) const LARGE: u64 = 8 << 20;

/// The part of a value's document that says where its data is.
#[derive(Deserialize)]
pub(crate) struct Contents {
    #[serde(default)]
    blobs: Vec<Blob>,
    #[serde(default)]
    pub(crate) files: Vec<Data>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Data {
    Tree(Tree),
    Reference(Reference),
}

impl Contents {
    pub(crate) fn blobs(&self, value: &Value) -> Vec<Blob> {
        let trees =
            self.files.iter().filter_map(|data| if let Data::Tree(tree) = data { Some(tree) } else { None });
        let in_trees = trees.flat_map(|tree| &tree.files).map(|file| &file.blob);
        let own = if let Document::Blob(blob) = &value.document { Some(blob) } else { None };
        self.blobs.iter().chain(in_trees).chain(own).collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }
}

fn damaged(blob: &Blob) -> io::Error {
    let problem = format!("the blob {:.12} of {} is missing or damaged", blob.hash, size::brief(blob.size));
    io::Error::new(ErrorKind::InvalidData, problem)
}

impl Store {
    /// Fails with `InvalidData` if it is damaged.
    pub(crate) fn document(&self, value: &Value) -> io::Result<Vec<u8>> {
        let blob = match &value.document {
            Document::Text(text) => return Ok(text.clone().into()),
            Document::Blob(blob) => blob,
        };
        for objects in [&self.blobs.directory, &*self.objects] {
            if let Some(bytes) = objects.get(&key(&blob.hash))?
                && Hash::of_parts(&[&bytes])? == *blob
            {
                return Ok(bytes);
            }
        }
        Err(damaged(blob))
    }

    pub(crate) fn contents(&self, value: &Value) -> io::Result<Contents> {
        Ok(serde_json::from_slice(&self.document(value)?)?)
    }

    fn for_each_blob(&self, blobs: &[Blob], act: impl Fn(&Blob) -> io::Result<()> + Sync) -> io::Result<()> {
        let (large, small): (Vec<_>, Vec<_>) = blobs.iter().partition(|blob| blob.size > LARGE);
        try_side_by_side(self.objects.width(), &small, |blob| act(blob))?;
        try_side_by_side(LARGE_AT_ONCE, &large, |blob| act(blob)).map(drop)
    }

    /// Sends a value that was made on this machine to a store on S3.
    pub fn publish(&self, owner: &Owner, value: &Value) -> io::Result<()> {
        if self.is_remote() { self.publish_blobs(owner, &self.contents(value)?.blobs(value)) } else { Ok(()) }
    }

    pub(crate) fn publish_blobs(&self, owner: &Owner, blobs: &[Blob]) -> io::Result<()> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        pin(&**bucket, owner, blobs)?;
        self.for_each_blob(blobs, |blob| self.upload(bucket, blob))
    }

    /// Stores bytes that are no part of a value.
    pub fn keep(&self, owner: &Owner, bytes: &[u8]) -> io::Result<Blob> {
        let blob = Hash::of_parts(&[bytes])?;
        self.blobs.put(owner, &blob, &[bytes])?;
        self.publish_blobs(owner, std::slice::from_ref(&blob)).map(|()| blob)
    }

    /// What `keep` has stored.
    pub fn kept(&self, blob: &Blob) -> io::Result<File> {
        self.fetch(blob).and_then(|()| self.blobs.open(blob))
    }

    /// The same, by a hash that anyone may have given.
    pub fn blob_by_hash(&self, hash: &str) -> io::Result<Option<(File, u64)>> {
        let Ok(hash) = blake3::Hash::from_hex(hash).map(|hash| hash.to_string()) else { return Ok(None) };
        let size = match &self.bucket {
            Some(bucket) => bucket.about(&key(&hash))?.map(|object| object.size),
            None => {
                absent_is_none(fs_err::metadata(self.location.local.join(key(&hash))))?.map(|file| file.len())
            }
        };
        size.map(|size| Ok((self.kept(&Blob { hash, size })?, size))).transpose()
    }

    fn upload(&self, bucket: &Bucket, blob: &Blob) -> io::Result<()> {
        if bucket.about(&key(&blob.hash))?.is_some_and(|object| object.size == blob.size) {
            return Ok(());
        }
        bucket.upload(&key(&blob.hash), self.blobs.open(blob)?, blob.size)
    }

    /// Makes sure that a value is whole, on this machine and in the store, and stays so for `owner`.
    /// Fails with `InvalidData` if it is not.
    pub fn retrieve(&self, owner: &Owner, value: &Value) -> io::Result<()> {
        let blobs = self.contents(value)?.blobs(value);
        self.blobs.pin(owner, &blobs)?;
        self.bucket.iter().try_for_each(|bucket| pin(&**bucket, owner, &blobs))?;
        self.for_each_blob(&blobs, |blob| self.fetch(blob))
    }

    fn fetch(&self, blob: &Blob) -> io::Result<()> {
        let bucket = match (&self.bucket, self.blobs.verify(blob)?) {
            (None, true) => return Ok(()),
            (None, false) => return Err(damaged(blob)),
            (Some(bucket), true) => return self.upload(bucket, blob),
            (Some(bucket), false) => bucket,
        };
        let object = bucket.about(&key(&blob.hash))?.ok_or_else(|| damaged(blob))?;
        let mut file = self.blobs.directory.begin()?;
        bucket.download(&object, &mut file)?;
        if Hash::of_file(&File::open(file.path())?)? != *blob {
            bucket.delete(&[key(&blob.hash)])?;
            return Err(damaged(blob));
        }
        self.blobs.adopt(file, blob)
    }

    /// The first of the value's `copy=False` data that has changed since.
    pub fn changed_reference(&self, value: &Value) -> io::Result<Option<String>> {
        let references = self.contents(value)?.files.into_iter();
        let mut references =
            references.filter_map(|data| if let Data::Reference(it) = data { Some(it) } else { None });
        let changed =
            references.find(|it| self.stamp(&it.location, it.is_dir).ok().as_ref() != Some(&it.stamp));
        Ok(changed.map(|reference| reference.location))
    }

    /// Has the value survive a power cut. Those between tasks are left to the kernel, since they can be made again.
    pub fn sync(&self, value: &Value) -> io::Result<()> {
        if self.is_remote() { Ok(()) } else { self.sync_blobs(&self.contents(value)?.blobs(value)) }
    }

    pub(crate) fn sync_blobs(&self, blobs: &[Blob]) -> io::Result<()> {
        self.for_each_blob(if self.is_remote() { &[] } else { blobs }, |blob| {
            self.blobs.open(blob)?.sync_data()
        })
    }
}
