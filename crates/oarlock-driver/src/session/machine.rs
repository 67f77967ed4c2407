//! This machine's CPUs, memory and GPUs: how large a job is on it, and when the job gets its share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::time::Duration;

use oarlock_os::gpus;
use oarlock_types::{Holding, JobSpec, OutputSpec, Policy, Program, Signal, TorchSpec, counted};
use tokio::sync::oneshot;

use super::protocol::Definition;
use super::scheduler::{Demand, Scheduler, Ticket};
use crate::{Error, Job, Nodes};

/// Each job is several processes, however little it asks for.
const LEAST_MILLICPUS: u64 = 50;
/// Agents on one machine have no queue to wait in.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Machine {
    scheduler: RefCell<Scheduler>,
    grants: RefCell<HashMap<Ticket, oneshot::Sender<Holding>>>,
    tickets: Cell<Ticket>,
    gpu_models: String,
}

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

impl Fitted {
    pub(super) fn env(&self) -> &BTreeMap<String, String> {
        &self.spec.env
    }

    pub(super) fn job(&self, machine: &Machine, program: Program, gpus: &[String]) -> Job {
        let mut spec = JobSpec { program, ..self.spec.clone() };
        if !gpus.is_empty() && gpus != machine.scheduler.borrow().machine.gpus {
            spec.env.insert(gpus::VISIBLE.into(), gpus.join(","));
        }
        Job { spec, nodes: Nodes::All, share_gpus: self.share_gpus }
    }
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
    pub(super) fn new() -> io::Result<Self> {
        let all = Holding {
            millicpus: std::thread::available_parallelism()?.get() as u64 * 1000,
            memory: oarlock_os::memory::total(),
            gpus: gpus::granted(std::env::var(gpus::VISIBLE).ok().as_deref()),
        };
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

    pub(super) fn fit(&self, task: &Definition) -> Result<Fitted, Error> {
        let nodes = task.gang.as_ref().map_or(1, |gang| gang.nodes.max(1));
        let mut env = task.env.clone();
        // Whoever names the devices has taken charge of them.
        let named = env.get(gpus::VISIBLE).map(|visible| gpus::listed(visible).len() as u64);
        let here = named.unwrap_or(self.scheduler.borrow().machine.gpus.len() as u64);
        let asked = task.resources.gpu.map(|each| u64::from(each) * u64::from(nodes));
        let lacks_gpus = asked.is_some_and(|asked| asked > here) && !gpus::has_uncounted();
        let usable = if lacks_gpus { 0 } else { asked.unwrap_or(here) };
        if asked.is_some() && usable == 0 {
            env.insert(gpus::VISIBLE.into(), String::new());
        }
        let one_per_gpu = (usable / u64::from(nodes)).max(1) as u32;
        let ranks_per_node = task.gang.as_ref().map_or(1, |gang| gang.procs_per_node.unwrap_or(one_per_gpu));
        let ranks = u64::from(nodes) * u64::from(ranks_per_node);
        if let Some(cpu) = task.resources.cpu {
            let threads =
                (cpu / f64::from(ranks_per_node)).floor().clamp(1.0, f64::from(oarlock_os::cpus()?));
            env.entry("OMP_NUM_THREADS".into()).or_insert(threads.to_string());
        }
        let for_all = |each: f64| (each * f64::from(nodes)) as u64;
        let demand = Demand {
            millicpus: task
                .resources
                .cpu
                .map_or(ranks.saturating_mul(1000), |cpu| for_all(cpu * 1000.0))
                .max(LEAST_MILLICPUS),
            memory: task.resources.memory.map_or(0, for_all),
            gpus: match (named, asked, &task.gang) {
                (None, Some(_), _) => usable,
                (None, None, Some(_)) => ranks.min(usable),
                _ => 0,
            } as usize,
        };
        let [timeout, stall_timeout] =
            [task.timeout, task.stall_timeout].map(|seconds| Duration::try_from_secs_f64(seconds?).ok());
        let spec = JobSpec {
            name: task.name.clone(),
            program: Program::Command { program: Default::default(), args: Vec::new() },
            torch: task.gang.is_some().then(TorchSpec::default),
            ranks_per_node,
            policy: Policy {
                retries: task.retries,
                timeout,
                stall_timeout,
                min_nodes: task.gang.as_ref().map_or(1, |gang| gang.min_nodes),
                join_timeout: JOIN_TIMEOUT,
                ..Policy::of_size(nodes)
            },
            env,
            fork: task.fork,
            stop_signals: Signal::STOPPING.into(),
            output: OutputSpec {
                ranks: crate::shown_ranks(Some(BTreeSet::from([0])))?,
                ..OutputSpec::default()
            },
        };
        let job = Job { spec, nodes: Nodes::All, share_gpus: named.is_some() || asked.is_some() };
        crate::check(&job)?;
        Ok(Fitted {
            spec: job.spec,
            share_gpus: job.share_gpus,
            demand,
            lacks_gpus,
            size: match task.gang {
                Some(_) => format!("{} of {}", counted(nodes, "node"), counted(ranks_per_node, "rank")),
                None => "one process".into(),
            },
            device: if usable == 0 { "CPU".into() } else { format!("GPU {}", self.gpu_models) },
        })
    }
}
