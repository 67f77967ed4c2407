//! Reads a run's metrics, and later only what they have gained.

mod csv;
mod tensorboard;

use std::collections::BTreeMap;
use std::io;

use oarlock_types::{ChunkKind, Number, Point, SYSTEM_PREFIX, split_job_id};
use serde::Serialize;
use serde_json::{Value as Json, json};

pub use self::csv::{spreadsheet_text, write_csv};
pub use self::tensorboard::write_tensorboard;
use crate::{JobView, LogReader, Result, Run, Store};

/// One rank's points of one name, by attempt. Each attempt's are in order of step.
type Attempts = BTreeMap<u32, Vec<Point>>;
/// By name and rank.
type OfJob = BTreeMap<String, BTreeMap<u32, Attempts>>;

/// One rank's points of one name, in order of step.
pub struct Curve<'a> {
    pub name: &'a str,
    pub rank: u32,
    pub points: Vec<Point>,
}

impl Curve<'_> {
    /// Times are in seconds since the Unix epoch.
    pub fn columns(&self) -> Json {
        let column = |cell: fn(&Point) -> Json| self.points.iter().map(cell).collect::<Json>();
        let mut columns = json!({"name": self.name, "rank": self.rank});
        columns["steps"] = column(|point| point.step.into());
        columns["values"] = column(|point| json!(Number(point.value)));
        columns["times"] = column(|point| (point.micros as f64 / 1e6).into());
        columns
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Latest {
    pub step: u64,
    pub value: Number,
}

/// Which of a job's curves are wanted.
#[derive(Clone, Copy)]
pub enum Ranks {
    /// For each name, the lowest that has logged it.
    Lowest,
    Only(u32),
    All,
}

struct RunMetrics {
    files: [LogReader; 2],
    /// By their ids without the run's.
    jobs: BTreeMap<String, OfJob>,
}

/// The metrics of some jobs. A cached job has those of the job that made its result, while that is in the store.
pub struct Metrics {
    store: Store,
    /// `None` for one that is no longer in the store.
    runs: BTreeMap<String, Option<RunMetrics>>,
    /// Only each attempt's last point is kept.
    is_brief: bool,
}

fn maker(job: &JobView) -> (&str, &str) {
    split_job_id(job.cached_from.as_ref().unwrap_or(&job.id))
}

/// A later attempt replaces all from its first step on. A program often logs step 0 before it restores,
/// so that replaces only itself.
fn merge(attempts: &Attempts) -> Vec<Point> {
    let mut merged: Vec<Point> = Vec::new();
    for points in attempts.values() {
        let (zeros, rest) = points.split_at(points.partition_point(|point| point.step == 0));
        if !zeros.is_empty() {
            merged.splice(..merged.partition_point(|point| point.step == 0), zeros.iter().copied());
        }
        if let Some(first) = rest.first() {
            merged.truncate(merged.partition_point(|point| point.step < first.step));
            merged.extend(rest);
        }
    }
    merged
}

impl Metrics {
    pub fn new(run: &Run) -> Self {
        let own = RunMetrics { files: LogReader::of_metrics(run), jobs: BTreeMap::new() };
        Self { store: run.store.clone(), runs: [(run.id.id.clone(), Some(own))].into(), is_brief: false }
    }

    /// Enough for `latest`, in little memory.
    pub fn brief(run: &Run) -> Self {
        Self { is_brief: true, ..Self::new(run) }
    }

    /// With `system`, also what agents have measured.
    pub fn read(&mut self, jobs: &[JobView], system: bool) -> Result<()> {
        let mut wanted = BTreeMap::<_, std::collections::HashSet<_>>::new();
        jobs.iter().map(maker).for_each(|(run, job)| _ = wanted.entry(run).or_default().insert(job));
        if wanted.keys().any(|run| !self.runs.contains_key(*run)) {
            for id in self.store.runs()?.into_iter().filter(|run| wanted.contains_key(&*run.id)) {
                let files = LogReader::of_metrics(&self.store.run(id.clone()));
                self.runs.entry(id.id).or_insert(Some(RunMetrics { files, jobs: BTreeMap::new() }));
            }
        }
        for (run, jobs) in wanted {
            if let Some(metrics) = self.runs.entry(run.into()).or_default() {
                (0..=usize::from(system))
                    .try_for_each(|kind| metrics.read(kind, |job| jobs.contains(job), self.is_brief))?;
            }
        }
        Ok(())
    }

    fn of(&self, job: &JobView) -> Option<&OfJob> {
        let (run, own) = maker(job);
        self.runs.get(run)?.as_ref()?.jobs.get(own)
    }

    /// With the ranks that have each.
    pub fn names(&self, job: &JobView) -> impl Iterator<Item = (&str, impl Iterator<Item = u32>)> {
        self.of(job).into_iter().flatten().map(|(name, ranks)| (name.as_str(), ranks.keys().copied()))
    }

    /// The step of what agents measure is the seconds since they first did.
    pub fn curves<'a>(
        &'a self,
        job: &JobView,
        is_wanted: impl Fn(&str) -> bool,
        ranks: Ranks,
    ) -> impl Iterator<Item = Curve<'a>> {
        let all = self.of(job).into_iter().flatten();
        let measured = all.clone().filter(|(name, _)| is_system(name)).flat_map(|(_, ranks)| ranks.values());
        let began = measured.filter_map(|attempts| Some(attempts.values().next()?.first()?.step)).min();
        all.filter(move |(name, _)| is_wanted(name)).flat_map(move |(name, by_rank)| {
            let chosen = by_rank.iter().enumerate().filter(move |(place, (rank, _))| match ranks {
                Ranks::Lowest => *place == 0,
                Ranks::Only(only) => only == **rank,
                Ranks::All => true,
            });
            chosen.map(move |(_, (rank, attempts))| {
                let mut points = merge(attempts);
                if let Some(began) = began.filter(|_| is_system(name)) {
                    points.iter_mut().for_each(|point| point.step = point.step.saturating_sub(began));
                }
                Curve { name, rank: *rank, points }
            })
        })
    }

    /// Of what the job has logged itself.
    pub fn latest(&self, job: &JobView) -> BTreeMap<String, Latest> {
        let last = |attempts: &Attempts| {
            let mut lasts = attempts.values().filter_map(|points| points.last());
            lasts.clone().rfind(|point| point.step > 0).or(lasts.next_back()).copied()
        };
        let logged = self.of(job).into_iter().flatten().filter(|(name, _)| !is_system(name));
        logged
            .filter_map(|(name, ranks)| Some((name.clone(), last(ranks.values().next()?)?)))
            .map(|(name, point)| (name, Latest { step: point.step, value: Number(point.value) }))
            .collect()
    }
}

