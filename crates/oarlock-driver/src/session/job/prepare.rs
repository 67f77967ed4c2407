//! What comes before a job runs: its inputs, the search for a stored result, and its turn.

use oarlock_os::off_loop;
use oarlock_store::uses::Surroundings;
use oarlock_store::{CacheKey, Owner, Status};
use oarlock_types::{Event, Failure, FailureKind, Outcome, Parts, Value, short_job_id};
use serde_json::json;

use super::{Life, Ready, Submission};
use crate::Error;
use crate::session::protocol::{Arguments, Ending};
use crate::session::reuse::{self, Stored};

impl Life {
    /// Waits for its inputs and its turn. The inner error is the end of a job that need not, or cannot, run.
    pub(super) async fn prepare(&self, call: &Arguments) -> Result<Result<Ready<'_>, Ending>, Error> {
        let Submission { scope, task, fitted } = &*self.submission;
        let results = match self.inputs(call).await? {
            Ok(results) => results,
            Err(ending) => return Ok(Err(ending)),
        };
        let parts = self.parts(call, &results);
        let key = CacheKey::new(&task.name, &parts).whole;
        let around = Surroundings { setting: task.setting.clone(), env: fitted.env().clone() };
        let (mut reasons, mut first_attempt) = (Vec::new(), 0);
        if let Some(resumed) = self.run.resumed {
            // A parent that was picked up may have submitted this job since.
            let since = if self.job.parent.is_some() { self.submitted } else { resumed };
            let picked_up = || {
                self.tell("is still running, and is picked up");
                self.set_status(Status::Running);
            };
            let past = reuse::before_resume(&self.run, &self.job.id, &key, &around, since, picked_up).await?;
            self.set_status(Status::Pending);
            match past.found {
                Some(Ok(stored)) => return Ok(Err(self.reuse(key, stored, "had finished"))),
                missed => {
                    (reasons, first_attempt) =
                        (missed.and_then(Result::err).unwrap_or_default(), past.next_attempt)
                }
            }
            // It would otherwise restore the end of the training that it is to repeat.
            if past.has_finished && !self.run.is_dry() {
                let (run, job) = (self.run.watcher.run.clone(), self.job.id.clone());
                off_loop(move || run.drop_checkpoints(&job)).await?;
            }
        }
        if task.cache && scope.no_cache {
            reasons.push("the run was told not to use the cache".into());
        } else if task.cache {
            match reuse::in_cache(&self.driver.store, &self.job.id, &task.name, &parts, &around).await? {
                Ok(stored) => {
                    if !stored.uses.saved.is_empty() && !self.run.is_dry() {
                        let (store, owner, uses) =
                            (self.driver.store.clone(), Owner(self.job.id.clone()), stored.uses.clone());
                        off_loop(move || store.renew_models(&owner, &uses)).await?;
                    }
                    return Ok(Err(self.reuse(key, stored, "is cached")));
                }
                Err(more) => reasons.extend(more),
            }
        }
        if self.run.is_dry() && !self.driver.address.queues {
            self.run.plan(json!({"task": task.name, "cached": false, "size": fitted.size, "miss": reasons}));
            return Ok(Err(self.blank()));
        }
        if !reasons.is_empty() {
            self.record(Event::Missed { reasons: reasons.clone() });
        }
        let is_only_shown = self.run.is_dry() && self.driver.address.in_pods && self.run.export.is_none();
        if self.driver.store.is_remote() && !is_only_shown {
            self.driver.publish(&self.job.id, &call.inputs).await?;
        }
        let turn = self.driver.machine.acquire(self.job.ticket, self.job.urgency.get(), fitted.demand);
        let (share, holding) = if self.driver.address.queues { None } else { Some(turn.await) }.unzip();
        self.run.calls_stored(self.recorded.get().unwrap_or_default()).await;
        Ok(Ok(Ready {
            parts,
            key,
            results,
            first_attempt,
            holding: holding.unwrap_or_default(),
            reasons,
            _share: share,
        }))
    }

    /// The results of the jobs among its arguments.
    async fn inputs(&self, call: &Arguments) -> Result<Result<Vec<Option<Value>>, Ending>, Error> {
        let mut results = Vec::new();
        for id in &call.after {
            let ending = self.driver.ending(id, true).await?;
            self.driver.observe(id, None);
            let message =
                format!("its input, job {} of {}, {}", short_job_id(id), ending.task, ending.status.name());
            match (ending.status, &ending.refusal) {
                (Status::Succeeded, None) => results.push(ending.value.clone()),
                (Status::Succeeded, Some(refusal)) => return Err(Error::Refused(refusal.clone())),
                (Status::Failed, _) => {
                    // Its caller is told of the failure that began it all.
                    self.end(Outcome::Failed {
                        attempt: None,
                        failure: Failure::new(FailureKind::Startup, message),
                    });
                    return Ok(Err((*ending).clone()));
                }
                (Status::Pending, _) => {
                    let miss = [format!("it needs the result of {}", ending.task)];
                    self.run.plan(json!({"task": self.job.task, "cached": null, "size": self.submission.fitted.size, "miss": miss}));
                    return Ok(Err(self.blank()));
                }
                _ => return Ok(Err(self.end(Outcome::CANCELLED))),
            }
        }
        Ok(Ok(results))
    }

    fn parts(&self, call: &Arguments, results: &[Option<Value>]) -> Parts {
        let Submission { task, fitted, .. } = &*self.submission;
        let digests = results.iter().map(|result| result.as_ref().map_or("none", |value| &value.digest));
        let digests: std::collections::HashMap<_, _> = call.after.iter().zip(digests).collect();
        let mut parts = task.parts.clone();
        parts.extend(
            call.parts
                .iter()
                .map(|(name, digest)| (name.clone(), digests.get(digest).copied().unwrap_or(digest).into())),
        );
        parts.extend([("gang size".into(), fitted.size.clone()), ("device".into(), fitted.device.clone())]);
        parts.extend(fitted.environment.clone().map(|digest| ("the nodes' environment".into(), digest)));
        parts
    }

    fn reuse(&self, key: String, Stored { from, value, uses }: Stored, how: &str) -> Ending {
        self.reused.set(true);
        if self.run.is_dry() {
            self.run.plan(json!({"task": self.job.task, "cached": true, "size": self.submission.fitted.size, "miss": []}));
        } else if self.run.has_many_jobs() {
            self.tell(how);
        } else {
            self.driver.live.say(format!("{} {how}", self.name()));
        }
        self.record(Event::Reused { key, from });
        self.record(Event::Produced { value: value.clone(), uses: uses.clone() });
        Ending { value, uses, ..self.end(Outcome::REUSED) }
    }
}
