//! The question of a table that has the columns `text` and `label`, and no file of questions.
//!
//! The question is fixed once, by the table that a model is trained on. The model records it, and
//! later tables are asked that question, whichever labels they happen to have.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_decision::{BoxedError, Question, RecordedColumns, RecordedQuestions};
use indexmap::IndexMap;
use unicode_normalization::UnicodeNormalization;

use super::answer_columns::LABEL_COLUMN;
use super::dataset::Dataset;
use super::error::QuestionFileError;
use super::labels::Gold;
use super::option_keys::{LevelNumbers, OptionKeys};
use super::question_file::{QuestionFile, parse_questions};
use super::spelling::{fold, is_digits, normalize};
use crate::files::find_field;
use crate::notice::DataNotice;

/// No prompt contract has labels for more options than this.
pub(super) const MAX_INFERRED_OPTIONS: usize = 255;
/// Further spellings are not looked at, so that a column of free text takes no memory.
const MAX_SPELLINGS: usize = 10_000;
/// A question recurs if at least two rows, and one row in this many, ask it.
const ROWS_PER_RECURRENCE: usize = 100;
/// What R, pandas, databases and spreadsheets write for a missing value, in lower case.
const MISSING_MARKS: [&str; 9] = [
    "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "#value!", "#ref!",
];

/// The questions that a model was trained on, for the tables that come without any.
#[derive(Clone, Debug, Default)]
pub struct TrainedQuestions {
    /// The questions by their id.
    pub questions: RecordedQuestions,
    /// How the table that the model was trained on was read.
    pub columns: RecordedColumns,
    /// Whether a table with further labels gets a question of its own, as a table to train on does.
    /// Otherwise the lines with those labels are bad.
    pub allows_new_labels: bool,
    /// Whether a table is refused if these questions know none of its labels. Otherwise it is
    /// another task, unless its labels are mere numbers of classes.
    pub refuses_other_tasks: bool,
    /// The server that has the model, which is asked for its questions only if a table needs them.
    pub server: Option<Arc<dyn QuestionServer>>,
}

/// A server that can say which questions its model was trained on.
pub trait QuestionServer: Debug + Send + Sync {
    /// The recorded questions and columns, which are none if the server does not tell.
    fn trained_questions(&self) -> Result<TrainedQuestions, BoxedError>;
}

impl QuestionFile {
    /// Finds the question of the table at `path`, and a notice that says which it is. That is a
    /// `trained` question which knows its labels, or else one choice among the labels that occur.
    pub fn for_table(
        path: &Path,
        rows: impl Iterator<Item = impl Borrow<Object>>,
        trained: &TrainedQuestions,
    ) -> Result<(Self, DataNotice), QuestionFileError> {
        let mut rows = rows.peekable();
        if let Some(first_row) = rows.peek()
            && find_field(Borrow::<Object>::borrow(first_row), "question").is_some()
        {
            return Err(QuestionFileError::QuestionPerRow);
        }
        let labels = distinct_labels(rows, LABEL_COLUMN)?;
        let options = option_names(&labels);
        let criteria = options.iter().map(|name| (name.clone(), Json::Null));
        let inferred = Object::from([("criteria".into(), Json::Object(criteria.collect()))]);
        let inferred = Object::from([(LABEL_COLUMN.into(), Json::Object(inferred))]);

        let recorded = &trained.questions;
        if let Some(question) = trained.best_for(recorded, &labels)? {
            let is_inferred = parse_questions(&inferred)
                .is_ok_and(|request| request.questions.first() == Some(&question));
            // The same question keeps the same hash, so that stored reads of it stay valid.
            let document = if is_inferred {
                inferred
            } else {
                let questions = Object::from([(question.id.clone(), question.to_json())]);
                Object::from([("questions".into(), Json::Object(questions))])
            };
            let notice = DataNotice::TrainedQuestion {
                path: path.into(),
                question: question.id.clone(),
                option_count: question.options.len(),
            };
            return Ok((Self::parse(&Json::Object(document).to_document())?, notice));
        }

        if options.len() > MAX_INFERRED_OPTIONS {
            return Err(QuestionFileError::TooManyLabels {
                limit: MAX_INFERRED_OPTIONS,
            });
        }
        if let Some(label) = missing_mark(&options) {
            return Err(QuestionFileError::ClassOrMissing {
                label: Json::String(label.clone()).excerpt(),
            });
        }
        let is_untrained = !recorded.is_empty() && !trained.allows_new_labels;
        let are_class_numbers = options.iter().all(|name| is_digits(name));
        let names = Json::Array(options.iter().cloned().map(Json::String).collect());
        if is_untrained && !options.is_empty() && (trained.refuses_other_tasks || are_class_numbers)
        {
            return Err(QuestionFileError::UntrainedLabels {
                labels: names.excerpt(),
            });
        }
        if options.len() < 2 {
            return Err(QuestionFileError::TooFewLabels {
                count: options.len(),
            });
        }
        let notice = DataNotice::InferredQuestion {
            path: path.into(),
            labels: names.spell(JsonStyle::Inline),
            is_untrained,
        };
        Ok((Self::parse(&Json::Object(inferred).to_document())?, notice))
    }
}

