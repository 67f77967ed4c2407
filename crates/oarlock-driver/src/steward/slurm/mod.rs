//! A Slurm job's batch script: it starts the nodes by `srun`, tells them what Slurm's signals mean, and starts
//! them again or requeues the job until that has an outcome.

mod duty;
mod srun;
mod workflow;

use std::ffi::OsString;
use std::time::Duration;

use oarlock_backends::slurm::{self, Fate, OwnJob, Verdict, last_words};
use oarlock_os::off_loop;
use oarlock_store::{Store, Take};
use oarlock_types::{Event, Failure, FailureKind, Location, Outcome, RunId, Signal, split_job_id, variables};
use tokio::sync::mpsc::UnboundedReceiver;

pub use self::duty::Duty;
use self::srun::Heard;
pub use self::workflow::drive;
use super::charge::Charge;
use super::crew::Crew;
use super::{history, say};
use crate::cluster::Posting;
use crate::cluster::posting::{Receipt, VERSION};
use crate::{Error, Launched};

const SIGNALS: [Signal; 5] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1, Signal::USR2];
/// `oarlock cancel` signals the steward too, wherever it has Slurm's commands.
const LOOK_FOR_CANCELLATION: Duration = Duration::from_secs(5);

pub struct Orders {
    pub location: Location,
    /// `None` where the user has submitted the script.
    pub run: Option<RunId>,
    /// The script runs in the user's own allocation, which is not ours to requeue.
    pub is_within: bool,
    pub idle_requeues: u32,
    pub each_node: Vec<OsString>,
}

struct Steward {
    orders: Orders,
    own: OwnJob,
    charge: Charge,
    signals: UnboundedReceiver<Signal>,
}

/// What follows a stint.
enum Sequel {
    /// With an outcome that is recorded.
    Over(Outcome),
    Again,
    Requeued,
}

fn own_job() -> Result<OwnJob, Error> {
    OwnJob::here().ok_or(Error::Refused("this script runs in a Slurm job; give it to sbatch".into()))
}

/// `None` if the job goes on after a requeue.
pub fn serve(orders: Orders, duty: Duty) -> Result<Option<Launched>, Error> {
    oarlock_os::block_on(async {
        let (signals, own) = (oarlock_os::signals(&SIGNALS)?, own_job()?);
        let location = Location { is_crowded: true, ..orders.location.clone() };
        let (theirs, is_within, run) = (own.clone(), orders.is_within, orders.run.clone());
        let charge = off_loop(move || {
            let store = if run.is_some() { Store::attach(location)? } else { Store::create(location)? };
            duty.charge(&store, &theirs, is_within, run)
        });
        let charge = charge.await?;
        let mut steward = Steward { orders, own, charge, signals };
        let outcome = match steward.see_through().await {
            Ok(outcome) => outcome,
            Err(error) => Some(steward.charge.end(Outcome::unable(&error))),
        };
        let Steward { charge, orders, .. } = steward;
        charge.close().await;
        let launched = outcome.map(|it| charge.launched(it));
        // Whoever submitted it through Oarlock gets the report there.
        Ok(launched.map(|it| Launched { report: it.report.filter(|_| orders.run.is_none()), ..it }))
    })?
}

impl Steward {
    fn exhausted(&self, past: &Take) -> Option<Outcome> {
        history::exhausted(past, &self.charge.policy, self.orders.idle_requeues)
    }

    async fn see_through(&mut self) -> Result<Option<Outcome>, Error> {
        // A job's first start reads no journal, since an array's would each read those of all the others.
        let mut past = Take::default();
        if self.own.restarts > 0 && !self.orders.is_within {
            past = self.charge.past().await?;
            if past.is_recorded {
                return Ok(past.outcome);
            } else if past.is_seated() {
                let id = &self.own.place.id;
                let failure = Fate::of_earlier(&self.own).failure(id).or(Fate::Requeued.failure(id));
                self.charge.depart(&past, past.term, past.attempts.last().map(|last| last.attempt), failure);
                past = self.charge.past().await?;
            }
            say(&OwnJob::mark(&self.own.place.id));
        }
        loop {
            if self.charge.is_cancelled().await {
                return Ok(Some(self.charge.end(Outcome::CANCELLED)));
            } else if let Some(outcome) = self.exhausted(&past) {
                return Ok(Some(self.charge.end(outcome)));
            }
            match self.stint(&past).await? {
                Sequel::Over(outcome) => return Ok(Some(outcome)),
                Sequel::Requeued => return Ok(None),
                Sequel::Again => past = self.charge.past().await?,
            }
        }
    }

    fn posting(&self, past: &Take) -> Result<Posting, Error> {
        let (Charge { run, generation, job, prefix, .. }, (work, terms)) =
            (&self.charge, self.charge.next(past)?);
        Ok(Posting {
            work,
            version: VERSION.into(),
            terms,
            location: (*run.store.location).clone(),
            prefix: prefix.clone(),
            pod: None,
            receipt: run.batch_directory(*generation).join(format!("{}.outcome", split_job_id(job).1)),
        })
    }

