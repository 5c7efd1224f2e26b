//! The size limits that an image must meet before it is decoded.

/// The size of the largest image file that is read.
pub const MAX_IMAGE_BYTES: usize = 20 << 20;
/// Enough for the photos of a 50-megapixel camera.
pub const MAX_PIXELS: u64 = 1 << 26;
/// JPEG's own limit. With a longer side, the intermediate result of resizing could be larger than
/// any image is allowed to be.
pub const MAX_SIDE: u32 = 65_535;
pub const MAX_DECODED_BYTES: u64 = 256 << 20;
