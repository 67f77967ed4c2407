//! Ranks' output, from their pipes to the store, the driver and `--log-dir`.
//!
//! The agent always reads. Each destination has a thread and a bounded queue, so one that is slow
//! or broken loses output, and says so, but never holds up a rank.

mod capture;
mod log_dir;
mod outlet;
mod redraws;
mod sink;

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use oarlock_store::LogWriter;
use oarlock_types::{ChunkKind, NodeSpec, Source};

pub(crate) use self::capture::Capture;
use self::log_dir::LogDir;
pub(crate) use self::log_dir::rank_dir;
pub(crate) use self::outlet::Outlet;
pub(crate) use self::sink::Sink;
use crate::Notices;

const LIVE_BACKLOG: usize = 64 << 20;
const FILE_BACKLOG: usize = 256 << 20;

/// What all of an agent's jobs show goes through this, one job after the other.
pub(crate) fn to_driver(pipe: OwnedFd) -> Sink {
    let mut driver = File::from(pipe);
    Sink::new(LIVE_BACKLOG, "were not shown, since the terminal fell behind", move |chunks| {
        driver.write_all(chunks).map(|()| Duration::ZERO)
    })
}

/// One job's output on this node.
pub(crate) struct Output {
    spec: Rc<NodeSpec>,
    live: Rc<Sink>,
    showed: Cell<bool>,
    written: Cell<u64>,
    log: Outlet,
    files: Option<Sink>,
}

impl Output {
    pub(crate) fn new(spec: Rc<NodeSpec>, live: Rc<Sink>, notices: Notices) -> Rc<Self> {
        let files = log_dir::of_node(&spec).map(|dir| {
            let mut dir = LogDir::new(dir, spec.job.output.duplicate_filters.clone());
            let write = move |chunks: &[u8]| dir.write(chunks).map(|()| Duration::ZERO);
            let sink = Sink::new(FILE_BACKLOG, "could not be written", write);
            sink.warn_of_errors(notices.clone(), "output is missing from --log-dir");
            sink
        });
        let log = Outlet::new(Some((notices, "training goes on, but its output is not being stored")));
        Rc::new(Self { spec, live, showed: Cell::new(false), written: Cell::new(0), log, files })
    }

    pub(crate) fn log_dir(&self) -> Option<PathBuf> {
        log_dir::of_node(&self.spec)
    }

    pub(crate) fn store_in(&self, log: LogWriter) {
        self.log.store_in(log);
    }

    /// How many bytes the ranks have written.
    pub(crate) fn written(&self) -> u64 {
        self.written.get()
    }

    fn store(&self, source: Source, kind: ChunkKind, bytes: &[u8]) {
        self.written.update(|count| count + bytes.len() as u64);
        self.log.push(source, kind, bytes);
    }

    fn show(&self, source: Source, kind: ChunkKind, bytes: &[u8]) {
        self.showed.set(true);
        self.live.push(source, kind, bytes);
    }

    /// Waits until all output so far is in the store.
    pub(crate) async fn stored(&self) {
        self.log.stored().await;
    }

    /// Waits for the files, but not for the terminal. Returns whether anything was sent there.
    pub(crate) async fn close(&self) -> bool {
        self.stored().await;
        if let Some(files) = &self.files {
            files.flush().await;
        }
        if self.showed.get() {
            self.live.push(Source::FIRST, ChunkKind::Done, &[]);
        }
        self.showed.get()
    }
}
