//! A request: a record and typed questions about it.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::json::{Json, JsonStyle, repeated_option};
use crate::{Orders, RequestError, Tempering, switches};

/// The largest request that is read, from a body, a file or a row.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;
const MAX_QUESTIONS: usize = 1024;
const IMAGE_FIELDS: [&str; 7] =
    ["images", "image", "image_url", "image_urls", "image_data", "image_base64", "assets"];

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
    Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, ToSchema,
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
        formatter.write_str(if *self == Self::Causal { "causal" } else { "bidirectional" })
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
    /// The record.
    pub state: Json,
    /// At least one, in request order.
    pub questions: Vec<Question>,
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
        if body.len() > MAX_REQUEST_BYTES {
            return Err(Self::too_large());
        }
        let body = body.trim_start_matches('\u{feff}');
        let request = Self::from_json(&Json::parse(body).map_err(RequestError::Json)?)?;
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

    /// A body that asks the same questions about the same record.
    pub fn to_body(&self) -> String {
        let questions = self.questions.iter().map(|question| (question.id.clone(), question.to_json()));
        let fields =
            [("state".into(), self.state.clone()), ("questions".into(), Json::Object(questions.collect()))];
        Json::Object(fields.into()).spell(JsonStyle::Compact)
    }

    /// The error for a request of over [`MAX_REQUEST_BYTES`].
    pub fn too_large() -> RequestError {
        let limit = MAX_REQUEST_BYTES >> 20;
        RequestError::Malformed(format!(
            "the request is over the limit of {limit} MiB, which is too many tokens; shorten the record"
        ))
    }

    /// Validates a parsed request. Unknown fields are ignored, as H2O's server ignores them.
    pub fn from_json(body: &Json) -> Result<Self, RequestError> {
        let malformed = |reason: &str| RequestError::Malformed(reason.to_owned());
        let fields = body
            .as_object()
            .ok_or_else(|| malformed("expected a JSON object with \"state\" and \"questions\""))?;
        let state =
            fields.get("state").ok_or_else(|| malformed("\"state\" is missing; put the record there"))?;
        let questions = body.get("questions").and_then(Json::as_object).ok_or_else(|| {
            malformed("\"questions\" must be an object from each question's id to the question")
        })?;
        match questions.len() {
            0 => return Err(RequestError::NoQuestions),
            1..=MAX_QUESTIONS => {}
            count => {
                return Err(malformed(&format!("there are {count} questions; ask at most {MAX_QUESTIONS}")));
            }
        }
        if IMAGE_FIELDS.iter().filter_map(|field| body.get(field)).any(is_filled) || holds_image(state) {
            return Err(RequestError::Images);
        }
        let questions = questions.iter().map(|(id, question)| {
            Question::from_json(id, question)
                .map_err(|reason| RequestError::Question { id: id.clone(), reason })
        });
        Ok(Self {
            state: state.clone(),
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
        let options = self.options.iter().map(|option| (option.key.clone(), option.description.clone()));
        let criteria = match self.kind {
            QuestionType::Noul if self.options.iter().all(|option| option.description == Json::Null) => None,
            QuestionType::Noul | QuestionType::Choice => Some(Json::Object(options.collect())),
            QuestionType::Score => Some(Json::Array(options.map(|(_, level)| level).collect())),
        };
        let kind = Some(Json::String(self.kind.name().into()));
        let fields = [("type", kind), ("instructions", self.instructions.clone()), ("criteria", criteria)];
        Json::Object(fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
    }

    fn from_json(id: &str, question: &Json) -> Result<Self, String> {
        let fields = question.as_object().ok_or("it must be an object with \"type\" and \"instructions\"")?;
        let kind = match question.get("type") {
            None => QuestionType::Choice,
            Some(name) if name.as_str() == Some("box") => {
                return Err("box questions need an image, and this build reads text only".into());
            }
            Some(name) => (QuestionType::ALL.into_iter().find(|kind| name.as_str() == Some(kind.name())))
                .ok_or_else(|| {
                    format!("the type {} is unknown; use choice, noul or score", name.excerpt())
                })?,
        };
        let option = |key: &str, description: &Json| AnswerOption {
            key: key.into(),
            description: description.clone(),
        };
        let options = match (kind, question.get("criteria")) {
            (QuestionType::Choice, Some(Json::Object(named))) if !named.is_empty() => {
                named.iter().map(|(name, description)| option(name, description)).collect()
            }
            (QuestionType::Choice, _) => {
                return Err(
                    "\"criteria\" must be an object from each option's name to its description or null"
                        .into(),
                );
            }
            (QuestionType::Score, Some(Json::Array(levels))) if !levels.is_empty() => {
                levels.iter().enumerate().map(|(index, level)| option(&index.to_string(), level)).collect()
            }
            (QuestionType::Score, _) => {
                return Err("\"criteria\" must be a list of levels, lowest first".into());
            }
            (QuestionType::Noul, criteria @ (None | Some(Json::Object(_)))) => {
                let given = |key: &str| criteria?.as_object()?.get(key);
                let describe = |key, alias| option(key, given(key).or(given(alias)).unwrap_or(&Json::Null));
                vec![describe("true", "yes"), describe("false", "no")]
            }
            (QuestionType::Noul, _) => {
                return Err(
                    "\"criteria\" must be an object that describes \"true\" and \"false\", or absent".into(),
                );
            }
        };
        let threshold = question.get("threshold").or(question.get("noul_threshold")).and_then(Json::as_f64);
        Ok(Self {
            id: id.into(),
            kind,
            instructions: fields.get("instructions").cloned(),
            options,
            threshold: threshold.filter(|threshold| (0.0..=1.0).contains(threshold)),
        })
    }
}

fn is_filled(value: &Json) -> bool {
    match value {
        Json::String(text) => !text.is_empty(),
        Json::Array(items) => !items.is_empty(),
        Json::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

/// Whether H2O's server would find an image in this state. Read as text, it would give a confident wrong answer.
fn holds_image(value: &Json) -> bool {
    const BASE64_SIGNATURES: [&str; 4] = ["iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR"];
    match value {
        Json::String(text) if text.starts_with("data:image/") => text.contains(";base64,"),
        Json::String(text) => {
            text.len() >= 64
                && BASE64_SIGNATURES.iter().any(|signature| text.starts_with(signature))
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
        }
        Json::Array(items) => items.iter().any(holds_image),
        Json::Object(entries) => {
            let has_content = || {
                ["source", "image", "image_url", "url", "data"].iter().any(|key| entries.contains_key(*key))
            };
            let is_part = match value.get("type").and_then(Json::as_str) {
                Some("image_url" | "input_image") => true,
                Some("image" | "base64") => has_content(),
                _ => false,
            };
            is_part || entries.values().any(holds_image)
        }
        _ => false,
    }
}
