//! A run's state, folded from its journals. This is the shape that `--json` prints.

use jiff::Timestamp;
use oarlock_types::{Event, Failure, FailureKind, NodeStart, Outcome, ProcessId};
use serde::Serialize;

use crate::journal::{self, Entry};
use crate::{Result, RunDir, Writer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl Status {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }

    pub fn name(self) -> &'static str {
        ["pending", "running", "succeeded", "failed", "cancelled"][self as usize]
    }
}

#[derive(Serialize)]
pub struct RunView {
    pub run: String,
    pub name: String,
    pub status: Status,
    pub created: Timestamp,
    pub ended: Option<Timestamp>,
    pub result: Option<serde_json::Value>,
    pub jobs: Vec<JobView>,
}

#[derive(Default, Serialize)]
pub struct JobView {
    pub id: String,
    pub task: String,
    pub status: Status,
    pub cached: bool,
    pub retries: u32,
    pub failure: Option<Failure>,
    /// The attempt that `failure` ended, if it ended one.
    #[serde(skip)]
    pub failed_attempt: Option<u32>,
    pub attempts: Vec<AttemptView>,
    #[serde(skip)]
    ended: Option<Timestamp>,
    #[serde(skip)]
    writer: Option<ProcessId>,
    #[serde(skip)]
    result: Option<serde_json::Value>,
}

#[derive(Serialize)]
pub struct AttemptView {
    pub attempt: u32,
    pub world_size: u32,
    pub nodes: u32,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    pub starts: Vec<NodeStart>,
    pub failure: Option<Failure>,
}

impl RunView {
    /// `is_dead` tells whether a journal's writer is known to be gone.
    pub fn read(dir: &RunDir, is_dead: impl Fn(&ProcessId) -> bool) -> Result<Self> {
        let mut job = JobView::read(dir)?;
        if !job.status.has_ended() && job.writer.as_ref().is_some_and(is_dead) {
            // It may have written the outcome and exited since the first reading.
            job = JobView::read(dir)?;
            let last_word =
                job.attempts.last().map_or(dir.run.created, |last| last.ended.unwrap_or(last.started));
            let failure = Failure::new(FailureKind::NodeLost, "its agent died without recording an outcome");
            job.apply(Entry {
                time: last_word,
                event: Event::Ended { outcome: Outcome::Failed { attempt: None, failure } },
            });
        }
        Ok(Self {
            run: dir.run.id.clone(),
            name: job.task.clone(),
            status: job.status,
            created: dir.run.created,
            ended: job.ended,
            result: job.result.take(),
            jobs: vec![job],
        })
    }
}

impl JobView {
    fn read(dir: &RunDir) -> Result<Self> {
        let mut job = Self { id: dir.run.job_id(0), ..Self::default() };
        for writer in [Writer::Agent, Writer::Driver] {
            journal::read(dir, writer)?.into_iter().for_each(|entry| job.apply(entry));
        }
        Ok(job)
    }

    fn attempt(&mut self, number: u32) -> Option<&mut AttemptView> {
        self.attempts.iter_mut().rfind(|view| view.attempt == number)
    }

    fn apply(&mut self, Entry { time, event }: Entry) {
        match event {
            Event::Returned { value } => self.result = serde_json::from_str(&value).ok(),
            _ if self.status.has_ended() => {}
            Event::Submitted { task, retries, writer } => {
                (self.task, self.retries, self.writer) = (task, retries, Some(writer));
            }
            Event::AttemptStarted { attempt, world_size, nodes } => {
                self.status = Status::Running;
                let starts = Vec::new();
                let view = AttemptView {
                    attempt,
                    world_size,
                    nodes,
                    started: time,
                    ended: None,
                    starts,
                    failure: None,
                };
                self.attempts.push(view);
            }
            Event::RanksStarted { attempt, start } => {
                if let Some(view) = self.attempt(attempt) {
                    // A node reports again when one of its ranks had to start afresh.
                    view.starts.retain(|earlier| earlier.node != start.node);
                    view.starts.push(start);
                }
            }
            Event::AttemptEnded { attempt, failure, .. } => {
                if let Some(view) = self.attempt(attempt) {
                    (view.ended, view.failure) = (Some(time), failure);
                }
            }
            Event::Ended { outcome } => {
                self.ended = Some(time);
                self.status = match outcome {
                    Outcome::Succeeded { .. } => Status::Succeeded,
                    Outcome::Cancelled { .. } => Status::Cancelled,
                    Outcome::Failed { attempt, failure } => {
                        (self.failed_attempt, self.failure) = (attempt, Some(failure));
                        Status::Failed
                    }
                };
                if let Some(open) = self.attempts.last_mut().filter(|last| last.ended.is_none()) {
                    (open.ended, open.failure) = (Some(time), self.failure.clone());
                    self.failed_attempt = Some(open.attempt);
                }
            }
        }
    }
}
