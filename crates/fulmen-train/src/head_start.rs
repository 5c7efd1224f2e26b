//! What a run does to get a base model off chance level sooner: its [lessons](crate::lessons), and
//! a [balanced](crate::balance) order of the rows.

use std::collections::BTreeSet;

use fulmen_data::{Row, TrainingRecord};
use fulmen_loader::ModelFiles;

use crate::lessons::teachable_questions;
use crate::settings::{TrainingMethod, TrainingSettings};

/// A run with fewer questions only tries things out, and gets no head start by default.
const FEWEST_QUESTIONS: usize = 64;
/// A question that always has the same options is soon learned.
const LESSONS_PER_OPTION: usize = 32;
/// SmolLM2-135M needs about 400 to find the right option among any that it is shown.
const MOST_LESSONS: usize = 480;

/// The head start of one run. The default is none.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub struct HeadStart {
    pub lessons: usize,
    pub balances: bool,
}

impl HeadStart {
    /// The key of a run's provenance that describes its head start, if it has one.
    pub const KEY: &str = "train_head_start";

    /// The head start that the settings ask for, or else the one that suits the model and the rows.
    pub fn new(model_files: &ModelFiles, settings: &TrainingSettings, rows: &[Row]) -> Self {
        let question_count: usize = rows.iter().map(|row| row.request.questions.len()).sum();
        let needs_one = settings.method != TrainingMethod::LabelRows
            && question_count >= FEWEST_QUESTIONS
            && !is_decision_model(model_files);
        let most_lessons = if needs_one {
            MOST_LESSONS.min(question_count)
        } else {
            0
        };
        let default_lessons = most_lessons.min(LESSONS_PER_OPTION * count_options(rows));
        Self {
            lessons: settings.lessons.unwrap_or(default_lessons),
            balances: settings.balance.unwrap_or(needs_one),
        }
    }

    /// The value under [`Self::KEY`].
    pub fn description(self) -> Option<String> {
        let order = if self.balances { "balanced" } else { "random" };
        (self != Self::default()).then(|| format!("{} lessons, {order} order", self.lessons))
    }
}

/// Whether the model has already been trained or calibrated to answer with labels.
fn is_decision_model(model_files: &ModelFiles) -> bool {
    let decision = &model_files.decision;
    model_files.adapter.is_some()
        || decision.calibration.is_some()
        || decision.made_from.contains_key(TrainingRecord::KEY)
}

/// The number of distinct options that lessons can teach.
fn count_options(rows: &[Row]) -> usize {
    let mut options = BTreeSet::new();
    for (_, question) in teachable_questions(rows) {
        let keys = question.options.iter().map(|option| &option.key);
        options.extend(keys.map(|key| (&question.id, key)));
    }
    options.len()
}
