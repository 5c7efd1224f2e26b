//! The reasons for which an image is refused.

use std::path::PathBuf;

use fulmen_formats::FormatError;

use crate::limits::{MAX_DECODED_BYTES, MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE};

const SEND_AS_DATA_URI: &str = "send the file as a data:image/...;base64, URI";

/// Why an image cannot be used. A message says "it", because the caller names the image first.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ImageError {
    #[error("it is not a PNG, JPEG, WebP or GIF file; convert it to one")]
    UnsupportedFormat,
    #[error("its file is over the limit of {} MiB; scale it down", MAX_IMAGE_BYTES >> 20)]
    FileTooLarge,
    #[error("it is {width} by {height} pixels, {}", over_size_limits())]
    TooManyPixels { width: u32, height: u32 },
    /// The decoder refused to allocate memory before it reported the dimensions.
    #[error("it is {}", over_size_limits())]
    OverDecoderLimit,
    #[error("it is cut off or damaged ({}); send the whole file", shortened(cause))]
    Undecodable { cause: Box<image::ImageError> },
    #[error("it is cut off or damaged (it has no pixels); send the whole file")]
    NoPixels,
    #[error("it is cut off or damaged (its end is missing); send the whole file")]
    Truncated,
    #[error("it is a URL, and those are not fetched; {}", SEND_AS_DATA_URI)]
    Url,
    #[error(
        "it is not the base64 of a PNG, JPEG, WebP or GIF file; {}",
        SEND_AS_DATA_URI
    )]
    NotBase64,
    #[error("its base64 is cut off or damaged; send the whole file")]
    InvalidBase64,
    /// The path is absolute or has a `..` in it.
    #[error("its path leaves the data file's folder; put the image inside that folder")]
    PathOutsideFolder,
    #[error("{cause}")]
    Unreadable { cause: Box<FormatError> },
    #[error("{}: {cause}", name.display())]
    InFile {
        name: PathBuf,
        cause: Box<ImageError>,
    },
    /// An image on disk is read again for each use, and its hash is no longer the first read's.
    #[error("{} changed while it was in use; start again", path.display())]
    FileChanged { path: PathBuf },
    #[error("at {width} by {height} pixels it is too long and thin for this model; crop it")]
    ExtremeAspectRatio { width: usize, height: usize },
}

impl ImageError {
    pub(crate) fn undecodable(cause: image::ImageError) -> Self {
        Self::Undecodable {
            cause: Box::new(cause),
        }
    }
}

fn over_size_limits() -> String {
    format!(
        "over the limit of {MAX_PIXELS} pixels, {MAX_SIDE} on a side, and {} MiB unpacked; \
         scale it down",
        MAX_DECODED_BYTES >> 20
    )
}

/// The start of a decoder's message, which can be very long.
fn shortened(cause: &image::ImageError) -> String {
    const MAX_CHARS: usize = 200;

    cause.to_string().trim().chars().take(MAX_CHARS).collect()
}
