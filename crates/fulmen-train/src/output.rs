//! Where a run writes its result, and the summary that it returns.
//!
//! "Checkpoint" has two senses here. `write_checkpoint` writes the finished model's weights. The
//! checkpoint of a run is its saved state, from which it can resume.

use std::error::Error;
use std::path::Path;

use fulmen_models::Checkpoint;
use fulmen_ranks::Ranks;
use serde::Serialize;

use crate::settings::TrainingMethod;

type WriteCheckpoint<'a> =
    dyn Fn(&Checkpoint, &Path) -> Result<(), Box<dyn Error + Send + Sync>> + Sync + 'a;

/// Where a run's result goes, and how the caller can stop the run.
pub struct TrainingOutput<'a> {
    /// The folder to write.
    pub folder: &'a Path,
    /// Whether to replace an earlier output, and the checkpoint of a run with other inputs.
    pub overwrite: bool,
    /// A folder in which to keep the output that this run replaces.
    pub keep_replaced_in: Option<&'a Path>,
    /// Writes a fully fine-tuned model into a folder.
    pub write_checkpoint: &'a WriteCheckpoint<'a>,
    /// Called after each step. If it returns true, the run saves a checkpoint and stops.
    pub is_stopped: &'a (dyn Fn() -> bool + Sync),
    /// The processes that share the run. Only their root writes, and any of them can stop it.
    pub ranks: &'a Ranks,
}

/// What a finished run reports. docs/training.md explains each field.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual explains each field")]
pub struct TrainingSummary {
    pub method: TrainingMethod,
    pub questions: usize,
    pub steps: usize,
    /// The highest learning rate of the schedule.
    pub learning_rate: f64,
    /// The mean loss of the last few steps.
    pub loss: f32,
    pub seconds: f64,
    pub questions_per_second: f64,
    /// The step with the lowest validation NLL, whose parameters were saved.
    pub best_step: Option<usize>,
    pub stopped_early: bool,
    /// The step of the checkpoint from which the run resumed.
    pub resumed_at: Option<usize>,
    pub warnings: Vec<String>,
}

impl TrainingSummary {
    /// The summary as one line for the user.
    pub fn text(&self) -> String {
        let mut text = format!(
            "trained on {} questions in {} steps and {:.0} s",
            self.questions, self.steps, self.seconds
        );
        if self.stopped_early {
            text += ", and stopped early";
        }
        text += &format!("; the loss ended at {:.3}", self.loss);
        if let Some(step) = self.best_step {
            text += &format!("; kept step {step}, the best on the validation rows");
        }
        text
    }
}
