//! The hyperparameters of a run: the `[train]` table of a recipe.
//!
//! docs/training.md explains each key.

use std::collections::BTreeMap;
use std::f64::consts::PI;

use fulmen_decision::QuestionType;
use serde::{Deserialize, Serialize};

const MAX_RANK: usize = 1024;
const MAX_EPOCHS: usize = 10_000;
const MAX_COUNT: usize = u32::MAX as usize;

/// The default LoRA learning rate is inversely proportional to the hidden size. It is this at
/// [`REFERENCE_HIDDEN_SIZE`], which suits SmolLM2-135M, and about 1e-4 for a 4B model.
const REFERENCE_LEARNING_RATE: f64 = 5e-4;
const REFERENCE_HIDDEN_SIZE: f64 = 576.0;
const MAX_DEFAULT_LORA_LEARNING_RATE: f64 = 1e-3;

/// Which weights are trained.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrainingMethod {
    /// A LoRA branch on every linear layer.
    #[default]
    Lora,
    /// Every weight of the text model.
    Full,
    /// Only the output head's rows for the label tokens.
    LabelRows,
}

/// The learning rate's schedule after the warm-up.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum LearningRateDecay {
    #[default]
    Linear,
    Cosine,
    Constant,
}

/// The hyperparameters of a run. Where a value is `None`, its default depends on the method, the
/// model or the data.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "struct Settings")]
#[allow(missing_docs)]
pub struct TrainingSettings {
    pub method: TrainingMethod,
    /// LoRA's rank.
    pub rank: Option<usize>,
    /// LoRA's alpha; the branch is scaled by `alpha / rank`.
    pub alpha: Option<f32>,
    /// The peak learning rate.
    pub learning_rate: Option<f64>,
    /// The share of the steps over which the learning rate rises to its peak.
    pub warm_up: f64,
    pub decay: LearningRateDecay,
    pub weight_decay: f64,
    /// The largest global norm of a step's gradients.
    pub clip: f64,
    /// The questions in a step.
    pub batch: Option<usize>,
    /// The tokens in a step, as an alternative to `batch`.
    pub batch_tokens: Option<usize>,
    /// The most tokens in a micro-batch.
    pub pass_tokens: usize,
    /// Whether to recompute activations in the backward pass (gradient checkpointing).
    pub recompute: Option<bool>,
    pub epochs: Option<usize>,
    /// Uses only this many questions from the start of the training file.
    pub max_questions: Option<usize>,
    pub seed: u64,
    /// The share of the rows that are trained with bidirectional attention.
    pub two_way: f64,
    pub label_smoothing: f64,
    /// Whether to put a choice's options in a new order each time it is trained on.
    pub shuffle_options: bool,
    /// The loss weight of each question type.
    pub type_weights: BTreeMap<QuestionType, f64>,
    /// The loss weight of the rows of each family, which is a tag in the data.
    pub family_weights: BTreeMap<String, f64>,
    /// The share of each epoch's rows that are replay rows.
    pub replay_share: Option<f64>,
    /// The steps between validations.
    pub validate_every: Option<usize>,
    /// Stops early after this many validations in a row without an improvement.
    pub patience: Option<usize>,
    /// The time between checkpoints. It does not change the result, so it is not stored with
    /// the settings that identify a run.
    #[serde(skip_serializing)]
    pub checkpoint_seconds: u64,
}

impl Default for TrainingSettings {
    fn default() -> Self {
        Self {
            method: TrainingMethod::Lora,
            rank: None,
            alpha: None,
            learning_rate: None,
            warm_up: 0.05,
            decay: LearningRateDecay::Linear,
            weight_decay: 0.0,
            clip: 1.0,
            batch: None,
            batch_tokens: None,
            pass_tokens: 2048,
            recompute: None,
            epochs: None,
            max_questions: None,
            seed: 0,
            two_way: 0.0,
            label_smoothing: 0.0,
            shuffle_options: false,
            type_weights: BTreeMap::new(),
            family_weights: BTreeMap::new(),
            replay_share: None,
            validate_every: None,
            patience: None,
            checkpoint_seconds: 120,
        }
    }
}

/// Why the settings are refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TrainingSettingsError {
    #[error("{name} is {value}; it must be from 1 to {max}")]
    CountOutOfRange {
        name: &'static str,
        value: usize,
        max: usize,
    },
    #[error("{name} is {value}; it must be above 0")]
    NotPositive { name: &'static str, value: f64 },
    #[error("{name} is {value}; it must be from 0 to {max}")]
    OutOfRange {
        name: &'static str,
        value: f64,
        max: f64,
    },
    #[error("batch and batch_tokens both set the size of a step; give only one")]
    TwoBatchSizes,
    #[error("rank and alpha are for the method lora; leave them out")]
    RankWithoutLora,
    #[error("this architecture reads one-way only; leave out two_way")]
    TwoWayUnsupported,
    #[error("replay_share needs rows to replay; pass --replay")]
    NoReplayRows,
    #[error("patience and validate_every need validation rows; pass --validation")]
    NoValidationRows,
    #[error("{family:?} has a weight, and is no row's family")]
    UnknownFamily { family: String },
}

impl TrainingSettings {
    pub(crate) const DEFAULT_RANK: usize = 16;
    pub(crate) const DEFAULT_REPLAY_SHARE: f64 = 0.25;

