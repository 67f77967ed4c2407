//! One file of output or of points, on its way to the store.

use std::cell::{Cell, OnceCell};

use oarlock_store::LogWriter;
use oarlock_types::{ChunkKind, Source};

use super::{FILE_BACKLOG, Sink};
use crate::Notices;

pub(crate) struct Outlet {
    writer: Cell<Option<LogWriter>>,
    /// Starts with the first chunk, which most small jobs never have.
    sink: OnceCell<Option<Sink>>,
    /// Who is told of an error, if anyone, and what it means for them.
    warning: Option<(Notices, &'static str)>,
}

impl Outlet {
    pub(crate) fn new(warning: Option<(Notices, &'static str)>) -> Self {
        Self { writer: Cell::new(None), sink: OnceCell::new(), warning }
    }

    /// Unless this comes before the first chunk, nothing is stored.
    pub(crate) fn store_in(&self, writer: LogWriter) {
        self.writer.set(Some(writer));
    }

    pub(crate) fn push(&self, source: Source, kind: ChunkKind, bytes: &[u8]) {
        let start = || {
            let mut writer = self.writer.take()?;
            let sink = Sink::new(FILE_BACKLOG, "could not be stored", move |chunks| writer.append(chunks));
            if let Some((notices, consequence)) = self.warning.clone() {
                sink.warn_of_errors(notices, consequence);
            }
            Some(sink)
        };
        if let Some(sink) = self.sink.get_or_init(start) {
            sink.push(source, kind, bytes);
        }
    }

    pub(crate) async fn stored(&self) {
        if let Some(Some(sink)) = self.sink.get() {
            sink.flush().await;
        }
    }
}
