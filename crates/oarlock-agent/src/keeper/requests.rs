//! What a rank's `Checkpointer` asks of the keeper. Its other half is `oarlock.torch._checkpoint.keepers`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use oarlock_os::{Receiver, Sender, off_loop, path_for_others};
use oarlock_store::Shelf;
use oarlock_types::{Assignment, Manifest, Report, Snapshot};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::slots::{self, Content, Memory, Slot};
use super::{Keeper, Page, Stage, Word, disk};
use crate::desk::Caller;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Open {
        series: String,
    },
    /// The newest complete snapshot, once that is `after` at least.
    Newest {
        series: String,
        after: u64,
    },
    List {
        series: String,
    },
    Fetch {
        series: String,
        manifest: Manifest,
        rank: usize,
    },
    /// Memory to capture a part in.
    Slot {
        series: String,
        size: u64,
    },
    Captured {
        snapshot: Snapshot,
        len: u64,
    },
    /// Until that snapshot is durable, or is known not to be.
    Wait {
        series: String,
        index: u64,
    },
    /// Until the ranks are stopped.
    Park {},
}

impl Keeper {
    pub(crate) async fn serve(&self, caller: Caller, replies: Sender<Json>, mut requests: Receiver<Request>) {
        let mut opened = None;
        while let Some(request) = requests.next().await {
            if let Request::Open { series } = &request {
                opened = Some(series.clone());
            }
            replies.send(&match self.answer(caller, request).await {
                Ok(reply) => json!({"reply": reply}),
                Err(error) => {
                    json!({"error": error.to_string(), "is_damage": error.kind() == ErrorKind::InvalidData})
                }
            });
        }
        if let Some(name) = opened.filter(|_| self.attempt_of(caller).is_ok()) {
            self.series(&name).callers.extract_if(.., |rank| *rank == caller.rank).next();
        }
    }

    /// A program that needs more memory while others of its `Checkpointer`s have gone, as in a loop over folds, is
    /// done with those. Their last snapshots are stored, and freed on a later call.
    fn retire_the_closed(&self) {
        for series in self.series.borrow_mut().values_mut() {
            if series.callers.is_empty() && !series.pages.is_empty() && !series.slots.is_empty() {
                let durable = series.durable;
                series.free(|index| index <= durable);
                series.slots.retain(|slot| slot.holds.is_some());
                if series.settled < series.complete {
                    self.reports.send(&Report::Awaited);
                }
            }
        }
    }

    fn attempt_of(&self, caller: Caller) -> io::Result<Assignment> {
        let is_its = |own: &Assignment| {
            own.attempt == caller.attempt
                && caller.rank.wrapping_sub(own.first_rank) < self.spec.job.ranks_per_node
        };
        self.assignment
            .borrow()
            .clone()
            .filter(is_its)
            .ok_or_else(|| io::Error::other("this attempt is over"))
    }

    async fn until<T>(&self, caller: Caller, mut ready: impl FnMut() -> Option<T>) -> io::Result<T> {
        loop {
            self.attempt_of(caller)?;
            match ready() {
                Some(found) => return Ok(found),
                None => self.changed.notified().await,
            }
        }
    }

    /// A rank that waits for this has not stalled.
    async fn working<T>(&self, work: impl Future<Output = T>) -> T {
        self.at_work.update(|count| count + 1);
        let done = work.await;
        self.at_work.update(|count| count - 1);
        done
    }

    async fn answer(&self, caller: Caller, request: Request) -> io::Result<Json> {
        let assignment = self.attempt_of(caller)?;
        let local_rank = caller.rank - assignment.first_rank;
        match request {
            Request::Open { series } => self.open(&series, caller.rank, &assignment),
            Request::Newest { series, after } => self.until(caller, || self.newest(&series, after)).await,
            Request::List { series } if self.run.is_none() && !Shelf::is_path(&series) => {
                Ok(json!({"place": "", "checkpoints": []}))
            }
            Request::List { series } => {
                let shelf = self.shelf(&series).await?;
                // A run that only reads a path must not take it from one that trains there.
                let takes_over =
                    !Shelf::is_path(&series) || self.spec.job.policy.term() + assignment.term > 0;
                let list = move || {
                    // On a full disk, a job can still restore and train.
                    takes_over.then(|| shelf.claim().ok());
                    shelf.listing()
                };
                self.working(off_loop(list)).await
            }
            Request::Fetch { series, manifest, rank } => {
                self.is_foreign.update(|was| was || manifest.origin != self.origin());
                let (shelf, scratch) = (self.shelf(&series).await?, disk(self.run.as_ref()));
                let part = manifest.parts.get(rank).cloned().ok_or(ErrorKind::InvalidInput)?;
                let fetched =
                    self.working(off_loop(move || shelf.fetch(manifest.index, &part, &scratch))).await?;
                let path = json!(fetched.path.to_string_lossy());
                self.series(&series).fetched.push(fetched);
                Ok(path)
            }
            Request::Slot { series, size } => self.slot(&series, caller, local_rank, size).await,
            Request::Captured { snapshot, len } => self.captured(snapshot, caller.rank, local_rank, len),
            Request::Wait { series, index } => self.wait(&series, caller, index).await,
            Request::Park {} => {
                self.parked.update(|count| count + 1);
                if self.parked.get() == self.spec.job.ranks_per_node {
                    self.reports.send(&Report::Parked);
                }
                self.until(caller, || (self.stage.get() == Stage::Stopping).then_some(Json::Null)).await
            }
        }
    }

