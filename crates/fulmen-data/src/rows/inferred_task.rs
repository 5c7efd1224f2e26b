//! Makes a file of questions for a table, from what each of its columns of labels holds.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_decision::QuestionType;
use fulmen_decision::json::Json;
use fulmen_formats::{FormatError, did_you_mean};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::error::QuestionFileError;
use super::option_keys::{LevelNumbers, OptionKeys};
use super::spelling::fold;
use super::table_question::{MAX_INFERRED_OPTIONS, distinct_labels, option_names};
use crate::files::{DataFile, ExpectedColumns, ExpectedHeader, FileOptions, normalize_name};

/// A score is inferred from at least this many different labels.
const MIN_LEVELS: usize = 3;
/// Whole numbers from 1 are taken for a rating if they go no higher, and otherwise for class codes.
const MAX_RATING: usize = 10;
/// Labels that are all in one of these lists are ordered as it orders them.
const SCALES: [&[&str]; 5] = [
    &[
        "none",
        "very low",
        "low",
        "normal",
        "medium",
        "high",
        "very high",
        "urgent",
        "critical",
    ],
    &[
        "trivial", "minor", "moderate", "major", "severe", "critical",
    ],
    &[
        "very negative",
        "negative",
        "neutral",
        "positive",
        "very positive",
    ],
    &["poor", "fair", "good", "very good", "excellent"],
    &[
        "strongly disagree",
        "disagree",
        "neutral",
        "agree",
        "strongly agree",
    ],
];

/// What the user says that a table's columns are for.
#[derive(Clone, Debug)]
pub struct ColumnRoles {
    /// The columns that make the record.
    pub text: Vec<String>,
    /// The columns of labels, each of which becomes a question.
    pub labels: Vec<String>,
    /// The column of the rows' ids.
    pub id: Option<String>,
    /// The column that says which rows belong together.
    pub group: Option<String>,
}

/// Why no questions can be made for a table. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
enum InferenceError {
    #[error("it holds no rows")]
    NoRows,
    #[error("it has no column {name:?}{suggestion}; its columns are {columns:?}")]
    UnknownColumn {
        name: String,
        suggestion: String,
        columns: Vec<String>,
    },
    #[error("the column {0:?} is named twice; the text must not hold the labels")]
    RepeatedColumn(String),
    #[error("column {column:?}: {cause}; leave it out of the labels")]
    Labels {
        column: String,
        cause: Box<QuestionFileError>,
    },
}

/// The question for one column of labels.
#[derive(Debug, Serialize)]
pub struct InferredQuestion {
    /// The question's id, which is the column's name.
    pub id: String,
    /// The question's type.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The question's wording, which is made from the column's name.
    pub instructions: String,
    /// The options, or a score's levels from the lowest to the highest.
    pub options: Vec<String>,
}

/// The questions for a table.
#[derive(Debug)]
pub struct InferredTask {
    /// The columns' roles, with each name as the table spells it.
    pub roles: ColumnRoles,
    /// One question for each column of labels.
    pub questions: Vec<InferredQuestion>,
}

impl InferredTask {
    /// Reads the labels of the table at `path`, which may be in any supported format.
    pub fn new(
        path: &Path,
        roles: &ColumnRoles,
        options: &FileOptions,
    ) -> Result<Self, FormatError> {
        let invalid = |error: InferenceError| FormatError::invalid(path, error);
        // One column finds the header, so that any other that is misspelled gets a suggestion.
        let is_header = |columns: &[String]| {
            let mut named = roles.labels.iter();
            named.any(|name| find_column(columns, name).is_some())
        };
        let header = ExpectedHeader {
            matches: &is_header,
            columns: ExpectedColumns::Answers(roles.labels.clone()),
        };
        let file = DataFile::open(path, &header, options)?;
        let first_row = file.valid_objects().next().transpose()?;
        let first_row = first_row.ok_or_else(|| invalid(InferenceError::NoRows))?;
        let columns: Vec<String> = first_row.into_keys().collect();
        let roles = roles.spelled_as(&columns).map_err(invalid)?;

        let mut questions = Vec::new();
        for column in &roles.labels {
            let mut failure = None;
            let rows = file
                .valid_objects()
                .map_while(|row| row.map_err(|error| failure = Some(error)).ok());
            let labels = distinct_labels(rows, column);
            if let Some(error) = failure {
                return Err(error);
            }
            let question = labels.and_then(|labels| InferredQuestion::new(column, &labels));
            questions.push(question.map_err(|cause| {
                invalid(InferenceError::Labels {
                    column: column.clone(),
                    cause: Box::new(cause),
                })
            })?);
        }
        Ok(Self { roles, questions })
    }

