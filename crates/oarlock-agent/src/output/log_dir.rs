//! The plain files of `--log-dir`, laid out as torchrun lays them out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fs_err::{self as fs, File};
use oarlock_types::lines::Lines;
use oarlock_types::{ChunkKind, NodeSpec, Source};

pub(super) fn of_node(spec: &NodeSpec) -> Option<PathBuf> {
    let id = spec.job.torch().and_then(|torch| torch.rendezvous_id.as_deref()).unwrap_or("run");
    Some(spec.job.output.log_dir.as_ref()?.join(format!("{}_{}", id.replace('/', "_"), spec.run.id)))
}

fn attempt_dir(node_dir: &Path, attempt: u32) -> PathBuf {
    node_dir.join(format!("attempt_{attempt}"))
}

pub(crate) fn rank_dir(node_dir: &Path, attempt: u32, local_rank: u32) -> PathBuf {
    attempt_dir(node_dir, attempt).join(local_rank.to_string())
}

struct Stream {
    file: File,
    /// Only a stream that is also shown has a label, and only its lines are filtered.
    label: Option<Vec<u8>>,
    lines: Lines,
}

pub(super) struct LogDir {
    dir: PathBuf,
    filters: [Vec<String>; 2],
    streams: HashMap<Source, Stream>,
}

impl LogDir {
    pub(super) fn new(dir: PathBuf, filters: [Vec<String>; 2]) -> Self {
        Self { dir, filters, streams: HashMap::new() }
    }

    /// The chunks' sources hold local ranks.
    pub(super) fn write(&mut self, chunks: &[u8]) -> io::Result<()> {
        for (header, bytes) in super::sink::decode(chunks) {
            let Source { attempt, rank, stream: which } = header.source;
            let stream = match self.streams.entry(header.source) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let file =
                        append_to(rank_dir(&self.dir, attempt, rank), format!("{}.log", which.name()))?;
                    entry.insert(Stream { file, label: None, lines: Lines::default() })
                }
            };
            let (filters, mut matches) = (&self.filters[which as usize], Vec::new());
            let keep = |line: &[u8]| {
                if let Some(label) = &stream.label
                    && filters.iter().any(|word| memchr::memmem::find(line, word.as_bytes()).is_some())
                {
                    matches.extend([label, line, b"\n"].concat());
                }
            };
            match header.kind {
                ChunkKind::Data => {
                    stream.file.write_all(bytes)?;
                    stream.lines.push(bytes, keep);
                }
                ChunkKind::End | ChunkKind::Done => {
                    stream.lines.finish(keep);
                    self.streams.remove(&header.source);
                }
                ChunkKind::Note | ChunkKind::Remark => {
                    stream.file.write_all(&[b"\n[oarlock: ", bytes, b"]\n"].concat())?
                }
                ChunkKind::Label => stream.label = Some(bytes.to_vec()),
            }
            if !matches.is_empty() {
                append_to(attempt_dir(&self.dir, attempt), format!("filtered_{}.log", which.name()))?
                    .write_all(&matches)?;
            }
        }
        Ok(())
    }
}

fn append_to(dir: PathBuf, name: String) -> io::Result<File> {
    fs::create_dir_all(&dir)?;
    fs::OpenOptions::new().create(true).append(true).open(dir.join(name))
}
