//! Follows a job that the cluster has, through the store, and withdraws it when asked to.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use oarlock_backends::Schedulers;
use oarlock_backends::slurm::last_words;
use oarlock_os::off_loop;
use oarlock_store::{JobView, Run, Scheduler, Take};
use oarlock_types::{Event, Failure, FailureKind, KubernetesJob, Outcome, Queued, Signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::kubernetes::HURRY;
use super::{Cluster, Escort, Handed, Seat};
use crate::Error;
use crate::supervisor::Interrupt;
use crate::watcher::{Snapshot, Watcher};

/// How long a result waits for the job's last output.
const LAST_OUTPUT: Duration = Duration::from_secs(5);

pub(super) struct Withdrawal(Queued, Signal, oneshot::Sender<Result<(), String>>);

pub(crate) struct Followed {
    pub(crate) outcome: Outcome,
    pub(crate) take: Take,
    pub(crate) remark: Option<String>,
}

/// Looks often at first, and so that a result is late by about a hundredth of the wait for it.
pub(super) fn pause(waited: Duration) -> Duration {
    (waited / 100).clamp(Duration::from_millis(25), Duration::from_secs(2))
}

impl Cluster {
    /// `observe` is shown the job each time that it is read. `record` is given an end that nobody else has recorded.
    pub(crate) async fn follow(
        self: &Rc<Self>,
        Handed { seat, escort, told, interrupt }: Handed,
        (watcher, id, generation): (&Watcher, &str, u32),
        interrupts: &mut mpsc::UnboundedReceiver<Interrupt>,
        observe: impl Fn(&JobView),
        record: impl Fn(Event),
    ) -> Result<Followed, Error> {
        let (queued, steward) = match seat {
            Seat::Queue(queued) => (Some(queued), None),
            Seat::Child(child) => (None, Some(child)),
            Seat::Preview(_) => (None, None),
        };
        let take_in = |now: &Snapshot| {
            let job = now.job(id)?;
            Some((job.take_in(generation)?.clone(), job.remark.clone()))
        };
        let (ended_at, began) = (Cell::new(None), Instant::now());
        let mut ending = Box::pin(watcher.until_paced(began, pause, |now| {
            let job = now.job(id)?;
            observe(job);
            // A quota's refusal has another pod's name in it each time.
            let gist = |reason: &str| reason.split('"').step_by(2).collect::<String>();
            let reason =
                job.waiting.as_ref().filter(|reason| !reason.is_empty() && gist(reason) != *told.borrow());
            if let Some((reason, queued)) = reason.zip(queued.as_ref()) {
                self.live.say(format!("{} waits in {queued}: {reason}", job.task));
                told.replace(gist(reason));
            }
            let take = job.take_in(generation).filter(|take| take.outcome.is_some())?;
            ended_at.set(ended_at.get().or(Some(Instant::now())));
            let is_writing = take.is_recorded && take.is_seated() && ended_at.get()?.elapsed() < LAST_OUTPUT;
            take_in(now).filter(|_| !is_writing)
        }));
        let pid = steward.as_ref().map(|child| child.id() as i32);
        let mut exit = pin!(OptionFuture::from(steward.map(|mut child| off_loop(move || child.wait()))));
        let (mut withdrawals, mut cancelled, mut news) = (FuturesUnordered::new(), None, interrupt);
        let mut found = None;
        while found.is_none() || !withdrawals.is_empty() {
            let signal = match (news.take(), cancelled) {
                (Some(Interrupt::Signal(Signal::INT)), Some(_)) => Some(Signal::INT),
                (Some(Interrupt::Signal(signal)), None) => cancelled.replace(signal).or(Some(Signal::USR2)),
                (Some(Interrupt::Abandon), None) => cancelled.replace(Signal::TERM).or(Some(Signal::USR2)),
                _ => None,
            };
            signal.zip(pid).inspect(|(signal, pid)| _ = oarlock_os::send_signal(*pid, *signal));
            let withdraw = |(signal, job)| {
                self.clone().withdraw(job, signal, (watcher.run.clone(), generation, id.into()))
            };
            withdrawals.extend(signal.zip(queued.clone()).map(withdraw));
            tokio::select! {
                ended = &mut ending, if found.is_none() => found = Some(ended?),
                Some(withdrawn) = withdrawals.next() => {
                    withdrawn.unwrap_or_else(|error| self.live.say(format!("a job may still be in the queue: {error}")));
                    break;
                }
                Some(_) = &mut exit, if pid.is_some() => break,
                Some(interrupt) = interrupts.recv() => news = Some(interrupt),
            }
        }
        // It may be in the middle of a reading, for which all of the run's jobs would wait.
        drop(ending);
        let (take, remark) = match found {
            Some(found) => found,
            None => take_in(&*watcher.read(Instant::now()).await?).unwrap_or_default(),
        };
        let errors = match &escort {
            Escort::Batch(batch) => batch.script.with_extension("err"),
            Escort::Pods(_) => Default::default(),
        };
        let (outcome, remark) = match (take.outcome.clone(), cancelled) {
            (Some(Outcome::Cancelled { .. }) | None, Some(signal)) => (Outcome::Cancelled { signal }, None),
            (_, Some(signal)) if !take.is_recorded => (Outcome::Cancelled { signal }, None),
            (Some(outcome), _) if take.is_recorded || pid.is_none() => (outcome, remark),
            _ => {
                let detail = last_words(&errors, 0);
                let failure =
                    Failure::new(FailureKind::Startup, "its script ended before Oarlock had an outcome");
                (Outcome::Failed { attempt: None, failure: Failure { detail, ..failure } }, None)
            }
        };
        if !take.is_recorded {
            remark.iter().for_each(|remark| record(Event::Ousted { remark: remark.clone() }));
            record(Event::Ended { outcome: outcome.clone() });
        }
        match escort {
            Escort::Batch(batch) => batch.job_ended().await,
            Escort::Pods(lease) => _ = OptionFuture::from(lease.map(|lease| lease.end())).await,
        }
        Ok(Followed { outcome, take, remark })
    }

    /// All jobs that are stopped at one moment go with one `scancel`.
    async fn withdraw(
        self: Rc<Self>,
        job: Queued,
        signal: Signal,
        (run, generation, id): (Run, u32, String),
    ) -> Result<(), String> {
        if let Queued::Kubernetes(KubernetesJob { name, .. }) = job.clone() {
            // A pod gets SIGTERM for an eviction too, and learns the difference from the store.
            let ask = move || match signal {
                Signal::INT => run.pods(&name).put_bytes(HURRY, b""),
                _ => run.ask_to_cancel(generation, &id),
            };
            off_loop(ask).await.ok();
        }
        let (reply, answer) = oneshot::channel();
        self.withdrawals.borrow_mut().push(Withdrawal(job, signal, reply));
        if self.withdrawals.borrow().len() == 1 {
            tokio::task::spawn_local(async move {
                tokio::time::sleep(Duration::from_millis(20)).await;
                let all = self.withdrawals.take();
                let signal =
                    if all.iter().all(|each| each.1 == Signal::INT) { Signal::INT } else { Signal::USR2 };
                let jobs: Vec<_> = all.iter().map(|each| each.0.clone()).collect();
                let withdrawn = off_loop(move || Schedulers.withdraw(&jobs, signal))
                    .await
                    .map_err(|error| error.to_string());
                all.into_iter().for_each(|each| drop(each.2.send(withdrawn.clone())));
            });
        }
        answer.await.unwrap_or(Ok(()))
    }
}