    /// The content of the file of questions.
    pub fn to_json(&self) -> Value {
        let mut document = Map::new();
        for (key, column) in [("id", &self.roles.id), ("group", &self.roles.group)] {
            if let Some(column) = column {
                document.insert(key.into(), json!(column));
            }
        }
        let state = match self.roles.text.as_slice() {
            // A name with a brace would be taken for a template.
            [column] if !column.contains('{') => json!(column),
            columns => json!(columns),
        };
        document.insert("state".into(), state);

        let mut questions = Map::new();
        let mut answers = Map::new();
        for question in &self.questions {
            questions.insert(question.id.clone(), question.to_json());
            if let Some(map) = question.rating_map() {
                answers.insert(question.id.clone(), json!({"map": map}));
            }
        }
        document.insert("questions".into(), questions.into());
        if !answers.is_empty() {
            document.insert("answers".into(), answers.into());
        }
        document.into()
    }
}

fn find_column<'a>(columns: &'a [String], name: &str) -> Option<&'a String> {
    let name = normalize_name(name);
    columns.iter().find(|column| normalize_name(column) == name)
}

impl ColumnRoles {
    /// The same roles, with each name replaced by the one of `columns` that it stands for.
    fn spelled_as(&self, columns: &[String]) -> Result<Self, InferenceError> {
        let spell = |name: &String| {
            let column = find_column(columns, name).cloned();
            column.ok_or_else(|| InferenceError::UnknownColumn {
                name: name.clone(),
                suggestion: did_you_mean(name, columns),
                columns: columns.to_vec(),
            })
        };
        let roles = Self {
            text: self.text.iter().map(spell).collect::<Result<_, _>>()?,
            labels: self.labels.iter().map(spell).collect::<Result<_, _>>()?,
            id: self.id.as_ref().map(spell).transpose()?,
            group: self.group.as_ref().map(spell).transpose()?,
        };
        let mut seen = BTreeSet::new();
        for column in roles.text.iter().chain(&roles.labels) {
            if !seen.insert(column) {
                return Err(InferenceError::RepeatedColumn(column.clone()));
            }
        }
        Ok(roles)
    }
}

impl InferredQuestion {
    /// `labels` has one cell for each spelling in the column.
    fn new(column: &str, labels: &[Json]) -> Result<Self, QuestionFileError> {
        let names = option_names(labels);
        if names.len() > MAX_INFERRED_OPTIONS {
            return Err(QuestionFileError::TooManyLabels {
                limit: MAX_INFERRED_OPTIONS,
            });
        }
        if names.len() < 2 {
            return Err(QuestionFileError::TooFewLabels { count: names.len() });
        }

        let subject = column.replace('_', " ");
        let yes_and_no = vec!["true".to_owned(), "false".to_owned()];
        let keys = OptionKeys::new(QuestionType::Noul, yes_and_no.clone());
        let is_yes_or_no = |label: &Json| keys.index_of(label, LevelNumbers::Unstated).is_ok();
        let question = |kind, instructions: String, options| Self {
            id: column.to_owned(),
            kind,
            // A column's name may be a question already.
            instructions: if column.ends_with('?') {
                column.to_owned()
            } else {
                instructions
            },
            options,
        };
        Ok(if labels.iter().all(is_yes_or_no) {
            let instructions = format!("Does \"{subject}\" apply?");
            question(QuestionType::Noul, instructions, yes_and_no)
        } else if let Some(levels) = ordered_levels(&names) {
            let instructions = format!("What is the level of {subject}?");
            question(QuestionType::Score, instructions, levels)
        } else {
            let instructions = format!("Which {subject} fits best?");
            question(QuestionType::Choice, instructions, names)
        })
    }

