//! The errors of planning and writing a release.
//!
//! A *stock copy* is a GGUF artifact without the *decision keys* (the prompt template, label tokens
//! and temperatures in its metadata), so it loads as an ordinary language model. A *refit* fits new
//! temperatures to an artifact's own logits. An *importance matrix* is llama.cpp's statistics of
//! each layer's inputs, which tell a quantizer where errors matter most.
//!
//! `data.calibration` in a recipe names the labelled rows that an export is tuned on. It is not a
//! set of temperatures.

use std::path::PathBuf;
use std::sync::Arc;

use fulmen_data::DataError;
use fulmen_decision::{BoxedError, ContractError};
use fulmen_engine::EngineError;
use fulmen_formats::{FormatError, text};
use fulmen_loader::LoadError;

use crate::target::{ExportTarget, ParseTargetError};

/// The longest name that a release may have.
pub(crate) const MAX_NAME_BYTES: usize = 128;
const CALIBRATION_ROWS_HINT: &str = "pass --data, or set data.calibration in the recipe";

/// Why a release was not written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ExportError {
    #[error("{0}")]
    File(#[from] FormatError),
    #[error("{0}")]
    Tokenizer(#[from] ContractError),
    #[error("{0}")]
    Load(#[from] LoadError),
    #[error("{0}")]
    Engine(#[from] EngineError),
    #[error("{0}")]
    Data(#[from] DataError),
    #[error("{0}")]
    InvalidSettings(#[from] ExportSettingsError),
    #[error("this model cannot be written as GGUF: {0}")]
    NotGguf(BoxedError),
    #[error(
        "a GGUF file lacks the config and tokenizer files of a safetensors folder; export from \
         the checkpoint"
    )]
    FolderFromGguf,
    #[error(
        "a GGUF file lacks the config and tokenizer files of a safetensors folder; name the \
         release's artifact {} instead",
        artifact.display()
    )]
    FolderFromReleasedGguf { artifact: PathBuf },
    #[error("the release would lose the vision tower, which only --text-only allows: {0}")]
    UnusableTower(#[source] Arc<LoadError>),
    /// The model's shapes do not allow a target's precision.
    #[error("{0}")]
    UnsupportedPrecision(BoxedError),
    #[error(
        "no file of this model fits {}; the smallest is {} (auto:{smallest_bytes})",
        text::size(*budget_bytes),
        text::size(*smallest_bytes)
    )]
    BudgetTooSmall {
        budget_bytes: u64,
        smallest_bytes: u64,
    },
    #[error(
        "a gate failed, so the earlier release stays, and the new one is in {}:\n  {}",
        folder.display(),
        failures.join("\n  ")
    )]
    SetAside {
        folder: PathBuf,
        failures: Vec<String>,
    },
}

impl ExportError {
    pub(crate) fn not_gguf(cause: impl Into<BoxedError>) -> Self {
        Self::NotGguf(cause.into())
    }
}

/// Why the settings of an export are invalid, or cannot be met with the data that was given.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ExportSettingsError {
    #[error("no format was asked for; name one, such as Q8_0")]
    NoTargets,
    #[error("export.stock names {0}; only GGUF files have stock copies")]
    StockCopyOfFolder(ExportTarget),
    #[error("export.name must have from 1 to {} bytes", MAX_NAME_BYTES)]
    NameLength,
    #[error("export.gates.{gate}: {cause}")]
    UnknownGate {
        gate: String,
        cause: ParseTargetError,
    },
    #[error("export.gates.{gate}: {limit} is {value}; write a share from 0 to 1")]
    LimitOutOfRange {
        gate: String,
        limit: &'static str,
        value: f64,
    },
    #[error("export.gates needs labelled rows; pass --data, or set data.test in the recipe")]
    GateNeedsRows,
    #[error(
        "{}: the model was trained on every question in it, which leaves none for {step}; use \
         held-out rows",
        path.display()
    )]
    OnlyTrainedRows { path: PathBuf, step: &'static str },
    #[error(
        "{}: it was measured on the gate's rows, which would flatter the gate; leave out \
         --imatrix, or gate on other rows",
        path.display()
    )]
    ImportanceOfGateRows { path: PathBuf },
    #[error("a refit needs labelled rows; {}", CALIBRATION_ROWS_HINT)]
    RefitNeedsRows,
    #[error("{target} needs labelled rows; {}", CALIBRATION_ROWS_HINT)]
    SearchNeedsRows { target: ExportTarget },
    #[error(
        "{target} needs an importance matrix; pass --imatrix, or {}",
        CALIBRATION_ROWS_HINT
    )]
    NeedsImportanceMatrix { target: ExportTarget },
}
