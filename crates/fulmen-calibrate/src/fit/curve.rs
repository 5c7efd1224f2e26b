//! The negative log-likelihood (NLL) as a function of the temperature `T`, and its minimum.
//!
//! The NLL is smooth in `ln T`, so a polynomial through its values at a few Chebyshev nodes
//! represents the whole curve. The curve of a set of reads is the sum of their curves, so every
//! bootstrap resample and every fold can be fitted without evaluating the reads again.

use std::f64::consts::PI;
use std::sync::LazyLock;

use fulmen_data::{LogitScale, Read};
use fulmen_decision::{TEMPERATURE_RANGE, first_maximum};
use rayon::prelude::*;

use crate::bootstrap::Accumulate;

/// The number of Chebyshev nodes.
const NODES: usize = 48;

/// `ln T` at the Chebyshev nodes of the second kind, from the highest temperature to the lowest.
static LOG_TEMPERATURES: LazyLock<[f64; NODES]> = LazyLock::new(|| {
    let low = TEMPERATURE_RANGE.start().ln();
    let high = TEMPERATURE_RANGE.end().ln();
    std::array::from_fn(|node| {
        let angle = PI * node as f64 / (NODES - 1) as f64;
        (low + high + (high - low) * angle.cos()) / 2.0
    })
});

/// `T` at the same nodes.
static TEMPERATURES: LazyLock<[f64; NODES]> = LazyLock::new(|| LOG_TEMPERATURES.map(f64::exp));

/// The NLL of one read, `-sum_k y_k ln p_k`. The target `y` is the soft label if the read has one.
/// Several accepted options count as one, which has their summed probability.
pub fn nll(read: &Read, temperature: f64) -> f64 {
    let log_probabilities = read.log_probabilities(temperature);
    if !read.accepted.is_empty() {
        return -read.right_log_probability(&log_probabilities);
    }
    let log_likelihood: f64 = log_probabilities
        .iter()
        .enumerate()
        .map(|(option, log_probability)| read.target_probability(option) * log_probability)
        .sum();
    -log_likelihood
}

/// The mean NLL of `reads`, each at the temperature that `temperature_of` gives it.
pub fn mean_nll(reads: &[&Read], temperature_of: impl Fn(&Read) -> f64 + Sync) -> f64 {
    /// Fixed chunks are added in order, so the result does not depend on the number of threads.
    const CHUNK_READS: usize = 1024;

    let chunk_sums: Vec<f64> = reads
        .par_chunks(CHUNK_READS)
        .map(|chunk| {
            chunk
                .iter()
                .map(|read| nll(read, temperature_of(read)))
                .sum()
        })
        .collect();
    chunk_sums.iter().sum::<f64>() / reads.len() as f64
}

/// The NLL of some reads over the whole range of temperatures.
#[derive(Clone, Debug)]
pub struct NllCurve {
    /// The NLL at each of [`TEMPERATURES`].
    values: [f64; NODES],
}

impl Accumulate for NllCurve {
    fn accumulate(&mut self, other: &Self) {
        self.values.accumulate(&other.values);
    }
}

impl NllCurve {
    /// The curve of no reads.
    pub const ZERO: Self = Self {
        values: [0.0; NODES],
    };

    /// Adds a read's [`nll`] at each node.
    pub fn add_read(&mut self, read: &Read) {
        if read.scale == LogitScale::LevelOdds || !read.accepted.is_empty() {
            for (value, &temperature) in self.values.iter_mut().zip(TEMPERATURES.iter()) {
                *value += nll(read, temperature);
            }
            return;
        }

        // For a softmax over logits `z` with the maximum `m`, the NLL is
        //     sum_k y_k (m - z_k) / T + (sum_k y_k) * ln sum_k exp((z_k - m) / T),
        // and only the log-sum-exp has to be evaluated again at each node.
        let max_logit = read.logits[first_maximum(&read.logits)];
        let mut target_mass = 0.0;
        let mut target_margin = 0.0;
        for (option, logit) in read.logits.iter().enumerate() {
            let target = read.target_probability(option);
            target_mass += target;
            target_margin += target * (max_logit - logit);
        }
        for (value, &temperature) in self.values.iter_mut().zip(TEMPERATURES.iter()) {
            let inverse_temperature = temperature.recip();
            let sum_exp: f64 = read
                .logits
                .iter()
                .map(|logit| ((logit - max_logit) * inverse_temperature).exp())
                .sum();
            *value += target_margin * inverse_temperature + target_mass * sum_exp.ln();
        }
    }

    /// Turns the summed curve of `read_count` reads into their mean curve.
    pub fn mean(&self, read_count: usize) -> Self {
        Self {
            values: self.values.map(|sum| sum / read_count as f64),
        }
    }

