//! A file of questions that all rows of a dataset share: Fulmen's own, mlx-decision's
//! `dataset.json`, or a laya-finetune task. It also says which columns hold each row's record,
//! images and answers.
//!
//! mlx-decision, laya and laya-finetune are other projects that train decision models.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_decision::Request;
use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::{FormatError, sha256, text};

use super::dialects::normalize_case;
use super::error::QuestionFileError;
use crate::files::{find_field, normalize_name, parse_number};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The default names of the column that holds the record.
const RECORD_COLUMNS: [&str; 2] = ["state", "text"];
/// The default name of the column that holds the answer, if there is only one question.
const LABEL_COLUMN: &str = "label";
/// The settings that `answers` may have for a question.
const ANSWER_SETTINGS: [&str; 3] = ["column", "map", "left_out"];
/// No prompt contract has labels for more options than this.
const MAX_INFERRED_OPTIONS: usize = 255;

/// Shared questions, and the layout of the rows that answer them.
pub(super) struct QuestionFile {
    /// The hash of the file's text.
    pub sha256: String,
    /// The questions by their id.
    pub questions: Object,
    /// Where the record comes from: a column, a list of columns, a template, or an object of
    /// templates.
    pub state: Option<Json>,
    /// The columns that hold images.
    pub image_columns: Vec<String>,
    /// By question id: the `column` of its answers, a `map` from that column's values to labels,
    /// and the values that are `left_out`.
    pub answer_settings: Object,
    /// Whether the questions' instructions are templates, as they are in laya-finetune.
    pub instructions_are_templates: bool,
}

impl QuestionFile {
    /// The name of the file that mlx-decision keeps in the same folder as its rows.
    pub const SIDECAR_NAME: &str = "dataset.json";

    /// Reads a JSON or YAML file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let source = text::decode(path, &text::read_bytes(path, MAX_FILE_BYTES)?)?;
        Self::parse(&source).map_err(|error| FormatError::invalid(path, error))
    }

    fn parse(source: &str) -> Result<Self, QuestionFileError> {
        let mut document = parse_json_or_yaml(source)?;
        if let Json::Object(fields) = &mut document
            && find_field(fields, "questions").is_some()
        {
            normalize_case(fields);
        }
        let has = |key: &str| document.get(key).is_some();
        // Only mlx-decision's file has `splits`. It uses `images` and `answers` in its own ways.
        let is_mlx_decision = has("splits");
        let has_settings = has("questions") || has("answers") || is_mlx_decision;

        let mut file = Self {
            sha256: sha256(source),
            questions: Object::new(),
            state: None,
            image_columns: Vec::new(),
            answer_settings: Object::new(),
            instructions_are_templates: false,
        };
        if has_settings {
            file.questions = keyed_object(&document, "questions")?;
            if !is_mlx_decision {
                file.image_columns = image_columns(&document)?;
            }
            file.state = document.get("state").cloned();
            file.answer_settings = keyed_object(&document, "answers")?;
            file.instructions_are_templates = has("fields");
        } else {
            // The whole document is an object of questions.
            let questions = document
                .as_object()
                .ok_or(QuestionFileError::MissingQuestions)?;
            file.questions = questions.clone();
        }

        file.translate_laya_options();
        if !is_mlx_decision {
            file.check_answer_settings()?;
        }
        if !file.questions.is_empty() {
            file.check_questions()?;
        }
        Ok(file)
    }

    /// Rewrites laya-finetune's `options` and named `levels` as `criteria`.
    fn translate_laya_options(&mut self) {
        let description = |option: Json| option.get("criteria").cloned().unwrap_or(option);
        for (id, question) in &mut self.questions {
            let Json::Object(question) = question else {
                continue;
            };
            if let Some(Json::Object(options)) = question.shift_remove("options") {
                let criteria = options
                    .into_iter()
                    .map(|(key, option)| (key, description(option)))
                    .collect();
                question.insert("criteria".into(), Json::Object(criteria));
            } else if let Some(Json::Object(levels)) = question.shift_remove("levels") {
                // The rows name a level, so each name is mapped to the level's index.
                let index_by_name: Object = levels
                    .keys()
                    .enumerate()
                    .map(|(index, name)| (name.clone(), Json::Integer(index.to_string())))
                    .collect();
                let settings = Object::from([("map".into(), Json::Object(index_by_name))]);
                self.answer_settings
                    .entry(id.clone())
                    .or_insert(Json::Object(settings));
                let criteria = levels.into_values().map(description).collect();
                question.insert("criteria".into(), Json::Array(criteria));
            }
        }
    }

    fn check_answer_settings(&self) -> Result<(), QuestionFileError> {
        let unknown_key = self
            .answer_settings
            .values()
            .filter_map(Json::as_object)
            .flat_map(Object::keys)
            .find(|key| !ANSWER_SETTINGS.contains(&key.as_str()));
        match unknown_key {
            Some(key) => Err(QuestionFileError::UnknownAnswerSetting { key: key.clone() }),
            None => Ok(()),
        }
    }

    /// Checks that the questions make a valid request, and that `answers` names no other question.
    fn check_questions(&self) -> Result<(), QuestionFileError> {
        let mut request = Object::from([
            ("state".into(), Json::Null),
            ("questions".into(), Json::Object(self.questions.clone())),
        ]);
        normalize_case(&mut request);
        Request::from_json(&Json::Object(request), Default::default())?;
        for id in self.answer_settings.keys() {
            if !self.questions.contains_key(id) {
                return Err(QuestionFileError::UnknownQuestion {
                    question: id.clone(),
                });
            }
        }
        Ok(())
    }

    /// Infers the question of a table with the columns `text` and `label`. As in laya, it is one
    /// choice among the labels that occur. Those labels are returned too, as a JSON array.
    pub fn infer(
        columns: &[String],
        rows: impl Iterator<Item = Object>,
    ) -> Result<(Self, Json), QuestionFileError> {
        if columns
            .iter()
            .any(|name| normalize_name(name) == "question")
        {
            return Err(QuestionFileError::QuestionPerRow);
        }

        // Labels that differ only in case are one option. The spelling that sorts last is used, so
        // that the order of the rows does not matter.
        let mut spellings: BTreeMap<String, String> = BTreeMap::new();
        for label in rows.filter_map(|row| find_field(&row, LABEL_COLUMN).cloned()) {
            if label == Json::Null {
                continue;
            }
            let name = inferred_option_name(&label);
            let spelling = spellings.entry(name.to_lowercase()).or_default();
            if name > *spelling {
                *spelling = name;
            }
        }
        let count = spellings.len();
        if !(2..=MAX_INFERRED_OPTIONS).contains(&count) {
            return Err(QuestionFileError::UnusableLabelCount { count });
        }

        let labels = Json::Array(spellings.values().cloned().map(Json::String).collect());
        let criteria: serde_json::Map<String, serde_json::Value> = spellings
            .into_values()
            .map(|option| (option, serde_json::Value::Null))
            .collect();
        let source = serde_json::json!({LABEL_COLUMN: {"criteria": criteria}}).to_string();
        Ok((Self::parse(&source)?, labels))
    }

    /// Whether a table with these columns can be read without a file of questions.
    pub fn is_needless_for(columns: &[String]) -> bool {
        let has_column = |name: &str| columns.iter().any(|column| normalize_name(column) == name);
        RECORD_COLUMNS.into_iter().any(has_column)
            && [LABEL_COLUMN, "questions", "question"]
                .into_iter()
                .any(has_column)
    }

    /// One of the [`ANSWER_SETTINGS`] of a question.
    pub fn answer_setting(&self, question_id: &str, key: &str) -> Option<&Json> {
        self.answer_settings.get(question_id)?.get(key)
    }

    /// The names that a question's column of answers may have, the preferred one first.
    pub fn answer_columns_of<'a>(&'a self, question_id: &'a str) -> Vec<&'a str> {
        match self
            .answer_setting(question_id, "column")
            .and_then(Json::as_str)
        {
            Some(column) => vec![column],
            None if self.questions.len() == 1 => vec![question_id, LABEL_COLUMN],
            None => vec![question_id],
        }
    }

    /// The names of all columns that may hold answers.
    pub fn answer_columns(&self) -> Vec<&str> {
        self.questions
            .keys()
            .flat_map(|id| self.answer_columns_of(id))
            .collect()
    }

    /// Whether `column` holds a question's labels or, as `name:option`, the soft-label weights of
    /// one of its options.
    pub fn is_answer_column(&self, column: &str) -> bool {
        let accepted_names = [
            normalize_name(column),
            normalize_name(column.split(':').next().unwrap_or_default()),
        ];
        self.answer_columns()
            .into_iter()
            .any(|name| accepted_names.contains(&normalize_name(name)))
    }
}

