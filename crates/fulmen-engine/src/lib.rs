//! Finds a model's files, contract and calibration, and runs its reads.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod batch;
mod decider;
mod devices;
mod engine;
mod error;
mod generate;
pub mod gguf_keys;
mod hub;
mod images;
mod license;
mod memory_plan;
mod package;
mod probes;
mod progress;
mod reading;
mod record_cache;
pub mod self_check;
mod serving;
mod source;
mod vision;
mod warm_up;
mod weights;

pub use batch::{Batch, logits_of_rows};
pub use decider::Decider;
pub use devices::{Devices, side_by_side};
pub use engine::{Engine, PASS_TOKENS};
pub use error::EngineError;
pub use hub::is_in_hub_cache;
pub use images::{ImageEncoder, Images, Sequences};
pub use memory_plan::{MemoryPlan, Share, Work};
pub use package::{Overrides, Package};
pub use progress::{Progress, log};
pub use source::{Fetch, Release, Source};
pub use weights::Replacements;
