//! Runs jobs from the submitter's side: finds their stored results, or starts their agents and shows them.

mod agents;
pub mod cluster;
mod display;
mod launch;
mod nodes;
mod remarks;
pub mod session;
pub mod steward;
mod supervisor;
mod watcher;

use std::io::{self, ErrorKind};

use oarlock_store::Store;
use oarlock_types::Location;

pub use display::{Console, Labels, Screen, shown_ranks, transfer_line};
pub use launch::{Launched, check, launch};
pub use nodes::{Job, Nodes};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] oarlock_store::Error),
    /// The job cannot run as it was asked for.
    #[error("{0}")]
    Refused(String),
}

/// The store, or `None` where jobs should run without one.
async fn open_store(location: Location, live: &display::Live) -> Result<Option<Store>, Error> {
    let chosen = location.chosen;
    let create = || Store::create(location).and_then(|store| Ok(store.check_writable().map(|()| store)?));
    match oarlock_os::off_loop(create).await {
        Err(oarlock_store::Error::Io(error))
            if !chosen || matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
        {
            live.say(format!("this run is not recorded: {error}; OARLOCK_STORE names another place"));
            Ok(None)
        }
        store => Ok(Some(store?)),
    }
}
