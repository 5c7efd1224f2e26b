//! Images: finding them in a request, and placing them in prompts.

mod assets;
mod found;
mod sight;

pub use found::Attachments;
pub(crate) use found::{Found, MAX_IMAGES, inline_bytes, placeholder};
pub use sight::ImageRules;
pub(crate) use sight::{Scene, Sight};
