//! Finds out what ended a stint. Nodes see only a signal or a silence, and the cluster knows what was behind it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use oarlock_backends::kubernetes::{Api, DEATHS, Death};
use oarlock_os::off_loop;
use oarlock_store::{Locker, Take};
use oarlock_types::{Failure, FailureKind};
use tokio::time::Instant;

use super::Pod;

/// A kubelet reports within seconds, and a Job waits 10 s or more before it replaces a pod.
const FOR_A_LOSS: Duration = Duration::from_secs(10);
const FOR_AN_EVICTION: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A pod's times are whole seconds, by another machine's clock.
const SKEW: SignedDuration = SignedDuration::from_secs(5);
const UNTOLD: &str = "Kubernetes has not said why. If it was for memory, a higher limit helps. A pod can ask only if \
    its service account has the Role in docs/kubernetes.md.";

/// Those that a watcher has stored, and those that the cluster tells this pod. Blocks.
fn deaths(locker: &Locker, api: Option<&Api>, job: &str) -> Vec<Death> {
    let stored = locker.names(DEATHS).unwrap_or_default().into_iter();
    let stored = stored.filter_map(|name| locker.get(&format!("{DEATHS}/{name}")).ok().flatten());
    stored.chain(api.and_then(|api| api.deaths(job).ok()).unwrap_or_default()).collect()
}

impl Pod {
    /// The attempt that the last stint ended in, and why. `is_replacement` says that its steward was another.
    pub(super) fn inquest(
        &self,
        past: &Take,
        is_replacement: bool,
        is_elastic: bool,
    ) -> impl Future<Output = Option<(u32, Failure)>> + use<> {
        let is_told =
            |attempt| past.departures.values().any(|(departure, _)| departure.attempt == Some(attempt));
        let (last, stint) = (past.attempts.last().filter(|last| !is_told(last.attempt)).cloned(), past.term);
        let (bulletins, job) = (self.bulletins.clone(), self.orders.job.clone());
        let profile = self.parcel.heritage.profile.clone();
        async move {
            let last = last?;
            let seen = match (last.failure, last.ended) {
                (Some(seen), _) if matches!(seen.kind, FailureKind::NodeLost | FailureKind::Preempted) => {
                    seen
                }
                (_, Some(_)) => return None,
                _ if is_replacement => {
                    Failure::of_node(FailureKind::NodeLost, &format!("{job}-0"), "was lost")
                }
                _ => {
                    return Some((
                        last.attempt,
                        Failure::new(FailureKind::NodeLost, "the first pod's agent died"),
                    ));
                }
            };
            let number = seen.node.as_ref().and_then(|node| node.rsplit_once('/')?.1.parse().ok());
            let (node_rank, since): (u32, Timestamp) = (number.unwrap_or_default(), last.started - SKEW);
            let patience = match seen.kind {
                FailureKind::NodeLost if !is_elastic => FOR_A_LOSS,
                FailureKind::Preempted if is_elastic || node_rank == 0 => Duration::ZERO,
                _ => FOR_AN_EVICTION,
            };
            let (began, api) = (Instant::now(), off_loop(move || Api::of_profile(&profile).ok()).await);
            loop {
                let (locker, api, job) = (bulletins.0.clone(), api.clone(), job.clone());
                let deaths = off_loop(move || deaths(&locker, api.as_ref(), &job)).await.into_iter();
                let its = deaths.filter(|death| death.node_rank == node_rank && death.time >= since);
                if let Some(death) = its.max_by_key(|death| death.time) {
                    return Some((last.attempt, death.failure));
                }
                let is_lost = seen.kind == FailureKind::NodeLost;
                if is_lost && bulletins.have_left(stint).await.contains(&node_rank) {
                    return Some((last.attempt, seen));
                } else if began.elapsed() >= patience {
                    return Some((
                        last.attempt,
                        Failure { detail: if is_lost { UNTOLD } else { "" }.into(), ..seen },
                    ));
                }
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
    }
}