    fn open(&self, name: &str, rank: u32, assignment: &Assignment) -> io::Result<Json> {
        let (mut series, page) = (self.series(name), Page::new()?);
        if series.pages.is_empty() {
            self.reports.send(&Report::Checkpointing);
        }
        page.set(Word::WindUp, (self.stage.get() == Stage::WindingUp).into());
        page.set(Word::Failures, series.failures);
        let failures = f64::from(assignment.retries_used);
        let seconds_per_failure = (failures > 0.0).then(|| self.began.elapsed().as_secs_f64() / failures);
        let reply = json!({"page": path_for_others(&page.0), "seconds_per_failure": seconds_per_failure});
        series.pages.insert(rank, page);
        series.callers.push(rank);
        Ok(reply)
    }

    fn newest(&self, name: &str, after: u64) -> Option<Json> {
        let series = Some(self.series(name)).filter(|series| series.complete >= after)?;
        let newest = series.newest.and_then(|index| series.snapshots.get(&index)).map(|snapshot| {
            let parts = series.holding(snapshot.index).map(|(slot, held)| (held.rank, path_for_others(&slot.memory.file)));
            json!({"index": snapshot.index, "world_size": snapshot.world_size, "parts": parts.collect::<BTreeMap<_, _>>()})
        });
        Some(json!({"newest": newest, "taken": series.taken}))
    }

    async fn slot(&self, name: &str, caller: Caller, local_rank: u32, size: u64) -> io::Result<Json> {
        let is_own = |slot: &&Slot| slot.local_rank == local_rank;
        let is_free = |slot: &Slot| slot.local_rank == local_rank && slot.holds.is_none();
        let has_room = || {
            let slots = &self.series(name).slots;
            (slots.iter().any(is_free) || slots.iter().filter(is_own).count() < slots::PER_RANK).then_some(())
        };
        // Else it is a peer that has yet to capture its part.
        let waits_for_store = self.series(name).pending > 1;
        match waits_for_store {
            true => self.working(self.until(caller, has_room)).await?,
            false => self.until(caller, has_room).await?,
        }
        self.series(name).slots.retain(|slot| !is_free(slot) || slot.size >= size);
        if !self.series(name).slots.iter().any(is_free) {
            self.retire_the_closed();
            // The header varies, and plain objects grow.
            let size = size + size / 64 + (64 << 10);
            let (file, is_on_disk) = self.working(self.allocator.allocate(size)).await?;
            if is_on_disk && !self.has_used_disk.replace(true) {
                self.notices.warn("memory is short, so snapshots are kept on disk, which is slower");
            }
            self.series(name).slots.push(Slot {
                local_rank,
                memory: Memory::new(file),
                size,
                is_lent: false,
                holds: None,
            });
        }
        // A dead rank's request must not take the place of its successor's.
        self.attempt_of(caller)?;
        let mut series = self.series(name);
        let mut own: Vec<_> = series.slots.iter_mut().filter(|slot| slot.local_rank == local_rank).collect();
        let free = own
            .iter()
            .position(|slot| slot.holds.is_none() && slot.size >= size)
            .ok_or(ErrorKind::NotFound)?;
        own.iter_mut().enumerate().for_each(|(at, slot)| slot.is_lent = at == free);
        // A descriptor's number may be used again, so each is known by its size too.
        let described: Vec<_> =
            own.iter().map(|slot| json!([path_for_others(&slot.memory.file), slot.size])).collect();
        Ok(json!({"slots": described, "free": free}))
    }

    fn captured(&self, snapshot: Snapshot, rank: u32, local_rank: u32, len: u64) -> io::Result<Json> {
        let (mut series, index) = (self.series(&snapshot.series), snapshot.index);
        let known = series.snapshots.entry(index).or_insert_with(|| snapshot.clone());
        if known.step != snapshot.step {
            let steps = format!("one saves at step {} and another at {}", known.step, snapshot.step);
            return Err(io::Error::other(format!(
                "the ranks must make the same calls of their Checkpointer, but {steps}"
            )));
        }
        let slot = series.slots.iter_mut().find(|slot| slot.local_rank == local_rank && slot.is_lent);
        let slot = slot.filter(|slot| len <= slot.size).ok_or(ErrorKind::InvalidInput)?;
        (slot.is_lent, slot.holds) = (false, Some(Content { index, rank, len }));
        series.taken = series.taken.max(index);
        if series.holding(index).count() == self.spec.job.ranks_per_node as usize {
            series.fetched.clear();
            self.reports.send(&Report::Captured(snapshot));
        }
        Ok(Json::Null)
    }

    async fn wait(&self, name: &str, caller: Caller, index: u64) -> io::Result<Json> {
        self.until(caller, || (self.series(name).complete >= index).then_some(())).await?;
        if caller.rank == 0 && self.series(name).settled < index {
            self.reports.send(&Report::Awaited);
        }
        self.working(self.until(caller, || (self.series(name).settled >= index).then_some(()))).await?;
        let mut series = self.series(name);
        series.told = series.failures;
        Ok(json!({"is_durable": series.durable >= index, "failures": series.failures, "error": series.error}))
    }
}
