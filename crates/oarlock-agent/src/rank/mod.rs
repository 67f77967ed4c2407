//! One rank's life: it is started, listened to, stopped, and its end is reported.

mod fault;
mod frameworks;
mod lifeline;
mod oom;
mod variables;

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::{Child, Children, Exit, Sender, sleep_until};
use oarlock_store::Store;
use oarlock_types::{
    Assignment, FailureKind, Fault, NodeSpec, NodeStart, Product, Program, Report, Signal, Source, StartMode,
    Stream,
};
use tokio::sync::watch;
use tokio::time::Instant;

pub(crate) use self::lifeline::Lifelines;
pub(crate) use self::variables::{
    Env, RENDEZVOUS, Variables, of_calling_gang, own_scratch, per_rank_names, shared_by_ranks,
};
use crate::keeper::Keeper;
use crate::meter::Meter;
use crate::output::{Capture, Output};
use crate::products;
use crate::state::StateDir;
use crate::warm::{Interpreter, Message, Pool};
use crate::watch::Watch;

/// How long the rank that raised is left alone to run its exit handlers, at most.
const TIME_TO_EXIT: Duration = Duration::from_secs(10);
/// Slurm signals a node's processes one by one, and a rank may be gone before its agent's turn.
const EVICTION_LAG: Duration = Duration::from_secs(2);
/// The same, for a SIGTERM that no SIGCONT has come before, as from `scancel --signal`.
const SIGNAL_LAG: Duration = Duration::from_millis(20);

/// What all ranks of a node share.
pub(crate) struct Node {
    pub(crate) spec: Rc<NodeSpec>,
    pub(crate) children: Rc<Children>,
    pub(crate) pool: Rc<Pool>,
    pub(crate) output: Rc<Output>,
    pub(crate) meter: Rc<Meter>,
    pub(crate) variables: Variables,
    pub(crate) lifelines: Rc<Lifelines>,
    pub(crate) store: Option<Store>,
    pub(crate) keeper: Rc<Keeper>,
    pub(crate) watch: Watch,
    /// Slurm has signalled its processes, so a rank's exit says nothing of its work.
    pub(crate) is_evicted: std::cell::Cell<bool>,
    pub(crate) state: Rc<StateDir>,
    pub(crate) reports: Rc<Sender<Report>>,
    pub(crate) notices: crate::Notices,
}

#[derive(Clone, Copy)]
pub(crate) struct Stop {
    pub(crate) signal: Signal,
    pub(crate) spare: Option<u32>,
    pub(crate) kill_at: Instant,
}

/// What must stay until the rank's descendants are gone too.
#[derive(Default)]
pub(crate) struct Remains {
    capture: Option<Capture>,
    lifelines: Vec<io::PipeWriter>,
}

pub(crate) struct Rank<'a> {
    node: &'a Node,
    assignment: &'a Assignment,
    local_rank: u32,
    rank: u32,
    oom: oom::Watch,
    /// The coordinator has heard how this rank ended.
    reported: bool,
    /// We signalled it, so what it does from here on is no fault of its own.
    signalled: bool,
    /// A task's function returned; with a result or without.
    returned: Option<bool>,
    /// What it returned or raised.
    product: Option<Product>,
    /// It found that it must not run on preloaded libraries, and left.
    stale: bool,
}

impl<'a> Rank<'a> {
    pub(crate) fn new(node: &'a Node, assignment: &'a Assignment, local_rank: u32) -> Self {
        Self {
            node,
            assignment,
            local_rank,
            rank: assignment.first_rank + local_rank,
            oom: oom::Watch::new(),
            reported: false,
            signalled: false,
            returned: None,
            product: None,
            stale: false,
        }
    }

    pub(crate) async fn run(
        mut self,
        stopping: watch::Receiver<Option<Stop>>,
        started: &impl Fn(u32, NodeStart),
    ) -> Remains {
        let mut remains = Remains::default();
        if let Err(error) = self.live(stopping, started, &mut remains).await {
            self.report(Fault::new(FailureKind::Startup, format!("could not start: {error}")));
        }
        remains
    }

    async fn live(
        &mut self,
        mut stopping: watch::Receiver<Option<Stop>>,
        started: &impl Fn(u32, NodeStart),
        remains: &mut Remains,
    ) -> io::Result<()> {
        let source = Source { attempt: self.assignment.attempt, rank: self.rank, stream: Stream::Stdout };
        let (capture, streams) = Capture::open(&self.node.output, source, self.local_rank)?;
        let capture = remains.capture.insert(capture);
        let env = self.node.variables.of(self.assignment, self.local_rank);
        self.node.variables.make_directories(self.assignment, self.local_rank)?;
        loop {
            let (lifeline, held) = self.node.lifelines.create()?;
            remains.lifelines.push(held);
            let fds = [streams[0].as_fd(), streams[1].as_fd(), lifeline.as_fd()];
            let (child, mut interpreter, start) = tokio::select! {
                biased;
                _ = stopping.wait_for(Option::is_some) => return Ok(()),
                launched = self.node.pool.launch(self.local_rank, &env, fds) => launched?,
            };
            lifeline::arm(&lifeline, child.pid)?;
            drop(lifeline);
            self.node.watch.add(self.rank, child.clone());
            if self.node.spec.job.policy.duties.iter().any(|(rank, _)| *rank == self.rank) {
                self.node.watch.excuse(self.rank);
            }
            let was_warm = start.mode != StartMode::Fresh;
            started(self.local_rank, start);

            let exit = self.watch(&child, interpreter.as_mut(), &mut stopping).await;
            if !(std::mem::take(&mut self.stale) && was_warm) {
                let early = interpreter.as_mut().map(Interpreter::early_errors).unwrap_or_default();
                self.rule_out_eviction(exit, &mut stopping).await;
                self.hand_in(&mut stopping).await;
                self.conclude(exit, &[early, capture.tail()].concat());
                return Ok(());
            }
        }
    }

