//! What another process is doing, as far as the kernel tells.

use std::fs;

use oarlock_types::Signal;

/// The fields of `/proc/PID/stat` from the third on.
pub(crate) fn stat(pid: i32) -> Vec<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    text.rsplit_once(") ").map_or("", |(_, rest)| rest).split(' ').map(String::from).collect()
}

pub fn is_stopped(pid: i32) -> bool {
    stat(pid).first().is_some_and(|state| state.eq_ignore_ascii_case("t"))
}

/// Of a child's main thread.
pub fn waits_for_thread(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/syscall"))
        .is_ok_and(|call| call.starts_with(&format!("{} ", libc::SYS_futex)))
}

/// The CPU time of a process and its descendants.
pub fn cpu_ticks(pid: i32) -> u64 {
    let own: u64 = stat(pid).iter().skip(11).take(4).filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    own + descendants_cpu_ticks(pid)
}

pub fn descendants_cpu_ticks(pid: i32) -> u64 {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    children.split_whitespace().filter_map(|child| child.parse().ok()).map(cpu_ticks).sum()
}

/// Changes whenever a child's main thread reads or writes.
pub fn io_mark(pid: i32) -> String {
    let counts = fs::read_to_string(format!("/proc/{pid}/task/{pid}/io")).unwrap_or_default();
    counts.lines().filter(|line| line.starts_with("sysc")).collect()
}

pub fn has_handler(pid: i32, signal: Signal) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let caught =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    caught.unwrap_or_default() >> (signal.0 - 1) & 1 == 1
}
