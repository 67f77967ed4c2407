//! A driver's private directory. Its agents may outlive it, so the last of them all to leave removes it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

pub struct Scratch {
    pub path: PathBuf,
    /// The kernel drops this shared lock when its holder dies.
    presence: File,
}

/// Names this boot of this machine, since a lock may not reach the others that share a directory.
fn prefix() -> String {
    format!("oarlock-{:.6}", crate::this_process().space)
}

/// Those whose processes were all killed at once.
fn remove_abandoned(dir: &Path) -> io::Result<()> {
    let prefix = prefix();
    for entry in std::fs::read_dir(dir)?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
    {
        if entry
            .metadata()
            .is_ok_and(|about| about.is_dir() && about.uid() == rustix::process::geteuid().as_raw())
        {
            drop(Scratch::enter(&entry.path()));
        }
    }
    Ok(())
}

impl Scratch {
    /// A read-only container may have no other place than `/dev/shm`.
    pub fn create(within: Option<PathBuf>) -> io::Result<Self> {
        let create_in = |dir: &Path| {
            let (dir, name) = (std::path::absolute(dir)?, format!("{}{:08x}", prefix(), getrandom::u32()?));
            // It gets its name once it is locked, or it would count as abandoned.
            let unnamed = dir.join(format!(".{name}"));
            DirBuilder::new().mode(0o700).create(&unnamed)?;
            let mut scratch = Self::enter(&unnamed)?;
            fs_err::rename(&unnamed, dir.join(&name))?;
            scratch.path = dir.join(name);
            std::thread::spawn(move || remove_abandoned(&dir));
            io::Result::Ok(scratch)
        };
        create_in(&within.unwrap_or_else(std::env::temp_dir))
            .or_else(|error| create_in("/dev/shm".as_ref()).map_err(|_| error))
    }

    pub fn enter(path: &Path) -> io::Result<Self> {
        let presence = fs_err::File::open(path)?.into_file();
        presence.lock_shared().ok();
        Ok(Self { path: path.into(), presence })
    }

    /// For the driver, once its agents are gone. It needs no lock, which not every file system has.
    pub fn remove(&self) {
        std::fs::remove_dir_all(&self.path).ok();
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.presence.unlock().is_ok() && self.presence.try_lock().is_ok() {
            self.remove();
        }
    }
}
