//! Every path inside a run.

use std::path::{Path, PathBuf};

use jiff::civil::DateTime;
use jiff::tz::Offset;
use oarlock_types::RunId;

const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%.6f";

/// A run's directory. Its name begins with the time, so listing runs in order opens no file.
#[derive(Clone, Debug)]
pub struct RunDir {
    pub run: RunId,
    path: PathBuf,
}

impl RunDir {
    pub(crate) fn new(runs: &Path, run: RunId) -> Self {
        Self { path: runs.join(format!("{}-{}", run.created.strftime(TIME_FORMAT), run.id)), run }
    }

    pub(crate) fn parse(path: PathBuf) -> Option<Self> {
        let (time, id) = path.file_name()?.to_str()?.split_once('-')?;
        let created = Offset::UTC.to_timestamp(DateTime::strptime(TIME_FORMAT, time).ok()?).ok()?;
        Some(Self { run: RunId { created, id: id.into() }, path })
    }

    /// A run has one job, numbered 0.
    pub(crate) fn job(&self) -> PathBuf {
        self.path.join("0")
    }

    pub(crate) fn journal(&self, writer: crate::Writer) -> PathBuf {
        self.job().join(match writer {
            crate::Writer::Agent => "agent.jsonl",
            crate::Writer::Driver => "driver.jsonl",
        })
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.job().join("logs")
    }
}
