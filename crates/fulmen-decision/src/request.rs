//! A request: a record and typed questions about it.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::images::{Found, inline_bytes};
use crate::json::{Json, repeated_option};
use crate::{Attachments, BoxQuestion, Image, Orders, RequestError, Tempering, switches};

/// The most text in a request, be it a body, a file or a row.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;
/// The same with its images: four of the largest, in base64.
pub const MAX_BODY_BYTES: usize = 112 << 20;
const MAX_QUESTIONS: usize = 1024;
const BOX: &str = "box";

/// The kind of answer that a question wants.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum QuestionType {
    /// One of several named options.
    Choice,
    /// Yes or no.
    Noul,
    /// One of several ordered levels.
    Score,
}

impl QuestionType {
    /// Every type.
    pub const ALL: [Self; 3] = [Self::Choice, Self::Noul, Self::Score];

    /// The name on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::Choice => "choice",
            Self::Noul => "noul",
            Self::Score => "score",
        }
    }
}

impl fmt::Display for QuestionType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Which tokens the full-attention layers may see.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Deserialize,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum AttentionMode {
    /// One-way: only earlier tokens.
    #[default]
    #[serde(alias = "one-way", alias = "one_way", alias = "oneway")]
    Causal,
    /// Two-way: the whole prompt.
    #[serde(alias = "two-way", alias = "two_way", alias = "twoway")]
    Bidirectional,
}

impl AttentionMode {
    /// Reads any of the spellings that H2O's server accepts.
    pub fn from_name(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl fmt::Display for AttentionMode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Causal {
            "causal"
        } else {
            "bidirectional"
        })
    }
}

/// One possible answer.
#[derive(Clone, Debug, PartialEq)]
pub struct AnswerOption {
    /// A choice's name, `true` or `false`, or a level's index.
    pub key: String,
    /// `null` if the request gave none.
    pub description: Json,
}

/// One question of a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    /// The key of its answer. It never reaches the model.
    pub id: String,
    /// The kind of answer.
    pub kind: QuestionType,
    /// `None` if absent, which differs from an explicit `null`.
    pub instructions: Option<Json>,
    /// In prompt order; `true` comes before `false`.
    pub options: Vec<AnswerOption>,
    /// For a yes/no question, the probability from which the decision is yes.
    pub threshold: Option<f64>,
}

/// A validated request.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The record, with `[image N]` where an image stood.
    pub state: Json,
    /// In the order that the model sees them.
    pub images: Vec<Image>,
    /// Those with options, in request order. There is at least one, or a box question.
    pub questions: Vec<Question>,
    /// In request order.
    pub boxes: Vec<BoxQuestion>,
    /// The most tokens of analysis before each answer, if it asks for any.
    pub reasoning: Option<usize>,
    /// The reading mode, if the request names one.
    pub attention_mode: Option<AttentionMode>,
    /// The effort tier, if the request names one.
    pub effort: Option<String>,
    /// The model that it names.
    pub model: Option<String>,
    /// Its own choice of reading orders.
    pub orders: Option<Orders>,
    /// Its own temperatures and floor.
    pub tempering: Tempering,
    /// Whether to return prompts and logits too.
    pub debug: bool,
}

impl Request {
    /// Parses a request body.
    pub fn parse(body: &str) -> Result<Self, RequestError> {
        Self::parse_with(body, Attachments::default())
    }

    /// Fails if a body is too large to be parsed.
    pub fn check_size(body: &str) -> Result<(), RequestError> {
        let fits = body.len() <= MAX_REQUEST_BYTES
            || (body.len() <= MAX_BODY_BYTES
                && body.len() - inline_bytes(body) <= MAX_REQUEST_BYTES);
        if fits {
            Ok(())
        } else {
            Err(RequestError::TooLarge)
        }
    }

    /// Parses a request body whose images may lie outside it.
    pub fn parse_with(body: &str, attachments: Attachments) -> Result<Self, RequestError> {
        Self::check_size(body)?;
        let body = body.trim_start_matches('\u{feff}');
        let request =
            Self::from_json(&Json::parse(body).map_err(RequestError::Json)?, attachments)?;
        match repeated_option(body) {
            Some((id, name)) => Err(RequestError::Question {
                id,
                reason: format!(
                    "its criteria have {} twice; give each option its own name",
                    Json::String(name).excerpt()
                ),
            }),
            None => Ok(request),
        }
    }

    /// A body that asks the same questions about the same record and images.
    pub fn to_body(&self) -> Result<String, String> {
        let questions = self
            .questions
            .iter()
            .map(|question| (question.id.clone(), question.to_json()));
        let boxes = self.boxes.iter().map(|question| {
            let fields = [
                ("type".into(), Json::String(BOX.into())),
                ("instructions".into(), question.instructions.clone()),
            ];
            (question.id.clone(), Json::Object(fields.into()))
        });
        let mut fields = vec![
            ("state".into(), self.state.clone()),
            (
                "questions".into(),
                Json::Object(questions.chain(boxes).collect()),
            ),
        ];
        let images = self
            .images
            .iter()
            .map(|image| image.to_data_uri().map(Json::String))
            .collect::<Result<Vec<_>, _>>()?;
        fields.extend((!images.is_empty()).then(|| ("images".into(), Json::Array(images))));
        Ok(Json::Object(fields.into_iter().collect()).to_document())
    }

