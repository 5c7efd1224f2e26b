//! A flag for each key of a recipe's `[train]` table.

use fulmen_decision::QuestionType;
use fulmen_train::{Decay, Method, Settings};
use serde::de::DeserializeOwned;

#[derive(clap::Args)]
#[command(next_help_heading = "Training", allow_negative_numbers = true)]
pub struct Flags {
    /// lora, full or label-rows [default: lora]
    #[arg(long, value_parser = named::<Method>)]
    method: Option<Method>,
    /// LoRA's rank [default: 16]
    #[arg(long)]
    rank: Option<usize>,
    /// LoRA's alpha [default: twice the rank]
    #[arg(long)]
    alpha: Option<f32>,
    /// The peak learning rate [default: by the method and the model's width; for LoRA on the 4B, 1.1e-4]
    #[arg(long, value_name = "RATE")]
    learning_rate: Option<f64>,
    /// The share of the steps over which the rate rises [default: 0.05]
    #[arg(long, value_name = "SHARE")]
    warm_up: Option<f64>,
    /// How it then falls: linear, cosine or constant [default: linear]
    #[arg(long, value_parser = named::<Decay>)]
    decay: Option<Decay>,
    /// AdamW's weight decay [default: 0]
    #[arg(long, value_name = "FACTOR")]
    weight_decay: Option<f64>,
    /// The largest norm of a step's gradient [default: 1]
    #[arg(long, value_name = "NORM")]
    clip: Option<f64>,
    /// Questions in a step [default: 8; 64 for label-rows]
    #[arg(long, value_name = "QUESTIONS")]
    batch: Option<usize>,
    /// Fill each step with whole rows up to this many tokens instead
    #[arg(long, value_name = "TOKENS", conflicts_with = "batch")]
    batch_tokens: Option<usize>,
    /// A larger step is divided into passes, whose gradients add up [default: 2048]
    #[arg(long, value_name = "TOKENS")]
    pass_tokens: Option<usize>,
    /// Whether to run each layer again instead of keeping its activations [default: if they would take over 2 GiB]
    #[arg(long)]
    recompute: Option<bool>,
    /// Passes over the data [default: 1; 40 for label-rows]
    #[arg(long)]
    epochs: Option<usize>,
    /// Train on only the file's first questions
    #[arg(long, value_name = "COUNT")]
    max_questions: Option<usize>,
    /// Decides the adapter's start and every order [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// The share of the rows that are read two-way, from 0 to 1 [default: 0]
    #[arg(long, value_name = "SHARE")]
    two_way: Option<f64>,
    /// The share of each target that is spread over all options [default: 0]
    #[arg(long, value_name = "SHARE")]
    label_smoothing: Option<f64>,
    /// Put a choice's options in a new order each time
    #[arg(long)]
    shuffle_options: bool,
    /// Such as noul=2,score=0.5
    #[arg(long, value_name = "TYPE=WEIGHT", value_delimiter = ',', value_parser = weight::<QuestionType>)]
    type_weights: Vec<(QuestionType, f64)>,
    /// Such as billing=2
    #[arg(long, value_name = "FAMILY=WEIGHT", value_delimiter = ',', value_parser = weight::<String>)]
    family_weights: Vec<(String, f64)>,
    /// The share of each epoch's rows that come from --replay [default: 0.25]
    #[arg(long, value_name = "SHARE")]
    replay_share: Option<f64>,
    /// Steps between validations [default: a fifth of the run]
    #[arg(long, value_name = "STEPS")]
    validate_every: Option<usize>,
    /// Stop after this many validations in a row that are no better
    #[arg(long, value_name = "COUNT")]
    patience: Option<usize>,
    /// The time between checkpoints [default: 120]
    #[arg(long, value_name = "SECONDS")]
    checkpoint_seconds: Option<u64>,
}

fn named<T: DeserializeOwned>(name: &str) -> Result<T, String> {
    fulmen_formats::text::from_value(&name.into())
}

fn weight<T: DeserializeOwned>(text: &str) -> Result<(T, f64), String> {
    let (name, weight) = text
        .rsplit_once('=')
        .and_then(|(name, weight)| Some((name, weight.parse().ok()?)))
        .ok_or("use NAME=NUMBER")?;
    Ok((named(name).map_err(|error| error.to_string())?, weight))
}

impl Flags {
    /// The recipe's settings, where no flag was given.
    pub fn or(self, mut recipe: Settings) -> Settings {
        recipe.type_weights.extend(self.type_weights);
        recipe.family_weights.extend(self.family_weights);
        // A flag also sets aside the keys that it could not go with.
        let has_rank = self.method.is_none_or(|method| method == Method::Lora);
        Settings {
            method: self.method.unwrap_or(recipe.method),
            rank: self.rank.or(recipe.rank.filter(|_| has_rank)),
            alpha: self.alpha.or(recipe.alpha.filter(|_| has_rank)),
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
