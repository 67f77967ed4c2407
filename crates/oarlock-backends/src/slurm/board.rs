//! What this process knows of queued jobs. One `squeue` covers all of a user's, and is asked ever more seldom.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use oarlock_types::{Signal, SlurmJob, Standing};
use parking_lot::{Condvar, Mutex};

use super::fate::standing;
use super::listing::{Listing, Owner, list, owner, recall};
use super::withdrawal::withdraw;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a command waits for Slurm's first word of a job.
const PATIENCE: Duration = Duration::from_secs(5);
/// How late NFS may show the outcome of a job that has ended well.
const LATE_FILES: Duration = Duration::from_secs(60);
/// A job may show as preempted or without its node just before it is requeued.
const LATE_REQUEUE: Duration = Duration::from_secs(5);

pub static BOARD: LazyLock<Board> = LazyLock::new(Board::default);

#[derive(Default)]
pub struct Board {
    desks: Mutex<HashMap<Owner, Desk>>,
    answered: Condvar,
}

struct Known {
    standing: Standing,
    /// No query that began after it was queued has come back yet.
    is_new: bool,
    is_wanted: bool,
    seen_in_queue: Option<Instant>,
}

struct Desk {
    jobs: HashMap<SlurmJob, Known>,
    /// The latest, and when it was asked for.
    listing: Option<(Listing, Timestamp)>,
    last_submission: Instant,
    last_query: Instant,
    is_asking: bool,
    is_unreachable: bool,
}

impl Known {
    fn learn(&mut self, job: &SlurmJob, row: Option<&(String, String)>) {
        let state = row.map(|(state, _)| state.as_str());
        let lag = match state {
            None | Some("COMPLETED") => LATE_FILES,
            Some("PREEMPTED" | "NODE_FAIL") => LATE_REQUEUE,
            _ => Duration::ZERO,
        };
        if self.seen_in_queue.is_some_and(|seen| seen.elapsed() < lag) {
            self.standing = Standing::Running;
        } else if let Some(now) = standing(job, state, row.map_or("", |(_, reason)| reason)) {
            if now.is_in_queue() {
                self.seen_in_queue = Some(Instant::now());
            }
            self.standing = now;
        }
    }
}

impl Board {
    fn desk<'a>(desks: &'a mut HashMap<Owner, Desk>, job: &SlurmJob) -> &'a mut Desk {
        desks.entry(owner(job)).or_insert_with(|| Desk {
            jobs: HashMap::new(),
            listing: None,
            last_submission: Instant::now(),
            last_query: Instant::now(),
            is_asking: false,
            is_unreachable: false,
        })
    }

    /// Spares the first look at a job that this process has just queued.
    pub fn expect(&self, job: &SlurmJob) {
        let mut desks = self.desks.lock();
        let (desk, now) = (Self::desk(&mut desks, job), Instant::now());
        if desk.last_query + LONGEST_PAUSE < now {
            desk.last_query = now;
        }
        desk.last_submission = now;
        let known =
            Known { standing: Standing::Running, is_new: false, is_wanted: false, seen_in_queue: Some(now) };
        desk.jobs.insert(job.clone(), known);
    }

    /// On a thread of its own, so that a controller that does not answer holds no result up.
    fn ask(desk: &mut Desk, owner: Owner) {
        let wanted = desk
            .jobs
            .iter_mut()
            .filter_map(|(job, known)| std::mem::take(&mut known.is_wanted).then_some(job));
        let (jobs, began): (Vec<_>, _) = (wanted.cloned().collect(), Timestamp::now());
        desk.is_asking = true;
        std::thread::spawn(move || {
            let listing = list(&owner).ok().map(|mut listing| {
                let forgotten: Vec<_> =
                    jobs.iter().map(|job| &*job.id).filter(|id| !listing.contains_key(*id)).collect();
                listing.extend(recall(&owner.0, &forgotten));
                listing
            });
            if let Some(desk) = BOARD.desks.lock().get_mut(&owner) {
                for job in &jobs {
                    let Some(known) = desk.jobs.get_mut(job) else { continue };
                    known.is_new = false;
                    listing.iter().for_each(|listing| known.learn(job, listing.get(&job.id)));
                }
                (desk.is_asking, desk.is_unreachable, desk.last_query) =
                    (false, listing.is_none(), Instant::now());
                desk.listing = listing.map(|listing| (listing, began));
            }
            BOARD.answered.notify_all();
        });
    }

    pub(crate) fn standing(&self, job: &SlurmJob, since: Timestamp) -> Standing {
        let (mut desks, began) = (self.desks.lock(), Instant::now());
        loop {
            let desk = Self::desk(&mut desks, job);
            let new =
                || Known { standing: Standing::Running, is_new: true, is_wanted: true, seen_in_queue: None };
            let known = desk.jobs.entry(job.clone()).or_insert_with(new);
            known.is_wanted = true;
            // A listing that lacks the job says something only if it is surely the later, by any machine's clock.
            let covers = |(listing, asked): &&(Listing, Timestamp)| {
                desk.last_query.elapsed() < LONGEST_PAUSE
                    && (listing.contains_key(&job.id) || since + LATE_FILES < *asked)
            };
            if let Some((listing, _)) = desk.listing.as_ref().filter(|_| known.is_new).filter(covers) {
                known.is_new = false;
                known.learn(job, listing.get(&job.id));
            }
            let (standing, must_wait) = (known.standing.clone(), known.is_new && !desk.is_unreachable);
            let pause = ((desk.last_query - desk.last_submission) / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            if !desk.is_asking && (must_wait || desk.last_query.elapsed() >= pause) {
                Self::ask(desk, owner(job));
            }
            desk.is_unreachable |= began.elapsed() >= PATIENCE;
            if !must_wait || desk.is_unreachable {
                return standing;
            }
            self.answered.wait_for(&mut desks, PATIENCE);
        }
    }

    pub(crate) fn withdraw(&self, jobs: &[SlurmJob], signal: Signal) -> io::Result<()> {
        for owner in jobs.iter().map(owner).collect::<HashSet<_>>() {
            let its: Vec<_> = jobs.iter().filter(|job| self::owner(job) == owner).collect();
            let listing = withdraw(&owner, &its, signal)?;
            if let Some(desk) = self.desks.lock().get_mut(&owner) {
                for job in its {
                    desk.jobs.entry(job.clone()).and_modify(|known| {
                        known.seen_in_queue = None;
                        known.learn(job, listing.get(&job.id));
                    });
                }
            }
        }
        Ok(())
    }
}
