//! Tells the kernel's out-of-memory kill from any other SIGKILL, by the cgroup's count of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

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
        let count = SOURCE.count().unwrap_or_default();
        Self { older: count, newer: count }
    }

    pub(super) fn resample(&mut self) {
        (self.older, self.newer) = (self.newer, SOURCE.count().unwrap_or(self.newer));
    }

    /// Whether the kernel has lately killed a process here for memory.
    pub(super) fn kill(&self) -> Option<Kill> {
        (SOURCE.count()? > self.older).then(|| Kill { limit: SOURCE.limit() })
    }
}

static SOURCE: LazyLock<Source> = LazyLock::new(|| {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Source::find(&cgroups, Path::new("/sys/fs/cgroup"))
});

struct Source {
    counter: PathBuf,
    limits: Vec<PathBuf>,
}

impl Source {
    fn find(cgroups: &str, mount: &Path) -> Self {
        let versions = [
            ("memory", mount.join("memory"), "memory.oom_control", "memory.limit_in_bytes"),
            ("", mount.into(), "memory.events", "memory.max"),
        ];
        let found = versions.iter().find_map(|(controller, root, counter, limit)| {
            let path = cgroups.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == *controller).then_some(path)
            })?;
            // A container may see only its own part of the tree, and a leaf may have no controller.
            let dirs: Vec<_> =
                Path::new(path.trim_start_matches('/')).ancestors().map(|dir| root.join(dir)).collect();
            let counter = dirs.iter().map(|dir| dir.join(counter)).find(|file| file.exists())?;
            Some(Self { counter, limits: dirs.iter().map(|dir| dir.join(limit)).collect() })
        });
        found.unwrap_or(Self { counter: "/proc/vmstat".into(), limits: Vec::new() })
    }

    fn count(&self) -> Option<u64> {
        fs::read_to_string(&self.counter)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }

    fn limit(&self) -> Option<u64> {
        let limits = self.limits.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
        // Version 1 writes "no limit" as a number near 2^63.
        limits.filter(|bytes| *bytes < 1 << 60).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_2_leaf_takes_its_count_and_limit_from_above() {
        let mount = tempfile::tempdir().unwrap();
        fs::create_dir_all(mount.path().join("job/step/task")).unwrap();
        for (file, text) in [
            ("job/memory.max", "1024\n"),
            ("job/memory.events", "oom_kill 9\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.events", "oom 7\noom_kill 2\noom_group_kill 0\n"),
        ] {
            fs::write(mount.path().join(file), text).unwrap();
        }
        let source = Source::find("0::/job/step/task\n", mount.path());
        assert_eq!((source.count(), source.limit()), (Some(2), Some(1024)));
    }
}