/// An option that may as well mark the rows without a label. -1 does so in `datasets`, unless it is
/// part of a scale with further negative numbers.
fn missing_mark(options: &[String]) -> Option<&String> {
    let is_negative = |name: &&String| fold(name).strip_prefix('-').is_some_and(is_digits);
    let negative_count = options.iter().filter(is_negative).count();
    options.iter().find(|name| {
        let folded = fold(name);
        MISSING_MARKS.contains(&folded.as_str()) || (folded == "-1" && negative_count == 1)
    })
}

/// One cell for each spelling in a `column` of labels.
pub(super) fn distinct_labels(
    rows: impl Iterator<Item = impl Borrow<Object>>,
    column: &str,
) -> Result<Vec<Json>, QuestionFileError> {
    let mut by_text: HashMap<String, Json> = HashMap::new();
    for row in rows {
        let row = row.borrow();
        let Some(label) = find_field(row, column).filter(|label| **label != Json::Null) else {
            continue;
        };
        let text = label.to_text(JsonStyle::Compact);
        if matches!(label, Json::Array(_) | Json::Object(_)) {
            return Err(QuestionFileError::NestedLabel {
                label: label.excerpt(),
            });
        }
        if !text.trim().is_empty() {
            by_text.entry(text).or_insert_with(|| label.clone());
        }
        if by_text.len() == MAX_SPELLINGS {
            break;
        }
    }
    Ok(by_text.into_values().collect())
}

/// The options that `labels` stand for, in alphabetical order.
pub(super) fn option_names(labels: &[Json]) -> Vec<String> {
    // Of several spellings, the one that sorts last is used, so that the order of the rows does not
    // matter.
    let mut by_folded: BTreeMap<String, String> = BTreeMap::new();
    for label in labels {
        let text = label.to_text(JsonStyle::Compact);
        let name = usual_spelling(&text);
        let spelling = by_folded.entry(fold(&text)).or_default();
        if name > *spelling {
            *spelling = name;
        }
    }
    // A data frame turns a column of integers into floats, so that `2` becomes `2.0`.
    let is_integer = |folded: &String| is_digits(folded.trim_start_matches('-'));
    let has_plus_sign = by_folded.values().any(|name| name.starts_with('+'));
    if by_folded.keys().all(is_integer) && !has_plus_sign {
        by_folded.into_keys().collect()
    } else {
        by_folded.into_values().collect()
    }
}

/// A label as an option's name. Full-width forms stay only in scripts where they are usual.
fn usual_spelling(label: &str) -> String {
    let normalized = normalize(label);
    let is_wide_script = normalized.chars().any(|character| character >= '\u{2e80}');
    if is_wide_script {
        label.trim().nfc().collect()
    } else {
        normalized
    }
}

impl TrainedQuestions {
    /// The question that knows the most of `labels`, or `None` if they belong to another task.
    fn best_for(
        &self,
        questions: &RecordedQuestions,
        labels: &[Json],
    ) -> Result<Option<Arc<Question>>, QuestionFileError> {
        let mut candidates = Vec::new();
        for (id, question) in questions {
            let entry = (id.clone(), Json::parse(&question.to_string())?);
            let request = parse_questions(&Object::from([entry]))?;
            let Some(question) = request.questions.first() else {
                continue;
            };
            let keys = OptionKeys::of(question);
            let known = labels.iter().filter(|label| knows(&keys, label)).count();
            if known == labels.len() || (known > 0 && !self.allows_new_labels) {
                let rank = (known, id == LABEL_COLUMN);
                candidates.push((rank, Arc::clone(question)));
            }
        }
        candidates.sort_by_key(|(rank, _)| *rank);
        if let [.., (second_rank, second), (best_rank, best)] = candidates.as_slice()
            && second_rank == best_rank
        {
            return Err(QuestionFileError::SeveralTrainedQuestions {
                first: second.id.clone(),
                second: best.id.clone(),
            });
        }
        Ok(candidates.pop().map(|(_, question)| question))
    }
}

/// Whether `label` is meant as an answer among `keys`, even if it is an ambiguous one.
fn knows(keys: &OptionKeys, label: &Json) -> bool {
    let gold = Gold::of_label_or_fraction(keys, label, LevelNumbers::Unstated);
    gold.err().is_none_or(|error| error.is_ambiguous())
}

impl Dataset {
    /// The questions that many rows ask, and that are the same wherever their id occurs. A question
    /// that differs from row to row may quote a record, and is never among them.
    pub fn recurring_questions(&self) -> RecordedQuestions {
        struct Recurrence<'a> {
            question: &'a Arc<Question>,
            row_count: usize,
            varies: bool,
        }

        let mut by_id = IndexMap::new();
        for question in self
            .rows
            .iter()
            .flat_map(|row| row.request.questions.iter())
        {
            let recurrence = by_id.entry(&question.id).or_insert(Recurrence {
                question,
                row_count: 0,
                varies: false,
            });
            recurrence.row_count += 1;
            let is_shared = Arc::ptr_eq(recurrence.question, question);
            recurrence.varies |= !is_shared && recurrence.question != question;
        }
        let min_rows = (self.rows.len() / ROWS_PER_RECURRENCE).max(2);
        by_id
            .into_iter()
            .filter(|(_, found)| !found.varies && found.row_count >= min_rows)
            .map(|(id, found)| (id.clone(), serde_json::json!(found.question.to_json())))
            .collect()
    }
}
