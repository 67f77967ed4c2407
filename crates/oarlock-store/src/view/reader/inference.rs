//! What follows from all that a reader has read: each job's state, and the run's.

use std::collections::HashMap;

use oarlock_types::{Conclusion, Queued, Standing, cut_short_report, variables};

use super::{Generation, RunReader};
use crate::{JobView, RunView, Status, Take};

impl RunReader {
    pub(super) fn view(&self) -> RunView {
        let (number, latest) =
            self.generations.last_key_value().map_or((0, None), |(number, it)| (*number, Some(it)));
        let beginning = latest.map(|generation| generation.beginning.clone()).unwrap_or_default();
        let (jobs, earlier_jobs) = current(self.jobs(), number);
        let queued_driver = self.driver_job().map(|job| (job, &self.standings[job].1));
        let awaited = queued_driver.filter(|(_, standing)| standing.is_in_queue());
        let waiting =
            if let Some((_, Standing::Waiting(reason))) = awaited { Some(reason.clone()) } else { None };
        let is_elsewhere =
            |(job, _): (&Queued, _)| std::env::var(variables::OWN_JOB).ok().as_deref() != Some(job.id());
        let is_driven = awaited.is_some_and(is_elsewhere)
            || latest.is_some_and(|generation| {
                let caller = generation.beginning.caller.as_ref().and_then(oarlock_os::is_alive);
                generation.end.is_none() && !self.is_driver_gone(number, generation) && caller != Some(false)
            });
        let is_settled = self.is_quiet(number);
        let takes = || jobs.iter().chain(&earlier_jobs).flat_map(|job| &job.takes);
        let (mut value, mut error) = (None, None);
        let status = match (latest.map(|generation| &generation.end), jobs.first()) {
            (None, _) if self.writers.iter().any(|writer| !writer.is_dead) => Status::Pending,
            (Some(_), Some(script)) if beginning.origin.is_none() => {
                error = script.report(false);
                script.status
            }
            _ if waiting.is_some() && jobs.is_empty() => Status::Pending,
            (_, Some(job)) if beginning.is_job && job.waiting.is_some() => Status::Pending,
            _ if awaited.is_some() || !is_settled || takes().any(|take| take.outcome.is_none()) => {
                Status::Running
            }
            (Some(Some((Conclusion::Succeeded { result }, _))), _) => {
                value.clone_from(result);
                Status::Succeeded
            }
            (Some(Some((Conclusion::Cancelled, _))), _) => {
                error = jobs.iter().find(|job| job.remark.is_some()).and_then(|job| job.report(true));
                Status::Cancelled
            }
            (Some(Some((Conclusion::Failed { error: text }, _))), _) => {
                error = Some(text.clone());
                Status::Failed
            }
            (_, Some(job)) if beginning.is_job && jobs.iter().all(|job| job.status == Status::Succeeded) => {
                value = job.takes.last().and_then(|take| take.value.clone());
                Status::Succeeded
            }
            (_, Some(job)) if beginning.is_job && job.status == Status::Failed => {
                error = job.report(true);
                Status::Failed
            }
            (_, Some(job))
                if beginning.is_job && job.queued().is_some() && job.status == Status::Cancelled =>
            {
                error = job.report(true);
                Status::Cancelled
            }
            _ if self.cancellations.cover(number, "")
                || matches!(queued_driver, Some((_, Standing::Cancelled(_)))) =>
            {
                Status::Cancelled
            }
            _ => {
                let cause = match queued_driver {
                    Some((_, Standing::Failed(failure))) => {
                        format!("{}\n\n{}", failure.message, failure.detail)
                    }
                    _ => "its driver died".into(),
                };
                error = Some(cut_short_report(&beginning.name, cause.trim_end(), &self.run.id.id));
                Status::Failed
            }
        };
        let last_word = self.writers.iter().map(|writer| writer.heard).max();
        let ends = takes()
            .map(|take| take.ended)
            .chain([latest.and_then(|it| it.end.as_ref()).map(|(_, time)| *time)]);
        RunView {
            run: self.run.id.id.clone(),
            name: beginning.name.clone(),
            experiment: beginning.experiment.clone(),
            status,
            created: self.run.id.created,
            ended: ends.max().flatten().or(last_word).filter(|_| status.has_ended()),
            resumed: (0..number)
                .filter(|earlier| self.queued_driver.is_none() || !self.entrusted.contains(earlier))
                .count() as u32,
            generation: number,
            waiting,
            queued_driver: awaited.map(|(job, _)| job.clone()),
            inputs: None,
            result: None,
            models: Vec::new(),
            input_results: HashMap::new(),
            error,
            jobs,
            earlier_jobs,
            beginning,
            value,
            is_driven,
            is_settled,
        }
    }

