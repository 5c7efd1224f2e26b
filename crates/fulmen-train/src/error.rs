//! The reasons for which training is refused or does not finish.
//!
//! The method `label-rows` trains only those rows of the output head's matrix that belong to the
//! label tokens. "Label rows" in a message are those matrix rows. All other rows are labelled
//! requests.

use std::path::PathBuf;

use fulmen_data::DataError;
use fulmen_engine::EngineError;
use fulmen_formats::FormatError;
use fulmen_loader::LoadError;
use fulmen_ranks::RanksError;

use crate::settings::TrainingSettingsError;

const MERGE_FIRST: &str = "merge it first with `fulmen export --to safetensors`";

/// Why training did not finish.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum TrainError {
    #[error("{0}")]
    File(#[from] FormatError),
    #[error("{0}")]
    Data(#[from] DataError),
    #[error("{0}")]
    Load(#[from] LoadError),
    #[error("{0}")]
    Engine(#[from] EngineError),
    #[error("{0}")]
    Ranks(#[from] RanksError),
    #[error("{0}")]
    Settings(#[from] TrainingSettingsError),
    #[error("{0}")]
    Method(#[from] MethodError),
    /// The folder would end up with both an adapter and full weights. It would then be opened as
    /// the adapter, which would hide the weights.
    #[error(
        "{}: it holds another kind of model ({config_file}); delete it, or choose another --out",
        folder.display()
    )]
    OutputHoldsOtherKind {
        folder: PathBuf,
        config_file: &'static str,
    },
    #[error("{}: {cause}; pass --overwrite to start again", folder.display())]
    CannotResume { folder: PathBuf, cause: ResumeError },
    #[error("the loss or its gradient is not finite at step {step}: {cause}")]
    NotFinite { step: usize, cause: NonFiniteCause },
    #[error("stopped after step {step} of {steps}; {}", how_to_resume(folder))]
    Interrupted {
        step: usize,
        steps: usize,
        /// The folder that holds the checkpoint, if one was saved.
        folder: Option<PathBuf>,
    },
    /// The caller's function failed to write a fully fine-tuned model.
    #[error(transparent)]
    WriteModel(Box<dyn std::error::Error + Send + Sync>),
}

fn how_to_resume(checkpoint_folder: &Option<PathBuf>) -> String {
    match checkpoint_folder {
        Some(folder) => format!("the same command goes on from {}", folder.display()),
        None => "no checkpoint could be kept".into(),
    }
}

/// Why a training method cannot be applied to a model.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum MethodError {
    /// The settings ask for another rank or alpha, but an existing adapter keeps its own.
    #[error(
        "the adapter being continued has rank {rank} and alpha {alpha}; leave those settings out"
    )]
    AdapterMismatch { rank: usize, alpha: f32 },
    #[error("the method full cannot continue an adapter; {}", MERGE_FIRST)]
    FullOnAdapter,
    #[error("the method full needs a checkpoint folder; for a GGUF file, use lora or label-rows")]
    FullOnGguf,
    /// `label-rows` saves its result as the adapter's LoRA branch on the head, which would replace
    /// the branch that is already there.
    #[error(
        "the adapter has changed the head already; {}, or start from its base",
        MERGE_FIRST
    )]
    HeadAlreadyAdapted,
    /// `label-rows` saves its result in the existing adapter. That takes one rank for each label
    /// row, and a scale other than 0.
    #[error(
        "{count} label rows do not fit an adapter of rank {rank} and alpha {alpha}; {}",
        MERGE_FIRST
    )]
    LabelRowsDoNotFit {
        count: usize,
        rank: usize,
        alpha: f32,
    },
}

/// Why a run cannot resume from the checkpoint that it found.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ResumeError {
    #[error("{0}")]
    UnreadableState(Box<FormatError>),
    #[error(
        "it holds an unfinished run of a model that differs in its {part}. Repeat that run's \
         command"
    )]
    DifferentModel {
        part: fulmen_formats::identity::ModelPart,
    },
    /// The checkpoint was made with another input or setting.
    #[error(
        "it holds an unfinished run whose {key} was {}. Repeat that run's command",
        saved_value.as_deref().unwrap_or("not set")
    )]
    DifferentRun {
        key: String,
        saved_value: Option<String>,
    },
    #[error("its checkpoint is damaged")]
    Damaged,
    #[error("its checkpoint lacks {name}")]
    MissingTensor { name: String },
}

/// The likely reason for a NaN or an infinity in training.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum NonFiniteCause {
    /// The stored weights themselves are not finite.
    #[error("{0}")]
    StoredWeights(Box<LoadError>),
    #[error("the model fails on {rows} before any training; check whether its weights are damaged")]
    BeforeTraining { rows: FailingRows },
    #[error("it diverged, on {rows}; lower the learning rate from {learning_rate:e}")]
    Diverged {
        rows: FailingRows,
        learning_rate: f64,
    },
}

/// The rows on which a NaN or an infinity appeared.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum FailingRows {
    #[error("the rows at line {line_numbers}")]
    Training { line_numbers: String },
    #[error("a lesson")]
    Lessons,
    #[error("the last step's rows")]
    LastStep,
    #[error("the validation rows")]
    Validation,
}
