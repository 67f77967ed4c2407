//! Decisions that depend on the time, or on nodes that come and go.

use std::time::Duration;

use oarlock_gang::{Command, Coordinator, Input, NodeId};
use oarlock_types::{Event, FailureKind, Fault, Join, Order, Outcome, Policy, Report, Signal};

use crate::cluster::{join, lost_peer};

/// Nodes of one rank each, so node and rank have the same number.
struct Gang {
    policy: Policy,
    coordinator: Coordinator,
    now: Duration,
    commands: Vec<Command>,
}

impl Gang {
    fn new(policy: Policy, nodes: u32) -> Self {
        let coordinator = Coordinator::new(policy.clone());
        let mut gang = Self { policy, coordinator, now: Duration::ZERO, commands: Vec::new() };
        (0..nodes).for_each(|node| gang.join(node));
        gang
    }

    fn feed(&mut self, input: Input) {
        self.commands.extend(self.coordinator.handle(self.now, input));
    }

    fn join(&mut self, node: u32) {
        self.feed(Input::Joined(NodeId(node.into()), join(node, 1, &self.policy)));
    }

    fn report(&mut self, node: u32, report: Report) {
        self.feed(Input::Reported(NodeId(node.into()), report));
    }

    fn fault(&mut self, rank: u32, fault: Fault) {
        self.report(rank, Report::Faulted { rank, fault });
    }

    fn idle(&mut self, nodes: u32) {
        (0..nodes).for_each(|node| self.report(node, Report::Idle));
    }

    fn wait(&mut self) {
        self.now = self.coordinator.deadline().expect("something is due");
        self.feed(Input::Tick);
    }

    fn events(&self) -> impl Iterator<Item = &Event> {
        self.commands
            .iter()
            .filter_map(|command| if let Command::Publish(event) = command { Some(event) } else { None })
    }

    fn world_sizes(&self) -> Vec<u32> {
        let size = |event: &Event| {
            if let Event::AttemptStarted { world_size, .. } = event { Some(*world_size) } else { None }
        };
        self.events().filter_map(size).collect()
    }

    fn message(&self) -> &str {
        match self.events().last() {
            Some(Event::Ended { outcome: Outcome::Failed { failure, .. } }) => &failure.message,
            other => panic!("the job has not failed: {other:?}"),
        }
    }
}

fn raised() -> Fault {
    Fault::new(FailureKind::Exception, "raised ValueError")
}

#[test]
fn a_rank_that_finished_is_not_blamed_for_a_peers_own_error() {
    let mut gang = Gang::new(Policy::of_size(3), 3);
    gang.report(0, Report::Finished { rank: 0, has_result: false });
    gang.fault(1, lost_peer());
    gang.fault(2, raised());
    gang.idle(3);
    assert_eq!(gang.message(), "rank 2 on n2 raised ValueError");
}

#[test]
fn the_one_silent_rank_is_blamed_for_its_peers_errors() {
    let mut gang = Gang::new(Policy::of_size(3), 3);
    gang.fault(0, lost_peer());
    gang.fault(2, lost_peer());
    gang.wait();
    (0..3).for_each(|node| gang.report(node, Report::Saw(Vec::new())));
    gang.idle(3);
    assert_eq!(gang.message(), "rank 1 on n1 stopped answering its peers");
}

#[test]
fn a_broken_network_is_reported_by_its_first_witness() {
    let mut gang = Gang::new(Policy::of_size(2), 2);
    gang.fault(1, lost_peer());
    gang.fault(0, lost_peer());
    gang.idle(2);
    assert_eq!(gang.message(), "rank 1 on n1 raised RuntimeError");
}

#[test]
fn the_timeout_is_for_each_attempt() {
    let mut gang =
        Gang::new(Policy { retries: 1, timeout: Some(Duration::from_secs(20)), ..Policy::of_size(1) }, 1);
    for attempt in 1..=2 {
        gang.wait();
        assert_eq!(gang.now.as_secs(), 20 * attempt);
        gang.idle(1);
    }
    assert_eq!(gang.message(), "it ran past its timeout of 20s");
}

#[test]
fn a_node_that_never_comes_is_named() {
    let mut gang = Gang::new(Policy::of_size(3), 1);
    gang.join(2);
    gang.wait();
    assert_eq!(gang.message(), "only 2 of 3 nodes joined within 10m 0s; node 1 is missing");
}

#[test]
fn a_node_that_never_stops_does_not_hold_the_outcome_back() {
    let mut gang = Gang::new(Policy::of_size(2), 2);
    gang.fault(0, raised());
    gang.idle(1);
    gang.wait();
    assert_eq!(gang.message(), "rank 0 on n0 raised ValueError");
}

#[test]
fn a_range_of_sizes_grows_and_shrinks_with_no_retry() {
    let mut gang = Gang::new(Policy { min_nodes: 1, ..Policy::of_size(3) }, 2);
    assert!(gang.world_sizes().is_empty());
    gang.wait();
    gang.join(2);
    gang.idle(2);
    gang.feed(Input::Disconnected(NodeId(1)));
    gang.idle(3);
    assert_eq!(gang.world_sizes(), [2, 3, 2]);
}

#[test]
fn a_cancelled_job_is_not_retried_whatever_its_ranks_do() {
    let mut gang = Gang::new(Policy { retries: 5, ..Policy::of_size(2) }, 2);
    gang.fault(1, raised());
    gang.report(0, Report::Leaving(Signal::INT));
    gang.idle(2);
    assert_eq!(
        gang.events().last(),
        Some(&Event::Ended { outcome: Outcome::Cancelled { signal: Signal::INT } })
    );
}

#[test]
fn a_node_that_does_not_fit_is_refused_and_harms_nobody() {
    let policy = Policy::of_size(2);
    let mut gang = Gang::new(policy.clone(), 2);
    for (id, join, reason) in [
        (7, join(1, 1, &policy), "--node-rank 1 is taken by n1"),
        (
            8,
            Join { max_nodes: 3, ..join(2, 1, &policy) },
            "this node has --nnodes 2:3, but the job has --nnodes 2",
        ),
    ] {
        gang.commands.clear();
        gang.feed(Input::Joined(NodeId(id), join));
        gang.feed(Input::Disconnected(NodeId(id)));
        assert_eq!(gang.commands, [Command::Send(NodeId(id), Order::Refuse(reason.into()))]);
    }
}
