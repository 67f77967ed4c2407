//! One log for each node of a job, holding the chunks of all its ranks. Its metrics are in a file of the same kind.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io::{self, BufReader, ErrorKind, Read};
use std::time::Duration;

use oarlock_types::{ChunkHeader, split_job_id};

use crate::objects::{Appender, Growing, Objects};
use crate::run::{LOGS, METRICS};
use crate::threads::side_by_side;
use crate::{Error, Result, Run};

/// What all logs together are read ahead by.
const READ_AHEAD: u64 = 64 << 20;

/// The file is made with the first chunk, since most small jobs print nothing.
pub struct LogWriter {
    run: Run,
    directory: &'static str,
    job: String,
    file: Option<Box<dyn Appender>>,
}

impl LogWriter {
    /// `job` is a job's id, or the run's for what its workflow prints.
    pub fn new(run: &Run, job: &str) -> Self {
        Self { run: run.clone(), directory: LOGS, job: split_job_id(job).1.into(), file: None }
    }

    /// Of what ranks log, and of what agents measure.
    pub fn of_metrics(run: &Run, job: &str) -> [Self; 2] {
        METRICS.map(|directory| Self { directory, ..Self::new(run, job) })
    }

    /// Stores all of these encoded chunks, or none. Returns how long to gather the next ones.
    pub fn append(&mut self, chunks: &[u8]) -> io::Result<Duration> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let name = format!("{}/{}-{}", self.directory, self.job, crate::unique_name()?);
                none.insert(self.run.objects().append_to(&self.run.key(&name))?)
            }
        };
        file.append(chunks).map(|()| file.pause())
    }
}

pub struct Chunk {
    pub header: ChunkHeader,
    pub bytes: Vec<u8>,
}

/// Decodes chunks from a pipe.
pub struct ChunkReader<R>(BufReader<R>);

impl<R: Read> ChunkReader<R> {
    pub fn new(reader: R) -> Self {
        Self(BufReader::with_capacity(64 << 10, reader))
    }

    /// More input has arrived already.
    pub fn has_more(&self) -> bool {
        !self.0.buffer().is_empty()
    }

    /// `None` if the input ends before a whole chunk.
    pub fn read(&mut self) -> io::Result<Option<Chunk>> {
        let mut read = || {
            let mut header = [0; ChunkHeader::SIZE];
            self.0.read_exact(&mut header)?;
            let header = ChunkHeader::decode(&header).ok_or(ErrorKind::InvalidData)?;
            let mut bytes = vec![0; header.len as usize];
            self.0.read_exact(&mut bytes)?;
            io::Result::Ok(Chunk { header, bytes })
        };
        match read() {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            chunk => chunk.map(Some),
        }
    }
}

/// How far one log has been read.
#[derive(Default)]
pub(crate) struct Cursor {
    /// Of the end of `buffer`.
    offset: u64,
    buffer: Vec<u8>,
    used: usize,
}

impl Cursor {
    /// A chunk begins at `offset`.
    pub(crate) fn at(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// The header of the next chunk, once all of that is in the buffer.
    pub(crate) fn peek(
        &mut self,
        objects: &dyn Objects,
        file: &Growing,
        ahead: u64,
    ) -> Result<Option<ChunkHeader>> {
        loop {
            let rest = &self.buffer[self.used..];
            if let Some((header, body)) = rest.split_first_chunk() {
                let place = || format!("byte {}", self.offset - rest.len() as u64);
                let header = ChunkHeader::decode(header)
                    .ok_or_else(|| Error::Damaged { file: file.key.clone(), place: place() })?;
                if body.len() >= header.len as usize {
                    return Ok(Some(header));
                }
            }
            let more = file.read(objects, self.offset, ahead)?;
            self.offset += more.len() as u64;
            (self.buffer, self.used) = ([rest, &more].concat(), 0);
            if more.is_empty() {
                return Ok(None);
            }
        }
    }

    pub(crate) fn take(&mut self, header: ChunkHeader) -> &[u8] {
        let start = self.used + ChunkHeader::SIZE;
        self.used = start + header.len as usize;
        &self.buffer[start..self.used]
    }
}

/// Merges a run's logs by time, or one job's by attempt and time. Each rank's chunks keep their order.
pub struct LogReader {
    run: Run,
    directory: &'static str,
    only: Option<String>,
    cursors: BTreeMap<String, Cursor>,
}

impl LogReader {
    pub fn new(run: &Run, job: Option<&str>) -> Self {
        let only = job.map(|id| split_job_id(id).1.into());
        Self { run: run.clone(), directory: LOGS, only, cursors: BTreeMap::new() }
    }

    /// Of what ranks log, and of what agents measure.
    pub(crate) fn of_metrics(run: &Run) -> [Self; 2] {
        METRICS.map(|directory| Self { directory, ..Self::new(run, None) })
    }

    /// Passes on every chunk that was stored since the last call, with its job's id less the run's.
    pub fn read_new(&mut self, each: impl FnMut(&str, Chunk) -> io::Result<()>) -> Result<()> {
        let only = self.only.clone();
        self.read_new_of(|job| only.as_ref().is_none_or(|only| only == job), each)
    }

    /// The same, for the jobs that are `wanted` now.
    pub fn read_new_of(
        &mut self,
        wanted: impl Fn(&str) -> bool,
        mut each: impl FnMut(&str, Chunk) -> io::Result<()>,
    ) -> Result<()> {
        let objects = self.run.objects();
        let mut files: Vec<_> = Growing::list(objects, &self.run.key(self.directory))?.into_iter().collect();
        files.retain(|(name, _)| wanted(split_job_id(name).0));
        let ahead = (READ_AHEAD / files.len().max(1) as u64).clamp(16 << 10, 4 << 20);
        let first_bytes = side_by_side(objects.width(), &files, |(name, file)| {
            if self.cursors.contains_key(name) { Ok(Vec::new()) } else { file.read(objects, 0, ahead) }
        });
        for ((name, _), buffer) in files.iter().zip(first_bytes) {
            let buffer = buffer?;
            self.cursors.entry(name.clone()).or_insert(Cursor {
                offset: buffer.len() as u64,
                buffer,
                used: 0,
            });
        }
        // Both are in order of name. The cursors stay in place, so that an error makes no chunk come twice.
        let is_listed = |name: &String| files.binary_search_by(|(other, _)| other.cmp(name)).is_ok();
        let mut cursors: Vec<_> =
            self.cursors.iter_mut().filter(|(name, _)| is_listed(name)).map(|(_, it)| it).collect();

        let (mut order, mut headers) = (BinaryHeap::new(), vec![None; files.len()]);
        let mut unread: Vec<_> = (0..files.len()).collect();
        loop {
            for index in unread.drain(..) {
                headers[index] = cursors[index].peek(objects, &files[index].1, ahead)?;
                let attempt = |header: ChunkHeader| self.only.as_ref().map(|_| header.source.attempt);
                order.extend(headers[index].map(|header| Reverse((attempt(header), header.micros, index))));
            }
            let Some(Reverse((_, _, index))) = order.pop() else { break };
            let chunk =
                headers[index].map(|header| Chunk { header, bytes: cursors[index].take(header).into() });
            chunk.map_or(Ok(()), |chunk| each(split_job_id(&files[index].0).0, chunk))?;
            unread.push(index);
        }
        Ok(())
    }
}
