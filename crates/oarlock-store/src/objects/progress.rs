//! How far the transfers to and from S3 have come.

use std::sync::atomic::{AtomicU64, Ordering};

/// The bytes that this process has set out to move to or from S3, and those that it has moved.
#[derive(Default)]
pub struct Progress {
    total: AtomicU64,
    done: AtomicU64,
}

impl Progress {
    pub fn get(&self) -> (u64, u64) {
        (self.done.load(Ordering::Relaxed), self.total.load(Ordering::Relaxed))
    }

    pub(super) fn begin(&self, bytes: u64) -> Transfer<'_> {
        self.total.fetch_add(bytes, Ordering::Relaxed);
        Transfer { progress: self, left: bytes }
    }
}

pub(super) struct Transfer<'a> {
    progress: &'a Progress,
    left: u64,
}

impl Transfer<'_> {
    pub(super) fn advance(&mut self, bytes: u64) {
        let bytes = bytes.min(self.left);
        self.left -= bytes;
        self.progress.done.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.advance(self.left);
    }
}