    fn to_json(&self) -> Value {
        let mut question = json!({"type": self.kind, "instructions": self.instructions});
        match self.kind {
            QuestionType::Noul => {}
            QuestionType::Score => question["criteria"] = json!(self.options),
            QuestionType::Choice => {
                let options = self.options.iter().map(|name| (name.clone(), Value::Null));
                question["criteria"] = Value::Object(options.collect());
            }
        }
        question
    }

    /// The index of each level of a rating. Without this map, the label 2 could be an index too.
    fn rating_map(&self) -> Option<Map<String, Value>> {
        let is_rating = self.kind == QuestionType::Score && self.options[0] == "1";
        let levels = self.options.iter().enumerate();
        is_rating.then(|| {
            levels
                .map(|(index, level)| (level.clone(), json!(index)))
                .collect()
        })
    }
}

/// The levels from the lowest to the highest, if `names` are a rating or the words of a scale.
fn ordered_levels(names: &[String]) -> Option<Vec<String>> {
    if names.len() < MIN_LEVELS {
        return None;
    }
    let ratings: Vec<String> = (1..=MAX_RATING).map(|rating| rating.to_string()).collect();
    let positions = names
        .iter()
        .map(|name| ratings.iter().position(|rating| rating == name));
    if let Some(positions) = positions.collect::<Option<BTreeSet<usize>>>() {
        // A rating that no row has is a level all the same.
        return Some(ratings[..=*positions.last()?].to_vec());
    }

    let position_in = |scale: &[&str], name: &str| {
        let word = fold(name).replace(['_', '-'], " ");
        scale.iter().position(|known| *known == word)
    };
    let scale = SCALES
        .into_iter()
        .find(|scale| names.iter().all(|name| position_in(scale, name).is_some()))?;
    let mut levels = names.to_vec();
    levels.sort_by_key(|name| position_in(scale, name));
    Some(levels)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(labels: &str, kind: QuestionType, options: &[&str]) {
        let Ok(Json::Array(labels)) = Json::parse(labels) else {
            panic!("{labels} is no list");
        };
        let question = InferredQuestion::new("column", &labels).unwrap();
        assert_eq!(question.kind, kind);
        assert_eq!(question.options, options);
    }

    #[test]
    fn every_spelling_of_yes_and_no_makes_a_yes_no_question() {
        for labels in [r#"["Yes", "no", "Y"]"#, "[true, false]", "[0, 1.0]"] {
            check(labels, QuestionType::Noul, &["true", "false"]);
        }
    }

    #[test]
    fn ratings_and_the_words_of_a_scale_make_a_score_in_their_order() {
        check(
            r#"[4, "2", 1.0]"#,
            QuestionType::Score,
            &["1", "2", "3", "4"],
        );
        let levels = ["Low", "Medium", "very_high"];
        check(
            r#"["very_high", "Low", "Medium"]"#,
            QuestionType::Score,
            &levels,
        );
    }

    #[test]
    fn class_codes_and_other_words_make_a_choice() {
        check("[0, 1, 2]", QuestionType::Choice, &["0", "1", "2"]);
        check(
            r#"["01", "02", "03"]"#,
            QuestionType::Choice,
            &["01", "02", "03"],
        );
        check(
            r#"["low", "high", "spam"]"#,
            QuestionType::Choice,
            &["high", "low", "spam"],
        );
    }
}
