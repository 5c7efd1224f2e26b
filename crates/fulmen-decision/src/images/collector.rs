//! Recognizes the JSON values that are images, and numbers a request's images as they are found.

use std::path::Path;

use bytes::Bytes;
use fulmen_image::{Image, ImageError, is_inline_image};
use indexmap::IndexMap;

use crate::error::{ImagesError, RequestError};
use crate::json::{Json, JsonStyle};
use crate::limits::MAX_IMAGES;

/// The keys under which the chat APIs' image objects have their content, in order of precedence.
const CONTENT_KEYS: [&str; 5] = ["image_url", "image", "source", "url", "data"];
/// Further keys for the content. They alone do not make an object an image, because a record may
/// well describe a file by its type and its path.
const FILE_KEYS: [&str; 2] = ["data_base64", "path"];

/// What a request's images may refer to, outside the request's JSON.
#[derive(Default)]
pub struct Attachments<'a> {
    /// The folder of a dataset file, in which images' paths are looked up. Without a folder, no
    /// path is opened.
    pub folder: Option<&'a Path>,
    /// The files of a multipart body, by name.
    pub parts: IndexMap<String, Bytes>,
}

/// The text that replaces an image in the record. `index` is counted from 0.
pub fn image_placeholder(index: usize) -> String {
    format!("[image {}]", index + 1)
}

/// Whether this value of a record is an image. Plain links stay text.
pub fn is_image(value: &Json) -> bool {
    if let Some(text) = value.as_str() {
        return is_inline_image(text);
    }
    match value.get("type").and_then(Json::as_str) {
        Some("image" | "base64") => CONTENT_KEYS.iter().any(|key| value.get(key).is_some()),
        // An object with an `image_index` only points to an image that the server has already moved
        // to the request's `images`, so the object stays text.
        Some("image_url" | "input_image") => value.get("image_index").is_none(),
        _ => false,
    }
}

/// The string that has an image's data or path. It can be nested, as in
/// `{"image_url": {"url": "data:..."}}`.
fn image_content(value: &Json) -> Option<&str> {
    if let Some(text) = value.as_str() {
        return Some(text);
    }
    let inner = CONTENT_KEYS
        .iter()
        .chain(&FILE_KEYS)
        .find_map(|key| value.get(key))?;
    image_content(inner)
}

/// Replaces each image object that holds no image itself, such as one with a link, by its JSON
/// text. A record with such an object would otherwise be refused.
pub fn keep_image_links_as_text(value: &mut Json) {
    if is_image(value) {
        if !image_content(value).is_some_and(is_inline_image) {
            *value = Json::String(value.spell(JsonStyle::Compact));
        }
        return;
    }
    match value {
        Json::Array(items) => items.iter_mut().for_each(keep_image_links_as_text),
        Json::Object(entries) => entries.values_mut().for_each(keep_image_links_as_text),
        _ => {}
    }
}

/// The images of a request that have been found so far.
pub struct ImageCollector<'a> {
    pub attachments: Attachments<'a>,
    pub images: Vec<Image>,
    /// The length of all the strings that have been opened as images.
    pub inline_bytes: usize,
}

impl ImageCollector<'_> {
    /// Opens the image that a string of the request holds or names.
    pub fn open(&mut self, content: &str) -> Result<Image, ImageError> {
        self.inline_bytes += content.len();
        Image::from_text(content, self.attachments.folder)
    }

    /// The index that the next image gets. Fails if there is no room for another image.
    fn next_index(&self) -> Result<usize, ImagesError> {
        if self.images.len() == MAX_IMAGES {
            return Err(ImagesError::TooManyForAnyModel);
        }
        Ok(self.images.len())
    }

    /// Adds an image, and returns its placeholder.
    pub fn add(&mut self, image: Image) -> Result<String, RequestError> {
        let index = self.next_index()?;
        self.images.push(image);
        Ok(image_placeholder(index))
    }

    /// Adds the image that a JSON value gives, and returns its placeholder.
    fn add_value(&mut self, value: &Json) -> Result<String, RequestError> {
        let index = self.next_index()?;
        let content = image_content(value).ok_or(ImagesError::NoContent { number: index + 1 })?;
        let image = self
            .open(content)
            .map_err(|error| RequestError::image(index, error))?;
        self.add(image)
    }

    /// Adds the file `name` of a multipart body.
    pub fn add_part(&mut self, name: String, bytes: Bytes) -> Result<(), RequestError> {
        let index = self.next_index()?;
        let image = Image::from_bytes(bytes).map_err(|error| ImagesError::UnusablePart {
            number: index + 1,
            name: Json::String(name).excerpt(),
            cause: error.into(),
        })?;
        self.add(image)?;
        Ok(())
    }

    /// Adds the images of a top-level field, which has one image or a list of them.
    pub fn add_field(&mut self, field: Option<&Json>) -> Result<(), RequestError> {
        match field {
            None => {}
            Some(Json::String(text)) if text.is_empty() => {}
            Some(Json::Object(entries)) if entries.is_empty() => {}
            Some(Json::Array(items)) => {
                for item in items {
                    self.add_value(item)?;
                }
            }
            Some(value) => {
                self.add_value(value)?;
            }
        }
        Ok(())
    }

    /// Adds the images inside `value`, and leaves a placeholder where each stood.
    pub fn replace_images(&mut self, value: &mut Json) -> Result<(), RequestError> {
        if is_image(value) {
            *value = Json::String(self.add_value(value)?);
            return Ok(());
        }
        match value {
            Json::Array(items) => {
                for item in items {
                    self.replace_images(item)?;
                }
            }
            Json::Object(entries) => {
                for item in entries.values_mut() {
                    self.replace_images(item)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
