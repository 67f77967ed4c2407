//! Which of the job's nodes a pod is, by what its Job or Kubeflow's operator has set.

use oarlock_types::variables;

use super::{Orders, set_variable};
use crate::Error;
use crate::cluster::Cargo;
use crate::cluster::kubernetes::Parcel;

/// Each rank gets its own from its agent.
const OF_OPERATORS: [&str; 6] = ["PET_", "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "TF_CONFIG"];

pub(super) struct Place {
    pub(super) node_rank: u32,
    pub(super) nodes: u32,
    pub(super) cpus: Option<u32>,
    /// By which the other pods reach it. A name could be one that their DNS has just been told does not exist.
    pub(super) address: String,
}

fn number(name: &str) -> Option<u32> {
    // An elastic job's size is "2:4".
    std::env::var(name).ok()?.rsplit(':').next()?.parse().ok()
}

fn of_tf_job(parcel: &Parcel) -> Option<Result<u32, Error>> {
    let config: serde_json::Value = serde_json::from_str(&std::env::var("TF_CONFIG").ok()?).ok()?;
    let (Cargo::Task(commission), task) = (&parcel.cargo, &config["task"]) else { return None };
    let gang = commission.spec.gang.as_ref()?;
    let is_it = |rank: &u32| {
        gang.role(*rank).is_some_and(|(role, index)| task["type"] == *role.name && task["index"] == index)
    };
    let unknown =
        || Error::Refused(format!("the task's gang has no {task}; change it there, and compile again"));
    Some((0..parcel.nodes).find(is_it).ok_or_else(unknown))
}

impl Place {
    /// Removes the operator's variables.
    pub(super) fn take(orders: &Orders, parcel: &Parcel) -> Result<Self, Error> {
        let (node_rank, nodes) = match orders.is_export {
            true => (of_tf_job(parcel).transpose()?.or(number("PET_NODE_RANK")), number("PET_NNODES")),
            false => (number("JOB_COMPLETION_INDEX").map(|index| orders.first_node + index), None),
        };
        let nodes = nodes.unwrap_or(parcel.nodes);
        let unnumbered =
            || Error::Refused("this pod has no number; was it started by its Job or its operator?".into());
        let node_rank = node_rank.or((nodes == 1).then_some(0)).ok_or_else(unnumbered)?;
        let is_theirs = |name: &String| name.starts_with(OF_OPERATORS[0]) || OF_OPERATORS.contains(&&**name);
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names.filter(is_theirs).for_each(|name| set_variable(&name, None::<&str>));
        let address = std::env::var(variables::POD_IP).unwrap_or_else(|_| oarlock_os::hostname());
        Ok(Self { node_rank, nodes, cpus: number(variables::POD_CPUS).filter(|cpus| *cpus > 0), address })
    }
}
