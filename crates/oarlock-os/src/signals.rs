use std::io;

use oarlock_types::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

/// Turns these signals into messages. One that is ignored stays so, as `nohup` intends.
pub fn signals(wanted: &[Signal]) -> io::Result<mpsc::UnboundedReceiver<Signal>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    for &which in wanted.iter().filter(|which| **which != Signal::HUP || !is_ignored(**which)) {
        let mut stream = signal(SignalKind::from_raw(which.0))?;
        let sender = sender.clone();
        tokio::task::spawn_local(async move {
            while stream.recv().await.is_some() && sender.send(which).is_ok() {}
        });
    }
    Ok(receiver)
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.0, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// A negative `pid` names a process group. Returns whether there was anyone to signal.
pub fn send_signal(pid: i32, signal: Signal) -> bool {
    // SAFETY: `kill` takes no pointers.
    unsafe { libc::kill(pid, signal.0) == 0 }
}

/// The command runs inside Python, whose handler for SIGINT would only set a flag that nobody reads.
pub fn take_over_from_python() {
    // SAFETY: the default action needs no handler.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
}
