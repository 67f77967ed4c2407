//! Reads a run's journals, and later only what they have gained.

mod inference;

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;
use oarlock_types::{Beginning, Conclusion, Event, ProcessId, Queued, Standing};

use super::{RunView, Take};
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
}
