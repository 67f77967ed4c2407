//! The environment that a rank gets on top of the launcher's own.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use oarlock_os::gpus;
use oarlock_types::{Assignment, Gang, NodeSpec, RunId, variables};

use super::frameworks;
use crate::meeting::Route;

pub(crate) type Env = BTreeMap<String, String>;

/// A library that reads these when imported may try to join the gang, so only a running rank has them.
pub(crate) const RENDEZVOUS: [&str; 2] = ["MASTER_ADDR", "MASTER_PORT"];
const HIP_VISIBLE: &str = "HIP_VISIBLE_DEVICES";

/// What all of a node's ranks have in common in every attempt, so that the fork server has it too.
pub(crate) fn shared_by_ranks(spec: &NodeSpec) -> Env {
    let job = &spec.job;
    let mut env = job.env.clone();
    env.extend(spec.devices.clone().map(|devices| (gpus::VISIBLE.into(), devices)));
    let defaults = job.gang.iter().flat_map(|gang| frameworks::defaults(spec, gang));
    env.extend(defaults.map(|(name, value)| (name.into(), job.variable(name).unwrap_or(value))));
    let Some(torch) = job.torch() else { return env };
    let shares_machine = job.ranks_per_node > 1 || spec.nodes_here > 1;
    let signals: Vec<_> = job.stop_signals.iter().map(ToString::to_string).collect();
    let or_one = |name| job.variable(name).unwrap_or("1".into());
    let common = [
        ("ROLE_NAME", Some(torch.role.clone())),
        ("LOCAL_WORLD_SIZE", Some(job.ranks_per_node.to_string())),
        ("TORCHELASTIC_MAX_RESTARTS", Some(job.policy.retries.to_string())),
        ("TORCHELASTIC_SIGNALS_TO_HANDLE", Some(signals.join(","))),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", Some(or_one("TORCH_NCCL_ASYNC_ERROR_HANDLING"))),
        ("OMP_NUM_THREADS", shares_machine.then(|| or_one("OMP_NUM_THREADS"))),
    ];
    env.extend(common.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
    env
}

/// The variables whose values the fork server cannot know.
pub(crate) fn per_rank_names(spec: &NodeSpec) -> Vec<&'static str> {
    let mut names = vec![variables::CONTEXT];
    match spec.job.gang {
        Some(Gang::Torch(_)) => names.extend(BY_RANK.into_iter().chain(RENDEZVOUS)),
        Some(_) => names.extend(frameworks::BY_RANK),
        None => {}
    }
    if spec.job.torch().is_some_and(|torch| torch.horovod) {
        names.extend(HOROVOD);
    }
    names
}

/// What a task must not inherit from the gang whose rank called it.
pub(crate) fn of_calling_gang() -> impl Iterator<Item = &'static str> {
    let names = BY_RANK
        .into_iter()
        .chain(RENDEZVOUS)
        .chain(HOROVOD)
        .chain(frameworks::BY_RANK)
        .chain(["LOCAL_WORLD_SIZE"]);
    names.filter(|_| std::env::var_os(variables::CONTEXT).is_some())
}

const BY_RANK: [&str; 11] = [
    "RANK",
    "ROLE_RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_ERROR_FILE",
];

const HOROVOD: [&str; 11] = [
    "HOROVOD_RANK",
    "HOROVOD_SIZE",
    "HOROVOD_LOCAL_RANK",
    "HOROVOD_LOCAL_SIZE",
    "HOROVOD_CROSS_RANK",
    "HOROVOD_CROSS_SIZE",
    "HOROVOD_HOSTNAME",
    "HOROVOD_CONTROLLER",
    "HOROVOD_CPU_OPERATIONS",
    "HOROVOD_GLOO_RENDEZVOUS_ADDR",
    "HOROVOD_GLOO_RENDEZVOUS_PORT",
];

/// Holds what this node's ranks leave behind, and goes with the job.
pub(crate) fn own_scratch(spec: &NodeSpec) -> PathBuf {
    spec.scratch.join(&spec.run.id)
}

pub(crate) struct Variables {
    spec: Rc<NodeSpec>,
    run: RunId,
    route: Route,
    /// The coordinator's.
    port: u16,
    /// Holds `attempt_N/LOCAL_RANK/error.json`, which PyTorch's `@record` writes.
    error_dir: PathBuf,
    statedir: PathBuf,
    inbox: PathBuf,
}

impl Variables {
    pub(crate) fn new(
        spec: Rc<NodeSpec>,
        run: RunId,
        route: Route,
        port: u16,
        log_dir: Option<PathBuf>,
        statedir: PathBuf,
        inbox: PathBuf,
    ) -> Self {
        Self {
            error_dir: log_dir.unwrap_or_else(|| own_scratch(&spec)),
            spec,
            run,
            route,
            port,
            statedir,
            inbox,
        }
    }

    fn error_dir(&self, assignment: &Assignment, local_rank: u32) -> PathBuf {
        crate::output::rank_dir(&self.error_dir, assignment.attempt, local_rank)
    }

    /// `context()` makes it.
    fn workdir(&self, assignment: &Assignment, local_rank: u32) -> PathBuf {
        own_scratch(&self.spec).join(format!(
            "work-{}-{}",
            assignment.attempt,
            assignment.first_rank + local_rank
        ))
    }

