//! One node of a stint: a task of an `srun` or a pod's child, which its steward instructs through standard input.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use oarlock_backends::slurm::Step;
use oarlock_types::{
    Gang, Installation, JobSpec, Location, Outcome, Program, Rendezvous, RunId, Signal, Stint, counted,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::launch::{Manner, supervise};
use crate::supervisor::{Finished, Interrupt};
use crate::{Error, Job, Nodes};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Below the ports that the kernel hands out.
const PORTS: std::ops::Range<u16> = 15_000..30_000;
const SPARE_PORTS: u16 = 3;
/// The other nodes hear of a stop from the coordinator, unless they have not found it yet.
const COORDINATOR_FIRST: Duration = Duration::from_secs(1);
/// After a loss, how long an elastic job waits for the pods that it still has.
const LAST_CALL_FOR_PODS: Duration = Duration::from_secs(5);

/// The first line.
#[derive(Serialize, Deserialize)]
pub(crate) struct Posting {
    pub(crate) work: Posted,
    pub(crate) version: String,
    pub(crate) terms: Terms,
    pub(crate) location: Location,
    pub(crate) prefix: String,
    /// Takes a `Receipt`: node 0's, or on Kubernetes each node's own.
    pub(crate) receipt: PathBuf,
    /// Its place, and how long it waits for the other pods. Slurm has variables for that.
    pub(crate) pod: Option<(Step, Duration)>,
}

/// What all of a stint's nodes must agree on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) run: RunId,
    pub(crate) secret: String,
    pub(crate) stint: Stint,
    pub(crate) first_attempt: u32,
}

/// A node whose agent has died leaves none.
#[derive(Serialize, Deserialize)]
pub(crate) enum Receipt {
    /// Node 0 has recorded it.
    Final(Outcome),
    /// The job goes on in a later stint.
    Yielded,
    Error(String),
}

impl Receipt {
    pub(crate) fn read(file: &std::path::Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(file).ok()?).ok()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Posted {
    Task { spec: Box<JobSpec>, share_gpus: bool },
    Launch { args: Vec<OsString>, sources: Option<PathBuf> },
}

/// Each later line.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Word {
    Warn,
    Evict,
    Stop,
    Kill,
}

/// Has a job that is a task of `step` meet the step's other tasks.
pub fn meeting(job: &mut Job, step: &Step, secret: &str) {
    let hash = u16::from_le_bytes([0, 1].map(|index| blake3::hash(step.name.as_bytes()).as_bytes()[index]));
    let rendezvous = match step.tasks {
        1 => Rendezvous::private(secret.into()),
        _ => Rendezvous {
            host: step.first_host.clone(),
            port: PORTS.start + hash % PORTS.len() as u16,
            spare_ports: SPARE_PORTS,
            coordinates: Some(step.task == 0),
            public: true,
            secret: format!("{}\0{secret}", step.name),
        },
    };
    job.nodes = Nodes::One { rendezvous, node_rank: Some(step.task) };
    if let Some(cpus) = step.cpus.filter(|_| job.spec.variable("OMP_NUM_THREADS").is_none()) {
        job.spec.env.insert("OMP_NUM_THREADS".into(), (cpus / job.spec.ranks_per_node).max(1).to_string());
    }
}

/// `of_script` makes a job from the arguments of `oarlock launch`.
pub fn serve<E: From<Error> + ToString>(
    installation: Installation,
    of_script: impl FnOnce(Vec<OsString>, Option<PathBuf>) -> Result<Job, E>,
) -> Result<(), E> {
    let (posting, lines) = listen().map_err(Error::from)?;
    let no_step =
        || Error::Refused("this node lacks Slurm's variables; does the container clear them?".into());
    let step = posting.pod.clone().map(|(step, _)| step).or_else(Step::here).ok_or_else(no_step)?;
    let file = (step.task == 0 || posting.pod.is_some()).then(|| posting.receipt.clone());
    let finished = take_part(posting, step, lines, installation, of_script);
    let receipt = match &finished {
        Ok(finished) if finished.agent_died => None,
        Ok(finished) if finished.has_yielded => Some(Receipt::Yielded),
        Ok(finished) => Some(Receipt::Final(finished.outcome.clone())),
        Err(error) => Some(Receipt::Error(error.to_string())),
    };
    if let Some((file, receipt)) = file.zip(receipt) {
        fs_err::write(file, serde_json::json!(receipt).to_string()).map_err(Error::from)?;
    }
    finished.map(drop)
}

