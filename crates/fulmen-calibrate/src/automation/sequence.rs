//! Learn then Test (Angelopoulos et al., 2021): finds the lowest threshold above which answers are
//! accurate enough, so that the chance of choosing a threshold that is not is at most 5%.
//!
//! Thresholds of a fixed grid are tested from high to low, each by an exact binomial test, and the
//! search stops at the first failure. Only one false threshold can then ever be tested first, so
//! the tests need no correction for their number.
//!
//! The highest thresholds have few answers above them, where a single error fails the test and ends
//! the search. The search therefore starts where the model's own probabilities expect the clearest
//! pass. That choice does not look at the labels.

use statrs::distribution::{Beta, Binomial, ContinuousCDF, DiscreteCDF};

use super::trials::Trial;

/// The chance that a promise may be false.
const SIGNIFICANCE: f64 = 0.05;

/// The answers at or above one threshold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selection {
    pub threshold: f64,
    pub count: usize,
    pub wrong: usize,
    /// The number of errors that the answers' own probabilities expect.
    expected_wrong: f64,
}

impl Selection {
    /// The fraction of the answers that are right.
    pub fn accuracy(&self) -> f64 {
        1.0 - self.wrong as f64 / self.count as f64
    }

    /// The one-sided 95% lower bound of the accuracy, by Clopper and Pearson. Some answer must be
    /// right.
    pub fn accuracy_low(&self) -> f64 {
        let right = self.count - self.wrong;
        Beta::new(right as f64, self.wrong as f64 + 1.0)
            .expect("both counts are positive")
            .inverse_cdf(SIGNIFICANCE)
    }
}

/// The thresholds, from high to low: steps of 0.05 in log-odds from 16 to -6, and then 0.
fn grid() -> impl Iterator<Item = f64> {
    let log_odds = (-120..=320).rev().map(|step| f64::from(step) / 20.0);
    log_odds
        .map(|log_odds| 1.0 / (1.0 + (-log_odds).exp()))
        .chain([0.0])
}

/// Whether `wrong` errors among `count` answers are too few for an error rate of `max_error`.
fn passes(wrong: usize, count: usize, max_error: f64) -> bool {
    let errors = Binomial::new(max_error, count as u64).expect("the error rate is a probability");
    errors.cdf(wrong as u64) <= SIGNIFICANCE
}

/// The fewest answers that can pass the test, which takes that all of them are right.
pub fn min_answers(accuracy: f64) -> usize {
    (SIGNIFICANCE.ln() / accuracy.ln()).ceil() as usize
}

/// Independent answers, counted at each threshold of the grid.
pub struct ThresholdSearch {
    /// From the highest threshold down. Thresholds that no answer reaches are left out.
    pub selections: Vec<Selection>,
    /// The number of answers.
    pub count: usize,
}

impl ThresholdSearch {
    pub fn new(mut trials: Vec<Trial>) -> Self {
        trials.sort_by(|left, right| right.confidence.total_cmp(&left.confidence));
        let mut surest_first = trials.iter().peekable();
        let mut selection = Selection::default();
        let mut selections = Vec::new();
        for threshold in grid() {
            selection.threshold = threshold;
            while let Some(trial) = surest_first.next_if(|trial| trial.confidence >= threshold) {
                selection.count += 1;
                selection.wrong += usize::from(trial.is_wrong);
                selection.expected_wrong += 1.0 - trial.confidence;
            }
            if selection.count > 0 {
                selections.push(selection);
            }
        }
        Self {
            selections,
            count: trials.len(),
        }
    }

    /// The fraction of all answers that `selection` has.
    pub fn coverage(&self, selection: &Selection) -> f64 {
        selection.count as f64 / self.count as f64
    }

    /// The lowest threshold that the test proves to have `accuracy`, if there is one.
    pub fn lowest_threshold(&self, accuracy: f64) -> Option<Selection> {
        let max_error = 1.0 - accuracy;
        // This is the z-score of the expected errors, up to a constant factor.
        let expected_margin = |selection: &Selection| {
            let count = selection.count as f64;
            (max_error * count - selection.expected_wrong) / count.sqrt()
        };
        let (start, _) = self
            .selections
            .iter()
            .enumerate()
            .filter(|(_, selection)| selection.count >= min_answers(accuracy))
            .max_by(|(_, left), (_, right)| {
                expected_margin(left).total_cmp(&expected_margin(right))
            })?;
        let passed = self.selections[start..]
            .iter()
            .take_while(|selection| passes(selection.wrong, selection.count, max_error));
        passed.last().copied()
    }

