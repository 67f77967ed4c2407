//! A job's events, as lines of JSON.

use std::io::{self, ErrorKind};

use jiff::Timestamp;
use oarlock_types::Event;
use serde::{Deserialize, Serialize};

use crate::append::AppendFile;
use crate::{Error, Result, RunDir};

/// So that a job's outcome still fits when its own checkpoints or logs have filled the disk.
const RESERVE: u64 = 256 << 10;

/// Each journal has one writer. The driver adds the result, or the outcome if the agent died.
#[derive(Clone, Copy)]
pub enum Writer {
    Agent,
    Driver,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) time: Timestamp,
    #[serde(flatten)]
    pub(crate) event: Event,
}

pub struct Journal {
    file: AppendFile,
    unwritten: Vec<u8>,
}

impl Journal {
    /// `None` if the journal is another process's.
    pub fn claim(dir: &RunDir, writer: Writer) -> io::Result<Option<Self>> {
        match AppendFile::create(&dir.journal(writer)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
            file => {
                let file = file?;
                file.reserve(RESERVE);
                Ok(Some(Self { file, unwritten: Vec::new() }))
            }
        }
    }

    /// After an error the event is kept, and goes out with the next one.
    pub fn append(&mut self, time: Timestamp, event: Event) -> io::Result<()> {
        let is_last = matches!(event, Event::Ended { .. } | Event::Returned { .. });
        serde_json::to_writer(&mut self.unwritten, &Entry { time, event })?;
        self.unwritten.push(b'\n');
        self.file.append(&self.unwritten)?;
        self.unwritten.clear();
        if is_last { self.file.finish() } else { Ok(()) }
    }
}

/// A last line without its newline is still being written, or never will be, and is left out.
pub(crate) fn read(dir: &RunDir, writer: Writer) -> Result<Vec<Entry>> {
    let path = dir.journal(writer);
    let bytes = match fs_err::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes?,
    };
    let lines = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let damaged = |number| Error::Damaged { path: path.clone(), place: format!("line {number}") };
    (1..).zip(lines).map(|(number, line)| serde_json::from_slice(line).map_err(|_| damaged(number))).collect()
}
