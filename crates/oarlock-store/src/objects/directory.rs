use std::fs::Permissions;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fs_err::os::unix::fs::FileExt;
use fs_err::{self as fs, File};
use tempfile::NamedTempFile;

use super::growing::{Appender, segment};
use super::{Listed, Objects};

#[derive(Clone)]
pub(crate) struct Directory(pub(crate) PathBuf);

pub(crate) fn absent_is_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Directories are made only when an act finds them missing, which is seldom.
fn in_parent<T>(path: &Path, mut act: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match absent_is_none(act())? {
        Some(done) => Ok(done),
        None => fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| act()),
    }
}

impl Directory {
    pub(crate) const UNFINISHED: &str = "tmp";

    /// A file to fill and then `commit`.
    pub(crate) fn begin(&self) -> io::Result<NamedTempFile> {
        let dir = self.0.join(Self::UNFINISHED);
        in_parent(&dir.join("file"), || {
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&dir)
        })
    }

    pub(crate) fn commit(&self, file: NamedTempFile, key: &str) -> io::Result<()> {
        let (mut from, to) = (file.into_temp_path(), self.0.join(key));
        in_parent(&to, || fs::rename(&from, &to))?;
        from.disable_cleanup(true);
        Ok(())
    }

    fn filled(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        let mut file = self.begin()?;
        file.write_all(bytes).map(|()| file)
    }

    fn walk(dir: &Path, below: &str, found: &mut Vec<Listed>) -> io::Result<()> {
        for entry in absent_is_none(fs::read_dir(dir))?.into_iter().flatten() {
            let entry = entry?;
            let name = format!("{below}{}", entry.file_name().display());
            match absent_is_none(entry.metadata())? {
                Some(about) if about.is_dir() => Self::walk(&entry.path(), &format!("{name}/"), found)?,
                Some(about) => {
                    let modified = about.modified()?.try_into().map_err(io::Error::other)?;
                    found.push(Listed { name, size: about.len(), modified });
                }
                None => {}
            }
        }
        Ok(())
    }
}

impl Objects for Directory {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        absent_is_none(fs::read(self.0.join(key)))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        let (mut file, len) = (File::open(self.0.join(key))?, range.end - range.start);
        file.seek(SeekFrom::Start(range.start))?;
        let mut bytes = Vec::with_capacity(len as usize);
        file.take(len).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.commit(self.filled(bytes)?, key)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<bool> {
        let (file, to) = (self.filled(bytes)?, self.0.join(key));
        file.as_file().sync_data()?;
        // A link is the one exclusive creation that every version of NFS gets right.
        match in_parent(&to, || fs::hard_link(file.path(), &to)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            linked => linked.map(|()| true),
        }
    }

    fn list(&self, prefix: &str) -> io::Result<Vec<Listed>> {
        let mut found = Vec::new();
        Self::walk(&self.0.join(prefix), "", &mut found).map(|()| found)
    }

    fn directories(&self, prefix: &str) -> io::Result<Vec<String>> {
        let entries = absent_is_none(fs::read_dir(self.0.join(prefix)))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn delete(&self, keys: &[String]) -> io::Result<()> {
        keys.iter().try_for_each(|key| absent_is_none(fs::remove_file(self.0.join(key))).map(drop))
    }

    fn delete_below(&self, prefix: &str) -> io::Result<()> {
        let remove = || absent_is_none(fs::remove_dir_all(self.0.join(prefix))).map(drop);
        // A writer's last file may land while the others go.
        remove()
            .or_else(|error| if error.kind() == ErrorKind::DirectoryNotEmpty { remove() } else { Err(error) })
    }

    fn append_to(&self, name: &str) -> io::Result<Box<dyn Appender>> {
        let path = self.0.join(segment(name, 0));
        Ok(Box::new(AppendFile { file: in_parent(&path, || File::create_new(&path))?, len: 0 }))
    }

    fn width(&self) -> usize {
        4
    }
}

/// Grows by whole records even when the disk fills in mid-write.
struct AppendFile {
    file: File,
    len: u64,
}

impl Appender for AppendFile {
    fn append(&mut self, records: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(records, self.len) {
            self.file.set_len(self.len)?;
            return Err(error);
        }
        self.len += records.len() as u64;
        Ok(())
    }

    fn pause(&self) -> Duration {
        Duration::from_millis(2)
    }

    fn reserve(&mut self, bytes: u64) {
        rustix::fs::fallocate(self.file.file(), rustix::fs::FallocateFlags::KEEP_SIZE, self.len, bytes).ok();
    }

    fn finish(&mut self) -> io::Result<()> {
        self.file.set_len(self.len)?;
        self.file.sync_data()
    }
}
