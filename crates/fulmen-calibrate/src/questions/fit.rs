//! The fit of one recurring question, and the verdict on it.

use std::collections::{BTreeMap, BTreeSet};

use fulmen_data::{LogitScale, Read};
use fulmen_decision::{
    AttentionMode, Calibration, LogitCalibrator, QuestionKey, QuestionType, QuestionValues,
    Temperatures,
};
use serde::Serialize;

use super::optimum::Scaling;
use super::selection::{HeldOutScores, QuestionSample};
use super::{MIN_RECURRENCES, RecurringQuestion};
use crate::fit::{FitOptions, FitVerdict};
use crate::groups::MIN_GROUPS;

/// A fit that only gives advice uses about this many reads at most.
const MAX_ADVICE_READS: usize = 2000;

/// The fit of one recurring question in one attention mode.
#[derive(Clone, Debug, Serialize)]
pub struct QuestionFit {
    /// The question's id.
    pub question: String,
    /// The question's type.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The keys of the question's options, sorted.
    pub options: Vec<String>,
    /// The attention mode of the reads.
    pub attention_mode: AttentionMode,
    /// The number of reads that were fitted.
    pub count: usize,
    /// The temperature that the question has without this fit.
    pub previous: f64,
    /// The question's own temperature if that wins out of fold, and else its type's.
    pub temperature: f64,
    /// Whether `temperature` is the question's own.
    pub own_temperature: bool,
    /// The bias of each option if the biases win out of fold, and else none.
    pub biases: BTreeMap<String, f64>,
    /// The scores without this fit.
    pub before: HeldOutScores,
    /// The scores with this fit, out of fold.
    pub after: HeldOutScores,
    /// Whether the fit should replace what the question has.
    pub verdict: FitVerdict,
    /// Whether the fit was not asked for, so that it changes nothing whatever its verdict is.
    #[serde(rename = "advice")]
    pub is_advice: bool,
    /// Whether the type's new temperature is clearly worse for this question than its old one, and
    /// no values of its own protect the question from that.
    pub harmed_by_type: bool,
    /// The names of a score's levels, if they are known.
    #[serde(skip)]
    levels: Vec<String>,
}

impl QuestionFit {
    /// Whether the fit goes into the calibration.
    pub fn is_adopted(&self) -> bool {
        self.verdict == FitVerdict::Refit && !self.is_advice
    }

    /// Replaces the question's own values in `calibration` by this fit's, if it has any.
    pub(super) fn adopt(&self, calibration: &mut Calibration) {
        let question = QuestionKey::new(&self.question, self.kind, &self.options);
        let questions = &mut calibration.for_mode_mut(self.attention_mode).questions;
        questions.retain(|own| own.question != question);
        if self.own_temperature || !self.biases.is_empty() {
            questions.push(QuestionValues {
                question,
                temperature: self.temperature,
                biases: self.biases.clone(),
                levels: self.levels.clone(),
            });
        }
        questions.sort_by(|left, right| left.question.cmp(&right.question));
    }
}

/// Fits a question, unless too few of its reads can be used. `shipped` is the model's calibration,
/// and `refitted` the same with the types' new temperatures.
pub(super) fn fit_question(
    question: &RecurringQuestion,
    shipped: &Calibration,
    refitted: &Calibration,
    options: FitOptions,
) -> Option<QuestionFit> {
    let key = &question.key;
    let temperatures = refitted.for_mode(question.attention_mode);
    let own = temperatures.of_question(key);
    let replaces_biases = replaces_biases(question, refitted, options);
    let is_asked_for = options.per_question || replaces_biases;

    let mut usable = Vec::from_iter(question.reads.iter().filter(|one| is_usable(one.read)));
    if !is_asked_for {
        let stride = usable.len().div_ceil(MAX_ADVICE_READS).max(1) as u64;
        usable.retain(|one| one.group.is_multiple_of(stride));
    } else if options.automate.is_some() {
        usable.retain(|one| one.fits_biases());
    }
    let reads = Vec::from_iter(usable.into_iter().map(|one| one.read));
    let sample = QuestionSample::new(key, &reads);
    if reads.len() < MIN_RECURRENCES || sample.group_count() < MIN_GROUPS {
        return None;
    }

    let of_type = sample.score(scaling_of_type(temperatures, key));
    let best = sample.best_fit(&of_type);
    let before = match own {
        Some(own) => sample.score(Scaling {
            temperature: own.temperature,
            biases: key.options.iter().map(|option| own.bias(option)).collect(),
        }),
        None => of_type.clone(),
    };
    let has_own_values = best.fitted.temperature || best.fitted.biases;
    let is_better = match own {
        Some(_) => replaces_biases || options.always_refit || sample.beats(&best, &before),
        None => has_own_values,
    };

    let old_type = scaling_of_type(shipped.for_mode(question.attention_mode), key);
    let is_protected = if is_better && is_asked_for {
        has_own_values
    } else {
        own.is_some()
    };
    let harmed_by_type = !is_protected && sample.beats(&sample.score(old_type), &of_type);

    let mut biases = BTreeMap::new();
    if best.fitted.biases {
        biases.extend(key.options.iter().cloned().zip(best.scaling.biases));
    }
    Some(QuestionFit {
        question: key.id.clone(),
        kind: key.kind,
        options: key.options.clone(),
        attention_mode: question.attention_mode,
        count: reads.len(),
        previous: before.scaling.temperature,
        temperature: best.scaling.temperature,
        own_temperature: best.fitted.temperature,
        biases,
        before: before.scores,
        after: best.scores,
        verdict: if is_better {
            FitVerdict::Refit
        } else {
            FitVerdict::Keep
        },
        is_advice: !is_asked_for,
        harmed_by_type,
        levels: question.levels.unwrap_or_default().to_vec(),
    })
}

/// Whether the question's biases must be fitted again because thresholds are wanted. Nothing
/// records which rows fitted them, so any of the rows at hand might have. If the other half of
/// the groups is too small for any threshold, nothing would be gained, so they stay.
pub(super) fn replaces_biases(
    question: &RecurringQuestion,
    calibration: &Calibration,
    options: FitOptions,
) -> bool {
    let Some(accuracy) = options.automate else {
        return false;
    };
    if !question.has_biases(calibration) {
        return false;
    }
    let testing = question.reads.iter().filter(|one| !one.fits_biases());
    let testing_groups = BTreeSet::from_iter(testing.map(|one| one.group));
    testing_groups.len() >= accuracy.min_answers()
}

fn scaling_of_type(temperatures: &Temperatures, question: &QuestionKey) -> Scaling {
    let option_count = question.options.len();
    Scaling {
        temperature: LogitCalibrator::new(temperatures, question.kind, option_count, false)
            .temperature,
        biases: vec![0.0; option_count],
    }
}

/// Whether every option of the read has a true logit, and its label is one distribution.
fn is_usable(read: &Read) -> bool {
    read.flaw.is_none() && read.scale == LogitScale::Logits && read.accepted.is_empty()
}
