//! The memory that ranks copy their parts into. The agent holds it, so it outlives them.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use memmap2::{Mmap, MmapOptions};
use oarlock_os::{memory, off_loop};
use oarlock_types::size;
use rustix::fs::FallocateFlags;

/// For the newest complete snapshot, one that is being written, and the next.
pub(super) const PER_RANK: usize = 3;

pub(super) struct Slot {
    pub(super) local_rank: u32,
    pub(super) memory: Arc<Memory>,
    pub(super) size: u64,
    /// Its rank is filling it.
    pub(super) is_lent: bool,
    pub(super) holds: Option<Content>,
}

pub(super) struct Memory {
    pub(super) file: File,
    /// Kept, since mapping it takes a fifth as long as writing it.
    mapping: OnceLock<Mmap>,
}

impl Memory {
    pub(super) fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, mapping: OnceLock::new() })
    }

    /// For a slot that holds a part which is to be written.
    pub(super) fn bytes(&self) -> io::Result<&[u8]> {
        if let Some(mapping) = self.mapping.get() {
            return Ok(mapping);
        }
        // SAFETY: no rank is lent this slot until the coordinator has heard how the write went.
        let mapping = unsafe { MmapOptions::new().populate().map(&self.file) }?;
        Ok(self.mapping.get_or_init(|| mapping))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Content {
    pub(super) index: u64,
    pub(super) rank: u32,
    pub(super) len: u64,
}

/// A file with no name, which the size of `/dev/shm` does not limit.
pub(super) fn in_memory() -> io::Result<File> {
    oarlock_os::memory_file("oarlock-snapshot")
}

pub(super) struct Allocator {
    disk: PathBuf,
    /// Bytes that are being reserved, which the kernel's figures do not show yet.
    promised: Cell<u64>,
}

impl Allocator {
    pub(super) fn new(disk: PathBuf) -> Self {
        Self { disk, promised: Cell::new(0) }
    }

    /// All its pages are reserved, so writing to it cannot raise SIGBUS. Also returns whether it is on disk.
    pub(super) async fn allocate(&self, size: u64) -> io::Result<(File, bool)> {
        // As much again is left to the training.
        let fits = 2 * (size + self.promised.get()) <= memory::available();
        let disk = self.disk.clone();
        let reserve = move |file: File| {
            match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size) {
                Err(rustix::io::Errno::OPNOTSUPP) => {
                    io::copy(&mut io::Read::take(io::repeat(0), size), &mut &file).map(drop)?
                }
                reserved => reserved?,
            }
            io::Result::Ok(file)
        };
        self.promised.update(|bytes| bytes + size);
        let allocated = off_loop(move || match fits.then(|| in_memory().and_then(reserve)) {
            Some(Ok(file)) => Ok((file, false)),
            _ => {
                let file = fs_err::create_dir_all(&disk)
                    .and_then(|()| tempfile::tempfile_in(&disk))
                    .and_then(reserve);
                let no_room = |error: io::Error| {
                    let (size, disk) = (size::brief(size), disk.display());
                    io::Error::other(format!(
                        "a snapshot of {size} fits neither in memory nor in {disk}: {error}"
                    ))
                };
                file.map(|file| (file, true)).map_err(no_room)
            }
        });
        let allocated = allocated.await;
        self.promised.update(|bytes| bytes - size);
        allocated
    }
}
