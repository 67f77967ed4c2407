//! Owns every descendant of this process. As a subreaper it inherits each orphan, however the
//! orphan detached itself, so killing children until none is left ends the whole tree.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, fs, io};

use oarlock_types::Signal;
use rustix::process::{self, Pid, Resource, Rlimit, WaitId, WaitIdOptions, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use crate::send_signal;

/// Helpers that remove their clients' shared memory once the clients are gone, and then exit.
const JANITORS: [&str; 3] =
    ["multiprocessing.resource_tracker", "loky.backend.resource_tracker", "torch_shm_manager"];
const JANITOR_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Status(i32),
    Signal(Signal),
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(signal) => write!(f, "was killed by {signal}"),
        }
    }
}

#[derive(Clone)]
pub struct Child {
    pub pid: i32,
    exit: watch::Receiver<Option<Exit>>,
}

impl Child {
    pub async fn wait(&self) -> Exit {
        let exit = self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit);
        exit.unwrap_or(Exit::Signal(Signal::KILL))
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    /// Signals its process group, or the child alone while it has not made one.
    pub fn signal_group(&self, signal: Signal) {
        if self.is_running() && !send_signal(-self.pid, signal) {
            send_signal(self.pid, signal);
        }
    }

    pub fn kill(&self) {
        if self.is_running() {
            send_signal(self.pid, Signal::KILL);
        }
    }
}

pub struct Children {
    watched: RefCell<HashMap<i32, watch::Sender<Option<Exit>>>>,
    reaped: Notify,
    /// Children from before this program took the process over, as after `server & exec oarlock ...`.
    foreign: Vec<Pid>,
    open_files: Rlimit,
}

impl Children {
    /// There is one for each process, since it reaps every child.
    pub fn adopt_all() -> io::Result<Rc<Self>> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let mut exits = signal(SignalKind::child())?;
        let open_files = process::getrlimit(Resource::Nofile);
        // Each rank costs descriptors here, and the usual soft limit is only 1,024.
        process::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files }).ok();
        let (watched, reaped) = Default::default();
        let children = Rc::new(Self { watched, reaped, foreign: list(), open_files });
        let reaper = children.clone();
        tokio::task::spawn_local(async move {
            while exits.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(children)
    }

    fn reap(&self) {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            let exit = match status.terminating_signal() {
                Some(signal) => Exit::Signal(Signal(signal)),
                None => Exit::Status(status.exit_status().unwrap_or_default()),
            };
            if let Some(watcher) = self.watched.borrow_mut().remove(&pid.as_raw_pid()) {
                watcher.send_replace(Some(exit));
            }
        }
        self.reaped.notify_waiters();
    }

    /// Starts a child in a session of its own, out of reach of the terminal's signals.
    pub fn spawn(&self, command: &mut Command) -> io::Result<(Child, std::process::Child)> {
        let open_files = self.open_files;
        // SAFETY: these three calls are async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                process::setsid()?;
                // Undo what this process, and the Python that it runs in, set for themselves.
                libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
                Ok(process::setrlimit(Resource::Nofile, open_files)?)
            })
        };
        let child = command.spawn()?;
        Ok((self.watch(child.id() as i32), child))
    }

    /// Watches a process that is a child, or is about to become one as an orphan.
    pub fn watch(&self, pid: i32) -> Child {
        let (watcher, exit) = watch::channel(None);
        if send_signal(pid, Signal(0)) {
            self.watched.borrow_mut().insert(pid, watcher);
        } else {
            watcher.send_replace(Some(Exit::Signal(Signal::KILL)));
        }
        Child { pid, exit }
    }

    /// Kills every descendant outside the sessions that `keep` accepts, and waits until they are
    /// gone. Janitors are left to finish.
    pub async fn sweep(&self, keep: impl Fn(i32) -> bool) {
        let kept = |pid| process::getsid(Some(pid)).is_ok_and(|session| keep(session.as_raw_pid()));
        self.kill_while(|pid| !kept(pid) && !is_janitor(pid)).await;
    }

    /// Ends every descendant.
    pub async fn sweep_all(&self) {
        self.sweep(|_| false).await;
        let deadline = Instant::now() + JANITOR_PATIENCE;
        while self.own().next().is_some() && timeout_at(deadline, self.reaped.notified()).await.is_ok() {}
        self.kill_while(|_| true).await;
    }

    fn own(&self) -> impl Iterator<Item = Pid> {
        list().into_iter().filter(|pid| !self.foreign.contains(pid))
    }

    async fn kill_while(&self, doomed: impl Fn(Pid) -> bool) {
        // A child that we may not signal, such as one run by sudo, is not waited for.
        while self.own().filter(|pid| doomed(*pid) && send_signal(pid.as_raw_pid(), Signal::KILL)).count() > 0
        {
            self.reaped.notified().await;
        }
    }
}

/// This process's children.
fn list() -> Vec<Pid> {
    if let Ok(children) = fs::read_to_string("/proc/thread-self/children") {
        return children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect();
    }
    // Not every kernel has that file. Asking to wait for each process is far cheaper than reading its parent.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if process::waitid(WaitId::All, peek).is_err() {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|pid| process::waitid(WaitId::Pid(*pid), peek).is_ok())
        .collect()
}

fn is_janitor(pid: Pid) -> bool {
    let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    JANITORS.iter().any(|name| command.contains(name))
}
