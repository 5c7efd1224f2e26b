//! Thresholds above which answers are safe to act on.
//!
//! A *promise* says that the answers whose top probability reaches a threshold have at least some
//! accuracy. Its *scope* is one recurring question, or the other questions of a type. *Coverage* is
//! the fraction of the answers that reach the threshold.

mod check;
mod sequence;
mod trials;

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use fulmen_data::Flaw;
use fulmen_decision::{
    AttentionMode, AutomationThreshold, Calibration, QuestionKey, QuestionType, Temperatures,
    ThresholdScope,
};
use serde::{Deserialize, Serialize};

pub use check::{PromiseCheck, PromiseTally};
pub use trials::Trial;

use crate::questions::{GroupedRead, QuestionFit, RecurringQuestion};
use sequence::{ThresholdSearch, min_answers};
use trials::one_per_group;

/// The accuracy that automated answers must have.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct TargetAccuracy(f64);

/// A value that is no [`TargetAccuracy`].
#[derive(Debug, thiserror::Error)]
#[error("the accuracy must be a number above 0 and below 1, such as 0.95")]
pub struct InvalidAccuracy;

impl TryFrom<f64> for TargetAccuracy {
    type Error = InvalidAccuracy;

    fn try_from(accuracy: f64) -> Result<Self, Self::Error> {
        if accuracy > 0.0 && accuracy < 1.0 {
            Ok(Self(accuracy))
        } else {
            Err(InvalidAccuracy)
        }
    }
}

impl FromStr for TargetAccuracy {
    type Err = InvalidAccuracy;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<f64>().map_err(|_| InvalidAccuracy)?.try_into()
    }
}

impl TargetAccuracy {
    /// The fewest answers that can show this accuracy.
    pub(crate) fn min_answers(self) -> usize {
        min_answers(self.0)
    }

    /// The highest accuracy that `calibration` promises, if it has any promise.
    pub fn promised_by(calibration: &Calibration) -> Option<Self> {
        let accuracies = calibration.promises().map(|promise| promise.accuracy);
        accuracies.reduce(f64::max)?.try_into().ok()
    }
}

/// The search for one threshold.
#[derive(Clone, Debug, Serialize)]
pub struct ThresholdTest {
    /// The question's id, or `None` for the other questions of the type.
    pub question: Option<String>,
    /// The type of the questions.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The attention mode of the reads.
    pub attention_mode: AttentionMode,
    /// The accuracy that was asked for.
    pub target: f64,
    /// The lowest top probability that holds, if any does.
    pub threshold: Option<f64>,
    /// The number of answers that were tested, which is one for each group of rows.
    pub count: usize,
    /// The fraction of those answers that reach the threshold.
    pub coverage: f64,
    /// The accuracy of the answers that reach it.
    pub accuracy: Option<f64>,
    /// The one-sided 95% lower bound of that accuracy.
    pub accuracy_low: Option<f64>,
    /// If no threshold holds, about how many independent rows in all it would take for one to hold.
    /// `None` if more rows would not help.
    pub rows_needed: Option<usize>,
    /// Why no threshold holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The questions that were tested.
    #[serde(skip)]
    pub scope: ThresholdScope,
    /// `[coverage, accuracy]` at each threshold, for the report.
    #[serde(skip)]
    pub(crate) curve: Vec<[f64; 2]>,
}

/// The reads on which one threshold is tested.
#[derive(Default)]
struct TestRows<'a> {
    reads: Vec<GroupedRead<'a>>,
    /// Whether the other half of the groups has fitted biases.
    is_half: bool,
    /// The names of the levels, if the reads are of one score and those are known.
    levels: &'a [String],
}

