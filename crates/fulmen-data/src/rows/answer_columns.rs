//! Finds each question's answer among the plain columns of a row, and reads it as the `answers` of
//! a file of questions say.

use std::collections::HashMap;

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_decision::{Question, Request};
use indexmap::IndexMap;

use super::error::{LabelError, RowError};
use super::labels::{Gold, parse_box_label, write_box_label};
use super::option_keys::{
    INDEX_KEY, LevelNumbers, OptionKeys, find_name, number_in, required_number,
};
use super::spelling::NameIndex;
use super::template::missing_column;
use crate::files::{normalize_name, parse_embedded_json};

/// The default name of the column that holds the answer, if there is only one question.
pub(super) const LABEL_COLUMN: &str = "label";

/// A row's answers in Fulmen's own format, by question id.
#[derive(Default)]
pub(super) struct RowAnswers {
    pub labels: Object,
    pub targets: Object,
}

/// The columns that answer a set of questions. Reading a row takes time in proportion to its cells.
pub(super) struct AnswerColumns {
    answers: Vec<AnswerColumn>,
    /// The questions that a column may answer, by the column's normalized name.
    uses: HashMap<String, Vec<ColumnUse>>,
}

struct ColumnUse {
    /// The index in [`AnswerColumns::answers`].
    question: usize,
    /// The position of the column's name in [`AnswerColumn::names`].
    preference: usize,
}

/// The cells of one row that answer one question.
#[derive(Default)]
struct AnswerCells<'a> {
    /// The cell of the label, after the rank of its column's name, of which the lowest wins.
    label: Option<(usize, &'a Json)>,
    /// The cells of the columns `name:option`, by option. Together they are a soft label.
    shares: Object,
}

impl AnswerColumns {
    /// `settings` is the `answers` of a file of questions.
    pub fn new(questions: &Object, parsed: &Request, settings: &Object) -> Result<Self, RowError> {
        let by_id: HashMap<&String, &Question> = parsed
            .questions
            .iter()
            .map(|question| (&question.id, &**question))
            .collect();
        let mut columns = Self::none();
        for id in questions.keys() {
            let settings = settings.get(id).unwrap_or(&Json::Null);
            let names = match settings.get("column") {
                Some(column) => vec![column.to_text(JsonStyle::Compact)],
                None if questions.len() == 1 => vec![id.clone(), LABEL_COLUMN.into()],
                None => vec![id.clone()],
            };
            let keys = by_id.get(id).map(|question| OptionKeys::of(question));
            columns.add(AnswerColumn::new(id, names, keys, settings)?);
        }
        Ok(columns)
    }

    /// The columns of one question with these options. With `takes_label_column`, the column
    /// `label` answers it too.
    pub fn of_one(id: &str, keys: OptionKeys, takes_label_column: bool) -> Result<Self, RowError> {
        let mut names = vec![id.to_owned()];
        if takes_label_column {
            names.push(LABEL_COLUMN.into());
        }
        let mut columns = Self::none();
        columns.add(AnswerColumn::new(id, names, Some(keys), &Json::Null)?);
        Ok(columns)
    }

    fn add(&mut self, answer: AnswerColumn) {
        for (preference, name) in answer.names.iter().enumerate() {
            let column_use = ColumnUse {
                question: self.answers.len(),
                preference,
            };
            let uses = self.uses.entry(normalize_name(name)).or_default();
            uses.push(column_use);
        }
        self.answers.push(answer);
    }

    /// The columns of no questions.
    pub fn none() -> Self {
        Self {
            answers: Vec::new(),
            uses: HashMap::new(),
        }
    }

    /// The names of all columns that may hold answers.
    pub fn names(&self) -> Vec<&str> {
        let names = self.answers.iter().flat_map(|answer| &answer.names);
        names.map(String::as_str).collect()
    }

    /// Whether `column` holds a question's labels or, as `name:option`, one option's shares.
    pub fn contains(&self, column: &str) -> bool {
        let name = column.split_once(':').map_or(column, |(name, _)| name);
        !self.uses_of(column).is_empty() || !self.uses_of(name).is_empty()
    }

