//! Puts a rank's end into words, and judges whether it only reflects the loss of a peer.

use oarlock_os::Exit;
use oarlock_types::lines::last_drawn;
use oarlock_types::{FailureKind, Fault, Signal};

use super::oom;
use crate::warm::Raised;

const LAST_LINES: usize = 10;
const LONGEST_DETAIL: usize = 16 << 10;
const TRACEBACK: &str = "Traceback (most recent call last):";

/// An error is the loss of a peer if it names one of these transports and one of their symptoms.
/// A plain `ConnectionResetError` is the user's own.
const TRANSPORTS: [&str; 6] = ["gloo", "nccl", "c10d", "tcpstore", "distnetworkerror", "diststoreerror"];
const SYMPTOMS: [&str; 12] = [
    "closed by peer",
    "reset by peer",
    "connection closed",
    "connection was likely closed",
    "connection refused",
    "broken pipe",
    "read error",
    "remote process exit",
    "ncclremoteerror",
    "timed out",
    "wait timeout",
    "operation timeout",
];

/// PyTorch's, TensorFlow's and JAX's own words for it.
const ALWAYS_A_PEER: [&str; 6] = [
    "failed to pass monitoredbarrier",
    "additional grpc error information",
    "collective ops is aborted",
    "cluster check alive failed",
    "psunavailableerror",
    "jax distributed service detected fatal errors",
];

fn lost_peer(error: &str) -> bool {
    let error = error.to_lowercase();
    let names = |words: &[&str]| words.iter().any(|word| error.contains(word));
    (names(&TRANSPORTS) && names(&SYMPTOMS)) || names(&ALWAYS_A_PEER)
}

pub(super) fn of_exception(raised: Raised, oom: Option<oom::Kill>) -> Fault {
    let mut fault = Fault {
        lost_peer: lost_peer(&raised.first_error),
        fatal: raised.fatal,
        detail: shortened(&raised.traceback),
        ..Fault::new(FailureKind::Exception, format!("raised {}", raised.name))
    };
    let across_workers =
        ["PerReplica", "create_per_worker_dataset"].iter().any(|word| raised.traceback.contains(word));
    if across_workers && raised.traceback.contains("/keras/src/") {
        fault.detail += "\n\nhint: Keras 3's fit does not work across workers. Write the loop yourself, or install \
            tf-keras and use tf.keras with TF_USE_LEGACY_KERAS=1 in the task's env.";
    }
    // How a DataLoader reports that its worker got SIGKILL.
    let lost_worker =
        ["killed by signal: Killed", "exited unexpectedly"].iter().any(|how| raised.traceback.contains(how));
    if let Some(kill) = oom.filter(|_| lost_worker) {
        fault.kind = FailureKind::Oom;
        fault.summary = format!("lost a worker process that {}", out_of_memory(&kill));
    }
    fault
}

