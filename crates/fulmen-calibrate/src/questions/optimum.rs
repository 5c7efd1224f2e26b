//! The best temperature and biases of one question, by Newton's method.
//!
//! With the inverse temperature `beta`, the biases `b`, and the logits `z` and label `y` of each
//! read, the objective is `sum of -y . log_softmax(beta z + b)` plus `|b|^2 / 2`. It is convex. The
//! second term is a standard normal prior, which shrinks the bias of a rare option towards 0.

use fulmen_decision::{TEMPERATURE_RANGE, first_maximum, log_softmax};

const MIN_INVERSE_TEMPERATURE: f64 = 1.0 / *TEMPERATURE_RANGE.end();
const MAX_INVERSE_TEMPERATURE: f64 = 1.0 / *TEMPERATURE_RANGE.start();
/// An inverse temperature that is this close to a bound is at that bound.
const BOUND_TOLERANCE: f64 = 1e-9;

/// One read, with its options in the same order as all the others.
pub struct LabelledLogits {
    pub logits: Vec<f64>,
    /// The label's probability for each option. They sum to 1.
    pub targets: Vec<f64>,
}

/// Which values a fit may change.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct FreeValues {
    pub temperature: bool,
    pub biases: bool,
}

/// A question's temperature and biases.
#[derive(Clone, Debug)]
pub struct Scaling {
    pub temperature: f64,
    pub biases: Vec<f64>,
}

impl Scaling {
    fn log_probabilities(&self, read: &LabelledLogits) -> Vec<f64> {
        let pairs = read.logits.iter().zip(&self.biases);
        let scaled = Vec::from_iter(pairs.map(|(logit, bias)| logit / self.temperature + bias));
        log_softmax(&scaled, 1.0)
    }

    /// The NLL of one read.
    pub fn nll(&self, read: &LabelledLogits) -> f64 {
        -dot(&read.targets, &self.log_probabilities(read))
    }

    /// The share of the read's label that is on the most probable option.
    pub fn accuracy(&self, read: &LabelledLogits) -> f64 {
        read.targets[first_maximum(&self.log_probabilities(read))]
    }

    /// Whether the temperature is the lowest that is allowed.
    pub fn is_sharpest(&self) -> bool {
        self.temperature.recip() > MAX_INVERSE_TEMPERATURE - BOUND_TOLERANCE
    }

    fn is_flattest(&self) -> bool {
        self.temperature.recip() < MIN_INVERSE_TEMPERATURE + BOUND_TOLERANCE
    }

    fn objective(&self, reads: &[&LabelledLogits]) -> f64 {
        let nll: f64 = reads.iter().map(|read| self.nll(read)).sum();
        nll + dot(&self.biases, &self.biases) / 2.0
    }

    /// Goes `length` times `step` from here. A step has `beta` first, and then any biases.
    fn moved(&self, step: &[f64], length: f64) -> Self {
        let mut moved = self.clone();
        // A temperature that is not free must keep its exact bits.
        if step[0] != 0.0 {
            let inverse_temperature = self.temperature.recip() + length * step[0];
            moved.temperature = inverse_temperature
                .recip()
                .clamp(*TEMPERATURE_RANGE.start(), *TEMPERATURE_RANGE.end());
        }
        for (bias, change) in moved.biases.iter_mut().zip(&step[1..]) {
            *bias += length * change;
        }
        moved
    }

    /// The largest fraction of `step`, up to 1, that keeps the temperature in its range.
    fn room_for(&self, step: &[f64]) -> f64 {
        let inverse_temperature = self.temperature.recip();
        let wanted = inverse_temperature + step[0];
        let allowed = wanted.clamp(MIN_INVERSE_TEMPERATURE, MAX_INVERSE_TEMPERATURE);
        if step[0] == 0.0 || allowed == wanted {
            1.0
        } else {
            (allowed - inverse_temperature) / step[0]
        }
    }
}

/// Minimizes the objective over the `free` values. The others stay as they are in `start`.
pub fn minimize(reads: &[&LabelledLogits], start: &Scaling, free: FreeValues) -> Scaling {
    const MAX_ITERATIONS: usize = 100;
    const MAX_HALVINGS: usize = 40;
    /// The last step is the one that promises less than this gain for each read.
    const TOLERANCE: f64 = 1e-10;
    /// A step must bring this fraction of the gain that the gradient promises (Armijo's rule).
    const SUFFICIENT_GAIN: f64 = 1e-4;

    let mut current = start.clone();
    let mut objective = current.objective(reads);
    for _ in 0..MAX_ITERATIONS {
        let derivatives = Derivatives::new(reads, &current, free.biases);
        let mut step = derivatives.newton_step(free.temperature);
        if (step[0] > 0.0 && current.is_sharpest()) || (step[0] < 0.0 && current.is_flattest()) {
            step = derivatives.newton_step(false);
        }
        let mut length = current.room_for(&step);
        let promised_gain = -dot(&derivatives.gradient, &step);
        if promised_gain < TOLERANCE * reads.len() as f64 {
            return current.moved(&step, length);
        }

        let mut improved = None;
        for _ in 0..MAX_HALVINGS {
            let candidate = current.moved(&step, length);
            let candidate_objective = candidate.objective(reads);
            if candidate_objective <= objective - SUFFICIENT_GAIN * length * promised_gain {
                objective = candidate_objective;
                improved = Some(candidate);
                break;
            }
            length /= 2.0;
        }
        match improved {
            Some(candidate) => current = candidate,
            None => break,
        }
    }
    current
}

