//! One file of points, on its way to the store.

use std::cell::{Cell, OnceCell};

use oarlock_store::LogWriter;
use oarlock_types::{ChunkKind, Point, Source, Stream};

use crate::Notices;
use crate::output::Sink;

const BACKLOG: usize = 256 << 20;

pub(super) struct Outlet {
    writer: Cell<Option<LogWriter>>,
    /// Starts with the first point, which most small jobs never have.
    sink: OnceCell<Option<Sink>>,
    /// Who is told of an error, if anyone.
    notices: Option<Notices>,
}

impl Outlet {
    pub(super) fn new(writer: Option<LogWriter>, notices: Option<Notices>) -> Self {
        Self { writer: Cell::new(writer), sink: OnceCell::new(), notices }
    }

    pub(super) fn push(&self, attempt: u32, rank: u32, name: &str, points: &[Point]) {
        let start = || {
            let mut writer = self.writer.take()?;
            let sink = Sink::new(BACKLOG, "could not be stored", move |chunks| writer.append(chunks));
            if let Some(notices) = self.notices.clone() {
                sink.warn_of_errors(notices, "training goes on, but its metrics are not being stored");
            }
            Some(sink)
        };
        if let Some(sink) = self.sink.get_or_init(start) {
            sink.push(
                Source { attempt, rank, stream: Stream::Stdout },
                ChunkKind::Data,
                &Point::encode(name, points),
            );
        }
    }

    pub(super) async fn stored(&self) {
        if let Some(Some(sink)) = self.sink.get() {
            sink.flush().await;
        }
    }
}
