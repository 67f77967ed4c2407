use std::sync::LazyLock;
use std::{fs, io};

use oarlock_types::{ProcessId, RunId};

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn new_run_id() -> io::Result<RunId> {
    Ok(RunId { created: jiff::Timestamp::now(), id: format!("{:012x}", getrandom::u64()? >> 16) })
}

pub fn new_secret() -> io::Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

/// For drivers, agents and commands, none of which forks.
pub fn this_process() -> &'static ProcessId {
    static THIS: LazyLock<ProcessId> = LazyLock::new(|| identify(std::process::id() as i32));
    &THIS
}

pub fn identify(pid: i32) -> ProcessId {
    ProcessId { space: pid_space(), pid, start_ticks: start_ticks(pid).unwrap_or_default() }
}

/// `None` where it cannot be known, as for a process on another machine.
pub fn is_alive(process: &ProcessId) -> Option<bool> {
    (process.space == this_process().space).then(|| start_ticks(process.pid) == Some(process.start_ticks))
}

fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {}", boot.trim(), namespace.display())
}

/// `None` for a zombie too.
fn start_ticks(pid: i32) -> Option<u64> {
    let fields = crate::activity::stat(pid);
    fields.get(19).filter(|_| fields[0] != "Z")?.parse().ok()
}

/// The name that `top` and `pgrep` see.
pub fn name_process(name: &std::ffi::CStr) {
    rustix::thread::set_name(name).ok();
}
