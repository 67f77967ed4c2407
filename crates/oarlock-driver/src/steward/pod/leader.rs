//! Pod 0: it begins each stint, and decides what follows one that has no outcome.

use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::Take;
use oarlock_types::{Event, Failure, FailureKind, Outcome, RunId};

use super::bulletins::Bulletin;
use super::{Exit, Pod};
use crate::Error;
use crate::cluster::Cargo;
use crate::cluster::posting::Receipt;
use crate::remarks::Remarks;
use crate::steward::charge::Charge;
use crate::steward::{history, say};

/// How long the job's end waits for the other pods' logs.
const LAST_LOGS: Duration = Duration::from_secs(3);
/// No time limit makes a job here go round in circles, and evictions are not its doing.
const IDLE_STINTS: u32 = u32::MAX;
/// This many evictions in a row for want of memory or disk on its node are its doing after all.
const MOST_CROWDED_OUT: usize = 5;

fn outgrown(past: &Take) -> Option<Outcome> {
    let is_pressure = |failure: &&Failure| failure.message.contains("low on resource");
    let mut latest =
        past.attempts.iter().rev().map_while(|attempt| attempt.failure.as_ref().filter(is_pressure));
    let detail =
        format!("That has happened {MOST_CROWDED_OUT} times in a row. Ask for what it needs in `resources`.");
    let failure = latest.clone().nth(MOST_CROWDED_OUT - 1).and(latest.next().cloned())?;
    Some(Outcome::Failed {
        attempt: past.attempts.last().map(|last| last.attempt),
        failure: Failure { detail, ..failure },
    })
}

impl Pod {
    /// `earlier` is the run of the stint that was posted last.
    async fn charge(&self, earlier: Option<RunId>) -> Result<Charge, Error> {
        let mut commission = match &self.parcel.cargo {
            Cargo::Task(commission) => (**commission).clone(),
            Cargo::Launch(args, spec) => {
                let job = (spec.name.clone(), spec.policy.clone());
                return Ok(Charge::of_launch(
                    self.run.clone(),
                    job,
                    args.clone(),
                    Some(self.sources()),
                    false,
                ));
            }
            Cargo::Drive => return Err(Error::Refused("a workflow's function has no nodes".into())),
        };
        if !self.orders.is_export {
            return Charge::of_task(self.run.clone(), commission, false);
        }
        let is_new = earlier.is_none();
        let run = self.run.store.run(earlier.map_or_else(oarlock_os::new_run_id, Ok)?);
        commission.adopt(&run.id)?;
        say(&format!("oarlock: this is run {}", run.id.id));
        let charge = off_loop(move || {
            run.claim_generation(0)?;
            Charge::of_task(run, commission, is_new)
        });
        let charge = charge.await?;
        // No scheduler of ours has it, so readers go by this journal's heartbeat.
        charge.record(Event::Watching);
        charge.journal.record(None, Event::Entrusted);
        Ok(charge)
    }

    pub(super) async fn lead(&mut self) -> Result<Exit, Error> {
        let exit = |has_succeeded| if has_succeeded { Exit::Done } else { Exit::Failed };
        let (mut number, earlier) = match self.bulletins.latest().await? {
            Some((_, Bulletin::Over { has_succeeded })) if !self.is_reused => {
                return Ok(exit(has_succeeded));
            }
            Some((number, Bulletin::Over { .. })) => (number + 1, None),
            Some((number, Bulletin::Stint { terms, .. })) => (number + 1, Some(terms.run)),
            None => (0, None),
        };
        let (is_replacement, charge) = (earlier.is_some(), self.charge(earlier).await?);
        let outcome = match self.see_through(&charge, &mut number, is_replacement).await {
            Err(error @ Error::Refused(_)) => Some(charge.end(Outcome::unable(&error))),
            outcome => outcome?,
        };
        let Some(outcome) = outcome else {
            charge.journal.close().await.ok();
            return Ok(Exit::Evicted);
        };
        charge.depart_for_good();
        charge.journal.stored().await.ok();
        let has_succeeded = matches!(outcome, Outcome::Succeeded { .. });
        self.bulletins.post(number, Bulletin::Over { has_succeeded }).await?;
        charge.close().await;
        charge.launched(outcome).report.iter().for_each(|report| say(&format!("error: {report}")));
        Ok(exit(has_succeeded))
    }

    /// `None` if another pod is to go on. `number` is that of the next bulletin.
    async fn see_through(
        &mut self,
        charge: &Charge,
        number: &mut u32,
        mut is_replacement: bool,
    ) -> Result<Option<Outcome>, Error> {
        let mut past = if is_replacement { charge.past().await? } else { Take::default() };
        loop {
            if past.is_recorded {
                return Ok(past.outcome);
            } else if charge.is_cancelled().await {
                return Ok(Some(charge.end(Outcome::CANCELLED)));
            }
            let mut cause = None;
            if past.is_seated() {
                let inquest =
                    self.inquest(&past, std::mem::take(&mut is_replacement), charge.policy.is_elastic());
                let Some(found) = self.unless_evicted(inquest).await else { return Ok(None) };
                charge.depart(&past, past.term, found.as_ref().map(|it| it.0), found.clone().map(|it| it.1));
                (past, cause) = (charge.past().await?, found);
            }
            if let Some(outcome) =
                history::exhausted(&past, &charge.policy, IDLE_STINTS).or_else(|| outgrown(&past))
            {
                return Ok(Some(charge.end(outcome)));
            } else if self.is_leaving {
                return Ok(None);
            }
            let ((work, mut terms), host) = (charge.next(&past)?, self.place.address.clone());
            terms.stint.number = *number;
            if !self
                .bulletins
                .post(*number, Bulletin::Stint { terms: terms.clone(), host: host.clone() })
                .await?
            {
                return Ok(None);
            }
            *number += 1;
            let remarks = Remarks::new(&charge.run, &charge.job);
            if let Some((attempt, failure)) = cause {
                let cost = match charge
                    .policy
                    .uses_retry(failure.kind, past.attempts.last().map_or(0, |it| it.nodes))
                {
                    true => format!(" (retry {} of {})", terms.stint.retries_used, charge.policy.retries),
                    false => ", which uses no retry".into(),
                };
                remarks.add(attempt, &format!("{}; restarting{cost}", failure.message));
            }
            let first_attempt = terms.first_attempt;
            let (receipt, heard) = self
                .stint((work, terms), host, (&charge.job, charge.generation), charge.prefix.clone())
                .await?;
            match receipt {
                _ if heard.later_bulletin => return Ok(None),
                Some(Receipt::Final(outcome)) => {
                    self.await_peers(*number - 1, &outcome).await;
                    return Ok(Some(outcome));
                }
                Some(Receipt::Error(error)) => return Err(Error::Refused(error)),
                Some(Receipt::Yielded) | None => past = charge.past().await?,
            }
            let has_begun = past.attempts.last().is_some_and(|last| last.attempt >= first_attempt);
            if receipt.is_none() && !has_begun && !past.is_recorded && !heard.cancel && !self.is_leaving {
                let failure =
                    Failure::new(FailureKind::Startup, "its first pod's agent died before any rank began");
                return Ok(Some(charge.end(Outcome::Failed { attempt: None, failure })));
            }
        }
    }

    async fn await_peers(&self, stint: u32, outcome: &Outcome) {
        let peers =
            if matches!(outcome, Outcome::Failed { attempt: None, .. }) { 0 } else { self.place.nodes - 1 };
        let wait = async {
            while peers > 0 && self.bulletins.have_left(stint).await.len() < peers as usize {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(LAST_LOGS, wait).await.ok();
    }
}