/// Tests a threshold for each scope that has reads, and stores the results in `calibration`. `fits`
/// are the fits that were made on these reads.
pub(crate) fn test_thresholds(
    questions: &[RecurringQuestion],
    fits: &[QuestionFit],
    calibration: &mut Calibration,
    TargetAccuracy(accuracy): TargetAccuracy,
) -> Vec<ThresholdTest> {
    let mut rows_by_scope: BTreeMap<_, TestRows> = BTreeMap::new();
    for question in questions {
        let scope = scope_of(question, calibration, accuracy);
        let is_own_scope = scope.question_id().is_some();
        let rows = rows_by_scope
            .entry((question.attention_mode, scope))
            .or_default();
        rows.levels = question.levels.filter(|_| is_own_scope).unwrap_or_default();
        if !question.has_biases(calibration) {
            rows.reads.extend(&question.reads);
            continue;
        }
        rows.is_half = true;
        let is_own_fit = |fit: &QuestionFit| {
            fit.attention_mode == question.attention_mode
                && question.key.matches(&fit.question, fit.kind, &fit.options)
        };
        // Older biases may have been fitted on any of these rows, so that none can test them.
        if fits.iter().any(|fit| fit.is_adopted() && is_own_fit(fit)) {
            let held_out = question.reads.iter().filter(|one| !one.fits_biases());
            rows.reads.extend(held_out);
        }
    }

    let mut tests = Vec::new();
    for ((attention_mode, scope), rows) in rows_by_scope {
        let test = test_threshold(scope, attention_mode, &rows, calibration, accuracy);
        let temperatures = calibration.for_mode_mut(attention_mode);
        let promise = AutomationThreshold {
            scope: test.scope.clone(),
            attention_mode,
            accuracy,
            threshold: test.threshold,
            tested_with: temperatures.values_behind(&test.scope),
            levels: rows.levels.to_vec(),
        };
        let promises = &mut temperatures.thresholds;
        promises.retain(|earlier| earlier.scope != promise.scope);
        promises.push(promise);
        promises.sort_by(|left, right| left.scope.cmp(&right.scope));
        tests.push(test);
    }
    tests
}

/// A question is tested by itself if it has enough reads for that, or if a server would not give it
/// the type's threshold: it has values or a threshold of its own.
fn scope_of(
    question: &RecurringQuestion,
    calibration: &Calibration,
    accuracy: f64,
) -> ThresholdScope {
    let temperatures = calibration.for_mode(question.attention_mode);
    let own_scope = ThresholdScope::Question(question.key.clone());
    let is_own = |promise: &AutomationThreshold| {
        promise.scope == own_scope && promise.attention_mode == question.attention_mode
    };
    if (question.recurs() && question.reads.len() >= min_answers(accuracy))
        || temperatures.of_question(&question.key).is_some()
        || temperatures.thresholds.iter().any(is_own)
    {
        own_scope
    } else {
        ThresholdScope::Type(question.key.kind)
    }
}

fn test_threshold(
    scope: ThresholdScope,
    attention_mode: AttentionMode,
    rows: &TestRows,
    calibration: &Calibration,
    accuracy: f64,
) -> ThresholdTest {
    let mut trials = Vec::new();
    let mut hides_first_reads = false;
    for &GroupedRead { read, group } in &rows.reads {
        match read.flaw {
            Some(Flaw::TrainedOn | Flaw::Refused) => {}
            Some(Flaw::Averaged | Flaw::Floored) => hides_first_reads = true,
            None | Some(Flaw::Rounded | Flaw::Saturated) => {
                let temperature = read.temperature(calibration);
                trials.push(Trial::new(&read.biased(calibration), temperature, group));
            }
        }
    }
    let search = ThresholdSearch::new(one_per_group(trials));
    let mut test = ThresholdTest {
        question: scope.question_id().map(str::to_owned),
        kind: scope.kind(),
        attention_mode,
        target: accuracy,
        threshold: None,
        count: search.count,
        coverage: 0.0,
        accuracy: None,
        accuracy_low: None,
        rows_needed: None,
        reason: None,
        scope,
        curve: Vec::from_iter(
            search
                .selections
                .iter()
                .map(|one| [search.coverage(one), one.accuracy()]),
        ),
    };
    test.curve.dedup();

    if hides_first_reads {
        // Those are the unsure answers. Without them, a low threshold would seem to hold.
        let reason = "a server has floored or averaged some answers; use the model's raw logits";
        test.reason = Some(reason.into());
    } else if let Some(found) = search.lowest_threshold(accuracy) {
        test.threshold = Some(found.threshold);
        test.coverage = search.coverage(&found);
        test.accuracy = Some(found.accuracy());
        test.accuracy_low = Some(found.accuracy_low());
    } else {
        let rows_per_answer = if rows.is_half { 2 } else { 1 };
        let answers_needed = search.answers_needed(accuracy);
        test.rows_needed = answers_needed.map(|answers| answers.saturating_mul(rows_per_answer));
        test.reason = Some(match test.rows_needed {
            Some(rows) => format!("it would take about {rows} independent rows"),
            None => "even the surest answers are wrong too often".into(),
        });
    }
    test
}

