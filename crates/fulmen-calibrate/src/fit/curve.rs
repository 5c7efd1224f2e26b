//! The NLL as a function of the temperature.
//!
//! It is smooth in the temperature's log, so its values at Chebyshev nodes stand for the whole curve. Curves add
//! as their values do, which lets every resample and fold be fitted without another look at the reads.

use std::f64::consts::PI;
use std::sync::LazyLock;

use fulmen_data::{Read, Scale};
use fulmen_decision::{TEMPERATURE_RANGE, first_maximum};
use rayon::prelude::*;

pub const NODES: usize = 48;

/// From the hottest to the coldest.
static LOG_TEMPERATURES: LazyLock<[f64; NODES]> = LazyLock::new(|| {
    let (low, high) = (TEMPERATURE_RANGE.start().ln(), TEMPERATURE_RANGE.end().ln());
    std::array::from_fn(|at| {
        (low + high + (high - low) * (PI * at as f64 / (NODES - 1) as f64).cos()) / 2.0
    })
});
static TEMPERATURES: LazyLock<[f64; NODES]> = LazyLock::new(|| LOG_TEMPERATURES.map(f64::exp));

/// A read's NLL, against its soft label if it has one.
pub fn loss(read: &Read, temperature: f64) -> f64 {
    -read
        .log_probabilities(temperature)
        .iter()
        .enumerate()
        .map(|(at, log)| read.share(at) * log)
        .sum::<f64>()
}

/// Adds a read's [`loss`] at each node.
pub fn add(values: &mut [f64], read: &Read) {
    let largest = read.logits[first_maximum(&read.logits)];
    let (mass, shortfall) =
        read.logits
            .iter()
            .enumerate()
            .fold((0.0, 0.0), |(mass, gap), (at, logit)| {
                (
                    mass + read.share(at),
                    gap + read.share(at) * (largest - logit),
                )
            });
    for (value, &temperature) in values.iter_mut().zip(&*TEMPERATURES) {
        let inverse = temperature.recip();
        *value += match read.scale {
            Scale::LevelOdds => loss(read, temperature),
            _ => {
                shortfall * inverse
                    + mass
                        * read
                            .logits
                            .iter()
                            .map(|logit| ((logit - largest) * inverse).exp())
                            .sum::<f64>()
                            .ln()
            }
        };
    }
}

/// The curve through `values`, by barycentric interpolation.
pub fn at(values: &[f64], log_temperature: f64) -> f64 {
    let (mut sum, mut weights) = (0.0, 0.0);
    for (index, (value, node)) in values.iter().zip(&*LOG_TEMPERATURES).enumerate() {
        if log_temperature == *node {
            return *value;
        }
        let size = if index == 0 || index == NODES - 1 {
            0.5
        } else {
            1.0
        };
        let weight = if index % 2 == 0 { size } else { -size } / (log_temperature - node);
        sum += weight * value;
        weights += weight;
    }
    sum / weights
}

/// The temperature at the curve's lowest point. It is exactly a bound if the curve falls all the way there.
pub fn minimum(values: &[f64]) -> f64 {
    let lowest = (0..NODES).fold(0, |best, index| {
        if values[index] < values[best] {
            index
        } else {
            best
        }
    });
    let is_lowest = |value: f64| value - values[lowest] <= 1e-12 * values[0];
    if is_lowest(values[0]) {
        return *TEMPERATURE_RANGE.end();
    }
    if is_lowest(values[NODES - 1]) {
        return *TEMPERATURE_RANGE.start();
    }
    let (mut low, mut high) = (LOG_TEMPERATURES[lowest + 1], LOG_TEMPERATURES[lowest - 1]);
    while high - low > 1e-6 {
        let middle = (low + high) / 2.0;
        *(if at(values, middle + 1e-5) > at(values, middle - 1e-5) {
            &mut high
        } else {
            &mut low
        }) = middle;
    }
    low.exp()
}

/// The mean loss. It does not depend on the number of threads.
pub fn mean_loss(reads: &[&Read], temperature: impl Fn(&Read) -> f64 + Sync) -> f64 {
    let sums: Vec<f64> = reads
        .par_chunks(1024)
        .map(|reads| reads.iter().map(|read| loss(read, temperature(read))).sum())
        .collect();
    sums.iter().sum::<f64>() / reads.len() as f64
}

/// Improves the curve's minimum by Newton's steps on the reads themselves.
pub fn polish(reads: &[&Read], start: f64) -> f64 {
    const STEP: f64 = 1e-3;

    let mut best = start;
    for _ in 0..8 {
        let [below, here, above] =
            [-STEP, 0.0, STEP].map(|offset| mean_loss(reads, |_| best * offset.exp()));
        let change = STEP * (below - above) / (2.0 * (below - 2.0 * here + above));
        let next = best * change.exp();
        if !(1e-6..0.1).contains(&change.abs()) || !TEMPERATURE_RANGE.contains(&next) {
            break;
        }
        best = next;
    }
    best
}

#[cfg(test)]
mod tests {
    use fulmen_data::Gold;
    use fulmen_decision::QuestionType;

    use super::*;

    #[test]
    fn the_interpolated_curve_is_the_plain_loss() {
        for (count, scale, limit) in [
            (2, Scale::Logits, 1e-7),
            (5, Scale::Logits, 1e-6),
            (5, Scale::LevelOdds, 1e-6),
            (255, Scale::Logits, 1e-3),
        ] {
            let logits =
                Vec::from_iter((0..count).map(|at| if at == 0 { 9.0 } else { (at as f64).sin() }));
            let read = Read::new(
                String::new(),
                String::new(),
                QuestionType::Score,
                vec![String::new(); count],
                logits,
                Gold {
                    option: 1,
                    target: None,
                },
            );
            let (read, mut values) = (Read { scale, ..read }, [0.0; NODES]);
            add(&mut values, &read);
            for log in (-29..30).map(|tenth| f64::from(tenth) / 10.0) {
                assert!(
                    (at(&values, log) - loss(&read, log.exp())).abs() < limit,
                    "{count} options at {log}"
                );
            }
        }
    }
}
