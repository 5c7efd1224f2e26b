//! The hyperparameters of a run: the `[train]` table of a recipe.
//!
//! Each entry of the table below is the only declaration of its setting: it gives the field of
//! [`TrainingSettings`], the key in recipes and the flag. [`declare_training_settings`] explains
//! the form of an entry, and docs/training.md explains each key.
//!
//! The serialized settings identify a run, so renaming an entry can keep older checkpoints from
//! being resumed. `fulmen run` hashes the settings in order, so moving an entry makes it repeat a
//! finished training stage.
//!
//! The method `label-rows` trains only those rows of the output head's matrix that belong to the
//! label tokens. *Replay* rows are earlier training data, which are mixed in so that the model
//! keeps what it knew. A row's *family* is an optional name for its kind of task.

mod bounds;
mod declare;
mod error;
mod values;

use std::collections::BTreeMap;
use std::f64::consts::PI;

use fulmen_decision::QuestionType;

pub use error::TrainingSettingsError;
pub use values::{LearningRateDecay, SettingSyntax, TrainingMethod};

use bounds::{Bounded, OneTo, Positive, ZeroTo};
use declare::{declare_training_settings, optional};
use values::{SettingTextError, SettingValue};

// These limits only catch absurd values.
const MAX_RANK: usize = 1024;
const MAX_EPOCHS: usize = 10_000;
const MAX_LESSONS: f64 = 100_000.0;
const MAX_COUNT: usize = u32::MAX as usize;

/// The default LoRA learning rate is inversely proportional to the hidden size. The rate has this
/// value at [`REFERENCE_HIDDEN_SIZE`], which suits SmolLM2-135M, and about 1e-4 for a 4B model.
const REFERENCE_LEARNING_RATE: f64 = 5e-4;
const REFERENCE_HIDDEN_SIZE: f64 = 576.0;
const MAX_DEFAULT_LORA_LEARNING_RATE: f64 = 1e-3;

/// The help gives the default learning rate at this hidden size as an example.
const HIDDEN_SIZE_OF_4B_MODEL: usize = 2560;

const DEFAULT_BATCH: usize = 8;
const DEFAULT_EPOCHS: usize = 1;
// The method `label-rows` trains on cached hidden states, where a step costs almost nothing, so its
// defaults are larger.
const DEFAULT_LABEL_ROWS_BATCH: usize = 64;
const DEFAULT_LABEL_ROWS_EPOCHS: usize = 40;