    /// Validates a parsed request. Unknown fields are ignored, as H2O's server ignores them.
    pub fn from_json(body: &Json, attachments: Attachments) -> Result<Self, RequestError> {
        let malformed = |reason: &str| RequestError::Malformed(reason.to_owned());
        let fields = body
            .as_object()
            .ok_or_else(|| malformed("expected a JSON object with \"state\" and \"questions\""))?;
        let state = fields
            .get("state")
            .ok_or_else(|| malformed("\"state\" is missing; put the record there"))?;
        let questions = body
            .get("questions")
            .filter(|questions| questions.as_object().is_some())
            .ok_or_else(|| {
                malformed("\"questions\" must be an object from each question's id to the question")
            })?;
        match questions.as_object().map_or(0, |questions| questions.len()) {
            0 => return Err(RequestError::NoQuestions),
            1..=MAX_QUESTIONS => {}
            count => {
                return Err(malformed(&format!(
                    "there are {count} questions; ask at most {MAX_QUESTIONS}"
                )));
            }
        }
        let Found {
            images,
            state,
            questions,
        } = Found::in_request(body, state, questions, attachments)?;
        let (boxes, questions): (Vec<_>, Vec<_>) = questions
            .as_object()
            .into_iter()
            .flatten()
            .partition(|(_, question)| question.get("type").and_then(Json::as_str) == Some(BOX));
        let boxes = boxes.into_iter().map(|(id, question)| BoxQuestion {
            id: id.clone(),
            instructions: question
                .get("instructions")
                .cloned()
                .unwrap_or(Json::String(String::new())),
        });
        let questions = questions.into_iter().map(|(id, question)| {
            Question::from_json(id, question).map_err(|reason| RequestError::Question {
                id: id.clone(),
                reason,
            })
        });
        Ok(Self {
            state,
            images,
            boxes: boxes.collect(),
            reasoning: switches::reasoning(body)?,
            questions: questions.collect::<Result<_, _>>()?,
            attention_mode: switches::attention_mode(body)?,
            effort: switches::effort(body)?,
            model: body.get("model").and_then(Json::as_str).map(String::from),
            orders: switches::orders(body)?,
            tempering: switches::tempering(body)?,
            debug: match body.get("debug") {
                None => false,
                Some(Json::Bool(debug)) => *debug,
                Some(_) => return Err(malformed("\"debug\" must be true or false")),
            },
        })
    }
}

impl Question {
    fn to_json(&self) -> Json {
        let options = self
            .options
            .iter()
            .map(|option| (option.key.clone(), option.description.clone()));
        let criteria = match self.kind {
            QuestionType::Noul
                if self
                    .options
                    .iter()
                    .all(|option| option.description == Json::Null) =>
            {
                None
            }
            QuestionType::Noul | QuestionType::Choice => Some(Json::Object(options.collect())),
            QuestionType::Score => Some(Json::Array(options.map(|(_, level)| level).collect())),
        };
        let kind = Some(Json::String(self.kind.name().into()));
        let fields = [
            ("type", kind),
            ("instructions", self.instructions.clone()),
            ("criteria", criteria),
        ];
        Json::Object(
            fields
                .into_iter()
                .filter_map(|(key, value)| Some((key.into(), value?)))
                .collect(),
        )
    }

    fn from_json(id: &str, question: &Json) -> Result<Self, String> {
        let fields = question
            .as_object()
            .ok_or("it must be an object with \"type\" and \"instructions\"")?;
        let kind = match question.get("type") {
            None => QuestionType::Choice,

            Some(name) => (QuestionType::ALL
                .into_iter()
                .find(|kind| name.as_str() == Some(kind.name())))
            .ok_or_else(|| {
                format!(
                    "the type {} is unknown; use choice, noul, score or box",
                    name.excerpt()
                )
            })?,
        };
        let option = |key: &str, description: &Json| AnswerOption {
            key: key.into(),
            description: description.clone(),
        };
        let options = match (kind, question.get("criteria")) {
            (QuestionType::Choice, Some(Json::Object(named))) if !named.is_empty() => named
                .iter()
                .map(|(name, description)| option(name, description))
                .collect(),
            (QuestionType::Choice, _) => {
                return Err(
                    "\"criteria\" must be an object from each option's name to its description or null"
                        .into(),
                );
            }
            (QuestionType::Score, Some(Json::Array(levels))) if !levels.is_empty() => levels
                .iter()
                .enumerate()
                .map(|(index, level)| option(&index.to_string(), level))
                .collect(),
            (QuestionType::Score, _) => {
                return Err("\"criteria\" must be a list of levels, lowest first".into());
            }
            (QuestionType::Noul, criteria @ (None | Some(Json::Object(_)))) => {
                let given = |key: &str| criteria?.as_object()?.get(key);
                let describe =
                    |key, alias| option(key, given(key).or(given(alias)).unwrap_or(&Json::Null));
                vec![describe("true", "yes"), describe("false", "no")]
            }
            (QuestionType::Noul, _) => {
                return Err(
                    "\"criteria\" must be an object that describes \"true\" and \"false\", or absent".into(),
                );
            }
        };
        let threshold = question
            .get("threshold")
            .or(question.get("noul_threshold"))
            .and_then(Json::as_f64);
        Ok(Self {
            id: id.into(),
            kind,
            instructions: fields.get("instructions").cloned(),
            options,
            threshold: threshold.filter(|threshold| (0.0..=1.0).contains(threshold)),
        })
    }
}
