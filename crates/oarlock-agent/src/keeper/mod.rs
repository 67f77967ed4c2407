//! Holds the ranks' snapshots, and writes those to the store that the coordinator picks.

mod orders;
mod page;
mod requests;
mod slots;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use oarlock_os::{Sender, off_loop};
use oarlock_store::{Fetched, Run, Shelf};
use oarlock_types::{Assignment, NodeSpec, Part, Report, Snapshot, Training};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use self::page::{Page, Word};
use self::slots::{Allocator, Slot};
use crate::Notices;

/// This node's share of one `Checkpointer`.
#[derive(Default)]
struct Series {
    shelf: Option<Arc<Shelf>>,
    slots: Vec<Slot>,
    /// Those of which it holds a part.
    snapshots: BTreeMap<u64, Snapshot>,
    /// The newest that is complete on all nodes.
    newest: Option<u64>,
    /// How many wait for their write, or are in it.
    pending: usize,
    /// The highest index that is known to be complete, to be taken, to have had its write, and to be durable.
    complete: u64,
    taken: u64,
    settled: u64,
    durable: u64,
    /// How many saves that the program asked for have failed, and how many of those it was told of.
    failures: u64,
    told: u64,
    error: Option<String>,
    /// By rank, in this attempt.
    pages: BTreeMap<u32, Page>,
    /// The rank of each connection that is open.
    callers: Vec<u32>,
    fetched: Vec<Fetched>,
    written: Vec<Part>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Training,
    WindingUp,
    Stopping,
}

pub(crate) struct Keeper {
    spec: Rc<NodeSpec>,
    run: Option<Run>,
    job: String,
    reports: Rc<Sender<Report>>,
    notices: Notices,
    allocator: Allocator,
    series: RefCell<BTreeMap<String, Series>>,
    changed: Notify,
    /// `None` between attempts.
    assignment: RefCell<Option<Assignment>>,
    stage: Cell<Stage>,
    parked: Cell<u32>,
    /// Requests for which the agent, and no peer, keeps a rank waiting.
    at_work: Cell<u32>,
    began: Instant,
    /// It has restored what other code, or another run, had trained.
    is_foreign: Cell<bool>,
    has_used_disk: Cell<bool>,
    tidying: Cell<Option<JoinHandle<()>>>,
}

fn disk(run: Option<&Run>) -> PathBuf {
    run.map_or("/var/tmp".into(), |run| run.store.scratch())
}

impl Keeper {
    pub(crate) fn new(
        spec: Rc<NodeSpec>,
        run: Option<Run>,
        job: String,
        reports: Rc<Sender<Report>>,
        notices: Notices,
    ) -> Rc<Self> {
        Rc::new(Self {
            allocator: Allocator::new(disk(run.as_ref())),
            spec,
            run,
            job,
            reports,
            notices,
            series: RefCell::default(),
            changed: Notify::new(),
            assignment: RefCell::default(),
            stage: Cell::default(),
            parked: Cell::new(0),
            at_work: Cell::new(0),
            began: Instant::now(),
            is_foreign: Cell::new(false),
            has_used_disk: Cell::new(false),
            tidying: Cell::default(),
        })
    }

    fn series(&self, name: &str) -> RefMut<'_, Series> {
        RefMut::map(self.series.borrow_mut(), |all| all.entry(name.into()).or_default())
    }

    async fn shelf(&self, name: &str) -> io::Result<Arc<Shelf>> {
        if let Some(shelf) = self.series(name).shelf.clone() {
            return Ok(shelf);
        }
        let (run, job, series) = (self.run.clone(), self.job.clone(), name.to_owned());
        let shelf = off_loop(move || match run {
            Some(run) => run.shelf(&job, &series),
            None if Shelf::is_path(&series) => Shelf::at(&series),
            None => Err(io::Error::other("this run is not recorded, so its Checkpointer needs a path")),
        });
        let shelf = Arc::new(shelf.await?);
        Ok(self.series(name).shelf.get_or_insert(shelf).clone())
    }

    /// What a checkpoint must have been trained by, for a result that builds on it to be cached.
    fn origin(&self) -> Option<String> {
        let call = self.spec.job.call().filter(|_| !self.is_foreign.get())?;
        Some(format!("{} {}", call.job, call.key))
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.is_foreign.get()
    }

    pub(crate) fn is_in_use(&self) -> bool {
        !self.series.borrow().is_empty()
    }

    pub(crate) fn begin_attempt(&self, assignment: &Assignment) {
        self.assignment.replace(Some(assignment.clone()));
        self.stage.take();
        self.parked.take();
        for series in self.series.borrow_mut().values_mut() {
            // The coordinator has heard all of the last attempt, so these will never be complete.
            let complete = series.complete;
            series.free(|index| index > complete);
        }
    }

    /// Returns what the `Checkpointer` that took the most steps saw.
    pub(crate) fn end_attempt(&self) -> Option<Training> {
        self.assignment.take();
        self.changed.notify_waiters();
        let mut all = self.series.borrow_mut();
        all.values_mut().for_each(|series| (series.fetched, series.callers) = Default::default());
        let pages = all.values_mut().filter_map(|series| std::mem::take(&mut series.pages).pop_first());
        pages.filter_map(|(_, page)| page.training()).max_by_key(|training| training.last_step)
    }

    pub(crate) fn wind_up(&self) {
        self.stage.set(Stage::WindingUp);
        self.series
            .borrow()
            .values()
            .flat_map(|series| series.pages.values())
            .for_each(|page| page.set(Word::WindUp, 1));
    }

    pub(crate) fn stop(&self) {
        self.stage.set(Stage::Stopping);
        self.changed.notify_waiters();
    }

    /// Changes with each step. `None` while ranks wait for the store.
    pub(crate) fn progress(&self) -> Option<u64> {
        let all = self.series.borrow();
        let steps =
            all.values().flat_map(|series| series.pages.values()).map(|page| page.get(Word::LastStep));
        (self.at_work.get() == 0).then(|| steps.sum())
    }

    /// By one rank, with all its `Checkpointer`s.
    pub(crate) fn steps_taken(&self) -> u64 {
        let all = self.series.borrow();
        all.values()
            .filter_map(|series| series.pages.values().next())
            .map(|page| page.get(Word::LastStep))
            .sum()
    }

    /// Why a save failed that the program asked for, if it ended without hearing of that.
    pub(crate) fn untold_failure(&self) -> Option<String> {
        self.series.borrow().values().find(|series| series.failures > series.told)?.error.clone()
    }
}

impl Series {
    fn free(&mut self, is_unneeded: impl Fn(u64) -> bool) {
        self.slots.iter_mut().for_each(|slot| _ = slot.holds.take_if(|held| is_unneeded(held.index)));
        self.snapshots.retain(|index, _| !is_unneeded(*index));
    }

    fn holding(&self, index: u64) -> impl Iterator<Item = (&Slot, slots::Content)> {
        self.slots.iter().filter_map(move |slot| Some((slot, slot.holds.filter(|held| held.index == index)?)))
    }
}
