//! The errors of placing and running a model.
//!
//! A *self-check* is a request with the answers that the model gave at export, which a server asks
//! again when it starts. A *tokenizer probe* is a text with its expected tokens, which H2O ships
//! with its models.

use std::path::PathBuf;

use fulmen_data::DataError;
use fulmen_decision::RequestError;
use fulmen_formats::FormatError;
use fulmen_kernels::{DeviceError, DeviceName};
use fulmen_loader::LoadError;
use fulmen_ranks::{Member, RanksError};
use serde_json::Value;

use crate::memory_plan::MemoryPlanError;

/// Why a model could not be placed or read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum EngineError {
    #[error("{0}")]
    Load(#[from] LoadError),
    #[error("{0}")]
    File(#[from] FormatError),
    #[error("{0}")]
    Data(#[from] DataError),
    #[error("{0}")]
    Request(#[from] RequestError),
    /// The request of one of the rows in a batch failed while the batch ran.
    #[error("{}, in lines {first_line} to {last_line}: {cause}", path.display())]
    InRows {
        path: PathBuf,
        first_line: usize,
        last_line: usize,
        #[source]
        cause: Box<RequestError>,
    },
    #[error("{0}")]
    Device(#[from] DeviceError),
    #[error("{0}")]
    DeviceList(#[from] DeviceListError),
    #[error("{0}")]
    MemoryPlan(#[from] MemoryPlanError),
    #[error("{0}")]
    Ranks(#[from] RanksError),
    #[error(
        "{}: FP8 activations apply only to FP8 weights, and the model would run with none",
        model.display()
    )]
    NoFp8Weights { model: PathBuf },
    #[error(
        "the model gave a logit that is not finite; its weights are damaged, or its training \
         diverged"
    )]
    NotFinite,
    /// The caller has stopped waiting for the result.
    #[error("nobody waits for these reads any more")]
    Cancelled,
    #[error("{} fails its self-check: {failure}", model.display())]
    SelfCheck {
        model: PathBuf,
        #[source]
        failure: SelfCheckFailure,
    },
    /// A text in the model's file of tokenizer probes does not give the tokens listed there.
    #[error(
        "{}: probe {id} gives other tokens; use the tokenizer.json that came with the model",
        file.display()
    )]
    TokenizerProbe { file: PathBuf, id: Box<Value> },
}

/// Why the devices that the user named cannot be used together.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum DeviceListError {
    #[error("the list of devices names {0} twice")]
    RepeatedGpu(DeviceName),
    #[error("a model cannot be spread over a single device")]
    SpreadOverOneDevice,
    /// The list mixes NVIDIA GPUs with other devices, and there is no memory limit. The layers
    /// are placed by each device's memory, which is then unknown for the other devices.
    #[error("only NVIDIA's GPUs say how much memory they have")]
    MixedWithoutMemoryLimit,
    #[error(
        "{first} and {second} would share a GPU; start no more ranks on a machine than it has GPUs"
    )]
    GpuOfTwoRanks {
        first: Box<Member>,
        second: Box<Member>,
    },
}

/// How a self-check failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum SelfCheckFailure {
    /// The check's request could not be answered at all.
    #[error("{0}")]
    Unanswered(#[source] Box<EngineError>),
    #[error("question {question:?} gives {option:?} {found:.5}, where {expected} was recorded")]
    WrongProbability {
        question: String,
        option: String,
        expected: f64,
        found: f64,
    },
}
