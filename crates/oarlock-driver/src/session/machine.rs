//! This machine's CPUs, memory and GPUs, and when a job gets its share of them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;

use oarlock_os::gpus;
use oarlock_types::Holding;
use tokio::sync::oneshot;

use super::scheduler::{Demand, Scheduler, Ticket};
use crate::cluster::Venue;

pub(super) struct Machine {
    scheduler: RefCell<Scheduler>,
    grants: RefCell<HashMap<Ticket, oneshot::Sender<Holding>>>,
    tickets: Cell<Ticket>,
    pub(super) gpu_models: String,
}

/// A job's place in the queue, and then its share. Dropping it gives that up.
pub(super) struct Share<'a>(&'a Machine, Ticket);

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.grants.borrow_mut().remove(&self.1);
        self.0.change(|scheduler| scheduler.remove(self.1));
    }
}

/// While this lasts, the job waits for another.
pub(super) struct Loan<'a>(&'a Machine, Ticket);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.change(|scheduler| scheduler.set_waiting(self.1, false));
    }
}

impl Machine {
    /// In an allocation, its CPUs stand for this machine's, and Slurm hands out the rest.
    pub(super) fn new(venue: Option<&Venue>) -> io::Result<Self> {
        let mut all = Holding {
            millicpus: std::thread::available_parallelism()?.get() as u64 * 1000,
            memory: oarlock_os::memory::total(),
            gpus: gpus::granted_here(),
        };
        if let Some(allocation) = venue.and_then(Venue::allocation) {
            all.millicpus = u64::from(allocation.cpus) * 1000;
        }
        let (grants, tickets) = Default::default();
        Ok(Self {
            scheduler: Scheduler::new(all).into(),
            grants,
            tickets,
            gpu_models: gpus::models().join(", "),
        })
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.tickets.replace(self.tickets.get() + 1)
    }

    fn change(&self, change: impl FnOnce(&mut Scheduler)) {
        let mut scheduler = self.scheduler.borrow_mut();
        change(&mut scheduler);
        while let Some((ticket, holding)) = scheduler.admit() {
            self.grants.borrow_mut().remove(&ticket).map(|grant| grant.send(holding));
        }
    }

    pub(super) async fn acquire(&self, ticket: Ticket, urgency: u32, demand: Demand) -> (Share<'_>, Holding) {
        let (share, (grant, granted)) = (Share(self, ticket), oneshot::channel());
        self.grants.borrow_mut().insert(ticket, grant);
        self.change(|scheduler| scheduler.enqueue(ticket, urgency, demand));
        (share, granted.await.unwrap_or_default())
    }

    pub(super) fn occupy(&self, holding: Holding) -> Share<'_> {
        let ticket = self.ticket();
        self.change(|scheduler| scheduler.occupy(ticket, holding));
        Share(self, ticket)
    }

    pub(super) fn urge(&self, ticket: Ticket, urgency: u32) {
        self.change(|scheduler| scheduler.urge(ticket, urgency));
    }

    pub(super) fn lend(&self, ticket: Ticket) -> Loan<'_> {
        self.change(|scheduler| scheduler.set_waiting(ticket, true));
        Loan(self, ticket)
    }

    pub(super) fn gpus(&self) -> Vec<String> {
        self.scheduler.borrow().machine.gpus.clone()
    }
}
