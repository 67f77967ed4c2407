//! What a job's earlier stints mean for the next.

use oarlock_store::{Run, Take, uses};
use oarlock_types::{Failure, FailureKind, Outcome, Policy, Stint, counted};

/// A preemption is not the job's doing, so it may come this much more often than a time limit.
const MORE_PREEMPTIONS: usize = 20;

/// Changes when the job has stored something to go on from.
pub(super) fn progress(take: &Take, run: &Run, job: &str) -> String {
    let stored = take.checkpoints.iter().filter(|each| each.error.is_none() && each.step > 0);
    let mut marks: Vec<_> = stored.map(|each| format!("{}:{}", each.series, each.step)).collect();
    marks.sort();
    let state = run.state(job, "").path;
    let has_state = std::fs::read_dir(&state).is_ok_and(|mut entries| entries.next().is_some());
    marks.extend(has_state.then(|| uses::fingerprint(&state)));
    marks.join(" ")
}

fn retries_used(past: &Take, policy: &Policy) -> u32 {
    let failures = past.attempts.iter().filter_map(|each| Some((each.failure.as_ref()?.kind, each.nodes)));
    failures.filter(|(kind, nodes)| policy.uses_retry(*kind, *nodes)).count() as u32
}

/// The next stint, less its number of nodes, and its first attempt.
pub(super) fn next(past: &Take, policy: &Policy) -> (Stint, u32) {
    let number = past.departures.keys().last().map_or(0, |last| last + 1);
    let stint = Stint {
        number,
        retries_used: retries_used(past, policy),
        nodes: 0,
        is_resumed: policy.first_attempt > 0,
    };
    (stint, past.attempts.last().map_or(policy.first_attempt, |last| last.attempt + 1))
}

/// The outcome of a job that is not to have another stint.
pub(super) fn exhausted(past: &Take, policy: &Policy, idle_requeues: u32) -> Option<Outcome> {
    let attempt = past.attempts.last().map(|last| last.attempt);
    if retries_used(past, policy) > policy.retries {
        return Some(Outcome::Failed { attempt, failure: past.attempts.last()?.failure.clone()? });
    }
    let departures: Vec<_> = past.departures.values().map(|(departure, _)| departure).collect();
    let before = |index: usize| index.checked_sub(1).map_or("", |before| &departures[before].progress);
    let idle = (0..departures.len()).rev().take_while(|index| departures[*index].progress == before(*index));
    let idle: Vec<_> = idle.filter_map(|index| departures[index].failure.as_ref()).collect();
    let time_limits = idle.iter().filter(|failure| failure.kind == FailureKind::Timeout).count();
    let (last, most) = (*idle.first()?, idle_requeues as usize);
    (time_limits > most || idle.len() > most + MORE_PREEMPTIONS).then(|| {
        let message = format!("{}, and has made no progress in {}", last.message, counted(idle.len() as u64, "run"));
        let detail = "Progress is a Checkpointer's later step, or a change in context().statedir. For a job that saves\n\
            elsewhere, raise `idle_requeues` in the profile."
            .into();
        Outcome::Failed { attempt, failure: Failure { message, detail, ..last.clone() } }
    })
}
