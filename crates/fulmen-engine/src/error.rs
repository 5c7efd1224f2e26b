use fulmen_data::DataError;
use fulmen_decision::{ContractError, RequestError};
use fulmen_formats::FormatError;
use fulmen_kernels::DeviceError;
use fulmen_models::ModelError;

/// Why a model could not be opened or read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum EngineError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error(transparent)]
    Contract(#[from] ContractError),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("{0}")]
    Placement(String),
    #[error(
        "a context of {context} tokens is past the 32-bit indices of the GPU's kernels; pass --context {most} or less"
    )]
    ContextPastIndices { context: usize, most: usize },
    #[error(
        "a pass of {tokens} tokens is past the 32-bit indices of the GPU's kernels; keep --pass-tokens and each row's \
         prompts under {most} tokens"
    )]
    PassPastIndices { tokens: usize, most: usize },
    #[error(
        "{0:?} is not a file or folder here, nor a hub id of the form owner/name[@revision][:TAG]"
    )]
    NotFound(String),
    #[error("{id} is not a path here, and getting it from the hub failed: {reason}")]
    Hub { id: String, reason: String },
    #[error("cannot open the adapter's base model: {0}; name another with --base")]
    Base(Box<EngineError>),
    #[error(
        "the model gave a logit that is not finite; its weights are damaged, or its training diverged"
    )]
    NotFinite,
    #[error("cannot convert the weights: {0}")]
    Weights(String),
    #[error("{0}")]
    Profile(String),
    #[error("nobody waits for these reads any more")]
    Abandoned,
    #[error(
        "{0}; unless the file or its manifest was changed, this device or build computes wrongly, so try another --device"
    )]
    SelfCheck(String),
}