declare_training_settings! {
    /// What is trained: lora, full or label-rows.
    method: TrainingMethod {
        default: TrainingMethod::Lora,
        value_name: "METHOD",
    }

    /// LoRA's rank.
    rank: Option<usize> {
        default: None,
        when_unset: TrainingSettings::DEFAULT_RANK,
        bounds: OneTo(MAX_RANK),
        value_name: "RANK",
    }

    /// LoRA's alpha; the branch is scaled by alpha / rank.
    alpha: Option<f32> {
        default: None,
        when_unset: "twice the rank",
        bounds: Positive,
        value_name: "ALPHA",
    }

    /// The peak learning rate.
    learning_rate: Option<f64> {
        default: None,
        when_unset: format!(
            "depends on the method and the model's width; {:.1e} for LoRA on the 4B model",
            default_lora_learning_rate(HIDDEN_SIZE_OF_4B_MODEL)
        ),
        bounds: Positive,
        value_name: "RATE",
    }

    /// The fraction of the steps over which the learning rate rises to its peak.
    warm_up: f64 {
        default: 0.05,
        bounds: ZeroTo(1.0),
        value_name: "SHARE",
    }

    /// How the learning rate falls after the warm-up: linear, cosine or constant.
    decay: LearningRateDecay {
        default: LearningRateDecay::Linear,
        value_name: "DECAY",
    }

    /// AdamW's weight decay.
    weight_decay: f64 {
        default: 0.0,
        bounds: ZeroTo(100.0),
        value_name: "FACTOR",
    }

    /// Clip each step's gradient to this norm.
    clip: f64 {
        default: 1.0,
        bounds: Positive,
        value_name: "NORM",
    }

    /// The number of questions in a step.
    batch: Option<usize> {
        default: None,
        when_unset: format!("{DEFAULT_BATCH}; {DEFAULT_LABEL_ROWS_BATCH} for label-rows"),
        bounds: OneTo(MAX_COUNT),
        value_name: "QUESTIONS",
    }

    /// Fill each step with whole rows up to this many tokens, instead of using --batch.
    batch_tokens: Option<usize> {
        default: None,
        bounds: OneTo(MAX_COUNT),
        value_name: "TOKENS",
    }

    /// The maximum number of tokens in a forward pass. A larger step is split into several passes,
    /// whose gradients are accumulated.
    pass_tokens: usize {
        default: 2048,
        bounds: OneTo(MAX_COUNT),
        value_name: "TOKENS",
    }

    /// Whether to recompute each layer in the backward pass, instead of keeping its activations.
    recompute: Option<bool> {
        default: None,
        when_unset: "true if the activations would take over 2 GiB, unless a GPU has room",
        value_name: "RECOMPUTE",
    }

    /// The number of passes over the data.
    epochs: Option<usize> {
        default: None,
        when_unset: format!("{DEFAULT_EPOCHS}; {DEFAULT_LABEL_ROWS_EPOCHS} for label-rows"),
        bounds: OneTo(MAX_EPOCHS),
        value_name: "EPOCHS",
    }

    // The next two are stored only if they are set, so that earlier runs keep their identity.
    /// The number of made-up questions that teach the labels before the first epoch. The record of
    /// each is the text of its right option.
    #[serde(skip_serializing_if = "Option::is_none")]
    lessons: Option<usize> {
        default: None,
        when_unset: "up to 480 for a base model; 0 for a decision model",
        bounds: ZeroTo(MAX_LESSONS),
        value_name: "COUNT",
    }

    /// Whether to order the rows so that any few steps have about the usual shares of labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    balance: Option<bool> {
        default: None,
        when_unset: "true for a base model; false for a decision model",
        value_name: "BALANCE",
    }

    /// Train on only this many questions, from the start of the file.
    max_questions: Option<usize> {
        default: None,
        bounds: OneTo(MAX_COUNT),
        value_name: "COUNT",
    }

    /// The seed of the adapter's initial weights and of all shuffling.
    seed: u64 {
        default: 0,
        value_name: "SEED",
    }

    /// The fraction of the rows that are read two-way (bidirectionally), from 0 to 1.
    two_way: f64 {
        default: 0.0,
        bounds: ZeroTo(1.0),
        value_name: "SHARE",
    }

    /// The fraction of each target's probability that is spread over all options.
    label_smoothing: f64 {
        default: 0.0,
        bounds: ZeroTo(0.9),
        value_name: "SHARE",
    }

    /// Shuffle a choice's options each time that the question is trained on.
    shuffle_options: bool {
        default: false,
    }

    /// Loss weights by question type, such as noul=2,score=0.5.
    type_weights: BTreeMap<QuestionType, f64> {
        default: BTreeMap::new(),
        bounds: Positive,
        value_name: "TYPE=WEIGHT",
    }

    /// Loss weights by the rows' family, such as billing=2.
    family_weights: BTreeMap<String, f64> {
        default: BTreeMap::new(),
        bounds: Positive,
        value_name: "FAMILY=WEIGHT",
    }

    /// The fraction of each epoch's rows that come from --replay.
    replay_share: Option<f64> {
        default: None,
        when_unset: TrainingSettings::DEFAULT_REPLAY_SHARE,
        bounds: ZeroTo(0.9),
        value_name: "SHARE",
    }

    /// The number of steps between validations.
    validate_every: Option<usize> {
        default: None,
        when_unset: "a fifth of the run",
        bounds: OneTo(MAX_COUNT),
        value_name: "STEPS",
    }

    /// Stop after this many validations in a row without improvement.
    patience: Option<usize> {
        default: None,
        bounds: OneTo(MAX_COUNT),
        value_name: "COUNT",
    }

    // This setting does not change the result, so it is not stored with those that identify a run.
    /// The time between checkpoints.
    #[serde(skip_serializing)]
    checkpoint_seconds: u64 {
        default: 120,
        value_name: "SECONDS",
    }
}

