//! Takes the images out of a request, from every place where one may stand.

use fulmen_image::{Image, is_inline_image};

use super::assets::resolve_assets;
use super::collector::{Attachments, ImageCollector};
use crate::error::{AssetsError, ImagesError, QuestionError, RequestError};
use crate::json::{Json, Object};

/// The top-level fields besides `files` and `images` in which clients send images.
const OTHER_IMAGE_FIELDS: [&str; 5] = [
    "image",
    "image_url",
    "image_urls",
    "image_data",
    "image_base64",
];

/// How TypeSafe's SDK starts the names of its uploads. Each such upload must belong to an asset.
const ASSET_PART_PREFIX: &str = "asset-";

/// This many bytes at the start of a string show whether the string is an inline image.
const SNIFFED_BYTES: usize = 128;

/// A request's images, and its record and questions with a placeholder where an image stood.
pub struct ExtractedImages {
    pub images: Vec<Image>,
    pub record: Json,
    pub questions: Object,
}

/// Finds the images in the order of H2O's server: `images`, `assets`, the other files of a
/// multipart body, the other top-level fields, and then the record. llama-server's `files` comes
/// before them all, as it does there.
pub fn extract_images(
    body: &Json,
    record: &Json,
    questions: &Object,
    attachments: Attachments,
) -> Result<ExtractedImages, RequestError> {
    if body.get("videos").is_some_and(|videos| !is_empty(videos)) {
        return Err(ImagesError::Videos.into());
    }
    let mut collector = ImageCollector {
        attachments,
        images: Vec::new(),
    };
    let mut questions = questions.clone();
    collector.add_field(body.get("files"))?;
    collector.add_field(body.get("images"))?;

    let record_with_assets = match body.get("assets") {
        Some(assets) => Some(resolve_assets(
            assets,
            record,
            &mut questions,
            &mut collector,
        )?),
        None => None,
    };
    // The assets have taken their parts, and these are the parts that remain.
    for (name, bytes) in std::mem::take(&mut collector.attachments.parts) {
        if name.starts_with(ASSET_PART_PREFIX) {
            let name = Json::String(name).excerpt();
            return Err(RequestError::Assets(AssetsError::UnclaimedPart { name }));
        }
        collector.add_part(name, bytes)?;
    }
    for field in OTHER_IMAGE_FIELDS {
        collector.add_field(body.get(field))?;
    }

    // An image inside a question would be read as text, and give a confident wrong answer.
    for (id, question) in &questions {
        if contains_inline_image(question) {
            return Err(RequestError::question(id, QuestionError::HoldsImage));
        }
    }
    let record = collector.replace_images(record_with_assets.as_ref().unwrap_or(record))?;
    Ok(ExtractedImages {
        images: collector.images,
        record,
        questions,
    })
}

fn is_empty(field: &Json) -> bool {
    match field {
        Json::String(text) => text.is_empty(),
        Json::Array(items) => items.is_empty(),
        Json::Object(entries) => entries.is_empty(),
        _ => false,
    }
}

fn contains_inline_image(value: &Json) -> bool {
    match value {
        Json::String(text) => is_inline_image(text),
        Json::Array(items) => items.iter().any(contains_inline_image),
        Json::Object(entries) => entries.values().any(contains_inline_image),
        _ => false,
    }
}

/// Estimates how many bytes of a JSON text are inline images, without parsing the text.
pub fn inline_image_bytes(body: &str) -> usize {
    let mut total = 0;
    for text in body.split('"').filter(|text| text.len() > SNIFFED_BYTES) {
        // The text is still escaped, and some JSON writers escape the slashes of base64.
        let start = text[..text.floor_char_boundary(SNIFFED_BYTES)].replace("\\/", "/");
        let before_any_escape = start.split('\\').next().unwrap_or_default();
        if start.starts_with("data:") || is_inline_image(before_any_escape) {
            total += text.len();
        }
    }
    total
}
