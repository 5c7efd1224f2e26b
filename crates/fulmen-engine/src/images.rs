//! Runs the images of prompts through the vision tower, and caches their embeddings.
//!
//! In a sequence of token ids, every token of an image is replaced by a placeholder id that is
//! unique to that image. Two prompts therefore share a prefix only as far as their images agree.
//!
//! The *vision tower* is the model's image encoder. *Soft tokens* are the embeddings that it makes
//! of an image, which take the place of token embeddings.

use std::borrow::Cow;
use std::sync::{Mutex, MutexGuard};

use fulmen_decision::{Prompt, RequestError};
use fulmen_models::{SoftTokens, VisionTower};
use indexmap::IndexMap;

use crate::caller::{CacheOwner, Caller};
use crate::error::EngineError;

/// An image's placeholder id is this number plus the image's index. No vocabulary is that large.
const FIRST_IMAGE_ID: u32 = 1 << 31;
/// The cache's size, which only the images of the current call may exceed. The cache saves encoding
/// an image again when an unsure answer is read a second time, and in later epochs of training.
const CACHE_BYTES: usize = 256 << 20;

/// A model's vision tower, if it has one, with a cache of its latest outputs.
#[derive(Default)]
pub struct ImageEncoder {
    tower: Option<VisionTower>,
    cache: Mutex<ImageCache>,
}

/// Embeddings by their owner and the image's key. The least recently used comes first.
type ImageCache = IndexMap<(CacheOwner, String), SoftTokens>;

/// The embeddings of the images that placeholder ids refer to.
#[derive(Default)]
pub struct EncodedImages(Vec<SoftTokens>);

/// The token ids of some prompts, with placeholder ids for their images.
pub struct EncodedPrompts<'a> {
    ids: Vec<Cow<'a, [u32]>>,
    /// The images that the placeholder ids refer to.
    pub images: EncodedImages,
}

/// A part of a sequence: either a run of text tokens, or one whole image.
pub(crate) struct SequenceSegment<'a> {
    pub ids: &'a [u32],
    /// `None` for text.
    pub image: Option<&'a SoftTokens>,
}

impl SequenceSegment<'_> {
    /// How far the segment advances the rotary position. An image may advance the position by less
    /// than its number of tokens.
    fn position_span(&self) -> usize {
        self.image.map_or(self.ids.len(), |image| image.span)
    }
}

impl EncodedPrompts<'_> {
    /// One sequence of ids for each prompt.
    pub fn ids(&self) -> Vec<&[u32]> {
        self.ids.iter().map(AsRef::as_ref).collect()
    }
}

fn embedding_bytes(image: &SoftTokens) -> usize {
    image.embeddings.shape().num_elements() * size_of::<f32>()
}

impl ImageEncoder {
    pub(crate) fn new(tower: Option<VisionTower>) -> Self {
        Self {
            tower,
            ..Default::default()
        }
    }

