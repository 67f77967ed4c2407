//! What Slurm's variables say of the job and the step that this process is in.

use oarlock_os::variable;
use oarlock_types::{SlurmJob, variables};

use super::commands::{answer, cluster_name, command};

/// Step ids from here on are Slurm's own: the batch script, and the shell of `salloc`.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

fn number(name: &str) -> Option<u32> {
    variable(name)?.parse().ok()
}

fn step_id() -> Option<u32> {
    number("SLURM_STEP_ID").filter(|id| *id < SPECIAL_STEPS)
}

/// Nodes that the user has got by `salloc` or a batch script of their own.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub nodes: u32,
    /// Of the node that has fewest, and of all.
    pub cpus_per_node: u32,
    pub cpus: u32,
    /// This process holds a step's CPUs, which its own steps must be allowed to share.
    pub(super) is_in_step: bool,
    id: String,
}

impl Allocation {
    pub fn here() -> Option<Self> {
        let id = variable("SLURM_JOB_ID")
            .filter(|id| OwnJob::id_of(id) != variable(variables::OWN_JOB).unwrap_or_default())?;
        let cpus = counts(&variable("SLURM_JOB_CPUS_PER_NODE")?);
        let (cpus_per_node, nodes) = (cpus.iter().copied().min()?, cpus.len() as u32);
        Some(Self { nodes, cpus_per_node, cpus: cpus.iter().sum(), is_in_step: step_id().is_some(), id })
    }

    /// It has nodes other than this one, and no step has divided them up.
    pub fn reaches_further(&self) -> bool {
        let is_shell = !self.is_in_step || variable("SLURM_PTY_PORT").is_some();
        is_shell && (self.nodes > 1 || variable("SLURMD_NODENAME").is_none())
    }

    /// This process is one of several tasks of an `srun`.
    pub fn is_divided(&self) -> bool {
        Step::of_launchers().is_some_and(|step| step.tasks > 1)
    }

    /// Of the node that has fewest. Only Slurm's own record covers all the ways of asking for them.
    pub fn gpus_per_node(&self) -> u32 {
        let record =
            answer(command("scontrol").args(["--details", "show", "job", &self.id])).unwrap_or_default();
        let count = |line: &str| {
            let gpus = line.split_once(" GRES=")?.1.split(',').filter(|each| each.starts_with("gpu"));
            Some(
                gpus.filter_map(|each| each.split('(').next()?.rsplit(':').next()?.parse::<u32>().ok()).sum(),
            )
        };
        record.lines().filter_map(count).min().or(number("SLURM_GPUS_ON_NODE")).unwrap_or(0)
    }
}

/// Expands `4(x2),8`.
fn counts(list: &str) -> Vec<u32> {
    let each = |part: &str| {
        let (count, times) =
            part.strip_suffix(')').and_then(|part| part.split_once("(x")).unwrap_or((part, "1"));
        Some(std::iter::repeat_n(count.parse().ok()?, times.parse::<u16>().ok()?.into()))
    };
    list.split(',').filter_map(each).flatten().collect()
}

/// The first name of a list such as `r[1-2]n[01-04,07],big`.
fn first_host(list: &str) -> String {
    let mut name = String::new();
    for (index, part) in list.split(['[', ']']).enumerate() {
        let is_range = index % 2 == 1;
        name += part.split(if is_range { &[',', '-'][..] } else { &[','] }).next().unwrap_or(part);
        if !is_range && part.contains(',') {
            break;
        }
    }
    name
}

/// This process as one of the tasks of an `srun`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Step {
    pub task: u32,
    pub tasks: u32,
    pub nodes: u32,
    pub first_host: String,
    pub cpus: Option<u32>,
    /// Tells it from all other steps.
    pub name: String,
}

impl Step {
    pub fn here() -> Option<Self> {
        let restarts = number("SLURM_RESTART_COUNT").unwrap_or(0);
        Some(Self {
            name: format!("{}.{}.{restarts}", variable("SLURM_JOB_ID")?, step_id()?),
            task: number("SLURM_PROCID")?,
            tasks: number("SLURM_STEP_NUM_TASKS")?,
            nodes: number("SLURM_STEP_NUM_NODES")?,
            first_host: first_host(&variable("SLURM_STEP_NODELIST")?),
            cpus: number("SLURM_CPUS_PER_TASK"),
        })
    }

    /// One that the user has started with a launcher as each task. The shell of `srun --pty` is none.
    pub fn of_launchers() -> Option<Self> {
        Self::here()
            .filter(|_| variable("SLURM_PTY_PORT").is_none() && variable(variables::CONTEXT).is_none())
    }
}

/// The batch job, or the user's allocation, that a steward is in.
#[derive(Clone)]
pub struct OwnJob {
    pub place: SlurmJob,
    /// An array's element has this id too, and Slurm's messages use it.
    pub(super) raw_id: String,
    pub array_index: Option<u32>,
    pub restarts: u32,
}

impl OwnJob {
    fn id_of(raw_id: &str) -> String {
        match variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID")) {
            Some((array, index)) => format!("{array}_{index}"),
            None => raw_id.into(),
        }
    }

    pub fn here() -> Option<Self> {
        let raw_id = variable("SLURM_JOB_ID")?;
        let place = SlurmJob {
            id: Self::id_of(&raw_id),
            cluster: cluster_name().into(),
            user: rustix::process::getuid().as_raw(),
            errors: std::fs::read_link("/proc/self/fd/2").unwrap_or_default(),
        };
        let restarts = number("SLURM_RESTART_COUNT").unwrap_or(0);
        Some(Self { place, raw_id, array_index: number("SLURM_ARRAY_TASK_ID"), restarts })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_slurms_lists() {
        assert_eq!(counts("4(x2),8"), [4, 4, 8]);
        for (list, first) in [
            ("gpu-a", "gpu-a"),
            ("gpu-a,gpu-b[1-2]", "gpu-a"),
            ("n[07,09-11],m1", "n07"),
            ("r[1-2]-n[01-04].x,big[3]", "r1-n01.x"),
        ] {
            assert_eq!(first_host(list), first);
        }
    }
}
