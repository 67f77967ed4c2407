//! How large a task's job is on this machine, or on a cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oarlock_backends::Needs;
use oarlock_os::gpus;
use oarlock_types::{
    Duty, Gang, JobSpec, MAX_LOCAL_RANKS, MAX_NODES, OutputSpec, Policy, Program, Resources, Role, Signal,
    TorchSpec, counted,
};

use super::machine::Machine;
use super::protocol::{Definition, Framework};
use super::scheduler::Demand;
use crate::cluster::Venue;
use crate::{Error, Job, Nodes};

/// Each job is several processes, however little it asks for.
const LEAST_MILLICPUS: u64 = 50;
/// Agents on one machine have no queue to wait in.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

/// A task, as this machine runs it.
pub(super) struct Fitted {
    /// Without its program and its GPUs.
    spec: JobSpec,
    share_gpus: bool,
    pub(super) demand: Demand,
    /// The GPUs that it asks for are not here.
    pub(super) lacks_gpus: bool,
    pub(super) size: String,
    pub(super) device: String,
    /// These two are for a cluster.
    pub(super) needs: Needs,
    pub(super) environment: Option<String>,
}

/// Nodes that are alike.
struct Group<'a> {
    role: &'a str,
    nodes: u32,
    resources: &'a Resources,
}

impl Group<'_> {
    fn owned(&self) -> oarlock_backends::Group {
        oarlock_backends::Group {
            role: self.role.into(),
            nodes: self.nodes,
            resources: self.resources.clone(),
        }
    }

    fn trains(&self) -> bool {
        !matches!(self.role, "ps" | "evaluator")
    }

    fn threads(&self, ranks_per_node: u32, cpus: u32) -> Option<u32> {
        Some((self.resources.cpu? / f64::from(ranks_per_node)).floor().clamp(1.0, cpus.into()) as u32)
    }
}

fn groups(task: &Definition) -> Vec<Group<'_>> {
    match task.gang.as_ref().map(|gang| (&gang.framework, gang.nodes)) {
        Some((Framework::TensorFlow { roles, .. }, _)) => roles
            .iter()
            .map(|role| Group { role: &role.name, nodes: role.count, resources: &role.resources })
            .collect(),
        other => vec![Group {
            role: "",
            nodes: other.map_or(1, |(_, nodes)| nodes.max(1)),
            resources: &task.resources,
        }],
    }
}

