//! One labelled row, and how it is parsed from Fulmen's own row format.

use std::collections::HashSet;
use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{Attachments, Bounds, Request, RequestError};
use serde::{Deserialize, Serialize};

use super::dialects::Dialect;
use super::error::{LabelError, RowError};
use super::fingerprint::Fingerprint;
use super::labels::{Gold, parse_box_label};
use super::option_keys::OptionKeys;
use super::shared_questions::SharedQuestions;
use crate::files::non_null_text;

/// The difficulty of a JevBench item (a labelled row). JevBench keeps each tier in a file that is
/// named after it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Tier {
    Easy,
    /// JevBench's file of this tier is called `original`, so that name is accepted too.
    #[serde(alias = "original")]
    Standard,
    /// JevBench's own name for the tier that it weights between `Standard` and `Hard`.
    Judge,
    Hard,
}

impl Tier {
    /// Parses a tier's name, in upper or lower case.
    pub(super) fn from_name(name: &str) -> Option<Self> {
        serde_json::from_value(name.to_lowercase().into()).ok()
    }
}

/// A request with the right answer to each question. Questions without one have been removed.
#[derive(Clone, Debug)]
pub struct Row {
    /// The row's line number in its file, from 1.
    pub line: usize,
    /// The row's own id, or else `line-N`.
    pub id: String,
    /// Rows of one group, such as paraphrases, are not independent of each other.
    pub group: Option<String>,
    /// The kind of task, by which scores are broken down.
    pub family: Option<String>,
    /// The difficulty, which sets the row's weight in JevBench's scores.
    pub tier: Option<Tier>,
    /// The record and its labelled questions.
    pub request: Request,
    /// The right answer to each of `request.questions`.
    pub golds: Vec<Gold>,
    /// The right box for each of `request.boxes`, or `None` if the target is not in the image.
    pub gold_boxes: Vec<Option<Bounds>>,
    /// The fingerprint of the record and its images.
    pub(crate) fingerprint: Fingerprint,
    /// The number of questions that were removed because they have no label.
    pub(crate) unlabelled: usize,
    /// The format in which the row was written.
    pub(crate) dialect: Dialect,
}

impl Row {
    /// Parses `fields`, which have been translated from `dialect` to Fulmen's own format. Image
    /// paths are relative to `folder`. Any `shared` questions take the place of those in `fields`.
    /// Without `needs_labels`, the row keeps all of its questions, and gets no answers.
    pub(super) fn new(
        line: usize,
        fields: Object,
        dialect: Dialect,
        folder: &Path,
        shared: Option<&SharedQuestions>,
        needs_labels: bool,
    ) -> Result<Self, RowError> {
        let id = non_null_text(&fields, "id").unwrap_or_else(|| format!("line-{line}"));
        let group = non_null_text(&fields, "group");
        let family = non_null_text(&fields, "family");
        let tier = non_null_text(&fields, "tier").and_then(|name| Tier::from_name(&name));

        let json = Json::Object(fields);
        let attachments = Attachments {
            folder: Some(folder),
            ..Default::default()
        };
        let request = match shared {
            Some(shared) => shared.request.with_same_questions(&json, attachments)?,
            None => Request::from_json(&json, attachments)?,
        };
        let mut row = Self {
            line,
            id,
            group,
            family,
            tier,
            fingerprint: Fingerprint::of_record(&request),
            request,
            golds: Vec::new(),
            gold_boxes: Vec::new(),
            unlabelled: 0,
            dialect,
        };
        if !needs_labels {
            return Ok(row);
        }

        let labels = answers_by_question(&json, "labels", &row.request)?;
        let targets = answers_by_question(&json, "targets", &row.request)?;
        if labels.is_none() && targets.is_none() {
            return Err(RowError::MissingLabels);
        }
        row.label_questions(&json, shared)?;
        row.label_boxes(labels)?;
        Ok(row)
    }

    /// The number of labelled questions, with box questions.
    pub fn question_count(&self) -> usize {
        self.golds.len() + self.gold_boxes.len()
    }

    pub(super) fn remove_boxes(&mut self) {
        self.request.boxes.clear();
        self.gold_boxes.clear();
    }

    /// Fails unless the row's images can be decoded.
    pub(super) fn check_images(&self) -> Result<(), RequestError> {
        for (index, image) in self.request.images.iter().enumerate() {
            image
                .check()
                .map_err(|reason| RequestError::image(index, reason))?;
        }
        Ok(())
    }

    /// Fills `golds`, and removes the questions that have neither a label nor a target.
    fn label_questions(
        &mut self,
        row: &Json,
        shared: Option<&SharedQuestions>,
    ) -> Result<(), RowError> {
        let questions = std::mem::take(&mut self.request.questions);
        for (index, question) in questions.into_iter().enumerate() {
            let keys = match shared {
                Some(shared) => &shared.keys[index],
                None => &OptionKeys::of(&question),
            };
            let gold = Gold::in_row(row, self.dialect, &question.id, keys)
                .map_err(|cause| label_error(&question.id, cause))?;
            match gold {
                Some(gold) => {
                    self.golds.push(gold);
                    self.request.questions.push(question);
                }
                None => self.unlabelled += 1,
            }
        }
        Ok(())
    }

    /// Fills `gold_boxes`, and removes the box questions that have no label.
    fn label_boxes(&mut self, labels: Option<&Json>) -> Result<(), RowError> {
        for question in std::mem::take(&mut self.request.boxes) {
            let Some(label) = labels.and_then(|labels| labels.get(&question.id)) else {
                self.unlabelled += 1;
                continue;
            };
            let gold = parse_box_label(label).map_err(|cause| label_error(&question.id, cause))?;
            self.gold_boxes.push(gold);
            self.request.boxes.push(question);
        }
        Ok(())
    }
}

fn label_error(question_id: &str, cause: LabelError) -> RowError {
    RowError::Label {
        question: question_id.to_owned(),
        cause,
    }
}

/// The object under `key`, if there is one. Each of its non-null entries must belong to one of the
/// request's questions.
fn answers_by_question<'a>(
    row: &'a Json,
    key: &'static str,
    request: &Request,
) -> Result<Option<&'a Json>, RowError> {
    let Some(answers) = row.get(key) else {
        return Ok(None);
    };
    let entries = answers
        .as_object()
        .ok_or(RowError::NotKeyedByQuestion { key })?;
    let question_ids = request.questions.iter().map(|question| &question.id);
    let box_ids = request.boxes.iter().map(|question| &question.id);
    let asked: HashSet<&String> = question_ids.chain(box_ids).collect();
    for (id, answer) in entries {
        if !asked.contains(id) && *answer != Json::Null {
            return Err(RowError::UnknownQuestion {
                question: id.clone(),
            });
        }
    }
    Ok(Some(answers))
}
