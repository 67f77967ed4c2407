//! Ranks' output as it is stored and as it travels to the terminal: a sequence of chunks.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout = 0,
    Stderr = 1,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        ["stdout", "stderr"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Source {
    pub attempt: u32,
    pub rank: u32,
    pub stream: Stream,
}

impl Source {
    pub const FIRST: Self = Self { attempt: 0, rank: 0, stream: Stream::Stdout };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkKind {
    /// Bytes as the rank wrote them.
    Data = 0,
    /// The stream has ended.
    End = 1,
    /// A message from Oarlock, such as that output was lost here.
    Note = 2,
    /// The prefix that the user asked for on this stream's lines.
    Label = 3,
    /// The job has nothing more to show.
    Done = 4,
    /// A message from Oarlock about the whole job, where its submitter has only the log to read.
    Remark = 5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkHeader {
    /// Since the Unix epoch, by the node's clock.
    pub micros: i64,
    pub source: Source,
    pub kind: ChunkKind,
    pub len: u32,
}

impl ChunkHeader {
    pub const SIZE: usize = 22;
    const MAX_LEN: u32 = 16 << 20;

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.micros.to_le_bytes());
        out.extend(self.source.attempt.to_le_bytes());
        out.extend(self.source.rank.to_le_bytes());
        out.extend(self.len.to_le_bytes());
        out.extend([self.source.stream as u8, self.kind as u8]);
    }

    /// Appends a whole chunk, stamped with the present time.
    pub fn push(source: Source, kind: ChunkKind, bytes: &[u8], out: &mut Vec<u8>) {
        Self { micros: jiff::Timestamp::now().as_microsecond(), source, kind, len: bytes.len() as u32 }
            .encode(out);
        out.extend_from_slice(bytes);
    }

    /// `None` if the bytes are no header.
    pub fn decode(bytes: &[u8; Self::SIZE]) -> Option<Self> {
        let word = |at: usize| bytes[at..].first_chunk().copied().map(u32::from_le_bytes);
        let kinds = [
            ChunkKind::Data,
            ChunkKind::End,
            ChunkKind::Note,
            ChunkKind::Label,
            ChunkKind::Done,
            ChunkKind::Remark,
        ];
        Some(Self {
            micros: i64::from_le_bytes(*bytes.first_chunk()?),
            source: Source {
                attempt: word(8)?,
                rank: word(12)?,
                stream: *Stream::BOTH.get(bytes[20] as usize)?,
            },
            len: word(16).filter(|len| *len <= Self::MAX_LEN)?,
            kind: *kinds.get(bytes[21] as usize)?,
        })
    }
}
