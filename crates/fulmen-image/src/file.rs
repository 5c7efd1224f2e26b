//! An image file whose header has been checked. It was sent with a request, or is named by a row
//! of a data file.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use fulmen_formats::{sha256, text};
use image::{ImageFormat, RgbImage};

use crate::decode;
use crate::error::ImageError;
use crate::limits::MAX_IMAGE_BYTES;

/// Base64 without a `data:` prefix counts as an image only from this length, as in H2O's server.
const MIN_BARE_BASE64_LEN: usize = 64;
/// Enough base64 characters to hold the signature (the magic bytes) of any supported format.
const SIGNATURE_BASE64_LEN: usize = 16;

/// An image file that is not decoded yet. It is cheap to clone, and two images are equal if their
/// bytes are.
#[derive(Clone, Debug)]
pub struct Image {
    content: ImageContent,
    sha256: Arc<str>,
    format: ImageFormat,
    size: [usize; 2],
}

#[derive(Clone, Debug)]
enum ImageContent {
    Bytes(Bytes),
    /// A data set's images are read again when they are needed, as they may not all fit in memory.
    File {
        folder: PathBuf,
        name: PathBuf,
    },
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.sha256 == other.sha256
    }
}

/// The base64 part of a URI of the form `data:TYPE;base64,PAYLOAD`.
fn data_uri_payload(text: &str) -> Option<&str> {
    let (kind, data) = text.strip_prefix("data:")?.split_once(',')?;
    kind.ends_with(";base64").then_some(data)
}

/// Whether `base64` decodes to the start of a file in a supported format.
fn has_signature(base64: &str) -> bool {
    let start = base64
        .get(..SIGNATURE_BASE64_LEN)
        .and_then(|start| STANDARD.decode(start).ok());
    start.is_some_and(|start| decode::format_of(&start).is_some())
}

/// The media type, such as `image/png`, if `bytes` start like a file in a supported format.
pub fn media_type(bytes: &[u8]) -> Option<&'static str> {
    decode::format_of(bytes).map(|format| format.to_mime_type())
}

/// Whether a whole string is an image's data URI, or its unbroken base64.
pub fn is_inline_image(text: &str) -> bool {
    match data_uri_payload(text) {
        Some(_) => text.starts_with("data:image/"),
        None => {
            text.len() >= MIN_BARE_BASE64_LEN
                && has_signature(text)
                && text
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
        }
    }
}

fn read_file(folder: &Path, name: &Path) -> Result<Vec<u8>, ImageError> {
    text::read_bytes(&folder.join(name), MAX_IMAGE_BYTES as u64).map_err(|cause| {
        ImageError::Unreadable {
            cause: Box::new(cause),
        }
    })
}

