//! Images: finding them in a request, and placing them in prompts.

mod assets;
mod collector;
mod extract;
mod media;

pub use collector::{Attachments, image_placeholder, keep_image_links_as_text};
pub(crate) use extract::{extract_images, inline_image_bytes};
pub(crate) use media::{ImageDecoding, ImageSupport, PromptMedia};
