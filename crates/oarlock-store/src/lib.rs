//! Runs, their journals and their logs, in a directory. `docs/store.md` gives the format.

mod append;
mod journal;
mod layout;
mod logs;
mod store;
mod view;

use std::path::PathBuf;

pub use journal::{Journal, Writer};
pub use layout::RunDir;
pub use logs::{Chunk, ChunkReader, LogReader, LogWriter};
pub use store::{Location, Store};
pub use view::{AttemptView, JobView, RunView, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the store {} has format {found}, and this Oarlock reads format {}; upgrade Oarlock", .root.display(), store::FORMAT)]
    Format { root: PathBuf, found: String },
    #[error("{} names a URL, and the store must be a directory", oarlock_types::variables::STORE)]
    NotADirectory,
    #[error("the store {} belongs to another user; set {} to use it, or another", .0.display(), oarlock_types::variables::STORE)]
    ForeignOwner(PathBuf),
    #[error("{} is damaged at {place}", .path.display())]
    Damaged { path: PathBuf, place: String },
    #[error("no run matches {query:?} in {}", .root.display())]
    NoSuchRun { query: String, root: PathBuf },
    #[error("{query:?} matches several runs: {}", .ids.join(", "))]
    Ambiguous { query: String, ids: Vec<String> },
}

pub type Result<T> = std::result::Result<T, Error>;