/// `reports_exceptions` says that the rank would have told us of an uncaught exception itself.
pub(super) fn of_exit(
    exit: Exit,
    last_output: &[u8],
    reports_exceptions: bool,
    oom: Option<oom::Kill>,
) -> Fault {
    let lines: Vec<_> = last_output
        .split(|byte| *byte == b'\n')
        .map(|line| String::from_utf8_lossy(last_drawn(line)))
        .filter(|line| !line.starts_with("Extension modules:"))
        .collect();
    let text = lines.join("\n");
    let text = text.trim_end();
    let last_lines = |text: &str| {
        let start = text.rmatch_indices('\n').nth(LAST_LINES - 1).map_or(0, |(at, _)| at + 1);
        text[start..].trim_end().to_owned()
    };
    let labelled =
        |lines: String| if lines.is_empty() { lines } else { format!("Its last output:\n{lines}") };

    let (kind, summary, detail) = match (exit, oom) {
        // A shell passes its child's SIGKILL on as status 137.
        (Exit::Signal(Signal::KILL) | Exit::Status(137), Some(kill)) => {
            (FailureKind::Oom, out_of_memory(&kill), String::new())
        }
        (Exit::Signal(Signal::KILL | Signal::TERM), _) => {
            (FailureKind::Signal, exit.to_string(), String::new())
        }
        (Exit::Signal(_), _) => match text.rsplit_once("Fatal Python error: ") {
            Some((before, dump)) => {
                let detail =
                    format!("Fatal Python error: {dump}\n\n{}", labelled(last_lines(before.trim_end())));
                (FailureKind::Signal, exit.to_string(), detail)
            }
            None => (FailureKind::Signal, exit.to_string(), labelled(last_lines(text))),
        },
        (Exit::Status(status), _) => {
            match printed_exception(text).filter(|_| status == 1 && !reports_exceptions) {
                Some((name, traceback)) => (FailureKind::Exception, format!("raised {name}"), traceback),
                None => (FailureKind::Exit, exit.to_string(), labelled(last_lines(text))),
            }
        }
    };
    // NCCL's watchdog and Gloo's threads abort the process, and some scripts print the error and exit.
    let gave_up = matches!(exit, Exit::Status(_) | Exit::Signal(Signal::ABRT));
    let lost_peer = gave_up && detail.lines().any(lost_peer);
    Fault { lost_peer, detail: shortened(&detail), ..Fault::new(kind, summary) }
}

/// The name and traceback of the exception that Python printed last.
fn printed_exception(text: &str) -> Option<(String, String)> {
    let at = text.rfind(TRACEBACK)?;
    let line_start = text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    // PyTorch puts "[rank3]: " before each line.
    let prefix = &text[line_start..at];
    let lines: Vec<_> =
        text[line_start..].lines().map(|line| line.strip_prefix(prefix).unwrap_or(line)).collect();
    let error = lines.iter().skip(1).find(|line| !line.starts_with(' '))?;
    Some((error.split(':').next()?.rsplit('.').next()?.into(), lines.join("\n")))
}

fn out_of_memory(kill: &oom::Kill) -> String {
    let limit = kill.limit.map(|bytes| format!(" (the limit is {} MiB)", bytes >> 20)).unwrap_or_default();
    format!("was killed by the kernel for lack of memory{limit}")
}

/// Keeps both ends: the user's frames come first, and the error last.
fn shortened(text: &str) -> String {
    if text.len() <= LONGEST_DETAIL {
        return text.trim_end().into();
    }
    let [head, tail] =
        [LONGEST_DETAIL / 2, text.len() - LONGEST_DETAIL / 2].map(|at| text.floor_char_boundary(at));
    format!("{}\n[... the logs have the rest ...]\n{}", &text[..head], text[tail..].trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_lost_peer_from_an_error_of_ones_own() {
        for error in [
            "RuntimeError: [third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4",
            "DistBackendError: NCCL error in: NCCLUtils.cpp:77, remote process exited or there was a network error",
            "[PG ID 0] ProcessGroupNCCL.cpp:632] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)",
            "DistStoreError: wait timeout after 1000ms, keys: /default_pg/0//cpu//0/1",
        ] {
            assert!(lost_peer(error), "{error}");
        }
        for error in [
            "ConnectionResetError: [Errno 104] Connection reset by peer",
            "RuntimeError: DataLoader timed out after 5 seconds",
            "DistBackendError: NCCL error: ncclInvalidUsage: Duplicate GPU detected",
            "RuntimeError: ProcessGroupGloo::allreduce: unsupported device type meta",
        ] {
            assert!(!lost_peer(error), "{error}");
        }
    }

    #[test]
    fn an_abort_by_the_nccl_watchdog_is_a_symptom() {
        let output =
            b"what():  [Rank 1] Process group watchdog thread terminated with exception: NCCL error: \
            remote process exited\nFatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n";
        assert!(of_exit(Exit::Signal(Signal::ABRT), output, true, None).lost_peer);
        assert!(!of_exit(Exit::Signal(Signal::SEGV), output, true, None).lost_peer);
    }
}