/// Describes one key of [`TrainingSettings`]. The command line builds a flag from it.
pub struct TrainingSettingDescription {
    /// The key in recipes. The setting's flag is the key with hyphens.
    pub key: &'static str,
    /// How the flag takes its value.
    pub syntax: SettingSyntax,
    /// What the flag's help calls the value. A switch has no value.
    pub value_name: Option<&'static str>,
    /// The flag's help, which is the doc comment of the setting.
    pub help: &'static str,
    /// The default, as the help shows it.
    pub default: Option<String>,
    /// Parses a text, and stores the value in this setting's field. The function does not check the
    /// bounds.
    pub set_from_text: fn(&mut TrainingSettings, &str) -> Result<(), SettingTextError>,
}

impl TrainingSettings {
    pub(crate) const DEFAULT_RANK: usize = 16;
    pub(crate) const DEFAULT_REPLAY_SHARE: f64 = 0.25;

    /// Fails on the first setting that is out of range or conflicts with another.
    pub fn validate(&self) -> Result<(), TrainingSettingsError> {
        self.check_bounds()?;
        if self.batch.is_some() && self.batch_tokens.is_some() {
            return Err(TrainingSettingsError::TwoBatchSizes);
        }
        if self.method != TrainingMethod::Lora && (self.rank.is_some() || self.alpha.is_some()) {
            return Err(TrainingSettingsError::RankWithoutLora);
        }
        if self.method == TrainingMethod::LabelRows && self.lessons.is_some_and(|count| count > 0) {
            return Err(TrainingSettingsError::LessonsForLabelRows);
        }
        Ok(())
    }

    /// The learning rate at the end of the warm-up.
    pub(crate) fn peak_learning_rate(&self, hidden_size: usize) -> f64 {
        let lora_default = default_lora_learning_rate(hidden_size);
        // Full fine-tuning changes every weight, and so takes smaller steps than LoRA. Training a
        // few rows of the head can take larger ones.
        self.learning_rate.unwrap_or(match self.method {
            TrainingMethod::Lora => lora_default,
            TrainingMethod::Full => lora_default / 5.0,
            TrainingMethod::LabelRows => lora_default * 4.0,
        })
    }

    /// The questions in a step.
    pub(crate) fn batch_size(&self) -> usize {
        self.batch.unwrap_or(match self.method {
            TrainingMethod::LabelRows => DEFAULT_LABEL_ROWS_BATCH,
            TrainingMethod::Lora | TrainingMethod::Full => DEFAULT_BATCH,
        })
    }

    /// The number of epochs.
    pub(crate) fn epoch_count(&self) -> usize {
        self.epochs.unwrap_or(match self.method {
            TrainingMethod::LabelRows => DEFAULT_LABEL_ROWS_EPOCHS,
            TrainingMethod::Lora | TrainingMethod::Full => DEFAULT_EPOCHS,
        })
    }

    /// The loss weight of a question of type `kind` in a row of `family`, before normalization.
    pub(crate) fn sample_weight(&self, family: Option<&str>, kind: QuestionType) -> f64 {
        let family_weight = family.and_then(|family| self.family_weights.get(family));
        let type_weight = self.type_weights.get(&kind);
        family_weight.unwrap_or(&1.0) * type_weight.unwrap_or(&1.0)
    }

