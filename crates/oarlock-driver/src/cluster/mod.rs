//! Jobs on a cluster, from the submitter's side. `steward` is the other side.

mod errand;
mod follow;
pub(crate) mod kubernetes;
mod launch;
pub(crate) mod posting;
mod slurm;
mod sources;
mod venue;

use std::cell::RefCell;
use std::rc::Rc;

use oarlock_types::Installation;
use tokio::sync::mpsc::UnboundedReceiver;

pub(crate) use self::errand::{Cargo, Errand, Escort, Handed, Seat};
pub use self::launch::{Launch, launch};
pub(crate) use self::posting::{Posted, Posting};
pub use self::posting::{meeting, serve};
pub(crate) use self::slurm::private;
pub(crate) use self::sources::{SOURCES, keep_sources};
pub use self::venue::Venue;
use crate::Error;
use crate::display::Live;
use crate::supervisor::Interrupt;

enum Gate {
    Slurm(Rc<slurm::Dispatcher>),
    Kubernetes(Rc<kubernetes::Submitter>),
}

pub(crate) struct Cluster {
    pub(crate) venue: Venue,
    gate: Gate,
    live: Rc<Live>,
    withdrawals: RefCell<Vec<follow::Withdrawal>>,
}

impl Cluster {
    pub(crate) fn new(venue: Venue, installation: Installation, live: Rc<Live>) -> Rc<Self> {
        let gate = match venue.clone() {
            Venue::Slurm(venue) => {
                Gate::Slurm(slurm::Dispatcher::new(*venue, installation.python, live.clone()))
            }
            Venue::Kubernetes(name, profile) => {
                Gate::Kubernetes(kubernetes::Submitter::new(name, *profile, installation, live.clone()))
            }
        };
        Rc::new(Self { venue, gate, live, withdrawals: RefCell::default() })
    }

    pub(crate) fn kubernetes(&self) -> Option<&Rc<kubernetes::Submitter>> {
        if let Gate::Kubernetes(submitter) = &self.gate { Some(submitter) } else { None }
    }

    /// `None` if it was interrupted in time.
    pub(crate) async fn hand_over(
        &self,
        errand: Errand,
        interrupts: &mut UnboundedReceiver<Interrupt>,
    ) -> Result<Option<Handed>, Error> {
        match &self.gate {
            Gate::Slurm(dispatcher) => dispatcher.hand_over(errand, interrupts).await,
            Gate::Kubernetes(submitter) => submitter.hand_over(errand, interrupts).await,
        }
    }

    /// Drops what has not been submitted, and returns once no submission is under way.
    pub(crate) async fn fall_still(&self) {
        match &self.gate {
            Gate::Slurm(dispatcher) => dispatcher.fall_still().await,
            Gate::Kubernetes(submitter) => submitter.fall_still().await,
        }
    }
}
