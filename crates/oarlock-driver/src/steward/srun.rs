//! The `srun` of one stint, and what comes while it runs.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use oarlock_os::{off_loop, sleep_until};
use oarlock_types::Signal;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::cluster::Posting;
use crate::cluster::posting::Word;

/// A warning is repeated, since a node passes it over until its ranks can save.
const REPEAT: Duration = Duration::from_secs(1);
/// After SIGTERM, Slurm's `KillWait` may leave the steward only seconds to do its own part.
const BEFORE_THE_KILL: Duration = Duration::from_millis(1500);
/// Beyond the grace period, how long nodes have to leave.
const SLACK: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Default)]
pub(super) struct Heard {
    pub(super) warning: bool,
    pub(super) term: bool,
    pub(super) cancel: bool,
}

pub(super) struct Srun {
    pid: i32,
    lines: mpsc::Sender<String>,
    /// Closes when it has exited.
    running: watch::Receiver<()>,
}

impl Srun {
    pub(super) fn start(
        words: &[OsString],
        posting: &Posting,
        variables: Option<(&str, &str)>,
    ) -> io::Result<Self> {
        let (program, args) = words.split_first().ok_or(io::Error::other("--each-node names no command"))?;
        let mut child = (Command::new(program).args(args).envs(variables).stdin(Stdio::piped()).spawn())
            .map_err(|error| io::Error::other(format!("{}: {error}", program.display())))?;
        let ((lines, queue), (exited, running)) = (mpsc::channel::<String>(), watch::channel(()));
        let (pid, input) = (child.id() as i32, child.stdin.take());
        std::thread::spawn(move || {
            input.map(|mut input| queue.iter().try_for_each(|line| writeln!(input, "{line}")))
        });
        tokio::task::spawn_local(off_loop(move || drop((child.wait(), exited))));
        lines.send(serde_json::to_string(posting)?).ok();
        Ok(Self { pid, lines, running })
    }

    fn tell(&self, word: Word) {
        self.lines.send(serde_json::json!(word).to_string()).ok();
    }

    pub(super) async fn ended(&self) {
        self.running.clone().changed().await.ok();
    }

    /// Returns when it has ended, or Slurm is about to kill it. `cancellation` ends if the store has a request.
    pub(super) async fn watch(
        &self,
        signals: &mut UnboundedReceiver<Signal>,
        grace: Duration,
        cancellation: impl Future<Output = ()>,
    ) -> Heard {
        let (mut heard, mut cancellation) = (Heard::default(), std::pin::pin!(cancellation));
        let (mut leave_at, mut kill_at) = (None, None);
        loop {
            let signal = tokio::select! {
                biased;
                Some(signal) = signals.recv() => signal,
                () = self.ended() => return heard,
                () = sleep_until(leave_at), if !heard.cancel => return heard,
                () = &mut cancellation, if !heard.cancel => Signal::USR2,
                () = tokio::time::sleep(REPEAT), if heard.warning && !heard.cancel => Signal::USR1,
                () = sleep_until(kill_at) => {
                    // On this `srun` kills its step.
                    oarlock_os::send_signal(self.pid, Signal::TERM);
                    kill_at = None;
                    continue;
                }
            };
            match signal {
                Signal::USR1 => {
                    heard.warning = true;
                    self.tell(Word::Warn);
                }
                Signal::TERM => {
                    heard.term = true;
                    self.tell(Word::Warn);
                    leave_at.get_or_insert(Instant::now() + BEFORE_THE_KILL);
                }
                _ => {
                    heard.cancel = true;
                    self.tell(if signal == Signal::INT { Word::Kill } else { Word::Stop });
                    kill_at.get_or_insert(Instant::now() + grace + SLACK);
                }
            }
        }
    }
}
