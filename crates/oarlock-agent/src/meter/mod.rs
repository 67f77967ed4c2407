//! A job's metrics on this node: what its ranks log, and what the agent measures of them.

mod gpus;
mod inbox;
mod usage;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use oarlock_store::{LogWriter, Run};
use oarlock_types::{Assignment, ChunkKind, Point, SYSTEM_PREFIX, Source, Stream};
use tokio::time::{Instant, sleep, timeout};

use self::gpus::Gpus;
use self::inbox::Inbox;
use self::usage::Usage;
use crate::Notices;
use crate::output::Outlet;
use crate::rank::Node;

/// How long a job's end waits for its last measurements to be stored.
const MEASUREMENTS_PATIENCE: Duration = Duration::from_secs(1);
const COLLECT_EVERY: Duration = Duration::from_millis(200);
/// How often a gang's ranks are looked at. It is no round number, so that it beats with no step.
const GLANCE_EVERY: Duration = Duration::from_millis(47);
/// Measurements grow sparser with the attempt's age, between these.
const MEASURE_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

pub(crate) struct Meter {
    inbox: RefCell<Inbox>,
    logged: Outlet,
    measured: Outlet,
    /// The highest step of each name that this node has logged in this attempt.
    steps: RefCell<BTreeMap<String, u64>>,
}

impl Meter {
    pub(crate) fn new(run: Option<&Run>, job: &str, notices: Notices) -> io::Result<Self> {
        let logged = Outlet::new(Some((notices, "training goes on, but its metrics are not being stored")));
        let measured = Outlet::new(None);
        if let Some([of_ranks, of_agent]) = run.map(|run| LogWriter::of_metrics(run, job)) {
            logged.store_in(of_ranks);
            measured.store_in(of_agent);
        }
        Ok(Self { inbox: RefCell::new(Inbox::new()?), logged, measured, steps: RefCell::default() })
    }

    /// Where ranks append what they log.
    pub(crate) fn inbox(&self) -> PathBuf {
        self.inbox.borrow().path()
    }

    /// Stores all that the inbox has now, and lets the agent's other work go on meanwhile.
    async fn collect(&self) {
        let end = self.inbox.borrow().len();
        loop {
            let Some(curves) = self.inbox.borrow_mut().take(end) else { return };
            for ((attempt, rank, name), points) in curves {
                push(&self.logged, attempt, rank, &name, &points);
                self.steps.borrow_mut().extend(points.last().map(|last| (name, last.step)));
            }
            tokio::task::yield_now().await;
        }
    }

    /// Collects and measures for as long as it is polled.
    pub(crate) async fn keep(&self, node: &Node, assignment: &Assignment) {
        let collect = async {
            loop {
                sleep(COLLECT_EVERY).await;
                self.collect().await;
            }
        };
        self.steps.take();
        tokio::join!(collect, self.measure(node, assignment));
    }

    async fn measure(&self, node: &Node, assignment: &Assignment) {
        let (began, mut usage, mut gpus) = (Instant::now(), Usage::new(), None);
        loop {
            let due = Instant::now() + (began.elapsed() / 30).clamp(MEASURE_EVERY.0, MEASURE_EVERY.1);
            while assignment.world_size > 1 && Instant::now() < due {
                sleep(GLANCE_EVERY).await;
                usage.glance(&node.watch.processes());
            }
            tokio::time::sleep_until(due).await;
            let (ranks, steps) = (node.watch.processes(), node.keeper.steps_taken());
            let mut readings = usage.read(&ranks, steps, &self.steps.borrow());
            let of_gpus = gpus.get_or_insert_with(|| Gpus::new(&node.spec)).read().await;
            readings.extend(
                of_gpus.into_iter().map(|(local, name, value)| (assignment.first_rank + local, name, value)),
            );
            let now = jiff::Timestamp::now();
            for (rank, name, value) in readings {
                let point = Point { step: now.as_second() as u64, micros: now.as_microsecond(), value };
                push(&self.measured, assignment.attempt, rank, &format!("{SYSTEM_PREFIX}{name}"), &[point]);
            }
        }
    }

    /// Once the ranks are gone.
    pub(crate) async fn end_attempt(&self, patience: Duration) {
        self.collect().await;
        timeout(patience, self.logged.stored()).await.ok();
    }

    pub(crate) async fn close(&self) {
        tokio::join!(self.logged.stored(), timeout(MEASUREMENTS_PATIENCE, self.measured.stored())).1.ok();
    }
}

fn push(outlet: &Outlet, attempt: u32, rank: u32, name: &str, points: &[Point]) {
    let source = Source { attempt, rank, stream: Stream::Stdout };
    outlet.push(source, ChunkKind::Data, &Point::encode(name, points));
}

/// A rank, a name without its prefix, and a value.
type Reading = (u32, &'static str, f64);
