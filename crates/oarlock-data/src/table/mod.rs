//! Columns of rows that lie one after the other in mapped files. What is not laid out so is decoded once for
//! each machine.

mod arrays;
mod arrow;
mod decoded;
mod flatten;
mod sources;
mod write;

use std::io::{self, ErrorKind};
use std::path::Path;

use memmap2::Mmap;
use serde::{Deserialize, Serialize};

pub use self::decoded::{directory, tidy};
use self::sources::Source;
pub use self::write::{Given, write};

/// A thread is worth starting for this many bytes.
const PER_THREAD: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kind {
    /// As NumPy names it, or "bytes" or "str".
    pub dtype: String,
    /// Of one row.
    pub shape: Vec<usize>,
}

impl Kind {
    /// `None` where each row has a length of its own.
    pub fn row_size(&self) -> Option<usize> {
        let bits = self.dtype.trim_start_matches(char::is_alphabetic).parse::<usize>().ok();
        let element = if self.dtype == "bool" { 1 } else { bits? / 8 };
        Some(self.shape.iter().fold(element, |size, dimension| size.saturating_mul(*dimension)))
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of shape {:?}", self.dtype, self.shape)
    }
}

pub struct Column {
    pub name: String,
    pub kind: Kind,
    rows: usize,
    data: Mmap,
    start: usize,
    /// Where each row ends, as little-endian `u64`s, if they differ in length.
    ends: Option<Mmap>,
}

impl Column {
    pub fn row(&self, index: usize) -> &[u8] {
        let Some(ends) = &self.ends else {
            let size = self.kind.row_size().unwrap_or_default();
            return &self.data[self.start + index * size..][..size];
        };
        let end = |index: usize| u64::from_le_bytes(ends.as_chunks().0[index]) as usize;
        &self.data[index.checked_sub(1).map_or(0, end)..end(index)]
    }

    /// Copies these rows, which have one size, into `out`.
    pub fn gather(&self, rows: &[u64], out: &mut [u8], threads: usize) {
        let (size, data) = (out.len() / rows.len().max(1), &self.data[self.start..]);
        let copy = |rows: &[u64], out: &mut [u8]| {
            for (row, out) in rows.iter().zip(out.chunks_exact_mut(size.max(1))) {
                out.copy_from_slice(&data[*row as usize * size..][..size]);
            }
        };
        let each = rows.len().div_ceil(threads.min(out.len() / PER_THREAD).max(1));
        if each == rows.len() {
            return copy(rows, out);
        }
        std::thread::scope(|scope| {
            let mut parts = rows.chunks(each).zip(out.chunks_mut(each * size));
            let own = parts.next();
            parts.for_each(|(rows, out)| drop(scope.spawn(move || copy(rows, out))));
            own.into_iter().for_each(|(rows, out)| copy(rows, out));
        });
    }
}

pub struct Table {
    pub columns: Vec<Column>,
    pub rows: usize,
}

fn refuse<T>(file: &Path, problem: impl std::fmt::Display) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::InvalidData, format!("{}: {problem}", file.display())))
}

fn map(file: &Path) -> io::Result<Mmap> {
    // SAFETY: the file is only read, and a table must not be changed while it is in use.
    unsafe { Mmap::map(fs_err::File::open(file)?.file()) }
}

impl Table {
    pub fn open(path: &Path, wanted: Option<&[String]>) -> io::Result<Self> {
        let source = Source::find(path)?;
        let names = source.names()?;
        if let (None, Some(key)) = (wanted, source.partition(path)) {
            return refuse(
                path,
                format!(
                    "its column {key} is only in directory names, which are not read; choose with `columns` among {}",
                    names.join(", ")
                ),
            );
        }
        let wanted = wanted.unwrap_or(&names);
        if let Some(missing) = wanted.iter().find(|name| !names.contains(name)) {
            return refuse(
                path,
                format!("there is no column {missing:?}; the columns are {}", names.join(", ")),
            );
        }
        let columns = source.open(wanted)?;
        let Some(first) = columns.first() else { return refuse(path, "a table needs a column") };
        if let Some(other) = columns.iter().find(|column| column.rows != first.rows) {
            let counts =
                format!("{} has {} rows and {} has {}", first.name, first.rows, other.name, other.rows);
            return refuse(path, format!("{counts}; choose with `columns` among {}", names.join(", ")));
        }
        Ok(Self { rows: first.rows, columns })
    }
}
