//! Every pod but the first: it takes part in each stint that is posted.

use std::time::Duration;

use super::bulletins::Bulletin;
use super::{Exit, Pod};
use crate::Error;
use crate::cluster::posting::Receipt;
use crate::cluster::{Cargo, Posted};

/// With no new stint by then, the last one may still be waiting for this node.
const REJOIN_AFTER: Duration = Duration::from_secs(20);
/// A coordinator refuses a node while it still counts the one that this replaces.
const MOST_ERRORS: u32 = 3;

impl Pod {
    pub(super) async fn follow(&mut self) -> Result<Exit, Error> {
        let (bulletins, nodes) = (self.bulletins.clone(), self.place.nodes);
        let mut next = match bulletins.latest().await? {
            // That is the end of the run before.
            Some((number, Bulletin::Over { .. })) if self.orders.is_export => number + 1,
            _ => 0,
        };
        let (mut last, mut errors) = (None, 0);
        loop {
            let patience = if last.is_some() { REJOIN_AFTER } else { Duration::MAX };
            let posted =
                self.unless_evicted(tokio::time::timeout(patience, bulletins.from(next, nodes))).await;
            let Some((number, bulletin)) = posted.and_then(|posted| posted.ok().or(last.take())) else {
                return Ok(Exit::Evicted);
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
            let (job, generation) = (self.parcel.job.clone(), self.parcel.generation);
            let (receipt, _) = self.stint((work, terms), host, (&job, generation), String::new()).await?;
            bulletins.leave(number, self.place.node_rank).await;
            errors = if matches!(receipt, Some(Receipt::Error(_))) { errors + 1 } else { 0 };
            if let Some(Receipt::Error(error)) = receipt.filter(|_| errors >= MOST_ERRORS) {
                return Err(Error::Refused(error));
            }
            (next, last) = (number + 1, Some((number, bulletin)));
        }
    }
}