pub fn is_system(name: &str) -> bool {
    name.starts_with(SYSTEM_PREFIX)
}

impl RunMetrics {
    fn read(&mut self, kind: usize, is_wanted: impl Fn(&str) -> bool, is_brief: bool) -> Result<()> {
        fn entry<'a, T: Default>(map: &'a mut BTreeMap<String, T>, key: &str) -> &'a mut T {
            if !map.contains_key(key) {
                map.insert(key.into(), T::default());
            }
            map.get_mut(key).expect("it was just inserted")
        }
        let mut is_disordered = false;
        let read = self.files[kind].read_new_of(is_wanted, |job, chunk| {
            if chunk.header.kind != ChunkKind::Data {
                return Ok(());
            }
            let damaged = || {
                io::Error::new(io::ErrorKind::InvalidData, format!("the metrics of job {job} are damaged"))
            };
            let ((name, new), source) =
                (Point::decode(&chunk.bytes).ok_or_else(damaged)?, chunk.header.source);
            let ranks = entry(entry(&mut self.jobs, job), name);
            let points = ranks.entry(source.rank).or_default().entry(source.attempt).or_default();
            let known = points.len().saturating_sub(1);
            points.extend(new);
            if is_brief {
                *points = Vec::from_iter(points.iter().copied().max_by_key(|point| point.step));
            } else {
                is_disordered |= !points[known..].is_sorted_by_key(|point| point.step);
            }
            Ok(())
        });
        if is_disordered {
            let ranks = self.jobs.values_mut().flat_map(BTreeMap::values_mut).flat_map(BTreeMap::values_mut);
            ranks.flat_map(BTreeMap::values_mut).for_each(|points| points.sort_by_key(|point| point.step));
        }
        read
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each merged point's step and attempt.
    fn merged(attempts: &[&[u64]]) -> Vec<(u64, i64)> {
        let points = |(attempt, steps): (u32, &&[u64])| {
            (attempt, steps.iter().map(|&step| Point { step, micros: attempt.into(), value: 0.0 }).collect())
        };
        merge(&(0..).zip(attempts).map(points).collect())
            .iter()
            .map(|point| (point.step, point.micros))
            .collect()
    }

    #[test]
    fn redone_steps_replace_the_lost_ones() {
        assert_eq!(merged(&[&[0, 10, 20, 30], &[25]]), [(0, 0), (10, 0), (20, 0), (25, 1)]);
        assert_eq!(merged(&[&[0, 1, 2], &[2, 3], &[1]]), [(0, 0), (1, 2)]);
        assert_eq!(merged(&[&[1, 1, 2, 2], &[2, 2]]), [(1, 0), (1, 0), (2, 1), (2, 1)]);
    }

    #[test]
    fn a_baseline_before_the_restore_erases_nothing() {
        assert_eq!(merged(&[&[0, 1, 2], &[0]]), [(0, 1), (1, 0), (2, 0)]);
        assert_eq!(merged(&[&[0, 1, 2], &[0, 2]]), [(0, 1), (1, 0), (2, 1)]);
    }
}
