//! Image files, and their preprocessing into the pixels that a vision encoder takes.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod decode;
mod error;
mod file;
mod limits;
mod picture;
mod resize;
mod sizing;

pub use error::ImageError;
pub use file::{Image, is_inline_image, media_type};
pub use limits::MAX_IMAGE_BYTES;
pub use picture::ResizedImage;
pub use sizing::{ImageSizing, SizingRule};
