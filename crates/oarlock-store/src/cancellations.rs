//! Requests to cancel a run or a job. Whoever is in charge of it looks for them.

use std::io;

use oarlock_types::split_job_id;

use crate::{Result, Run};

const CANCELLED: &str = "cancelled";

/// The requests to cancel that a run has had: each a generation, and a job or the whole run.
#[derive(Default)]
pub struct Cancellations(Vec<(u32, String)>);

impl Cancellations {
    /// A request reaches the work of earlier generations too. An empty `job` asks about the run itself.
    pub fn cover(&self, generation: u32, job: &str) -> bool {
        let job = split_job_id(job).1;
        self.0.iter().any(|(asked, which)| *asked >= generation && (which.is_empty() || which == job))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Run {
    /// `job` is a job's id, or the run's for all of it. What a scheduler has is gone from its queue afterwards.
    pub fn cancel(&self, generation: u32, job: &str) -> Result<()> {
        self.ask_to_cancel(generation, job)?;
        self.withdraw()
    }

    pub fn ask_to_cancel(&self, generation: u32, job: &str) -> io::Result<()> {
        self.objects().put(&self.key(&format!("{CANCELLED}/{generation}-{}", split_job_id(job).1)), b"")
    }

    pub fn cancellations(&self) -> io::Result<Cancellations> {
        let parse = |name: &str| {
            name.split_once('-').and_then(|(number, job)| Some((number.parse().ok()?, job.into())))
        };
        Ok(Cancellations(
            self.objects().list(&self.key(CANCELLED))?.iter().filter_map(|each| parse(&each.name)).collect(),
        ))
    }
}
