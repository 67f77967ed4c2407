//! What the coordinator has the keeper do.

use std::io;
use std::rc::Rc;

use futures_util::future::{OptionFuture, join_all};
use oarlock_os::off_loop;
use oarlock_types::{Keeping, Kept, Part, Report, Urgency};
use tokio::task::spawn_local;

use super::{Keeper, Word};

impl Keeper {
    pub(crate) fn obey(self: &Rc<Self>, order: Keeping) {
        let keeper = self.clone();
        match order {
            Keeping::Hold { series, up_to, newest, pending } => {
                let mut series = self.series(&series);
                (series.newest, series.complete) = (newest, series.complete.max(up_to));
                series.pending = pending.len();
                series.free(|index| index <= up_to && Some(index) != newest && !pending.contains(&index));
            }
            Keeping::Write { series, index } => drop(spawn_local(async move {
                let parts = keeper.write(&series, index).await.map_err(|error| error.to_string());
                keeper.reports.send(&Report::Kept(Kept::Written { series, parts }));
            })),
            Keeping::Commit { series, index, parts } => drop(spawn_local(async move {
                let error = keeper.commit(&series, index, parts).await.err().map(|error| error.to_string());
                keeper.reports.send(&Report::Kept(Kept::Committed { series, error }));
            })),
            Keeping::Settled { series, index, error } => self.settle(&series, index, error),
        }
        self.changed.notify_waiters();
    }

    async fn write(&self, name: &str, index: u64) -> io::Result<Vec<Part>> {
        let held: Vec<_> =
            self.series(name).holding(index).map(|(slot, held)| (slot.memory.clone(), held)).collect();
        if held.is_empty() {
            return Err(io::Error::other("a node no longer holds its part"));
        }
        let shelf = self.shelf(name).await?;
        let writes = held.into_iter().map(|(memory, held)| {
            let shelf = shelf.clone();
            off_loop(move || shelf.write(index, held.rank, &memory.bytes()?[..held.len as usize]))
        });
        let parts = join_all(writes).await;
        self.series(name).written = parts.iter().flatten().cloned().collect();
        parts.into_iter().collect()
    }

    async fn commit(&self, name: &str, index: u64, parts: Vec<Part>) -> io::Result<()> {
        let snapshot = self.series(name).snapshots.get(&index).cloned().ok_or(io::ErrorKind::NotFound)?;
        let (shelf, origin, keep) = (self.shelf(name).await?, self.origin(), snapshot.keep);
        let theirs = shelf.clone();
        self.tidied().await;
        off_loop(move || theirs.commit(&snapshot, origin, parts)).await?;
        // Removing large files is slow, and nobody need wait for it.
        let notices = self.notices.clone();
        self.tidying.set(Some(spawn_local(async move {
            if let Err(error) = off_loop(move || shelf.prune(index, keep)).await {
                notices.warn(format!("old checkpoints are left in place: {error}"));
            }
        })));
        Ok(())
    }

    pub(crate) async fn tidied(&self) {
        OptionFuture::from(self.tidying.take()).await;
    }

    fn settle(&self, name: &str, index: u64, error: Option<String>) {
        let mut series = self.series(name);
        let (written, is_again) = (std::mem::take(&mut series.written), series.settled == index);
        series.settled = series.settled.max(index);
        let Some(error) = error else {
            series.told += u64::from(is_again && series.told < series.failures);
            return series.durable = index;
        };
        let Some(snapshot) = series.snapshots.get(&index).cloned() else { return };
        let error = format!("the checkpoint of step {} could not be written: {error}", snapshot.step);
        if series.holding(index).any(|(_, held)| held.rank == 0) {
            self.notices.warn(error.clone());
        }
        series.error = Some(error);
        series.failures += u64::from(snapshot.urgency == Urgency::Certainly && !is_again);
        series.pages.values().for_each(|page| page.set(Word::Failures, series.failures));
        if let Some(shelf) = series.shelf.clone() {
            spawn_local(off_loop(move || shelf.abandon(index, &written)));
        }
    }
}
