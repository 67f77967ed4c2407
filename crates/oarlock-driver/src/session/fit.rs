//! How large a task's job is on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oarlock_os::gpus;
use oarlock_types::{Duty, Gang, JobSpec, OutputSpec, Policy, Program, Role, Signal, TorchSpec, counted};

use super::machine::Machine;
use super::protocol::{Definition, Framework, Resources};
use super::scheduler::Demand;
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
}

/// Nodes that are alike.
struct Group<'a> {
    role: &'a str,
    nodes: u32,
    resources: Resources,
}

impl Group<'_> {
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
            .map(|role| Group { role: &role.name, nodes: role.count, resources: role.resources })
            .collect(),
        other => vec![Group {
            role: "",
            nodes: other.map_or(1, |(_, nodes)| nodes.max(1)),
            resources: task.resources,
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
    (0..=oarlock_types::MAX_LOCAL_RANKS).zip(roles).filter_map(duty).collect()
}

impl Fitted {
    pub(super) fn new(task: &Definition, machine: &Machine) -> Result<Self, Error> {
        let (groups, cpus, mut env) = (groups(task), oarlock_os::cpus()?, task.env.clone());
        let total = |each: &dyn Fn(&Group<'_>) -> f64| {
            groups.iter().map(|group| each(group) * f64::from(group.nodes)).sum::<f64>() as u64
        };
        let (nodes, trainers) = (total(&|_| 1.0) as u32, total(&|group| group.trains().into()));
        // Whoever names the devices has taken charge of them.
        let named = env.get(gpus::VISIBLE).map(|visible| gpus::listed(visible).len() as u64);
        let here = named.unwrap_or(machine.gpus().len() as u64);
        let has_asked = groups.iter().any(|group| group.resources.gpu.is_some());
        let asked = has_asked.then(|| total(&|group| group.resources.gpu.unwrap_or(0).into()));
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
            join_timeout: JOIN_TIMEOUT,
            ..Policy::of_size(nodes)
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
        let spec = JobSpec {
            name: task.name.clone(),
            program: Program::Command { program: Default::default(), args: Vec::new() },
            gang,
            ranks_per_node,
            policy,
            env,
            fork: task.fork,
            stop_signals: Signal::STOPPING.into(),
            output: OutputSpec {
                ranks: crate::shown_ranks(Some(BTreeSet::from([0])))?,
                ..OutputSpec::default()
            },
        };
        let job = Job { spec, nodes: Nodes::All, share_gpus: named.is_some() || has_asked };
        crate::check(&job)?;
        let device = if usable == 0 { "CPU".into() } else { format!("GPU {}", machine.gpu_models) };
        Ok(Self { spec: job.spec, share_gpus: job.share_gpus, demand, lacks_gpus, size, device })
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
