//! A driver's private directory. Its agents may outlive it, so the last of them all to leave removes it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub struct Scratch {
    pub path: PathBuf,
    /// The kernel drops this shared lock when its holder dies.
    presence: File,
}

impl Scratch {
    /// A read-only container may have no other place than `/dev/shm`.
    pub fn create() -> io::Result<Self> {
        let create_in = |dir: &Path| {
            let path = std::path::absolute(dir)?.join(format!("oarlock-{:08x}", getrandom::u32()?));
            DirBuilder::new().mode(0o700).create(&path)?;
            Self::enter(&path)
        };
        create_in(&std::env::temp_dir()).or_else(|error| create_in("/dev/shm".as_ref()).map_err(|_| error))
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
