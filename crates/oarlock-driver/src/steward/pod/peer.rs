//! Every pod but the first: it takes part in each stint that is posted.

use std::time::Duration;

use oarlock_types::duration;
use tokio::time::{Instant, timeout};

use super::bulletins::Bulletin;
use super::{Exit, Pod};
use crate::Error;
use crate::cluster::posting::Receipt;
use crate::cluster::{Cargo, Posted};
use crate::steward::is_cancelled;

/// With no new stint by then, the last one may still be waiting for this node.
const REJOIN_AFTER: Duration = Duration::from_secs(20);
/// A coordinator refuses a node while it still counts the one that this replaces.
const MOST_ERRORS: u32 = 3;

impl Pod {
    pub(super) async fn follow(&mut self) -> Result<Exit, Error> {
        let (bulletins, nodes) = (self.bulletins.clone(), self.place.nodes);
        let mut next = match bulletins.latest().await? {
            // That is the end of the run before.
            Some((number, Bulletin::Over { .. })) if self.is_reused => number + 1,
            _ => 0,
        };
        let (mut last, mut errors, began) = (None, 0, Instant::now());
        let (job, generation) = (self.parcel.job.clone(), self.parcel.generation);
        loop {
            let Some(posted) = self.unless_evicted(timeout(REJOIN_AFTER, bulletins.from(next, nodes))).await
            else {
                return Ok(Exit::Evicted);
            };
            // Pod 0 may never get a node, and then nobody else would free this one.
            if posted.is_err() && is_cancelled(&self.run, generation, &job).await {
                return Ok(Exit::Failed);
            }
            let Some((number, bulletin)) = posted.ok().or(last.take()) else {
                if began.elapsed() < self.join_timeout() {
                    continue;
                }
                return Err(Error::Refused(format!(
                    "pod 0 has not started within {}",
                    duration::brief(self.join_timeout())
                )));
            };
            let Bulletin::Stint { terms, host } = bulletin.clone() else { return Ok(Exit::Done) };
            let work = match &self.parcel.cargo {
                Cargo::Task(commission) => {
                    let mut commission = (**commission).clone();
                    self.orders.is_export.then(|| commission.adopt(&terms.run)).transpose()?;
                    commission.posted()
                }
                Cargo::Launch(args, _) => {
                    Posted::Launch { args: args.clone(), sources: Some(self.sources()) }
                }
                Cargo::Drive => return Ok(Exit::Done),
            };
            let joined = Instant::now();
            let (receipt, _) = self.stint((work, terms), host, (&job, generation), String::new()).await?;
            bulletins.leave(number, self.place.node_rank).await;
            errors = if matches!(receipt, Some(Receipt::Error(_))) { errors + 1 } else { 0 };
            let is_hopeless =
                errors >= MOST_ERRORS || (errors > 1 && joined.elapsed() >= self.join_timeout());
            if let Some(Receipt::Error(error)) = receipt.filter(|_| is_hopeless) {
                return Err(Error::Refused(error));
            }
            (next, last) = (number + 1, Some((number, bulletin)));
        }
    }
}
