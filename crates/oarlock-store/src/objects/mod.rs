//! The few operations that a directory and a bucket have in common. Keys are relative, with slashes.

mod aws;
mod directory;
mod growing;
mod progress;
mod s3;

use std::io;
use std::ops::Range;

use jiff::Timestamp;

pub(crate) use self::aws::endpoint;
pub use self::aws::s3_whereabouts;
pub(crate) use self::directory::{Directory, absent_is_none};
pub(crate) use self::growing::{Appender, Growing};
pub use self::progress::Progress;
pub(crate) use self::s3::Bucket;

pub(crate) struct Listed {
    /// Below the prefix that was listed.
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) modified: Timestamp,
}

pub(crate) trait Objects: Send + Sync {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>>;
    /// Readers see all of it or none.
    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()>;
    /// Like `put`, but false if the key exists.
    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<bool>;
    /// Everything below `prefix`, at any depth.
    fn list(&self, prefix: &str) -> io::Result<Vec<Listed>>;
    /// The names of the directories right below `prefix`.
    fn directories(&self, prefix: &str) -> io::Result<Vec<String>>;
    /// A key that does not exist is no error.
    fn delete(&self, keys: &[String]) -> io::Result<()>;
    fn delete_below(&self, prefix: &str) -> io::Result<()>;
    /// The writer of a new growing file.
    fn append_to(&self, name: &str) -> io::Result<Box<dyn Appender>>;
    /// How many requests are worth having under way at once.
    fn width(&self) -> usize;
}
