//! Lays a job's nodes out on this machine.

use std::io;

use oarlock_os::gpus;
use oarlock_store::Store;
use oarlock_types::{
    Gang, JobSpec, MAX_LOCAL_RANKS, NodeSpec, Program, Rendezvous, counted, duration, variables,
};

use crate::Error;
use crate::agents::Agents;

pub struct Job {
    pub spec: JobSpec,
    pub nodes: Nodes,
    /// The user knows that there are more ranks than granted GPUs.
    pub share_gpus: bool,
}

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
    /// Returns the GPUs to divide among the nodes.
    pub(crate) fn check(job: &Job) -> Result<Vec<String>, Error> {
        let spec = &job.spec;
        let nodes_here = if matches!(job.nodes, Nodes::All) { spec.policy.max_nodes } else { 1 };
        let ranks = u64::from(nodes_here) * u64::from(spec.ranks_per_node);
        if !(1..=MAX_LOCAL_RANKS.into()).contains(&ranks) {
            return Err(Error::Refused(format!(
                "cannot run {ranks} ranks on one machine; it takes 1 to {MAX_LOCAL_RANKS}"
            )));
        }
        if spec.gang.is_none() {
            return Ok(Vec::new());
        }
        let visible = spec.variable(gpus::VISIBLE);
        let mut devices = gpus::granted(visible.as_deref());
        if !matches!(spec.gang, Some(Gang::TensorFlow(_))) && (1..ranks).contains(&(devices.len() as u64)) {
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
        Ok(devices)
    }

    pub(crate) fn new(job: Job, agents: &Agents, store: Option<&Store>) -> Result<Self, Error> {
        let (devices, mut spec) = (Self::check(&job)?, job.spec);
        let (nodes_here, node_rank, rendezvous) = match job.nodes {
            Nodes::All => (spec.policy.max_nodes, Some(0), Rendezvous::private(oarlock_os::new_secret()?)),
            Nodes::One { rendezvous, node_rank } => (1, node_rank, rendezvous),
        };
        if let Some(text) = spec.variable(variables::STALL_WARNING).filter(|text| !text.is_empty()) {
            let named = |error| Error::Refused(format!("{}: {error}", variables::STALL_WARNING));
            spec.policy.stall_warning = duration::parse(&text).map_err(named)?;
        }
        spec.output.terminal = agents.live.terminal.get();
        if let (Program::Task(call), Some(stint)) = (&mut spec.program, spec.policy.stint) {
            // No driver listens there, so a rank that submits a job starts its own.
            let mut brief: serde_json::Value = serde_json::from_str(&call.brief).map_err(io::Error::from)?;
            brief["driver"]["scratch"] = agents.scratch.to_string_lossy().into();
            brief["scope"]["stint"] = stint.number.into();
            call.brief = brief.to_string();
        }
        let first = NodeSpec {
            job: spec,
            run: oarlock_os::new_run_id()?,
            name: oarlock_os::hostname(),
            node_rank,
            nodes_here,
            rendezvous,
            devices: None,
            store: store.map(|store| (*store.location).clone()),
            scratch: agents.scratch.clone(),
            installation: agents.installation.clone(),
        };
        Ok(Self { first, devices })
    }

    pub(crate) fn is_all_here(&self) -> bool {
        self.first.nodes_here == self.first.job.policy.max_nodes
    }

    /// Its words would repeat node 0's, in the output that a stint's nodes share.
    pub(crate) fn is_echo(&self) -> bool {
        self.first.job.policy.stint.is_some() && self.first.node_rank != Some(0)
    }

    /// The machine's name, and the node's number if it has one, since nodes may share a machine.
    pub(crate) fn name(&self, index: u32) -> String {
        match self.first.node_rank.filter(|_| self.first.job.policy.max_nodes > 1) {
            Some(first) => format!("{}/{}", self.first.name, first + index),
            None => self.first.name.clone(),
        }
    }

    /// The spec for a new agent of node `index`. All but node 0 connect to `port`.
    pub(crate) fn node(&self, index: u32, port: u16) -> io::Result<NodeSpec> {
        let mut node = self.first.clone();
        if index > 0 {
            node.run = oarlock_os::new_run_id()?;
            node.node_rank = Some(index);
            node.rendezvous = Rendezvous { port, coordinates: Some(false), ..node.rendezvous };
        }
        node.name = self.name(index);
        if let Some(gang @ Gang::TensorFlow(_)) = node.job.gang.as_ref().filter(|_| !self.devices.is_empty())
        {
            let count = |node_rank| gang.role(node_rank).map_or(0, |(role, _)| role.gpus);
            let own = self
                .devices
                .iter()
                .cycle()
                .skip((0..index).map(count).sum())
                .take(count(node.node_rank.unwrap_or(index)));
            node.devices = Some(own.cloned().collect::<Vec<_>>().join(","));
        } else if node.nodes_here > 1 && !self.devices.is_empty() {
            let each = self.devices.len() / node.nodes_here as usize;
            node.devices = self.devices.chunks(each).nth(index as usize).map(|own| own.join(","));
        }
        Ok(node)
    }
}
