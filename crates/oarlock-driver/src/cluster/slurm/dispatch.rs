//! Gathers jobs that are alike into arrays, and keeps the number in the queue within bounds.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use oarlock_os::off_loop;
use oarlock_types::counted;
use tokio::sync::{Notify, mpsc, oneshot};

use super::SlurmVenue;
use super::batch::{self, Batch};
use crate::Error;
use crate::cluster::{Errand, Escort, Handed, Seat};
use crate::display::Live;
use crate::supervisor::Interrupt;

/// Slurm's default `MaxArraySize` allows this many too.
const MOST_JOBS: u32 = 1000;
const TOO_LARGE: &str = "Invalid job array specification";
/// As in `QOSMaxSubmitJobPerUserLimit` and `AssocMaxSubmitJobLimit`.
const TOO_MANY: &str = "MaxSubmit";
/// A job waits for others like it until none has come for this long.
const LULL: Duration = Duration::from_millis(5);
const LULL_AMONG_MANY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Taken,
    Dropped,
}

struct Waiting {
    errand: Errand,
    stage: Rc<Cell<Stage>>,
    reply: oneshot::Sender<Result<Handed, String>>,
}

pub(crate) struct Dispatcher {
    venue: SlurmVenue,
    python: PathBuf,
    pub(super) live: Rc<Live>,
    waiting: RefCell<VecDeque<Waiting>>,
    /// How many of our jobs are in the queue.
    queued: Cell<usize>,
    is_dispatching: Cell<bool>,
    /// A job has left the queue, or dispatching has ended.
    change: Notify,
}

impl Dispatcher {
    pub(crate) fn new(venue: SlurmVenue, python: PathBuf, live: Rc<Live>) -> Rc<Self> {
        let (waiting, queued, is_dispatching, change) = Default::default();
        Rc::new(Self { venue, python, live, waiting, queued, is_dispatching, change })
    }

    pub(crate) async fn hand_over(
        self: &Rc<Self>,
        errand: Errand,
        interrupts: &mut mpsc::UnboundedReceiver<Interrupt>,
    ) -> Result<Option<Handed>, Error> {
        let (stage, (reply, mut answer)) = (Rc::new(Cell::new(Stage::Waiting)), oneshot::channel());
        self.waiting.borrow_mut().push_back(Waiting { errand, stage: stage.clone(), reply });
        if !self.is_dispatching.replace(true) {
            tokio::task::spawn_local(self.clone().dispatch());
        }
        let mut interrupt = None;
        loop {
            tokio::select! {
                answer = &mut answer => {
                    let handed = answer.ok().transpose().map_err(Error::Refused)?;
                    return Ok(handed.map(|handed| Handed { interrupt, ..handed }));
                }
                Some(news) = interrupts.recv() => match (news, stage.get()) {
                    (Interrupt::Warn, _) => {}
                    (_, Stage::Taken) => interrupt = Some(news),
                    _ => {
                        stage.set(Stage::Dropped);
                        return Ok(None);
                    }
                }
            }
        }
    }

    pub(crate) async fn fall_still(&self) {
        while self.is_dispatching.get() {
            self.waiting.take();
            self.change.notify_waiters();
            self.change.notified().await;
        }
    }

    pub(super) fn job_ended(&self) {
        self.queued.update(|count| count - usize::from(self.venue.allocation.is_none()));
        self.change.notify_waiters();
    }

    async fn dispatch(self: Rc<Self>) {
        let mut most = self.venue.profile.max_jobs.unwrap_or(MOST_JOBS).max(1) as usize;
        let mut largest_array = if self.venue.allocation.is_none() { MOST_JOBS as usize } else { 1 };
        let count = || self.waiting.borrow().len();
        while count() > 0 {
            let mut before = 0;
            while std::mem::replace(&mut before, count()) != before && before < largest_array {
                tokio::time::sleep(if before > 1 { LULL_AMONG_MANY } else { LULL }).await;
            }
            // Or each job that ends would be followed by an array of one.
            while most.saturating_sub(self.queued.get()) < count().min(most.div_ceil(2)) {
                self.change.notified().await;
            }
            let group = self.next_group(largest_array.min(most.saturating_sub(self.queued.get())));
            let (errands, waiters): (Vec<_>, Vec<_>) =
                group.into_iter().map(|each| (each.errand, (each.stage, each.reply))).unzip();
            let (venue, python) = (self.venue.clone(), self.python.clone());
            let (seats, errands) = off_loop(move || (batch::start(&venue, &python, &errands), errands)).await;
            let [first, ..] = &errands[..] else { continue };
            match seats.map_err(|error| error.to_string()) {
                Ok(seats) => {
                    self.announce(first, &seats);
                    let (batch, told) =
                        (Batch::new(first.script_file(), seats.len(), self.clone()), Rc::default());
                    for (seat, (_, reply)) in seats.into_iter().zip(waiters) {
                        self.queued.update(|count| count + usize::from(matches!(seat, Seat::Queue(_))));
                        let (escort, told) = (Escort::Batch(batch.clone()), Rc::clone(&told));
                        reply.send(Ok(Handed { seat, escort, told, interrupt: None })).ok();
                    }
                }
                // This cluster's arrays are smaller, or it lets a user queue fewer jobs.
                Err(error)
                    if (error.contains(TOO_LARGE) && errands.len() > 1)
                        || (error.contains(TOO_MANY) && errands.len() + self.queued.get() > 1) =>
                {
                    match error.contains(TOO_LARGE) {
                        true => largest_array = errands.len() / 2,
                        false => most = self.queued.get() + errands.len() / 2,
                    }
                    for (errand, (stage, reply)) in errands.into_iter().zip(waiters).rev() {
                        self.waiting.borrow_mut().push_front(Waiting { errand, stage, reply });
                    }
                }
                Err(error) => waiters.into_iter().for_each(|(_, reply)| drop(reply.send(Err(error.clone())))),
            }
        }
        self.is_dispatching.set(false);
        self.change.notify_waiters();
    }

    /// The job that has waited longest, and those like it.
    fn next_group(&self, most: usize) -> Vec<Waiting> {
        let (mut waiting, mut group, mut others) =
            (self.waiting.borrow_mut(), Vec::<Waiting>::new(), Vec::new());
        while group.len() < most
            && let Some(next) = waiting.pop_front()
        {
            match next.stage.get() {
                Stage::Dropped => {}
                _ if group.first().is_some_and(|first| !first.errand.is_like(&next.errand)) => {
                    others.push(next)
                }
                _ => {
                    next.stage.set(Stage::Taken);
                    group.push(next);
                }
            }
        }
        others.into_iter().rev().for_each(|other| waiting.push_front(other));
        group
    }

    fn announce(&self, first: &Errand, seats: &[Seat]) {
        let name = &first.needs.name;
        match seats {
            [Seat::Queue(only)] => self.live.say(format!("{name} is {only}")),
            [Seat::Queue(element), ..] => {
                let (jobs, array) = (counted(seats.len() as u64, "job"), element.id().trim_end_matches("_0"));
                self.live.say(format!("{jobs} of {name} are Slurm's array {array}"));
            }
            _ => {}
        }
    }
}
