//! A file of questions that all rows of a dataset share: Fulmen's own, mlx-decision's
//! `dataset.json`, or a laya-finetune task. It also says which columns hold each row's record,
//! images, answers, id and group.
//!
//! mlx-decision, laya and laya-finetune are other projects that train decision models.

use std::path::Path;
use std::sync::Arc;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{Request, RequestError};
use fulmen_formats::{FormatError, did_you_mean, sha256, text};

use super::answer_columns::{AnswerColumns, LABEL_COLUMN};
use super::dialects::normalize_case;
use super::error::QuestionFileError;
use super::metadata_columns::MetadataColumns;
use super::question_syntax::{
    check_answer_keys, check_file_keys, check_question_keys, holds_questions, parse_document,
};
use super::shared_questions::SharedQuestions;
use crate::files::normalize_name;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The default names of the column that holds the record.
pub(super) const RECORD_COLUMNS: [&str; 2] = ["state", "text"];
/// The keys that show a file to be mlx-decision's or laya-finetune's. Those tools keep settings of
/// their own in it, so its other keys are not checked.
const FOREIGN_KEYS: [&str; 3] = ["format", "splits", "fields"];

/// Shared questions, and the layout of the rows that answer them.
pub(super) struct QuestionFile {
    /// The hash of the file's text.
    pub sha256: String,
    /// The questions by their id.
    pub questions: Object,
    /// The same questions, parsed. A file may have none, if its rows have their own.
    pub shared: Option<Arc<SharedQuestions>>,
    /// Where the record comes from: a column, a list of columns, a template, or an object of
    /// templates.
    pub state: Option<Json>,
    /// The columns that hold images.
    pub image_columns: Vec<String>,
    /// By question id: the `column` of its answers, a `map` from that column's values to labels,
    /// and the values that are `left_out`.
    pub answer_settings: Object,
    /// The columns that answer `questions`.
    pub answers: AnswerColumns,
    /// The columns of each row's id, group, family and tier.
    pub metadata: MetadataColumns,
    /// Whether the questions' instructions are templates, as they are in laya-finetune.
    pub instructions_are_templates: bool,
    /// Whether a flat row's answers are read. Otherwise they may be missing or wrong.
    pub reads_answers: bool,
}

impl QuestionFile {
    /// The name of the file that mlx-decision keeps in the same folder as its rows.
    pub const SIDECAR_NAME: &str = "dataset.json";

    /// Reads a JSON or YAML file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let bytes = text::read_bytes(&crate::host::file_behind(path), MAX_FILE_BYTES)?;
        let source = text::decode(path, &bytes)?;
        Self::parse(&source).map_err(|error| FormatError::invalid(path, error))
    }

    pub fn parse(source: &str) -> Result<Self, QuestionFileError> {
        let Json::Object(mut fields) = parse_document(source)? else {
            return Err(QuestionFileError::MissingQuestions);
        };
        let has_settings = fields
            .iter()
            .any(|(key, value)| key == "answers" || key == "splits" || holds_questions(key, value));
        if !has_settings {
            // The whole document is an object of questions.
            fields = Object::from([("questions".into(), Json::Object(fields))]);
        }
        let is_foreign = FOREIGN_KEYS.iter().any(|&key| fields.contains_key(key));
        if !is_foreign {
            check_file_keys(&mut fields)?;
        }
        normalize_case(&mut fields);
        // mlx-decision uses `images` in its own way.
        if fields.contains_key("splits") {
            fields.shift_remove("images");
        }

        let document = Json::Object(fields);
        let mut questions = keyed_object(&document, "questions")?;
        let mut answer_settings = keyed_object(&document, "answers")?;
        translate_laya_options(&mut questions, &mut answer_settings);
        if !is_foreign {
            check_question_keys(&mut questions)?;
        }
        if document.get("splits").is_none() {
            check_answer_keys(&mut answer_settings)?;
        }
        let mut shared = None;
        let mut answers = AnswerColumns::none();
        if !questions.is_empty() {
            check_answered_questions(&questions, &answer_settings)?;
            let parsed = shared.insert(Arc::new(SharedQuestions::new(&questions)?));
            answers = AnswerColumns::new(&questions, &parsed.request, &answer_settings)
                .map_err(|cause| QuestionFileError::Answers(Box::new(cause)))?;
        }
        Ok(Self {
            sha256: sha256(source),
            questions,
            shared,
            state: document.get("state").cloned(),
            image_columns: image_columns(&document)?,
            answer_settings,
            metadata: MetadataColumns::new(&document, &answers)?,
            answers,
            instructions_are_templates: document.get("fields").is_some(),
            reads_answers: true,
        })
    }

    /// Makes this file read nothing of a row but its request and its id.
    pub fn ignore_labels(&mut self) {
        self.reads_answers = false;
        self.metadata.read_only_id();
    }

    /// Whether a table with these columns can be read without a file of questions.
    pub fn is_needless_for(columns: &[String]) -> bool {
        let has_column = |name: &str| columns.iter().any(|column| normalize_name(column) == name);
        RECORD_COLUMNS.into_iter().any(has_column)
            && [LABEL_COLUMN, "questions", "question"]
                .into_iter()
                .any(has_column)
    }

    /// The names of all columns that may hold answers.
    pub fn answer_columns(&self) -> Vec<&str> {
        self.answers.names()
    }

    /// Whether `column` holds a question's labels or, as `name:option`, the soft-label weights of
    /// one of its options.
    pub fn is_answer_column(&self, column: &str) -> bool {
        self.answers.contains(column)
    }
}

/// A request that has these questions and no record.
pub(super) fn parse_questions(questions: &Object) -> Result<Request, RequestError> {
    let mut request = Object::from([
        ("state".into(), Json::Null),
        ("questions".into(), Json::Object(questions.clone())),
    ]);
    normalize_case(&mut request);
    Request::from_json(&Json::Object(request), Default::default())
}

/// Rewrites laya-finetune's `options` and named `levels` as `criteria`.
fn translate_laya_options(questions: &mut Object, answer_settings: &mut Object) {
    let description = |option: &Json| option.get("criteria").unwrap_or(option).clone();
    for (id, question) in questions {
        let Json::Object(question) = question else {
            continue;
        };
        if let Some(Json::Object(options)) = question.get("options") {
            let criteria = options
                .iter()
                .map(|(key, option)| (key.clone(), description(option)))
                .collect();
            question.shift_remove("options");
            question.insert("criteria".into(), Json::Object(criteria));
        } else if let Some(Json::Object(levels)) = question.get("levels") {
            // The rows name a level, so each name is mapped to the level's index.
            let index_by_name: Object = levels
                .keys()
                .enumerate()
                .map(|(index, name)| (name.clone(), Json::Integer(index.to_string())))
                .collect();
            let settings = answer_settings
                .entry(id.clone())
                .or_insert(Json::Object(Object::new()));
            if let Json::Object(settings) = settings {
                let map = Json::Object(index_by_name);
                settings.entry("map".into()).or_insert(map);
            }
            let criteria = levels.values().map(description).collect();
            question.shift_remove("levels");
            question.insert("criteria".into(), Json::Array(criteria));
        }
    }
}

/// Checks that `answers` names no other question.
fn check_answered_questions(questions: &Object, answers: &Object) -> Result<(), QuestionFileError> {
    match answers.keys().find(|id| !questions.contains_key(*id)) {
        None => Ok(()),
        Some(id) => Err(QuestionFileError::UnknownQuestion {
            question: id.clone(),
            suggestion: did_you_mean(id, questions.keys()),
        }),
    }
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
