//! The content of a message, of a tool's output or of a question's instructions: text, images and
//! JSON.

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{MAX_IMAGES, image_placeholder, keep_image_links_as_text};
use serde::Deserialize;
use utoipa::ToSchema;

use super::params::{deserialize_param, invalid_param};
use crate::api_error::{ApiError, ParamProblem};

/// A string, or a list of parts.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "a content or instructions must be a string or a list of parts"
)]
pub enum Content {
    Text(String),
    #[schema(value_type = Vec<ContentPart>)]
    Parts(Vec<Json>),
}

/// A text, an image or a JSON value. Sounds and files are not supported.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum ContentPart {
    InputText {
        text: String,
        #[serde(rename = "prompt_cache_breakpoint")]
        _breakpoint: Option<PromptCacheBreakpoint>,
    },
    InputImage {
        /// The image as a base64 data URL. Any other URL is refused, and never fetched.
        image_url: String,
        /// Ignored, because the server's settings decide an image's size.
        #[serde(rename = "detail")]
        _detail: Option<String>,
        #[serde(rename = "prompt_cache_breakpoint")]
        _breakpoint: Option<PromptCacheBreakpoint>,
    },
    InputJson {
        #[schema(value_type = Value)]
        data: Json,
    },
    OutputText {
        text: String,
    },
    Refusal {
        refusal: String,
    },
}

/// Ignored, because the server caches records by itself.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct PromptCacheBreakpoint {
    #[serde(rename = "mode")]
    _mode: String,
}

/// An object of the record, whose keys show in the prompt in the order in which they are added.
#[derive(Default)]
pub struct RecordObject(Object);

impl RecordObject {
    pub fn of_type(kind: &str) -> Self {
        Self::default().text("type", kind.to_owned())
    }

    pub fn json(mut self, key: &str, value: Json) -> Self {
        self.0.insert(key.to_owned(), value);
        self
    }

    pub fn text(self, key: &str, text: String) -> Self {
        self.json(key, Json::String(text))
    }

    pub fn optional_text(self, key: &str, text: Option<String>) -> Self {
        match text {
            Some(text) => self.text(key, text),
            None => self,
        }
    }

    pub fn finish(self) -> Json {
        Json::Object(self.0)
    }
}

/// The data URLs of a request's images, in the order in which the model sees them.
#[derive(Default)]
pub struct ImageList {
    urls: Vec<String>,
    repeated_bytes: usize,
}

impl ImageList {
    /// Adds the image of the part at `param`, and returns the image's index.
    fn add(&mut self, param: &str, url: String) -> Result<usize, ApiError> {
        if url.contains("://") && !url.trim_start().starts_with("data:") {
            let param = format!("{param}.image_url");
            return Err(invalid_param(&param, ParamProblem::LinkedImage));
        }
        self.urls.push(url);
        Ok(self.urls.len() - 1)
    }

    /// Like [`add`](Self::add), but an image that is already in the list keeps its index. Many
    /// questions may show the same image, and a model takes only a few.
    fn add_once(&mut self, param: &str, url: String) -> Result<usize, ApiError> {
        // A longer list is refused anyway, and searching it would take quadratic time.
        let mut known_urls = self.urls.iter().take(MAX_IMAGES);
        match known_urls.position(|known| *known == url) {
            Some(index) => {
                self.repeated_bytes += url.len();
                Ok(index)
            }
            None => self.add(param, url),
        }
    }

    /// The length of the URLs that were left out because they repeat another. They are not text.
    pub fn repeated_bytes(&self) -> usize {
        self.repeated_bytes
    }

    pub fn into_json(self) -> Json {
        Json::Array(self.urls.into_iter().map(Json::String).collect())
    }
}

impl Content {
    /// The content at `param` as it stands in the record. Each image is moved to `images`, and its
    /// index takes its place.
    pub fn into_record(self, param: &str, images: &mut ImageList) -> Result<Json, ApiError> {
        let parts = match self {
            Self::Text(text) => return Ok(Json::String(text)),
            Self::Parts(parts) => parts,
        };
        let mut record_parts = Vec::with_capacity(parts.len());
        for (index, part) in parts.into_iter().enumerate() {
            record_parts.push(record_part(&format!("{param}[{index}]"), part, images)?);
        }
        Ok(Json::Array(record_parts))
    }

    /// The content at `param` as the instructions of a native question. Each image is moved to
    /// `images`, and `[image N]` takes its place.
    pub fn into_instructions(self, param: &str, images: &mut ImageList) -> Result<Json, ApiError> {
        let parts = match self {
            Self::Text(text) => return Ok(Json::String(text)),
            Self::Parts(parts) => parts,
        };
        let mut values = Vec::with_capacity(parts.len());
        for (index, part) in parts.into_iter().enumerate() {
            let param = format!("{param}[{index}]");
            let part: ContentPart = deserialize_param(&param, part)?;
            let value = match part {
                ContentPart::InputText { text, .. }
                | ContentPart::OutputText { text }
                | ContentPart::Refusal { refusal: text } => Json::String(text),
                ContentPart::InputImage { image_url, .. } => {
                    Json::String(image_placeholder(images.add_once(&param, image_url)?))
                }
                ContentPart::InputJson { data } => data,
            };
            values.push(value);
        }
        if values.len() == 1 {
            return Ok(values.remove(0));
        }
        let lines: Option<Vec<&str>> = values.iter().map(Json::as_str).collect();
        match lines {
            Some(lines) => Ok(Json::String(lines.join("\n"))),
            None => Ok(Json::Array(values)),
        }
    }
}

fn record_part(param: &str, part: Json, images: &mut ImageList) -> Result<Json, ApiError> {
    let position = |key: &str| part.as_object()?.get_index_of(key);
    let text_comes_first = position("text") < position("type");
    let part: ContentPart = deserialize_param(param, part)?;
    let object = match part {
        // H2O's server leaves the two keys of a text in the order in which they were sent.
        ContentPart::InputText { text, .. } if text_comes_first => RecordObject::default()
            .text("text", text)
            .text("type", "input_text".to_owned()),
        ContentPart::InputText { text, .. } => {
            RecordObject::of_type("input_text").text("text", text)
        }
        ContentPart::InputImage { image_url, .. } => {
            let index = images.add(param, image_url)?;
            RecordObject::of_type("input_image")
                .json("image_index", Json::Integer(index.to_string()))
        }
        ContentPart::InputJson { mut data } => {
            keep_image_links_as_text(&mut data);
            RecordObject::of_type("input_json").json("data", data)
        }
        ContentPart::OutputText { text } => RecordObject::of_type("output_text").text("text", text),
        ContentPart::Refusal { refusal } => {
            RecordObject::of_type("refusal").text("refusal", refusal)
        }
    };
    Ok(object.finish())
}
