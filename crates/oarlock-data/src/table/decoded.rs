//! Columns that were decoded on this machine, by whichever process asked first.

use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fs_err::{self as fs, File};

use super::{Column, Kind, map, refuse};

const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);
const ABOUT: &str = "columns.json";

/// On a disk of this machine's own: `/tmp` is often memory, and the home directory a file server.
pub fn directory() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let dir = std::env::var_os("TMPDIR")
        .filter(|dir| !dir.is_empty())
        .map_or("/var/tmp".into(), PathBuf::from)
        .join(format!("oarlock_tables_{user}"));
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    made.or_else(|error| {
        refuse(&dir, format!("tables are decoded here, and TMPDIR names another place: {error}"))
    })?;
    if fs::symlink_metadata(&dir)?.uid() == user {
        Ok(dir)
    } else {
        refuse(&dir, "it belongs to another user")
    }
}

/// Removes what has not been opened for this long. A table that is open keeps its mapped files.
pub fn tidy(unused_for: Duration) -> io::Result<()> {
    for entry in fs::read_dir(directory()?)? {
        let path = entry?.path();
        let is_old = path
            .metadata()
            .and_then(|about| about.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age >= unused_for));
        if let Ok(dir) = std::fs::File::open(&path)
            && is_old
            && dir.try_lock().is_ok()
        {
            std::fs::remove_dir_all(&path).ok();
        }
    }
    Ok(())
}

/// One column, as it is being decoded.
pub(super) struct Writer {
    /// Known with its first row.
    pub(super) kind: Option<Kind>,
    /// The type of its first row, if that is a time.
    pub(super) time: Option<arrow_schema::DataType>,
    pub(super) rows: usize,
    pub(super) data: BufWriter<File>,
    ends: BufWriter<File>,
    end: u64,
}

impl Writer {
    /// For a row with a length of its own.
    pub(super) fn push(&mut self, row: &[u8]) -> io::Result<()> {
        self.end += row.len() as u64;
        self.ends.write_all(&self.end.to_le_bytes())?;
        self.data.write_all(row)
    }
}

pub(super) fn columns(
    files: &[PathBuf],
    names: &[String],
    decode: impl FnOnce(&mut [Writer]) -> io::Result<()>,
) -> io::Result<Vec<Column>> {
    let fingerprints = || {
        files
            .iter()
            .map(|file| (file.file_name(), oarlock_store::uses::fingerprint(file)))
            .collect::<Vec<_>>()
    };
    let before = fingerprints();
    let dir = directory()?.join(
        &blake3::hash(format!("{} {before:?} {names:?}", env!("CARGO_PKG_VERSION")).as_bytes()).to_hex()
            [..32],
    );
    let lock = loop {
        fs::create_dir_all(&dir)?;
        let lock = File::open(&dir)?.into_file();
        lock.lock()?;
        // `tidy` may have removed it meanwhile.
        if lock.metadata()?.nlink() > 0 {
            break lock;
        }
    };
    lock.set_modified(SystemTime::now())?;
    if let Ok(columns) = open(&dir, names) {
        return Ok(columns);
    }
    tidy(KEPT_FOR)?;
    let written = write(&dir, names.len(), |writers| {
        decode(writers)?;
        if fingerprints() == before {
            Ok(())
        } else {
            refuse(&files[0], "it changed while it was being read")
        }
    });
    written.inspect_err(|_| _ = std::fs::remove_dir_all(&dir)).and_then(|()| open(&dir, names))
}

fn write(dir: &Path, count: usize, decode: impl FnOnce(&mut [Writer]) -> io::Result<()>) -> io::Result<()> {
    // Another process may still have the file of a damaged entry mapped.
    let create = |name: String| {
        std::fs::remove_file(dir.join(&name)).ok();
        File::create_new(dir.join(name)).map(|file| BufWriter::with_capacity(1 << 20, file))
    };
    let writer = |index| {
        Ok(Writer {
            kind: None,
            time: None,
            rows: 0,
            data: create(format!("{index}"))?,
            ends: create(format!("{index}.ends"))?,
            end: 0,
        })
    };
    let mut writers = (0..count).map(writer).collect::<io::Result<Vec<_>>>()?;
    decode(&mut writers)?;
    let mut about = Vec::new();
    for Writer { kind, rows, data, ends, .. } in writers {
        let (data, ends) = (data.into_inner()?, ends.into_inner()?);
        data.sync_data().and(ends.sync_data())?;
        about.push((
            kind.unwrap_or(Kind { dtype: "uint8".into(), shape: Vec::new() }),
            rows,
            data.metadata()?.len() + ends.metadata()?.len(),
        ));
    }
    fs::write(dir.join(ABOUT), serde_json::to_vec(&about)?)
}

fn open(dir: &Path, names: &[String]) -> io::Result<Vec<Column>> {
    let about: Vec<(Kind, usize, usize)> = serde_json::from_slice(&fs::read(dir.join(ABOUT))?)?;
    let columns = about.into_iter().zip(names).enumerate().map(|(index, ((kind, rows, size), name))| {
        let (data, ends) = (map(&dir.join(format!("{index}")))?, map(&dir.join(format!("{index}.ends")))?);
        if data.len() + ends.len() != size {
            return refuse(dir, "it is damaged");
        }
        Ok(Column {
            name: name.clone(),
            ends: kind.row_size().is_none().then_some(ends),
            kind,
            rows,
            data,
            start: 0,
        })
    });
    columns.collect()
}
