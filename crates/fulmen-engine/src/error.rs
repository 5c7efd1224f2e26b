//! The errors of opening, placing and running a model.

use std::path::PathBuf;

use fulmen_data::DataError;
use fulmen_decision::{ContractError, ProfileError, RequestError};
use fulmen_formats::FormatError;
use fulmen_kernels::{DeviceError, DeviceName};
use fulmen_models::ModelError;

use crate::hub::HubError;
use crate::memory_plan::MemoryPlanError;

/// A cause that comes from another crate, and that callers only display.
pub type BoxedError = Box<dyn std::error::Error + Send + Sync>;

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
    #[error(transparent)]
    DeviceList(#[from] DeviceListError),
    #[error(transparent)]
    MemoryPlan(#[from] MemoryPlanError),
    #[error(
        "{0:?} is not a file or folder here, nor a hub id of the form owner/name[@revision][:TAG]"
    )]
    NotFound(String),
    #[error("{id} is not a path here, and getting it from the hub failed: {reason}")]
    Hub { id: String, reason: HubError },
    #[error("cannot open the adapter's base model: {0}; name another with --base")]
    Base(Box<EngineError>),
    #[error(
        "the model gave a logit that is not finite; its weights are damaged, or its training \
         diverged"
    )]
    NotFinite,
    #[error("cannot convert the weights: {0}")]
    Weights(BoxedError),
    /// The serving settings are invalid, or contradict each other.
    #[error("{0}")]
    Profile(ProfileError),
    /// The caller's `is_wanted` callback returned `false`.
    #[error("nobody waits for these reads any more")]
    Cancelled,
    #[error(
        "{} fails its self-check: {failure}; unless the file or its manifest was changed, this \
         device or build computes wrongly, so try another --device",
        model.display()
    )]
    SelfCheck {
        model: PathBuf,
        failure: SelfCheckFailure,
    },
}

impl EngineError {
    /// Wraps the reason why weights could not be converted to another type.
    pub fn weights(cause: impl Into<BoxedError>) -> Self {
        Self::Weights(cause.into())
    }
}

/// Why the devices that the user named cannot be used together.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DeviceListError {
    #[error("--device names {0} twice; name each GPU once")]
    RepeatedGpu(DeviceName),
    #[error("--spread needs several devices, as in --device cuda:0,cuda:1")]
    SpreadOverOneDevice,
    #[error(
        "only NVIDIA's GPUs say how much memory they have; to mix them with other devices, pass \
         --device-memory"
    )]
    MixedWithoutMemoryLimit,
}

/// How a self-check failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum SelfCheckFailure {
    /// The check's request could not be answered at all.
    #[error(transparent)]
    Unanswered(Box<EngineError>),
    #[error("question {question:?} gives {option:?} {found:.5}, where {expected} was recorded")]
    WrongProbability {
        question: String,
        option: String,
        expected: f64,
        found: f64,
    },
}

/// Fails with [`EngineError::Cancelled`] if the caller has stopped waiting for the result.
pub(crate) fn check_wanted(is_wanted: &dyn Fn() -> bool) -> Result<(), EngineError> {
    if is_wanted() {
        Ok(())
    } else {
        Err(EngineError::Cancelled)
    }
}
