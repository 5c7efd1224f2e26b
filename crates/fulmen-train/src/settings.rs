//! The `[train]` table of a recipe. docs/training.md explains each key.

use std::collections::BTreeMap;
use std::f64::consts::PI;

use fulmen_decision::QuestionType;
use serde::{Deserialize, Serialize};

const MAX_RANK: usize = 1024;
const MAX_EPOCHS: usize = 10_000;
const MAX_COUNT: usize = u32::MAX as usize;

/// What is trained.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// A side path on every linear layer.
    #[default]
    Lora,
    /// Every weight of the text model.
    Full,
    /// The head's rows of the label tokens.
    LabelRows,
}

/// How the rate falls to zero after the warm-up.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Decay {
    #[default]
    Linear,
    Cosine,
    Constant,
}

/// A value that is `None` depends on the method, the model or the data.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Settings {
    pub method: Method,
    pub rank: Option<usize>,
    pub alpha: Option<f32>,
    pub learning_rate: Option<f64>,
    pub warm_up: f64,
    pub decay: Decay,
    pub weight_decay: f64,
    pub clip: f64,
    pub batch: Option<usize>,
    pub batch_tokens: Option<usize>,
    pub pass_tokens: usize,
    pub recompute: Option<bool>,
    pub epochs: Option<usize>,
    pub max_questions: Option<usize>,
    pub seed: u64,
    pub two_way: f64,
    pub label_smoothing: f64,
    pub shuffle_options: bool,
    pub type_weights: BTreeMap<QuestionType, f64>,
    pub family_weights: BTreeMap<String, f64>,
    pub replay_share: Option<f64>,
    pub validate_every: Option<usize>,
    pub patience: Option<usize>,
    /// It changes no result, so it is no part of what identifies a run.
    #[serde(skip_serializing)]
    pub checkpoint_seconds: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            method: Method::Lora,
            rank: None,
            alpha: None,
            learning_rate: None,
            warm_up: 0.05,
            decay: Decay::Linear,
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

impl Settings {
    pub(crate) const USUAL_RANK: usize = 16;
    pub(crate) const USUAL_REPLAY_SHARE: f64 = 0.25;

    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<(), String> {
        let counts = [
            ("rank", self.rank, MAX_RANK),
            ("epochs", self.epochs, MAX_EPOCHS),
            ("batch", self.batch, MAX_COUNT),
            ("batch_tokens", self.batch_tokens, MAX_COUNT),
            ("pass_tokens", Some(self.pass_tokens), MAX_COUNT),
            ("max_questions", self.max_questions, MAX_COUNT),
            ("validate_every", self.validate_every, MAX_COUNT),
            ("patience", self.patience, MAX_COUNT),
        ];
        for (name, count, limit) in counts {
            if let Some(count) = count.filter(|count| !(1..=limit).contains(count)) {
                return Err(format!("{name} is {count}; it must be from 1 to {limit}"));
            }
        }
        let weights = self
            .type_weights
            .values()
            .chain(self.family_weights.values())
            .map(|&weight| ("a weight", Some(weight)));
        let positives = [
            ("alpha", self.alpha.map(f64::from)),
            ("learning_rate", self.learning_rate),
            ("clip", Some(self.clip)),
        ];
        for (name, value) in positives.into_iter().chain(weights) {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value > 0.0)) {
                return Err(format!("{name} is {value}; it must be above 0"));
            }
        }
        let bounded = [
            ("warm_up", self.warm_up, 1.0),
            ("weight_decay", self.weight_decay, 100.0),
            ("two_way", self.two_way, 1.0),
            ("label_smoothing", self.label_smoothing, 0.9),
            ("replay_share", self.replay_share.unwrap_or(0.0), 0.9),
        ];
        if let Some((name, value, limit)) = bounded
            .iter()
            .find(|(_, value, limit)| !(0.0..=*limit).contains(value))
        {
            return Err(format!("{name} is {value}; it must be from 0 to {limit}"));
        }
        if self.batch.is_some() && self.batch_tokens.is_some() {
            return Err("batch and batch_tokens both set the size of a step; give only one".into());
        }
        if self.method != Method::Lora && (self.rank.is_some() || self.alpha.is_some()) {
            return Err("rank and alpha are for the method lora; leave them out".into());
        }
        Ok(())
    }

    /// LoRA's default falls with the width, through the rates that suit SmolLM2-135M (5e-4) and a 4B (1e-4).
    pub(crate) fn peak_rate(&self, hidden_size: usize) -> f64 {
        let lora = (5e-4 * 576.0 / hidden_size as f64).min(1e-3);
        self.learning_rate.unwrap_or(match self.method {
            Method::Lora => lora,
            Method::Full => lora / 5.0,
            Method::LabelRows => lora * 4.0,
        })
    }

    /// A step of label rows costs next to nothing, so they take more and larger ones.
    pub(crate) fn step_questions(&self) -> usize {
        self.batch.unwrap_or(if self.method == Method::LabelRows {
            64
        } else {
            8
        })
    }

    pub(crate) fn epoch_count(&self) -> usize {
        self.epochs.unwrap_or(if self.method == Method::LabelRows {
            40
        } else {
            1
        })
    }

    /// The share of the peak rate at a step, counted from 0.
    pub(crate) fn rate_factor(&self, step: usize, steps: usize) -> f64 {
        let warm_up = ((self.warm_up * steps as f64 + 1e-9) as usize).max(1);
        if step < warm_up {
            return (step + 1) as f64 / warm_up as f64;
        }
        let left = (steps - step) as f64 / (steps - warm_up) as f64;
        match self.decay {
            Decay::Linear => left,
            Decay::Cosine => (1.0 - (PI * left).cos()) / 2.0,
            Decay::Constant => 1.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_then_falls_and_is_never_zero() {
        let usual = Settings::default();
        assert_eq!(
            [0, 9, 10, 105, 199].map(|step| usual.rate_factor(step, 200)),
            [0.1, 1.0, 1.0, 0.5, 1.0 / 190.0]
        );
        assert_eq!(usual.rate_factor(0, 1), 1.0);
        let cosine = Settings {
            decay: Decay::Cosine,
            warm_up: 0.1,
            ..usual
        };
        assert_eq!(
            [19, 20, 80, 140].map(|step| cosine.rate_factor(step, 200) as f32),
            [1.0, 1.0, 0.75, 0.25]
        );
    }
}
