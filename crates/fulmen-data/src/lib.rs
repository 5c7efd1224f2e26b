//! Labelled rows and stored reads, in the formats that users hold.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod error;
mod files;
mod reads;
mod rows;

pub use error::{DataError, Faults};
pub use reads::{
    BoxAnswer, BoxRead, Flaw, Journal, Read, ReadLog, Reads, ReadsHeader, ReadsOptions, Scale,
    reads_of_response,
};
pub use rows::{Dataset, Gold, Part, Row, RowOptions, Shard, Share, Tier, TrainedOn, split};
