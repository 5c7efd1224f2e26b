//! `assets`: images that a request's text refers to by name.

use aho_corasick::{AhoCorasick, MatchKind};
use fulmen_image::Image;

use super::found::{Gathering, MAX_IMAGES, is_image};
use crate::RequestError;
use crate::json::Json;

const MAX_REFERENCE_BYTES: usize = 1024;

struct Assets<'a, 'b> {
    references: AhoCorasick,
    /// Each image, with its placeholder once it has been used.
    images: Vec<(Image, Option<String>)>,
    gathering: &'a mut Gathering<'b>,
}

/// Replaces each reference by its image's placeholder, in `questions` and in the record, which is returned.
pub fn resolve(
    given: &Json,
    state: &Json,
    questions: &mut Json,
    gathering: &mut Gathering,
) -> Result<Json, RequestError> {
    let entries = match given {
        Json::Object(entries) if entries.len() <= MAX_IMAGES => entries,
        Json::Array(items) if items.is_empty() => return Ok(state.clone()),
        Json::String(text) if text.is_empty() => return Ok(state.clone()),
        _ => {
            return Err(RequestError::Assets(format!(
                "\"assets\" must be an object from each reference to its image, with at most {MAX_IMAGES} of them"
            )));
        }
    };
    let refuse = |reference: &String, reason: &str| {
        RequestError::Assets(format!(
            "{}: {reason}",
            Json::String(reference.clone()).excerpt()
        ))
    };
    let images = entries.iter().map(|(reference, asset)| {
        Ok((
            open(reference, asset, gathering).map_err(|reason| refuse(reference, &reason))?,
            None,
        ))
    });
    let images = images.collect::<Result<_, RequestError>>()?;
    let references = AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .build(entries.keys())
        .expect("they are few and short");

    let (mut assets, mut state) = (
        Assets {
            references,
            images,
            gathering,
        },
        state.clone(),
    );
    assets.replace_in(&mut state)?;
    if let Json::Object(questions) = questions {
        for question in questions.values_mut() {
            let Json::Object(fields) = question else {
                continue;
            };
            for key in ["instructions", "criteria"] {
                fields
                    .get_mut(key)
                    .into_iter()
                    .try_for_each(|text| assets.replace_in(text))?;
            }
        }
    }
    match entries
        .keys()
        .zip(&assets.images)
        .find(|(_, (_, placeholder))| placeholder.is_none())
    {
        Some((unused, _)) => Err(refuse(
            unused,
            "it is never referenced; write its reference in the record or a question, or leave it out",
        )),
        None => Ok(state),
    }
}

fn open(reference: &str, asset: &Json, gathering: &mut Gathering) -> Result<Image, String> {
    let text = |key: &str| asset.get(key).and_then(Json::as_str);
    if !(1..=MAX_REFERENCE_BYTES).contains(&reference.len()) {
        return Err(format!(
            "a reference must have from 1 to {MAX_REFERENCE_BYTES} bytes"
        ));
    }
    let folder = gathering.attachments.folder;
    let image = match (text("type"), text("part"), text("data_base64").or(text("path").filter(|_| folder.is_some()))) {
        (Some("image"), Some(part), None) => {
            Image::from_bytes(gathering.attachments.parts.shift_remove(part).ok_or("its part is not in the body, or is another asset's; upload one for each")?)
        }
        (Some("image"), None, Some(content)) => Image::from_text(content, folder),
        _ => Err("it must have \"type\": \"image\", and either \"data_base64\" or a multipart body's \"part\"; URLs are not fetched".into()),
    }?;
    match asset.get("format") {
        Some(format) if !format.as_str().is_some_and(|name| image.is_of_format(name)) => {
            Err(format!(
                "its file is not in the format {}; correct that, or leave it out",
                format.excerpt()
            ))
        }
        _ => Ok(image),
    }
}

impl Assets<'_, '_> {
    /// Keys stay as they are, and so does an image's own text.
    fn replace_in(&mut self, value: &mut Json) -> Result<(), RequestError> {
        match value {
            _ if is_image(value) => {}
            Json::Array(items) => items
                .iter_mut()
                .try_for_each(|item| self.replace_in(item))?,
            Json::Object(entries) => entries
                .values_mut()
                .try_for_each(|item| self.replace_in(item))?,
            Json::String(text) => {
                let (mut replaced, mut end) = (String::new(), 0);
                for found in self.references.find_iter(text.as_str()) {
                    let (image, placeholder) = &mut self.images[found.pattern()];
                    if placeholder.is_none() {
                        *placeholder = Some(self.gathering.add(|_| Ok(image.clone()))?);
                    }
                    replaced.extend([
                        &text[end..found.start()],
                        placeholder.as_deref().unwrap_or_default(),
                    ]);
                    end = found.end();
                }
                *text = replaced + &text[end..];
            }
            _ => {}
        }
        Ok(())
    }
}
