//! Runs one call of a task for the Python SDK, which starts this in a process of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use oarlock_os::gpus;
use oarlock_types::{
    Event, Failure, Installation, JobSpec, Outcome, OutputSpec, Policy, Program, Signal, TorchSpec,
    task_files,
};
use serde::{Deserialize, Serialize};

use crate::{Error, Job, Nodes};

/// The descriptors that the SDK passes.
pub struct Caller {
    /// Brings one `Request`, takes one `Reply`, and closes early if the caller dies.
    pub socket: OwnedFd,
    /// Holds the pickled call.
    pub call: File,
    /// Takes the pickled result or exception.
    pub answer: File,
}

#[derive(Deserialize)]
struct Request {
    name: String,
    gang: Option<Gang>,
    retries: u32,
    timeout: Option<f64>,
    env: BTreeMap<String, String>,
    fork: bool,
}

#[derive(Deserialize)]
struct Gang {
    nodes: u32,
    /// `None` is one for each GPU, or one.
    procs_per_node: Option<u32>,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum Reply {
    Succeeded,
    Failed { run: String, report: String, failure: Box<Failure> },
    Cancelled { signal: Signal },
    Refused { message: String },
}

pub fn drive(mut caller: Caller, installation: Installation) -> io::Result<()> {
    oarlock_os::block_on(async {
        let (replies, mut requests) =
            oarlock_os::link::<Reply, Request>(oarlock_os::unix_stream(caller.socket)?);
        let request =
            requests.next().await.ok_or(io::Error::new(ErrorKind::InvalidData, "the SDK sent no request"))?;
        let caller_gone = async { while requests.next().await.is_some() {} };
        let reply = call(request, installation, &mut caller.call, &mut caller.answer, caller_gone).await;
        replies.send(&reply.unwrap_or_else(|error| Reply::Refused { message: error.to_string() }));
        replies.flush().await;
        Ok(())
    })?
}

async fn call(
    request: Request,
    installation: Installation,
    call: &mut File,
    answer: &mut File,
    caller_gone: impl Future<Output = ()>,
) -> Result<Reply, Error> {
    let job = job(request, installation)?;
    let scratch = crate::scratch()?;
    let file = |name: &str| scratch.path().join(name);
    io::copy(call, fs_err::File::create(file(task_files::CALL))?.file_mut())?;
    let finished = crate::run(&job, scratch.path(), caller_gone).await?;
    let report = finished.report(&job.spec).unwrap_or_default();
    Ok(match &finished.outcome {
        Outcome::Succeeded { attempt, result_rank } => {
            if let Some(rank) = result_rank {
                let result = file(&task_files::result(*attempt, *rank));
                pass(&result, answer)?;
                if let Ok(value) = fs_err::read_to_string(result.with_extension("json")) {
                    finished.record(Event::Returned { value });
                }
            }
            Reply::Succeeded
        }
        Outcome::Failed { attempt, failure } => {
            let exception =
                attempt.zip(failure.rank).map(|(attempt, rank)| file(&task_files::exception(attempt, rank)));
            exception.filter(|path| path.exists()).map_or(Ok(()), |path| pass(&path, answer))?;
            Reply::Failed { run: finished.run.id.clone(), report, failure: Box::new(failure.clone()) }
        }
        Outcome::Cancelled { signal } => Reply::Cancelled { signal: *signal },
    })
}

fn pass(path: &Path, answer: &mut File) -> io::Result<()> {
    io::copy(fs_err::File::open(path)?.file_mut(), answer).map(drop)
}

fn job(request: Request, installation: Installation) -> Result<Job, Error> {
    let Request { name, gang, retries, timeout, env, fork } = request;
    let nodes = gang.as_ref().map_or(1, |gang| gang.nodes);
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let share_gpus = env.contains_key(gpus::VISIBLE);
    let mut spec = JobSpec {
        name,
        program: Program::Task,
        torch: gang.is_some().then(TorchSpec::default),
        ranks_per_node: 1,
        policy: Policy { retries, timeout, ..Policy::of_size(nodes) },
        env,
        fork,
        stop_signals: Signal::STOPPING.into(),
        output: OutputSpec { ranks: crate::shown_ranks(Some(BTreeSet::from([0])))?, ..OutputSpec::default() },
    };
    if let Some(gang) = gang {
        let one_per_gpu =
            || gpus::granted(spec.variable(gpus::VISIBLE).as_deref()).len() as u32 / nodes.max(1);
        spec.ranks_per_node = gang.procs_per_node.unwrap_or_else(|| one_per_gpu().max(1));
    }
    Ok(Job { spec, nodes: Nodes::All, share_gpus, installation })
}
