//! Specs, events, failures and wire messages. No I/O.

mod checkpoint;
pub mod duration;
mod event;
mod failure;
mod gang;
pub mod lines;
mod location;
mod output;
mod queue;
mod report;
mod signal;
pub mod size;
mod spec;
mod value;
pub mod variables;
mod wire;

pub use checkpoint::*;
pub use event::*;
pub use failure::*;
pub use gang::*;
pub use location::*;
pub use output::*;
pub use queue::*;
pub use report::*;
pub use signal::*;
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
