//! Takes the images out of a request, from every place where one may stand.

use fulmen_image::{Image, is_inline_image};

use super::assets::resolve_assets;
use super::collector::{Attachments, ImageCollector};
use crate::error::{AssetsError, ImagesError, QuestionError, RequestError};
use crate::json::Json;
use crate::request::{SystemOneRequest, TypedQuestion};

/// How TypeSafe's SDK starts the names of its uploads. Each such upload must belong to an asset.
const ASSET_PART_PREFIX: &str = "asset-";

/// This many bytes at the start of a string show whether the string is an inline image.
const SNIFFED_BYTES: usize = 128;

/// The images that were taken out of a request.
pub struct ExtractedImages {
    pub images: Vec<Image>,
    /// How many bytes of the request's JSON were images.
    pub inline_bytes: usize,
}

/// Finds the images in the order of H2O's server: `images`, `assets`, the other files of a
/// multipart body, the other top-level fields, and then the record. llama-server's `files` comes
/// before them all, as it does there. The record and the questions get a placeholder where an image
/// stood.
pub fn extract_images(
    body: &mut SystemOneRequest,
    attachments: Attachments,
) -> Result<ExtractedImages, RequestError> {
    if body.videos.as_ref().is_some_and(|videos| !is_empty(videos)) {
        return Err(ImagesError::Videos.into());
    }
    let mut collector = ImageCollector {
        attachments,
        images: Vec::new(),
        inline_bytes: 0,
    };
    collector.add_field(body.files.as_ref())?;
    collector.add_field(body.images.as_ref())?;

    if let Some(assets) = &body.assets {
        resolve_assets(assets, &mut body.state, &mut body.questions, &mut collector)?;
    }
    // The assets have taken their parts, and these are the parts that remain.
    for (name, bytes) in std::mem::take(&mut collector.attachments.parts) {
        if name.starts_with(ASSET_PART_PREFIX) {
            let name = Json::String(name).excerpt();
            return Err(RequestError::Assets(AssetsError::UnclaimedPart { name }));
        }
        collector.add_part(name, bytes)?;
    }
    for field in [
        &body.image,
        &body.image_url,
        &body.image_urls,
        &body.image_data,
        &body.image_base64,
    ] {
        collector.add_field(field.as_ref())?;
    }

    // An image inside a question would be read as text, and give a confident wrong answer.
    for (id, question) in &body.questions {
        if holds_image(question) {
            return Err(RequestError::question(id, QuestionError::HoldsImage));
        }
    }
    collector.replace_images(&mut body.state)?;
    Ok(ExtractedImages {
        images: collector.images,
        inline_bytes: collector.inline_bytes,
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

fn holds_image(question: &TypedQuestion) -> bool {
    let holds = |field: &Option<Json>| field.as_ref().is_some_and(contains_inline_image);
    holds(&question.instructions)
        || holds(&question.criteria)
        || question.unknown_fields.values().any(contains_inline_image)
}

fn contains_inline_image(value: &Json) -> bool {
    match value {
        Json::String(text) => is_inline_image(text),
        Json::Array(items) => items.iter().any(contains_inline_image),
        Json::Object(entries) => entries.values().any(contains_inline_image),
        _ => false,
    }
}

/// Estimates how many bytes of a JSON text are inline images, without parsing the text. It counts
/// every string that starts like an image, so the estimate may be too high.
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