fn duties(groups: &[Group<'_>], evaluator_timeout: Duration) -> Vec<(u32, Duty)> {
    let roles = groups.iter().flat_map(|group| std::iter::repeat_n(group.role, group.nodes as usize));
    let duty = |(rank, role)| match role {
        "ps" => Some((rank, Duty::Serve)),
        "evaluator" => Some((rank, Duty::Follow(evaluator_timeout))),
        _ => None,
    };
    (0..=MAX_NODES).zip(roles).filter_map(duty).collect()
}

impl Fitted {
    pub(super) fn new(task: &Definition, machine: &Machine, venue: Option<&Venue>) -> Result<Self, Error> {
        let (groups, mut env) = (groups(task), task.env.clone());
        let cpus = match venue {
            Some(venue) => venue.allocation().map_or(u32::MAX, |allocation| allocation.cpus_per_node),
            None => oarlock_os::cpus()?,
        };
        let total = |each: &dyn Fn(&Group<'_>) -> f64| {
            groups.iter().map(|group| each(group) * f64::from(group.nodes)).sum::<f64>() as u64
        };
        let (nodes, trainers) = (total(&|_| 1.0) as u32, total(&|group| group.trains().into()));
        // Whoever names the devices has taken charge of them.
        let named = env.get(gpus::VISIBLE).map(|visible| gpus::listed(visible).len() as u64);
        let has_asked = groups.iter().any(|group| group.resources.gpu.is_some());
        let asked = has_asked.then(|| total(&|group| group.resources.gpu.unwrap_or(0).into()));
        let default_gpus = venue.and_then(Venue::gpus).filter(|_| task.gang.is_some());
        let granted = asked.unwrap_or(u64::from(default_gpus.unwrap_or(0)) * u64::from(nodes));
        let here = named.unwrap_or(if venue.is_some() { granted } else { machine.gpus().len() as u64 });
        let lacks_gpus = asked.is_some_and(|asked| asked > here) && !gpus::has_uncounted();
        let usable = if lacks_gpus { 0 } else { asked.unwrap_or(here) };
        if has_asked && usable == 0 {
            env.insert(gpus::VISIBLE.into(), String::new());
        }
        let one_per_gpu = (usable / u64::from(nodes)).max(1) as u32;
        let ranks_per_node = task.gang.as_ref().map_or(1, |gang| gang.procs_per_node.unwrap_or(one_per_gpu));
        let [timeout, stall_timeout] =
            [task.timeout, task.stall_timeout].map(|seconds| Duration::try_from_secs_f64(seconds?).ok());
        let mut policy = Policy {
            retries: task.retries,
            timeout,
            stall_timeout,
            min_nodes: task.gang.as_ref().map_or(1, |gang| gang.min_nodes),
            ..Policy::of_size(nodes)
        };
        match venue {
            Some(venue) => policy.grace = venue.grace().unwrap_or(policy.grace),
            None => policy.join_timeout = JOIN_TIMEOUT,
        }
        let most = |amount: &dyn Fn(&Resources) -> Option<f64>| {
            groups.iter().filter_map(|group| amount(group.resources)).reduce(f64::max)
        };
        let needs = Needs {
            name: task.name.clone(),
            min_nodes: policy.min_nodes,
            max_nodes: nodes,
            ranks_per_node,
            is_gang: task.gang.is_some(),
            packs: !groups[0].role.is_empty(),
            cpus: most(&|each| each.cpu).map(|cpus| cpus.ceil().max(1.0) as u32),
            memory: most(&|each| each.memory).map(|bytes| bytes as u64).filter(|bytes| *bytes > 0),
            gpus: most(&|each| each.gpu.map(f64::from)).map(|count| count as u32).or(default_gpus),
            gpu_type: groups.iter().find_map(|group| group.resources.gpu_type.clone()),
            disk: most(&|each| each.disk).map(|bytes| bytes as u64),
            grace: policy.grace,
            groups: groups.iter().map(Group::owned).collect(),
            limits: task.limits.clone(),
            retries: task.retries,
            image: String::new(),
        };
        let role = |group: &Group<'_>| Role {
            name: group.role.into(),
            count: group.nodes,
            gpus: group.resources.gpu.unwrap_or((group.trains() && !has_asked).into()) as usize,
            threads: group.threads(1, cpus),
        };
        let gang = task.gang.as_ref().map(|gang| match gang.framework {
            Framework::Torch => Gang::Torch(TorchSpec::default()),
            Framework::Jax => Gang::Jax,
            Framework::TensorFlow { evaluator_timeout, .. } => {
                policy.duties =
                    duties(&groups, Duration::try_from_secs_f64(evaluator_timeout).unwrap_or_default());
                Gang::TensorFlow(groups.iter().map(role).collect())
            }
        });
        let size = match &gang {
            Some(Gang::TensorFlow(roles)) => roles
                .iter()
                .map(|role| format!("{} {}", role.count, role.name))
                .collect::<Vec<_>>()
                .join(", "),
            Some(_) => format!("{} of {}", counted(nodes, "node"), counted(ranks_per_node, "rank")),
            None => "one process".into(),
        };
        if let [only @ Group { role: "", .. }] = &groups[..]
            && let Some(threads) = only.threads(ranks_per_node, cpus)
        {
            env.entry("OMP_NUM_THREADS".into()).or_insert(threads.to_string());
        }
        let demand = Demand {
            millicpus: total(&|group| 1000.0 * group.resources.cpu.unwrap_or(ranks_per_node.into()))
                .max(LEAST_MILLICPUS),
            memory: total(&|group| group.resources.memory.unwrap_or(0.0)),
            gpus: match (named, has_asked, &gang) {
                (None, true, _) => usable,
                (None, false, Some(_)) => usable.min(trainers * u64::from(ranks_per_node)),
                _ => 0,
            } as usize,
        };
        let demand = match venue.and_then(Venue::allocation) {
            Some(allocation) => Demand {
                millicpus: u64::from(allocation.cpus_for(&needs)) * u64::from(nodes) * 1000,
                ..Demand::default()
            },
            _ => demand,
        };
        let spec = JobSpec {
            name: task.name.clone(),
            program: Program::Command { program: Default::default(), args: Vec::new() },
            gang,
            ranks_per_node,
            policy,
            env,
            fork: task.fork,
            sources: None,
            stop_signals: Signal::STOPPING.into(),
            output: OutputSpec {
                ranks: crate::shown_ranks(Some(BTreeSet::from([0])))?,
                ..OutputSpec::default()
            },
        };
        let job = Job { spec, nodes: Nodes::All, share_gpus: named.is_some() || has_asked };
        if venue.is_none() {
            crate::check(&job)?;
        } else if nodes > MAX_NODES || ranks_per_node > MAX_LOCAL_RANKS {
            return Err(Error::Refused(format!(
                "a gang can have {MAX_NODES} nodes of {MAX_LOCAL_RANKS} ranks"
            )));
        }
        let device = match venue {
            _ if usable == 0 => "CPU".into(),
            Some(venue) => venue.gpu_words(&needs),
            None => format!("GPU {}", machine.gpu_models),
        };
        let environment = venue.and_then(Venue::environment);
        Ok(Self {
            spec: job.spec,
            share_gpus: job.share_gpus,
            demand,
            lacks_gpus,
            size,
            device,
            needs,
            environment,
        })
    }

    pub(super) fn env(&self) -> &BTreeMap<String, String> {
        &self.spec.env
    }

    pub(super) fn job(&self, machine: &Machine, program: Program, gpus: &[String]) -> Job {
        let mut spec = JobSpec { program, ..self.spec.clone() };
        if !gpus.is_empty() && gpus != machine.gpus() {
            spec.env.insert(gpus::VISIBLE.into(), gpus.join(","));
        }
        Job { spec, nodes: Nodes::All, share_gpus: self.share_gpus }
    }
}
