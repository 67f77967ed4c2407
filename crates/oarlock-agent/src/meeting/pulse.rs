//! Heartbeats between a node and the coordinator, which find a dead machine, a cut cable and a stopped agent alike.

use oarlock_os::Receiver;
use oarlock_types::Policy;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const BEATS: u32 = 10;

pub(crate) struct Pulse {
    /// `None` within one process.
    beats: Option<Interval>,
    /// Counted in beats, so that a pause of this process or machine is not held against the peer.
    missed: u32,
}

impl Pulse {
    pub(crate) fn new(policy: &Policy, is_remote: bool) -> Self {
        let period = (policy.silence / BEATS).max(std::time::Duration::from_millis(10));
        let mut beats = is_remote.then(|| interval_at(Instant::now() + period, period));
        beats.iter_mut().for_each(|beats| beats.set_missed_tick_behavior(MissedTickBehavior::Delay));
        Self { beats, missed: 0 }
    }

    /// The next message, or `None` once the peer is gone or silent. Safe to cancel.
    pub(crate) async fn next<T: DeserializeOwned>(
        &mut self,
        messages: &mut Receiver<T>,
        beat: impl Fn(),
    ) -> Option<T> {
        let Some(beats) = &mut self.beats else { return messages.next().await };
        while self.missed <= BEATS {
            tokio::select! {
                message = messages.next() => {
                    self.missed = 0;
                    return message;
                }
                _ = beats.tick() => {
                    self.missed += 1;
                    beat();
                }
            }
        }
        None
    }
}
