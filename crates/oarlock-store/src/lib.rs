//! Runs, values and the cache, in a directory or on S3. `docs/store.md` gives the format.
//!
//! Every call here blocks. Only a store on S3 starts an async runtime, and `Blobs`, which users'
//! own processes call, never does.

mod blobs;
mod cache;
mod cancellations;
mod checkpoints;
mod export;
mod gc;
mod journal;
mod location;
mod locker;
mod logs;
pub mod metrics;
mod models;
mod objects;
mod plain;
mod queues;
mod run;
mod safetensors;
mod settings;
mod shown;
mod stacks;
mod state;
mod store;
mod tail;
mod terms;
mod threads;
mod urls;
pub mod uses;
mod values;
mod view;

use std::path::PathBuf;

use oarlock_types::Place;

pub use blobs::{Blobs, Hash, Owner, Placed, Tree};
pub use cache::{CacheEntry, CacheKey};
pub use cancellations::Cancellations;
pub use checkpoints::{Fetched, Shelf};
pub use gc::{Collected, Collection};
pub use journal::Journal;
pub use location::{locate, project_root};
pub use locker::Locker;
pub use logs::{Chunk, ChunkReader, LogReader, LogWriter};
pub use models::{Model, check_labels};
pub use objects::{Progress, s3_whereabouts};
pub use queues::{Scheduler, consult};
pub use run::Run;
pub use settings::{Backend, Profile, heritage, profile};
pub use state::State;
pub use store::Store;
pub use tail::{Sieve, Tail};
pub use terms::Seat;
pub use view::{Account, AttemptView, JobView, RunReader, RunSummary, RunView, Status, Take};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "the store {place} has format {found}, and this Oarlock reads format {}; upgrade Oarlock",
        store::FORMAT
    )]
    Format { place: Place, found: String },
    #[error("{0}")]
    Settings(String),
    #[error("{0}")]
    Model(String),
    #[error("the store {} belongs to another user; set {} to use it, or another", .0.display(), oarlock_types::variables::STORE)]
    ForeignOwner(PathBuf),
    #[error("{file} is damaged at {place}")]
    Damaged { file: String, place: String },
    #[error("no run matches {query:?} in {place}{hint}")]
    NoSuchRun { query: String, place: Place, hint: &'static str },
    #[error("run {run} has no job that matches {query:?}")]
    NoSuchJob { query: String, run: String },
    #[error("{query:?} matches several: {}", .ids.join(", "))]
    Ambiguous { query: String, ids: Vec<String> },
}

pub type Result<T> = std::result::Result<T, Error>;

/// A name that no other writer picks.
fn unique_name() -> std::io::Result<String> {
    Ok(format!("{:016x}", getrandom::u64()?))
}
