//! What comes while the `srun` of one stint runs.

use std::time::Duration;

use oarlock_os::sleep_until;
use oarlock_types::Signal;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use crate::cluster::posting::Word;
use crate::steward::crew::Crew;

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

/// Returns when it has ended, or Slurm is about to kill it. `cancellation` ends if the store has a request.
pub(super) async fn watch(
    srun: &Crew,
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
            () = srun.ended() => return heard,
            () = sleep_until(leave_at), if !heard.cancel => return heard,
            () = &mut cancellation, if !heard.cancel => Signal::USR2,
            () = tokio::time::sleep(REPEAT), if heard.warning && !heard.cancel => Signal::USR1,
            () = sleep_until(kill_at) => {
                // On this `srun` kills its step.
                oarlock_os::send_signal(srun.pid, Signal::TERM);
                kill_at = None;
                continue;
            }
        };
        match signal {
            Signal::USR1 => {
                heard.warning = true;
                srun.tell(Word::Warn);
            }
            Signal::TERM => {
                heard.term = true;
                srun.tell(Word::Warn);
                leave_at.get_or_insert(Instant::now() + BEFORE_THE_KILL);
            }
            _ => {
                heard.cancel = true;
                srun.tell(if signal == Signal::INT { Word::Kill } else { Word::Stop });
                kill_at.get_or_insert(Instant::now() + grace + SLACK);
            }
        }
    }
}
