//! What follows the fit of the types' temperatures: the fits of recurring questions, and then the
//! thresholds, which are tested on the probabilities that all those values give.
//!
//! A question *recurs* if at least [`MIN_RECURRENCES`] reads have its id, type and options.

mod fit;
mod optimum;
mod selection;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fulmen_data::{Read, Reads};
use fulmen_decision::{AttentionMode, Calibration, QuestionKey, QuestionType};
use serde::Serialize;

pub use fit::QuestionFit;
pub use selection::HeldOutScores;

use crate::automation::{ThresholdTest, test_thresholds, withdraw_outdated};
use crate::fit::FitOptions;
use crate::groups::group_hashes;

/// With fewer reads than this, a question is only one of its type.
pub(crate) const MIN_RECURRENCES: usize = 20;
/// Unless fits by question are asked for, only so many of the commonest questions get advice.
const MAX_ADVISED_QUESTIONS: usize = 20;

/// The evidence for the values that [`calibrate_questions`] has set.
#[derive(Clone, Debug, Default, Serialize)]
pub struct QuestionEvidence {
    /// The fit of each recurring question, the commonest question first.
    pub questions: Vec<QuestionFit>,
    /// The test of each threshold, if thresholds were asked for.
    pub thresholds: Vec<ThresholdTest>,
    /// The names of the earlier thresholds that were not tested on the new probabilities, and
    /// therefore automate nothing any more.
    pub withdrawn_thresholds: Vec<String>,
}

/// A read with the hash of its group.
#[derive(Clone, Copy)]
pub(crate) struct GroupedRead<'a> {
    pub read: &'a Read,
    pub group: u64,
}

impl GroupedRead<'_> {
    /// When thresholds are wanted too, half of the groups fit biases, and the others test them.
    pub fn fits_biases(self) -> bool {
        self.group.is_multiple_of(2)
    }
}

/// The text reads of one question in one attention mode.
pub(crate) struct RecurringQuestion<'a> {
    pub key: QuestionKey,
    pub attention_mode: AttentionMode,
    pub reads: Vec<GroupedRead<'a>>,
    /// The names of a score's levels, if known. There are none if they differ between the reads.
    pub levels: Option<&'a [String]>,
}

impl RecurringQuestion<'_> {
    /// Whether there are enough reads, of a question that has an id and the same distinct options.
    pub fn recurs(&self) -> bool {
        self.reads.len() >= MIN_RECURRENCES
            && self.reads.iter().any(|one| names_its_question(one.read))
            && self.key.options.is_sorted_by(|left, right| left < right)
            && self.levels.is_none_or(|levels| !levels.is_empty())
    }

    pub fn has_biases(&self, calibration: &Calibration) -> bool {
        let temperatures = calibration.for_mode(self.attention_mode);
        let own = temperatures.of_question(&self.key);
        own.is_some_and(|own| !own.biases.is_empty())
    }
}

/// Other tools' files of logits need not name their questions. Such a read has no fingerprint, and
/// its type stands in for the question's id. On `/v1/decisions`, its position stands in for it.
pub(crate) fn names_its_question(read: &Read) -> bool {
    let is_position = read.question.starts_with("questions[");
    let is_type = read.fingerprint.is_none() && read.question == read.kind.name();
    !is_position && !is_type
}

/// Fits recurring questions and tests thresholds, as far as `options` ask for them, and writes the
/// results into `calibration`. Its types' temperatures must be final.
pub fn calibrate_questions(
    reads: &Reads,
    calibration: &mut Calibration,
    options: FitOptions,
) -> QuestionEvidence {
    let questions = group_by_question(reads);
    let shipped = reads.calibration();
    let mut evidence = QuestionEvidence::default();
    for (rank, question) in questions.iter().enumerate() {
        let is_wanted = options.per_question
            || rank < MAX_ADVISED_QUESTIONS
            || fit::replaces_biases(question, calibration, options);
        if is_wanted && question.recurs() {
            let fit = fit::fit_question(question, &shipped, calibration, options);
            evidence.questions.extend(fit);
        }
    }

    let is_two_way = |read: &Read| read.attention_mode == AttentionMode::Bidirectional;
    for fit in evidence.questions.iter().filter(|fit| fit.is_adopted()) {
        // Two-way reads without values of their own would inherit a fit of the one-way reads.
        if calibration.bidirectional.is_none() && reads.reads.iter().any(is_two_way) {
            calibration.for_mode_mut(AttentionMode::Bidirectional);
        }
        fit.adopt(calibration);
    }

    if let Some(accuracy) = options.automate {
        evidence.thresholds =
            test_thresholds(&questions, &evidence.questions, calibration, accuracy);
    }
    evidence.withdrawn_thresholds = withdraw_outdated(calibration, &shipped, &evidence.thresholds);
    evidence
}

/// Every text question that has several options, whether it recurs or not, the commonest first.
fn group_by_question(all: &Reads) -> Vec<RecurringQuestion<'_>> {
    let reads = &all.reads;
    let groups = group_hashes(&Vec::from_iter(reads));
    let mut by_question: BTreeMap<_, Vec<GroupedRead>> = BTreeMap::new();
    for (read, group) in reads.iter().zip(groups) {
        if !read.image && read.options.len() > 1 {
            let key = QuestionKey::new(&read.question, read.kind, &read.options);
            let of_question = by_question.entry((read.attention_mode, key)).or_default();
            of_question.push(GroupedRead { read, group });
        }
    }
    let mut questions = Vec::new();
    for ((attention_mode, key), reads) in by_question {
        let is_score = key.kind == QuestionType::Score;
        questions.push(RecurringQuestion {
            levels: all.header.levels.get(&key.id).filter(|_| is_score),
            key,
            attention_mode,
            reads,
        });
    }
    questions.sort_by_key(|question| Reverse(question.reads.len()));
    questions
}
