//! Finds the cause of a failed attempt. It goes by what each rank reported and in which order the
//! reports arrived, never by the nodes' clocks.

use std::collections::BTreeMap;
use std::time::Duration;

use oarlock_types::{Duty, Failure, FailureKind, Fault, Sighting, duration};

use crate::hang;

/// In a failure, which every node is sent.
const MOST_STACKS: usize = 6;

#[derive(Clone)]
enum Fate {
    Running,
    Finished {
        has_result: bool,
    },
    Faulted(Box<Fault>),
    /// Its node was lost.
    Vanished,
}

enum Cause {
    Rank(u32),
    Other(Box<Failure>),
}

pub(crate) struct Evidence {
    fates: Vec<Fate>,
    running: u32,
    /// Those that need not finish, and how many of the others have not.
    helpers: BTreeMap<u32, Duty>,
    owed: u32,
    cause: Option<Cause>,
    first_finished: Option<u32>,
    first_to_lose_peer: Option<u32>,
}

impl Evidence {
    pub(crate) fn new(world_size: u32, duties: &[(u32, Duty)]) -> Self {
        Self {
            fates: vec![Fate::Running; world_size as usize],
            running: world_size,
            helpers: duties.iter().copied().collect(),
            owed: world_size - duties.len() as u32,
            cause: None,
            first_finished: None,
            first_to_lose_peer: None,
        }
    }

    /// A rank's first fate stands.
    fn settle(&mut self, rank: u32, fate: Fate) -> bool {
        let slot = &mut self.fates[rank as usize];
        let was_running = matches!(slot, Fate::Running);
        if was_running {
            *slot = fate;
            self.running -= 1;
        }
        was_running
    }

    pub(crate) fn finished(&mut self, rank: u32, has_result: bool) {
        if self.settle(rank, Fate::Finished { has_result }) && !self.helpers.contains_key(&rank) {
            self.owed -= 1;
            if self.cause.is_none() {
                self.first_finished.get_or_insert(rank);
            }
        }
    }

    pub(crate) fn serves(&mut self, rank: u32) {
        if self.is_running(rank) && !self.helpers.contains_key(&rank) {
            self.helpers.insert(rank, Duty::Serve);
            self.owed -= 1;
        }
    }

    pub(crate) fn duty(&self, rank: u32) -> Duty {
        self.helpers.get(&rank).copied().unwrap_or_default()
    }

    pub(crate) fn follows(&self, rank: u32) -> bool {
        matches!(self.duty(rank), Duty::Follow(_))
    }

    /// The longest time that a rank which is still running may take after the others.
    pub(crate) fn afterwork(&self) -> Option<Duration> {
        let time = |(rank, duty): (&u32, &Duty)| {
            if let Duty::Follow(time) = duty { self.is_running(*rank).then_some(*time) } else { None }
        };
        self.helpers.iter().filter_map(time).max()
    }

    pub(crate) fn faulted(&mut self, rank: u32, fault: Fault) {
        let (lost_peer, fatal) = (fault.lost_peer, fault.fatal);
        if !self.settle(rank, Fate::Faulted(Box::new(fault))) {
            return;
        }
        if lost_peer {
            self.first_to_lose_peer.get_or_insert(rank);
        } else if self.cause.is_none() || (fatal && !self.is_fatal()) {
            // `Fatal` takes the place of an earlier error, since it is why the job ends.
            self.cause = Some(Cause::Rank(rank));
        }
    }

    /// Returns whether any of the ranks had work left.
    pub(crate) fn vanished(&mut self, ranks: std::ops::Range<u32>) -> bool {
        ranks.filter(|rank| self.settle(*rank, Fate::Vanished)).count() > 0
    }

    /// A failure that belongs to no rank. It is the cause unless one is known.
    pub(crate) fn struck(&mut self, failure: Failure) {
        self.cause.get_or_insert(Cause::Other(Box::new(failure)));
    }

    pub(crate) fn has_cause(&self) -> bool {
        self.cause.is_some()
    }

    pub(crate) fn has_symptoms(&self) -> bool {
        self.first_to_lose_peer.is_some()
    }

    pub(crate) fn all_accounted_for(&self) -> bool {
        self.running == 0
    }

    pub(crate) fn any_finished(&self) -> bool {
        self.first_finished.is_some()
    }

    pub(crate) fn culprit(&self) -> Option<u32> {
        match self.cause {
            Some(Cause::Rank(rank)) => Some(rank),
            _ => None,
        }
    }