    async fn stint(&mut self, past: &Take) -> Result<Sequel, Error> {
        let (posting, offset) =
            (self.posting(past)?, self.own.place.errors.metadata().map_or(0, |about| about.len()));
        let own_job = (!self.orders.is_within).then_some((variables::OWN_JOB, &*self.own.place.id));
        let srun = Crew::start(&self.orders.each_node, &posting, own_job)?;
        let cancellation = async {
            tokio::time::sleep(LOOK_FOR_CANCELLATION).await;
            while !self.charge.is_cancelled().await {
                tokio::time::sleep(LOOK_FOR_CANCELLATION).await;
            }
        };
        let heard = srun::watch(&srun, &mut self.signals, self.charge.policy.grace, cancellation).await;
        let sequel = match Receipt::read(&posting.receipt) {
            Some(Receipt::Final(outcome)) => Sequel::Over(outcome),
            _ if heard.cancel => Sequel::Over(self.charge.end(Outcome::CANCELLED)),
            _ => self.judge(&srun, &posting, heard, offset).await?,
        };
        srun.ended().await;
        std::fs::remove_file(&posting.receipt).ok();
        if matches!(sequel, Sequel::Over(_)) {
            self.charge.depart_for_good();
        }
        Ok(sequel)
    }

    /// Of a stint whose nodes have left no outcome.
    async fn judge(
        &self,
        srun: &Crew,
        posting: &Posting,
        heard: Heard,
        offset: u64,
    ) -> Result<Sequel, Error> {
        let (own, id) = (self.own.clone(), &self.own.place.id);
        let Verdict { fate, is_requeued, is_running } = off_loop(move || own.verdict(offset)).await;
        let past = self.charge.past().await?;
        if let Some(outcome) = past.outcome.clone().filter(|_| past.is_recorded) {
            return Ok(Sequel::Over(outcome));
        }
        let last = past.attempts.last().filter(|last| last.attempt >= posting.terms.first_attempt);
        let failure = match (fate, last) {
            (None | Some(Fate::OutOfMemory(_)), _) if heard.warning && is_running => {
                Fate::TimeLimit.failure(id)
            }
            (Some(fate), _) => fate.failure(id),
            (None, _) if heard.term => Fate::Preempted.failure(id),
            (None, Some(last)) => last
                .failure
                .clone()
                .or(Some(Failure::new(FailureKind::NodeLost, "the first node's agent died"))),
            (None, None) => {
                let detail = last_words(&self.own.place.errors, offset);
                let failure =
                    Failure::new(FailureKind::Startup, format!("the nodes of Slurm job {id} did not start"));
                return Ok(Sequel::Over(
                    self.charge
                        .end(Outcome::Failed { attempt: None, failure: Failure { detail, ..failure } }),
                ));
            }
        };
        let Some(failure) = failure else {
            if !self.charge.is_cancelled().await {
                let released = || format!("the allocation of Slurm job {id} was released or cancelled");
                self.charge.record(Event::Ousted {
                    remark: if self.orders.is_within { released() } else { Fate::remark(id) },
                });
            }
            // Its last checkpoint comes before its end.
            srun.ended().await;
            return Ok(Sequel::Over(self.charge.end(Outcome::CANCELLED)));
        };
        let attempt = last.map(|last| last.attempt);
        self.charge.depart(&past, posting.terms.stint.number, attempt, Some(failure.clone()));
        let has_nodes = is_running && !heard.term;
        let is_evicted = matches!(failure.kind, FailureKind::Timeout | FailureKind::Preempted);
        let stranded = (self.orders.is_within && !has_nodes)
            .then(|| Outcome::Failed { attempt, failure: failure.clone() });
        if let Some(outcome) = self.exhausted(&self.charge.past().await?).or(stranded) {
            if is_requeued && !self.orders.is_within {
                slurm::cancel(id).ok();
            }
            return Ok(Sequel::Over(self.charge.end(outcome)));
        }
        let is_in_place = has_nodes && (self.orders.is_within || !is_evicted);
        let sequel = if is_in_place { "restarting on the same nodes" } else { "it goes back into the queue" };
        say(&format!("oarlock: {}{}; {sequel}", self.charge.prefix, failure.message));
        if is_in_place {
            return Ok(Sequel::Again);
        }
        Ok(match if is_requeued { Ok(()) } else { requeue(&self.own).await } {
            Ok(()) => Sequel::Requeued,
            Err(error) => {
                let message = format!("{}, and could not be requeued: {error}", failure.message);
                Sequel::Over(
                    self.charge.end(Outcome::Failed { attempt, failure: Failure { message, ..failure } }),
                )
            }
        })
    }
}

async fn requeue(own: &OwnJob) -> std::io::Result<()> {
    let own = own.clone();
    // Slurm's SIGTERM may reach `scontrol` before its answer does.
    off_loop(move || {
        slurm::requeue(&own.place.id)
            .or_else(|error| if own.verdict(u64::MAX >> 1).is_requeued { Ok(()) } else { Err(error) })
    })
    .await
}
