//! Estimates of the two axes of the JevBench v1.6 leaderboard, Intelligence and Calibration, by the
//! formulas of a third party's scorer.
//!
//! Each question type is scored by itself, and the types are then averaged with equal weights.
//!
//! *The board* is that leaderboard. Intelligence is accuracy beyond chance, and Calibration is how
//! well the probabilities match the outcomes. A *tier* is one of JevBench's four levels of
//! difficulty.

use std::collections::BTreeMap;

use fulmen_data::{Read, Tier};
use fulmen_decision::{Calibration, QuestionType};
use serde::Serialize;

use crate::automation::{Trial, tested_coverage};
use crate::bootstrap::Accumulate;
use crate::groups::own_group_hash;
use crate::metrics::{BINS, Prediction, ScaledRead, bin_index, risk_coverage_curve};

const TIERS: usize = 4;
/// The weight of each [`Tier`] in Intelligence: easy, standard, judge and hard.
const TIER_WEIGHTS: [f64; TIERS] = [0.1, 0.2, 0.3, 0.4];
/// A probability of yes up to this value counts as the answer no.
const NO_THRESHOLD: f64 = 0.2;
/// A probability of yes from this value counts as the answer yes. Between the two thresholds, an
/// answer is always wrong.
const YES_THRESHOLD: f64 = 0.8;
/// The error rate at which coverage is reported. *Coverage* is the fraction of the answers that are
/// accepted, from the most confident down.
pub const MAX_RISK: f64 = 0.05;

/// How a set of answers would score on the leaderboard.
#[derive(Clone, Debug, Serialize)]
pub struct BoardEstimate {
    /// Accuracy beyond chance, from 0 to 100.
    pub intelligence: f64,
    /// How well the probabilities match the outcomes, from 0 to 100.
    pub calibration: f64,
    /// How many of the answers could be accepted.
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// The largest fraction of the answers, most confident first, of which at most 5% are wrong.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Coverage {
    /// The fraction for which an exact test shows that with 95% confidence, so that it also holds
    /// for new rows.
    #[serde(rename = "tested_coverage")]
    pub tested: f64,
    /// The fraction on these rows, at the cut that is best in hindsight. Other tools report this.
    #[serde(rename = "coverage_at_5_percent_error")]
    pub in_hindsight: f64,
}

/// What is kept of a stream of reads for a [`BoardEstimate`].
#[derive(Default)]
pub struct BoardTally {
    sums_by_type: BTreeMap<QuestionType, BoardSums>,
    predictions: Vec<Prediction>,
    trials: Vec<Trial>,
}

impl BoardTally {
    /// Scores a biased read as it would be served, with the calibration's yes/no floor.
    pub fn add(&mut self, read: &Read, calibration: &Calibration) {
        if read.options.len() < 2 {
            return;
        }
        let in_force = read.calibration_in_force(calibration);
        let floor = in_force.for_mode(read.attention_mode).noul_floor;
        let answer = ScaledRead::new(read, calibration);
        let probabilities = answer.served_probabilities(floor);
        self.trials
            .push(Trial::new(read, answer.temperature, own_group_hash(read)));
        let sums = self.sums_by_type.entry(read.kind).or_default();
        sums.add_answer(read, &probabilities);
        self.predictions.push(Prediction::new(read, &probabilities));
    }

    /// Returns `None` if no question has more than one option.
    pub fn estimate(self) -> Option<BoardEstimate> {
        let in_hindsight = risk_coverage_curve(self.predictions)
            .iter()
            .rfind(|point| point.risk <= MAX_RISK)
            .map_or(0.0, |point| point.coverage);
        let coverage = Coverage {
            tested: tested_coverage(self.trials, 1.0 - MAX_RISK),
            in_hindsight,
        };
        let axes_by_type: Vec<BoardAxes> = QuestionType::ALL
            .into_iter()
            .filter_map(|kind| self.sums_by_type.get(&kind)?.axes(kind))
            .collect();
        BoardEstimate::mean_of_types(&axes_by_type, coverage)
    }
}

impl BoardEstimate {
    /// Averages the axes of the question types. Returns `None` if there are none.
    pub(crate) fn mean_of_types(axes_by_type: &[BoardAxes], coverage: Coverage) -> Option<Self> {
        if axes_by_type.is_empty() {
            return None;
        }
        let type_count = axes_by_type.len() as f64;
        let intelligence: f64 = axes_by_type.iter().map(|axes| axes.intelligence).sum();
        let calibration: f64 = axes_by_type.iter().map(|axes| axes.calibration).sum();
        Some(Self {
            intelligence: intelligence / type_count,
            calibration: calibration / type_count,
            coverage,
        })
    }
}