    /// The NLL at `x = ln T`, by the barycentric formula
    /// `sum_j w_j f_j / (x - x_j)` over `sum_j w_j / (x - x_j)`.
    ///
    /// For Chebyshev nodes, `w_j = (-1)^j`, halved at the first and the last node.
    pub fn interpolate(&self, log_temperature: f64) -> f64 {
        let mut numerator = 0.0;
        let mut denominator = 0.0;
        for (index, (&value, &node)) in self.values.iter().zip(LOG_TEMPERATURES.iter()).enumerate()
        {
            if log_temperature == node {
                return value;
            }
            let is_endpoint = index == 0 || index == NODES - 1;
            let magnitude: f64 = if is_endpoint { 0.5 } else { 1.0 };
            let weight = if index % 2 == 0 {
                magnitude
            } else {
                -magnitude
            };
            let coefficient = weight / (log_temperature - node);
            numerator += coefficient * value;
            denominator += coefficient;
        }
        numerator / denominator
    }

    /// The temperature with the lowest NLL. It is exactly a bound of [`TEMPERATURE_RANGE`] if the
    /// curve falls all the way to that bound.
    pub fn best_temperature(&self) -> f64 {
        /// Two values that differ by less than this fraction of the first node's value are equal.
        const RELATIVE_TOLERANCE: f64 = 1e-12;
        /// The bisection stops at this width in `ln T`.
        const PRECISION: f64 = 1e-6;
        /// The step in `ln T` of the central difference that gives the sign of the slope.
        const SLOPE_STEP: f64 = 1e-5;

        let mut best_node = 0;
        for (node, &value) in self.values.iter().enumerate() {
            if value < self.values[best_node] {
                best_node = node;
            }
        }
        let tolerance = RELATIVE_TOLERANCE * self.values[0];
        let is_minimal = |node: usize| self.values[node] - self.values[best_node] <= tolerance;
        if is_minimal(0) {
            return *TEMPERATURE_RANGE.end();
        }
        if is_minimal(NODES - 1) {
            return *TEMPERATURE_RANGE.start();
        }

        // Bisect on the sign of the slope, between the two neighbours of the best node.
        let mut low = LOG_TEMPERATURES[best_node + 1];
        let mut high = LOG_TEMPERATURES[best_node - 1];
        while high - low > PRECISION {
            let middle = (low + high) / 2.0;
            if self.interpolate(middle + SLOPE_STEP) > self.interpolate(middle - SLOPE_STEP) {
                high = middle;
            } else {
                low = middle;
            }
        }
        low.exp()
    }
}

/// Removes the interpolation error from a curve's best temperature, by Newton's method in `ln T` on
/// the exact NLL of the reads. Both derivatives are central differences.
pub fn refine_temperature(reads: &[&Read], start: f64) -> f64 {
    const MAX_ITERATIONS: usize = 8;
    /// The step in `ln T` of the central differences.
    const STEP: f64 = 1e-3;
    /// A smaller update means that the method has converged.
    const MIN_UPDATE: f64 = 1e-6;
    /// A larger update is not trusted, as the start is already close to the minimum.
    const MAX_UPDATE: f64 = 0.1;

    let mut temperature = start;
    for _ in 0..MAX_ITERATIONS {
        let nll_at = |log_offset: f64| mean_nll(reads, |_| temperature * log_offset.exp());
        let below = nll_at(-STEP);
        let center = nll_at(0.0);
        let above = nll_at(STEP);
        let update = STEP * (below - above) / (2.0 * (below - 2.0 * center + above));
        let next = temperature * update.exp();
        if !(MIN_UPDATE..MAX_UPDATE).contains(&update.abs()) || !TEMPERATURE_RANGE.contains(&next) {
            break;
        }
        temperature = next;
    }
    temperature
}

#[cfg(test)]
mod tests {
    use fulmen_data::Gold;
    use fulmen_decision::QuestionType;

    use super::*;

    /// A read that is confidently wrong.
    fn wrong_read(option_count: usize, scale: LogitScale) -> Read {
        let mut logits: Vec<f64> = (0..option_count).map(|k| (k as f64).sin()).collect();
        logits[0] = 9.0;
        let gold = Gold::hard(1);
        let mut read = Read::new(
            String::new(),
            String::new(),
            QuestionType::Score,
            vec![String::new(); option_count],
            logits,
            gold,
        );
        read.scale = scale;
        read
    }

    #[test]
    fn the_interpolated_curve_matches_the_exact_nll() {
        for (option_count, scale, tolerance) in [
            (2, LogitScale::Logits, 1e-7),
            (5, LogitScale::Logits, 1e-6),
            (5, LogitScale::LevelOdds, 1e-6),
            (255, LogitScale::Logits, 1e-3),
        ] {
            let read = wrong_read(option_count, scale);
            let mut curve = NllCurve::ZERO;
            curve.add_read(&read);
            // `ln T` runs from -2.9 to 2.9, just inside the range of allowed temperatures.
            for tenths in -29..30 {
                let log_temperature = f64::from(tenths) / 10.0;
                let error = curve.interpolate(log_temperature) - nll(&read, log_temperature.exp());
                assert!(
                    error.abs() < tolerance,
                    "{option_count} options at ln T = {log_temperature}"
                );
            }
        }
    }
}
