//! Simulated agents around a real coordinator. A seed decides the order in which they act and in
//! which their messages arrive; each link keeps its own order, as TCP does.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use oarlock_gang::{Command, Coordinator, Input, NodeId};
use oarlock_types::{Assignment, Event, FailureKind, Fault, Join, Order, Policy, Report};

/// What strikes one rank, or its node, in one attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Strike {
    Raise,
    Fatal,
    Kill,
    /// Exits with 0 while its peers wait.
    Leave,
    /// The agent dies, and another takes its place.
    LoseNode,
}

#[derive(Clone, Copy, PartialEq)]
enum Rank {
    Running,
    /// Its peers have lost it, but it has yet to say why.
    Dying(Strike),
    Gone,
}

struct Agent {
    join: Join,
    inbox: VecDeque<Order>,
    outbox: VecDeque<Input>,
    assignment: Option<Assignment>,
    ranks: Vec<Rank>,
    alive: bool,
}

pub(crate) struct Cluster {
    pub(crate) coordinator: Coordinator,
    pub(crate) now: Duration,
    pub(crate) events: Vec<Event>,
    /// Every start that was ordered, with the node's number of ranks.
    pub(crate) starts: Vec<(Assignment, u32)>,
    /// For each attempt, the rank that is struck.
    strikes: Vec<(u32, Strike)>,
    struck_attempts: u32,
    agents: BTreeMap<NodeId, Agent>,
    rng: fastrand::Rng,
}

pub(crate) fn join(node_rank: u32, ranks: u32, policy: &Policy) -> Join {
    let (min_nodes, max_nodes) = (policy.min_nodes, policy.max_nodes);
    Join {
        name: format!("n{node_rank}"),
        ranks,
        endpoint: None,
        node_rank: Some(node_rank),
        min_nodes,
        max_nodes,
    }
}

pub(crate) fn lost_peer() -> Fault {
    Fault { lost_peer: true, ..Fault::new(FailureKind::Exception, "raised RuntimeError") }
}

impl Cluster {
    pub(crate) fn new(sizes: &[u32], retries: u32, strikes: Vec<(u32, Strike)>, seed: u64) -> Self {
        let policy = Policy { retries, ..Policy::of_size(sizes.len() as u32) };
        let mut cluster = Self {
            coordinator: Coordinator::new(policy.clone()),
            now: Duration::ZERO,
            events: Vec::new(),
            starts: Vec::new(),
            strikes,
            struck_attempts: 0,
            agents: BTreeMap::new(),
            rng: fastrand::Rng::with_seed(seed),
        };
        (0..).zip(sizes).for_each(|(node_rank, ranks)| cluster.add(join(node_rank, *ranks, &policy)));
        cluster
    }

    fn add(&mut self, join: Join) {
        let id = NodeId(self.agents.len() as u64);
        let outbox = VecDeque::from([Input::Joined(id, join.clone())]);
        let agent =
            Agent { join, inbox: VecDeque::new(), outbox, assignment: None, ranks: Vec::new(), alive: true };
        self.agents.insert(id, agent);
    }

    /// Runs until nobody has anything left to do, which is well past the job's outcome.
    pub(crate) fn run(&mut self) {
        for _ in 0..1_000_000 {
            let mut ids: Vec<_> = self.agents.keys().copied().collect();
            self.rng.shuffle(&mut ids);
            if !ids.into_iter().any(|id| self.step(id)) {
                let Some(deadline) = self.coordinator.deadline() else { return };
                self.now = deadline;
                self.feed(Input::Tick);
            }
        }
        panic!("the simulation did not come to rest");
    }

    fn step(&mut self, id: NodeId) -> bool {
        let mut moves = [Self::deliver_report, Self::obey, Self::work];
        self.rng.shuffle(&mut moves);
        moves.into_iter().any(|make| make(self, id))
    }

