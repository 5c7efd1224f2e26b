//! Places images in prompts.
//!
//! The template writes a marker for each image, with one *image token* in it. After tokenizing,
//! that token is repeated once for each embedding that the vision tower gives for the image.

use std::sync::Arc;

use fulmen_image::{Image, ImageSizing, ResizedImage};

use crate::contract::ImageRules;
use crate::error::{ImagesError, NoImageSupport, QuestionError, RequestError};
use crate::tokenizer::Tokenizer;

/// When an image's pixels are decoded and resized.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum ImageDecoding {
    /// Now, and the pixels are kept.
    Immediate,
    /// Whenever the vision tower needs the pixels.
    Deferred,
}

/// A contract's image rules, bound to a vision tower's sizing and to a vocabulary.
pub struct ImageSupport {
    pub sizing: ImageSizing,
    max_images: usize,
    /// The text that the template writes for one image.
    marker: String,
    image_token_id: u32,
}

/// What takes up the context in each prompt of a request, besides the text.
#[derive(Clone, Debug, Default)]
pub struct PromptMedia {
    pub pictures: Vec<Arc<ResizedImage>>,
    /// The template's input `images`: one marker for each picture.
    pub markers: Vec<String>,
    image_token_id: u32,
    /// How many tokens of the context are kept free for generation.
    pub reserved_tokens: usize,
}

impl ImageSupport {
    /// Fails unless the marker consists of control tokens. A user's text could forge any other.
    pub fn new(
        rules: &ImageRules,
        tokenizer: &Tokenizer,
        sizing: ImageSizing,
        max_images: usize,
    ) -> Result<Self, NoImageSupport> {
        let control_token_id = |text: &str| {
            let is_control = tokenizer.escape(text) != text;
            match tokenizer.single_token(text) {
                Some(id) if is_control => Ok(id),
                _ => Err(NoImageSupport::MissingControlToken {
                    token: text.to_owned(),
                }),
            }
        };
        let [start_token, image_token, end_token] = &rules.marker;
        control_token_id(start_token)?;
        control_token_id(end_token)?;
        Ok(Self {
            sizing,
            max_images,
            marker: rules.marker.concat(),
            image_token_id: control_token_id(image_token)?,
        })
    }

    /// Prepares a request's images for its prompts, at the size that `sizing` gives.
    pub fn media(
        &self,
        images: &[Image],
        sizing: &ImageSizing,
        decoding: ImageDecoding,
    ) -> Result<PromptMedia, RequestError> {
        if images.len() > self.max_images {
            return Err(ImagesError::TooManyForModel {
                count: images.len(),
                limit: self.max_images,
            }
            .into());
        }
        let mut pictures = Vec::with_capacity(images.len());
        for (index, image) in images.iter().enumerate() {
            let mut picture = ResizedImage::new(image, sizing)
                .map_err(|error| RequestError::image(index, error))?;
            if decoding == ImageDecoding::Immediate {
                picture = picture
                    .prepared()
                    .map_err(|error| RequestError::image(index, error))?;
            }
            pictures.push(Arc::new(picture));
        }
        Ok(PromptMedia {
            pictures,
            markers: vec![self.marker.clone(); images.len()],
            image_token_id: self.image_token_id,
            reserved_tokens: 0,
        })
    }
}

impl PromptMedia {
    /// A copy that has `picture` in place of all the pictures. Panics if `self` has no picture.
    pub fn with_only(&self, picture: Arc<ResizedImage>) -> Self {
        Self {
            pictures: vec![picture],
            markers: self.markers[..1].to_vec(),
            ..*self
        }
    }

    /// How many tokens [`expand_image_tokens`](Self::expand_image_tokens) adds to a prompt.
    pub fn added_tokens(&self) -> usize {
        self.pictures
            .iter()
            .map(|picture| picture.tokens() - 1)
            .sum()
    }

    /// Repeats each image token as often as its picture needs. Returns each picture with the index
    /// of its first token.
    pub fn expand_image_tokens(
        &self,
        token_ids: &mut Vec<u32>,
    ) -> Result<Vec<(usize, Arc<ResizedImage>)>, QuestionError> {
        if self.pictures.is_empty() {
            return Ok(Vec::new());
        }
        let positions: Vec<usize> = (0..token_ids.len())
            .filter(|&position| token_ids[position] == self.image_token_id)
            .collect();
        if positions.len() != self.pictures.len() {
            return Err(QuestionError::ImageMarkersMismatch);
        }
        let mut placed = Vec::with_capacity(positions.len());
        let mut added_tokens = 0;
        for (position, picture) in positions.into_iter().zip(&self.pictures) {
            let start = position + added_tokens;
            token_ids.splice(start..=start, vec![self.image_token_id; picture.tokens()]);
            added_tokens += picture.tokens() - 1;
            placed.push((start, picture.clone()));
        }
        Ok(placed)
    }
}
