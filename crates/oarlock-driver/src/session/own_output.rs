//! Stores what a detached workflow's own function prints.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::time::Duration;

use oarlock_store::{LogWriter, Run};
use oarlock_types::{ChunkHeader, ChunkKind, Source};
use tokio::task::JoinHandle;

/// A process that the workflow left behind may hold the pipe open for ever.
const PATIENCE: Duration = Duration::from_secs(5);

thread_local! {
    static READER: Cell<Option<JoinHandle<()>>> = const { Cell::new(None) };
}

pub(super) fn store(pipe: OwnedFd, run: &Run) {
    let mut log = LogWriter::new(run, &run.id.id);
    let mut pipe = BufReader::with_capacity(64 << 10, std::fs::File::from(pipe));
    READER.set(Some(tokio::task::spawn_blocking(move || {
        while let Ok(bytes @ [_, ..]) = pipe.fill_buf() {
            let (mut chunk, count) = (Vec::new(), bytes.len());
            ChunkHeader::push(Source::FIRST, ChunkKind::Data, bytes, &mut chunk);
            log.append(&chunk).ok();
            pipe.consume(count);
        }
    })));
}

pub(super) async fn drain() {
    if let Some(reader) = READER.take() {
        tokio::time::timeout(PATIENCE, reader).await.ok();
    }
}
