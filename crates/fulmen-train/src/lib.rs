//! Fine-tuning: cross-entropy on the label logits, through the same forward pass that serves.
//!
//! [`TrainingJob`] is the entry point. A *row* of a data file holds a record and questions about
//! it, and each question becomes one [`TrainingSample`]. The samples of an optimizer step are
//! split into [`MicroBatch`]es, whose gradients are accumulated.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod activations;
mod balance;
mod checkpoint;
mod dataset;
mod distributed;
mod earlier_output;
mod error;
mod estimate;
mod head_start;
mod history;
mod job;
mod lessons;
mod loss;
mod method;
mod micro_batch;
mod optimizer;
mod output;
mod plan;
mod replicas;
mod sample;
mod settings;
mod shards;
mod tensorboard;
mod trainer;
mod validation;

pub use checkpoint::training_state_file;
pub use error::{FailingRows, MethodError, NonFiniteCause, ResumeError, TrainError};
pub use estimate::TrainingEstimate;
pub use job::TrainingJob;
pub use micro_batch::{MicroBatch, MicroBatchOutput};
pub use output::{TrainingOutput, TrainingSummary};
pub use plan::TrainingData;
pub use sample::TrainingSample;
pub use settings::{
    LearningRateDecay, SettingSyntax, TrainingMethod, TrainingSettingDescription, TrainingSettings,
    TrainingSettingsError,
};
