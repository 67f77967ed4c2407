//! Tells whether this node's ranks make progress, and where they are. `docs/failures.md` has the rules.

mod stacks;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use oarlock_os::{Child, Receiver, Sender};
use oarlock_types::{Pace, Report, Responsiveness, Sighting, Signal};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::desk::Caller;
use crate::rank::Node;

/// A watcher needs the GIL. It gets that within milliseconds, unless the rank holds it or keeps taking it straight back.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    Pulse,
    Stacks,
    /// It needs no answer.
    Stopping,
}

/// From the thread of `oarlock._rank.watcher`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    /// `collectives` counts those of all groups, if the rank has peers in one.
    /// `milestones` counts the batches that it has taken and the modules that it has imported.
    Pulse {
        collectives: Option<u64>,
        milestones: u64,
        is_computing: bool,
    },
    Stacks {
        collectives: Option<u64>,
    },
}

struct Watched {
    child: Child,
    questions: Option<Sender<Question>>,
    owes_pulse: bool,
    inspector: Option<oneshot::Sender<Option<u64>>>,
    collectives: Option<u64>,
    computed_at: Instant,
    milestones: u64,
    cpu_ticks: u64,
    /// It may wait for work for as long as it likes, and any work that it does is progress.
    is_excused: bool,
}

#[derive(Default)]
pub(crate) struct Watch {
    attempt: Cell<u32>,
    ranks: RefCell<BTreeMap<u32, Watched>>,
}

impl Watch {
    pub(crate) fn begin_attempt(&self, attempt: u32) {
        self.attempt.set(attempt);
        self.ranks.take();
    }

    pub(crate) fn add(&self, rank: u32, child: Child) {
        let watched = Watched {
            child,
            questions: None,
            owes_pulse: false,
            inspector: None,
            collectives: None,
            computed_at: Instant::now(),
            milestones: 0,
            cpu_ticks: 0,
            is_excused: false,
        };
        self.ranks.borrow_mut().insert(rank, watched);
    }

    pub(crate) fn excuse(&self, rank: u32) {
        self.ranks.borrow_mut().entry(rank).and_modify(|watched| watched.is_excused = true);
    }

    /// Each running rank, with its process.
    pub(crate) fn processes(&self) -> Vec<(u32, i32)> {
        let ranks = self.ranks.borrow();
        ranks.iter().filter(|(_, it)| it.child.is_running()).map(|(rank, it)| (*rank, it.child.pid)).collect()
    }

    /// One of the running ranks has a handler for it.
    pub(crate) fn heeds(&self, signal: Signal) -> bool {
        self.ranks
            .borrow()
            .values()
            .any(|rank| rank.child.is_running() && oarlock_os::has_handler(rank.child.pid, signal))
    }

    pub(crate) fn tell_of_stop(&self, rank: u32) {
        self.ranks
            .borrow()
            .get(&rank)
            .iter()
            .flat_map(|watched| &watched.questions)
            .for_each(|line| line.send(&Question::Stopping));
    }

    fn with<T>(&self, caller: Caller, act: impl FnOnce(&mut Watched) -> T) -> Option<T> {
        self.ranks
            .borrow_mut()
            .get_mut(&caller.rank)
            .filter(|_| caller.attempt == self.attempt.get())
            .map(act)
    }

    pub(crate) async fn listen(
        &self,
        caller: Caller,
        questions: Sender<Question>,
        mut answers: Receiver<Answer>,
    ) {
        self.with(caller, |rank| rank.questions = Some(questions));
        while let Some(answer) = answers.next().await {
            self.with(caller, |rank| match answer {
                Answer::Pulse { collectives, milestones, is_computing } => {
                    rank.milestones = milestones;
                    (rank.owes_pulse, rank.collectives) = (false, collectives);
                    rank.computed_at = if is_computing { Instant::now() } else { rank.computed_at };
                }
                Answer::Stacks { collectives } => {
                    _ = rank.inspector.take().map(|waiting| waiting.send(collectives))
                }
            });
        }
        self.with(caller, |rank| rank.questions = None);
    }

