//! Decodes an image file to upright 8-bit RGB, after checking its header against the size limits.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::error::ImageError;
use crate::limits::{MAX_DECODED_BYTES, MAX_PIXELS, MAX_SIDE};

const FORMATS: [ImageFormat; 4] = [
    ImageFormat::Png,
    ImageFormat::Jpeg,
    ImageFormat::WebP,
    ImageFormat::Gif,
];

/// The format whose signature `bytes` starts with, if it is a supported one.
pub fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes)
        .ok()
        .filter(|format| FORMATS.contains(format))
}

/// Reads and checks the header. Returns the decoder and the EXIF orientation.
fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation), ImageError> {
    let format = format_of(bytes).ok_or(ImageError::UnsupportedFormat)?;
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(|error| match error {
        image::ImageError::Limits(_) => ImageError::OverDecoderLimit,
        other => ImageError::undecodable(other),
    })?;
    let (width, height) = decoder.dimensions();
    let pixel_count = u64::from(width) * u64::from(height);
    if pixel_count == 0 {
        return Err(ImageError::NoPixels);
    }
    if pixel_count > MAX_PIXELS
        || decoder.total_bytes() > MAX_DECODED_BYTES
        || width.max(height) > MAX_SIDE
    {
        return Err(ImageError::TooManyPixels { width, height });
    }
    if !is_complete(bytes, format) {
        return Err(ImageError::Truncated);
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// Whether the file has its end. The JPEG and WebP decoders would silently fill in missing pixels.
fn is_complete(bytes: &[u8], format: ImageFormat) -> bool {
    match format {
        ImageFormat::WebP => is_complete_webp(bytes),
        ImageFormat::Jpeg => is_complete_jpeg(bytes),
        _ => true,
    }
}

/// A WebP file starts with `RIFF` and the length of everything after these first 8 bytes.
fn is_complete_webp(bytes: &[u8]) -> bool {
    const RIFF_HEADER_BYTES: usize = 8;

    let Some(&length) = bytes[4..].first_chunk::<4>() else {
        return false;
    };
    bytes.len() >= RIFF_HEADER_BYTES + u32::from_le_bytes(length) as usize
}

/// Looks for the end-of-image marker after the start of the first scan. The segments before the
/// scan are skipped whole, because a thumbnail in one of them has an end marker of its own.
fn is_complete_jpeg(bytes: &[u8]) -> bool {
    const MARKER_BYTES: usize = 2;
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];

    let mut rest = &bytes[MARKER_BYTES..];
    loop {
        let skipped = match *rest {
            [0xff, START_OF_SCAN, ..] => {
                return rest.array_windows().any(|pair| *pair == END_OF_IMAGE);
            }
            // Any other marker is followed by the big-endian length of its segment.
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                MARKER_BYTES + usize::from(u16::from_be_bytes([high, low]))
            }
            [_, ..] => 1,
            [] => return false,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

/// Reads `[height, width]` from the header, as they are after applying the EXIF orientation.
pub fn size(bytes: &[u8]) -> Result<[usize; 2], ImageError> {
    let (decoder, orientation) = open(bytes)?;
    let (width, height) = decoder.dimensions();
    let swaps_axes = matches!(
        orientation,
        Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH
    );
    if swaps_axes {
        Ok([width as usize, height as usize])
    } else {
        Ok([height as usize, width as usize])
    }
}

/// Decodes the image, or an animation's first frame. Transparent pixels are blended onto white,
/// as in transformers.
pub fn pixels(bytes: &[u8]) -> Result<RgbImage, ImageError> {
    let (decoder, orientation) = open(bytes)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(ImageError::undecodable)?;
    image.apply_orientation(orientation);
    if !image.has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0.map(u32::from);
        // White is 255, and adding 127 makes the division round to the nearest.
        [red, green, blue]
            .map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
            .into()
    }))
}
