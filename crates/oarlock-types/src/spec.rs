//! What to run. Specs travel over private sockets only, since `env` may hold secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Duty, Failure, FailureKind, Gang, Holding, Location, Parts, RunId, Signal, Stint, Stream, TorchSpec,
    Value,
};

pub const MAX_NODES: u32 = 16_384;
/// The most ranks that one machine runs, over all its nodes.
pub const MAX_LOCAL_RANKS: u32 = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub program: Program,
    /// `None` is one plain process.
    pub gang: Option<Gang>,
    pub ranks_per_node: u32,
    pub policy: Policy,
    pub env: BTreeMap<String, String>,
    pub fork: bool,
    pub stop_signals: Vec<Signal>,
    pub output: OutputSpec,
    /// The file with a script's source as it was submitted.
    pub sources: Option<PathBuf>,
}

impl JobSpec {
    pub fn call(&self) -> Option<&Call> {
        if let Program::Task(call) = &self.program { Some(call) } else { None }
    }

    pub fn torch(&self) -> Option<&TorchSpec> {
        if let Some(Gang::Torch(torch)) = &self.gang { Some(torch) } else { None }
    }

    /// A variable as ranks inherit it.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).cloned().or_else(|| std::env::var(name).ok())
    }
}

/// The settings that the coordinator decides by.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub retries: u32,
    /// Of the ranks that need not finish.
    pub duties: Vec<(u32, Duty)>,
    /// Above 0 when a resumed run takes a job up again.
    pub first_attempt: u32,
    /// For each attempt.
    pub timeout: Option<Duration>,
    /// How long an attempt may make no progress.
    pub stall_timeout: Option<Duration>,
    /// Without that, how long a stall lasts before it is described.
    pub stall_warning: Duration,
    /// A node that has not been heard for this long is lost.
    pub silence: Duration,
    /// Nodes that lose touch with the coordinator may choose another.
    pub is_contested: bool,
    pub predecessor: Option<Box<Predecessor>>,
    /// In a stint, a job that is preempted or lacks nodes ends without an outcome, and is started again from outside.
    pub stint: Option<Stint>,
    /// From the signal that asks a rank to stop until it is killed.
    pub grace: Duration,
    pub join_timeout: Duration,
    /// How long a gang that is large enough waits to become complete.
    pub last_call: Duration,
}

/// What a coordinator takes over from a lost one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Predecessor {
    pub term: u32,
    pub retries_used: u32,
    /// Of the attempt that `failure` ended.
    pub nodes: u32,
    pub failure: Failure,
}

impl Policy {
    pub fn is_elastic(&self) -> bool {
        self.min_nodes < self.max_nodes
    }

    /// Preemption and a change of size use none. `nodes` is the size of the attempt that failed.
    pub fn uses_retry(&self, kind: FailureKind, nodes: u32) -> bool {
        !(kind == FailureKind::Preempted || (kind == FailureKind::NodeLost && nodes > self.min_nodes))
    }

    /// That of a coordinator that takes over in `attempt`, or `None` if the job is out of retries.
    pub fn after_loss(&self, attempt: u32, predecessor: Predecessor) -> Option<Self> {
        let is_free = !self.uses_retry(FailureKind::NodeLost, predecessor.nodes);
        (is_free || predecessor.retries_used < self.retries).then(|| Self {
            first_attempt: attempt + 1,
            predecessor: Some(Box::new(predecessor)),
            ..self.clone()
        })
    }

    /// The number that this coordinator's word goes by, in a journal.
    pub fn term(&self) -> u32 {
        let first = self.stint.map_or(0, |stint| stint.number);
        self.predecessor.as_ref().map_or(first, |predecessor| predecessor.term + 1)
    }

