//! What failures and saving have cost a job that has a `Checkpointer`.

use jiff::Timestamp;
use oarlock_types::Training;
use serde::Serialize;

use super::AttemptView;

#[derive(Clone, Default, Serialize)]
pub struct Account {
    pub steps_lost: u64,
    pub recovery_seconds: f64,
    pub saving_seconds: f64,
    /// Of the time from the first attempt's start to the last one's end: that of the steps that were kept.
    pub useful_share: f64,
}

fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64().max(0.0)
}

/// Fills in each attempt's own figures too.
pub(super) fn settle(attempts: &mut [AttemptView]) -> Option<Account> {
    let (began, ended) = (attempts.first()?.started, attempts.iter().rev().find_map(|each| each.ended)?);
    let (mut account, mut useful) = (Account::default(), 0.0);
    // Where the next attempt that trained began, and the lowest step that any later one went back to.
    let mut later: Option<(Timestamp, u64)> = None;
    for attempt in attempts.iter_mut().rev() {
        let Some(Training { first_step, last_step, began, ended, saving_seconds, .. }) = attempt.training
        else {
            continue;
        };
        let kept_to = later.map_or(last_step, |(_, step)| step.clamp(first_step, last_step.max(first_step)));
        attempt.steps_lost = later.map(|_| last_step.saturating_sub(kept_to));
        attempt.recovery_seconds = later.map(|(resumed, _)| seconds(ended, resumed));
        let kept =
            kept_to.saturating_sub(first_step) as f64 / last_step.saturating_sub(first_step).max(1) as f64;
        useful += kept * (seconds(began, ended) - saving_seconds).max(0.0);
        account.steps_lost += attempt.steps_lost.unwrap_or_default();
        account.recovery_seconds += attempt.recovery_seconds.unwrap_or_default();
        account.saving_seconds += saving_seconds;
        later = Some((began, later.map_or(first_step, |(_, step)| step.min(first_step))));
    }
    later.map(|_| Account { useful_share: (useful / seconds(began, ended).max(1e-9)).min(1.0), ..account })
}
