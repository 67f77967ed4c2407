//! Lays a job's nodes out on this machine.

use std::io;
use std::path::Path;

use oarlock_os::gpus;
use oarlock_store::Store;
use oarlock_types::{MAX_LOCAL_RANKS, NodeSpec, Rendezvous, Terminal, counted};

use crate::{Error, Job};

pub enum Nodes {
    /// All of the job's nodes run here.
    All,
    /// One does, and the user starts the others.
    One { rendezvous: Rendezvous, node_rank: Option<u32> },
}

pub(crate) struct Plan {
    /// Node 0 as it is, and the pattern for the others.
    pub(crate) first: NodeSpec,
    /// The GPUs to divide among the nodes.
    devices: Vec<String>,
}

impl Plan {
    pub(crate) fn new(job: &Job, scratch: &Path) -> Result<Self, Error> {
        let spec = &job.spec;
        let (nodes_here, node_rank, rendezvous) = match &job.nodes {
            Nodes::All => (spec.policy.max_nodes, Some(0), Rendezvous::private(oarlock_os::new_secret()?)),
            Nodes::One { rendezvous, node_rank } => (1, *node_rank, rendezvous.clone()),
        };
        let ranks = u64::from(nodes_here) * u64::from(spec.ranks_per_node);
        if !(1..=MAX_LOCAL_RANKS.into()).contains(&ranks) {
            return Err(Error::Refused(format!(
                "cannot run {ranks} ranks on one machine; it takes 1 to {MAX_LOCAL_RANKS}"
            )));
        }
        let visible = spec.variable(gpus::VISIBLE);
        let mut devices = gpus::granted(visible.as_deref());
        if (1..ranks).contains(&(devices.len() as u64)) {
            if let Some(visible) = visible.filter(|_| !job.share_gpus) {
                let granted = counted(devices.len() as u64, "GPU");
                let remedy = match job.nodes {
                    Nodes::All => "name the devices in the task's env to have ranks share them",
                    Nodes::One { .. } => "--share-gpus lets ranks share them",
                };
                let name = gpus::VISIBLE;
                return Err(Error::Refused(format!(
                    "{name}={visible} grants {granted} for {ranks} ranks; {remedy}"
                )));
            }
            devices.clear();
        }
        let first = NodeSpec {
            job: spec.clone(),
            run: oarlock_os::new_run_id()?,
            name: oarlock_os::hostname(),
            node_rank,
            nodes_here,
            rendezvous,
            devices: None,
            store: None,
            scratch: scratch.into(),
            installation: job.installation.clone(),
        };
        Ok(Self { first, devices })
    }

    pub(crate) fn set_terminal(&mut self, terminal: Terminal) {
        self.first.job.output.terminal = terminal;
    }

    /// The machine's name, and the node's number if it has one, since nodes may share a machine.
    pub(crate) fn name(&self, index: u32) -> String {
        match self.first.node_rank.filter(|_| self.first.job.policy.max_nodes > 1) {
            Some(first) => format!("{}/{}", self.first.name, first + index),
            None => self.first.name.clone(),
        }
    }

    /// The spec for a new agent of node `index`. All but node 0 connect to `port`.
    pub(crate) fn node(&self, index: u32, port: u16, store: Option<&Store>) -> io::Result<NodeSpec> {
        let mut node = self.first.clone();
        node.store = store.map(|store| store.root().into());
        if index > 0 {
            node.run = oarlock_os::new_run_id()?;
            node.node_rank = Some(index);
            node.rendezvous = Rendezvous { port, coordinates: Some(false), ..node.rendezvous };
        }
        node.name = self.name(index);
        if node.nodes_here > 1 && !self.devices.is_empty() {
            let each = self.devices.len() / node.nodes_here as usize;
            node.devices = self.devices.chunks(each).nth(index as usize).map(|own| own.join(","));
        }
        Ok(node)
    }
}
