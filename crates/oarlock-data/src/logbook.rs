//! A rank's half of `log`: it numbers the steps, and appends to a file in memory that its agent reads.
//!
//! An append waits for nobody, is whole among threads and forks, and outlives the rank.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use oarlock_types::{Logged, SYSTEM_PREFIX};

const LONGEST_NAME: usize = 200;
const MOST_NAMES: usize = 10_000;

#[derive(Default)]
pub struct Logbook {
    /// With the attempt and the rank. Outside a job there is none.
    inbox: Option<(File, u32, u32)>,
    /// The steps that this process's `Checkpointer`s have taken.
    pub clock: u64,
    /// Each name's next step, for as long as the clock stands at 0.
    pub counts: HashMap<String, u64>,
}

fn refuse<T>(message: String) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::InvalidInput, message))
}

impl Logbook {
    pub fn open(&mut self, inbox: &Path, attempt: u32, rank: u32) -> io::Result<()> {
        self.inbox = Some((fs_err::OpenOptions::new().append(true).open(inbox)?.into_file(), attempt, rank));
        Ok(())
    }

    /// The step of a number that is logged now.
    pub fn step_of(&mut self, name: &str, given: Option<u64>) -> io::Result<u64> {
        let clock = self.clock;
        let count = match self.counts.get_mut(name) {
            Some(count) => count,
            None => self.admit(name)?,
        };
        let step = given.unwrap_or(if clock > 0 { clock } else { *count });
        *count = step + 1;
        Ok(step)
    }

    fn admit(&mut self, name: &str) -> io::Result<&mut u64> {
        if name.is_empty() || name.len() > LONGEST_NAME {
            refuse(format!(
                "a metric's name has 1 to {LONGEST_NAME} bytes, and {name:.40} has {}",
                name.len()
            ))
        } else if name.starts_with(SYSTEM_PREFIX) {
            refuse(format!("{name} begins with {SYSTEM_PREFIX}, which is kept for what Oarlock measures"))
        } else if self.counts.len() >= MOST_NAMES {
            refuse(format!(
                "a rank can log {MOST_NAMES} names, and {name} is one more; keep steps out of names"
            ))
        } else {
            Ok(self.counts.entry(name.into()).or_default())
        }
    }

    /// Each number has its name, its step and its value.
    pub fn write<'a>(&self, numbers: impl Iterator<Item = (&'a str, u64, f64)>) -> io::Result<()> {
        let Some((inbox, attempt, rank)) = &self.inbox else { return Ok(()) };
        let numbers = numbers.map(|(name, step, value)| (name, step, value.to_bits())).collect();
        let micros = jiff::Timestamp::now().as_microsecond();
        // The first newline ends any line that a killed rank has left unfinished.
        let mut line = Vec::with_capacity(256);
        line.push(b'\n');
        serde_json::to_writer(&mut line, &Logged { attempt: *attempt, rank: *rank, micros, numbers })?;
        line.push(b'\n');
        (&*inbox).write_all(&line)
    }
}
