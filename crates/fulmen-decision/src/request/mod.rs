//! A request: a record, and typed questions about it. `docs/api.md` describes the JSON.

mod questions;
mod settings;

use std::sync::Arc;

use fulmen_image::Image;

use crate::attention::AttentionMode;
use crate::calibration::CalibrationOverrides;
use crate::error::{BoxedError, QuestionError, RequestError, RequestShapeError};
use crate::images::{Attachments, extract_images, inline_image_bytes};
use crate::json::{Json, Object, find_duplicate_option};
use crate::limits::{MAX_BODY_BYTES, MAX_QUESTIONS, MAX_REQUEST_BYTES};
use crate::profile::Orders;
use crate::question::{BoxQuestion, Question};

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

    /// Fails if a body is too large to be parsed. Inline images do not count as text.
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

    /// Parses a request body whose images may be files or multipart uploads.
    pub fn parse_with(body: &str, attachments: Attachments) -> Result<Self, RequestError> {
        Self::check_size(body)?;
        let body = body.trim_start_matches(BYTE_ORDER_MARK);
        let json = Json::parse(body).map_err(RequestError::Json)?;
        let mut request = Self::from_json(&json, attachments)?;
        // `from_json` also parses rows, in which `temperature` may be a column like any other.
        request.calibration_overrides =
            settings::calibration_overrides(&json, json.get("temperature"))?;
        if let Some(duplicate) = find_duplicate_option(body) {
            let reason = QuestionError::DuplicateOption {
                name: Json::String(duplicate.name).excerpt(),
            };
            return Err(RequestError::question(&duplicate.question_id, reason));
        }
        Ok(request)
    }

    /// Validates a parsed request. Unknown fields are ignored, as H2O's server ignores them.
    pub fn from_json(body: &Json, attachments: Attachments) -> Result<Self, RequestError> {
        let (record, all_questions) =
            record_and_questions(body).map_err(RequestError::malformed)?;
        if all_questions.is_empty() {
            return Err(RequestError::NoQuestions);
        }
        Self::from_parts(body, record, all_questions, attachments)
    }

    /// Validates a request that shares this one's questions, in place of any that `body` has.
    /// `body` must have no `assets`, because those rewrite the questions.
    pub fn with_same_questions(
        &self,
        body: &Json,
        attachments: Attachments,
    ) -> Result<Self, RequestError> {
        let (record, _) = record_and_questions(body).map_err(RequestError::malformed)?;
        Ok(Self {
            questions: self.questions.clone(),
            boxes: self.boxes.clone(),
            ..Self::from_parts(body, record, &Object::new(), attachments)?
        })
    }

    fn from_parts(
        body: &Json,
        record: &Json,
        all_questions: &Object,
        attachments: Attachments,
    ) -> Result<Self, RequestError> {
        let extracted = extract_images(body, record, all_questions, attachments)?;
        let reasoning = settings::reasoning(body)?;

        let mut questions = Vec::new();
        let mut boxes = Vec::new();
        for (id, json) in &extracted.questions {
            if BoxQuestion::is_box(json) {
                boxes.push(BoxQuestion::from_json(id, json));
            } else {
                let question = Question::from_json(id, json)
                    .map_err(|reason| RequestError::question(id, reason))?;
                questions.push(Arc::new(question));
            }
        }
        Ok(Self {
            state: extracted.record,
            images: extracted.images,
            questions,
            boxes,
            reasoning,
            attention_mode: settings::attention_mode(body)?,
            effort: settings::effort(body)?,
            model: body.get("model").and_then(Json::as_str).map(String::from),
            orders: settings::orders(body)?,
            calibration_overrides: settings::calibration_overrides(body, None)?,
            debug: settings::debug(body).map_err(RequestError::malformed)?,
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

/// The body's two required fields: the record, and the questions by id.
fn record_and_questions(body: &Json) -> Result<(&Json, &Object), RequestShapeError> {
    let fields = body.as_object().ok_or(RequestShapeError::NotAnObject)?;
    // `Json::get` would take `null` for a missing record, and `null` is a valid one.
    let record = fields.get("state").ok_or(RequestShapeError::MissingState)?;
    let questions = body
        .get("questions")
        .and_then(Json::as_object)
        .ok_or(RequestShapeError::QuestionsNotAnObject)?;
    if questions.len() > MAX_QUESTIONS {
        return Err(RequestShapeError::TooManyQuestions {
            count: questions.len(),
        });
    }
    Ok((record, questions))
}
