//! Slurm: scripts for it, its commands, and what its answers mean.

mod board;
mod commands;
mod fate;
mod listing;
mod script;
mod surroundings;
mod withdrawal;

pub use self::board::BOARD;
pub use self::commands::{Submission, cancel, requeue, submit};
pub use self::fate::{Fate, Verdict, last_words};
pub use self::script::{Script, Work};
pub use self::surroundings::{Allocation, OwnJob, Step};
