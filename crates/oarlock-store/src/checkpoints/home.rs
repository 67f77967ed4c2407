//! Durable files in a directory or a bucket.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use oarlock_types::Place;
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl};

use super::Fetched;
use crate::objects::{Bucket, Directory, Objects, absent_is_none};
use crate::threads::try_side_by_side;

/// Direct writes begin and end at multiples of this.
const BLOCK: usize = 4096;
const CHUNK: usize = 16 << 20;

pub(super) enum Home {
    Directory(Directory),
    Bucket(Bucket),
}

/// A new entry lasts only if the directory that names it is synced too.
fn create_lasting(dir: &Path) -> io::Result<()> {
    let Some(parent) = dir.parent().filter(|_| !dir.is_dir()) else { return Ok(()) };
    create_lasting(parent)?;
    fs_err::create_dir_all(dir)?;
    File::open(parent)?.sync_all()
}

/// Past the page cache where that is possible: the copy into it would cost training more than the write does.
fn write_directly(file: &File, bytes: &[u8]) -> io::Result<()> {
    let (body, tail) = bytes.split_at(bytes.len() / BLOCK * BLOCK);
    let chunks: Vec<_> = (0..).step_by(CHUNK).zip(body.chunks(CHUNK)).collect();
    let write = || try_side_by_side(2, &chunks, |(at, chunk)| file.write_all_at(chunk, *at)).map(drop);
    fallocate(file.file(), FallocateFlags::empty(), 0, bytes.len() as u64).ok();
    fcntl_setfl(file.file(), OFlags::DIRECT).ok();
    let written = write();
    fcntl_setfl(file.file(), OFlags::empty())?;
    written.or_else(|error| if error.kind() == ErrorKind::InvalidInput { write() } else { Err(error) })?;
    file.write_all_at(tail, body.len() as u64)?;
    file.sync_data()
}

impl Home {
    pub(super) fn directory(path: PathBuf) -> Self {
        Self::Directory(Directory(path))
    }

    pub(super) fn open(place: &Place) -> io::Result<Self> {
        Ok(match place {
            Place::Directory(path) => Self::directory(path.clone()),
            Place::S3 { bucket, prefix } => {
                Self::Bucket(Bucket::open(bucket, prefix, Default::default(), false)?)
            }
        })
    }

    pub(super) fn below(&self, name: &str) -> Self {
        match self {
            Self::Directory(Directory(path)) => Self::directory(path.join(name)),
            Self::Bucket(bucket) => Self::Bucket(bucket.below(name)),
        }
    }

    pub(super) fn objects(&self) -> &dyn Objects {
        match self {
            Self::Directory(directory) => directory,
            Self::Bucket(bucket) => bucket,
        }
    }

    /// False if it exists.
    pub(super) fn create(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let Self::Directory(directory) = self else { return self.objects().create(name, bytes) };
        create_lasting(&directory.0)?;
        let is_new = directory.create(name, bytes)?;
        std::fs::remove_dir(directory.0.join(Directory::UNFINISHED)).ok();
        File::open(&directory.0)?.sync_all().map(|()| is_new)
    }

    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Bucket(bucket) => bucket.upload(name, bytes, bytes.len() as u64),
            Self::Directory(Directory(dir)) => {
                create_lasting(dir)?;
                let file = File::create_new(dir.join(name))?;
                write_directly(&file, bytes).inspect_err(|_| _ = fs_err::remove_file(file.path()))
            }
        }
    }

    pub(super) fn size(&self, name: &str) -> io::Result<Option<u64>> {
        Ok(match self {
            Self::Bucket(bucket) => bucket.about(name)?.map(|about| about.size),
            Self::Directory(Directory(dir)) => {
                absent_is_none(fs_err::metadata(dir.join(name)))?.map(|about| about.len())
            }
        })
    }

    pub(super) fn fetch(&self, name: &str, scratch: &Path) -> io::Result<Option<Fetched>> {
        match self {
            Self::Directory(Directory(dir)) => Ok(Some(Fetched { path: dir.join(name), _copy: None })),
            Self::Bucket(bucket) => {
                let Some(about) = bucket.about(name)? else { return Ok(None) };
                fs_err::create_dir_all(scratch)?;
                let mut copy = tempfile::tempfile_in(scratch)?;
                bucket.download(&about, &mut copy)?;
                Ok(Some(Fetched { path: oarlock_os::path_for_others(&copy), _copy: Some(copy) }))
            }
        }
    }
}