    fn lock_cache(&self) -> MutexGuard<'_, ImageCache> {
        self.cache.lock().expect("nothing panics under this lock")
    }

    pub(crate) fn cached_count(&self, owner: CacheOwner) -> usize {
        let cache = self.lock_cache();
        cache
            .keys()
            .filter(|(its_owner, _)| *its_owner == owner)
            .count()
    }

    pub(crate) fn clear_cache(&self) {
        self.lock_cache().clear();
    }

    /// Encodes each distinct image of `prompts`, and puts placeholder ids in their sequences.
    pub fn encode_prompts<'a>(
        &self,
        prompts: &[&'a Prompt],
        caller: Caller,
    ) -> Result<EncodedPrompts<'a>, EngineError> {
        let mut in_use = IndexMap::<&str, SoftTokens>::new();
        let mut ids = Vec::new();
        for prompt in prompts {
            let mut sequence = Cow::from(&prompt.token_ids);
            for (index_in_prompt, (start, image)) in prompt.images.iter().enumerate() {
                let key = image.key();
                if !in_use.contains_key(key) {
                    // Removing an entry and inserting it again marks it as just used.
                    let cache_key = (caller.owner, key.to_owned());
                    let cached = self.lock_cache().shift_remove(&cache_key);
                    let encoded = match cached {
                        Some(encoded) => encoded,
                        None => {
                            let tower = self
                                .tower
                                .as_ref()
                                .expect("only a model with a tower gets prompts with images");
                            let pixels = image
                                .pixels()
                                .map_err(|reason| RequestError::image(index_in_prompt, reason))?;
                            let before_block = || caller.start_step();
                            rayon::scope(|_| tower.encode(&pixels, image.grid(), &before_block))?
                        }
                    };
                    self.lock_cache().insert(cache_key, encoded.clone());
                    in_use.insert(key, encoded);
                }
                let image_index = in_use.get_index_of(key).expect("it was just added");
                let image_tokens = *start..*start + image.tokens();
                sequence.to_mut()[image_tokens].fill(FIRST_IMAGE_ID + image_index as u32);
            }
            ids.push(sequence);
        }
        self.evict_unused(&in_use);
        Ok(EncodedPrompts {
            ids,
            images: EncodedImages(in_use.into_values().collect()),
        })
    }

    /// Evicts the oldest images until the cache is within its size, but none that is `in_use`.
    fn evict_unused(&self, in_use: &IndexMap<&str, SoftTokens>) {
        let mut cache = self.lock_cache();
        let mut cached_bytes: usize = cache.values().map(embedding_bytes).sum();
        cache.retain(|(_, key), image| {
            let evict = cached_bytes > CACHE_BYTES && !in_use.contains_key(key.as_str());
            if evict {
                cached_bytes -= embedding_bytes(image);
            }
            !evict
        });
    }
}

impl EncodedImages {
    /// The image that `id` is the placeholder of, or `None` for a text token.
    fn get(&self, id: u32) -> Option<&SoftTokens> {
        let index = id.checked_sub(FIRST_IMAGE_ID)?;
        self.0.get(index as usize)
    }

    /// Splits `ids` into runs of text and whole images.
    pub(crate) fn segments<'a>(
        &'a self,
        ids: &'a [u32],
    ) -> impl Iterator<Item = SequenceSegment<'a>> {
        let is_text = |id: u32| id < FIRST_IMAGE_ID;
        ids.chunk_by(move |&a, &b| a == b || (is_text(a) && is_text(b)))
            .map(|ids| SequenceSegment {
                ids,
                image: self.get(ids[0]),
            })
    }

    /// The rotary position of each token of `sequence[start..]`, on the time, height and width
    /// axes. `start` must not be inside an image.
    pub(crate) fn positions(&self, sequence: &[u32], start: usize) -> Vec<[usize; 3]> {
        let mut next_position: usize = if self.0.is_empty() {
            start
        } else {
            self.segments(&sequence[..start])
                .map(|segment| segment.position_span())
                .sum()
        };
        let mut positions = Vec::new();
        for segment in self.segments(&sequence[start..]) {
            if let Some(image) = segment.image {
                for offsets in image.offsets.iter() {
                    positions.push(offsets.map(|offset| next_position + offset));
                }
            } else {
                // A text token has the same position on all three axes.
                let text_positions = next_position..next_position + segment.ids.len();
                positions.extend(text_positions.map(|position| [position; 3]));
            }
            next_position += segment.position_span();
        }
        positions
    }

    /// The first index from `index` on at which `sequence` can be split between two passes. That is
    /// never inside an image, because its tokens may attend to each other in both directions.
    pub(crate) fn next_split_point(&self, sequence: &[u32], index: usize) -> usize {
        let previous_id = sequence[index - 1];
        if self.get(previous_id).is_none() {
            return index;
        }
        let rest_of_image = sequence[index..]
            .iter()
            .take_while(|&&id| id == previous_id)
            .count();
        index + rest_of_image
    }
}
