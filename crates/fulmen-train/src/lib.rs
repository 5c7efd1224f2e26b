//! Fine-tuning: cross-entropy on the label logits, through the graph that serves.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod corpus;
mod estimate;
mod history;
mod job;
mod loss;
mod method;
mod optimizer;
mod passes;
mod replicas;
mod resume;
mod settings;
mod trainer;
mod validation;

use std::path::PathBuf;

use fulmen_data::DataError;
use fulmen_engine::EngineError;
use fulmen_formats::FormatError;

pub use estimate::Estimate;
pub use job::{Job, Output, Rows, Summary};
pub use passes::{Example, Pass};
pub use settings::{Decay, Method, Settings};

/// Why training did not finish.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TrainError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("{0}")]
    Settings(String),
    #[error("the loss or its gradient is not finite at step {step}: {cause}")]
    NotFinite { step: usize, cause: String },
    #[error("stopped after step {step} of {steps}; {}", match folder {
        Some(folder) => format!("the same command goes on from {}", folder.display()),
        None => "no checkpoint could be kept".into(),
    })]
    Interrupted {
        step: usize,
        steps: usize,
        folder: Option<PathBuf>,
    },
    #[error(transparent)]
    Checkpoint(Box<dyn std::error::Error + Send + Sync>),
}
