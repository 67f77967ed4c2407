//! A backend starts agents, reports on them and stops them. It decides nothing.

pub mod kubernetes;
mod local;
mod needs;
pub mod slurm;

use std::io;

use jiff::Timestamp;
use oarlock_store::{Run, Scheduler};
use oarlock_types::{Queued, Signal, Standing};

pub use self::local::{Agent, Local};
pub use self::needs::{Group, Needs};

/// Asks whichever has the job.
pub struct Schedulers;

impl Scheduler for Schedulers {
    fn standing(&self, run: &Run, job: &Queued, since: Timestamp) -> Standing {
        match job {
            Queued::Slurm(job) => slurm::BOARD.standing(job, since),
            Queued::Kubernetes(job) => kubernetes::standing(run, job),
        }
    }

    fn withdraw(&self, jobs: &[Queued], signal: Signal) -> io::Result<()> {
        let (mut on_slurm, mut in_pods) = (Vec::new(), Vec::new());
        for job in jobs.iter().cloned() {
            match job {
                Queued::Slurm(job) => on_slurm.push(job),
                Queued::Kubernetes(job) => in_pods.push(job),
            }
        }
        slurm::BOARD.withdraw(&on_slurm, signal).and(kubernetes::withdraw(&in_pods))
    }
}
