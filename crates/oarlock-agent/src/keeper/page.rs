//! A few words of memory that a rank's `Checkpointer` shares with the agent, so that a step needs no message.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use jiff::Timestamp;
use oarlock_types::{Restored, Training};

/// `oarlock.torch._checkpoint.keepers.Word` has the same order. The agent writes the first two.
#[derive(Clone, Copy)]
pub(super) enum Word {
    WindUp,
    Failures,
    FirstStep,
    LastStep,
    Began,
    Ended,
    Saving,
    Snapshots,
    RestoredFrom,
}

pub(super) struct Page(pub(super) File);

impl Page {
    pub(super) fn new() -> io::Result<Self> {
        let file = super::slots::in_memory()?;
        file.write_all_at(&[0; 128], 0).map(|()| Self(file))
    }

    pub(super) fn set(&self, word: Word, value: u64) {
        self.0.write_all_at(&value.to_ne_bytes(), word as u64 * 8).ok();
    }

    pub(super) fn get(&self, word: Word) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, word as u64 * 8).map_or(0, |()| u64::from_ne_bytes(bytes))
    }

    /// Times are in nanoseconds.
    pub(super) fn training(&self) -> Option<Training> {
        let time =
            |word| Timestamp::from_nanosecond(Some(self.get(word)).filter(|time| *time > 0)?.into()).ok();
        Some(Training {
            first_step: self.get(Word::FirstStep),
            last_step: self.get(Word::LastStep),
            began: time(Word::Began)?,
            ended: time(Word::Ended)?,
            saving_seconds: self.get(Word::Saving) as f64 / 1e9,
            snapshots: self.get(Word::Snapshots),
            restored_from: [Restored::Memory, Restored::Store]
                .get((self.get(Word::RestoredFrom) as usize).wrapping_sub(1))
                .copied(),
        })
    }
}
