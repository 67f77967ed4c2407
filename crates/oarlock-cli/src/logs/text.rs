//! Logs for people: each line under the name of its job and rank.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;

use oarlock_driver::{Console, Labels, Screen};
use oarlock_store::Chunk;
use oarlock_types::{ChunkHeader, ChunkKind, Source};

use super::{Author, Printer};

pub(super) struct Text {
    console: Console,
    first_attempt: u32,
    /// Each author's latest.
    attempts: HashMap<usize, u32>,
    labelled: HashSet<(usize, Source)>,
}

impl Text {
    pub(super) fn new(first_attempt: u32) -> io::Result<Self> {
        let console = Console::new(vec![Screen::new(&io::stdout().as_fd())?], Labels::Alone);
        Ok(Self { console, first_attempt, attempts: HashMap::new(), labelled: HashSet::new() })
    }
}

impl Printer for Text {
    fn chunk(&mut self, author: &Author, chunk: &Chunk) -> io::Result<()> {
        let source = chunk.header.source;
        let attempt = self.attempts.entry(author.number).or_insert(self.first_attempt);
        if source.attempt > *attempt {
            *attempt = source.attempt;
            let of = author.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
            self.console.say(&format!("attempt {attempt}{of} begins"))?;
        }
        if (author.name.is_some() || author.has_ranks) && self.labelled.insert((author.number, source)) {
            let words: Vec<_> = author
                .name
                .clone()
                .into_iter()
                .chain(author.has_ranks.then(|| format!("rank {}", source.rank)))
                .collect();
            let bytes = crate::printable(&format!("[{}] ", words.join(" "))).into();
            self.console.push(
                author.number,
                &Chunk { header: ChunkHeader { kind: ChunkKind::Label, ..chunk.header }, bytes },
            )?;
        }
        self.console.push(author.number, chunk)
    }

    fn caught_up(&mut self) -> io::Result<()> {
        self.console.show_unfinished()
    }

    fn finish(&mut self) -> io::Result<()> {
        self.console.finish()
    }
}