    /// A fixed number of nodes, with torchrun's waiting times.
    pub fn of_size(nodes: u32) -> Self {
        Self {
            min_nodes: nodes,
            max_nodes: nodes,
            retries: 0,
            duties: Vec::new(),
            first_attempt: 0,
            timeout: None,
            stall_timeout: None,
            stall_warning: Duration::from_secs(300),
            silence: Duration::from_secs(15),
            is_contested: false,
            predecessor: None,
            stint: None,
            grace: Duration::from_secs(30),
            join_timeout: Duration::from_mins(10),
            last_call: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    Script {
        path: OsString,
        args: Vec<OsString>,
    },
    Module {
        name: String,
        args: Vec<OsString>,
    },
    Task(Box<Call>),
    /// Anything that is not run by Oarlock's own Python.
    Command {
        program: OsString,
        args: Vec<OsString>,
    },
}

/// One call of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub run: RunId,
    pub generation: u32,
    pub job: String,
    /// The digest of all that the result is known to depend on.
    pub key: String,
    /// What went into `key`, and the inputs, if the result is to be cached.
    pub cache: Option<(Parts, Value)>,
    pub holds: Holding,
    /// The job stops if its driver dies.
    pub tethered: bool,
    pub setting: Setting,
    /// The file with the pickled task. Its name changes with its content.
    pub code: PathBuf,
    /// JSON for the ranks: the inputs, and where things are.
    pub brief: String,
}

/// What ranks take over from the process that submitted their job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub directory: PathBuf,
    /// Its `sys.path`.
    pub path: Vec<PathBuf>,
    /// On a cluster, what ranks put before their own interpreter's path, in place of `path`.
    #[serde(default)]
    pub leading_path: Option<Vec<PathBuf>>,
    /// The variables that it has removed since its driver started.
    pub unset: Vec<String>,
    /// Changes when a library is installed on `path`. `None` where an image's digest stands for the libraries.
    #[serde(default)]
    pub libraries: Option<String>,
}

/// Where ranks' output goes, besides the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutputSpec {
    /// Ranks to show live; all of them if `None`.
    pub ranks: Option<BTreeSet<u32>>,
    /// The same, by local rank.
    pub local_ranks: Option<BTreeSet<u32>>,
    pub redirects: StreamChoice,
    pub tee: StreamChoice,
    pub prefix_template: Option<String>,
    /// For a task's shown lines, with `${rank}` in it.
    pub label: Option<String>,
    pub log_dir: Option<PathBuf>,
    /// For each stream, the words that copy a line to its filtered file.
    pub duplicate_filters: [Vec<String>; 2],
    pub terminal: Terminal,
}

/// What the driver's own standard output and error are, so that the ranks' can be alike.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Terminal {
    /// For each stream that is a terminal, its rows and columns.
    pub sizes: [Option<(u16, u16)>; 2],
    /// Both streams lead to the same place.
    pub merged: bool,
}

/// torchrun's stream masks: 1 is standard output, 2 standard error, 3 both.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StreamChoice {
    pub all: u8,
    pub by_local_rank: BTreeMap<u32, u8>,
}

impl StreamChoice {
    pub fn includes(&self, local_rank: u32, stream: Stream) -> bool {
        self.by_local_rank.get(&local_rank).unwrap_or(&self.all) & (1 << stream as u8) != 0
    }
}

/// Everything that one agent is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeSpec {
    pub job: JobSpec,
    /// Unique to this node of this job, and the run's id if it coordinates a script.
    pub run: RunId,
    pub name: String,
    /// Its place among the nodes, if that is fixed.
    pub node_rank: Option<u32>,
    /// How many of the job's nodes are known to be on this machine.
    pub nodes_here: u32,
    pub rendezvous: Rendezvous,
    /// This node's part of a machine's GPUs, as `CUDA_VISIBLE_DEVICES`.
    pub devices: Option<String>,
    pub store: Option<Location>,
    /// The driver's private directory.
    pub scratch: PathBuf,
    pub installation: Installation,
}

/// How a node finds the coordinator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rendezvous {
    pub host: String,
    /// 0 lets the coordinator take any free port.
    pub port: u16,
    /// How many of the following ports stand in for one that is taken.
    pub spare_ports: u16,
    /// `None`: coordinate if `host` is this machine and nobody else on it does.
    pub coordinates: Option<bool>,
    /// Listen beyond loopback.
    pub public: bool,
    pub secret: String,
}

impl Rendezvous {
    /// For a gang that lives on this machine alone.
    pub fn private(secret: String) -> Self {
        Self {
            host: "localhost".into(),
            port: 0,
            spare_ports: 0,
            coordinates: Some(true),
            public: false,
            secret,
        }
    }
}

/// The Python that runs Oarlock, and the `oarlock` package's directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installation {
    pub python: PathBuf,
    pub package: PathBuf,
}

impl Installation {
    /// Python's arguments that call straight into the engine. A command's own follow.
    pub fn engine_args(&self) -> [OsString; 3] {
        ["-S".into(), "-P".into(), self.package.join("_engine.py").into()]
    }
}
