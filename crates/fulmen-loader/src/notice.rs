//! The warnings about a model that do not stop it from being used.
//!
//! A *self-check* is a request with the answers that the model gave at export, which a server asks
//! again when it starts. An `mmproj` file is the separate GGUF file in which llama.cpp keeps a
//! model's vision tower (its image encoder). An *importance matrix* is llama.cpp's statistics of
//! each layer's inputs, which tell a quantizer where errors matter most.

use std::path::PathBuf;
use std::sync::Arc;

use fulmen_formats::Encoding;
use fulmen_formats::identity::ModelPart;
use fulmen_models::Precision;

use crate::error::LoadError;

/// A warning for the user about a model. It implements `Error`, so that an
/// [`ErrorFormatter`](crate::ErrorFormatter) can describe it.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ModelNotice {
    #[error(
        "the stored files were made with the tokens that Fulmen 0.1.0 gave this model, so those \
         are kept; to use the model's own tokens, make the files anew"
    )]
    EarlierTokensKept,
    /// The manifest of the model's release cannot be read.
    #[error("no self-checks are run: {0}")]
    NoSelfChecks(#[source] Arc<LoadError>),
    #[error("this artifact failed its gate: {}", failures.join("; "))]
    FailedGate { failures: Vec<String> },
    #[error("the calibration was fitted on a model that differs from this one in its {part}")]
    CalibrationOfAnotherModel { part: ModelPart },
    #[error(
        "the calibration's thresholds were tested on other weights, so no answer is automated; \
         test them on these weights"
    )]
    UntestedThresholds,
    #[error("the adapter was trained on another model than {}", base.display())]
    AdapterOnAnotherBase { base: PathBuf },
    #[error("contract {name} is unconfirmed: it may differ from the prompt that H2O trained on")]
    UnconfirmedContract { name: String },
    #[error(
        "a context of {context} tokens is more than the {max_positions} positions that the model \
         was made for"
    )]
    ContextPastPositions {
        context: usize,
        max_positions: usize,
    },
    #[error(
        "ignoring {}; an exported model leaves out an ignored key, and an adapter opens only where \
         its base's key is ignored again",
        names.join(", ")
    )]
    IgnoredKeys { names: Vec<String> },
    #[error(
        "{}: Fulmen does not use {}, so its answers may differ from those of H2O's server",
        file.display(),
        names.join(", ")
    )]
    UnusedServeConfigKeys { file: PathBuf, names: Vec<String> },
    /// The vision tower is damaged, so the model is opened for text alone.
    #[error("images are refused: {0}")]
    ImagesRefused(#[source] Arc<LoadError>),
    /// The only compatible `mmproj` file beside the model is used, although it does not carry the
    /// model's name.
    #[error("images are read with {}", file.display())]
    TowerGuessed { file: PathBuf },
    #[error("this architecture cannot read two-way, so it is read one-way")]
    TwoWayUnsupported,
    #[error("the model is not calibrated, so every temperature is 1")]
    NotCalibrated,
    /// Some tensors cannot take the precision that was asked for.
    #[error("{description}")]
    PrecisionFallback { description: String },
    #[error(
        "the source is already quantized ({tensor} is {encoding}), so errors add up; start from \
         the unquantized model"
    )]
    Requantizing { tensor: String, encoding: Encoding },
    #[error("{precision} is poor without an importance matrix")]
    NeedsImportanceMatrix { precision: Precision },
}
