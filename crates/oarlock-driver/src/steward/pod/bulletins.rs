//! What a job's steward tells its other pods, in order. Each is created once, so two stewards cannot both go on.

use std::io;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_store::Locker;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::cluster::posting::Terms;

const BULLETINS: &str = "bulletins";

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Bulletin {
    /// A stint has its bulletin's number.
    Stint {
        terms: Terms,
        host: String,
    },
    Over {
        has_succeeded: bool,
    },
}

#[derive(Clone)]
pub(super) struct Bulletins(pub(super) Locker);

/// The longest pause between a pod's looks at the store.
pub(super) fn slowest(nodes: u32) -> Duration {
    Duration::from_millis(1000 + 5 * u64::from(nodes))
}

impl Bulletins {
    pub(super) async fn get(&self, number: u32) -> io::Result<Option<Bulletin>> {
        let locker = self.0.clone();
        off_loop(move || locker.get(&format!("{BULLETINS}/{number}"))).await
    }

    pub(super) async fn latest(&self) -> io::Result<Option<(u32, Bulletin)>> {
        let locker = self.0.clone();
        let names = off_loop(move || locker.names(BULLETINS)).await?;
        let Some(number) = names.iter().flat_map(|name| name.parse()).max() else { return Ok(None) };
        Ok(self.get(number).await?.map(|bulletin| (number, bulletin)))
    }

    /// False if another steward has.
    pub(super) async fn post(&self, number: u32, bulletin: Bulletin) -> io::Result<bool> {
        let locker = self.0.clone();
        off_loop(move || locker.create(&format!("{BULLETINS}/{number}"), &bulletin)).await
    }

    /// Waits for that one, and returns the latest.
    pub(super) async fn from(&self, number: u32, nodes: u32) -> (u32, Bulletin) {
        let began = Instant::now();
        loop {
            if let Ok(Some(_)) = self.get(number).await
                && let Ok(Some(latest)) = self.latest().await
            {
                return latest;
            }
            tokio::time::sleep((began.elapsed() / 10).clamp(slowest(nodes) / 40, slowest(nodes))).await;
        }
    }

    /// Says that this pod has outlived its node of that stint, whose log is stored.
    pub(super) async fn leave(&self, stint: u32, node_rank: u32) {
        let locker = self.0.clone();
        off_loop(move || locker.put_bytes(&format!("left/{stint}/{node_rank}"), b"")).await.ok();
    }

    pub(super) async fn have_left(&self, stint: u32) -> Vec<u32> {
        let locker = self.0.clone();
        let names = off_loop(move || locker.names(&format!("left/{stint}"))).await.unwrap_or_default();
        names.iter().flat_map(|name| name.parse()).collect()
    }
}