    /// Reports each change of pace, for as long as it is polled.
    pub(crate) async fn keep(&self, node: &Node) {
        let policy = &node.spec.job.policy;
        let limit = policy.stall_timeout.unwrap_or(policy.stall_warning);
        let period = (limit / 8).clamp(Duration::from_millis(10), Duration::from_secs(5));
        let (mut pace, mut mark, mut moved_at) = (Pace::Moving, None, Instant::now());
        loop {
            sleep(period).await;
            let mut ranks = self.ranks.borrow_mut();
            let collectives = ranks.values().filter_map(|rank| rank.collectives).reduce(u64::wrapping_add);
            // In a group, one rank may go on printing while all others wait for it.
            let signs = collectives.unwrap_or_else(|| node.output.written());
            // A node that replaces a lost one has yet to import what its peers have preloaded.
            let preloading =
                ranks.is_empty().then(|| oarlock_os::descendants_cpu_ticks(std::process::id() as i32));
            let milestones = ranks.values().map(|rank| rank.milestones).fold(0, u64::wrapping_add);
            let latest = node.keeper.progress().map(|steps| (steps, signs, milestones, preloading));
            if latest.is_none() || latest != std::mem::replace(&mut mark, latest) {
                moved_at = Instant::now();
            }
            let mut is_stuck = false;
            for rank in ranks.values_mut().filter(|rank| rank.child.is_running()) {
                if !rank.is_excused {
                    rank.take_pulse();
                    let is_judged = rank.questions.is_some() || policy.stall_timeout.is_some();
                    is_stuck |= is_judged && rank.computed_at.elapsed() >= limit;
                } else if rank.has_served(period) {
                    moved_at = Instant::now();
                }
            }
            let now = match (moved_at.elapsed() >= limit, is_stuck) {
                (false, _) => Pace::Moving,
                (true, false) => Pace::Quiet,
                (true, true) => Pace::Stuck,
            };
            if std::mem::replace(&mut pace, now) != now {
                node.reports.send(&Report::Paced(now));
            }
        }
    }

    pub(crate) async fn inspect(&self) -> Vec<Sighting> {
        let sightings: Vec<_> = {
            let mut ranks = self.ranks.borrow_mut();
            let running = ranks.iter_mut().filter(|(_, watched)| watched.child.is_running());
            running.map(|(rank, watched)| watched.sight(*rank)).collect()
        };
        join_all(sightings).await
    }
}

impl Watched {
    /// Where there is no watcher, as while Python shuts down, any use of the CPU counts.
    fn take_pulse(&mut self) {
        match &self.questions {
            Some(_) if self.owes_pulse => {}
            Some(questions) => {
                questions.send(&Question::Pulse);
                self.owes_pulse = true;
            }
            None => self.computed_at = if self.new_ticks() > 0 { Instant::now() } else { self.computed_at },
        }
    }

    /// A tick is 10 ms, and an idle server uses a few in a hundred.
    fn has_served(&mut self, period: Duration) -> bool {
        self.new_ticks() * 100 > period.as_millis() as u64 + 100
    }

    fn new_ticks(&mut self) -> u64 {
        let ticks = oarlock_os::cpu_ticks(self.child.pid);
        ticks.abs_diff(std::mem::replace(&mut self.cpu_ticks, ticks))
    }

    fn sight(&mut self, rank: u32) -> impl Future<Output = Sighting> + use<> {
        let (pid, (inspector, answer)) = (self.child.pid, oneshot::channel());
        let (is_stopped, dump) = (oarlock_os::is_stopped(pid), stacks::Dump::emptied(pid));
        let (is_blocked, mark) = (oarlock_os::waits_for_thread(pid), oarlock_os::io_mark(pid));
        let asked = self
            .questions
            .as_ref()
            .filter(|_| !is_stopped)
            .map(|questions| questions.send(&Question::Stacks));
        self.inspector = asked.map(|()| inspector);
        async move {
            let (responsiveness, collectives) = match timeout(ANSWER_PATIENCE, answer).await {
                _ if is_stopped => (Responsiveness::Stopped, None),
                Ok(Ok(collectives)) => (Responsiveness::Running, collectives),
                answer => {
                    // Each brief release, as for a `print`, starts the watcher's wait for the GIL anew.
                    let is_running = answer.is_ok() || oarlock_os::io_mark(pid) != mark;
                    if let Some(dump) = &dump {
                        dump.force().await;
                    }
                    (if is_running { Responsiveness::Running } else { Responsiveness::Unresponsive }, None)
                }
            };
            Sighting {
                is_blocked,
                rank,
                responsiveness,
                collectives,
                stack: dump.map(|dump| dump.read()).unwrap_or_default(),
            }
        }
    }
}
