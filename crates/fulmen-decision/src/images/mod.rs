//! Images: finding them in a request, and placing them in prompts.

mod assets;
mod collector;
mod extract;
mod media;

pub use collector::Attachments;
pub(crate) use collector::image_placeholder;
pub(crate) use extract::{extract_images, inline_image_bytes};
pub(crate) use media::{ImageDecoding, ImageSupport, PromptMedia};