    pub(crate) fn is_fatal(&self) -> bool {
        self.culprit()
            .or(self.first_to_lose_peer)
            .and_then(|rank| self.fault(rank))
            .is_some_and(|fault| fault.fatal)
    }

    fn fault(&self, rank: u32) -> Option<&Fault> {
        match &self.fates[rank as usize] {
            Fate::Faulted(fault) => Some(fault),
            _ => None,
        }
    }

    fn ranks(&self) -> impl Iterator<Item = (u32, &Fate)> {
        (0..).zip(&self.fates)
    }

    /// All that must.
    pub(crate) fn all_finished(&self) -> bool {
        self.owed == 0
    }

    pub(crate) fn result_rank(&self) -> Option<u32> {
        self.ranks()
            .find(|(rank, fate)| {
                matches!(fate, Fate::Finished { has_result: true }) && self.duty(*rank) != Duty::Serve
            })
            .map(|(rank, _)| rank)
    }

    pub(crate) fn is_running(&self, rank: u32) -> bool {
        matches!(self.fates.get(rank as usize), Some(Fate::Running))
    }

    /// Ranks lost a peer, yet no rank gave a reason. Blames whoever they were waiting for.
    pub(crate) fn blame_the_absent<'a>(&mut self, sightings: &[Sighting], node_of: impl Fn(u32) -> &'a str) {
        let Some(witness) = self.first_to_lose_peer.filter(|_| self.cause.is_none()) else { return };
        let silent = self.ranks().find(|(_, fate)| matches!(fate, Fate::Running)).map(|(rank, _)| rank);
        let absent = match (self.first_finished, hang::absent(sightings, true), silent) {
            (Some(rank), ..) => {
                Some((rank, FailureKind::Exit, "finished while other ranks were waiting for it".into()))
            }
            (None, Some(absence), _) => Some((absence.rank, FailureKind::Hang, absence.summary())),
            (None, None, Some(rank)) if self.running == 1 => {
                Some((rank, FailureKind::Hang, "stopped answering its peers".into()))
            }
            _ => None,
        };
        self.cause = Some(match absent {
            None => Cause::Rank(witness),
            Some((rank, kind, summary)) => {
                let seen = self.fault(witness).map_or("", |fault| &fault.detail);
                let stacks = hang::grouped(sightings, Some(rank), MOST_STACKS);
                let detail = format!("{stacks}\n\nRank {witness} saw:\n{seen}").trim_start().into();
                let fault = Fault { detail, ..Fault::new(kind, summary) };
                Cause::Other(Box::new(rank_failure(rank, node_of(rank), &fault)))
            }
        });
    }

    pub(crate) fn verdict<'a>(&self, node_of: impl Fn(u32) -> &'a str) -> Option<Failure> {
        let mut failure = match self.cause.as_ref()? {
            Cause::Rank(rank) => rank_failure(*rank, node_of(*rank), self.fault(*rank)?),
            Cause::Other(failure) => (**failure).clone(),
        };
        let blamed = failure.rank;
        for (rank, fate) in self.ranks().filter(|(rank, _)| Some(*rank) != blamed) {
            match fate {
                Fate::Running => failure.stopped.push(rank),
                Fate::Faulted(fault) if fault.lost_peer => failure.consequences.push(rank),
                Fate::Faulted(_) => failure.also_failed.push(rank),
                Fate::Finished { .. } | Fate::Vanished => {}
            }
        }
        Some(failure)
    }
}

fn rank_failure(rank: u32, node: &str, fault: &Fault) -> Failure {
    Failure {
        rank: Some(rank),
        node: Some(node.into()),
        detail: fault.detail.clone(),
        ..Failure::new(fault.kind, format!("rank {rank} on {node} {}", fault.summary))
    }
}

pub(crate) fn stall<'a>(
    sightings: &[Sighting],
    lasted: Duration,
    node_of: impl Fn(u32) -> &'a str,
) -> Failure {
    let (absence, stalled) =
        (hang::absent(sightings, false), format!("no progress for {}", duration::brief(lasted)));
    let detail = hang::grouped(sightings, absence.as_ref().map(|absence| absence.rank), MOST_STACKS);
    match absence {
        Some(absence) => {
            let summary = format!("{}: {stalled}", absence.summary());
            rank_failure(
                absence.rank,
                node_of(absence.rank),
                &Fault { detail, ..Fault::new(FailureKind::Hang, summary) },
            )
        }
        None => Failure {
            detail,
            ..Failure::new(FailureKind::Hang, format!("{stalled}, and no rank stands out"))
        },
    }
}