    fn jobs(&self) -> Vec<JobView> {
        let is_dead = |index: Option<usize>| index.is_none_or(|index| self.writers[index].is_dead);
        let settle = |job: &str, take: &Take| {
            let mut take = take.clone();
            let is_unclaimed = take.agent.is_none() && !self.is_quiet(take.generation);
            let mut others = take.watchers.iter().copied().map(Some).chain([take.driver]);
            let is_abandoned = is_dead(take.agent) && others.all(is_dead) && !is_unclaimed;
            let is_dropped = take.parent.is_none()
                && take.agent.is_none()
                && take.watchers.is_empty()
                && self.entrusted.contains(&take.generation);
            if let Some(queued) = take.queued.as_ref().filter(|_| take.outcome.is_none()) {
                let standing = self.standings[queued].1.clone();
                take.stand(standing, self.cancellations.cover(take.generation, job));
            } else if take.outcome.is_none() && (is_dropped || is_abandoned) {
                take.lose();
            }
            take.close_attempts();
            take
        };
        let jobs = self.takes.iter().filter(|(job, _)| !self.deleted.contains(*job));
        let jobs = jobs.filter_map(|(job, takes)| {
            let id = format!("{}-{job}", self.run.id.id);
            JobView::new(id.clone(), takes.values().map(|take| settle(&id, take)).collect())
        });
        let mut jobs: Vec<_> = jobs.collect();
        jobs.sort_by_key(|job| job.takes.iter().find_map(|take| take.called));
        jobs
    }

    fn is_driver_gone(&self, number: u32, generation: &Generation) -> bool {
        self.writers[generation.driver].is_dead || self.entrusted.contains(&number)
    }

    /// The generation's driver has said its last, or it is dead and its agents know that.
    fn is_quiet(&self, number: u32) -> bool {
        self.generations.get(&number).is_none_or(|generation| {
            let driver = &self.writers[generation.driver];
            let mut others = self.writers.iter().filter(|writer| writer.generation == number);
            generation.end.is_some()
                || self.entrusted.contains(&number)
                || (driver.is_dead && others.all(|writer| writer.is_dead || writer.orphaned))
        })
    }
}

/// Splits off the jobs that were not called again: by the workflow, or by a parent that ran again.
fn current(jobs: Vec<JobView>, generation: u32) -> (Vec<JobView>, Vec<JobView>) {
    let by_id: HashMap<_, _> = jobs.iter().map(|job| (&job.id, job)).collect();
    let last_called = |job: &JobView| job.takes.last().map_or(0, |take| take.generation);
    let last_ran =
        |job: &JobView| job.takes.iter().rfind(|take| take.has_run()).map_or(0, |take| take.generation);
    let is_current = |job| {
        std::iter::successors(Some(job), |job: &&JobView| by_id.get(job.parent.as_ref()?).copied()).all(
            |job| match job.parent.as_ref().map(|parent| by_id.get(parent)) {
                None => last_called(job) == generation,
                Some(parent) => parent.is_none_or(|parent| last_called(job) >= last_ran(parent)),
            },
        )
    };
    let mut flags = jobs.iter().map(is_current).collect::<Vec<_>>().into_iter();
    jobs.into_iter().partition(|_| flags.next() == Some(true))
}
