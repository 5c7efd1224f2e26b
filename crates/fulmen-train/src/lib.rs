//! LoRA fine-tuning: cross-entropy on the label logits, through the graph that serves.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod loss;
mod settings;
mod trainer;

pub use loss::{Example, loss};
pub use settings::Settings;
pub use trainer::{Summary, TrainError, train};
