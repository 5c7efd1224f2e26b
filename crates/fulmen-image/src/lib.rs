//! Image files, and the pixels that a model is shown.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod decode;
mod file;
mod picture;
mod resize;
mod sizing;

pub use file::{Image, MAX_IMAGE_BYTES, is_inline_image};
pub use picture::Picture;
pub use sizing::{Rule, Sizing};
