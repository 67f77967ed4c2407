use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use oarlock_types::{Location, Place, RunId, split_job_id};

use crate::location::is_ours;
use crate::objects::{Bucket, Directory, Objects};
use crate::run::RUNS;
use crate::threads::side_by_side;
use crate::{Blobs, Error, Progress, Result, Run, RunSummary};

pub(crate) const FORMAT: &str = "1";

#[derive(Clone)]
pub struct Store {
    pub location: Arc<Location>,
    pub blobs: Arc<Blobs>,
    pub progress: Arc<Progress>,
    pub(crate) objects: Arc<dyn Objects>,
    pub(crate) bucket: Option<Arc<Bucket>>,
}

impl Store {
    /// For a store that another process has opened before. It asks nothing of the store.
    pub fn attach(location: Location) -> io::Result<Self> {
        Self::connect(location, false)
    }

    fn connect(location: Location, impatient: bool) -> io::Result<Self> {
        let progress = Arc::<Progress>::default();
        let bucket = match &location.place {
            Place::Directory(_) => None,
            Place::S3 { bucket, prefix } => {
                Some(Arc::new(Bucket::open(bucket, prefix, progress.clone(), impatient)?))
            }
        };
        let objects: Arc<dyn Objects> = match &bucket {
            Some(bucket) => bucket.clone(),
            None => Arc::new(Directory(location.local.clone())),
        };
        Ok(Self {
            blobs: Arc::new(Blobs::new(&location.local)),
            location: Arc::new(location),
            progress,
            objects,
            bucket,
        })
    }

    /// Whether the store exists.
    fn check_format(location: &Location) -> Result<bool> {
        let found = Self::connect(location.clone(), true)?.objects.get("format")?;
        match found.as_deref().map(String::from_utf8_lossy) {
            Some(found) if found.trim() != FORMAT => {
                Err(Error::Format { place: location.place.clone(), found: found.trim().into() })
            }
            found => Ok(found.is_some()),
        }
    }

    /// For reading. A store that does not exist has no runs.
    pub fn open(location: Location) -> Result<Self> {
        Self::check_format(&location)?;
        Ok(Self::attach(location)?)
    }

    pub fn create(location: Location) -> Result<Self> {
        let root = location.local.clone();
        if !location.chosen && root.exists() && !is_ours(&root) {
            return Err(Error::ForeignOwner(root));
        }
        let (exists, is_new) = (Self::check_format(&location)?, !root.exists());
        let cannot = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot create {}: {error}", root.display()))
        };
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&root).map_err(cannot)?;
        let store = Self::attach(location)?;
        if !exists {
            if store.bucket.is_none() && (is_new || !store.location.chosen) {
                store.objects.create(".gitignore", b"*\n")?;
            }
            store.objects.create("format", format!("{FORMAT}\n").as_bytes())?;
        }
        Ok(store)
    }

    /// On this machine's disk, for files that are soon gone.
    pub fn scratch(&self) -> std::path::PathBuf {
        self.location.local.join(Directory::UNFINISHED)
    }

    pub fn is_remote(&self) -> bool {
        self.bucket.is_some()
    }

    /// How often to look for what other processes have written.
    pub fn poll_interval(&self) -> std::time::Duration {
        std::time::Duration::from_millis(if self.location.is_crowded {
            2000
        } else if self.is_remote() {
            1000
        } else {
            250
        })
    }

    /// Whether anything can be recorded here.
    pub fn check_writable(&self) -> io::Result<()> {
        self.blobs.directory.begin().map(drop)
    }

    pub fn run(&self, id: RunId) -> Run {
        Run::new(self.clone(), id)
    }

    /// Newest first.
    pub fn runs(&self) -> Result<Vec<RunId>> {
        let mut names = self.objects.directories(RUNS)?;
        names.sort_unstable_by(|a, b| b.cmp(a));
        Ok(names.iter().filter_map(|name| Run::parse_name(name)).collect())
    }

    pub fn summaries(&self, runs: &[RunId]) -> Vec<Result<RunSummary>> {
        side_by_side(self.objects.width(), runs, |id| self.run(id.clone()).summary())
    }

    /// `query` is a run's or a job's id, the start of one, or `last`.
    pub fn find(&self, query: &str) -> Result<Run> {
        let mut runs = self.runs()?;
        match split_job_id(query).0 {
            "last" => runs.truncate(1),
            start => runs.retain(|run| !start.is_empty() && run.id.starts_with(start)),
        }
        if runs.len() > 1 {
            let ids = runs.into_iter().take(8).map(|run| run.id).collect();
            return Err(Error::Ambiguous { query: query.into(), ids });
        }
        let missing = || {
            let has_profiles =
                crate::project_root().is_ok_and(|root| root.join(crate::settings::SETTINGS).exists());
            let hint = if has_profiles && !self.location.chosen {
                "; add --on PROFILE for that profile's store"
            } else {
                ""
            };
            Error::NoSuchRun { query: query.into(), place: self.location.place.clone(), hint }
        };
        Ok(self.run(runs.pop().ok_or_else(missing)?))
    }
}
