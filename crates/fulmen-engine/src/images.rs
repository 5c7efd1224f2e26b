//! Prompts' images through the vision tower, once each.

use std::borrow::Cow;
use std::sync::Mutex;

use fulmen_decision::{Prompt, RequestError};
use fulmen_models::{SoftTokens, VisionTower};
use indexmap::IndexMap;

use crate::EngineError;

/// In a sequence, each token of an image is this plus the image's index. No vocabulary is that large.
const FIRST_IMAGE_ID: u32 = 1 << 31;
/// For images that the current read does not use. A request's later reads, and training's later epochs, find them there.
const KEPT_BYTES: usize = 256 << 20;

/// A model's tower, if it has one, with its latest results.
#[derive(Default)]
pub struct ImageEncoder {
    tower: Option<VisionTower>,
    /// The least recently used first.
    kept: Mutex<IndexMap<String, SoftTokens>>,
}

/// The images that some sequences refer to.
#[derive(Default)]
pub struct Images(Vec<SoftTokens>);

/// Prompts as the model reads them. Two agree only as far as their images do too.
pub struct Sequences<'a> {
    ids: Vec<Cow<'a, [u32]>>,
    /// What their ids refer to.
    pub images: Images,
}

impl Sequences<'_> {
    /// One for each prompt.
    pub fn ids(&self) -> Vec<&[u32]> {
        self.ids.iter().map(AsRef::as_ref).collect()
    }
}

impl ImageEncoder {
    pub(crate) fn new(tower: Option<VisionTower>) -> Self {
        Self {
            tower,
            ..Default::default()
        }
    }

    pub(crate) fn clear(&self) {
        self.kept
            .lock()
            .expect("nothing panics under this lock")
            .clear();
    }

    /// It gives up between images once the work is no longer wanted.
    pub fn sequences<'a>(
        &self,
        prompts: &[&'a Prompt],
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Sequences<'a>, EngineError> {
        let kept = || self.kept.lock().expect("nothing panics under this lock");
        let (mut used, mut ids) = (IndexMap::<&str, SoftTokens>::new(), Vec::new());
        for prompt in prompts {
            let sequence = ids.push_mut(Cow::from(&prompt.token_ids));
            for (at, (start, picture)) in prompt.images.iter().enumerate() {
                if !used.contains_key(picture.key()) {
                    let known = kept().shift_remove(picture.key());
                    let tokens = match known {
                        Some(tokens) => tokens,
                        None if !is_wanted() => return Err(EngineError::Abandoned),
                        None => {
                            let tower = self
                                .tower
                                .as_ref()
                                .expect("only a model with a tower gets prompts with images");
                            let pixels = picture
                                .pixels()
                                .map_err(|reason| RequestError::image(at, reason))?;
                            rayon::scope(|_| tower.encode(&pixels, picture.grid()))
                        }
                    };
                    kept().insert(picture.key().into(), tokens.clone());
                    used.insert(picture.key(), tokens);
                }
                let index = used.get_index_of(picture.key()).expect("it was just added");
                sequence.to_mut()[*start..][..picture.tokens()].fill(FIRST_IMAGE_ID + index as u32);
            }
        }
        let bytes =
            |tokens: &SoftTokens| tokens.embeddings.shape().num_elements() * size_of::<f32>();
        let mut excess = kept()
            .values()
            .map(bytes)
            .sum::<usize>()
            .saturating_sub(KEPT_BYTES);
        kept().retain(|key, tokens| {
            let is_kept = excess == 0 || used.contains_key(key.as_str());
            excess = excess.saturating_sub(if is_kept { 0 } else { bytes(tokens) });
            is_kept
        });
        Ok(Sequences {
            ids,
            images: Images(used.into_values().collect()),
        })
    }
}

impl Images {
    fn of(&self, id: u32) -> Option<&SoftTokens> {
        self.0.get(id.checked_sub(FIRST_IMAGE_ID)? as usize)
    }

    /// Runs of text, and whole images with their tokens.
    pub(crate) fn runs<'a>(
        &'a self,
        ids: &'a [u32],
    ) -> impl Iterator<Item = (&'a [u32], Option<&'a SoftTokens>)> {
        ids.chunk_by(|a, b| a == b || *a.max(b) < FIRST_IMAGE_ID)
            .map(|run| (run, self.of(run[0])))
    }

    /// The position of each token of `sequence` from `start` on, which is not inside an image.
    pub(crate) fn positions(&self, sequence: &[u32], start: usize) -> Vec<[usize; 3]> {
        let span = |(run, image): (&[u32], Option<&SoftTokens>)| {
            image.map_or(run.len(), |image| image.span)
        };
        let mut next = if self.0.is_empty() {
            start
        } else {
            self.runs(&sequence[..start]).map(span).sum()
        };
        let mut positions = Vec::new();
        for run in self.runs(&sequence[start..]) {
            match run {
                (_, Some(image)) => positions.extend(
                    image
                        .offsets
                        .iter()
                        .map(|offsets| offsets.map(|offset| next + offset)),
                ),
                (text, None) => {
                    positions.extend((next..next + text.len()).map(|position| [position; 3]))
                }
            }
            next += span(run);
        }
        positions
    }

    /// The first place from `at` on where `sequence` can be divided. An image's tokens may need each other.
    pub(crate) fn seam(&self, sequence: &[u32], at: usize) -> usize {
        let last = sequence[at - 1];
        at + sequence[at..]
            .iter()
            .take_while(|&&id| id == last && self.of(id).is_some())
            .count()
    }
}
