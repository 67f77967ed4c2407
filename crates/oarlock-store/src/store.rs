use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use fs_err as fs;
use oarlock_types::{RunId, variables};

use crate::{Error, Result, RunDir};

pub(crate) const FORMAT: &str = "1";
const DEFAULT_NAME: &str = ".oarlock";
const PROJECT_MARKERS: [&str; 4] = [DEFAULT_NAME, "oarlock.toml", "pyproject.toml", ".git"];

/// Where the store is, whether or not it exists.
pub struct Location {
    pub root: PathBuf,
    /// The user named it.
    pub chosen: bool,
}

impl Location {
    /// `OARLOCK_STORE`, or `.oarlock` at the root of the project around the working directory.
    pub fn find() -> Result<Self> {
        if let Some(root) = std::env::var_os(variables::STORE).filter(|root| !root.is_empty()) {
            if root.to_string_lossy().contains("://") {
                return Err(Error::NotADirectory);
            }
            return Ok(Self { root: std::path::absolute(root)?, chosen: true });
        }
        let here = std::env::current_dir()?;
        // Another user's marker, in /tmp say, must not draw our runs into their directory.
        let is_root = |dir: &&Path| PROJECT_MARKERS.iter().any(|marker| is_ours(&dir.join(marker)));
        let root = here.ancestors().find(is_root).unwrap_or(&here).join(DEFAULT_NAME);
        Ok(Self { root, chosen: false })
    }
}

fn is_ours(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
}

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// For reading. A store that does not exist has no runs.
    pub fn open(root: &Path) -> Result<Self> {
        match fs::read_to_string(root.join("format")) {
            Ok(found) if found.trim() != FORMAT => {
                Err(Error::Format { root: root.into(), found: found.trim().into() })
            }
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(Self { root: root.into() }),
        }
    }

    pub fn create(location: &Location) -> Result<Self> {
        let root = &location.root;
        if !location.chosen && root.exists() && !is_ours(root) {
            return Err(Error::ForeignOwner(root.clone()));
        }
        let store = Self::open(root)?;
        let is_new = !root.exists();
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(store.runs_dir()).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot create {}: {error}", root.display()))
        })?;
        if is_new || !location.chosen {
            store.put_once(".gitignore", "*\n")?;
        }
        store.put_once("format", &format!("{FORMAT}\n"))?;
        Ok(store)
    }

    /// Others that create the store at the same moment see the whole file or none.
    fn put_once(&self, name: &str, text: &str) -> io::Result<()> {
        if !self.root.join(name).exists() {
            let mut file = tempfile::NamedTempFile::new_in(&self.root)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_data()?;
            file.persist(self.root.join(name))?;
        }
        Ok(())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn runs_dir(&self) -> PathBuf {
        self.root.join("runs")
    }

    pub fn run(&self, run: RunId) -> RunDir {
        RunDir::new(&self.runs_dir(), run)
    }

    /// Newest first.
    pub fn runs(&self) -> Result<Vec<RunDir>> {
        let mut runs: Vec<_> = list(&self.runs_dir())?.into_iter().filter_map(RunDir::parse).collect();
        runs.sort_by(|a, b| b.run.cmp(&a.run));
        Ok(runs)
    }

    /// `query` is a run's or a job's id, the start of one, or `last`.
    pub fn find(&self, query: &str) -> Result<RunDir> {
        let mut runs = self.runs()?;
        match query {
            "last" => runs.truncate(1),
            _ => runs.retain(|dir| !query.is_empty() && dir.run.job_id(0).starts_with(query)),
        }
        if runs.len() > 1 {
            let ids = runs.into_iter().take(8).map(|dir| dir.run.id).collect();
            return Err(Error::Ambiguous { query: query.into(), ids });
        }
        runs.pop().ok_or_else(|| Error::NoSuchRun { query: query.into(), root: self.root.clone() })
    }
}

/// A directory that does not exist is empty.
pub(crate) fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