    /// A full disk is no reason not to train, so only other errors count.
    pub(super) fn make_directories(&self, assignment: &Assignment, local_rank: u32) -> io::Result<()> {
        let dir = self.spec.job.torch().map(|_| self.error_dir(assignment, local_rank));
        dir.iter().try_for_each(fs_err::create_dir_all).or_else(|error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Ok(()),
            _ => Err(error),
        })
    }

    pub(crate) fn of(&self, assignment: &Assignment, local_rank: u32) -> Env {
        let rank = assignment.first_rank + local_rank;
        let torch = self.spec.job.torch();
        let seen_local_rank =
            if torch.is_some_and(|torch| torch.virtual_local_rank) { 0 } else { local_rank };
        let horovod = torch.map(|_| self.of_horovod(assignment, local_rank)).unwrap_or_default();
        let gang = self.spec.job.gang.as_ref();
        let role = gang.and_then(|gang| gang.role(assignment.node_rank)).map(|(role, _)| role.name.as_str());
        let context = serde_json::json!({
            "engine": {
                "agent": std::process::id(),
                "horovod": horovod,
                "may_restart": assignment.retries_used < self.spec.job.policy.retries,
                "framework": gang.map(Gang::name),
                "local_devices": self.local_devices(local_rank),
                "desk": crate::desk::name(&self.spec),
                "inbox": self.inbox,
                "store": self.spec.store.as_ref().map(|store| store.place.to_string()),
                "is_elastic": self.spec.job.policy.is_elastic(),
                // A thread costs a small job too much.
                "is_watched": gang.is_some() || self.spec.job.policy.stall_timeout.is_some(),
            },
            "rank": rank,
            "world_size": assignment.world_size,
            "local_rank": seen_local_rank,
            "node_rank": assignment.node_rank,
            "role": torch.map_or(role.unwrap_or("default"), |torch| &torch.role),
            "_statedir": self.statedir.to_string_lossy(),
            "attempt": assignment.attempt,
            "run_id": self.run.id,
            "job_id": self.spec.job.call().map_or_else(|| self.run.script_job(), |call| call.job.clone()),
            "workdir": self.workdir(assignment, local_rank).to_string_lossy(),
        });
        let mut env = Env::from([(variables::CONTEXT.into(), context.to_string())]);
        env.extend(gang.into_iter().flat_map(|gang| frameworks::of_rank(&self.spec, gang, assignment)));
        let Some(torch) = torch else { return env };

        let by_rank: [String; BY_RANK.len()] = [
            rank.to_string(),
            rank.to_string(),
            seen_local_rank.to_string(),
            assignment.node_rank.to_string(),
            assignment.world_size.to_string(),
            assignment.world_size.to_string(),
            assignment.nodes.to_string(),
            assignment.retries_used.to_string(),
            torch.rendezvous_id.clone().unwrap_or_else(|| self.run.id.clone()),
            if assignment.store.served { "True" } else { "False" }.into(),
            self.error_dir(assignment, local_rank).join("error.json").to_string_lossy().into(),
        ];
        env.extend(BY_RANK.map(String::from).into_iter().zip(by_rank));
        let rendezvous = [self.route.master_addr.clone(), assignment.store.port.to_string()];
        env.extend(RENDEZVOUS.map(String::from).into_iter().zip(rendezvous));
        if self.spec.job.variable("GLOO_SOCKET_IFNAME").is_none() {
            env.extend(
                self.route.interface(&assignment.store).map(|name| ("GLOO_SOCKET_IFNAME".into(), name)),
            );
        }
        if torch.horovod {
            env.extend(horovod);
        }
        if torch.virtual_local_rank {
            env.extend(self.own_device(local_rank));
        }
        env
    }

    fn of_horovod(&self, assignment: &Assignment, local_rank: u32) -> Env {
        let values: [String; HOROVOD.len()] = [
            (assignment.first_rank + local_rank).to_string(),
            assignment.world_size.to_string(),
            local_rank.to_string(),
            self.spec.job.ranks_per_node.to_string(),
            assignment.node_rank.to_string(),
            assignment.nodes.to_string(),
            // It only tells nodes apart, and they may share a machine.
            format!("node{}", assignment.node_rank),
            "gloo".into(),
            "gloo".into(),
            self.route.master_addr.clone(),
            self.port.to_string(),
        ];
        let interface =
            self.spec.job.variable("GLOO_SOCKET_IFNAME").or_else(|| self.route.interface(&assignment.store));
        let interface = interface.or((!self.spec.rendezvous.public).then(|| "lo".into()));
        let interface = interface.filter(|_| self.spec.job.variable("HOROVOD_GLOO_IFACE").is_none());
        HOROVOD
            .map(String::from)
            .into_iter()
            .zip(values)
            .chain(interface.map(|name| ("HOROVOD_GLOO_IFACE".into(), name)))
            .collect()
    }

    /// The rank's even part of the node's GPUs, where ranks must divide them and each takes all that it sees.
    fn local_devices(&self, local_rank: u32) -> Option<Vec<usize>> {
        let job = Some(&self.spec.job).filter(|job| matches!(job.gang, Some(Gang::Jax)))?;
        let count = gpus::granted_to(&self.spec).len();
        let each = count / job.ranks_per_node as usize;
        (each > 0).then(|| (local_rank as usize * each..).take(each).collect())
    }

    fn own_device(&self, local_rank: u32) -> Env {
        let hip = self.spec.job.variable(HIP_VISIBLE).filter(|devices| !devices.is_empty());
        let names = if hip.is_some() { &[gpus::VISIBLE, HIP_VISIBLE][..] } else { &[gpus::VISIBLE] };
        let device = match hip.or_else(|| self.spec.job.variable(gpus::VISIBLE)) {
            Some(visible) => gpus::listed(&visible).get(local_rank as usize).cloned().unwrap_or_default(),
            None => local_rank.to_string(),
        };
        names.iter().map(|name| (name.to_string(), device.clone())).collect()
    }
}
