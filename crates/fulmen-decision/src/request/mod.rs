//! A request: a record, and typed questions about it. `docs/api.md` describes the JSON.

mod body;
mod lenient;
mod questions;
mod settings;

use std::sync::Arc;

use fulmen_image::Image;

use crate::attention::AttentionMode;
use crate::calibration::CalibrationOverrides;
use crate::error::{BoxedError, QuestionError, RequestError};
use crate::images::{Attachments, extract_images, inline_image_bytes};
use crate::json::{Json, KeyPath, Object};
use crate::limits::{MAX_BODY_BYTES, MAX_REQUEST_BYTES};
use crate::profile::Orders;
use crate::question::{BoxQuestion, Question, QuestionType};

pub use body::{
    RequestKwargs, SystemOneRequest, TypedQuestion, TypedQuestionKind, explain_wrong_field,
};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// A validated request.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The record, with `[image N]` where an image stood.
    pub state: Json,
    /// The images, in the order in which the model sees them.
    pub images: Vec<Image>,
    /// The questions that have options, in request order. This and `boxes` are never both empty.
    /// The rows of a dataset share them.
    pub questions: Vec<Arc<Question>>,
    /// The box questions, in request order.
    pub boxes: Vec<BoxQuestion>,
    /// The most tokens that the model may write as its analysis before each answer, if the request
    /// asks for reasoning.
    pub reasoning: Option<usize>,
    /// The attention mode, if the request names one.
    pub attention_mode: Option<AttentionMode>,
    /// The level of effort that the request names, if any: `fast`, `balanced` or `thorough`. All
    /// three run alike, and the response only reports the name.
    pub effort: Option<String>,
    /// The model, if the request names one.
    pub model: Option<String>,
    /// When choices are also read with their options reversed, if the request says.
    pub orders: Option<Orders>,
    /// The request's own temperatures and yes/no floor.
    pub calibration_overrides: CalibrationOverrides,
    /// Whether to return prompts and logits too.
    pub debug: bool,
}

impl Request {
    /// Parses a request body.
    pub fn parse(body: &str) -> Result<Self, RequestError> {
        Self::parse_with(body, Attachments::default())
    }

    /// Fails if a body is too large to be parsed. Strings that may be images do not count as text
    /// yet. [`from_body`](Self::from_body) counts those that turn out not to be.
    pub fn check_size(body: &str) -> Result<(), RequestError> {
        let fits = body.len() <= MAX_REQUEST_BYTES
            || (body.len() <= MAX_BODY_BYTES
                && body.len() - inline_image_bytes(body) <= MAX_REQUEST_BYTES);
        if fits {
            Ok(())
        } else {
            Err(RequestError::TooLarge)
        }
    }

    /// Checks a body's size, and returns the body without any byte-order mark.
    pub fn json_text(body: &str) -> Result<&str, RequestError> {
        Self::check_size(body)?;
        Ok(body.trim_start_matches(BYTE_ORDER_MARK))
    }

    /// Parses a request body whose images may be files or multipart uploads.
    pub fn parse_with(text: &str, attachments: Attachments) -> Result<Self, RequestError> {
        let mut repeated_option = None;
        let json = Json::parse_noting_repeats(Self::json_text(text)?, &mut |path, key| {
            if repeated_option.is_none() {
                repeated_option = repeated_option_error(path, key);
            }
        })
        .map_err(RequestError::Json)?;
        let body = SystemOneRequest::from_json(&json)?;
        drop(json);
        let request = Self::from_body(body, text.len(), attachments)?;
        match repeated_option {
            Some(error) => Err(error),
            None => Ok(request),
        }
    }

    /// Validates a dataset's row as a request. Unknown fields are ignored.
    pub fn from_json(row: &Json, attachments: Attachments) -> Result<Self, RequestError> {
        Self::from_body(body_of_row(row)?, row.text_bytes(), attachments)
    }

