//! Combines a row that has no questions of its own with a [`QuestionFile`], into a row of Fulmen's
//! own format. A *flat* row is one whose record and answers are in plain columns.

use fulmen_decision::json::{Json, JsonStyle, Object};

use super::error::RowError;
use super::question_file::QuestionFile;
use super::template::{fill_template, missing_column, required_cell};
use crate::files::{find_field, normalize_name, parse_embedded_json, parse_number};

/// The columns that describe a row, and are neither its record nor its answers.
const METADATA_COLUMNS: [&str; 4] = ["id", "group", "family", "tier"];

/// Whether a row holds its answers in an object keyed by question id, and not in columns.
pub(super) fn has_keyed_answers(row: &Object) -> bool {
    ["labels", "targets", "gold", "expected"]
        .into_iter()
        .any(|key| find_field(row, key).and_then(Json::as_object).is_some())
}

impl QuestionFile {
    /// Builds a whole row from a flat one. A table must have a column for every question, while a
    /// JSON row may leave questions unanswered.
    pub fn expand_flat_row(&self, row: &Object, is_table: bool) -> Result<Object, RowError> {
        // Some tools nest the record's cells, the answers or the row's own questions in an object.
        let nested = |key: &str| row.get(key).and_then(Json::as_object);
        let cells = nested("fields").unwrap_or(row);
        let answer_cells = nested("values").or(nested("answers")).unwrap_or(row);
        let mut questions = nested("questions").unwrap_or(&self.questions).clone();

        let mut labels = Object::new();
        let mut targets = Object::new();
        for (id, question) in &mut questions {
            let columns = self.answer_columns_of(id);
            let weights = option_weights(answer_cells, &columns);
            if let Some(value) = columns
                .iter()
                .find_map(|column| find_field(answer_cells, column))
            {
                labels.insert(id.clone(), self.label_of_cell(id, question, value)?);
            } else if is_table && weights.is_empty() {
                return Err(missing_column(answer_cells, columns[0]));
            }

            let mut target = Object::new();
            for (option, weight) in weights {
                if *weight != Json::Null {
                    let label = self.label_of_cell(id, question, &Json::String(option.into()))?;
                    target.insert(label.to_text(JsonStyle::Compact), weight.clone());
                }
            }
            if !target.is_empty() {
                targets.insert(id.clone(), Json::Object(target));
            }

            if self.instructions_are_templates
                && let Json::Object(question) = question
                && let Some(Json::String(instructions)) = question.get_mut("instructions")
            {
                *instructions = fill_template(instructions, cells)?;
            }
        }

        let mut expanded = Object::new();
        for key in METADATA_COLUMNS {
            if !self.is_answer_column(key)
                && let Some(value) = find_field(row, key)
            {
                expanded.insert(key.into(), value.clone());
            }
        }
        expanded.insert("state".into(), self.record(row, cells)?);
        expanded.insert("questions".into(), Json::Object(questions));
        expanded.insert("labels".into(), Json::Object(labels));
        expanded.insert("targets".into(), Json::Object(targets));
        if let Some(images) = self.images(cells)? {
            expanded.insert("images".into(), images);
        }
        Ok(expanded)
    }

    /// Adds the questions to a row that has [keyed answers](has_keyed_answers). The row's record
    /// and images are set too, if this file names their columns.
    pub fn add_questions_to(&self, row: &mut Object) -> Result<(), RowError> {
        if self.state.is_some() {
            let record = self.record(row, row)?;
            row.insert("state".into(), record);
        }
        row.insert("questions".into(), Json::Object(self.questions.clone()));
        if let Some(images) = self.images(row)? {
            row.insert("images".into(), images);
        }
        Ok(())
    }

