//! The order in which ranks see samples, and tables that they gather batches from.

mod copy;
mod logbook;
mod order;
pub mod table;

pub use copy::{copy_all, expect_writes};
pub use logbook::Logbook;
pub use order::{Batches, Order};
