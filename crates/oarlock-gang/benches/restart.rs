//! Prints the seconds from a rank's death until every node has the next attempt's orders, for three sizes of gang.
//! All other ranks report a lost peer, and every message is encoded and decoded as on the wire.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use oarlock_gang::{Command, Coordinator, Input, NodeId};
use oarlock_types::{FailureKind, Fault, Join, Order, Policy, Report};

const RANKS: u32 = 8;
const TRIALS: usize = 5;

fn restart(nodes: u32) -> io::Result<Duration> {
    let mut coordinator = Coordinator::new(Policy { retries: 1, ..Policy::of_size(nodes) });
    for node in 0..nodes {
        let join = Join {
            name: format!("n{node}"),
            ranks: RANKS,
            endpoint: None,
            node_rank: Some(node),
            min_nodes: nodes,
            max_nodes: nodes,
        };
        coordinator.handle(Duration::ZERO, Input::Joined(NodeId(node.into()), join));
    }
    let faults = (0..nodes * RANKS).rev().map(|rank| {
        let fault = Fault {
            lost_peer: rank > 0,
            detail: "x".repeat(2000),
            ..Fault::new(FailureKind::Exception, "raised")
        };
        (rank / RANKS, Report::Faulted { rank, fault })
    });
    let reports = faults.chain((0..nodes).map(|node| (node, Report::Idle)));
    let lines = reports
        .map(|(node, report)| Ok((node, serde_json::to_vec(&report)?)))
        .collect::<io::Result<Vec<_>>>()?;

    let (began, mut started) = (Instant::now(), 0);
    for (node, line) in lines {
        for command in coordinator
            .handle(began.elapsed(), Input::Reported(NodeId(node.into()), serde_json::from_slice(&line)?))
        {
            let (order, copies) = match command {
                Command::Send(_, order) => (order, 1),
                Command::Publish(event) => (Order::Record(event), nodes),
                Command::Claim => continue,
            };
            started += u32::from(matches!(order, Order::Start(_)));
            (0..copies)
                .try_for_each(|_| serde_json::to_vec(&order).map(|line| drop(std::hint::black_box(line))))?;
        }
    }
    assert_eq!(started, nodes);
    Ok(began.elapsed())
}

fn main() -> io::Result<()> {
    for nodes in [128, 1024, 8192] {
        let mut times = (0..TRIALS).map(|_| restart(nodes)).collect::<io::Result<Vec<_>>>()?;
        times.sort();
        writeln!(io::stdout(), "{}", times[TRIALS / 2].as_secs_f64())?;
    }
    Ok(())
}