    /// About how many answers like these it would take to prove some threshold, given that these
    /// proved none. Returns `None` if the answers above every threshold are wrong too often.
    pub fn answers_needed(&self, accuracy: f64) -> Option<usize> {
        /// No estimate goes beyond this many answers above a threshold.
        const MAX_ANSWERS: usize = 1_000_000;

        if self.count == 0 {
            return Some(min_answers(accuracy));
        }
        let needed_at = |selection: &Selection| {
            let mut count = min_answers(accuracy);
            while count <= MAX_ANSWERS {
                let wrong = (count * selection.wrong).div_ceil(selection.count);
                if passes(wrong, count, 1.0 - accuracy) {
                    return Some((count * self.count).div_ceil(selection.count));
                }
                count += count.div_ceil(20);
            }
            None
        };
        let promising = self
            .selections
            .iter()
            .filter(|one| one.accuracy() > accuracy);
        let fewest = promising.filter_map(needed_at).min()?;
        // A threshold that would pass by itself, but that the search did not reach, is a near miss.
        Some(if fewest > self.count {
            fewest
        } else {
            2 * self.count
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::super::trials::one_per_group;
    use super::*;

    const ACCURACY: f64 = 0.95;
    const SETS: u64 = 500;

    /// A model whose answer at rank `u`, which is uniform from 0 for the surest to 1, claims the
    /// error rate `slope * u^3`. Its true error rate is higher by `noise`.
    #[derive(Clone, Copy, Debug)]
    struct Simulation {
        slope: f64,
        noise: f64,
        groups: u64,
        /// The reads of one group are nearly as sure, and one draw decides whether they are right.
        reads_per_group: u64,
    }

    impl Simulation {
        /// The true coverage of the threshold that the search finds on one set.
        fn coverage(self, seed: u64) -> f64 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let mut trials = Vec::new();
            for group in 0..self.groups {
                let group_rank: f64 = rng.random();
                let draw: f64 = rng.random();
                for _ in 0..self.reads_per_group {
                    let offset: f64 = rng.random_range(0.0..0.01);
                    let rank = (group_rank + offset).fract();
                    let claimed_error = self.slope * rank.powi(3);
                    trials.push(Trial {
                        group,
                        content: rng.random(),
                        confidence: 1.0 - claimed_error,
                        is_wrong: draw < claimed_error + self.noise,
                    });
                }
            }
            let search = ThresholdSearch::new(one_per_group(trials));
            search.lowest_threshold(ACCURACY).map_or(0.0, |found| {
                ((1.0 - found.threshold) / self.slope).cbrt().min(1.0)
            })
        }

        /// The mean error up to the coverage `c` is `slope * c^3 / 4 + noise`.
        fn best_coverage(self) -> f64 {
            (4.0 * (1.0 - ACCURACY - self.noise).max(0.0) / self.slope).cbrt()
        }
    }

    const PLAIN: Simulation = Simulation {
        slope: 0.5,
        noise: 0.0,
        groups: 1000,
        reads_per_group: 1,
    };

    #[test]
    fn a_promise_is_broken_in_at_most_5_percent_of_the_sets() {
        let simulations = [
            PLAIN,
            Simulation {
                groups: 200,
                ..PLAIN
            },
            Simulation {
                groups: 300,
                reads_per_group: 5,
                ..PLAIN
            },
            Simulation {
                noise: 0.02,
                ..PLAIN
            },
            // No threshold holds here, although the model claims otherwise.
            Simulation {
                noise: 0.051,
                ..PLAIN
            },
        ];
        for simulation in simulations {
            let is_broken = |seed: &u64| simulation.coverage(*seed) > simulation.best_coverage();
            let broken = (0..SETS).filter(is_broken).count();
            println!("{simulation:?}: broken in {broken} of {SETS}");
            // 5% are 25 sets, with a standard deviation of 4.9.
            assert!(broken <= 35, "{simulation:?}: {broken}");
        }
    }

    #[test]
    fn a_thousand_rows_automate_four_fifths_of_the_most_that_is_possible() {
        let total: f64 = (0..SETS).map(|seed| PLAIN.coverage(seed)).sum();
        let share_of_best = total / SETS as f64 / PLAIN.best_coverage();
        println!("{share_of_best:.3} of the best coverage");
        assert!(share_of_best >= 0.8, "{share_of_best}");
    }

    fn search_of_equally_sure(count: usize, wrong: usize) -> ThresholdSearch {
        let trial = |index: usize| Trial {
            group: index as u64,
            content: index as u64,
            confidence: 0.99,
            is_wrong: index < wrong,
        };
        ThresholdSearch::new((0..count).map(trial).collect())
    }

    #[test]
    fn the_test_and_its_bound_equal_scipys() {
        let fixture = include_str!("../../../../tests/fixtures/calibration/questions.json");
        let fixture: serde_json::Value = serde_json::from_str(fixture).unwrap();
        let cases: Vec<(usize, usize, bool, f64)> =
            serde_json::from_value(fixture["binomial"].clone()).unwrap();
        assert!(!cases.is_empty());
        for (count, wrong, holds, accuracy_low) in cases {
            let search = search_of_equally_sure(count, wrong);
            let found = search.lowest_threshold(ACCURACY);
            assert_eq!(found.is_some(), holds, "{wrong} of {count}");
            let bound = search.selections[0].accuracy_low();
            assert!((bound - accuracy_low).abs() < 1e-6, "{wrong} of {count}");
        }
    }

    #[test]
    fn too_few_answers_are_told_from_too_many_errors() {
        // 0.95^59 is the first power below 0.05.
        assert_eq!(
            search_of_equally_sure(30, 0).answers_needed(ACCURACY),
            Some(59)
        );
        assert_eq!(
            search_of_equally_sure(300, 30).answers_needed(ACCURACY),
            None
        );
    }
}
