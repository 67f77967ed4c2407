//! Reads the ranks' stacks: which of them are alike, and which rank the others are waiting for.

use std::collections::BTreeMap;

use oarlock_types::{RankSet, Responsiveness, Sighting};

/// Frames in these, nearest the top, wait for peers.
const WAITING_IN: [&str; 9] = [
    "/tensorflow/python/",
    "/jax/_src/",
    "/oarlock/tensorflow.py",
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    "/deepspeed/comm/",
    "/horovod/",
    "/oarlock/torch/_group.py",
];

impl Absence {
    fn of(sightings: &[&Sighting], how: &'static str) -> Option<Self> {
        let mut ranks = RankSet::default();
        sightings.iter().for_each(|each| ranks.push(each.rank));
        Some(Self { rank: sightings.first()?.rank, ranks, how })
    }

    /// Completes the sentence "rank 5 on n2 ...".
    pub(crate) fn summary(&self) -> String {
        match self.ranks.count {
            1 => self.how.into(),
            _ => format!("{} (so too: {})", self.how, self.ranks),
        }
    }
}

pub(crate) struct Absence {
    pub(crate) rank: u32,
    ranks: RankSet,
    how: &'static str,
}

fn is_waiting(sighting: &Sighting) -> bool {
    let main_thread = sighting.stack.split("\n\n").next().unwrap_or_default();
    let top = main_thread.lines().rfind(|line| line.trim_start().starts_with("File "));
    top.is_some_and(|frame| WAITING_IN.iter().any(|place| frame.contains(place)))
}

/// `sightings` are in order of rank. With `peers_gave_up`, the ranks that waited are not among them.
pub(crate) fn absent(sightings: &[Sighting], peers_gave_up: bool) -> Option<Absence> {
    let those = |is: &dyn Fn(&Sighting) -> bool| sightings.iter().filter(|each| is(each)).collect::<Vec<_>>();
    let some = |is: &dyn Fn(&Sighting) -> bool| Some(those(is)).filter(|found| found.len() < sightings.len());
    let most = sightings.iter().filter_map(|each| each.collectives).max();
    let least = sightings.iter().filter_map(|each| each.collectives).min();
    let is_behind = |each: &Sighting| least < most && each.collectives == least;
    let is_alone = sightings.len() == 1;
    let lone_how = if peers_gave_up { "stopped answering its peers" } else { "is stuck" };
    let candidates = [
        (Some(those(&|each| each.responsiveness == Responsiveness::Stopped)), "is stopped by a signal"),
        (
            Some(those(&|each| each.responsiveness == Responsiveness::Unresponsive && !is_waiting(each))),
            "holds the GIL, or is stuck in the kernel",
        ),
        (is_alone.then(|| those(&|_| true)), lone_how),
        (
            some(&|each| is_behind(each) && !is_waiting(each)),
            "has not reached the collective that others wait in",
        ),
        (some(&|each| !is_waiting(each)), "has not reached the collective that others wait in"),
        (some(&is_behind), "has begun fewer collectives than the others"),
        // JAX may wait below any line.
        (some(&|each| !each.is_blocked), "is busy or asleep, while others wait"),
        (peers_gave_up.then(|| those(&|each| !is_waiting(each))), lone_how),
    ];
    candidates.into_iter().find_map(|(found, how)| Absence::of(&found?, how))
}

/// Identical stacks stand once. That of `first` leads, and the others follow from the rarest.
pub(crate) fn grouped(sightings: &[Sighting], first: Option<u32>, most_groups: usize) -> String {
    let mut groups: BTreeMap<_, (RankSet, bool)> = BTreeMap::new();
    for each in sightings {
        let (ranks, leads) = groups.entry((each.responsiveness, &each.stack)).or_default();
        ranks.push(each.rank);
        *leads |= Some(each.rank) == first;
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, (ranks, leads))| (!leads, ranks.count, ranks.ranks.first().copied()));
    let mut blocks: Vec<_> = groups
        .iter()
        .take(most_groups)
        .map(|((responsiveness, stack), (ranks, _))| {
            let note = match responsiveness {
                Responsiveness::Stopped => " (stopped by a signal)",
                Responsiveness::Unresponsive => " (Python does not answer)",
                Responsiveness::Running => "",
            };
            let stack = if stack.is_empty() { "  no Python stack" } else { stack.trim_end() };
            format!("{ranks}{note}:\n{stack}")
        })
        .collect();
    if groups.len() > most_groups {
        blocks.push(format!("... and {} more stacks", groups.len() - most_groups));
    }
    blocks.join("\n\n")
}
