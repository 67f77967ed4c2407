//! What this process knows of queued jobs. One `squeue` covers all of a user's, and is asked ever more seldom.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use oarlock_types::{Signal, SlurmJob, Standing};

use super::commands::{answer, command_for};
use super::fate::standing;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a command waits for Slurm's first word of a job.
const PATIENCE: Duration = Duration::from_secs(5);
/// How late NFS may show the outcome of a job that has ended well.
const LATE_FILES: Duration = Duration::from_secs(60);
/// A job may show as preempted or without its node just before it is requeued.
const LATE_REQUEUE: Duration = Duration::from_secs(5);
/// A node that hangs keeps its job in the queue until an administrator steps in.
const LONGEST_CLEAN_UP: Duration = Duration::from_secs(90);
const MOST_FAILED_QUERIES: u32 = 3;

pub static BOARD: LazyLock<Board> = LazyLock::new(Board::default);

/// A cluster and a user.
type Owner = (String, u32);
/// By job, its state and the reason for that.
type Listing = HashMap<String, (String, String)>;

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

fn owner(job: &SlurmJob) -> Owner {
    (job.cluster.clone(), job.user)
}

fn parse(reply: &str) -> Listing {
    let row = |line: &str| {
        let mut fields = line.splitn(3, '|').map(str::trim);
        // `sacct` says "CANCELLED by 1000".
        let (id, state) = (fields.next()?, fields.next()?.split(' ').next()?);
        Some((id.into(), (state.into(), fields.next().unwrap_or_default().into())))
    };
    reply.lines().filter_map(row).collect()
}

fn list((cluster, user): &Owner) -> io::Result<Listing> {
    let mut squeue = command_for("squeue", cluster);
    squeue.args([
        "--noheader",
        "--all",
        "--array",
        "--states=all",
        "--format=%i|%T|%r",
        &format!("--user={user}"),
    ]);
    answer(&mut squeue).map(|reply| parse(&reply))
}

/// Of jobs that `squeue` has forgotten. Not every cluster keeps accounts.
fn recall(cluster: &str, ids: &[&str]) -> Listing {
    let mut sacct = command_for("sacct", cluster);
    sacct.args([
        "--noheader",
        "--allocations",
        "--parsable2",
        "--format=JobID,State",
        "--jobs",
        &ids.join(","),
    ]);
    let mut listing =
        if ids.is_empty() { Listing::new() } else { parse(&answer(&mut sacct).unwrap_or_default()) };
    // Accounts lag, and may never learn of an end.
    listing.retain(|_, (state, _)| !["PENDING", "RUNNING", "REQUEUED"].contains(&state.as_str()));
    listing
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
    fn desks(&self) -> MutexGuard<'_, HashMap<Owner, Desk>> {
        self.desks.lock().unwrap_or_else(PoisonError::into_inner)
    }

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
        let mut desks = self.desks();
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
            if let Some(desk) = BOARD.desks().get_mut(&owner) {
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
}

impl Board {
    pub(crate) fn standing(&self, job: &SlurmJob, since: Timestamp) -> Standing {
        let (mut desks, began) = (self.desks(), Instant::now());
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
            desks = self.answered.wait_timeout(desks, PATIENCE).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub(crate) fn withdraw(&self, jobs: &[SlurmJob], signal: Signal) -> io::Result<()> {
        for owner in jobs.iter().map(owner).collect::<HashSet<_>>() {
            let its: Vec<_> = jobs.iter().filter(|job| self::owner(job) == owner).collect();
            let listing = withdraw(&owner, &its, signal)?;
            if let Some(desk) = self.desks().get_mut(&owner) {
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

/// A job that runs is left to its steward, since `scancel` would not wait for the whole grace period.
fn withdraw(owner: &Owner, jobs: &[&SlurmJob], signal: Signal) -> io::Result<Listing> {
    let (mut pause, mut failures, mut signalled) = (Duration::from_millis(100), 0, HashSet::new());
    let mut last_active = Instant::now();
    let scancel = |options: &[&str], ids: Vec<&str>| match ids.is_empty() {
        true => Ok(String::new()),
        false => answer(command_for("scancel", &owner.0).args(options).args(abridged(&ids))),
    };
    loop {
        let ids = || jobs.iter().map(|job| job.id.as_str());
        let listing = match list(owner) {
            Ok(listing) => listing,
            // Their stewards will find the request in the store.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Listing::new()),
            Err(_) => return scancel(&[], ids().collect()).map(|_| Listing::new()),
        };
        let those = |states: &[&str]| {
            ids()
                .filter(|id| listing.get(*id).is_some_and(|(state, _)| states.contains(&&**state)))
                .collect::<Vec<_>>()
        };
        let (mut running, ending) = (those(&["RUNNING"]), those(&["COMPLETING"]));
        let waiting = those(&[
            "PENDING",
            "CONFIGURING",
            "SUSPENDED",
            "STOPPED",
            "REQUEUED",
            "REQUEUE_HOLD",
            "SPECIAL_EXIT",
        ]);
        if running.is_empty() && waiting.is_empty() && ending.is_empty() {
            return Ok(listing);
        }
        if !running.is_empty() || !waiting.is_empty() {
            last_active = Instant::now();
        } else if last_active.elapsed()
            > if signal == Signal::INT { SHORTEST_PAUSE } else { LONGEST_CLEAN_UP }
        {
            return Err(io::Error::other(format!(
                "Slurm is still cleaning up after job {}",
                abridged(&ending).join(", ")
            )));
        }
        running.retain(|id| !signalled.contains(id));
        let told = scancel(&[], waiting)
            .and(scancel(&["--batch", &format!("--signal={}", signal.0)], running.clone()));
        match told {
            Ok(_) => signalled.extend(running),
            // It fails for a job that has just ended, too.
            Err(_) if failures < MOST_FAILED_QUERIES => failures += 1,
            Err(error) => return Err(error),
        }
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(PATIENCE);
    }
}

/// An array's elements as `12_[1,2]`, which is one request to the controller.
fn abridged(ids: &[&str]) -> Vec<String> {
    let mut arrays: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for id in ids {
        let (job, index) = id.split_once('_').map_or((*id, None), |(job, index)| (job, Some(index)));
        arrays.entry(job).or_default().extend(index);
    }
    let each = |(job, indexes): (&str, Vec<&str>)| match indexes.is_empty() {
        true => job.into(),
        false => format!("{job}_[{}]", indexes.join(",")),
    };
    arrays.into_iter().map(each).collect()
}
