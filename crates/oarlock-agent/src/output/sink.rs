//! A bounded queue of chunks, written out by a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use oarlock_types::{ChunkHeader, ChunkKind, Source};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use crate::Notices;

/// This much is written without a pause.
const BATCH: usize = 8 << 20;

/// Bytes of output that were lost, for each stream.
type Losses = BTreeMap<Source, u64>;

#[derive(Default)]
struct Queue {
    chunks: Vec<u8>,
    /// What did not fit after `chunks`.
    dropped: Losses,
    pushed: u64,
    /// Somebody waits for the first this many.
    wanted: u64,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    filled: Condvar,
}

#[derive(Default)]
struct Progress {
    handled: u64,
    error: Option<String>,
}

pub(crate) struct Sink {
    shared: Arc<Shared>,
    progress: watch::Receiver<Progress>,
    capacity: usize,
}

impl Sink {
    /// `loss` completes the note "N bytes of output ..." that marks each gap. `write` says how
    /// long to gather more before it is called again.
    pub(crate) fn new(
        capacity: usize,
        loss: &'static str,
        write: impl FnMut(&[u8]) -> io::Result<Duration> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::default());
        let (reporter, progress) = watch::channel(Progress::default());
        let theirs = shared.clone();
        std::thread::spawn(move || drain(&theirs, loss, write, &reporter));
        Self { shared, progress, capacity }
    }

    pub(crate) fn push(&self, source: Source, kind: ChunkKind, bytes: &[u8]) {
        let mut queue = self.shared.queue.lock();
        if kind == ChunkKind::Data && queue.chunks.len() > self.capacity {
            *queue.dropped.entry(source).or_default() += bytes.len() as u64;
        } else {
            ChunkHeader::push(source, kind, bytes, &mut queue.chunks);
        }
        queue.pushed += 1;
        drop(queue);
        self.shared.filled.notify_one();
    }

    pub(crate) async fn flush(&self) {
        let pushed = {
            let mut queue = self.shared.queue.lock();
            queue.wanted = queue.pushed;
            queue.pushed
        };
        self.shared.filled.notify_one();
        self.progress.clone().wait_for(|progress| progress.handled >= pushed).await.ok();
    }

    /// Tells the user of the first error.
    pub(crate) fn warn_of_errors(&self, notices: Notices, consequence: &'static str) {
        let mut progress = self.progress.clone();
        tokio::task::spawn_local(async move {
            if let Ok(progress) = progress.wait_for(|progress| progress.error.is_some()).await {
                notices.warn(format!("{consequence}: {}", progress.error.as_deref().unwrap_or_default()));
            }
        });
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.shared.queue.lock().closed = true;
        self.shared.filled.notify_one();
    }
}

/// The chunks in a buffer that `push` filled.
pub(super) fn decode(mut chunks: &[u8]) -> impl Iterator<Item = (ChunkHeader, &[u8])> {
    std::iter::from_fn(move || {
        let (header, rest) = chunks.split_first_chunk()?;
        let header = ChunkHeader::decode(header)?;
        let bytes;
        (bytes, chunks) = rest.split_at_checked(header.len as usize)?;
        Some((header, bytes))
    })
}

fn drain(
    shared: &Shared,
    loss: &str,
    mut write: impl FnMut(&[u8]) -> io::Result<Duration>,
    progress: &watch::Sender<Progress>,
) {
    let (mut chunks, mut lost, mut handled) = (Vec::new(), Losses::new(), 0);
    let note_losses = |lost: &mut Losses, write: &mut dyn FnMut(&[u8]) -> io::Result<Duration>| {
        let mut notes = Vec::new();
        for (source, bytes) in lost.iter() {
            ChunkHeader::push(
                *source,
                ChunkKind::Note,
                format!("{bytes} bytes of output {loss}").as_bytes(),
                &mut notes,
            );
        }
        if notes.is_empty() { Ok(()) } else { write(&notes).map(|_| lost.clear()) }
    };
    loop {
        let mut queue = shared.queue.lock();
        shared.filled.wait_while(&mut queue, |queue| queue.pushed == handled && !queue.closed);
        if queue.pushed == handled {
            return;
        }
        std::mem::swap(&mut chunks, &mut queue.chunks);
        let dropped = std::mem::take(&mut queue.dropped);
        handled = queue.pushed;
        drop(queue);

        let written = note_losses(&mut lost, &mut write).and_then(|()| write(&chunks));
        let failed = decode(if written.is_err() { &chunks } else { &[] })
            .filter(|(header, _)| header.kind == ChunkKind::Data);
        for (source, bytes) in failed.map(|(header, _)| (header.source, header.len.into())).chain(dropped) {
            *lost.entry(source).or_default() += bytes;
        }
        let written = written.and_then(|pause| note_losses(&mut lost, &mut write).map(|()| pause));
        let pause = *written.as_ref().unwrap_or(&Duration::ZERO);
        chunks.clear();
        chunks.shrink_to(1 << 20);
        progress.send_modify(|progress| {
            progress.handled = handled;
            progress.error = progress.error.take().or(written.err().map(|error| error.to_string()));
        });
        let can_wait =
            |queue: &mut Queue| queue.wanted <= handled && !queue.closed && queue.chunks.len() < BATCH;
        shared.filled.wait_while_for(&mut shared.queue.lock(), can_wait, pause);
    }
}
