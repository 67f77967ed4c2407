//! The order in which ranks see samples, and tables that they gather batches from.

mod order;
pub mod table;

pub use order::{Batches, Order};
