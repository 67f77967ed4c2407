//! Ends a run once all its jobs have, and records how.

use std::rc::Rc;

use oarlock_os::off_loop;
use oarlock_store::{Journal, Owner, Status};
use oarlock_types::{Conclusion, counted, cut_short_report, duration, variables};
use tokio::task::spawn_local;

use super::{Closing, RunState};
use crate::session::Driver;
use crate::session::job::JobState;
use crate::session::protocol::{End, Ending, Kind};
use crate::supervisor::Interrupt;

impl Driver {
    /// May be called again, to stop a run that is waiting for its last jobs.
    pub(in crate::session) fn end(self: &Rc<Self>, run: &Rc<RunState>, how: End) {
        match how {
            End::Interrupted(signal) => run.stop(Interrupt::Signal(signal)),
            // Said at once, since the jobs that are running may take hours.
            End::Raised(ref error) => {
                let running =
                    run.jobs.borrow().values().filter(|job| job.status.get() == Status::Running).count();
                if running > 0 && run.stopping.get().is_none() {
                    let jobs = counted(running as u64, "running job");
                    self.live.print(format!(
                        "error: {}\n",
                        error.replace(|c: char| c.is_control() && c != '\n', " ")
                    ));
                    self.live.say(format!(
                        "waiting for {jobs}, which a resume can use; Ctrl-C stops the wait and them"
                    ));
                }
                run.drop_queued_jobs();
                if run.stopping.get().is_none() {
                    run.conclude(Conclusion::Failed { error: error.clone() });
                }
            }
            End::Returned(_) | End::AsItsJob => {}
        }
        if !run.is_ending.replace(true) {
            spawn_local(self.clone().close(run.clone(), Some(how)));
        }
    }

    /// The process that began the run has exited or was killed.
    pub(in crate::session) fn lose_caller(self: &Rc<Self>, run: &Rc<RunState>) {
        if std::env::var_os(variables::SOURCES).is_some() && !run.is_ending.get() {
            return drop(spawn_local(self.clone().leave_to_next_driver(run.clone())));
        } else if self.address.queues && run.kind != Kind::Call {
            spawn_local(self.clone().leave_to_queue(run.clone()));
        }
        match run.kind {
            Kind::Submission | Kind::Borrowed => {}
            Kind::Call => run.stop(Interrupt::Abandon),
            _ if run.stopping.get().is_some() => {}
            // Said at once, so that a resume need not wait for the jobs that go on.
            Kind::Workflow | Kind::Command => {
                let error = cut_short_report(&run.name, "its process died", run.id());
                run.drop_queued_jobs();
                run.conclude(Conclusion::Failed { error });
            }
        }
        if !run.is_ending.replace(true) {
            spawn_local(
                self.clone().close(run.clone(), (run.kind != Kind::Borrowed).then_some(End::AsItsJob)),
            );
        }
    }

    async fn close(self: Rc<Self>, run: Rc<RunState>, how: Option<End>) {
        run.unfinished.subscribe().wait_for(|count| *count == 0).await.ok();
        let mut jobs: Vec<_> = run.jobs.borrow().values().cloned().collect();
        jobs.sort_by_key(|job| job.ticket);
        let ending = |job: &Rc<JobState>| job.ending.borrow().as_deref().cloned();
        let unobserved = jobs
            .iter()
            .find(|job| job.status.get() == Status::Failed && !job.observed.get())
            .and_then(ending);
        let unobserved = unobserved.or(if how.is_some() { self.await_offspring(&run).await } else { None });
        let failed =
            |ending: &Ending| Conclusion::Failed { error: ending.report.clone().unwrap_or_default() };
        let conclusion = how.map(|how| match (how, jobs.first().and_then(ending), &unobserved) {
            _ if run.stopping.get().is_some() => Conclusion::Cancelled,
            (End::AsItsJob, Some(first), _) if first.status == Status::Failed => failed(&first),
            (_, _, Some(unobserved)) => failed(unobserved),
            (End::Returned(result), ..) => Conclusion::Succeeded { result },
            (End::AsItsJob, Some(first), _) if first.status == Status::Succeeded => {
                Conclusion::Succeeded { result: first.value }
            }
            _ => Conclusion::Cancelled,
        });
        if let Some(conclusion) = conclusion.filter(|_| run.concluded.get().is_none()) {
            run.conclude(self.secure(&run, conclusion).await);
        }
        let status = run.concluded.get().unwrap_or(Status::Cancelled);
        self.file_away(&run).await;
        if run.has_many_jobs() {
            if self.live.can_redraw.get() && !jobs.is_empty() {
                self.live.print(run.table.borrow().lines().join("\n"));
            }
            let (took, totals) = (duration::brief(run.began.elapsed()), run.table.borrow().totals());
            let how = if status == Status::Cancelled {
                "was cancelled after".into()
            } else {
                format!("{} in", status.name())
            };
            self.live.say(format!("run {} {how} {took}: {totals}", run.id()));
        }
        run.closed.send_replace(Some(Closing { status, unobserved, plan: run.plan.take() }));
        self.forget(&run);
    }

    /// Leaves nothing of earlier generations running, and the result safe in the store.
    async fn secure(&self, run: &RunState, conclusion: Conclusion) -> Conclusion {
        if let Some(since) = run.resumed {
            let mut asked = false;
            let quiet = run.watcher.until(since, |now| {
                let mut takes = now.view.all_jobs().flat_map(|job| &job.takes);
                let is_quiet = takes.all(|take| take.generation >= run.generation || take.outcome.is_some());
                // After a failure they may yet be of use.
                if !is_quiet
                    && !matches!(conclusion, Conclusion::Failed { .. })
                    && !std::mem::replace(&mut asked, true)
                {
                    run.cancel_in_store(run.generation - 1, run.id());
                }
                (is_quiet || !asked).then_some(())
            });
            quiet.await.ok();
        }
        let Conclusion::Succeeded { result: Some(value) } = conclusion.clone() else { return conclusion };
        let (store, owner, is_dry) = (self.store.clone(), Owner(run.id().into()), run.is_dry());
        match off_loop(move || {
            if is_dry { Ok(()) } else { store.publish(&owner, &value).and_then(|()| store.sync(&value)) }
        })
        .await
        {
            Ok(()) => conclusion,
            Err(error) => {
                let error = format!("the run's result could not be stored: {error}");
                self.live.say(error.clone());
                Conclusion::Failed { error }
            }
        }
    }

    async fn file_away(&self, state: &RunState) {
        let closing = state.journal.as_ref().map(Journal::close);
        self.agents.end_run(state.id()).await;
        self.kubernetes().inspect(|submitter| submitter.forget(state.id()));
        if let Some(Ok(Err(error))) = futures_util::future::OptionFuture::from(closing).await {
            self.live.say(format!("the run's record is incomplete: {error}"));
        }
        // The scripts of a dry run can be submitted, and need their files.
        let (run, is_dry, has_scripts) = (state.watcher.run.clone(), state.is_dry(), self.address.queues);
        let code = self.agents.scratch.join(format!("{}.{}", state.id(), state.generation));
        off_loop(move || {
            std::fs::remove_dir_all(code).ok();
            match (is_dry, has_scripts) {
                (true, true) => Ok(()),
                (true, false) => run.remove().map_err(Into::into),
                (false, _) => run.summarise(),
            }
        })
        .await
        .ok();
    }
}