    fn feed(&mut self, input: Input) {
        self.now += Duration::from_micros(self.rng.u64(..1000));
        for command in self.coordinator.handle(self.now, input) {
            match command {
                Command::Send(id, order) => self.agent(id).inbox.push_back(order),
                Command::Publish(event) => self.events.push(event),
                Command::Claim => panic!("nobody contests this coordinator"),
            }
        }
    }

    fn agent(&mut self, id: NodeId) -> &mut Agent {
        self.agents.get_mut(&id).expect("the coordinator names only nodes that joined")
    }

    fn deliver_report(&mut self, id: NodeId) -> bool {
        let Some(input) = self.agent(id).outbox.pop_front() else { return false };
        let was_lost = matches!(input, Input::Disconnected(_));
        self.feed(input);
        if was_lost {
            let join = self.agent(id).join.clone();
            self.add(join);
        }
        true
    }

    fn obey(&mut self, id: NodeId) -> bool {
        let agent = self.agent(id);
        match agent.inbox.pop_front().filter(|_| agent.alive) {
            Some(Order::Start(assignment)) => {
                let busy = self.agents.values().filter_map(|agent| agent.assignment.as_ref());
                assert!(
                    busy.into_iter().all(|other| other.attempt == assignment.attempt),
                    "two attempts overlap"
                );
                let agent = self.agent(id);
                let ranks = agent.join.ranks;
                (agent.assignment, agent.ranks) =
                    (Some(assignment.clone()), vec![Rank::Running; ranks as usize]);
                self.starts.push((assignment, ranks));
            }
            Some(Order::Stop { .. }) => agent.ranks.fill(Rank::Gone),
            Some(Order::Refuse(reason)) => panic!("a good node was refused: {reason}"),
            Some(Order::Inspect) => agent.outbox.push_back(Input::Reported(id, Report::Saw(Vec::new()))),
            Some(_) => {}
            None => return false,
        }
        true
    }

    fn work(&mut self, id: NodeId) -> bool {
        let Some(assignment) = self.agent(id).assignment.clone() else { return false };
        let strike = self.strikes.get(assignment.attempt as usize).copied();
        let has_struck = self.struck_attempts > assignment.attempt;
        let mut order: Vec<_> = (0..self.agent(id).ranks.len()).collect();
        self.rng.shuffle(&mut order);
        let agent = self.agents.get_mut(&id).expect("it has an assignment");
        for local in order {
            let rank = assignment.first_rank + local as u32;
            let faulted = |fault| Report::Faulted { rank, fault };
            let raised = Fault::new(FailureKind::Exception, "raised ValueError");
            let report = match (agent.ranks[local], strike) {
                (Rank::Running, None) => Report::Finished { rank, has_result: rank % 2 == 1 },
                (Rank::Running, Some((victim, strike))) if victim == rank => {
                    agent.ranks[local] = Rank::Dying(strike);
                    self.struck_attempts += 1;
                    return true;
                }
                (Rank::Running, Some(_)) if has_struck => faulted(lost_peer()),
                (Rank::Dying(Strike::Raise), _) => faulted(raised),
                (Rank::Dying(Strike::Fatal), _) => faulted(Fault { fatal: true, ..raised }),
                (Rank::Dying(Strike::Kill), _) => faulted(Fault::new(FailureKind::Signal, "was killed")),
                (Rank::Dying(Strike::Leave), _) => Report::Finished { rank, has_result: false },
                (Rank::Dying(Strike::LoseNode), _) => {
                    (agent.alive, agent.assignment) = (false, None);
                    agent.outbox.push_back(Input::Disconnected(id));
                    return true;
                }
                _ => continue,
            };
            agent.ranks[local] = Rank::Gone;
            agent.outbox.push_back(Input::Reported(id, report));
            return true;
        }
        let is_idle = agent.ranks.iter().all(|rank| *rank == Rank::Gone);
        if is_idle {
            agent.assignment = None;
            agent.outbox.push_back(Input::Reported(id, Report::Idle));
        }
        is_idle
    }
}
