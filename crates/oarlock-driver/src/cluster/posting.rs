//! One node of a stint: the task of an `srun`, which its steward instructs through standard input.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use oarlock_backends::slurm::Step;
use oarlock_types::{
    Gang, Installation, JobSpec, Location, Program, Rendezvous, RunId, Signal, Stint, counted,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::launch::{Manner, supervise};
use crate::supervisor::Interrupt;
use crate::{Error, Job, Nodes};

/// Below the ports that the kernel hands out.
const PORTS: std::ops::Range<u16> = 15_000..30_000;
const SPARE_PORTS: u16 = 3;
/// The other nodes hear of a stop from the coordinator, unless they have not found it yet.
const COORDINATOR_FIRST: Duration = Duration::from_secs(1);

/// The first line.
#[derive(Serialize, Deserialize)]
pub struct Posting {
    pub work: Posted,
    pub(crate) version: String,
    pub(crate) run: RunId,
    pub(crate) location: Location,
    pub(crate) secret: String,
    pub(crate) stint: Stint,
    pub(crate) first_attempt: u32,
    pub(crate) prefix: String,
    /// Node 0 writes the job's outcome there, if it has recorded one.
    pub(crate) receipt: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Posted {
    Task { spec: Box<JobSpec>, share_gpus: bool },
    Launch { args: Vec<OsString>, sources: Option<PathBuf> },
}

/// Each later line.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Word {
    Warn,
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
pub fn serve<E: From<Error>>(
    installation: Installation,
    of_script: impl FnOnce(Vec<OsString>, Option<PathBuf>) -> Result<Job, E>,
) -> Result<(), E> {
    let (posting, lines) = listen().map_err(Error::from)?;
    let mut job = match posting.work.clone() {
        Posted::Task { spec, share_gpus } => Job { spec: *spec, nodes: Nodes::All, share_gpus },
        Posted::Launch { args, sources } => of_script(args, sources)?,
    };
    let step = Step::here()
        .ok_or(Error::Refused("this node lacks Slurm's variables; does the container clear them?".into()))?;
    fit(&mut job.spec, &posting, step.tasks)?;
    meeting(&mut job, &step, &posting.secret);
    let (interrupt, interrupts) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        for word in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            if matches!(word, Word::Stop) && step.task > 0 {
                std::thread::sleep(COORDINATOR_FIRST);
            }
            let news = match word {
                Word::Warn => Interrupt::Warn,
                Word::Stop => Interrupt::Signal(Signal::TERM),
                Word::Kill => Interrupt::Signal(Signal::INT),
            };
            interrupt.send(news).ok();
        }
    });
    let run = (step.task == 0 && job.spec.call().is_none()).then_some(posting.run);
    let manner = Manner { run, prefix: posting.prefix, words: Some(interrupts), ..Manner::default() };
    let finished = supervise(job, posting.location, installation, manner)?;
    if step.task == 0 && finished.is_final() {
        fs_err::write(posting.receipt, serde_json::json!(finished.outcome).to_string())
            .map_err(Error::from)?;
    }
    Ok(())
}

/// Takes standard input, so that ranks do not read what is meant for this process.
fn listen() -> io::Result<(Posting, impl Iterator<Item = io::Result<String>> + Send)> {
    let mut lines = BufReader::new(std::fs::File::from(io::stdin().as_fd().try_clone_to_owned()?)).lines();
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let first: serde_json::Value =
        serde_json::from_str(&lines.next().ok_or(io::Error::other("no steward has started this node"))??)?;
    let (ours, theirs) = (env!("CARGO_PKG_VERSION"), first["version"].as_str().unwrap_or_default());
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
            let (name, wanted) = (&spec.name, counted(policy.max_nodes, "task"));
            return Err(Error::Refused(format!(
                "{name} needs an srun of {wanted}, and this one has {nodes}"
            )));
        }
        (policy.min_nodes, policy.max_nodes) = (nodes, nodes);
        if let Program::Task(call) = &mut spec.program {
            call.cache = None;
            call.key.push_str(" at another size");
        }
    }
    (policy.stint, policy.first_attempt) = (Some(Stint { nodes, ..posting.stint }), posting.first_attempt);
    policy.is_contested = false;
    Ok(())
}