    /// Validates a row that shares this request's questions, in place of any that `row` has. `row`
    /// must have no `assets`, because those rewrite the questions.
    pub fn with_same_questions(
        &self,
        row: &Json,
        attachments: Attachments,
    ) -> Result<Self, RequestError> {
        let mut body = body_of_row(row)?;
        body.questions.clear();
        Ok(Self {
            questions: self.questions.clone(),
            boxes: self.boxes.clone(),
            ..Self::validate(body, row.text_bytes(), attachments)?
        })
    }

    /// Validates a body. `body_bytes` is the size of its JSON, including any inline images.
    pub fn from_body(
        body: SystemOneRequest,
        body_bytes: usize,
        attachments: Attachments,
    ) -> Result<Self, RequestError> {
        if body.questions.is_empty() {
            return Err(RequestError::NoQuestions);
        }
        Self::validate(body, body_bytes, attachments)
    }

    /// Like [`from_body`](Self::from_body), but the body may have no questions.
    fn validate(
        mut body: SystemOneRequest,
        body_bytes: usize,
        attachments: Attachments,
    ) -> Result<Self, RequestError> {
        let extracted = extract_images(&mut body, attachments)?;
        if body_bytes > MAX_REQUEST_BYTES + extracted.inline_bytes {
            return Err(RequestError::TooLarge);
        }
        let kwargs = body.kwargs.take().unwrap_or_default();
        let reasoning = settings::reasoning(&body, &kwargs)?;

        let mut questions = Vec::new();
        let mut boxes = Vec::new();
        for (id, question) in std::mem::take(&mut body.questions) {
            let kind = match question.kind {
                None | Some(TypedQuestionKind::Choice) => QuestionType::Choice,
                Some(TypedQuestionKind::Noul) => QuestionType::Noul,
                Some(TypedQuestionKind::Score) => QuestionType::Score,
                Some(TypedQuestionKind::Box) => {
                    boxes.push(BoxQuestion::new(id, question));
                    continue;
                }
            };
            let question = Question::new(&id, kind, question)
                .map_err(|reason| RequestError::question(&id, reason))?;
            questions.push(Arc::new(question));
        }
        Ok(Self {
            images: extracted.images,
            questions,
            boxes,
            reasoning,
            attention_mode: settings::attention_mode(&body, &kwargs)?,
            effort: settings::effort(&body)?,
            orders: settings::orders(&kwargs)?,
            calibration_overrides: settings::calibration_overrides(&body, &kwargs)?,
            debug: body.debug.unwrap_or(false),
            model: body.model,
            state: body.state,
        })
    }

    /// A body that asks the same questions about the same record and images. It leaves out the
    /// request's settings and the questions' thresholds. Fails if an image's file cannot be read.
    pub fn to_body(&self) -> Result<String, BoxedError> {
        let mut questions = Object::new();
        for question in &self.questions {
            questions.insert(question.id.clone(), question.to_json());
        }
        for question in &self.boxes {
            questions.insert(question.id.clone(), question.to_json());
        }

        let mut body = Object::new();
        body.insert("state".to_owned(), self.state.clone());
        body.insert("questions".to_owned(), Json::Object(questions));
        if !self.images.is_empty() {
            let mut data_uris = Vec::new();
            for image in &self.images {
                data_uris.push(Json::String(image.to_data_uri()?));
            }
            body.insert("images".to_owned(), Json::Array(data_uris));
        }
        Ok(Json::Object(body).to_document())
    }
}

/// The fields of a dataset's row that make a request.
fn body_of_row(row: &Json) -> Result<SystemOneRequest, RequestError> {
    Ok(SystemOneRequest {
        // In a row, `temperature` may be a column like any other.
        temperature: None,
        ..SystemOneRequest::from_json(row)?
    })
}

/// The error for a repeated `key`, if the object at `path` is a question's criteria. Parsing
/// silently merges the two options.
fn repeated_option_error(path: &KeyPath, key: &str) -> Option<RequestError> {
    let [Some(top_level), Some(id), Some(field)] = path else {
        return None;
    };
    if top_level != "questions" || field != "criteria" {
        return None;
    }
    let name = Json::String(key.to_owned()).excerpt();
    Some(RequestError::question(
        id,
        QuestionError::DuplicateOption { name },
    ))
}
