use std::io;
use std::path::Path;

use fs_err::os::unix::fs::FileExt;
use fs_err::{self as fs, File};

/// A file with one writer, that grows by whole records even when the disk fills in mid-write.
pub(crate) struct AppendFile {
    file: File,
    len: u64,
}

impl AppendFile {
    /// Fails with `AlreadyExists` if the file has had a writer.
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        Ok(Self { file: File::create_new(path)?, len: 0 })
    }

    pub(crate) fn append(&mut self, records: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(records, self.len) {
            self.file.set_len(self.len)?;
            return Err(error);
        }
        self.len += records.len() as u64;
        Ok(())
    }

    /// Sets disk space aside past the end, where the file system can.
    pub(crate) fn reserve(&self, bytes: u64) {
        rustix::fs::fallocate(self.file.file(), rustix::fs::FallocateFlags::KEEP_SIZE, self.len, bytes).ok();
    }

    /// Gives back reserved space and makes the file durable.
    pub(crate) fn finish(&self) -> io::Result<()> {
        self.file.set_len(self.len)?;
        self.file.sync_data()
    }
}
