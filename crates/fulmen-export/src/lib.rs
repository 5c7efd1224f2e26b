//! Writes releases.
//!
//! A *release* is a folder with one *artifact* for each format asked for (the model with its
//! adapter merged, as a GGUF file or a safetensors folder), a model card, and a manifest. An
//! artifact's *gate* compares its answers with those of the source model, and the manifest keeps
//! the result. A *stock copy* is a GGUF artifact without the *decision keys*: the prompt template,
//! label tokens and temperatures from which llama-server answers questions.
//!
//! Tensors are converted a few matrix rows at a time. A model is loaded only to measure its
//! answers, and even then its weights stay memory-mapped.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod apply;
mod artifact;
mod auto;
mod card;
mod error;
mod folder;
mod forecast;
mod gate;
mod gguf;
mod gguf_sizes;
mod importance;
mod llama_server;
mod mmproj;
mod plan;
mod provenance;
mod release;
mod rows;
mod settings;
mod target;
mod tokenizer_files;
mod usage;
mod write_stats;

pub use apply::{
    ApplyReport, CalibrationDestination, CalibrationHistory, ChangedValue, Refit, UndoReport,
};
pub use error::{ExportError, ExportSettingsError};
pub use folder::write_checkpoint;
pub use forecast::{ArtifactForecast, ReleaseForecast};
pub use plan::{ExportMeasurements, ExportPlan};
pub use settings::ExportSettings;
pub use target::{ExportTarget, ParseTargetError};
