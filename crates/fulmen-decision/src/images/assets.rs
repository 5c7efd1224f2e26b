//! A request's `assets`: images that its text refers to by a name, the *reference*.

use aho_corasick::{AhoCorasick, MatchKind};
use fulmen_image::Image;
use indexmap::IndexMap;

use super::collector::{ImageCollector, is_image};
use crate::error::{AssetError, AssetsError, RequestError};
use crate::json::Json;
use crate::limits::{MAX_ASSET_REFERENCE_BYTES, MAX_IMAGES};
use crate::request::TypedQuestion;

struct ImageAsset {
    image: Image,
    /// Set when the asset is first referenced, which decides the image's number.
    placeholder: Option<String>,
}

/// Replaces references in a request's text by their images' placeholders.
struct ReferenceReplacer<'a, 'b> {
    /// Pattern `i` is the reference of `assets[i]`.
    references: AhoCorasick,
    assets: Vec<ImageAsset>,
    collector: &'a mut ImageCollector<'b>,
}

/// Adds the images of the `assets` field `table` to `collector`, and replaces each reference by its
/// image's placeholder. The references may be in `record` and in `questions`.
pub fn resolve_assets(
    table: &Json,
    record: &mut Json,
    questions: &mut IndexMap<String, TypedQuestion>,
    collector: &mut ImageCollector,
) -> Result<(), RequestError> {
    let entries = match table {
        Json::Object(entries) if entries.len() <= MAX_IMAGES => entries,
        Json::Array(items) if items.is_empty() => return Ok(()),
        Json::String(text) if text.is_empty() => return Ok(()),
        _ => return Err(RequestError::Assets(AssetsError::InvalidTable)),
    };
    let mut assets = Vec::new();
    for (reference, asset) in entries {
        let image = open_asset(reference, asset, collector)
            .map_err(|reason| asset_error(reference, reason))?;
        assets.push(ImageAsset {
            image,
            placeholder: None,
        });
    }
    let references = AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .build(entries.keys())
        .expect("the references are few and short");
    let mut replacer = ReferenceReplacer {
        references,
        assets,
        collector,
    };

    replacer.replace_in(record)?;
    for question in questions.values_mut() {
        if let Some(instructions) = &mut question.instructions {
            replacer.replace_in(instructions)?;
        }
        if let Some(criteria) = &mut question.criteria {
            replacer.replace_in(criteria)?;
        }
    }
    for (reference, asset) in entries.keys().zip(&replacer.assets) {
        if asset.placeholder.is_none() {
            return Err(asset_error(reference, AssetError::NeverReferenced));
        }
    }
    Ok(())
}

fn asset_error(reference: &str, reason: AssetError) -> RequestError {
    let reference = Json::String(reference.to_owned()).excerpt();
    RequestError::Assets(AssetsError::Asset { reference, reason })
}

/// Opens an asset's image. An asset that names a multipart file takes it from the attachments.
fn open_asset(
    reference: &str,
    asset: &Json,
    collector: &mut ImageCollector,
) -> Result<Image, AssetError> {
    if !(1..=MAX_ASSET_REFERENCE_BYTES).contains(&reference.len()) {
        return Err(AssetError::ReferenceLength);
    }
    let field = |key: &str| asset.get(key).and_then(Json::as_str);
    // Only a dataset's rows, which have a folder, may name files.
    let path = field("path").filter(|_| collector.attachments.folder.is_some());
    let content = field("data_base64").or(path);
    let opened = match (field("type"), field("part"), content) {
        (Some("image"), Some(part), None) => {
            let bytes = collector
                .attachments
                .parts
                .shift_remove(part)
                .ok_or(AssetError::MissingPart)?;
            Image::from_bytes(bytes)
        }
        (Some("image"), None, Some(content)) => collector.open(content),
        _ => return Err(AssetError::InvalidFields),
    };
    let image = opened.map_err(|error| AssetError::UnusableImage(error.into()))?;
    if let Some(format) = asset.get("format")
        && !format.as_str().is_some_and(|name| image.is_of_format(name))
    {
        return Err(AssetError::WrongFormat {
            found: format.excerpt(),
        });
    }
    Ok(image)
}

/// Whether there is an ASCII letter or digit on both sides of a position. Other scripts do not
/// count, because Chinese and Thai put no space around a word.
fn is_inside_word(text: &str, position: usize) -> bool {
    let (before, after) = text.split_at(position);
    let is_word_character = |character: char| character.is_ascii_alphanumeric();
    before.ends_with(is_word_character) && after.starts_with(is_word_character)
}

impl ReferenceReplacer<'_, '_> {
    /// Replaces the references in every string of `value`, except in keys and in inline images.
    fn replace_in(&mut self, value: &mut Json) -> Result<(), RequestError> {
        if is_image(value) {
            return Ok(());
        }
        match value {
            Json::Array(items) => {
                for item in items {
                    self.replace_in(item)?;
                }
            }
            Json::Object(entries) => {
                for item in entries.values_mut() {
                    self.replace_in(item)?;
                }
            }
            Json::String(text) => *text = self.replace_in_text(text)?,
            _ => {}
        }
        Ok(())
    }

    fn replace_in_text(&mut self, text: &str) -> Result<String, RequestError> {
        let mut replaced = String::new();
        let mut copied_end = 0;
        for found in self.references.find_iter(text) {
            if is_inside_word(text, found.start()) || is_inside_word(text, found.end()) {
                continue;
            }
            let asset = &mut self.assets[found.pattern()];
            if asset.placeholder.is_none() {
                asset.placeholder = Some(self.collector.add(asset.image.clone())?);
            }
            replaced += &text[copied_end..found.start()];
            replaced += asset.placeholder.as_deref().unwrap_or_default();
            copied_end = found.end();
        }
        replaced += &text[copied_end..];
        Ok(replaced)
    }
}