    /// A column of a flat row that seems to hold images, although this file names no such column.
    pub fn ignored_image_column<'a>(&self, row: &'a Object) -> Option<&'a String> {
        if !self.image_columns.is_empty() || has_keyed_answers(row) {
            return None;
        }
        row.keys().find(|column| {
            normalize_name(column).starts_with("image") && !self.is_answer_column(column)
        })
    }

    /// The array of the images in a row's image columns, or `None` if those cells are all empty.
    fn images(&self, cells: &Object) -> Result<Option<Json>, RowError> {
        let mut images = Vec::new();
        for column in &self.image_columns {
            match parse_embedded_json(required_cell(cells, column)?.clone()) {
                Json::Null => {}
                Json::Array(several) => images.extend(several),
                image => images.push(image),
            }
        }
        Ok((!images.is_empty()).then_some(Json::Array(images)))
    }

    /// Turns a cell into the label of question `id`, by that question's `left_out` and `map`. The
    /// label is null if the cell is empty or left out.
    fn label_of_cell(&self, id: &str, question: &Json, value: &Json) -> Result<Json, RowError> {
        let canonical = canonical_text(value);
        let is_left_out = match self.answer_setting(id, "left_out") {
            Some(Json::Array(values)) => values
                .iter()
                .any(|other| canonical_text(other) == canonical),
            _ => false,
        };
        if *value == Json::Null || is_left_out {
            return Ok(Json::Null);
        }

        if let Some(Json::Object(map)) = self.answer_setting(id, "map")
            && !map.is_empty()
        {
            if let Some(label) = map.get(&value.to_text(JsonStyle::Compact)) {
                return Ok(label.clone());
            }
            for (key, label) in map {
                if canonical_text(&Json::String(key.clone())) == canonical {
                    return Ok(label.clone());
                }
            }
            return Err(RowError::UnmappedValue {
                question: id.to_owned(),
                value: value.excerpt(),
            });
        }

        if let Some(Json::Array(levels)) = question.get("criteria")
            && let Some(number) = parse_number(value)
            && let Some(level) = conflicting_level(levels, number)
        {
            return Err(RowError::AmbiguousLevel {
                question: id.to_owned(),
                value: canonical,
                level: level.excerpt(),
            });
        }
        Ok(value.clone())
    }

    /// Builds a row's record as this file's `state` says. `cells` are the row's own fields, or
    /// those that it nests under `fields`.
    fn record(&self, row: &Object, cells: &Object) -> Result<Json, RowError> {
        let mut entries = Object::new();
        match &self.state {
            None => return self.default_record(row, cells),
            Some(Json::Array(columns)) => {
                for column in columns {
                    let column = state_text(column)?;
                    entries.insert(column.to_owned(), required_cell(cells, column)?.clone());
                }
            }
            Some(Json::Object(templates)) => {
                for (key, template) in templates {
                    let text = fill_template(state_text(template)?, cells)?;
                    entries.insert(key.clone(), Json::String(text));
                }
            }
            Some(column_or_template) => {
                let text = state_text(column_or_template)?;
                return if text.contains('{') {
                    fill_template(text, cells).map(Json::String)
                } else {
                    non_empty_record(required_cell(cells, text)?)
                };
            }
        }
        let is_blank = |value: &Json| *value == Json::Null || value.as_str() == Some("");
        if entries.values().all(is_blank) {
            return Err(RowError::EmptyRecord);
        }
        Ok(Json::Object(entries))
    }

    /// The record if this file has no `state`: the column `state` or `text`, or else the only
    /// column without another use. A row with images may have no record.
    fn default_record(&self, row: &Object, cells: &Object) -> Result<Json, RowError> {
        let record = find_field(row, "state")
            .or_else(|| find_field(cells, "text"))
            .or_else(|| self.only_unused_cell(cells));
        if record.is_none_or(|record| *record == Json::Null) && self.images(cells)?.is_some() {
            return Ok(Json::String(String::new()));
        }
        non_empty_record(record.ok_or(RowError::NoRecordColumn)?)
    }

    /// The one cell that holds no image, answer or metadata. If there are several, none is chosen,
    /// because any of them could leak the answer into the prompt.
    fn only_unused_cell<'a>(&self, cells: &'a Object) -> Option<&'a Json> {
        let mut unused = cells.iter().filter(|(column, _)| {
            let name = normalize_name(column);
            let is_image = self
                .image_columns
                .iter()
                .any(|image| normalize_name(image) == name);
            !is_image
                && !self.is_answer_column(column)
                && !METADATA_COLUMNS.contains(&name.as_str())
        });
        let (_, cell) = unused.next()?;
        unused.next().is_none().then_some(cell)
    }
}

/// The option and the cell of each column `name:option` whose name is one of `answer_columns`.
/// Together, these cells are a soft label.
fn option_weights<'a>(cells: &'a Object, answer_columns: &[&str]) -> Vec<(&'a str, &'a Json)> {
    let mut weights = Vec::new();
    for (column, weight) in cells {
        let Some((name, option)) = column.split_once(':') else {
            continue;
        };
        let name = normalize_name(name);
        if answer_columns
            .iter()
            .any(|answer_column| normalize_name(answer_column) == name)
        {
            weights.push((option.trim(), weight));
        }
    }
    weights
}

/// A cell's text for loose comparison: a number in its shortest form, or else trimmed lower case.
fn canonical_text(value: &Json) -> String {
    match parse_number(value) {
        Some(number) => number.to_string(),
        None => value.to_text(JsonStyle::Compact).trim().to_lowercase(),
    }
}

/// A level that makes the label `number` ambiguous, because the descriptions of the levels are
/// numbered differently from their indices.
///
/// For the levels "1. poor", "2. fair" and "3. good", the label 2 could be fair or good.
fn conflicting_level(levels: &[Json], number: f64) -> Option<&Json> {
    let described_index = levels
        .iter()
        .position(|level| leading_number(level) == Some(number));
    if let Some(index) = described_index
        && index as f64 != number
    {
        return Some(&levels[index]);
    }
    // If all levels are numbered consecutively, but not from 0, every number is ambiguous.
    let numerals: Vec<f64> = levels.iter().map(leading_number).collect::<Option<_>>()?;
    let starts_at_zero = *numerals.first()? == 0.0;
    let is_consecutive = numerals
        .array_windows()
        .all(|[low, high]| high - low == 1.0);
    (is_consecutive && !starts_at_zero).then_some(&levels[0])
}

/// The integer at the start of a level's description, such as the 2 of "2. fair".
fn leading_number(level: &Json) -> Option<f64> {
    let text = level.to_text(JsonStyle::Compact);
    let after_number = text
        .trim_start_matches(['-', '+'])
        .trim_start_matches(|c: char| c.is_ascii_digit());
    text[..text.len() - after_number.len()].parse().ok()
}

/// A column's name or a template in the `state` setting, which must be a string.
fn state_text(value: &Json) -> Result<&str, RowError> {
    value.as_str().ok_or(RowError::InvalidStateSetting)
}

fn non_empty_record(record: &Json) -> Result<Json, RowError> {
    if *record == Json::Null {
        return Err(RowError::EmptyRecord);
    }
    Ok(record.clone())
}
