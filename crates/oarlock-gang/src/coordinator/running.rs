//! During an attempt: stops it for a cancellation or for more nodes, and decides what follows its end.

use std::time::Duration;

use oarlock_types::{Event, FailureKind, Order, Outcome, Signal};

use super::{Coordinator, Phase};
use crate::Command;

/// How long a job that is told to stop may go on, to save one last step.
const LAST_STEP: Duration = Duration::from_secs(5);

impl Coordinator {
    pub(super) fn advance_attempt(&mut self, now: Duration, out: &mut Vec<Command>) {
        let Phase::Running(attempt) = &mut self.phase else { return };
        let can_grow = self.roster.len().min(self.policy.max_nodes) > attempt.nodes();
        match self.cancelled {
            Some(Signal::TERM) => {
                attempt.wind_up(Signal::TERM, LAST_STEP.min(self.policy.grace / 3), now, out)
            }
            Some(signal) => attempt.stop(signal, now, out),
            None if can_grow && attempt.is_undisturbed() => {
                attempt.wind_up(Signal::TERM, self.policy.grace, now, out)
            }
            None => {}
        }
        for node in attempt.advance(now, out) {
            self.roster.remove(node);
            self.ledger.lose(node, now, out);
            out.push(Command::Send(node, Order::Refuse("this node took too long to stop its ranks".into())));
        }
        if !attempt.is_over() {
            return;
        }

        let number = attempt.number;
        // Ranks that were told to stop fail in all sorts of ways, and none of them is news.
        let failure = attempt.verdict().filter(|_| self.cancelled.is_none());
        let uses_retry =
            failure.as_ref().is_some_and(|failure| self.policy.uses_retry(failure.kind, attempt.nodes()));
        // Only the steward can learn what took the node, and so whether that uses a retry.
        let is_lost = failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::NodeLost);
        let is_for_steward = self.policy.stint.is_some() && is_lost;
        self.ends_stint |= is_for_steward;
        let outcome = match (self.cancelled, &failure) {
            (Some(signal), _) => Some(Outcome::Cancelled { signal }),
            (None, Some(failure))
                if attempt.evidence.is_fatal()
                    || (uses_retry && self.retries_used >= self.policy.retries && !is_for_steward) =>
            {
                Some(Outcome::Failed { attempt: Some(number), failure: failure.clone() })
            }
            (None, None) if attempt.evidence.all_finished() => {
                Some(Outcome::Succeeded { attempt: number, result_rank: attempt.evidence.result_rank() })
            }
            _ => None,
        };
        let again = outcome.is_none();
        out.push(Command::Publish(Event::AttemptEnded {
            attempt: number,
            failure: failure.clone(),
            again,
            uses_retry,
        }));
        self.ledger.attempt_ended();
        match outcome {
            Some(outcome) => self.end(outcome, now, out),
            None => {
                self.retries_used += u32::from(uses_retry);
                if failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Preempted) {
                    self.ledger.flush(now, out);
                }
                self.phase =
                    Phase::Gathering { since: now, enough_since: None, after: failure.map(Box::new) };
            }
        }
    }
}
