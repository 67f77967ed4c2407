//! What ranks have used of the machine since the last reading, and how fast they step.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::Reading;

#[derive(Default)]
struct OfRank {
    ticks: u64,
    glances: u32,
    /// Of the glances, those that found it waiting.
    waits: u32,
}

pub(super) struct Usage {
    read_at: Instant,
    ranks: BTreeMap<u32, OfRank>,
    /// When each count of steps was last seen to move, and where to. `None` is the `Checkpointer`'s.
    counts: BTreeMap<Option<String>, (Instant, u64)>,
}

impl Usage {
    pub(super) fn new() -> Self {
        Self { read_at: Instant::now(), ranks: BTreeMap::new(), counts: BTreeMap::new() }
    }

    /// A gang's ranks all take as long over a step as the slowest does. That one shows by not waiting.
    pub(super) fn glance(&mut self, processes: &[(u32, i32)]) {
        for (rank, pid) in processes {
            let rank = self.ranks.entry(*rank).or_default();
            rank.glances += 1;
            rank.waits += u32::from(oarlock_os::waits_for_thread(*pid));
        }
    }

    /// By the `Checkpointer`'s steps, or else by the logged name whose steps go fastest.
    fn step_seconds(&mut self, checkpointed: u64, logged: &BTreeMap<String, u64>) -> Option<f64> {
        let counts: Vec<_> = match checkpointed {
            0 => logged.iter().map(|(name, step)| (Some(name.clone()), *step)).collect(),
            steps => vec![(None, steps)],
        };
        let now = Instant::now();
        let seconds = counts.into_iter().filter_map(|(name, step)| {
            let last = self.counts.entry(name).or_insert((now, step));
            let (then, before) = (last.1 != step).then(|| std::mem::replace(last, (now, step)))?;
            Some((now - then).as_secs_f64() / step.checked_sub(before)? as f64)
        });
        seconds.min_by(f64::total_cmp)
    }

    pub(super) fn read(
        &mut self,
        processes: &[(u32, i32)],
        checkpointed: u64,
        logged: &BTreeMap<String, u64>,
    ) -> Vec<Reading> {
        let elapsed = std::mem::replace(&mut self.read_at, Instant::now()).elapsed().as_secs_f64();
        let (step, mut readings) = (self.step_seconds(checkpointed, logged), Vec::new());
        for &(rank, pid) in processes {
            let ticks = oarlock_os::cpu_ticks(pid);
            let before = self.ranks.insert(rank, OfRank { ticks, ..OfRank::default() }).unwrap_or_default();
            let busy =
                ticks.saturating_sub(before.ticks) as f64 / rustix::param::clock_ticks_per_second() as f64;
            let waiting = (before.glances > 0).then(|| f64::from(before.waits) / f64::from(before.glances));
            let figures = [
                ("cpus", Some(busy / elapsed)),
                ("memory_bytes", oarlock_os::memory::resident(pid).map(|bytes| bytes as f64)),
                ("waiting_share", waiting),
                ("step_seconds", step),
                ("step_own_seconds", step.zip(waiting).map(|(step, waiting)| step * (1.0 - waiting))),
            ];
            readings.extend(figures.into_iter().filter_map(|(name, value)| Some((rank, name, value?))));
        }
        readings
    }
}