    fn uses_of(&self, column: &str) -> &[ColumnUse] {
        self.uses
            .get(&normalize_name(column))
            .map_or(&[], Vec::as_slice)
    }

    /// Reads the answers in `cells`. With `needs_every_column`, as in a table, each question must
    /// have a column, although its cell may be empty.
    pub fn read(&self, cells: &Object, needs_every_column: bool) -> Result<RowAnswers, RowError> {
        let mut answers = RowAnswers::default();
        for (answer, found) in self.answers.iter().zip(self.sort_cells(cells)) {
            if found.label.is_none() && found.shares.is_empty() {
                if needs_every_column {
                    return Err(missing_column(cells, &answer.names[0]));
                }
                continue;
            }
            answer
                .read_into(found, &mut answers)
                .map_err(|cause| answer.error(cause))?;
        }
        Ok(answers)
    }

    /// The cells that belong to each question.
    fn sort_cells<'a>(&self, cells: &'a Object) -> Vec<AnswerCells<'a>> {
        let mut found: Vec<AnswerCells> = Vec::new();
        found.resize_with(self.answers.len(), AnswerCells::default);
        for (column, cell) in cells {
            let uses = self.uses_of(column);
            for column_use in uses {
                let name = &self.answers[column_use.question].names[column_use.preference];
                // Among the spellings of one name, the exact one wins.
                let rank = 2 * column_use.preference + usize::from(name != column);
                let label = &mut found[column_use.question].label;
                if label.is_none_or(|(best_rank, _)| rank < best_rank) {
                    *label = Some((rank, cell));
                }
            }
            if uses.is_empty()
                && let Some((name, option)) = column.split_once(':')
            {
                for column_use in self.uses_of(name) {
                    let shares = &mut found[column_use.question].shares;
                    shares.insert(option.trim().to_owned(), cell.clone());
                }
            }
        }
        found
    }
}

/// How the cells of one question are read.
struct AnswerColumn {
    question_id: String,
    /// The names that the column may have, the preferred one first.
    names: Vec<String>,
    /// The options, or `None` for a box question.
    keys: Option<OptionKeys>,
    /// The values that `left_out` and `map` list.
    listed_values: NameIndex,
    /// What each of those means. `None` is a value that is left out.
    listed_answers: Vec<Option<Gold>>,
    /// Whether there is a `map`, so that every value must be listed.
    is_mapped: bool,
}

impl AnswerColumn {
    fn new(
        question_id: &str,
        names: Vec<String>,
        keys: Option<OptionKeys>,
        settings: &Json,
    ) -> Result<Self, RowError> {
        let mut listed = IndexMap::new();
        let map = settings.get("map").and_then(Json::as_object);
        let map = map.filter(|map| !map.is_empty());
        if let (Some(keys), Some(map)) = (&keys, map) {
            for (value, label) in map {
                // A map is how a user says that a number is an index.
                let gold = (*label != Json::Null)
                    .then(|| Gold::of_label_or_fraction(keys, label, LevelNumbers::Indices))
                    .transpose()
                    .map_err(|cause| RowError::InvalidMap {
                        question: question_id.to_owned(),
                        cause,
                    })?;
                listed.insert(value.clone(), gold);
            }
        }
        let left_out = match settings.get("left_out") {
            None => &[],
            Some(Json::Array(values)) => values.as_slice(),
            Some(value) => std::slice::from_ref(value),
        };
        for value in left_out {
            listed.insert(value.to_text(JsonStyle::Compact), None);
        }
        Ok(Self {
            question_id: question_id.to_owned(),
            names,
            is_mapped: keys.is_some() && map.is_some(),
            keys,
            listed_values: NameIndex::new(listed.keys().cloned().collect()),
            listed_answers: listed.into_values().collect(),
        })
    }

    fn error(&self, cause: LabelError) -> RowError {
        RowError::Label {
            question: self.question_id.clone(),
            cause,
        }
    }

