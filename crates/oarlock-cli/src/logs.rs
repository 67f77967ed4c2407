//! `oarlock logs`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use jiff::Timestamp;
use oarlock_driver::{Console, Labels, Screen};
use oarlock_store::{Chunk, LogReader, RunDir};
use oarlock_types::lines::Lines;
use oarlock_types::{ChunkKind, Source, Stream, counted};

use crate::{Error, runs};

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A run's or job's id, the start of one, or `last`
    run: String,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Only this rank; takes a list such as 0,3
    #[arg(long, value_name = "N", value_delimiter = ',')]
    rank: Vec<u32>,
    /// Only this attempt, counted from 0
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Print one JSON list of lines
    #[arg(long)]
    json: bool,
}

trait Printer {
    fn chunk(&mut self, chunk: &Chunk) -> io::Result<()>;
    /// All that is stored so far has been given.
    fn caught_up(&mut self) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;
}

pub(crate) fn run(args: &Args) -> Result<(), Error> {
    let dir = runs::find(&args.run)?;
    let run = runs::read(&dir)?;
    let attempts = run.jobs.iter().flat_map(|job| &job.attempts);
    let (size, tries) = (attempts.clone().map(|attempt| attempt.world_size).max(), attempts.count() as u32);
    if let Some((rank, size)) = args.rank.iter().max().zip(size).filter(|(rank, size)| *rank >= size) {
        return Err(Error::Usage(format!("there is no rank {rank}: the job has {}", counted(size, "rank"))));
    }
    if let Some(attempt) = args.attempt.filter(|attempt| *attempt >= tries && run.status.has_ended()) {
        return Err(Error::Usage(format!(
            "there is no attempt {attempt}: the job had {}, counted from 0",
            counted(tries, "attempt")
        )));
    }
    if args.json {
        return print(
            args,
            &dir,
            Json { out: io::BufWriter::new(io::stdout().lock()), streams: BTreeMap::new(), count: 0 },
        );
    }
    let labels = if args.rank.len() == 1 || size == Some(1) { Labels::Alone } else { Labels::Always };
    let console = Console::new(vec![Screen::new(&io::stdout().as_fd())?], labels);
    print(args, &dir, Text { console, attempt: args.attempt.unwrap_or(0) })
}

fn print(args: &Args, dir: &RunDir, mut printer: impl Printer) -> Result<(), Error> {
    let mut reader = LogReader::new(dir);
    let wanted = |source: Source| {
        (args.rank.is_empty() || args.rank.contains(&source.rank))
            && args.attempt.is_none_or(|only| only == source.attempt)
    };
    loop {
        // Asked first, so that the last reading comes after the last writing.
        let is_last = !args.follow || runs::read(dir)?.status.has_ended();
        reader.read_new(|chunk| if wanted(chunk.header.source) { printer.chunk(&chunk) } else { Ok(()) })?;
        if is_last {
            return Ok(printer.finish()?);
        }
        printer.caught_up()?;
        std::thread::sleep(POLL);
    }
}

struct Text {
    console: Console,
    attempt: u32,
}

impl Printer for Text {
    fn chunk(&mut self, chunk: &Chunk) -> io::Result<()> {
        if chunk.header.source.attempt > self.attempt {
            self.attempt = chunk.header.source.attempt;
            self.console.say(&format!("attempt {} begins", self.attempt))?;
        }
        self.console.push(chunk)
    }

    fn caught_up(&mut self) -> io::Result<()> {
        self.console.show_unfinished()
    }

    fn finish(&mut self) -> io::Result<()> {
        self.console.finish()
    }
}

#[derive(serde::Serialize)]
struct Line<'a> {
    time: Option<Timestamp>,
    attempt: u32,
    rank: u32,
    stream: Stream,
    text: &'a str,
    /// The line is Oarlock's, and tells of lost output.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    note: bool,
}

struct Json<W> {
    out: W,
    streams: BTreeMap<Source, (Lines, i64)>,
    count: u64,
}

impl<W: Write> Json<W> {
    fn line(
        &mut self,
        Source { attempt, rank, stream }: Source,
        micros: i64,
        text: &[u8],
        note: bool,
    ) -> io::Result<()> {
        self.out.write_all(if self.count == 0 { b"[\n" } else { b",\n" })?;
        self.count += 1;
        let (time, text) = (Timestamp::from_microsecond(micros).ok(), &String::from_utf8_lossy(text));
        Ok(serde_json::to_writer(&mut self.out, &Line { time, attempt, rank, stream, text, note })?)
    }

    fn end_stream(&mut self, source: Source) -> io::Result<()> {
        let (mut lines, micros) = self.streams.remove(&source).unwrap_or_default();
        if lines.unfinished().is_empty() {
            Ok(())
        } else {
            self.line(source, micros, lines.unfinished(), false)
        }
    }
}

impl<W: Write> Printer for Json<W> {
    fn chunk(&mut self, Chunk { header, bytes }: &Chunk) -> io::Result<()> {
        if header.kind != ChunkKind::Data {
            self.end_stream(header.source)?;
            return if header.kind == ChunkKind::Note {
                self.line(header.source, header.micros, bytes, true)
            } else {
                Ok(())
            };
        }
        let ((mut lines, _), mut written) = (self.streams.remove(&header.source).unwrap_or_default(), Ok(()));
        lines.push(bytes, |line| {
            if written.is_ok() {
                written = self.line(header.source, header.micros, line, false);
            }
        });
        self.streams.insert(header.source, (lines, header.micros));
        written
    }

    fn caught_up(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn finish(&mut self) -> io::Result<()> {
        while let Some(source) = self.streams.keys().next().copied() {
            self.end_stream(source)?;
        }
        self.out.write_all(if self.count == 0 { b"[]\n" } else { b"\n]\n" })?;
        self.out.flush()
    }
}
