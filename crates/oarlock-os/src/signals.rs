use std::io;
use std::sync::atomic::{AtomicI32, AtomicI64, Ordering};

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

static AGENT: AtomicI32 = AtomicI32::new(0);
static RANK: AtomicI32 = AtomicI32::new(0);

extern "C" fn pass_on(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let agent = AGENT.load(Ordering::Relaxed);
    // SAFETY: the kernel passes a valid `info`, and these calls are async-signal-safe.
    unsafe {
        let is_warning = (*info).si_pid() != agent && libc::getpid() == RANK.load(Ordering::Relaxed);
        if !is_warning || libc::kill(agent, libc::SIGUSR1) != 0 {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

/// In a rank: has this signal warn its agent of a preemption. From the agent, or in a fork, it kills as before.
/// A handler in Python would not run while the rank waits in a collective.
pub fn pass_warnings_on(signal: Signal, agent: i32) {
    AGENT.store(agent, Ordering::Relaxed);
    RANK.store(rustix::process::getpid().as_raw_pid(), Ordering::Relaxed);
    // SAFETY: all zeroes is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (pass_on as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
        libc::sigaction(signal.0, &action, std::ptr::null_mut());
    }
}

/// The second at which SIGCONT or SIGTERM last came.
static OMEN: AtomicI64 = AtomicI64::new(i64::MIN);

fn seconds() -> i64 {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_sec
}

/// For `had_omen`. It is noted in the handler itself, so before anything that the event loop learns later.
pub fn heed_omens() -> io::Result<()> {
    [Signal::CONT, Signal::TERM].into_iter().try_for_each(|signal| {
        // SAFETY: reading the clock and an atomic store are async-signal-safe.
        unsafe { signal_hook_registry::register(signal.0, || OMEN.store(seconds(), Ordering::Relaxed)) }
            .map(drop)
    })
}

/// Slurm ends a job by sending all its processes SIGCONT, and only then SIGTERM. One of them has just come.
pub fn had_omen() -> bool {
    OMEN.load(Ordering::Relaxed) >= seconds() - 5
}
