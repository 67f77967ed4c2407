//! The last lines of a job's logs, found without reading the rest.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use oarlock_types::lines::{Lines, last_drawn};
use oarlock_types::{ChunkHeader, ChunkKind, Source, Stream, split_job_id};
use serde::Serialize;

use crate::logs::Cursor;
use crate::objects::{Growing, Objects};
use crate::run::LOGS;
use crate::threads::side_by_side;
use crate::{Result, Run};

const FIRST_WINDOW: u64 = 256 << 10;
const READ_AHEAD: u64 = 1 << 20;
const LONGEST_LINE: usize = 8 << 10;
/// The years 2020 to 2100.
const TIMES: std::ops::Range<i64> = 1_577_836_800_000_000..4_102_444_800_000_000;

#[derive(Serialize)]
pub struct TailLine {
    pub micros: i64,
    pub attempt: u32,
    pub rank: u32,
    pub stream: Stream,
    pub text: String,
    /// The line is Oarlock's, and tells of lost output or a restart.
    pub note: bool,
}

#[derive(Serialize)]
pub struct Tail {
    pub lines: Vec<TailLine>,
    /// No earlier line would suit.
    pub is_whole: bool,
}

pub struct Sieve<'a> {
    pub count: usize,
    pub source: &'a (dyn Fn(Source) -> bool + Sync),
    pub text: &'a (dyn Fn(&[u8]) -> bool + Sync),
}

/// One job's logs, as they were when they were listed.
pub struct Logs<'a> {
    objects: &'a dyn Objects,
    files: Vec<Growing>,
}

impl Run {
    /// `job` is a job's id, or the run's for what its workflow prints.
    pub fn logs(&self, job: &str) -> io::Result<Logs<'_>> {
        let files = Growing::list(self.objects(), &self.key(LOGS))?.into_iter();
        let files = files.filter(|(name, _)| split_job_id(name).0 == split_job_id(job).1);
        Ok(Logs { objects: self.objects(), files: files.map(|(_, file)| file).collect() })
    }
}

/// The first place from which headers lead, one to the next, through all of `bytes`.
fn first_chunk(bytes: &[u8]) -> Option<usize> {
    let leads_through = |mut at: usize| {
        let mut links = 0;
        while let Some(header) = bytes.get(at..).and_then(<[u8]>::first_chunk) {
            match ChunkHeader::decode(header).filter(|header| TIMES.contains(&header.micros)) {
                Some(header) => (at, links) = (at + ChunkHeader::SIZE + header.len as usize, links + 1),
                None => return false,
            }
        }
        links > 1
    };
    (0..bytes.len()).find(|at| leads_through(*at))
}

impl Logs<'_> {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(Growing::len).sum()
    }

    pub fn tail(&self, sieve: &Sieve<'_>) -> Result<Tail> {
        let mut all = Tail { lines: Vec::new(), is_whole: true };
        for tail in side_by_side(self.objects.width(), &self.files, |file| self.tail_of(file, sieve)) {
            let Tail { lines, is_whole } = tail?;
            all.lines.extend(lines);
            all.is_whole &= is_whole;
        }
        all.lines.sort_by_key(|line| (line.attempt, line.micros));
        all.is_whole &= all.lines.drain(..all.lines.len().saturating_sub(sieve.count)).count() == 0;
        Ok(all)
    }

    fn tail_of(&self, file: &Growing, sieve: &Sieve<'_>) -> Result<Tail> {
        let mut window = FIRST_WINDOW;
        loop {
            // Reading a little of it first must not double the time to search all of it.
            let from = if window * 4 < file.len() { file.len() - window } else { 0 };
            let start = match from {
                0 => Some(0),
                _ => first_chunk(&file.read(self.objects, from, window.min(READ_AHEAD))?)
                    .map(|at| from + at as u64),
            };
            if let Some(start) = start {
                let mut lines = self.lines_from(file, start, sieve)?;
                // The first one found may have begun earlier.
                let is_whole = lines.len() <= sieve.count;
                lines.drain(..usize::from(!is_whole));
                if start == 0 || !is_whole {
                    return Ok(Tail { lines: lines.into(), is_whole });
                }
            }
            window *= 8;
        }
    }

    /// The last that suit, and one more.
    fn lines_from(&self, file: &Growing, start: u64, sieve: &Sieve<'_>) -> Result<VecDeque<TailLine>> {
        let (mut cursor, mut kept) = (Cursor::at(start), VecDeque::new());
        let mut streams = BTreeMap::<Source, (Lines, ChunkHeader)>::new();
        let mut keep = |header: ChunkHeader, line: &[u8], note| {
            let (line, Source { attempt, rank, stream }) = (last_drawn(line), header.source);
            if (sieve.text)(line) {
                let text = String::from_utf8_lossy(&line[..line.len().min(LONGEST_LINE)]);
                let text = format!("{text}{}", if line.len() > LONGEST_LINE { " …" } else { "" });
                kept.push_back(TailLine { micros: header.micros, attempt, rank, stream, text, note });
                kept.drain(..kept.len().saturating_sub(sieve.count + 1));
            }
        };
        while let Some(header) = cursor.peek(self.objects, file, READ_AHEAD)? {
            let bytes = cursor.take(header);
            if !(sieve.source)(header.source) {
                continue;
            }
            let (lines, last) = streams.entry(header.source).or_insert((Lines::default(), header));
            if header.kind == ChunkKind::Data {
                *last = header;
                // Most chunks of a long search have nothing, and only their ends can be part of other lines.
                let inner = memchr::memchr(b'\n', bytes).zip(memchr::memrchr(b'\n', bytes));
                match inner.filter(|(first, last)| !(sieve.text)(&bytes[*first..*last])) {
                    Some((first, last)) => {
                        lines.push(&bytes[..=first], |line| keep(header, line, false));
                        lines.push(&bytes[last + 1..], |_| {});
                    }
                    None => lines.push(bytes, |line| keep(header, line, false)),
                }
            } else if header.kind == ChunkKind::End {
                lines.finish(|line| keep(*last, line, false));
            } else {
                keep(header, bytes, true);
            }
        }
        streams.values_mut().for_each(|(lines, last)| lines.finish(|line| keep(*last, line, false)));
        Ok(kept)
    }
}
