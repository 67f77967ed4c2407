//! A backend starts agents, reports on them and stops them. It decides nothing.

mod local;
pub mod slurm;

pub use local::{Agent, Local};
