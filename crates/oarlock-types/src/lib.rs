//! Specs, events, failures and wire messages. No I/O.

mod checkpoint;
pub mod duration;
mod event;
mod failure;
mod gang;
mod kubernetes;
pub mod lines;
mod location;
mod metric;
mod output;
mod queue;
mod report;
mod signal;
pub mod size;
mod slurm;
mod spec;
mod value;
pub mod variables;
mod wire;

pub use checkpoint::*;
pub use event::*;
pub use failure::*;
pub use gang::*;
pub use kubernetes::*;
pub use location::*;
pub use metric::*;
pub use output::*;
pub use queue::*;
pub use report::*;
pub use signal::*;
pub use slurm::*;
pub use spec::*;
pub use value::*;
pub use wire::*;

/// `1 rank`, `2 ranks`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// The words of the cause at the bottom of a library's chain of errors.
pub fn innermost(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