    fn read_into(&self, cells: AnswerCells, answers: &mut RowAnswers) -> Result<(), LabelError> {
        let id = &self.question_id;
        let cell = cells.label.map(|(_, cell)| cell);
        let cell = cell.filter(|cell| !is_empty(cell));
        let Some(keys) = &self.keys else {
            if let Some(cell) = cell
                && find_name(&self.listed_values, cell)?.is_none()
            {
                let label = write_box_label(parse_box_label(cell)?);
                answers.labels.insert(id.clone(), label);
            }
            return Ok(());
        };

        let label = match cell {
            Some(cell) => self.answer_in(cell, keys)?,
            None => None,
        };
        if let Some(gold) = Gold::new(label, self.target_in(cells.shares, keys)?) {
            answers
                .labels
                .insert(id.clone(), keys.write_label(gold.option));
            if let Some(target) = &gold.target {
                answers
                    .targets
                    .insert(id.clone(), keys.write_target(target));
            }
        }
        Ok(())
    }

    /// The answer that a cell gives, or `None` if its value is left out.
    fn answer_in(&self, cell: &Json, keys: &OptionKeys) -> Result<Option<Gold>, LabelError> {
        if let Some(index) = find_name(&self.listed_values, cell)? {
            // An option's exact text wins over another spelling of a value that is left out.
            let text = cell.to_text(JsonStyle::Compact);
            let is_listed_exactly = self.listed_values.names()[index] == text;
            if self.is_mapped || is_listed_exactly || !keys.has_name(&text) {
                return Ok(self.listed_answers[index].clone());
            }
        }
        if self.is_mapped {
            return Err(LabelError::Unmapped {
                value: cell.excerpt(),
            });
        }
        let error = match Gold::of_label_or_fraction(keys, cell, LevelNumbers::Unstated) {
            Ok(gold) => return Ok(Some(gold)),
            Err(error) => error,
        };
        // A cell may hold a level's index or a soft label, which may be JSON text.
        let nested = parse_embedded_json(cell.clone());
        let gold = if nested.get(INDEX_KEY).is_some() && !keys.has_name(INDEX_KEY) {
            Gold::hard(keys.index_of(&nested, LevelNumbers::Unstated)?)
        } else if nested.as_object().is_some() || is_list_of_numbers(&nested) {
            Gold::soft(keys.distribution(&nested, LevelNumbers::Unstated)?)
        } else {
            return Err(error);
        };
        Ok(Some(gold))
    }

    /// The soft label that the cells of the columns `name:option` give, unless all are empty.
    fn target_in(
        &self,
        mut shares: Object,
        keys: &OptionKeys,
    ) -> Result<Option<Vec<f64>>, LabelError> {
        if shares.values().all(is_empty) {
            return Ok(None);
        }
        shares.retain(|_, share| !is_empty(share) || !self.is_mapped);
        let mut by_option = vec![None; keys.names().len()];
        let mut left_out = 0.0;
        if self.is_mapped {
            for (value, share) in shares {
                match self.answer_in(&Json::String(value), keys)? {
                    Some(gold) => {
                        *by_option[gold.option].get_or_insert(0.0) += required_number(&share)?;
                    }
                    None => left_out += number_in(&share).unwrap_or_default(),
                }
            }
        } else {
            shares.retain(|option, share| {
                let is_option = keys.has_name(option) || self.listed_values.find(option).is_none();
                if !is_option {
                    left_out += number_in(share).unwrap_or_default();
                }
                is_option
            });
            by_option = keys.numbers_by_option(&Json::Object(shares), LevelNumbers::Unstated)?;
        }
        let target = keys.complete_shares(by_option, left_out, LevelNumbers::Unstated)?;
        Ok(Some(target))
    }
}

fn is_list_of_numbers(cell: &Json) -> bool {
    matches!(cell, Json::Array(items) if items.iter().all(|item| item.as_f64().is_some()))
}

fn is_empty(cell: &Json) -> bool {
    *cell == Json::Null || cell.as_str().is_some_and(|text| text.trim().is_empty())
}
