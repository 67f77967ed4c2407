//! Decides which jobs run when, within one machine. It touches no process and no clock.
//!
//! A job that waits for another lends its CPUs to the jobs that are waited for. If every running job
//! waits, one of those starts whether it fits or not, so jobs never deadlock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use oarlock_types::Holding;

/// Jobs get these in the order in which they are submitted.
pub(super) type Ticket = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand {
    pub(super) millicpus: u64,
    pub(super) memory: u64,
    pub(super) gpus: usize,
}

/// The depth of the deepest job that waits for this one, counted from 1, and what it needs.
type Group = (u32, Demand);

pub(super) struct Scheduler {
    pub(super) machine: Holding,
    /// Thousands of jobs fall into a few groups, and only the first of each can be next.
    queue: BTreeMap<Group, BTreeSet<Ticket>>,
    queued: HashMap<Ticket, Group>,
    running: HashMap<Ticket, Holding>,
    /// How many waits each job is in.
    waiting: HashMap<Ticket, u32>,
}

impl Scheduler {
    pub(super) fn new(machine: Holding) -> Self {
        Self {
            machine,
            queue: BTreeMap::new(),
            queued: HashMap::new(),
            running: HashMap::new(),
            waiting: HashMap::new(),
        }
    }

    /// A job that asks for more than the machine has gets all of it.
    pub(super) fn enqueue(&mut self, ticket: Ticket, urgency: u32, demand: Demand) {
        let demand = Demand {
            millicpus: demand.millicpus.min(self.machine.millicpus),
            memory: demand.memory.min(self.machine.memory),
            gpus: demand.gpus.min(self.machine.gpus.len()),
        };
        self.queue.entry((urgency, demand)).or_default().insert(ticket);
        self.queued.insert(ticket, (urgency, demand));
    }

    pub(super) fn urge(&mut self, ticket: Ticket, urgency: u32) {
        if let Some((before, demand)) = self.dequeue(ticket) {
            self.enqueue(ticket, urgency.max(before), demand);
        }
    }

    /// For a job that another driver started.
    pub(super) fn occupy(&mut self, ticket: Ticket, holding: Holding) {
        self.running.insert(ticket, holding);
    }

    pub(super) fn remove(&mut self, ticket: Ticket) {
        self.dequeue(ticket);
        self.running.remove(&ticket);
    }

    pub(super) fn set_waiting(&mut self, ticket: Ticket, begins: bool) {
        let waits =
            self.waiting.remove(&ticket).unwrap_or(0).saturating_add_signed(if begins { 1 } else { -1 });
        self.waiting.extend((waits > 0).then_some((ticket, waits)));
    }

    fn dequeue(&mut self, ticket: Ticket) -> Option<Group> {
        let group = self.queued.remove(&ticket)?;
        let tickets = self.queue.get_mut(&group)?;
        tickets.remove(&ticket);
        if tickets.is_empty() {
            self.queue.remove(&group);
        }
        Some(group)
    }

    /// The next job that may start.
    pub(super) fn admit(&mut self) -> Option<(Ticket, Holding)> {
        let active = || self.running.iter().filter(|(ticket, _)| !self.waiting.contains_key(ticket));
        let in_use: u64 = active().map(|(_, holding)| holding.millicpus).sum();
        let held: u64 = self.running.values().map(|holding| holding.millicpus).sum();
        let memory: u64 = self.running.values().map(|holding| holding.memory).sum();
        let users = |gpu: &String| self.running.values().filter(|holding| holding.gpus.contains(gpu)).count();
        let mut gpus = self.machine.gpus.clone();
        let free_gpus = gpus.iter().filter(|gpu| users(gpu) == 0).count();
        let fits = |(urgency, demand): &Group| {
            demand.millicpus + if *urgency > 0 { in_use } else { held } <= self.machine.millicpus
                && (demand.memory == 0 || demand.memory + memory <= self.machine.memory)
                && demand.gpus <= free_gpus
        };
        let firsts = || self.queue.iter().filter_map(|(group, tickets)| Some((*group, *tickets.first()?)));
        let order = |(group, ticket): &(Group, Ticket)| (Reverse(group.0), *ticket);
        let last_resort =
            || firsts().filter(|(group, _)| group.0 > 0 && active().next().is_none()).min_by_key(order);
        let ((_, demand), ticket) =
            firsts().filter(|(group, _)| fits(group)).min_by_key(order).or_else(last_resort)?;
        gpus.sort_by_key(users);
        gpus.truncate(demand.gpus);
        let holding = Holding { millicpus: demand.millicpus, memory: demand.memory, gpus };
        self.dequeue(ticket);
        self.running.insert(ticket, holding.clone());
        Some((ticket, holding))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Random forests of jobs, in which each parent waits for its children.
    #[test]
    fn every_job_runs_and_only_lending_oversubscribes() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let machine = Holding { millicpus: 4000, memory: 8, gpus: vec!["0".into(), "1".into()] };
            let mut scheduler = Scheduler::new(machine);
            let mut demand = || Demand {
                millicpus: random.u64(1..6) * 1000,
                memory: random.u64(0..10),
                gpus: random.usize(0..3),
            };
            let demands: Vec<_> = (0..40).map(|_| demand()).collect();
            let has_children = seed % 2 == 0;
            let parent = |job: Ticket| (has_children && job >= 8).then(|| (job - 8) / 2);
            let depth = |job| std::iter::successors(parent(job), |job| parent(*job)).count() as u32;
            (0..40)
                .filter(|job| parent(*job).is_none())
                .for_each(|job| scheduler.enqueue(job, 0, demands[job as usize]));
            let mut finished = 0;
            while finished < 40 {
                while let Some((job, _)) = scheduler.admit() {
                    for child in (0..40).filter(|child| parent(*child) == Some(job)) {
                        scheduler.enqueue(child, 0, demands[child as usize]);
                        scheduler.urge(child, depth(child));
                        scheduler.set_waiting(job, true);
                    }
                }
                let held: Vec<_> = scheduler.running.values().collect();
                if !has_children {
                    let gpus: Vec<_> = held.iter().flat_map(|holding| &holding.gpus).collect();
                    assert!(held.iter().map(|holding| holding.millicpus).sum::<u64>() <= 4000, "seed {seed}");
                    assert!(held.iter().map(|holding| holding.memory).sum::<u64>() <= 8, "seed {seed}");
                    assert_eq!(gpus.iter().collect::<BTreeSet<_>>().len(), gpus.len(), "seed {seed}");
                }
                let active: BTreeSet<_> =
                    scheduler.running.keys().filter(|job| !scheduler.waiting.contains_key(job)).collect();
                let job = *random.choice(active).unwrap_or_else(|| panic!("deadlock with seed {seed}"));
                scheduler.remove(job);
                parent(job).inspect(|parent| scheduler.set_waiting(*parent, false));
                finished += 1;
            }
        }
    }
}
