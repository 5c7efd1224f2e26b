//! Every place in a request where an image may stand, in the order of H2O's server.

use std::path::Path;

use bytes::Bytes;
use fulmen_image::{Image, is_inline_image};
use indexmap::IndexMap;

use super::assets;
use crate::RequestError;
use crate::json::Json;

/// The most that any model can be set to take.
pub const MAX_IMAGES: usize = 16;
/// Assets come between the first of these and the others.
const FIELDS: [&str; 6] = [
    "images",
    "image",
    "image_url",
    "image_urls",
    "image_data",
    "image_base64",
];
const PART_TYPES: [&str; 4] = ["image_url", "image", "input_image", "base64"];
const CONTENT_KEYS: [&str; 7] = [
    "image_url",
    "image",
    "source",
    "url",
    "data",
    "data_base64",
    "path",
];
/// What the uploads of TypeSafe's SDK are called. Each belongs to an asset.
const ASSET_PART_PREFIX: &str = "asset-";

/// What a request's images may refer to, outside its JSON.
#[derive(Default)]
pub struct Attachments<'a> {
    /// The folder of a file of rows. Without one, no path is opened.
    pub folder: Option<&'a Path>,
    /// The files of a multipart body, by name.
    pub parts: IndexMap<String, Bytes>,
}

/// A request's images, and its record and questions with a placeholder where one stood.
pub struct Found {
    pub images: Vec<Image>,
    pub state: Json,
    pub questions: Json,
}

/// `index` is from 0.
pub fn placeholder(index: usize) -> String {
    format!("[image {}]", index + 1)
}

/// About how many bytes of a JSON text are images.
pub fn inline_bytes(body: &str) -> usize {
    let is_image = |text: &&str| {
        let start = text[..text.floor_char_boundary(128)].replace("\\/", "/");
        start.starts_with("data:") || is_inline_image(start.split('\\').next().unwrap_or_default())
    };
    body.split('"')
        .filter(|text| text.len() > 128)
        .filter(is_image)
        .map(str::len)
        .sum()
}

fn content(part: &Json) -> Option<&Json> {
    CONTENT_KEYS.iter().find_map(|key| part.get(key))
}

/// Whether this value of a record is an image. Plain links stay text.
pub(super) fn is_image(value: &Json) -> bool {
    match (value.as_str(), value.get("type").and_then(Json::as_str)) {
        (Some(text), _) => is_inline_image(text),
        // A record may well describe a file by its type and path.
        (_, Some("image" | "base64")) => {
            CONTENT_KEYS[..5].iter().any(|key| value.get(key).is_some())
        }
        (_, Some(kind)) => PART_TYPES.contains(&kind) && value.get("image_index").is_none(),
        _ => false,
    }
}

fn holds_inline_image(value: &Json) -> bool {
    match value {
        Json::String(text) => is_inline_image(text),
        Json::Array(items) => items.iter().any(holds_inline_image),
        Json::Object(entries) => entries.values().any(holds_inline_image),
        _ => false,
    }
}

/// The images found so far.
pub(super) struct Gathering<'a> {
    pub attachments: Attachments<'a>,
    images: Vec<Image>,
}

impl Gathering<'_> {
    /// Adds the image that `open` gives, and returns its placeholder.
    pub fn add(
        &mut self,
        open: impl FnOnce(Option<&Path>) -> Result<Image, String>,
    ) -> Result<String, RequestError> {
        let index = self.images.len();
        if index == MAX_IMAGES {
            return Err(RequestError::Images(format!(
                "there are over {MAX_IMAGES} images, and no model takes more than that; send fewer"
            )));
        }
        self.images.push(
            open(self.attachments.folder).map_err(|reason| RequestError::image(index, reason))?,
        );
        Ok(placeholder(index))
    }

    fn add_value(&mut self, value: &Json) -> Result<String, RequestError> {
        let text = std::iter::successors(Some(value), |part| content(part)).find_map(Json::as_str);
        self.add(|folder| {
            Image::from_text(
                text.ok_or(
                    "it has no content; give a data URI, or an object with one under \"url\"",
                )?,
                folder,
            )
        })
    }

    fn add_field(&mut self, field: Option<&Json>) -> Result<(), RequestError> {
        match field {
            Some(Json::Array(items)) => items
                .iter()
                .try_for_each(|item| self.add_value(item).map(drop)),
            Some(Json::String(text)) if text.is_empty() => Ok(()),
            Some(Json::Object(entries)) if entries.is_empty() => Ok(()),
            other => other
                .into_iter()
                .try_for_each(|value| self.add_value(value).map(drop)),
        }
    }

    fn without_images(&mut self, value: &Json) -> Result<Json, RequestError> {
        Ok(match value {
            _ if is_image(value) => Json::String(self.add_value(value)?),
            Json::Array(items) => Json::Array(
                items
                    .iter()
                    .map(|item| self.without_images(item))
                    .collect::<Result<_, _>>()?,
            ),
            Json::Object(entries) => {
                let entries = entries
                    .iter()
                    .map(|(key, item)| Ok((key.clone(), self.without_images(item)?)));
                Json::Object(entries.collect::<Result<_, RequestError>>()?)
            }
            other => other.clone(),
        })
    }
}

impl Found {
    pub fn in_request(
        body: &Json,
        state: &Json,
        questions: &Json,
        attachments: Attachments,
    ) -> Result<Self, RequestError> {
        let (mut gathering, mut questions) = (
            Gathering {
                attachments,
                images: Vec::new(),
            },
            questions.clone(),
        );
        gathering.add_field(body.get(FIELDS[0]))?;
        let resolved = body
            .get("assets")
            .map(|assets| assets::resolve(assets, state, &mut questions, &mut gathering))
            .transpose()?;
        for (name, bytes) in std::mem::take(&mut gathering.attachments.parts) {
            if name.starts_with(ASSET_PART_PREFIX) {
                return Err(RequestError::Assets(format!(
                    "no asset has the part {}; name it in one, or leave it out",
                    Json::String(name).excerpt()
                )));
            }
            gathering.add(|_| {
                Image::from_bytes(bytes).map_err(|reason| {
                    format!("the part {}: {reason}", Json::String(name).excerpt())
                })
            })?;
        }
        FIELDS[1..]
            .iter()
            .try_for_each(|field| gathering.add_field(body.get(field)))?;
        // Read as text, it would give a confident wrong answer.
        if let Some((id, _)) = questions
            .as_object()
            .into_iter()
            .flatten()
            .find(|(_, question)| holds_inline_image(question))
        {
            return Err(RequestError::Question {
                id: id.clone(),
                reason: "it holds an image; put that in the record or in \"images\", or refer to an asset"
                    .into(),
            });
        }
        let state = gathering.without_images(resolved.as_ref().unwrap_or(state))?;
        Ok(Self {
            images: gathering.images,
            state,
            questions,
        })
    }
}
