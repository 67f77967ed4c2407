//! The memory that this process's cgroup allows, and its count of out-of-memory kills.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub fn oom_kills() -> Option<u64> {
    SOURCE.count()
}

pub fn limit() -> Option<u64> {
    SOURCE.limit()
}

/// The machine's memory, or the cgroup's limit if that is lower.
pub fn total() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram * u64::from(machine.mem_unit)).min(limit().unwrap_or(u64::MAX))
}

/// What can still be taken without the kernel killing anyone for it.
pub fn available() -> u64 {
    let machine = figure("/proc/meminfo".as_ref(), "MemAvailable:").map_or(u64::MAX, |kib| kib << 10);
    let room = |limit: &PathBuf| {
        let limit_bytes: u64 = fs::read_to_string(limit).ok()?.trim().parse().ok()?;
        let names = ["anon ", "shmem ", "total_rss ", "total_shmem "];
        let used = names.map(|name| figure(&limit.with_file_name("memory.stat"), name).unwrap_or_default());
        // Version 1 has `shmem` too, without the cgroups below.
        Some(limit_bytes.saturating_sub((used[0] + used[1]).max(used[2] + used[3])))
    };
    SOURCE.limits.iter().filter_map(room).fold(machine, u64::min)
}

/// A process's own, without its children's.
pub fn resident(pid: i32) -> Option<u64> {
    figure(format!("/proc/{pid}/status").as_ref(), "VmRSS:").map(|kib| kib << 10)
}

fn figure(file: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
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
        figure(&self.counter, "oom_kill ")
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
