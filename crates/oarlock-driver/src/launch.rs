//! Runs one job's nodes on this machine to its end: a launched script's, or one of a stint's.

use std::io::Write;
use std::rc::Rc;

use oarlock_os::{Scratch, off_loop};
use oarlock_store::Journal;
use oarlock_types::{Event, Installation, Location, Outcome, RunId, Signal};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::agents::Agents;
use crate::display::{Labels, Live};
use crate::nodes::Plan;
use crate::remarks::Remarks;
use crate::supervisor::{Finished, Interrupt, Supervision};
use crate::{Error, Job};

pub struct Launched {
    pub outcome: Outcome,
    /// If the job failed.
    pub report: Option<String>,
}

impl Launched {
    pub(crate) fn new(outcome: Outcome, task: &str, retries: u32, job: Option<&str>) -> Self {
        Self { report: outcome.report(task, retries, job, false), outcome }
    }
}

#[derive(Default)]
pub(crate) struct Manner {
    /// It prints its run's id once there is one, and nothing after that.
    pub(crate) detached: bool,
    /// The script's run, if it is recorded already.
    pub(crate) run: Option<RunId>,
    pub(crate) prefix: String,
    /// From a steward.
    pub(crate) words: Option<UnboundedReceiver<Interrupt>>,
    /// The run and the job whose log takes Oarlock's messages too.
    pub(crate) remarks: Option<(RunId, String)>,
}

/// Whether the job could start.
pub fn check(job: &Job) -> Result<(), Error> {
    Plan::check(job).map(drop)
}

pub fn launch(
    job: Job,
    location: Location,
    installation: Installation,
    detached: bool,
) -> Result<Launched, Error> {
    let (task, retries) = (job.spec.name.clone(), job.spec.policy.retries);
    let finished = supervise(job, location, installation, Manner { detached, ..Manner::default() })?;
    let id = finished.recorded.map(|run| run.script_job());
    Ok(Launched::new(finished.outcome, &task, retries, id.as_deref()))
}

pub(crate) fn supervise(
    job: Job,
    location: Location,
    installation: Installation,
    mut manner: Manner,
) -> Result<Finished, Error> {
    let scratch = Scratch::create(None)?;
    let finished = oarlock_os::block_on(async {
        let mut signals = oarlock_os::signals(&Signal::with_warning(&job.spec.stop_signals))?;
        // In a stint, only the steward can tell what Slurm means by a signal.
        let stopping = if manner.words.is_some() { Vec::new() } else { job.spec.stop_signals.clone() };
        let meaning =
            |signal| if stopping.contains(&signal) { Interrupt::Signal(signal) } else { Interrupt::Warn };
        check(&job)?;
        let live = Rc::new(Live::start(labels(&job), manner.detached)?);
        let agents = Agents::new(installation, &scratch, live.clone())?;
        let (interrupt, mut interrupts) = mpsc::unbounded_channel();
        if let Some((mut words, interrupt)) = manner.words.take().zip(Some(interrupt.clone())) {
            tokio::task::spawn_local(async move {
                while words.recv().await.is_some_and(|word| interrupt.send(word).is_ok()) {}
            });
        }
        let finished = tokio::select! {
            finished = run(job, location, &agents, &mut interrupts, manner) => finished,
            () = async {
                while signals.recv().await.is_some_and(|signal| interrupt.send(meaning(signal)).is_ok()) {}
                std::future::pending().await
            } => unreachable!("signals are passed on for as long as the job runs"),
        };
        tokio::select! {
            () = async { agents.close().await; live.finish().await } => {}
            // The job is over, and whoever signals does not want to wait for a stuck terminal.
            Some(_) = signals.recv(), if !stopping.is_empty() => agents.kill().await,
        }
        finished
    });
    scratch.remove();
    finished?
}

fn labels(job: &Job) -> Labels {
    let spec = &job.spec;
    let one = |ranks: &Option<std::collections::BTreeSet<u32>>| {
        ranks.as_ref().is_some_and(|ranks| ranks.len() <= 1)
    };
    let alone = one(&spec.output.ranks)
        || (spec.policy.max_nodes == 1 && (spec.ranks_per_node == 1 || one(&spec.output.local_ranks)));
    // Programs that read torchrun's output get the same bytes from us.
    if alone { Labels::Alone } else { Labels::OnTerminal }
}

async fn run(
    job: Job,
    location: Location,
    agents: &Agents,
    interrupts: &mut UnboundedReceiver<Interrupt>,
    manner: Manner,
) -> Result<Finished, Error> {
    if job.spec.policy.stint.is_some() {
        let store = oarlock_store::Store::attach(location)?;
        let mut plan = Plan::new(job, agents, Some(&store))?;
        plan.first.run = manner.run.unwrap_or(plan.first.run);
        let mut supervision = Supervision::new(plan, agents, manner.prefix);
        supervision.remarks = manner.remarks.map(|(run, job)| Remarks::new(&store.run(run), &job));
        return supervision.run(interrupts, &|_| {}).await;
    }
    let store = crate::open_store(location, &agents.live).await?;
    let retries = job.spec.policy.retries;
    let plan = Plan::new(job, agents, store.as_ref())?;
    // Where other launchers may share the store, the job's outcome is not this one's to write.
    let is_all_here = plan.is_all_here();
    // Readers must not take the job for dead while its agent is being replaced.
    let watching = store.as_ref().filter(|_| is_all_here && retries > 0).map(|store| {
        let journal = Journal::open(&store.run(plan.first.run.clone()), 0);
        journal.record(Some(&plan.first.run.script_job()), Event::Watching);
        journal
    });
    let announce = |run: &RunId| {
        if manner.detached {
            writeln!(std::io::stdout(), "{}", run.id).and_then(|()| oarlock_os::fall_silent()).ok();
        }
    };
    let finished = Supervision::new(plan, agents, String::new()).run(interrupts, &announce).await?;
    if let Some(journal) = watching {
        journal.close().await.ok();
    }
    if let Some(run) = store.zip(finished.recorded.clone()).map(|(store, id)| store.run(id)) {
        if finished.agent_died && is_all_here {
            let journal = Journal::open(&run, 0);
            journal.record(Some(&run.id.script_job()), Event::Ended { outcome: finished.outcome.clone() });
            journal.close().await.ok();
        }
        off_loop(move || run.summarise()).await.ok();
    }
    Ok(finished)
}
