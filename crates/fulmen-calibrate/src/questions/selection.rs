//! Decides by cross-validation whether one question gets a temperature and biases of its own.

use fulmen_data::Read;
use fulmen_decision::{MAX_BIAS, QuestionKey};
use rayon::prelude::*;
use serde::Serialize;

use super::optimum::{FreeValues, LabelledLogits, Scaling, minimize};
use crate::bootstrap::FOLDS;
use crate::groups::ReadGroups;

/// Where every answer is right and sure, the slightest change can be a clear but useless gain.
const MIN_GAIN: f64 = 1e-3;

/// The fits that are tried, from the one with the fewest values to the one with the most.
const CANDIDATES: [FreeValues; 3] = [
    FreeValues {
        temperature: true,
        biases: false,
    },
    FreeValues {
        temperature: false,
        biases: true,
    },
    FreeValues {
        temperature: true,
        biases: true,
    },
];

/// Mean scores on reads that were not fitted, against soft labels where the reads have them.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct HeldOutScores {
    /// The fraction of the answers that are right.
    pub accuracy: f64,
    /// The mean negative log-likelihood.
    pub nll: f64,
}

/// Values for a question, with their scores on reads that did not fit them.
#[derive(Clone)]
pub struct ScoredScaling {
    pub scaling: Scaling,
    /// Which of the values were fitted on the question's reads.
    pub fitted: FreeValues,
    pub scores: HeldOutScores,
    /// The held-out NLL of each read.
    nlls: Vec<f64>,
}

/// The reads of one question, with the group and the fold of each.
pub struct QuestionSample {
    reads: Vec<LabelledLogits>,
    groups: ReadGroups,
    folds: Vec<usize>,
}

impl QuestionSample {
    /// Puts the options of each read into the order of `question`'s.
    pub fn new(question: &QuestionKey, reads: &[&Read]) -> Self {
        let in_sorted_order = |read: &&Read| {
            let mut logits = vec![0.0; question.options.len()];
            let mut targets = logits.clone();
            let label_total: f64 = (0..logits.len())
                .map(|option| read.target_probability(option))
                .sum();
            for (option, key) in read.options.iter().enumerate() {
                let position = question.position(key).expect("the read has these options");
                logits[position] = read.logits[option];
                targets[position] = read.target_probability(option) / label_total;
            }
            LabelledLogits { logits, targets }
        };
        let groups = ReadGroups::new(reads);
        Self {
            reads: reads.iter().map(in_sorted_order).collect(),
            folds: groups.folds().collect(),
            groups,
        }
    }

    /// The number of independent groups among the reads.
    pub fn group_count(&self) -> usize {
        self.groups.count
    }

    /// Scores values that were not fitted to this question.
    pub fn score(&self, scaling: Scaling) -> ScoredScaling {
        let nothing = FreeValues {
            temperature: false,
            biases: false,
        };
        let by_fold = vec![scaling.clone(); FOLDS];
        self.score_by_fold(scaling, nothing, &by_fold)
    }

    /// Starts from the values of the question's type, and takes each candidate that beats the best
    /// before it.
    pub fn best_fit(&self, of_type: &ScoredScaling) -> ScoredScaling {
        let mut best = of_type.clone();
        for free in CANDIDATES {
            if let Some(candidate) = self.cross_validate(&of_type.scaling, free)
                && self.beats(&candidate, &best)
            {
                best = candidate;
            }
        }
        best
    }

    /// Whether the held-out NLL of `challenger` is lower by more than the standard error, and by
    /// enough to matter.
    pub fn beats(&self, challenger: &ScoredScaling, holder: &ScoredScaling) -> bool {
        let gains = self.groups.sum_by_cluster(0.0, |index, gain: &mut f64| {
            *gain += holder.nlls[index] - challenger.nlls[index];
        });
        let mean_gain = holder.scores.nll - challenger.scores.nll;
        mean_gain > MIN_GAIN && gains.exceeds_standard_error()
    }

    /// Fits the `free` values, or returns `None` if they have no usable optimum.
    fn cross_validate(&self, start: &Scaling, free: FreeValues) -> Option<ScoredScaling> {
        /// A mean NLL below this means that the fit has made every answer certain.
        const MIN_NLL: f64 = 1e-6;

        let all = Vec::from_iter(&self.reads);
        let scaling = minimize(&all, start, free);
        // Where no answer is wrong, a lower temperature is always better, and none is the best.
        let nll: f64 = all.iter().map(|read| scaling.nll(read)).sum();
        let is_certain = scaling.is_sharpest() || nll < MIN_NLL * all.len() as f64;
        let has_valid_biases = scaling.biases.iter().all(|bias| bias.abs() <= MAX_BIAS);
        if (free.temperature && is_certain) || !has_valid_biases {
            return None;
        }

        let fit_without = |held_out: usize| {
            let training = self.reads.iter().zip(&self.folds);
            let training = training.filter(|(_, fold)| **fold != held_out);
            minimize(
                &Vec::from_iter(training.map(|(read, _)| read)),
                &scaling,
                free,
            )
        };
        let by_fold: Vec<Scaling> = (0..FOLDS).into_par_iter().map(fit_without).collect();
        Some(self.score_by_fold(scaling, free, &by_fold))
    }

    /// Scores each read with its fold's entry of `by_fold`.
    fn score_by_fold(
        &self,
        scaling: Scaling,
        fitted: FreeValues,
        by_fold: &[Scaling],
    ) -> ScoredScaling {
        let mut nlls = Vec::with_capacity(self.reads.len());
        let mut right = 0.0;
        for (read, &fold) in self.reads.iter().zip(&self.folds) {
            nlls.push(by_fold[fold].nll(read));
            right += by_fold[fold].accuracy(read);
        }
        let count = nlls.len() as f64;
        ScoredScaling {
            scaling,
            fitted,
            scores: HeldOutScores {
                accuracy: right / count,
                nll: nlls.iter().sum::<f64>() / count,
            },
            nlls,
        }
    }
}