fn take_part<E: From<Error>>(
    posting: Posting,
    step: Step,
    lines: impl Iterator<Item = io::Result<String>> + Send + 'static,
    installation: Installation,
    of_script: impl FnOnce(Vec<OsString>, Option<PathBuf>) -> Result<Job, E>,
) -> Result<Finished, E> {
    let mut job = match posting.work.clone() {
        Posted::Task { spec, share_gpus } => Job { spec: *spec, nodes: Nodes::All, share_gpus },
        Posted::Launch { args, sources } => of_script(args, sources)?,
    };
    fit(&mut job.spec, &posting, step.tasks)?;
    meeting(&mut job, &step, &posting.terms.secret);
    let (interrupt, interrupts) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        for word in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            if matches!(word, Word::Stop) && step.task > 0 {
                std::thread::sleep(COORDINATOR_FIRST);
            }
            let news = match word {
                Word::Warn => Interrupt::Warn,
                Word::Evict => Interrupt::Evict,
                Word::Stop => Interrupt::Signal(Signal::TERM),
                Word::Kill => Interrupt::Signal(Signal::INT),
            };
            interrupt.send(news).ok();
        }
    });
    let its_id = job.spec.call().map_or_else(|| posting.terms.run.script_job(), |call| call.job.clone());
    let remarks = posting.pod.is_some().then(|| (posting.terms.run.clone(), its_id));
    let run = (step.task == 0 && job.spec.call().is_none()).then_some(posting.terms.run);
    let manner =
        Manner { run, prefix: posting.prefix, words: Some(interrupts), remarks, ..Manner::default() };
    Ok(supervise(job, posting.location, installation, manner)?)
}

/// Takes standard input, so that ranks do not read what is meant for this process.
fn listen() -> io::Result<(Posting, impl Iterator<Item = io::Result<String>> + Send + 'static)> {
    let mut lines = BufReader::new(std::fs::File::from(io::stdin().as_fd().try_clone_to_owned()?)).lines();
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let first: serde_json::Value =
        serde_json::from_str(&lines.next().ok_or(io::Error::other("no steward has started this node"))??)?;
    let (ours, theirs) = (VERSION, first["version"].as_str().unwrap_or_default());
    if ours != theirs {
        return Err(io::Error::other(format!("this node has Oarlock {ours}, and the job needs {theirs}")));
    }
    Ok((serde_json::from_value(first)?, lines))
}

/// The job has the nodes that its script asked for, even if the user has edited that.
fn fit(spec: &mut JobSpec, posting: &Posting, nodes: u32) -> Result<(), Error> {
    let policy = &mut spec.policy;
    if !(policy.min_nodes..=policy.max_nodes).contains(&nodes) {
        if matches!(spec.gang, None | Some(Gang::TensorFlow(_))) {
            let (name, wanted) = (&spec.name, counted(policy.max_nodes, "node"));
            return Err(Error::Refused(format!("{name} needs {wanted}, and {nodes} were started")));
        }
        (policy.min_nodes, policy.max_nodes) = (nodes, nodes);
        if let Program::Task(call) = &mut spec.program {
            call.cache = None;
            call.key.push_str(" at another size");
        }
    }
    (policy.stint, policy.first_attempt) =
        (Some(Stint { nodes, ..posting.terms.stint }), posting.terms.first_attempt);
    if let Some((_, join_timeout)) = posting.pod {
        policy.join_timeout = join_timeout;
        if policy.first_attempt > 0 {
            policy.last_call = policy.last_call.min(LAST_CALL_FOR_PODS);
        }
    }
    policy.is_contested = false;
    Ok(())
}