/// The objective's derivatives by `beta`, and then by each bias if the biases are free.
struct Derivatives {
    gradient: Vec<f64>,
    hessian: Vec<Vec<f64>>,
}

impl Derivatives {
    fn new(reads: &[&LabelledLogits], at: &Scaling, has_free_biases: bool) -> Self {
        /// Keeps the Hessian invertible when no probability depends on the temperature.
        const RIDGE: f64 = 1e-9;

        let bias_count = if has_free_biases { at.biases.len() } else { 0 };
        let mut gradient = vec![0.0; 1 + bias_count];
        let mut hessian = vec![gradient.clone(); 1 + bias_count];
        hessian[0][0] = RIDGE;
        for (option, bias) in at.biases.iter().take(bias_count).enumerate() {
            gradient[1 + option] = *bias;
            hessian[1 + option][1 + option] = 1.0;
        }

        for read in reads {
            let probabilities =
                Vec::from_iter(at.log_probabilities(read).into_iter().map(f64::exp));
            let mean_logit = dot(&probabilities, &read.logits);
            for (option, &probability) in probabilities.iter().enumerate() {
                let error = probability - read.targets[option];
                let centered_logit = read.logits[option] - mean_logit;
                gradient[0] += error * centered_logit;
                hessian[0][0] += probability * centered_logit.powi(2);
                if !has_free_biases {
                    continue;
                }
                gradient[1 + option] += error;
                hessian[0][1 + option] += probability * centered_logit;
                let row = &mut hessian[1 + option];
                row[0] += probability * centered_logit;
                row[1 + option] += probability;
                for (entry, other) in row[1..].iter_mut().zip(&probabilities) {
                    *entry -= probability * other;
                }
            }
        }
        Self { gradient, hessian }
    }

    /// Solves `hessian . step = -gradient` by Gaussian elimination. The Hessian is positive
    /// definite, so no rows need to be exchanged.
    fn newton_step(&self, moves_temperature: bool) -> Vec<f64> {
        let size = self.gradient.len();
        let first = usize::from(!moves_temperature);
        // Each row ends with its right-hand side.
        let mut rows = self.hessian.clone();
        for (row, slope) in rows.iter_mut().zip(&self.gradient) {
            row.push(-slope);
        }
        for pivot in first..size {
            let (above, below) = rows.split_at_mut(pivot + 1);
            let pivot_row = &above[pivot];
            for row in below {
                let factor = row[pivot] / pivot_row[pivot];
                for (entry, subtrahend) in row[pivot..].iter_mut().zip(&pivot_row[pivot..]) {
                    *entry -= factor * subtrahend;
                }
            }
        }
        let mut step = vec![0.0; size];
        for (index, row) in rows.iter().enumerate().skip(first).rev() {
            let known = dot(&row[index + 1..size], &step[index + 1..]);
            step[index] = (row[size] - known) / row[index];
        }
        step
    }
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter()
        .zip(right)
        .map(|(left, right)| left * right)
        .sum()
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    /// A case of `tests/oracles/make_questions.py`.
    #[derive(Deserialize)]
    struct Case {
        logits: Vec<Vec<f64>>,
        targets: Vec<Vec<f64>>,
        optima: Vec<Optimum>,
    }

    #[derive(Deserialize)]
    struct Optimum {
        free_temperature: bool,
        free_biases: bool,
        temperature: f64,
        biases: Vec<f64>,
    }

    #[test]
    fn temperatures_and_biases_equal_scipys_optimum() {
        let fixture = include_str!("../../../../tests/fixtures/calibration/questions.json");
        let mut fixture: serde_json::Value = serde_json::from_str(fixture).unwrap();
        let cases: Vec<Case> = serde_json::from_value(fixture["fits"].take()).unwrap();
        assert_eq!(cases.len(), 4);
        for case in cases {
            let start = Scaling {
                temperature: 1.0,
                biases: vec![0.0; case.logits[0].len()],
            };
            let pairs = case.logits.into_iter().zip(case.targets);
            let reads =
                Vec::from_iter(pairs.map(|(logits, targets)| LabelledLogits { logits, targets }));
            for want in case.optima {
                let free = FreeValues {
                    temperature: want.free_temperature,
                    biases: want.free_biases,
                };
                let got = minimize(&Vec::from_iter(&reads), &start, free);
                assert!(
                    (got.temperature / want.temperature - 1.0).abs() < 1e-5,
                    "{got:?}"
                );
                for (bias, wanted) in got.biases.iter().zip(&want.biases) {
                    assert!((bias - wanted).abs() < 1e-5, "{got:?}");
                }
            }
        }
    }
}
