//! Small numerical helpers that several metrics share.

use fulmen_decision::softmax;

/// The arithmetic mean, or `None` if there are no values.
pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut count = 0.0;
    let mut sum = 0.0;
    for value in values {
        count += 1.0;
        sum += value;
    }
    (count > 0.0).then(|| sum / count)
}

/// The `q`-quantile of non-empty sorted values. Like NumPy's default, it interpolates linearly
/// between the two nearest ranks.
pub fn quantile(sorted: &[f64], q: f64) -> f64 {
    let rank = q * (sorted.len() - 1) as f64;
    let below = sorted[rank.floor() as usize];
    let above = sorted[rank.ceil() as usize];
    below + rank.fract() * (above - below)
}

/// The largest change in any option's probability between two sets of logits:
/// `max_k |softmax(before / T)_k - softmax(after / T)_k|`.
pub fn max_probability_change(before: &[f64], after: &[f64], temperature: f64) -> f64 {
    let before = softmax(before, temperature);
    let after = softmax(after, temperature);
    largest_difference(&before, &after)
}

/// `max_k |before_k - after_k|`.
pub fn largest_difference(before: &[f64], after: &[f64]) -> f64 {
    before
        .iter()
        .zip(after)
        .map(|(before, after)| (before - after).abs())
        .fold(0.0, f64::max)
}
