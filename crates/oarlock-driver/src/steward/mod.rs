//! A job on a cluster, from the inside. Its steward starts the nodes, and starts them again until it has an outcome.

mod charge;
mod crew;
mod history;
pub mod pod;
mod resuming;
pub mod slurm;

use std::io::Write;

use oarlock_os::off_loop;
use oarlock_store::Run;

pub(crate) use self::charge::Commission;

fn say(message: &str) {
    writeln!(std::io::stderr(), "{message}").ok();
}

pub(crate) async fn is_cancelled(run: &Run, generation: u32, job: &str) -> bool {
    let run = run.clone();
    off_loop(move || run.cancellations()).await.is_ok_and(|asked| asked.cover(generation, job))
}