    async fn watch(
        &mut self,
        child: &Child,
        mut interpreter: Option<&mut Interpreter>,
        stopping: &mut watch::Receiver<Option<Stop>>,
    ) -> Exit {
        let mut resample = tokio::time::interval_at(Instant::now() + oom::PERIOD, oom::PERIOD);
        let (mut signal_at, mut killed) = (None, false);
        let exit = loop {
            let stop = *stopping.borrow_and_update();
            if let Some(stop) = stop {
                let spared = self.reported && stop.spare == Some(self.rank);
                let wait = TIME_TO_EXIT.min(stop.kill_at.duration_since(Instant::now()) / 2);
                signal_at.get_or_insert(Instant::now() + if spared { wait } else { Duration::ZERO });
            }
            // Timers round up to a millisecond, which a restart should not pay for.
            if let Some(stop) = stop.filter(|_| !self.signalled && signal_at <= Some(Instant::now())) {
                self.signalled = true;
                if stop.signal == Signal::TERM {
                    self.node.watch.tell_of_stop(self.rank);
                }
                child.signal_group(stop.signal);
                child.signal_group(Signal::CONT);
            }
            tokio::select! {
                biased;
                message = next_message(&mut interpreter) => self.hear(message),
                exit = child.wait() => break exit,
                Ok(()) = stopping.changed() => {}
                () = sleep_until(signal_at), if !self.signalled => {}
                () = sleep_until(stop.map(|stop| stop.kill_at)), if !killed => {
                    (self.signalled, killed) = (true, true);
                    child.kill();
                }
                _ = resample.tick() => self.oom.resample(),
            }
        };
        if let Some(interpreter) = interpreter {
            interpreter.hang_up();
            while let Some(message) = interpreter.next().await {
                self.hear(message);
            }
        }
        exit
    }

    /// A program's own handler for SIGTERM may save and leave, or return a part of the result. That is no success.
    async fn rule_out_eviction(&mut self, exit: Exit, stopping: &mut watch::Receiver<Option<Stop>>) {
        let is_in_stint = self.node.spec.job.policy.stint.is_some();
        if self.signalled || self.reported || !matches!(exit, Exit::Status(0) | Exit::Signal(Signal::TERM)) {
            return;
        } else if is_in_stint {
            tokio::time::sleep(SIGNAL_LAG).await;
        }
        if oarlock_os::had_omen() || (is_in_stint && exit != Exit::Status(0)) {
            self.signalled =
                tokio::time::timeout(EVICTION_LAG, stopping.wait_for(Option::is_some)).await.is_ok();
        }
        if self.node.is_evicted.get() {
            self.product = None;
            self.report(Fault::new(FailureKind::Preempted, "left on SIGTERM"));
        }
    }

    /// The rank counts as finished only once its result is in the store.
    async fn hand_in(&mut self, stopping: &mut watch::Receiver<Option<Stop>>) {
        let Some(product) = self.product.take().filter(|_| self.reported || !self.signalled) else { return };
        let published = tokio::select! {
            biased;
            published = products::publish(self.node, &product) => published,
            _ = stopping.wait_for(Option::is_some), if !self.reported => return self.signalled = true,
        };
        match published {
            Ok(()) => self.node.reports.send(&Report::Produced { rank: self.rank, product }),
            Err(error) => self
                .report(Fault::new(FailureKind::Exception, format!("could not store its result: {error}"))),
        }
    }

    fn hear(&mut self, message: Message) {
        match message {
            Message::Imported(step) => self.node.pool.learn(self.local_rank, step),
            Message::Stale { reason, alone } => {
                self.node
                    .notices
                    .warn(format!("rank {} starts over without preloading, because {reason}", self.rank));
                self.stale = alone;
                if !alone {
                    self.node.reports.send(&Report::StartOver);
                }
                self.node.pool.distrust(self.assignment.attempt, reason);
            }
            Message::Raised(raised) if !self.signalled => {
                self.report(fault::of_exception(raised, self.oom.kill()))
            }
            Message::Serving {} => {
                self.node.watch.excuse(self.rank);
                self.node.reports.send(&Report::Serving { rank: self.rank });
            }
            Message::Produced(product) => self.product = Some(product),
            Message::Returned { has_result } => self.returned = Some(has_result),
            _ => {}
        }
    }

    fn conclude(&mut self, exit: Exit, last_output: &[u8]) {
        if self.signalled || self.reported {
            return;
        }
        let program = &self.node.spec.job.program;
        match (exit, self.returned) {
            (Exit::Status(0), None) if matches!(program, Program::Task(_)) => {
                self.report(Fault::new(FailureKind::Exit, "exited with status 0 before the task returned"));
            }
            (Exit::Status(0), returned) => {
                self.node
                    .reports
                    .send(&Report::Finished { rank: self.rank, has_result: returned == Some(true) });
            }
            _ => {
                let reports_exceptions = !matches!(program, Program::Command { .. });
                self.report(fault::of_exit(exit, last_output, reports_exceptions, self.oom.kill()));
            }
        }
    }

    fn report(&mut self, fault: Fault) {
        if !std::mem::replace(&mut self.reported, true) {
            self.node.reports.send(&Report::Faulted { rank: self.rank, fault });
        }
    }
}

async fn next_message(interpreter: &mut Option<&mut Interpreter>) -> Message {
    if let Some(open) = interpreter {
        match open.next().await {
            Some(message) => return message,
            None => *interpreter = None,
        }
    }
    std::future::pending().await
}
