//! Questions that all rows share: Fulmen's own file, mlx-decision's `dataset.json`, or a laya-finetune task.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_decision::Request;
use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::{FormatError, sha256, text};

use super::dialects;
use super::template::{cell, fill};
use crate::files::{Numbered, field, folded, number, unpacked};

const MAX_BYTES: u64 = 4 << 20;
const RECORD_COLUMNS: [&str; 2] = ["state", "text"];
const LABEL_COLUMN: &str = "label";
const ROW_COLUMNS: [&str; 4] = ["id", "group", "family", "tier"];
/// As many as any contract has labels for.
const MAX_INFERRED_OPTIONS: usize = 255;

pub(super) struct QuestionFile {
    pub sha256: String,
    questions: Object,
    /// A column, a list of columns, a template, or an object of templates.
    state: Option<Json>,
    /// The columns that hold images.
    images: Vec<String>,
    /// By question id: its `column`, a `map` from that column's values to labels, and the values `left_out`.
    answers: Object,
    /// laya-finetune's instructions are templates too.
    fills_instructions: bool,
}

impl QuestionFile {
    /// The name that mlx-decision gives it, beside the rows.
    pub const BESIDE: &str = "dataset.json";

    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let source = text::decode(path, &text::read_bytes(path, MAX_BYTES)?)?;
        Self::parse(&source).map_err(|reason| FormatError::invalid(path, reason))
    }

    fn parse(source: &str) -> Result<Self, String> {
        let json = match source.trim_start().starts_with('{') {
            true => source.to_owned(),
            false => serde_saphyr::from_str_with_options::<serde_json::Value>(
                source,
                serde_saphyr::options! { strict_booleans: true, with_snippet: false },
            )
            .map_err(|error| format!("neither JSON nor valid YAML: {error}"))?
            .to_string(),
        };
        let mut whole = Json::parse(&json).map_err(|error| error.to_string())?;
        if let Json::Object(fields) = &mut whole
            && field(fields, "questions").is_some()
        {
            dialects::tidy(fields);
        }
        let object = |key| {
            whole
                .get(key)
                .map(|value| {
                    value
                        .as_object()
                        .cloned()
                        .ok_or(format!("\"{key}\" must be an object keyed by question id"))
                })
                .transpose()
        };
        let is_bare = ["questions", "answers", "splits"]
            .iter()
            .all(|key| whole.get(key).is_none());
        let questions = if is_bare {
            whole.as_object().cloned()
        } else {
            Some(object("questions")?.unwrap_or_default())
        };
        let images = match whole
            .get("images")
            .filter(|_| !is_bare && whole.get("splits").is_none())
        {
            Some(Json::Array(columns)) => columns.iter().map(Json::as_str).collect(),
            Some(column) => column.as_str().map(|column| vec![column]),
            None => Some(Vec::new()),
        };
        let mut file = Self {
            images: images
                .ok_or("\"images\" must be a column's name, or a list of those")?
                .into_iter()
                .map(String::from)
                .collect(),
            sha256: sha256(source),
            questions: questions
                .ok_or("expected \"questions\", with each question under its id")?,
            state: whole.get("state").filter(|_| !is_bare).cloned(),
            answers: object("answers")?.unwrap_or_default(),
            fills_instructions: !is_bare && whole.get("fields").is_some(),
        };
        file.adopt_laya_options();
        let mut settings = file
            .answers
            .values()
            .filter_map(Json::as_object)
            .flat_map(Object::keys);
        // mlx-decision keeps keys of its own there.
        if let Some(key) = settings
            .find(|key| !["column", "map", "left_out"].contains(&key.as_str()))
            .filter(|_| whole.get("splits").is_none())
        {
            return Err(format!(
                "\"answers\" has the key {key:?}; use column, map or left_out"
            ));
        }
        if !file.questions.is_empty() {
            let mut probe = Object::from([
                ("state".into(), Json::Null),
                ("questions".into(), Json::Object(file.questions.clone())),
            ]);
            dialects::tidy(&mut probe);
            Request::from_json(&Json::Object(probe), Default::default())
                .map_err(|error| error.to_string())?;
            if let Some(stray) = file
                .answers
                .keys()
                .find(|id| !file.questions.contains_key(*id))
            {
                return Err(format!(
                    "\"answers\" names {stray:?}, which is not one of the questions"
                ));
            }
        }
        Ok(file)
    }

    /// laya-finetune has `options` and named `levels` in place of `criteria`.
    fn adopt_laya_options(&mut self) {
        for (id, question) in &mut self.questions {
            let Json::Object(question) = question else {
                continue;
            };
            let description = |option: Json| option.get("criteria").cloned().unwrap_or(option);
            if let Some(Json::Object(options)) = question.shift_remove("options") {
                question.insert(
                    "criteria".into(),
                    Json::Object(
                        options
                            .into_iter()
                            .map(|(key, option)| (key, description(option)))
                            .collect(),
                    ),
                );
            } else if let Some(Json::Object(levels)) = question.shift_remove("levels") {
                let map = levels
                    .keys()
                    .enumerate()
                    .map(|(at, key)| (key.clone(), Json::Integer(at.to_string())));
                let map = Json::Object([("map".into(), Json::Object(map.collect()))].into());
                self.answers.entry(id.clone()).or_insert(map);
                question.insert(
                    "criteria".into(),
                    Json::Array(levels.into_values().map(description).collect()),
                );
            }
        }
    }

    /// As in laya, a table of `text` and `label` is one choice among the labels that it holds, which are returned too.
    pub fn infer(rows: &Numbered<Object>) -> Result<(Self, Json), String> {
        if rows.iter().any(|(_, row)| {
            row.as_ref()
                .is_ok_and(|row| field(row, "question").is_some())
        }) {
            return Err(
                "each row has its own question; name the columns under \"state\" in a file of --questions"
                    .into(),
            );
        }
        let labels = rows
            .iter()
            .filter_map(|(_, row)| field(row.as_ref().ok()?, LABEL_COLUMN))
            .filter(|label| **label != Json::Null);
        let mut options = BTreeMap::new();
        for label in labels.map(|label| {
            number(label)
                .filter(|whole| whole.fract() == 0.0 && whole.abs() < 1e9)
                .map_or(label.to_text(JsonStyle::Compact), |whole| whole.to_string())
        }) {
            let spelling = options.entry(label.to_lowercase()).or_insert(label.clone());
            *spelling = label.max(spelling.clone());
        }
        let count = options.len();
        if !(2..=MAX_INFERRED_OPTIONS).contains(&count) {
            return Err(format!(
                "its labels have {count} different values, which make no choice; name the questions with --questions"
            ));
        }
        let names = Json::Array(options.values().cloned().map(Json::String).collect());
        let criteria = serde_json::Map::from_iter(
            options
                .into_values()
                .map(|option| (option, serde_json::Value::Null)),
        );
        Ok((
            Self::parse(&serde_json::json!({LABEL_COLUMN: {"criteria": criteria}}).to_string())?,
            names,
        ))
    }

    /// Advice, if a row that takes its answers from columns seems to have an image that would not be read.
    pub fn unread_image(&self, row: &Object) -> Option<String> {
        let column = row.keys().find(|column| {
            self.images.is_empty()
                && folded(column).starts_with("image")
                && !self.holds_answers(column)
        })?;
        let has_columns = ["labels", "targets", "gold", "expected"]
            .iter()
            .all(|key| field(row, key).and_then(Json::as_object).is_none());
        has_columns.then(|| format!("the column {column:?} is not read as an image; if it holds some, name it under \"images\" in a file of --questions"))
    }

    /// Whether a table with these columns needs no such file.
    pub fn is_needless_for(columns: &[String]) -> bool {
        let has = |name: &str| columns.iter().any(|column| folded(column) == name);
        RECORD_COLUMNS.into_iter().any(has)
            && [LABEL_COLUMN, "questions", "question"].into_iter().any(has)
    }

    /// The names that a question's column of answers may have, the likeliest first.
    fn columns_of<'a>(&'a self, id: &'a str) -> Vec<&'a str> {
        match self
            .answers
            .get(id)
            .and_then(|answer| answer.get("column")?.as_str())
        {
            Some(column) => vec![column],
            None => [id]
                .into_iter()
                .chain((self.questions.len() == 1).then_some(LABEL_COLUMN))
                .collect(),
        }
    }

    /// The names of all columns that may hold answers.
    pub fn answer_columns(&self) -> Vec<&str> {
        self.questions
            .keys()
            .flat_map(|id| self.columns_of(id))
            .collect()
    }

    /// Whether `column` holds answers, or as `name:option` one option's shares.
    pub fn holds_answers(&self, column: &str) -> bool {
        let names = [
            folded(column),
            folded(column.split(':').next().unwrap_or_default()),
        ];
        self.answer_columns()
            .into_iter()
            .any(|name| names.contains(&folded(name)))
    }

    /// A row in Fulmen's own form, from its cells. A table must have every question's column.
    pub fn complete(&self, row: &Object, is_table: bool) -> Result<Object, String> {
        let inner = |key: &str| row.get(key).and_then(Json::as_object);
        let cells = inner("fields").unwrap_or(row);
        let mut questions = inner("questions").unwrap_or(&self.questions).clone();
        let (mut labels, mut targets) = (Object::new(), Object::new());
        for (id, question) in &mut questions {
            let (answers, columns) = (
                inner("values").or(inner("answers")).unwrap_or(row),
                self.columns_of(id),
            );
            let spread = Vec::from_iter(answers.iter().filter_map(|(column, share)| {
                let (name, option) = column.split_once(':')?;
                columns
                    .iter()
                    .any(|own| folded(own) == folded(name))
                    .then(|| (Json::String(option.trim().into()), share))
            }));
            match columns.iter().find_map(|column| field(answers, column)) {
                Some(value) => _ = labels.insert(id.clone(), self.label(id, question, value)?),
                None if is_table && spread.is_empty() => _ = cell(answers, columns[0])?,
                None => {}
            }
            let mut shares = Object::new();
            for (option, share) in spread
                .into_iter()
                .filter(|(_, share)| **share != Json::Null)
            {
                shares.insert(
                    self.label(id, question, &option)?
                        .to_text(JsonStyle::Compact),
                    share.clone(),
                );
            }
            targets.extend((!shares.is_empty()).then(|| (id.clone(), Json::Object(shares))));
            if let (Json::Object(question), true) = (question, self.fills_instructions)
                && let Some(Json::String(instructions)) = question.get_mut("instructions")
            {
                *instructions = fill(instructions, cells)?;
            }
        }
        let own = ROW_COLUMNS
            .into_iter()
            .filter(|key| !self.holds_answers(key))
            .filter_map(|key| Some((key, field(row, key)?.clone())));
        let made = [
            ("state", self.record(row, cells)?),
            ("questions", Json::Object(questions)),
            ("labels", Json::Object(labels)),
            ("targets", Json::Object(targets)),
        ];
        Ok(own
            .chain(made)
            .chain(self.images_in(cells)?)
            .map(|(key, value)| (key.to_owned(), value))
            .collect())
    }

    /// A row's `images`, if this file names their columns. An empty cell is no image.
    fn images_in(&self, cells: &Object) -> Result<Option<(&'static str, Json)>, String> {
        let mut images = Vec::new();
        for column in &self.images {
            match unpacked(cell(cells, column)?.clone()) {
                Json::Null => {}
                Json::Array(several) => images.extend(several),
                one => images.push(one),
            }
        }
        Ok((!images.is_empty()).then_some(("images", Json::Array(images))))
    }

    /// Gives a row that has its own labels the questions, and its record if this file says what that is.
    pub fn supplement(&self, row: &mut Object) -> Result<(), String> {
        if self.state.is_some() {
            row.insert("state".into(), self.record(row, row)?);
        }
        row.insert("questions".into(), Json::Object(self.questions.clone()));
        row.extend(
            self.images_in(row)?
                .map(|(key, images)| (key.into(), images)),
        );
        Ok(())
    }

    fn label(&self, id: &str, question: &Json, value: &Json) -> Result<Json, String> {
        let spell = |value: &Json| {
            number(value).map_or(
                value.to_text(JsonStyle::Compact).trim().to_lowercase(),
                |number| number.to_string(),
            )
        };
        let (setting, spelled) = (|key| self.answers.get(id)?.get(key), spell(value));
        if *value == Json::Null
            || matches!(setting("left_out"), Some(Json::Array(values)) if values.iter().any(|other| spell(other) == spelled))
        {
            return Ok(Json::Null);
        }
        if let Some(map) = setting("map")
            .and_then(Json::as_object)
            .filter(|map| !map.is_empty())
        {
            let alike = || {
                map.iter()
                    .find(|(key, _)| spell(&Json::String((*key).clone())) == spelled)
                    .map(|(_, label)| label)
            };
            let label = map
                .get(&value.to_text(JsonStyle::Compact))
                .or_else(alike)
                .cloned();
            return label.ok_or_else(|| {
                format!(
                    "question {id:?}: the value {} is in neither its map nor its left_out; add it to one",
                    value.excerpt()
                )
            });
        }
        let levels = if let Some(Json::Array(levels)) = question.get("criteria") {
            &levels[..]
        } else {
            &[]
        };
        let numerals: Option<Vec<f64>> = levels.iter().map(leading_number).collect();
        let is_shifted = |numerals: &Vec<f64>| {
            numerals.first().is_some_and(|&first| first != 0.0)
                && numerals
                    .array_windows()
                    .all(|[low, high]| high - low == 1.0)
        };
        let Some(given) = number(value) else {
            return Ok(value.clone());
        };
        let named = levels
            .iter()
            .position(|level| leading_number(level) == Some(given))
            .filter(|&at| at as f64 != given);
        match named.or(numerals.filter(is_shifted).map(|_| 0)) {
            Some(at) => Err(format!(
                "question {id:?}: {spelled} could be an index, or count as the level {} does; say which in answers.{id}.map",
                levels[at].excerpt()
            )),
            None => Ok(value.clone()),
        }
    }

    fn record(&self, row: &Object, cells: &Object) -> Result<Json, String> {
        let text = |value: &Json| {
            value
                .as_str()
                .map(String::from)
                .ok_or("\"state\" in the questions' file must hold columns' names or templates")
        };
        let entries: Result<Object, String> = match &self.state {
            None => {
                let mut others = cells.keys().filter(|column| {
                    self.images
                        .iter()
                        .all(|image| folded(image) != folded(column))
                        && !self.holds_answers(column)
                        && !ROW_COLUMNS.contains(&folded(column).as_str())
                });
                let only = others
                    .next()
                    .filter(|_| others.next().is_none())
                    .map(|column| &cells[column]);
                // With several columns, any could give the answer away.
                let found = field(row, "state").or(field(cells, "text")).or(only);
                if found.is_none_or(|found| *found == Json::Null)
                    && self.images_in(cells)?.is_some()
                {
                    return Ok(Json::String(String::new()));
                }
                return filled(found.ok_or("no column is called state or text; name the record's columns under \"state\" in the questions' file")?);
            }
            Some(Json::Array(columns)) => columns
                .iter()
                .map(|column| Ok((text(column)?, cell(cells, &text(column)?)?.clone())))
                .collect(),
            Some(Json::Object(templates)) => templates
                .iter()
                .map(|(key, template)| {
                    Ok((key.clone(), Json::String(fill(&text(template)?, cells)?)))
                })
                .collect(),
            Some(one) if text(one)?.contains('{') => {
                return fill(&text(one)?, cells).map(Json::String);
            }
            Some(one) => return filled(cell(cells, &text(one)?)?),
        };
        let is_blank = |entries: &Object| {
            entries
                .values()
                .all(|entry| *entry == Json::Null || entry.as_str() == Some(""))
        };
        filled(
            &Some(entries?)
                .filter(|entries| !is_blank(entries))
                .map_or(Json::Null, Json::Object),
        )
    }
}

/// The 2 of "2. fair".
fn leading_number(level: &Json) -> Option<f64> {
    let text = level.to_text(JsonStyle::Compact);
    let digits = text
        .trim_start_matches(['-', '+'])
        .trim_start_matches(|c: char| c.is_ascii_digit());
    text[..text.len() - digits.len()].parse().ok()
}

fn filled(record: &Json) -> Result<Json, String> {
    if *record == Json::Null {
        Err("its record is empty; fill it in, or delete the row".into())
    } else {
        Ok(record.clone())
    }
}

/// A table's row that has its own questions, as JSON in a cell.
pub(super) fn unpack(row: &Object) -> Object {
    row.iter()
        .map(|(column, cell)| {
            (
                if folded(column) == "text" {
                    "state".into()
                } else {
                    column.clone()
                },
                unpacked(cell.clone()),
            )
        })
        .collect()
}