impl Image {
    /// Checks the header of the image file in `bytes`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, ImageError> {
        let bytes = bytes.into();
        if bytes.len() > MAX_IMAGE_BYTES {
            return Err(ImageError::FileTooLarge);
        }
        Ok(Self {
            size: decode::size(&bytes)?,
            format: decode::format_of(&bytes).expect("its header was read"),
            sha256: sha256(&bytes).into(),
            content: ImageContent::Bytes(bytes),
        })
    }

    /// Reads an image from a data URI or from base64. If `folder` is given, `text` may also be the
    /// path of a file in that folder. A URL is never fetched.
    pub fn from_text(text: &str, folder: Option<&Path>) -> Result<Self, ImageError> {
        let text = text.trim();
        if let Some(base64) = data_uri_payload(text) {
            return Self::from_base64(base64);
        }
        if has_signature(text) {
            return Self::from_base64(text);
        }
        if text.contains("://") {
            return Err(ImageError::Url);
        }
        match folder {
            Some(folder) if !text.starts_with("data:") => Self::from_file(folder, Path::new(text)),
            _ => Err(ImageError::NotBase64),
        }
    }

    /// Decodes base64, accepting line breaks, missing padding and the URL-safe alphabet.
    fn from_base64(text: &str) -> Result<Self, ImageError> {
        // This is a loose check before decoding. `from_bytes` applies the exact limit.
        if text.len() > 2 * MAX_IMAGE_BYTES {
            return Err(ImageError::FileTooLarge);
        }
        let characters = text.bytes().filter_map(|character| match character {
            b'-' => Some(b'+'),
            b'_' => Some(b'/'),
            b'=' | b' ' | b'\t' | b'\r' | b'\n' => None,
            other => Some(other),
        });
        let characters: Vec<u8> = characters.collect();
        let bytes = STANDARD_NO_PAD
            .decode(characters)
            .map_err(|_| ImageError::InvalidBase64)?;
        Self::from_bytes(bytes)
    }

    fn from_file(folder: &Path, name: &Path) -> Result<Self, ImageError> {
        if !name
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(ImageError::PathOutsideFolder);
        }
        let image =
            Self::from_bytes(read_file(folder, name)?).map_err(|cause| ImageError::InFile {
                name: name.into(),
                cause: Box::new(cause),
            })?;
        Ok(Self {
            content: ImageContent::File {
                folder: folder.into(),
                name: name.into(),
            },
            ..image
        })
    }

    /// The SHA-256 of the image's file.
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    /// Whether `extension`, such as `jpg`, names the image's format.
    pub fn is_of_format(&self, extension: &str) -> bool {
        ImageFormat::from_extension(extension) == Some(self.format)
    }

    /// The upright `[height, width]`.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The image's path relative to the data file's folder, if it was given as a path.
    pub fn path(&self) -> Option<&Path> {
        if let ImageContent::File { name, .. } = &self.content {
            Some(name)
        } else {
            None
        }
    }

    /// The bytes of the image's file. Fails if a file on disk has changed since it was first read.
    pub fn bytes(&self) -> Result<Bytes, ImageError> {
        match &self.content {
            ImageContent::Bytes(bytes) => Ok(bytes.clone()),
            ImageContent::File { folder, name } => {
                let bytes = read_file(folder, name)?;
                if sha256(&bytes) != *self.sha256 {
                    return Err(ImageError::FileChanged {
                        path: folder.join(name),
                    });
                }
                Ok(bytes.into())
            }
        }
    }

    /// The image as a `data:` URI, which a request can carry.
    pub fn to_data_uri(&self) -> Result<String, ImageError> {
        Ok(format!(
            "data:{};base64,{}",
            self.format.to_mime_type(),
            STANDARD.encode(self.bytes()?)
        ))
    }

    /// Fails if the pixels cannot be decoded.
    pub fn check(&self) -> Result<(), ImageError> {
        self.decode().map(drop)
    }

    pub(crate) fn decode(&self) -> Result<RgbImage, ImageError> {
        decode::pixels(&self.bytes()?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NAMES: [&str; 6] = [
        "colour.png",
        "baseline.jpg",
        "progressive.jpg",
        "lossy.webp",
        "alpha.webp",
        "animated.gif",
    ];

    fn fixture(name: &str) -> Vec<u8> {
        std::fs::read(format!(
            "{}/../../tests/fixtures/images/{name}",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap()
    }

    /// Decodes a file, and asserts that its pixels have the size that its header declares.
    fn decoded(bytes: &[u8]) -> Result<RgbImage, ImageError> {
        let image = Image::from_bytes(bytes.to_vec())?;
        image.decode().inspect(|pixels| {
            assert_eq!(
                [pixels.height() as usize, pixels.width() as usize],
                image.size()
            )
        })
    }

    #[test]
    fn a_cut_file_is_refused_unless_all_its_pixels_are_there() {
        for name in NAMES {
            let bytes = fixture(name);
            let whole = decoded(&bytes).unwrap();
            for length in (0..bytes.len()).step_by(7) {
                assert!(
                    decoded(&bytes[..length])
                        .ok()
                        .is_none_or(|cut| cut == whole),
                    "{name} cut at {length}"
                );
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 512,
            ..Default::default()
        })]

        #[test]
        fn a_damaged_file_is_an_error_or_has_its_declared_size(
            name in prop::sample::select(&NAMES),
            damage in prop::collection::vec((0..400usize, any::<u8>()), 1..4),
        ) {
            let mut bytes = fixture(name);
            let length = bytes.len();
            for (position, byte) in damage {
                bytes[position % length] = byte;
            }
            if let Err(error) = decoded(&bytes) {
                prop_assert!(error.to_string().starts_with("it is"));
            }
        }
    }
}
