//! The training flags. There is one for each key of a recipe's `[train]` table.

use anyhow::{Context, Result, anyhow};
use fulmen_decision::QuestionType;
use fulmen_train::{LearningRateDecay, TrainingMethod, TrainingSettings};
use serde::de::DeserializeOwned;

/// The training settings that were given on the command line.
#[derive(clap::Args)]
#[command(next_help_heading = "Training", allow_negative_numbers = true)]
pub struct Flags {
    /// What is trained: lora, full or label-rows [default: lora]
    #[arg(long, value_parser = parse_name::<TrainingMethod>)]
    method: Option<TrainingMethod>,
    /// LoRA's rank [default: 16]
    #[arg(long)]
    rank: Option<usize>,
    /// LoRA's alpha [default: twice the rank]
    #[arg(long)]
    alpha: Option<f32>,
    /// The peak learning rate [default: depends on the method and the model's width; 1.1e-4 for
    /// LoRA on the 4B model]
    #[arg(long, value_name = "RATE")]
    learning_rate: Option<f64>,
    /// The fraction of the steps over which the learning rate rises to its peak [default: 0.05]
    #[arg(long, value_name = "SHARE")]
    warm_up: Option<f64>,
    /// How the learning rate falls after the warm-up: linear, cosine or constant [default: linear]
    #[arg(long, value_parser = parse_name::<LearningRateDecay>)]
    decay: Option<LearningRateDecay>,
    /// AdamW's weight decay [default: 0]
    #[arg(long, value_name = "FACTOR")]
    weight_decay: Option<f64>,
    /// Clip each step's gradient to this norm [default: 1]
    #[arg(long, value_name = "NORM")]
    clip: Option<f64>,
    /// The number of questions in a step [default: 8; 64 for label-rows]
    #[arg(long, value_name = "QUESTIONS")]
    batch: Option<usize>,
    /// Fill each step with whole rows up to this many tokens, instead of using --batch
    #[arg(long, value_name = "TOKENS", conflicts_with = "batch")]
    batch_tokens: Option<usize>,
    /// The maximum number of tokens in a forward pass. A larger step is split into several passes,
    /// whose gradients are accumulated [default: 2048]
    #[arg(long, value_name = "TOKENS")]
    pass_tokens: Option<usize>,
    /// Whether to recompute each layer in the backward pass, instead of keeping its activations
    /// [default: true if the activations would take over 2 GiB]
    #[arg(long)]
    recompute: Option<bool>,
    /// The number of passes over the data [default: 1; 40 for label-rows]
    #[arg(long)]
    epochs: Option<usize>,
    /// Train on only this many questions, from the start of the file
    #[arg(long, value_name = "COUNT")]
    max_questions: Option<usize>,
    /// The seed of the adapter's initial weights and of all shuffling [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// The fraction of the rows that are read two-way (bidirectionally), from 0 to 1 [default: 0]
    #[arg(long, value_name = "SHARE")]
    two_way: Option<f64>,
    /// The fraction of each target's probability that is spread over all options [default: 0]
    #[arg(long, value_name = "SHARE")]
    label_smoothing: Option<f64>,
    /// Shuffle a choice's options each time that the question is trained on
    #[arg(long)]
    shuffle_options: bool,
    /// Weights by question type, such as noul=2,score=0.5
    #[arg(
        long,
        value_name = "TYPE=WEIGHT",
        value_delimiter = ',',
        value_parser = parse_weight::<QuestionType>
    )]
    type_weights: Vec<(QuestionType, f64)>,
    /// Weights by the rows' family, such as billing=2
    #[arg(
        long,
        value_name = "FAMILY=WEIGHT",
        value_delimiter = ',',
        value_parser = parse_weight::<String>
    )]
    family_weights: Vec<(String, f64)>,
    /// The fraction of each epoch's rows that come from --replay [default: 0.25]
    #[arg(long, value_name = "SHARE")]
    replay_share: Option<f64>,
    /// The number of steps between validations [default: a fifth of the run]
    #[arg(long, value_name = "STEPS")]
    validate_every: Option<usize>,
    /// Stop after this many validations in a row without improvement
    #[arg(long, value_name = "COUNT")]
    patience: Option<usize>,
    /// The time between checkpoints [default: 120]
    #[arg(long, value_name = "SECONDS")]
    checkpoint_seconds: Option<u64>,
}

/// Parses a name in the same way as the recipe's parser does.
fn parse_name<T: DeserializeOwned>(name: &str) -> Result<T> {
    fulmen_formats::text::from_value(&name.into()).map_err(|error| anyhow!(error))
}

/// Parses `NAME=NUMBER` into the name and its weight.
fn parse_weight<T: DeserializeOwned>(text: &str) -> Result<(T, f64)> {
    const USAGE: &str = "use NAME=NUMBER";

    let (name, number) = text.rsplit_once('=').context(USAGE)?;
    let weight: f64 = number.parse().ok().context(USAGE)?;
    Ok((parse_name(name)?, weight))
}

impl Flags {
    /// Returns the recipe's settings, with each flag that was given in place of the recipe's value.
    pub fn apply_to(self, mut recipe: TrainingSettings) -> TrainingSettings {
        recipe.type_weights.extend(self.type_weights);
        recipe.family_weights.extend(self.family_weights);
        // A flag also clears the recipe's keys that conflict with it. A method other than LoRA
        // clears `rank` and `alpha`, and `batch` and `batch_tokens` clear each other.
        let keeps_lora_keys = self
            .method
            .is_none_or(|method| method == TrainingMethod::Lora);
        TrainingSettings {
            method: self.method.unwrap_or(recipe.method),
            rank: self.rank.or(recipe.rank.filter(|_| keeps_lora_keys)),
            alpha: self.alpha.or(recipe.alpha.filter(|_| keeps_lora_keys)),
            learning_rate: self.learning_rate.or(recipe.learning_rate),
            warm_up: self.warm_up.unwrap_or(recipe.warm_up),
            decay: self.decay.unwrap_or(recipe.decay),
            weight_decay: self.weight_decay.unwrap_or(recipe.weight_decay),
            clip: self.clip.unwrap_or(recipe.clip),
            batch: self
                .batch
                .or(recipe.batch.filter(|_| self.batch_tokens.is_none())),
            batch_tokens: self
                .batch_tokens
                .or(recipe.batch_tokens.filter(|_| self.batch.is_none())),
            pass_tokens: self.pass_tokens.unwrap_or(recipe.pass_tokens),
            recompute: self.recompute.or(recipe.recompute),
            epochs: self.epochs.or(recipe.epochs),
            max_questions: self.max_questions.or(recipe.max_questions),
            seed: self.seed.unwrap_or(recipe.seed),
            two_way: self.two_way.unwrap_or(recipe.two_way),
            label_smoothing: self.label_smoothing.unwrap_or(recipe.label_smoothing),
            shuffle_options: self.shuffle_options || recipe.shuffle_options,
            replay_share: self.replay_share.or(recipe.replay_share),
            validate_every: self.validate_every.or(recipe.validate_every),
            patience: self.patience.or(recipe.patience),
            checkpoint_seconds: self.checkpoint_seconds.unwrap_or(recipe.checkpoint_seconds),
            ..recipe
        }
    }
}
