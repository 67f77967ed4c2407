//! All that can ask a node to stop: its driver, a signal, and `oarlock cancel`.

use std::io;
use std::time::Duration;

use oarlock_os::{Receiver, off_loop};
use oarlock_store::Run;
use oarlock_types::{Control, JobSpec, Signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

/// The grace period once the submitter has been killed, since nobody is left to wait for.
const ORPHAN_GRACE: Duration = Duration::from_secs(2);

pub(crate) enum Request {
    /// The signal for the ranks, and how long they have.
    Stop(Signal, Duration),
    /// Of a preemption.
    Warn,
    /// Slurm has sent SIGTERM, to the ranks too. Only the steward can learn whether the job is to go on.
    Evicted,
    /// Its pod is being deleted, which the ranks have not heard.
    Evicting,
    /// The driver has died, and the job does not depend on it.
    CarryOn,
}

pub(crate) struct Requests {
    /// `None` once the driver has died.
    control: Option<Receiver<Control>>,
    signals: mpsc::UnboundedReceiver<Signal>,
    cancellation: JoinSet<()>,
    /// `oarlock cancel` has asked, which is meant for all nodes.
    pub(crate) is_cancelled: bool,
}

impl Requests {
    pub(crate) fn new(control: Receiver<Control>, signals: &[Signal]) -> io::Result<Self> {
        if signals.contains(&Signal::TERM) {
            oarlock_os::heed_omens()?;
        }
        Ok(Self {
            control: Some(control),
            signals: oarlock_os::signals(&Signal::with_warning(signals))?,
            cancellation: JoinSet::new(),
            is_cancelled: false,
        })
    }

    pub(crate) fn has_driver(&self) -> bool {
        self.control.is_some()
    }

    /// Between jobs. `None` if the agent is to exit.
    pub(crate) async fn next_work(&mut self) -> Option<Control> {
        (self.cancellation, self.is_cancelled) = Default::default();
        let work = tokio::select! {
            work = self.control.as_mut()?.next() => work,
            Some(signal) = self.signals.recv() => return (signal == Signal::USR1).then_some(Control::Warn),
        };
        self.control.take_if(|_| work.is_none());
        work.filter(|work| !matches!(work, Control::Dismiss))
    }

    /// For a job that no driver watches over.
    pub(crate) fn watch_for_cancellation(&mut self, run: Run, generation: u32, job: String) {
        self.cancellation.spawn_local(async move {
            loop {
                tokio::time::sleep(run.store.poll_interval()).await;
                let run = run.clone();
                if off_loop(move || run.cancellations())
                    .await
                    .is_ok_and(|asked| asked.cover(generation, &job))
                {
                    return;
                }
            }
        });
    }

    pub(crate) async fn next(&mut self, job: &JobSpec) -> Request {
        let grace = job.policy.grace;
        let control = async {
            match &mut self.control {
                Some(control) => control.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Some(signal) = self.signals.recv() => {
                if job.policy.stint.is_some() && signal == Signal::TERM {
                    Request::Evicted
                } else if job.stop_signals.contains(&signal) {
                    Request::Stop(signal, grace)
                } else {
                    Request::Warn
                }
            }
            Some(_) = self.cancellation.join_next() => {
                self.is_cancelled = true;
                Request::Stop(Signal::TERM, grace)
            }
            request = control => {
                self.control.take_if(|_| request.is_none());
                match request {
                    Some(Control::Stop(signal)) => Request::Stop(signal, grace),
                    Some(Control::Warn) => Request::Warn,
                    Some(Control::Evict) => Request::Evicting,
                    Some(Control::Kill) => Request::Stop(Signal::TERM, Duration::ZERO),
                    None if job.call().is_some_and(|call| !call.tethered) => Request::CarryOn,
                    _ => Request::Stop(Signal::TERM, ORPHAN_GRACE.min(grace)),
                }
            }
        }
    }
}
