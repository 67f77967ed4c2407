//! Reads a run's journals, and later only what they have gained.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;
use oarlock_types::{Beginning, Conclusion, Event, ProcessId, Queued, Standing, cut_short_report, variables};

use super::{JobView, RunView, Status, Take};
use crate::journal::{Entry, HEARTBEAT};
use crate::objects::Growing;
use crate::queues::SCHEDULER;
use crate::run::{HEARTBEATS, JOURNALS};
use crate::threads::side_by_side;
use crate::{Cancellations, Error, Result, Run};

/// A writer on another machine is dead once it has missed this many heartbeats.
const MISSED_BEATS: u32 = 9;

#[derive(Default)]
struct Writer {
    name: String,
    offset: u64,
    lines: usize,
    process: Option<ProcessId>,
    generation: u32,
    heard: Timestamp,
    is_dead: bool,
    orphaned: bool,
}

struct Generation {
    beginning: Beginning,
    driver: usize,
    end: Option<(Conclusion, Timestamp)>,
}

pub struct RunReader {
    run: Run,
    writers: Vec<Writer>,
    generations: BTreeMap<u32, Generation>,
    takes: HashMap<String, BTreeMap<u32, Take>>,
    deleted: HashSet<String>,
    /// Those of generations whose beginning, in another journal, has not been read yet.
    conclusions: HashMap<u32, (Conclusion, Timestamp)>,
    /// All that was queued: when, and what its scheduler said last.
    standings: HashMap<Queued, (Timestamp, Standing)>,
    /// With the generation that queued it.
    queued_driver: Option<(u32, Queued)>,
    /// The generations whose drivers left the run to what was queued.
    entrusted: HashSet<u32>,
    /// Read only once something has left the queue.
    cancellations: Cancellations,
}

impl RunReader {
    pub fn new(run: Run) -> Self {
        Self {
            run,
            writers: Vec::new(),
            generations: BTreeMap::new(),
            takes: HashMap::new(),
            deleted: HashSet::new(),
            conclusions: HashMap::new(),
            standings: HashMap::new(),
            queued_driver: None,
            entrusted: HashSet::new(),
            cancellations: Cancellations::default(),
        }
    }

    pub fn read(&mut self) -> Result<RunView> {
        self.read_journals()?;
        // A writer may have had its last word between the reading and its death.
        while self.find_the_dead()? | self.consult_scheduler()? {
            self.read_journals()?;
        }
        Ok(self.view())
    }

