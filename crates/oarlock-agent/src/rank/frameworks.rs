//! The variables of TensorFlow's and JAX's gangs.

use oarlock_types::{Assignment, Gang, NodeSpec};
use serde_json::{Map, json};

use super::Env;

const TF_CONFIG: &str = "TF_CONFIG";
const JAX_ADDRESSES: [&str; 2] = ["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"];
pub(super) const BY_RANK: [&str; 3] = [TF_CONFIG, JAX_ADDRESSES[0], JAX_ADDRESSES[1]];

/// For all of a node's ranks, unless the user has set them.
pub(super) fn defaults(spec: &NodeSpec, gang: &Gang) -> Vec<(&'static str, String)> {
    match (gang, gang.role(spec.node_rank.unwrap_or_default())) {
        (_, Some((role, _))) => {
            let threads = role.threads.into_iter().flat_map(|threads| {
                ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"].map(|name| (name, threads.to_string()))
            });
            // TensorFlow asks for this under parameter servers, so that a lost one is an error.
            threads.chain([("GRPC_FAIL_FAST", "use_caller".into())]).collect()
        }
        // That service catches SIGTERM, so each restart would wait out the grace period.
        (Gang::Jax, _) => vec![("JAX_ENABLE_PREEMPTION_SERVICE", "false".into())],
        _ => Vec::new(),
    }
}

pub(super) fn of_rank(spec: &NodeSpec, gang: &Gang, assignment: &Assignment) -> Env {
    match (gang, gang.role(assignment.node_rank)) {
        (Gang::TensorFlow(roles), Some((own, index))) => {
            let mut peers = assignment.peers.iter();
            let mut cluster: Map<_, _> = roles
                .iter()
                .map(|role| (role.name.clone(), peers.by_ref().take(role.count as usize).cloned().collect()))
                .collect();
            // It only reads checkpoints, and nobody is to wait for it.
            cluster.shift_remove("evaluator");
            [(
                TF_CONFIG.into(),
                json!({"cluster": cluster, "task": {"type": own.name, "index": index}}).to_string(),
            )]
            .into()
        }
        (Gang::Jax, _) => {
            // By itself it listens beyond loopback.
            let names = &JAX_ADDRESSES[..if spec.rendezvous.public { 1 } else { 2 }];
            assignment
                .peers
                .iter()
                .flat_map(|first| names.iter().map(|name| (name.to_string(), first.clone())))
                .collect()
        }
        _ => Env::new(),
    }
}
