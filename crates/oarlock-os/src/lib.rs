//! The Linux underneath drivers and agents: children, signals, sockets and devices.

mod activity;
mod children;
pub mod gpus;
mod identity;
mod link;
pub mod memory;
mod scratch;
mod signals;

use std::io;

pub use activity::{cpu_ticks, descendants_cpu_ticks, has_handler, io_mark, is_stopped, waits_for_thread};
pub use children::{Child, Children, Exit};
pub use identity::{hostname, identify, is_alive, name_process, new_run_id, new_secret, this_process};
pub use link::{Receiver, Sender, inherit, inherited, link, send_fds, unix_stream};
pub use scratch::Scratch;
pub use signals::{had_omen, heed_omens, pass_warnings_on, send_signal, signals, take_over_from_python};

/// Runs an event loop on this thread. Children must be started from it: they die with it.
pub fn block_on<T>(main: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, main);
    // A name look-up may still be blocked, and nobody wants its answer.
    runtime.shutdown_background();
    Ok(result)
}

/// A file with no path, which goes when its last descriptor is closed.
pub fn memory_file(name: &str) -> io::Result<std::fs::File> {
    Ok(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// Sleeps until `deadline`, or for ever if there is none.
pub async fn sleep_until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Runs blocking work off the event loop.
pub async fn off_loop<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Lets go of standard output and error, so that whoever reads them sees their end.
pub fn fall_silent() -> io::Result<()> {
    let nowhere = std::fs::File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&nowhere)?;
    Ok(rustix::stdio::dup2_stderr(&nowhere)?)
}

/// Forks a copy that is orphaned at once, and returns whether this is the copy. The process in between does
/// nothing else, so it copies no page.
///
/// # Safety
/// As for `fork`: the copy has none of the other threads.
pub unsafe fn fork_orphan() -> io::Result<bool> {
    // SAFETY: the caller vouches for the fork, and `waitpid` may be given no status.
    unsafe {
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 if libc::fork() == 0 => Ok(true),
            0 => libc::_exit(0),
            middle => {
                while libc::waitpid(middle, std::ptr::null_mut(), 0) == -1
                    && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
                {}
                Ok(false)
            }
        }
    }
}

/// Ends the process with no destructor run. What C code has written is flushed.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: a null stream stands for all streams, and `_exit` takes no pointer.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}

/// How this user's other processes can open a file that has no name, while it is open here.
pub fn path_for_others(file: &impl std::os::fd::AsRawFd) -> std::path::PathBuf {
    // `/proc` may belong to another PID namespace than this process's number does.
    let own = std::fs::read_link("/proc/self").unwrap_or_default();
    format!("/proc/{}/fd/{}", own.display(), file.as_raw_fd()).into()
}

/// The CPUs that this process may run on.
pub fn cpus() -> io::Result<u32> {
    Ok(rustix::thread::sched_getaffinity(None)?.count())
}

/// An environment variable. One that is empty counts as unset.
pub fn variable_os(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// The same, if it is UTF-8.
pub fn variable(name: &str) -> Option<String> {
    variable_os(name)?.into_string().ok()
}
