//! How a model is shown images.

use std::sync::Arc;

use fulmen_image::{Image, Picture, Sizing};
use serde::{Deserialize, Serialize};

use crate::{RequestError, Tokenizer};

/// A contract's `[images]`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ImageRules {
    /// The token before an image, the one that is repeated for it, and the one after it.
    pub marker: [String; 3],
    /// The most tokens for one image.
    pub tokens: usize,
}

/// The rules, bound to a vision tower and a vocabulary.
pub struct Sight {
    pub sizing: Sizing,
    pub max_images: usize,
    marker: String,
    soft_id: u32,
}

/// What every prompt of a request holds besides its text.
#[derive(Clone, Debug, Default)]
pub struct Scene {
    pub pictures: Vec<Arc<Picture>>,
    /// What the template gets for each.
    pub markers: Vec<String>,
    soft_id: u32,
    /// Tokens of the context that are kept free for generating.
    pub reserve: usize,
}

impl Sight {
    pub fn new(
        rules: &ImageRules,
        tokenizer: &Tokenizer,
        sizing: Sizing,
        max_images: usize,
    ) -> Result<Self, String> {
        // Users' text could forge any other token.
        let control_id = |text: &String| {
            let id = tokenizer
                .single_token(text)
                .filter(|_| tokenizer.escape(text) != *text);
            id.ok_or_else(|| {
                format!(
                    "its tokenizer has no control token {text}; use the model's own tokenizer and contract"
                )
            })
        };
        let [before, soft, after] = rules.marker.each_ref().map(control_id);
        Ok(Self {
            soft_id: before.and(after).and(soft)?,
            marker: rules.marker.concat(),
            sizing,
            max_images,
        })
    }

    /// `finish` gets each picture before it is shared.
    pub fn scene(
        &self,
        images: &[Image],
        sizing: &Sizing,
        finish: impl Fn(Picture) -> Result<Picture, String>,
    ) -> Result<Scene, RequestError> {
        let (count, limit) = (images.len(), self.max_images);
        if count > limit {
            return Err(RequestError::Images(format!(
                "there are {count} images, and this model takes at most {limit}; send fewer"
            )));
        }
        let pictures = images.iter().enumerate().map(|(at, image)| {
            Picture::new(image, sizing)
                .and_then(&finish)
                .map(Arc::new)
                .map_err(|reason| RequestError::image(at, reason))
        });
        Ok(Scene {
            pictures: pictures.collect::<Result<_, _>>()?,
            markers: vec![self.marker.clone(); count],
            soft_id: self.soft_id,
            reserve: 0,
        })
    }
}

impl Scene {
    /// The same with just one picture.
    pub fn of_one(&self, picture: Arc<Picture>) -> Self {
        Self {
            pictures: vec![picture],
            markers: self.markers[..1].into(),
            ..*self
        }
    }

    /// What [`expand`](Self::expand) adds to a prompt.
    pub fn added_tokens(&self) -> usize {
        self.pictures
            .iter()
            .map(|picture| picture.tokens() - 1)
            .sum()
    }

    /// Repeats each image's token as often as it needs. Returns where each starts.
    pub fn expand(&self, token_ids: &mut Vec<u32>) -> Result<Vec<(usize, Arc<Picture>)>, String> {
        let marks = (0..token_ids.len())
            .filter(|&at| !self.pictures.is_empty() && token_ids[at] == self.soft_id);
        let (marks, mut added) = (Vec::from_iter(marks), 0);
        if marks.len() != self.pictures.len() {
            return Err(
                "the contract's template must write each of `images` once; mend it, or send no image".into(),
            );
        }
        let placed = marks
            .into_iter()
            .zip(&self.pictures)
            .map(|(mark, picture)| {
                let start = mark + added;
                token_ids.splice(start..=start, vec![self.soft_id; picture.tokens()]);
                added += picture.tokens() - 1;
                (start, picture.clone())
            });
        Ok(placed.collect())
    }
}