/// The leaderboard's two scores for one question type, each from 0 to 100.
pub struct BoardAxes {
    pub intelligence: f64,
    pub calibration: f64,
}

/// Sums over the answers of one question type in one tier.
#[derive(Clone, Default)]
struct TierSums {
    /// The number of questions.
    count: f64,
    /// How many of those got no answer. They are wrong in Intelligence, and have no probabilities
    /// for Calibration.
    refused: f64,
    /// The error of the answers: 0 or 1 each, or for a score the normalized distance between the
    /// expected level and the right level.
    loss: f64,
    /// The loss that a uniformly random guess has on average.
    chance_loss: f64,
    /// The ranked probability score, for score questions only.
    ranked_probability_score: f64,
    /// For each bin of probability, the sum of `outcome - probability`.
    calibration_gaps: [f64; BINS],
}

impl Accumulate for TierSums {
    fn accumulate(&mut self, other: &Self) {
        self.count += other.count;
        self.refused += other.refused;
        self.loss += other.loss;
        self.chance_loss += other.chance_loss;
        self.ranked_probability_score += other.ranked_probability_score;
        self.calibration_gaps.accumulate(&other.calibration_gaps);
    }
}

impl TierSums {
    fn answered(&self) -> f64 {
        self.count - self.refused
    }

    fn add_choice(&mut self, read: &Read, probabilities: &[f64]) {
        let predicted = predicted_option(read, probabilities);
        self.loss += f64::from(!read.accepts(predicted));
        self.add_calibration_gap(probabilities[predicted], read.accepts(predicted));
    }

    /// A yes/no answer is binned by its probability of yes, and not by its confidence.
    fn add_yes_no(&mut self, yes_probability: f64, label_is_yes: bool) {
        let is_right = if label_is_yes {
            yes_probability >= YES_THRESHOLD
        } else {
            yes_probability <= NO_THRESHOLD
        };
        self.loss += f64::from(!is_right);
        self.add_calibration_gap(yes_probability, label_is_yes);
    }

    /// With `K` levels, the loss is `|E[level] - gold| / (K - 1)`, and the ranked probability score
    /// is `sum_k (P(level <= k) - [gold <= k])^2 / (K - 1)`.
    fn add_score(&mut self, read: &Read, probabilities: &[f64]) {
        let level_count = probabilities.len();
        let max_distance = level_count as f64 - 1.0;

        let expected_level: f64 = probabilities
            .iter()
            .enumerate()
            .map(|(level, probability)| level as f64 * probability)
            .sum();
        self.loss += (expected_level - read.gold as f64).abs() / max_distance;

        let mut cumulative: f64 = 0.0;
        for (level, probability) in probabilities[..level_count - 1].iter().enumerate() {
            cumulative += probability;
            let error = cumulative - f64::from(read.gold <= level);
            self.ranked_probability_score += error.powi(2) / max_distance;
        }

        let predicted = predicted_option(read, probabilities);
        self.add_calibration_gap(probabilities[predicted], predicted == read.gold);
    }

    fn add_calibration_gap(&mut self, probability: f64, outcome: bool) {
        self.calibration_gaps[bin_index(probability)] += f64::from(outcome) - probability;
    }
}

/// The loss that a uniformly random guess has on average, against the one right option.
fn chance_loss(read: &Read) -> f64 {
    let option_count = read.options.len() as f64;
    if read.kind != QuestionType::Score {
        return (option_count - 1.0) / option_count;
    }
    let total_distance: usize = (0..read.options.len())
        .map(|level| level.abs_diff(read.gold))
        .sum();
    total_distance as f64 / option_count / (option_count - 1.0)
}

/// The most probable option. JevBench's harness gives a tie to the key that sorts first.
fn predicted_option(read: &Read, probabilities: &[f64]) -> usize {
    (0..probabilities.len())
        .min_by(|&left, &right| {
            probabilities[right]
                .total_cmp(&probabilities[left])
                .then_with(|| read.options[left].cmp(&read.options[right]))
        })
        .expect("a read has options")
}