    fn read_journals(&mut self) -> Result<()> {
        let run = self.run.clone();
        let known: HashMap<_, _> =
            self.writers.iter().enumerate().map(|(index, writer)| (writer.name.clone(), index)).collect();
        let mut files = Vec::new();
        for (name, file) in Growing::list(run.objects(), &run.key(JOURNALS))? {
            let index = known.get(&name).copied().unwrap_or_else(|| {
                self.writers.push(Writer { name, ..Writer::default() });
                self.writers.len() - 1
            });
            files.push((index, file));
        }
        let width = if run.store.is_remote() { run.objects().width() } else { 1 };
        let news = side_by_side(width, &files, |(index, file)| {
            file.read(run.objects(), self.writers[*index].offset, u64::MAX)
        });
        for ((index, file), bytes) in files.iter().zip(news) {
            // A last line without its newline is still being written, or never will be.
            for line in bytes?.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
                let place = || format!("line {}", self.writers[*index].lines + 1);
                let entry = serde_json::from_slice(line)
                    .map_err(|_| Error::Damaged { file: file.key.clone(), place: place() })?;
                self.writers[*index].offset += line.len() as u64;
                self.apply(*index, entry);
            }
        }
        for (number, generation) in &mut self.generations {
            generation.end = generation.end.take().or(self.conclusions.remove(number));
        }
        Ok(())
    }

    fn apply(&mut self, index: usize, Entry { time, job, event }: Entry) {
        let writer = &mut self.writers[index];
        (writer.heard, writer.lines) = (time, writer.lines + 1);
        let generation = writer.generation;
        if let Event::Queued { place, .. } = &event {
            self.standings.entry(place.clone()).or_insert((time, Standing::Running));
        }
        match (job, event) {
            (_, Event::Entrusted) => _ = self.entrusted.insert(generation),
            (None, Event::Queued { place, .. }) => {
                if self.queued_driver.as_ref().is_none_or(|(earlier, _)| *earlier < generation) {
                    self.queued_driver = Some((generation, place));
                }
            }
            (_, Event::Opened { writer: process, generation }) => {
                (writer.process, writer.generation) = (Some(process), generation)
            }
            (_, Event::Orphaned) => writer.orphaned = true,
            (_, Event::Began(beginning)) => {
                self.generations
                    .insert(generation, Generation { beginning: *beginning, driver: index, end: None });
            }
            (_, Event::Finished(conclusion)) => _ = self.conclusions.insert(generation, (conclusion, time)),
            (Some(job), Event::Deleted) => _ = self.deleted.insert(job),
            (Some(job), event) => {
                let take = self.takes.entry(job).or_default().entry(generation).or_default();
                take.generation = generation;
                take.apply(index, writer.lines, time, event);
            }
            (None, _) => {}
        }
    }

    /// Whether any writer was newly found dead.
    fn find_the_dead(&mut self) -> Result<bool> {
        let open = |take: &Take| take.outcome.is_none();
        if self.generations.values().all(|each| each.end.is_some())
            && !self.takes.values().flat_map(BTreeMap::values).any(open)
        {
            return Ok(false);
        }
        let (mut beats, mut found) = (None, false);
        for writer in self.writers.iter_mut().filter(|writer| !writer.is_dead) {
            let Some(process) = &writer.process else { continue };
            writer.is_dead = match oarlock_os::is_alive(process) {
                Some(is_alive) => !is_alive,
                None => {
                    let beats = match &mut beats {
                        Some(beats) => beats,
                        none => none.insert(self.run.objects().list(&self.run.key(HEARTBEATS))?),
                    };
                    let beat = beats.iter().find(|beat| beat.name == writer.name).map(|beat| beat.modified);
                    beat.unwrap_or_default().max(writer.heard) + HEARTBEAT * MISSED_BEATS < Timestamp::now()
                }
            };
            found |= writer.is_dead;
        }
        Ok(found)
    }

    /// Whether anything was newly found to have left the queue.
    fn consult_scheduler(&mut self) -> Result<bool> {
        let Some(scheduler) = SCHEDULER.get().filter(|_| !self.standings.is_empty()) else {
            return Ok(false);
        };
        let open = self.takes.values().flat_map(BTreeMap::values).filter(|take| take.outcome.is_none());
        let (driver, mut found) = (self.driver_job().cloned(), false);
        for job in open.filter_map(|take| take.queued.as_ref()).chain(&driver) {
            if let Some((since, standing)) =
                self.standings.get_mut(job).filter(|(_, last)| last.is_in_queue())
            {
                *standing = scheduler.standing(&self.run, job, *since);
                found |= !standing.is_in_queue();
            }
        }
        if found {
            self.cancellations = self.run.cancellations()?;
        }
        Ok(found)
    }

    /// The job that was queued to run the workflow's function, while that has not ended.
    fn driver_job(&self) -> Option<&Queued> {
        let (queued_in, job) = self.queued_driver.as_ref()?;
        let (number, latest) = self.generations.last_key_value()?;
        let is_its_own = (*queued_in..*number).all(|earlier| self.entrusted.contains(&earlier));
        (latest.end.is_none() && is_its_own).then_some(job)
    }

    fn is_driver_gone(&self, number: u32, generation: &Generation) -> bool {
        self.writers[generation.driver].is_dead || self.entrusted.contains(&number)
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

    fn view(&self) -> RunView {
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
