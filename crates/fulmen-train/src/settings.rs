use serde::{Deserialize, Serialize};

const MAX_RANK: usize = 1024;
const MAX_EPOCHS: usize = 10_000;

/// The `[train]` table of a recipe.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The rank of each side path. `None` is 16, or that of the adapter being continued.
    pub rank: Option<usize>,
    /// Side paths are scaled by this over the rank. `None` is twice the rank, or the continued adapter's.
    pub alpha: Option<f32>,
    /// The peak learning rate. `None` chooses one from the model's width.
    pub learning_rate: Option<f64>,
    /// Questions in a step.
    pub batch: usize,
    /// Passes over the data.
    pub epochs: usize,
    /// Train on this many of the file's first questions.
    pub max_questions: Option<usize>,
    /// Decides the adapter's start and the order of the rows.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rank: None,
            alpha: None,
            learning_rate: None,
            batch: 8,
            epochs: 1,
            max_questions: None,
            seed: 0,
        }
    }
}

impl Settings {
    pub(crate) const USUAL_RANK: usize = 16;

    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<(), String> {
        let counts = [
            ("rank", self.rank, MAX_RANK),
            ("epochs", Some(self.epochs), MAX_EPOCHS),
            ("batch", Some(self.batch), u32::MAX as usize),
            ("max_questions", self.max_questions, u32::MAX as usize),
        ];
        for (name, count, limit) in counts {
            if let Some(count) = count.filter(|count| !(1..=limit).contains(count)) {
                return Err(format!("{name} is {count}; it must be from 1 to {limit}"));
            }
        }
        for (name, value) in [("alpha", self.alpha.map(f64::from)), ("learning_rate", self.learning_rate)] {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value > 0.0)) {
                return Err(format!("{name} is {value}; it must be above 0"));
            }
        }
        Ok(())
    }

    /// The default falls with the width, through the rates that suit SmolLM2-135M (5e-4) and a 4B (1e-4).
    pub(crate) fn peak_rate(&self, hidden_size: usize) -> f64 {
        self.learning_rate.unwrap_or((5e-4 * 576.0 / hidden_size as f64).min(1e-3))
    }
}

/// The share of the peak rate at a step: a linear rise over the first 5%, then a linear fall to zero.
pub(crate) fn rate_factor(step: usize, steps: usize) -> f64 {
    let warm_up = (steps / 20).max(1);
    if step < warm_up {
        (step + 1) as f64 / warm_up as f64
    } else {
        (steps - step) as f64 / (steps - warm_up) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::rate_factor;

    #[test]
    fn the_rate_rises_then_falls_and_is_never_zero() {
        assert_eq!(
            [0, 9, 10, 105, 199].map(|step| rate_factor(step, 200)),
            [0.1, 1.0, 1.0, 0.5, 1.0 / 190.0]
        );
        assert_eq!(rate_factor(0, 1), 1.0);
    }
}
