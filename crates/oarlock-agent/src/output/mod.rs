//! Ranks' output, from their pipes to the store, the driver and `--log-dir`.
//!
//! The agent always reads. Each destination has a thread and a bounded queue, so one that is slow
//! or broken loses output, and says so, but never holds up a rank.

mod capture;
mod log_dir;
mod redraws;
mod sink;

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;

use oarlock_store::{LogWriter, RunDir};
use oarlock_types::NodeSpec;

pub(crate) use self::capture::Capture;
use self::log_dir::LogDir;
pub(crate) use self::log_dir::rank_dir;
use self::sink::Sink;
use crate::Notices;

const LIVE_BACKLOG: usize = 64 << 20;
const FILE_BACKLOG: usize = 256 << 20;

pub(crate) struct Output {
    spec: Rc<NodeSpec>,
    notices: Notices,
    live: Sink,
    store: OnceCell<Sink>,
    files: Option<Sink>,
}

impl Output {
    pub(crate) fn new(spec: Rc<NodeSpec>, driver: OwnedFd, notices: Notices) -> Rc<Self> {
        let mut driver = File::from(driver);
        let live = Sink::new(LIVE_BACKLOG, "were not shown, since the terminal fell behind", move |chunks| {
            driver.write_all(chunks)
        });
        let files = log_dir::of_node(&spec).map(|dir| {
            let mut dir = LogDir::new(dir, spec.job.output.duplicate_filters.clone());
            let sink = Sink::new(FILE_BACKLOG, "could not be written", move |chunks| dir.write(chunks));
            sink.warn_of_errors(notices.clone(), "output is missing from --log-dir");
            sink
        });
        Rc::new(Self { spec, notices, live, store: OnceCell::new(), files })
    }

    pub(crate) fn log_dir(&self) -> Option<PathBuf> {
        log_dir::of_node(&self.spec)
    }

    pub(crate) fn store_in(&self, dir: &RunDir, name: &str) -> io::Result<()> {
        let mut log = LogWriter::create(dir, name)?;
        let sink = Sink::new(FILE_BACKLOG, "could not be stored", move |chunks| log.append(chunks));
        sink.warn_of_errors(self.notices.clone(), "training goes on, but its output is not being stored");
        self.store.get_or_init(|| sink);
        Ok(())
    }

    /// Waits until all output so far is in the store.
    pub(crate) async fn stored(&self) {
        if let Some(store) = self.store.get() {
            store.flush().await;
        }
    }

    pub(crate) async fn close_files(&self) {
        for sink in self.store.get().into_iter().chain(&self.files) {
            sink.flush().await;
        }
    }

    pub(crate) async fn close_live(&self) {
        self.live.flush().await;
    }
}
