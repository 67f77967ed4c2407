//! What readers of the store ask of Kubernetes, and what they do about its answers.

use std::io;
use std::time::{Duration, Instant};

use oarlock_store::Run;
use oarlock_types::{KubernetesJob, Standing};

use super::api::Kind;
use super::board::board;
use super::fate::{BEGUN, DEATHS, VERDICT};

/// Past their grace period. A pod whose node is lost stays until an administrator steps in.
const LONGEST_CLEAN_UP: Duration = Duration::from_secs(30);

/// Whoever sees a pod die or a job fail writes that down: pods may have no right to ask, and objects do not last.
pub(crate) fn standing(run: &Run, job: &KubernetesJob) -> Standing {
    let locker = run.pods(&job.name);
    let stored = || locker.get(VERDICT).ok().flatten();
    let Some(board) = board(job) else {
        return stored().unwrap_or(Standing::Running);
    };
    let (standing, deaths) = board.standing(&job.name);
    for death in deaths {
        locker.create(&format!("{DEATHS}/{}", death.pod), &death).ok();
    }
    if standing.is_in_queue() {
        return standing;
    }
    // In this order, since a verdict is stored before its Job is deleted.
    let confirmed = locker.bytes(BEGUN).and_then(|begun| board.confirmed(&job.name, begun.is_some()));
    let standing = stored().or(confirmed.ok()).unwrap_or(Standing::Running);
    // One that cannot get its image would hold its nodes for ever.
    if matches!(standing, Standing::Failed(_))
        && locker.create(VERDICT, &standing).is_ok_and(|is_first| is_first)
    {
        board.api.delete(&job.name).ok();
    }
    standing
}

/// Returns once their pods have stopped. With no way to the cluster, those find the request in the store.
pub(crate) fn withdraw(jobs: &[KubernetesJob]) -> io::Result<()> {
    let reached: Vec<_> = jobs.iter().filter_map(|job| Some((board(job)?, &job.name))).collect();
    for (board, name) in &reached {
        board.api.delete(name)?;
    }
    let began = Instant::now();
    for (board, name) in reached {
        let mut pause = Duration::from_millis(50);
        while let Some(pod) = board.api.list(Kind::Pod, name)?.first() {
            let grace = Duration::from_secs(
                pod["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or_default(),
            );
            if began.elapsed() > grace + LONGEST_CLEAN_UP {
                return Err(io::Error::other(format!(
                    "Kubernetes is still stopping pod {}",
                    pod["metadata"]["name"]
                )));
            }
            std::thread::sleep(pause);
            pause = (pause * 3 / 2).min(Duration::from_secs(1));
        }
    }
    Ok(())
}
