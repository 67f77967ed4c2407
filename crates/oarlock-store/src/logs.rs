//! One log file for each agent, holding the chunks of all its ranks.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::PathBuf;

use oarlock_types::ChunkHeader;

use crate::append::AppendFile;
use crate::{Error, Result, RunDir};

pub struct LogWriter(AppendFile);

impl LogWriter {
    /// `name` is unique among the run's agents.
    pub fn create(dir: &RunDir, name: &str) -> io::Result<Self> {
        AppendFile::create(&dir.logs().join(format!("{name}.log"))).map(Self)
    }

    /// Stores all of these encoded chunks, or none.
    pub fn append(&mut self, chunks: &[u8]) -> io::Result<()> {
        self.0.append(chunks)
    }
}

pub struct Chunk {
    pub header: ChunkHeader,
    pub bytes: Vec<u8>,
}

/// Decodes chunks from a file or a pipe.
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

struct LogFile {
    path: PathBuf,
    chunks: ChunkReader<fs_err::File>,
    offset: u64,
    next: Option<Chunk>,
}

/// Merges a job's log files by attempt and time. Each rank's chunks keep their order.
pub struct LogReader {
    dir: PathBuf,
    files: Vec<LogFile>,
    order: BinaryHeap<Reverse<(u32, i64, usize)>>,
}

impl LogReader {
    pub fn new(dir: &RunDir) -> Self {
        Self { dir: dir.logs(), files: Vec::new(), order: BinaryHeap::new() }
    }

    /// Passes on every chunk that was stored since the last call.
    pub fn read_new(&mut self, mut each: impl FnMut(Chunk) -> io::Result<()>) -> Result<()> {
        let known: HashSet<_> = self.files.iter().map(|file| file.path.clone()).collect();
        for path in crate::store::list(&self.dir)?.into_iter().filter(|path| !known.contains(path)) {
            let chunks = ChunkReader::new(fs_err::File::open(&path)?);
            self.files.push(LogFile { path, chunks, offset: 0, next: None });
        }
        for index in 0..self.files.len() {
            self.refill(index)?;
        }
        while let Some(Reverse((_, _, index))) = self.order.pop() {
            self.files[index].next.take().map_or(Ok(()), &mut each)?;
            self.refill(index)?;
        }
        Ok(())
    }

    fn refill(&mut self, index: usize) -> Result<()> {
        let file = &mut self.files[index];
        match file.chunks.read() {
            Ok(Some(chunk)) => {
                file.offset += (ChunkHeader::SIZE + chunk.bytes.len()) as u64;
                self.order.push(Reverse((chunk.header.source.attempt, chunk.header.micros, index)));
                file.next = Some(chunk);
            }
            Ok(None) => drop(file.chunks.0.seek(SeekFrom::Start(file.offset))?),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                return Err(Error::Damaged {
                    path: file.path.clone(),
                    place: format!("byte {}", file.offset),
                });
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
