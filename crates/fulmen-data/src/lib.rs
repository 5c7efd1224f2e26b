//! Labelled rows and stored reads.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod lines;
mod read_log;
mod reads;
mod rows;

pub use lines::DataError;
pub use read_log::ReadLog;
pub use reads::{Read, Reads, ReadsHeader};
pub use rows::{Dataset, Gold, Row};