    /// Fails on the first setting that is out of range or conflicts with another.
    pub fn validate(&self) -> Result<(), TrainingSettingsError> {
        check_count("rank", self.rank, MAX_RANK)?;
        check_count("epochs", self.epochs, MAX_EPOCHS)?;
        check_count("batch", self.batch, MAX_COUNT)?;
        check_count("batch_tokens", self.batch_tokens, MAX_COUNT)?;
        check_count("pass_tokens", Some(self.pass_tokens), MAX_COUNT)?;
        check_count("max_questions", self.max_questions, MAX_COUNT)?;
        check_count("validate_every", self.validate_every, MAX_COUNT)?;
        check_count("patience", self.patience, MAX_COUNT)?;

        check_positive("alpha", self.alpha.map(f64::from))?;
        check_positive("learning_rate", self.learning_rate)?;
        check_positive("clip", Some(self.clip))?;
        for &weight in self
            .type_weights
            .values()
            .chain(self.family_weights.values())
        {
            check_positive("a weight", Some(weight))?;
        }

        check_range("warm_up", self.warm_up, 1.0)?;
        check_range("weight_decay", self.weight_decay, 100.0)?;
        check_range("two_way", self.two_way, 1.0)?;
        check_range("label_smoothing", self.label_smoothing, 0.9)?;
        check_range("replay_share", self.replay_share.unwrap_or(0.0), 0.9)?;

        if self.batch.is_some() && self.batch_tokens.is_some() {
            return Err(TrainingSettingsError::TwoBatchSizes);
        }
        if self.method != TrainingMethod::Lora && (self.rank.is_some() || self.alpha.is_some()) {
            return Err(TrainingSettingsError::RankWithoutLora);
        }
        Ok(())
    }

    /// The learning rate at the end of the warm-up.
    pub(crate) fn peak_learning_rate(&self, hidden_size: usize) -> f64 {
        let lora_default = (REFERENCE_LEARNING_RATE * REFERENCE_HIDDEN_SIZE / hidden_size as f64)
            .min(MAX_DEFAULT_LORA_LEARNING_RATE);
        self.learning_rate.unwrap_or(match self.method {
            TrainingMethod::Lora => lora_default,
            TrainingMethod::Full => lora_default / 5.0,
            TrainingMethod::LabelRows => lora_default * 4.0,
        })
    }

    /// The questions in a step. Label rows train on cached hidden states, where a step costs
    /// almost nothing, so their default is larger.
    pub(crate) fn batch_size(&self) -> usize {
        self.batch.unwrap_or(match self.method {
            TrainingMethod::LabelRows => 64,
            TrainingMethod::Lora | TrainingMethod::Full => 8,
        })
    }

    /// The number of epochs. The default for label rows is larger, as their steps are cheap.
    pub(crate) fn epoch_count(&self) -> usize {
        self.epochs.unwrap_or(match self.method {
            TrainingMethod::LabelRows => 40,
            TrainingMethod::Lora | TrainingMethod::Full => 1,
        })
    }

    /// The loss weight of a question of type `kind` in a row of `family`, before normalization.
    pub(crate) fn sample_weight(&self, family: Option<&str>, kind: QuestionType) -> f64 {
        let family_weight = family.and_then(|family| self.family_weights.get(family));
        let type_weight = self.type_weights.get(&kind);
        family_weight.unwrap_or(&1.0) * type_weight.unwrap_or(&1.0)
    }

    /// The schedule: the factor on the peak learning rate at `step`, which counts from 0.
    pub(crate) fn learning_rate_factor(&self, step: usize, total_steps: usize) -> f64 {
        // The small addend keeps a product such as 0.29 × 100 from being rounded down to 28.
        let warm_up_steps = ((self.warm_up * total_steps as f64 + 1e-9) as usize).max(1);
        if step < warm_up_steps {
            return (step + 1) as f64 / warm_up_steps as f64;
        }
        let remaining = (total_steps - step) as f64 / (total_steps - warm_up_steps) as f64;
        match self.decay {
            LearningRateDecay::Linear => remaining,
            LearningRateDecay::Cosine => (1.0 - (PI * remaining).cos()) / 2.0,
            LearningRateDecay::Constant => 1.0,
        }
    }
}

fn check_count(
    name: &'static str,
    value: Option<usize>,
    max: usize,
) -> Result<(), TrainingSettingsError> {
    match value {
        Some(value) if !(1..=max).contains(&value) => {
            Err(TrainingSettingsError::CountOutOfRange { name, value, max })
        }
        _ => Ok(()),
    }
}

fn check_positive(name: &'static str, value: Option<f64>) -> Result<(), TrainingSettingsError> {
    match value {
        Some(value) if !value.is_finite() || value <= 0.0 => {
            Err(TrainingSettingsError::NotPositive { name, value })
        }
        _ => Ok(()),
    }
}

fn check_range(name: &'static str, value: f64, max: f64) -> Result<(), TrainingSettingsError> {
    if (0.0..=max).contains(&value) {
        Ok(())
    } else {
        Err(TrainingSettingsError::OutOfRange { name, value, max })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_linear_schedule_rises_then_falls_without_reaching_zero() {
        let settings = TrainingSettings::default();
        assert_eq!(
            [0, 9, 10, 105, 199].map(|step| settings.learning_rate_factor(step, 200)),
            [0.1, 1.0, 1.0, 0.5, 1.0 / 190.0]
        );
    }

    #[test]
    fn a_run_of_one_step_uses_the_peak_learning_rate() {
        assert_eq!(TrainingSettings::default().learning_rate_factor(0, 1), 1.0);
    }

    #[test]
    fn the_cosine_schedule_starts_after_the_warm_up() {
        let settings = TrainingSettings {
            decay: LearningRateDecay::Cosine,
            warm_up: 0.1,
            ..TrainingSettings::default()
        };
        assert_eq!(
            [19, 20, 80, 140].map(|step| settings.learning_rate_factor(step, 200) as f32),
            [1.0, 1.0, 0.75, 0.25]
        );
    }
}
