//! From a file's bytes to upright 8-bit RGB, within limits that its header is held to first.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

/// Room for the photos of a 50-megapixel camera.
const MAX_PIXELS: u64 = 1 << 26;
/// As in JPEG. A longer side would make the first pass of resizing larger than any image may be.
const MAX_SIDE: u32 = 65_535;
const MAX_DECODED_BYTES: u64 = 256 << 20;
const FORMATS: [ImageFormat; 4] = [
    ImageFormat::Png,
    ImageFormat::Jpeg,
    ImageFormat::WebP,
    ImageFormat::Gif,
];

/// The format that these first bytes announce, if it is one that is read.
pub fn format_of(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes)
        .ok()
        .filter(|format| FORMATS.contains(format))
}

fn damaged(cause: impl ToString) -> String {
    let cause = String::from_iter(cause.to_string().trim().chars().take(200));
    format!("it is cut off or damaged ({cause}); send the whole file")
}

fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation), String> {
    let format =
        format_of(bytes).ok_or("it is not a PNG, JPEG, WebP or GIF file; convert it to one")?;
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    let too_large = |size: String| {
        let mebibytes = MAX_DECODED_BYTES >> 20;
        format!(
            "{size} over the limit of {MAX_PIXELS} pixels, {MAX_SIDE} on a side, and {mebibytes} MiB unpacked; scale it down"
        )
    };
    let mut decoder = reader.into_decoder().map_err(|error| match error {
        image::ImageError::Limits(_) => too_large("it is".into()),
        other => damaged(other),
    })?;
    let (width, height) = decoder.dimensions();
    match u64::from(width) * u64::from(height) {
        0 => return Err(damaged("it has no pixels")),
        1..=MAX_PIXELS
            if decoder.total_bytes() <= MAX_DECODED_BYTES && width.max(height) <= MAX_SIDE => {}
        _ => return Err(too_large(format!("it is {width} by {height} pixels,"))),
    }
    if !is_whole(bytes, format) {
        return Err(damaged("its end is missing"));
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// The JPEG and WebP decoders would make up what a cut file lacks.
fn is_whole(bytes: &[u8], format: ImageFormat) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];

    match format {
        ImageFormat::WebP => {
            let length = bytes[4..]
                .first_chunk()
                .map(|length| u32::from_le_bytes(*length));
            length.is_some_and(|length| bytes.len() >= length as usize + 8)
        }
        ImageFormat::Jpeg => {
            // The segments before the scan are skipped whole, as a thumbnail in one has an end of its own.
            let mut rest = &bytes[2..];
            loop {
                let skipped = match *rest {
                    [0xff, START_OF_SCAN, ..] => {
                        return rest.array_windows().any(|pair| *pair == END_OF_IMAGE);
                    }
                    [0xff, 0xc0..=0xfe, high, low, ..] => {
                        2 + usize::from(u16::from_be_bytes([high, low]))
                    }
                    [_, ..] => 1,
                    [] => return false,
                };
                rest = rest.get(skipped..).unwrap_or_default();
            }
        }
        _ => true,
    }
}

/// The upright `[height, width]`, from the header.
pub fn size(bytes: &[u8]) -> Result<[usize; 2], String> {
    use Orientation::*;

    let (decoder, orientation) = open(bytes)?;
    let (width, height) = decoder.dimensions();
    let is_turned = matches!(
        orientation,
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH
    );
    Ok(if is_turned {
        [width, height]
    } else {
        [height, width]
    }
    .map(|side| side as usize))
}

/// An animation gives its first frame. What is transparent lies on white, as in transformers.
pub fn pixels(bytes: &[u8]) -> Result<RgbImage, String> {
    let (decoder, orientation) = open(bytes)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    if !image.has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0.map(u32::from);
        [red, green, blue]
            .map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
            .into()
    }))
}
