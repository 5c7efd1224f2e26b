//! Estimates of JevBench v1.6's Intelligence and Calibration, as a third party's scorer computes them.

use fulmen_data::{Read, Tier};
use fulmen_decision::{Calibration, QuestionType};
use serde::Serialize;

use crate::metrics::{BINS, bin_of, probabilities, risk_curve};

/// Easy, standard, judge and hard.
const TIER_WEIGHTS: [f64; 4] = [0.1, 0.2, 0.3, 0.4];
/// A yes/no answer between these counts as wrong.
const NO_AND_YES: [f64; 2] = [0.2, 0.8];
const ERROR_BUDGET: f64 = 0.05;

/// For each tier: the count, the loss, the loss by chance, the ranked probability score, and each bin's gap.
const TIER_SUMS: usize = 4 + BINS;
pub const SUMS: usize = TIER_WEIGHTS.len() * TIER_SUMS;

/// How a set of answers would fare on the board.
#[derive(Clone, Debug, Serialize)]
pub struct Board {
    /// Accuracy beyond chance, from 0 to 100.
    pub intelligence: f64,
    /// From 0 to 100.
    pub calibration: f64,
    /// The largest share of the answers, taken from the surest, of which at most 5% are wrong.
    pub coverage_at_5_percent_error: f64,
}

impl Board {
    /// With the calibration's floor. `None` if no question has two options.
    pub(crate) fn estimate(reads: &[Read], calibration: &Calibration) -> Option<Self> {
        let answers = reads
            .iter()
            .filter(|read| read.options.len() > 1)
            .map(|read| {
                (
                    read,
                    probabilities(
                        read,
                        read.temperature(calibration),
                        calibration.for_mode(read.attention_mode).noul_floor,
                    ),
                )
            });
        let mut sums = [[0.0; SUMS]; 3];
        let curve = risk_curve(
            answers.inspect(|(read, shares)| add(&mut sums[read.kind as usize], read, shares)),
        );
        let coverage = curve
            .iter()
            .rfind(|[_, risk]| *risk <= ERROR_BUDGET)
            .map_or(0.0, |[coverage, _]| *coverage);
        Self::of_types(
            QuestionType::ALL
                .into_iter()
                .filter_map(|kind| axes(kind, &sums[kind as usize])),
            coverage,
        )
    }

    /// The types weigh the same.
    pub(crate) fn of_types(
        axes: impl Iterator<Item = [f64; 2]>,
        coverage_at_5_percent_error: f64,
    ) -> Option<Self> {
        let axes = Vec::from_iter(axes);
        let [intelligence, calibration] =
            [0, 1].map(|axis| axes.iter().map(|own| own[axis]).sum::<f64>() / axes.len() as f64);
        (!axes.is_empty()).then_some(Self {
            intelligence,
            calibration,
            coverage_at_5_percent_error,
        })
    }
}

/// Adds one answer to its type's sums.
pub fn add(sums: &mut [f64], read: &Read, shares: &[f64]) {
    let (sums, gold) = (
        &mut sums[read.tier.unwrap_or(Tier::Standard) as usize * TIER_SUMS..],
        read.gold,
    );
    let steps = shares.len() as f64 - 1.0;
    // The harness gives a tie to the label that sorts first.
    let by_rank = |&a: &usize, &b: &usize| {
        shares[b]
            .total_cmp(&shares[a])
            .then_with(|| read.options[a].cmp(&read.options[b]))
    };
    let top = (0..shares.len())
        .min_by(by_rank)
        .expect("a read has options");
    let binned = read.yes().unwrap_or(top);
    let (loss, by_chance) = match read.kind {
        QuestionType::Choice => (f64::from(top != gold), steps / (steps + 1.0)),
        QuestionType::Noul => {
            let is_right = if binned == gold {
                shares[binned] >= NO_AND_YES[1]
            } else {
                shares[binned] <= NO_AND_YES[0]
            };
            (f64::from(!is_right), 0.5)
        }
        QuestionType::Score => {
            let expected: f64 = shares
                .iter()
                .enumerate()
                .map(|(level, share)| level as f64 * share)
                .sum();
            let distances: usize = (0..shares.len()).map(|level| level.abs_diff(gold)).sum();
            let mut below = 0.0;
            for (level, share) in shares[..shares.len() - 1].iter().enumerate() {
                below += share;
                sums[3] += (below - f64::from(gold <= level)).powi(2) / steps;
            }
            (
                (expected - gold as f64).abs() / steps,
                distances as f64 / (steps + 1.0) / steps,
            )
        }
    };
    sums.iter_mut()
        .zip([1.0, loss, by_chance])
        .for_each(|(sum, value)| *sum += value);
    sums[4 + bin_of(shares[binned])] += f64::from(binned == gold) - shares[binned];
}

/// One type's Intelligence and Calibration, if it has any answer.
pub fn axes(kind: QuestionType, sums: &[f64]) -> Option<[f64; 2]> {
    let tiers = sums[..SUMS].as_chunks::<TIER_SUMS>().0;
    let present = || {
        tiers
            .iter()
            .zip(TIER_WEIGHTS)
            .filter(|(tier, _)| tier[0] > 0.0)
    };
    present().next()?;
    let competence: f64 = present()
        .map(|(tier, weight)| weight * (1.0 - tier[1] / tier[2]))
        .sum();
    let intelligence =
        100.0 * (competence / present().map(|(_, weight)| weight).sum::<f64>()).max(0.0);

    let hard = Tier::Hard as usize;
    let counted = if kind == QuestionType::Choice && tiers[hard][0] > 0.0 {
        &tiers[hard..]
    } else {
        tiers
    };
    let total = |at: usize| counted.iter().map(|tier| tier[at]).sum::<f64>();
    let ece = (4..TIER_SUMS).map(|at| total(at).abs()).sum::<f64>() / total(0);
    let by_ece = 100.0 * (1.0 - 2.0 * ece).max(0.0);
    Some([
        intelligence,
        if kind == QuestionType::Score {
            by_ece / 2.0 + 50.0 * (1.0 - total(3) / total(0))
        } else {
            by_ece
        },
    ])
}

#[cfg(test)]
mod tests {
    use fulmen_data::Gold;

    use super::*;

    #[test]
    fn the_published_vector_of_a_score() {
        let levels = Vec::from(["0", "1", "2", "3"].map(String::from));
        let read = Read::new(
            String::new(),
            String::new(),
            QuestionType::Score,
            levels,
            Vec::new(),
            Gold {
                option: 2,
                target: None,
            },
        );
        let mut sums = [0.0; SUMS];
        add(&mut sums, &read, &[0.1, 0.2, 0.6, 0.1]);
        let found = [
            sums[TIER_SUMS + 1],
            sums[TIER_SUMS + 2],
            sums[TIER_SUMS + 3],
            axes(read.kind, &sums).unwrap()[0],
        ];
        assert!(
            found
                .iter()
                .zip([0.1, 1.0 / 3.0, 0.036667, 70.0])
                .all(|(found, published)| (found - published).abs() < 1e-6),
            "{found:?}"
        );
    }
}