/// Sums over the answers of one question type, from which its [`BoardAxes`] are computed.
#[derive(Clone, Default)]
pub struct BoardSums {
    /// Indexed by [`Tier`].
    tiers: [TierSums; TIERS],
}

impl Accumulate for BoardSums {
    fn accumulate(&mut self, other: &Self) {
        self.tiers.accumulate(&other.tiers);
    }
}

impl BoardSums {
    /// Adds one answer. A read without a tier counts as standard.
    pub fn add_answer(&mut self, read: &Read, probabilities: &[f64]) {
        let tier = &mut self.tiers[read.tier.unwrap_or(Tier::Standard) as usize];
        tier.count += 1.0;
        tier.chance_loss += chance_loss(read);
        if read.is_refused() {
            tier.refused += 1.0;
            tier.loss += 1.0;
            return;
        }
        match read.kind {
            QuestionType::Choice => tier.add_choice(read, probabilities),
            QuestionType::Noul => {
                let yes = read.yes_index().expect("the question is yes/no");
                tier.add_yes_no(probabilities[yes], yes == read.gold);
            }
            QuestionType::Score => tier.add_score(read, probabilities),
        }
    }

    /// The axes of answers of the type `kind`, or `None` if no answer was added.
    pub fn axes(&self, kind: QuestionType) -> Option<BoardAxes> {
        let has_answers = self.tiers.iter().any(|tier| tier.count > 0.0);
        has_answers.then(|| BoardAxes {
            intelligence: self.intelligence(),
            calibration: self.calibration(kind),
        })
    }

    /// `100 * max(0, skill)`, where `skill` is the weighted mean of `1 - loss / chance_loss` over
    /// the tiers that have answers.
    fn intelligence(&self) -> f64 {
        let mut weighted_skill: f64 = 0.0;
        let mut total_weight: f64 = 0.0;
        for (tier, weight) in self.tiers.iter().zip(TIER_WEIGHTS) {
            if tier.count > 0.0 {
                weighted_skill += weight * (1.0 - tier.loss / tier.chance_loss);
                total_weight += weight;
            }
        }
        100.0 * (weighted_skill / total_weight).max(0.0)
    }

    /// `100 * max(0, 1 - 2 * ECE)`. For score questions, that is averaged with `100 * (1 - RPS)`,
    /// where RPS is the mean ranked probability score.
    fn calibration(&self, kind: QuestionType) -> f64 {
        // Choice questions are judged on the hard tier alone, if it has any answers.
        let hard_tier = &self.tiers[Tier::Hard as usize];
        let mut pooled = TierSums::default();
        if kind == QuestionType::Choice && hard_tier.answered() > 0.0 {
            pooled.accumulate(hard_tier);
        } else {
            for tier in &self.tiers {
                pooled.accumulate(tier);
            }
        }

        if pooled.answered() == 0.0 {
            return 0.0;
        }

        let total_gap: f64 = pooled.calibration_gaps.iter().map(|gap| gap.abs()).sum();
        let ece = total_gap / pooled.answered();
        let ece_score = 100.0 * (1.0 - 2.0 * ece).max(0.0);
        if kind == QuestionType::Score {
            let mean_rps = pooled.ranked_probability_score / pooled.answered();
            ece_score / 2.0 + 50.0 * (1.0 - mean_rps)
        } else {
            ece_score
        }
    }
}

#[cfg(test)]
mod tests {
    use fulmen_data::Gold;

    use super::*;

    #[track_caller]
    fn assert_close(found: f64, published: f64) {
        assert!((found - published).abs() < 1e-6, "{found} != {published}");
    }

    #[test]
    fn a_score_question_matches_the_published_test_vector() {
        let levels = (0..4).map(|level| level.to_string()).collect();
        let gold = Gold::hard(2);
        let read = Read::new(
            String::new(),
            String::new(),
            QuestionType::Score,
            levels,
            Vec::new(),
            gold,
        );
        let mut sums = BoardSums::default();
        sums.add_answer(&read, &[0.1, 0.2, 0.6, 0.1]);

        let tier = &sums.tiers[Tier::Standard as usize];
        // The expected level is 1.7, which is 0.3 from the right one. A random guess is 1 away on
        // average. Both are divided by the largest distance, 3.
        assert_close(tier.loss, 0.1);
        assert_close(tier.chance_loss, 1.0 / 3.0);
        assert_close(tier.ranked_probability_score, 0.036667);
        assert_close(sums.axes(read.kind).unwrap().intelligence, 70.0);
    }
}