    /// The schedule: the factor on the peak learning rate at `step`, which counts from 0. The rate
    /// does not fall during the first `lesson_steps` of the `total_steps`.
    pub(crate) fn learning_rate_factor(
        &self,
        step: usize,
        lesson_steps: usize,
        total_steps: usize,
    ) -> f64 {
        // The small addend keeps a product such as 0.29 × 100 from being rounded down to 28.
        let warm_up_steps = ((self.warm_up * total_steps as f64 + 1e-9) as usize).max(1);
        if step < warm_up_steps {
            return (step + 1) as f64 / warm_up_steps as f64;
        }
        let decay_start = warm_up_steps.max(lesson_steps);
        let remaining =
            (total_steps - step.max(decay_start)) as f64 / (total_steps - decay_start) as f64;
        match self.decay {
            LearningRateDecay::Linear => remaining,
            LearningRateDecay::Cosine => (1.0 - (PI * remaining).cos()) / 2.0,
            LearningRateDecay::Constant => 1.0,
        }
    }
}

fn default_lora_learning_rate(hidden_size: usize) -> f64 {
    (REFERENCE_LEARNING_RATE * REFERENCE_HIDDEN_SIZE / hidden_size as f64)
        .min(MAX_DEFAULT_LORA_LEARNING_RATE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_stays_at_its_peak_until_the_lessons_end() {
        let settings = TrainingSettings::default();
        assert_eq!(
            [0, 9, 39, 40, 120].map(|step| settings.learning_rate_factor(step, 40, 200)),
            [0.1, 1.0, 1.0, 1.0, 0.5]
        );
    }

    #[test]
    fn the_linear_schedule_rises_then_falls_without_reaching_zero() {
        // The default warm-up is 5% of the 200 steps, so steps 0 to 9. Step 105 is halfway through
        // the other 190.
        let settings = TrainingSettings::default();
        assert_eq!(
            [0, 9, 10, 105, 199].map(|step| settings.learning_rate_factor(step, 0, 200)),
            [0.1, 1.0, 1.0, 0.5, 1.0 / 190.0]
        );
    }

    #[test]
    fn a_run_of_one_step_uses_the_peak_learning_rate() {
        assert_eq!(
            TrainingSettings::default().learning_rate_factor(0, 0, 1),
            1.0
        );
    }

    #[test]
    fn the_cosine_schedule_starts_after_the_warm_up() {
        let settings = TrainingSettings {
            decay: LearningRateDecay::Cosine,
            warm_up: 0.1,
            ..TrainingSettings::default()
        };
        // The warm-up is steps 0 to 19. Steps 80 and 140 are one third and two thirds of the way
        // through the other 180.
        assert_eq!(
            [19, 20, 80, 140].map(|step| settings.learning_rate_factor(step, 0, 200) as f32),
            [1.0, 1.0, 0.75, 0.25]
        );
    }

    #[test]
    fn the_stored_form_keeps_its_keys_and_their_order() {
        let expected = concat!(
            r#"{"method":"lora","rank":null,"alpha":null,"learning_rate":null,"#,
            r#""warm_up":0.05,"decay":"linear","weight_decay":0.0,"clip":1.0,"batch":null,"#,
            r#""batch_tokens":null,"pass_tokens":2048,"recompute":null,"epochs":null,"#,
            r#""max_questions":null,"seed":0,"two_way":0.0,"label_smoothing":0.0,"#,
            r#""shuffle_options":false,"type_weights":{},"family_weights":{},"#,
            r#""replay_share":null,"validate_every":null,"patience":null}"#,
        );
        let stored = serde_json::json!(TrainingSettings::default()).to_string();
        assert_eq!(stored, expected);
    }

    #[test]
    fn the_default_settings_are_valid() {
        TrainingSettings::default().validate().unwrap();
    }

    #[test]
    fn a_value_outside_its_bounds_is_refused() {
        let settings = TrainingSettings {
            rank: Some(0),
            ..TrainingSettings::default()
        };
        let error = settings.validate().unwrap_err();
        assert_eq!(error.to_string(), "rank is 0; it must be from 1 to 1024");
    }
}