/// The questions of a type that the type's threshold is not about.
fn questions_set_apart(temperatures: &Temperatures, kind: QuestionType) -> BTreeSet<QuestionKey> {
    let mut keys = BTreeSet::from_iter(
        temperatures
            .questions
            .iter()
            .map(|own| own.question.clone()),
    );
    for promise in &temperatures.thresholds {
        if let ThresholdScope::Question(key) = &promise.scope {
            keys.insert(key.clone());
        }
    }
    keys.retain(|key| key.kind == kind);
    keys
}

/// A type's threshold holds for its questions together. If an easy one leaves them, or a hard one
/// joins them, the threshold must be tested again.
fn withdraw_for_other_questions(
    calibration: &mut Calibration,
    shipped: &Calibration,
    tests: &[ThresholdTest],
) {
    for temperatures in calibration.modes_mut() {
        let refitted = temperatures.clone();
        for promise in &mut temperatures.thresholds {
            let ThresholdScope::Type(kind) = promise.scope else {
                continue;
            };
            let mode = promise.attention_mode;
            let is_retest =
                |test: &ThresholdTest| test.scope == promise.scope && test.attention_mode == mode;
            let earlier = questions_set_apart(shipped.for_mode(mode), kind);
            if !tests.iter().any(is_retest) && questions_set_apart(&refitted, kind) != earlier {
                promise.threshold = None;
            }
        }
    }
}

/// Withdraws each threshold whose probabilities or questions have changed since its test. Returns
/// the names of all that were in force in `shipped`, are not now, and are not among the new
/// `tests`.
pub(crate) fn withdraw_outdated(
    calibration: &mut Calibration,
    shipped: &Calibration,
    tests: &[ThresholdTest],
) -> Vec<String> {
    for temperatures in calibration.modes_mut() {
        temperatures.withdraw_outdated_thresholds();
    }
    withdraw_for_other_questions(calibration, shipped, tests);

    let mut names = Vec::new();
    for old in shipped.promises().filter(|old| old.threshold.is_some()) {
        let is_same = |scope: &ThresholdScope, mode: AttentionMode| {
            *scope == old.scope && mode == old.attention_mode
        };
        let is_retested = tests
            .iter()
            .any(|test| is_same(&test.scope, test.attention_mode));
        let still_holds = calibration
            .promises()
            .any(|new| is_same(&new.scope, new.attention_mode) && new.threshold.is_some());
        if !is_retested && !still_holds {
            names.push(old.scope.to_string());
        }
    }
    names
}

/// The fraction of the answers that the test can show to have `accuracy`, when taken surest first.
pub(crate) fn tested_coverage(trials: Vec<Trial>, accuracy: f64) -> f64 {
    let search = ThresholdSearch::new(one_per_group(trials));
    let found = search.lowest_threshold(accuracy);
    found.map_or(0.0, |found| search.coverage(&found))
}
