//! Logs as one JSON list of lines, which is written as they are read.

use std::collections::BTreeMap;
use std::io::{self, Write};

use jiff::Timestamp;
use oarlock_store::Chunk;
use oarlock_types::lines::Lines;
use oarlock_types::{ChunkKind, Source, Stream};

use super::{Author, Printer};

#[derive(serde::Serialize)]
struct Line<'a> {
    time: Option<Timestamp>,
    job: Option<&'a str>,
    attempt: u32,
    rank: u32,
    stream: Stream,
    text: &'a str,
    /// The line is Oarlock's, and tells of lost output or a restart.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    note: bool,
}

/// A job's id and one of its streams.
type Voice = (Option<String>, Source);

pub(super) struct Json<W> {
    out: W,
    streams: BTreeMap<Voice, (Lines, i64)>,
    count: u64,
}

impl<W: Write> Json<W> {
    pub(super) fn new(out: W) -> Self {
        Self { out, streams: BTreeMap::new(), count: 0 }
    }

    fn line(&mut self, (job, source): &Voice, micros: i64, text: &[u8], note: bool) -> io::Result<()> {
        self.out.write_all(if self.count == 0 { b"[\n" } else { b",\n" })?;
        self.count += 1;
        let (time, text) = (Timestamp::from_microsecond(micros).ok(), &String::from_utf8_lossy(text));
        let Source { attempt, rank, stream } = *source;
        Ok(serde_json::to_writer(
            &mut self.out,
            &Line { time, job: job.as_deref(), attempt, rank, stream, text, note },
        )?)
    }

    fn end_stream(&mut self, source: &Voice) -> io::Result<()> {
        let (mut lines, micros) = self.streams.remove(source).unwrap_or_default();
        if lines.unfinished().is_empty() {
            Ok(())
        } else {
            self.line(source, micros, lines.unfinished(), false)
        }
    }
}

impl<W: Write> Printer for Json<W> {
    fn chunk(&mut self, author: &Author, Chunk { header, bytes }: &Chunk) -> io::Result<()> {
        let voice = (author.job.clone(), header.source);
        if header.kind == ChunkKind::Remark {
            return self.line(&voice, header.micros, bytes, true);
        } else if header.kind != ChunkKind::Data {
            self.end_stream(&voice)?;
            return if header.kind == ChunkKind::Note {
                self.line(&voice, header.micros, bytes, true)
            } else {
                Ok(())
            };
        }
        let ((mut lines, _), mut written) = (self.streams.remove(&voice).unwrap_or_default(), Ok(()));
        lines.push(bytes, |line| {
            if written.is_ok() {
                written = self.line(&voice, header.micros, line, false);
            }
        });
        self.streams.insert(voice, (lines, header.micros));
        written
    }

    fn caught_up(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn finish(&mut self) -> io::Result<()> {
        while let Some(source) = self.streams.keys().next().cloned() {
            self.end_stream(&source)?;
        }
        self.out.write_all(if self.count == 0 { b"[]\n" } else { b"\n]\n" })?;
        self.out.flush()
    }
}
