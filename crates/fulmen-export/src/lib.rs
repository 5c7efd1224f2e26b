//! Releases: a model with its adapter merged, in each format asked for, and the evidence in a manifest.
//!
//! Tensors are converted a few rows at a time. A model is built only to measure it, on mapped weights.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod apply;
mod auto;
mod card;
mod folder;
mod forecast;
mod gate;
mod gguf;
mod importance;
mod mmproj;
mod plan;
mod release;
mod settings;
mod tally;
mod target;

use fulmen_data::DataError;
use fulmen_decision::ContractError;
use fulmen_engine::EngineError;
use fulmen_formats::FormatError;

pub use apply::{Applied, Change, Destination};
pub use folder::write_checkpoint;
pub use forecast::{ArtifactForecast, Forecast};
pub use plan::{Plan, Rows};
pub use settings::Settings;
pub use target::Target;

/// Why a release was not written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ExportError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error(transparent)]
    Tokenizer(#[from] ContractError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error("this model cannot be written as GGUF: {0}")]
    NotGguf(String),
    #[error(
        "a GGUF file lacks the config and tokenizer files of a safetensors folder; export from the checkpoint"
    )]
    FolderFromGguf,
    #[error("a gate failed, so the earlier release stays, and the new one is in {}:\n  {}", folder.display(), failures.join("\n  "))]
    SetAside {
        folder: std::path::PathBuf,
        failures: Vec<String>,
    },
    #[error("no format was asked for; name one, such as Q8_0")]
    NoTargets,
    #[error("{0}")]
    Settings(String),
}
