//! A job's metrics on this node: what its ranks log, and what the agent measures of them.

mod gpus;
mod inbox;
mod usage;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use oarlock_store::{LogWriter, Run};
use oarlock_types::{Assignment, ChunkKind, Point, SYSTEM_PREFIX, Source, Stream};
use tokio::time::{Instant, sleep};

use self::gpus::Gpus;
use self::inbox::Inbox;
use self::usage::Usage;
use crate::Notices;
use crate::output::Sink;
use crate::rank::Node;

const BACKLOG: usize = 256 << 20;
const COLLECT_EVERY: Duration = Duration::from_millis(200);
/// How often a gang's ranks are looked at. It is no round number, so that it beats with no step.
const GLANCE_EVERY: Duration = Duration::from_millis(47);
/// Measurements grow sparser with the attempt's age, between these.
const MEASURE_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

pub(crate) struct Meter {
    inbox: RefCell<Inbox>,
    writer: Cell<Option<LogWriter>>,
    /// Starts with the first point, which most small jobs never have.
    sink: OnceCell<Option<Sink>>,
    has_logged: Cell<bool>,
    /// The highest step of each name that this node has logged in this attempt.
    steps: RefCell<BTreeMap<String, u64>>,
    notices: Notices,
}

impl Meter {
    pub(crate) fn new(run: Option<&Run>, job: &str, notices: Notices) -> io::Result<Self> {
        Ok(Self {
            inbox: RefCell::new(Inbox::new()?),
            writer: Cell::new(run.map(|run| LogWriter::of_metrics(run, job))),
            sink: OnceCell::new(),
            has_logged: Cell::new(false),
            steps: RefCell::default(),
            notices,
        })
    }

    /// Where ranks append what they log.
    pub(crate) fn inbox(&self) -> PathBuf {
        self.inbox.borrow().path()
    }

    fn sink(&self) -> Option<&Sink> {
        let start = || {
            let mut writer = self.writer.take()?;
            Some(Sink::new(BACKLOG, "could not be stored", move |chunks| writer.append(chunks)))
        };
        self.sink.get_or_init(start).as_ref()
    }

    fn store(&self, attempt: u32, rank: u32, name: &str, points: &[Point]) {
        let source = Source { attempt, rank, stream: Stream::Stdout };
        self.sink().iter().for_each(|sink| sink.push(source, ChunkKind::Data, &Point::encode(name, points)));
    }

    /// Stores all that the inbox has now, and lets the agent's other work go on meanwhile.
    async fn collect(&self) {
        let end = self.inbox.borrow().len();
        loop {
            let Some(curves) = self.inbox.borrow_mut().take(end) else { return };
            if !self.has_logged.replace(true) {
                let consequence = "training goes on, but its metrics are not being stored";
                self.sink().iter().for_each(|sink| sink.warn_of_errors(self.notices.clone(), consequence));
            }
            for ((attempt, rank, name), points) in curves {
                self.store(attempt, rank, &name, &points);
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
                self.store(assignment.attempt, rank, &format!("{SYSTEM_PREFIX}{name}"), &[point]);
            }
        }
    }

    /// Once the ranks are gone. Nothing waits for measurements alone.
    pub(crate) async fn end_attempt(&self, patience: Duration) {
        self.collect().await;
        if self.has_logged.get() {
            tokio::time::timeout(patience, self.stored()).await.ok();
        }
    }

    pub(crate) async fn stored(&self) {
        if let Some(Some(sink)) = self.sink.get() {
            sink.flush().await;
        }
    }
}

/// A rank, a name without its prefix, and a value.
type Reading = (u32, &'static str, f64);
