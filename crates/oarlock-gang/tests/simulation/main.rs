//! The coordinator's promises, over random gangs, faults and orders of delivery.

mod cases;
mod cluster;

use std::collections::BTreeMap;

use cluster::{Cluster, Strike};
use oarlock_types::{Event, FailureKind, Outcome};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
struct Scenario {
    sizes: Vec<u32>,
    retries: u32,
    strikes: Vec<(u32, Strike)>,
    seed: u64,
}

impl Scenario {
    fn run(&self) -> Cluster {
        let mut cluster = Cluster::new(&self.sizes, self.retries, self.strikes.clone(), self.seed);
        cluster.run();
        cluster
    }

    fn world_size(&self) -> u32 {
        self.sizes.iter().sum()
    }

    fn node_of(&self, rank: u32) -> String {
        let ends = (1..=self.sizes.len()).map(|nodes| self.sizes[..nodes].iter().sum::<u32>());
        format!("n{}", ends.take_while(|end| *end <= rank).count())
    }

    fn attempts(&self) -> usize {
        let until_fatal = self.strikes.iter().position(|(_, strike)| *strike == Strike::Fatal);
        until_fatal.unwrap_or(self.strikes.len()).min(self.retries as usize) + 1
    }
}

fn scenario() -> impl Strategy<Value = Scenario> {
    let kinds = vec![Strike::Raise, Strike::Fatal, Strike::Kill, Strike::Leave, Strike::LoseNode];
    let strikes = prop::collection::vec((any::<u32>(), prop::sample::select(kinds)), 0..5);
    (prop::collection::vec(1..5u32, 1..7), 0..5u32, strikes, any::<u64>()).prop_map(
        |(sizes, retries, strikes, seed)| {
            let world_size: u32 = sizes.iter().sum();
            let possible = |(rank, strike): (u32, Strike)| match (rank % world_size, strike) {
                // The coordinator does not outlive its own node, and a lone rank has nobody to leave.
                (rank, Strike::LoseNode) if rank < sizes[0] => (rank, Strike::Kill),
                (rank, Strike::Leave) if world_size == 1 => (rank, Strike::Raise),
                other => other,
            };
            Scenario { strikes: strikes.into_iter().map(possible).collect(), sizes, retries, seed }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_node_gets_the_same_attempt_numbers(scenario in scenario()) {
        let mut nodes_by_attempt = BTreeMap::new();
        for (assignment, _) in scenario.run().starts {
            *nodes_by_attempt.entry(assignment.attempt).or_insert(0) += 1;
        }
        let expected = (0..scenario.attempts() as u32).map(|attempt| (attempt, scenario.sizes.len()));
        prop_assert_eq!(nodes_by_attempt, expected.collect());
    }

    #[test]
    fn each_rank_is_assigned_once(scenario in scenario()) {
        let starts = scenario.run().starts;
        for attempt in 0..scenario.attempts() as u32 {
            let mut ranks = Vec::new();
            for (assignment, count) in starts.iter().filter(|(assignment, _)| assignment.attempt == attempt) {
                prop_assert_eq!(assignment.world_size, scenario.world_size());
                prop_assert_eq!(scenario.node_of(assignment.first_rank), format!("n{}", assignment.node_rank));
                ranks.extend(assignment.first_rank..assignment.first_rank + count);
            }
            ranks.sort();
            prop_assert_eq!(ranks, (0..scenario.world_size()).collect::<Vec<_>>());
        }
    }

    #[test]
    fn there_is_exactly_one_outcome(scenario in scenario()) {
        let events = scenario.run().events;
        prop_assert_eq!(events.iter().filter(|event| matches!(event, Event::Ended { .. })).count(), 1);
        let Some(Event::Ended { outcome }) = events.last() else { panic!("an event followed the outcome") };
        let last = scenario.attempts() as u32 - 1;
        if scenario.attempts() > scenario.strikes.len() {
            let result_rank = (scenario.world_size() > 1).then_some(1);
            prop_assert_eq!(outcome, &Outcome::Succeeded { attempt: last, result_rank });
        } else {
            let failed_last = matches!(outcome, Outcome::Failed { attempt, .. } if *attempt == Some(last));
            prop_assert!(failed_last, "{:?}", outcome);
        }
    }

    #[test]
    fn the_injected_fault_is_the_one_blamed(scenario in scenario()) {
        let blamed: Vec<_> = scenario.run().events.into_iter().filter_map(|event| match event {
            Event::AttemptEnded { failure, .. } => failure.map(|failure| (failure.kind, failure.rank, failure.node)),
            _ => None,
        }).collect();
        let injected: Vec<_> = scenario.strikes.iter().take(scenario.attempts()).map(|&(rank, strike)| {
            let node = Some(scenario.node_of(rank));
            match strike {
                Strike::Raise | Strike::Fatal => (FailureKind::Exception, Some(rank), node),
                Strike::Kill => (FailureKind::Signal, Some(rank), node),
                Strike::Leave => (FailureKind::Exit, Some(rank), node),
                Strike::LoseNode => (FailureKind::NodeLost, None, node),
            }
        }).collect();
        prop_assert_eq!(blamed, injected);
    }
}
