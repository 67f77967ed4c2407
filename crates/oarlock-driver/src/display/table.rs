//! A run's jobs, counted by task.

use std::time::{Duration, Instant};

use oarlock_store::Status;
use oarlock_types::{counted, duration, size};

const LONGEST_NAME: usize = 32;
const MOST_ROWS: usize = 12;
const BAR: u64 = 24;

/// A job's status, or that its result was stored already.
const STATES: [&str; 6] = ["pending", "running", "succeeded", "failed", "cancelled", "reused"];
const REUSED: usize = 5;

struct Row {
    task: String,
    counts: [u64; STATES.len()],
    started: Option<Instant>,
    took: Duration,
}

impl Row {
    fn is_busy(&self) -> bool {
        self.counts[Status::Pending as usize] + self.counts[Status::Running as usize] > 0
    }
}

#[derive(Default)]
pub(crate) struct Table {
    rows: Vec<Row>,
    index: std::collections::HashMap<String, usize>,
}

impl Table {
    /// Returns how many of the task's jobs came before this one.
    pub(crate) fn add(&mut self, task: &str) -> u64 {
        let index = *self.index.entry(task.into()).or_insert(self.rows.len());
        if index == self.rows.len() {
            self.rows.push(Row { task: task.into(), counts: [0; _], started: None, took: Duration::ZERO });
        }
        let counts = &mut self.rows[index].counts;
        counts[Status::Pending as usize] += 1;
        counts.iter().sum::<u64>() - 1
    }

    pub(crate) fn change(&mut self, task: &str, from: Status, to: Status, reused: bool) {
        let row = &mut self.rows[self.index[task]];
        row.counts[from as usize] -= 1;
        row.counts[if reused { REUSED } else { to as usize }] += 1;
        if to == Status::Running {
            row.started.get_or_insert_with(Instant::now);
        }
        row.took = row.started.map(|started| started.elapsed()).unwrap_or_default();
    }

    pub(crate) fn totals(&self) -> String {
        let counts = |state: usize| self.rows.iter().map(|row| row.counts[state]).sum::<u64>();
        let notable = [REUSED, Status::Failed as usize, Status::Cancelled as usize]
            .into_iter()
            .filter(|state| counts(*state) > 0);
        let jobs = counted((0..STATES.len()).map(counts).sum::<u64>(), "job");
        notable.fold(jobs, |text, state| format!("{text}, {} {}", counts(state), STATES[state]))
    }

    /// The tasks that are under way, and as many of the latest others as fit.
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut shown: Vec<_> = self.rows.iter().enumerate().collect();
        shown.sort_by_key(|(index, row)| std::cmp::Reverse((row.is_busy(), *index)));
        shown.truncate(MOST_ROWS);
        shown.sort_by_key(|(index, _)| *index);
        let width =
            shown.iter().map(|(_, row)| row.task.chars().count()).fold(4, usize::max).min(LONGEST_NAME);
        let line = |task: &str, took: &str, status: &str| {
            format!("{:width$.width$}  {took:>7}  {status}", task.replace(char::is_control, " "))
        };
        let rows = shown.iter().map(|(_, row)| {
            let is_one = row.counts.iter().sum::<u64>() == 1;
            let states = STATES.iter().zip(row.counts).filter(|(_, count)| *count > 0);
            let states: Vec<_> = states
                .map(|(state, count)| if is_one { (*state).into() } else { format!("{count} {state}") })
                .collect();
            let took = row.started.map(|started| if row.is_busy() { started.elapsed() } else { row.took });
            line(&row.task, &took.map(duration::brief).unwrap_or_default(), &states.join(", "))
        });
        let more = (self.rows.len() > MOST_ROWS).then(|| format!("and {} more", self.rows.len() - MOST_ROWS));
        [line("TASK", "TOOK", "STATUS")].into_iter().chain(rows).chain(more).collect()
    }
}

pub fn transfer_line(done: u64, total: u64) -> String {
    let filled = (done * BAR / total.max(1)).min(BAR) as usize;
    format!(
        "S3 [{:bar$}] {} of {}",
        "=".repeat(filled),
        size::brief(done),
        size::brief(total),
        bar = BAR as usize
    )
}
