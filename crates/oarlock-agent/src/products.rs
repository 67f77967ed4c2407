//! What a task's ranks returned or raised, on its way to the store and the cache.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::uses::Surroundings;
use oarlock_store::{CacheEntry, CacheKey, Owner, Store};
use oarlock_types::{Call, Event, JobSpec, Notice, Outcome, Product, Uses, Value};

use crate::Notices;
use crate::rank::Node;

const PROGRESS_EVERY: Duration = Duration::from_millis(200);

/// Sends a rank's blobs to a store on S3.
pub(crate) async fn publish(node: &Node, product: &Product) -> io::Result<()> {
    let store = node.store.as_ref().filter(|store| store.is_remote());
    let (Some(store), Some(value), Some(call)) = (store, product.value.clone(), node.spec.job.call()) else {
        return Ok(());
    };
    let (theirs, owner, before) = (store.clone(), Owner(call.job.clone()), store.progress.get());
    let mut publishing = pin!(off_loop(move || theirs.publish(&owner, &value)));
    loop {
        let published = tokio::time::timeout(PROGRESS_EVERY, &mut publishing).await;
        let (done, total) = store.progress.get();
        node.notices.send(Notice::Progress(done - before.0, total - before.0));
        if let Ok(published) = published {
            return published;
        }
    }
}

/// Of one attempt's ranks, on all nodes.
#[derive(Default)]
pub(crate) struct Products {
    values: BTreeMap<u32, (Option<Value>, bool)>,
    /// What any of them used.
    uses: Uses,
    /// The job has run at another size than its key says, from checkpoints that another call made, or not to its end.
    pub(crate) is_unlike_its_key: bool,
}

impl Products {
    pub(crate) fn add(&mut self, rank: u32, product: Product) {
        self.values.insert(rank, (product.value, product.bound_to_run));
        self.uses.extend(product.uses);
    }

    pub(crate) fn begin_attempt(&mut self, has_full_size: bool) {
        *self = Self { is_unlike_its_key: self.is_unlike_its_key || !has_full_size, ..Self::default() };
    }

    /// Picks the value that counts, and caches it where that is asked for and safe.
    pub(crate) async fn settle(
        mut self,
        job: &JobSpec,
        call: &Call,
        outcome: &Outcome,
        store: Option<Store>,
        notices: &Notices,
    ) -> Event {
        let rank = match outcome {
            Outcome::Succeeded { result_rank, .. } => *result_rank,
            Outcome::Failed { failure, .. } => failure.rank,
            Outcome::Cancelled { .. } => None,
        };
        let (value, bound_to_run) = rank.and_then(|rank| self.values.remove(&rank)).unwrap_or_default();
        if !matches!(outcome, Outcome::Succeeded { .. }) {
            return Event::Produced { value, uses: Uses::default() };
        }
        let (task, surroundings) =
            (&job.name, Surroundings { setting: call.setting.clone(), env: job.env.clone() });
        let uses = surroundings.resolve(self.uses);
        if let Some(((parts, inputs), store)) =
            call.cache.clone().zip(store).filter(|_| !bound_to_run && !self.is_unlike_its_key)
        {
            let key = CacheKey::new(task, &parts);
            let entry = CacheEntry { job: call.job.clone(), parts, uses: uses.clone(), value: value.clone() };
            let remember = move || match store.changed_reference(&inputs)? {
                Some(location) => Err(io::Error::other(format!("{location} has changed since the call"))),
                None => store.remember(&key, &entry),
            };
            if let Err(error) = off_loop(remember).await {
                notices.warn(format!("the result of {task} is not cached: {error}"));
            }
        }
        Event::Produced { value, uses }
    }
}