fn parse_json_or_yaml(source: &str) -> Result<Json, QuestionFileError> {
    if source.trim_start().starts_with('{') {
        return Ok(Json::parse(source)?);
    }
    let value = serde_saphyr::from_str_with_options::<serde_json::Value>(
        source,
        serde_saphyr::options! { strict_booleans: true, with_snippet: false },
    )
    .map_err(|error| QuestionFileError::Yaml(Box::new(error)))?;
    Ok(Json::parse(&value.to_string())?)
}

/// A copy of the object under `key`. A missing key gives an empty object.
fn keyed_object(document: &Json, key: &'static str) -> Result<Object, QuestionFileError> {
    match document.get(key) {
        None => Ok(Object::new()),
        Some(Json::Object(entries)) => Ok(entries.clone()),
        Some(_) => Err(QuestionFileError::NotKeyedByQuestion { key }),
    }
}

/// Parses `images`, which is one column's name or a list of names.
fn image_columns(document: &Json) -> Result<Vec<String>, QuestionFileError> {
    let names = match document.get("images") {
        None => return Ok(Vec::new()),
        Some(Json::Array(names)) => names.as_slice(),
        Some(name) => std::slice::from_ref(name),
    };
    names
        .iter()
        .map(|name| match name {
            Json::String(name) => Ok(name.clone()),
            _ => Err(QuestionFileError::InvalidImageColumns),
        })
        .collect()
}

/// The option that a label stands for. Whole numbers are normalized, so that `2.0` is `2`.
fn inferred_option_name(label: &Json) -> String {
    /// Larger numbers are more likely ids than classes, and keep their spelling.
    const MAX_CLASS_NUMBER: f64 = 1e9;

    match parse_number(label) {
        Some(number) if number.fract() == 0.0 && number.abs() < MAX_CLASS_NUMBER => {
            number.to_string()
        }
        _ => label.to_text(JsonStyle::Compact),
    }
}
