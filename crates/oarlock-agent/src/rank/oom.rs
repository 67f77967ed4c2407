//! Tells the kernel's out-of-memory kill from any other SIGKILL, by the cgroup's count of them.

use std::time::Duration;

use oarlock_os::memory;

/// A kill counts for one to two periods, which a large process may need to give its memory back.
pub(super) const PERIOD: Duration = Duration::from_secs(15);

pub(super) struct Kill {
    pub(super) limit: Option<u64>,
}

pub(super) struct Watch {
    older: u64,
    newer: u64,
}

impl Watch {
    pub(super) fn new() -> Self {
        let count = memory::oom_kills().unwrap_or_default();
        Self { older: count, newer: count }
    }

    pub(super) fn resample(&mut self) {
        (self.older, self.newer) = (self.newer, memory::oom_kills().unwrap_or(self.newer));
    }

    /// Whether the kernel has lately killed a process here for memory.
    pub(super) fn kill(&self) -> Option<Kill> {
        (memory::oom_kills()? > self.older).then(|| Kill { limit: memory::limit() })
    }
}
