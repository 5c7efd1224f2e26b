//! The errors of finding, opening and converting a model's files.
//!
//! A *hub id* names a model on the Hugging Face hub. An `mmproj` file is the separate GGUF file in
//! which llama.cpp keeps a model's vision tower (its image encoder).

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

use fulmen_decision::{ChatTemplateError, ContractError, ProfileError};
use fulmen_formats::FormatError;
use fulmen_formats::identity::{CalibrationMismatch, ModelPart};
use fulmen_models::{ModelError, NothingToQuantize, Precision};

use crate::gguf_keys::GgufKeyError;
use crate::hub::HubError;

/// Turns an error or a notice into text for the user. With such a function, a program adds advice
/// in its own terms, such as the flag to pass.
pub type ErrorFormatter = fn(&(dyn Error + 'static)) -> String;

/// Why a model's files could not be found, opened or converted.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum LoadError {
    #[error("{0}")]
    File(#[from] FormatError),
    #[error("{0}")]
    Model(#[from] ModelError),
    #[error("{0}")]
    Contract(#[from] ContractError),
    /// The serving settings are invalid, or contradict each other.
    #[error("{0}")]
    Profile(#[from] ProfileError),

    #[error(
        "{0:?} is not a file or folder here, nor a hub id of the form \
         owner/name[/path][@revision][:TAG]"
    )]
    NotFound(String),
    #[error("{id} is not a path here, and getting it from the hub failed: {reason}")]
    Hub { id: String, reason: Box<HubError> },
    #[error(
        "{}: the folder has no config.json, adapter_config.json or manifest.json; pass a model's \
         folder or a .gguf file",
        folder.display()
    )]
    NotAModelFolder { folder: PathBuf },
    #[error(
        "{}: the folder is not itself a model; name one that is in it: {}",
        folder.display(),
        models.join(", ")
    )]
    FolderOfModels {
        folder: PathBuf,
        models: Vec<String>,
    },
    #[error(
        "{}: the folder holds several GGUF models; name one of {}",
        folder.display(),
        files.join(", ")
    )]
    SeveralGgufModels { folder: PathBuf, files: Vec<String> },
    #[error(
        "{}: every artifact failed its gate; to use one anyway, name it: {}",
        release.display(),
        first_artifact.display()
    )]
    EveryArtifactFailed {
        release: PathBuf,
        first_artifact: PathBuf,
    },
    #[error(
        "{}: the release's manifest lists this file, and it is missing; copy or export the \
         release again",
        file.display()
    )]
    ListedFileMissing { file: PathBuf },

    #[error(
        "{}: this is a decision model of {tool}, which has a prompt or a head of its own; Fulmen \
         needs a contract for it, and runs no head but the language model's",
        file.display()
    )]
    PeerModel { file: PathBuf, tool: &'static str },

    #[error("{0}")]
    Calibration(#[from] CalibrationMismatch),
    #[error("{}: the file changed after it was opened; run the command again", file.display())]
    ChangedWhileOpening { file: PathBuf },
    /// The files that a calibration was to be read from again now hold another model.
    #[error(
        "{}: this is now another model, which differs from the loaded one in its {part}; restart \
         to load it",
        model.display()
    )]
    ModelReplaced { model: PathBuf, part: ModelPart },

    /// The base model that the adapter's config names cannot be found.
    #[error("cannot open the adapter's base model: {0}")]
    Base(#[source] Box<LoadError>),
    #[error("{}: the adapter names no base model", adapter.display())]
    NoBase { adapter: PathBuf },
    /// Adapters cannot be stacked, so a base must be a checkpoint or a GGUF file.
    #[error("{}: the adapter's base is an adapter too", adapter.display())]
    BaseIsAdapter { adapter: PathBuf },
    #[error(
        "{}: these are not the weights that the adapter was trained on, or their config or \
         tokenizer has changed",
        base.display()
    )]
    BaseChanged { base: PathBuf },
    #[error(
        "{}: this reference {fault}; name the unquantized form of the exported model",
        reference.display()
    )]
    WrongReference {
        reference: PathBuf,
        fault: ReferenceFault,
    },
    /// A base model was named for a model that needs none.
    #[error("{}: not an adapter", model.display())]
    NotAnAdapter { model: PathBuf },
    #[error("{}: this is an adapter, so no other can be served on it", adapter.display())]
    AdapterOnAdapter { adapter: PathBuf },

    #[error("{}: {cause}", file.display())]
    Tokenizer {
        file: PathBuf,
        #[source]
        cause: Box<ContractError>,
    },
    #[error("{}: its chat template cannot be used: {cause}", model.display())]
    ChatTemplate {
        model: PathBuf,
        cause: Box<ChatTemplateError>,
    },
    #[error(
        "{}: the adapter has a chat template of its own, which does not fit into the contract of \
         its base",
        adapter.display()
    )]
    ChatTemplateOutsideContract { adapter: PathBuf },
    #[error(
        "{}: this tokenizer gives other tokens than that of the adapter's base; merge the adapter \
         in PEFT, and save the result with this tokenizer",
        file.display()
    )]
    AdapterTokenizer { file: PathBuf },
    #[error("{}: {cause}", file.display())]
    GgufKeys {
        file: PathBuf,
        #[source]
        cause: Box<GgufKeyError>,
    },
    #[error(
        "{}: llama-server would not answer from this model, which is not a GGUF file with decision \
         keys; export it to one",
        model.display()
    )]
    NotForLlamaServer { model: PathBuf },
    /// None of the compatible `mmproj` files carries the model's name, so there is no telling which
    /// one is the model's.
    #[error("{}: several mmproj files there fit the model", folder.display())]
    SeveralTowers { folder: PathBuf },
    /// Fulmen exported the model, and the only compatible `mmproj` file beside it has another name.
    #[error("{}: it was not exported with this model", file.display())]
    TowerOfAnotherModel { file: PathBuf },
    /// The output folder contains the input model, which writing there could destroy.
    #[error("{}: it holds the model {}", out.display(), model.display())]
    OutputHoldsModel { out: PathBuf, model: PathBuf },

    #[error("cannot convert the weights: {0}")]
    NothingToQuantize(#[from] NothingToQuantize),
    /// A weight is not finite, or is too large for its new type.
    #[error("cannot convert the weights: {0}")]
    Conversion(#[source] io::Error),
    /// Rounding to `format` would lose the change that training made to the base's weights.
    #[error(
        "{format} is too coarse for this fine-tune: it would keep about {:.0}% of the update to \
         the weights; use {remedy}, which keeps the update",
        100.0 * kept_share
    )]
    UpdateLost {
        format: String,
        kept_share: f64,
        remedy: Precision,
    },
}

/// Why a model cannot stand for an exported model before its quantization.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ReferenceFault {
    #[error("has another architecture or config than the model")]
    OtherConfig,
    #[error("is more coarsely quantized than the model")]
    Coarser,
    #[error("is not among the model's sources, nor an export of one")]
    NotASource,
}

impl LoadError {
    /// Whether the model has another tool's prompt or head, so that it needs the user's contract.
    pub fn is_peer_model(&self) -> bool {
        match self {
            Self::PeerModel { .. } => true,
            Self::GgufKeys { cause, .. } => {
                matches!(**cause, GgufKeyError::OtherDecisionType { .. })
            }
            _ => false,
        }
    }

    pub(crate) fn tokenizer(file: &Path, cause: ContractError) -> Self {
        Self::Tokenizer {
            file: file.into(),
            cause: Box::new(cause),
        }
    }

    pub(crate) fn gguf_keys(file: &Path, cause: GgufKeyError) -> Self {
        Self::GgufKeys {
            file: file.into(),
            cause: Box::new(cause),
        }
    }
}
