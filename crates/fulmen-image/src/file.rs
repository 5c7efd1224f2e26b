//! An image file whose header has been checked: sent with a request, or lying beside labelled rows.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use fulmen_formats::{sha256, text};
use image::{ImageFormat, RgbImage};

use crate::decode;

/// The largest file that is read.
pub const MAX_IMAGE_BYTES: usize = 20 << 20;
/// Shorter base64 in a record is text, as for H2O's server.
const MIN_BARE_CHARACTERS: usize = 64;
/// Enough for the signature of any format.
const SIGNATURE_CHARACTERS: usize = 16;

/// Cheap to clone. Two are equal if their files are.
#[derive(Clone, Debug)]
pub struct Image {
    content: Content,
    sha256: Arc<str>,
    format: ImageFormat,
    size: [usize; 2],
}

#[derive(Clone, Debug)]
enum Content {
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

fn after_data_prefix(text: &str) -> Option<&str> {
    let (kind, data) = text.strip_prefix("data:")?.split_once(',')?;
    kind.ends_with(";base64").then_some(data)
}

fn has_signature(base64: &str) -> bool {
    let start = base64
        .get(..SIGNATURE_CHARACTERS)
        .and_then(|start| STANDARD.decode(start).ok());
    start.is_some_and(|start| decode::format_of(&start).is_some())
}

/// Whether a whole string is an image's data URI, or its unbroken base64.
pub fn is_inline_image(text: &str) -> bool {
    match after_data_prefix(text) {
        Some(_) => text.starts_with("data:image/"),
        None => {
            text.len() >= MIN_BARE_CHARACTERS
                && has_signature(text)
                && text
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
        }
    }
}

fn too_large() -> String {
    format!(
        "its file is over the limit of {} MiB; scale it down",
        MAX_IMAGE_BYTES >> 20
    )
}

fn read(folder: &Path, name: &Path) -> Result<Vec<u8>, String> {
    text::read_bytes(&folder.join(name), MAX_IMAGE_BYTES as u64).map_err(|error| error.to_string())
}

impl Image {
    /// From a file's bytes.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, String> {
        let bytes = bytes.into();
        if bytes.len() > MAX_IMAGE_BYTES {
            return Err(too_large());
        }
        Ok(Self {
            size: decode::size(&bytes)?,
            format: decode::format_of(&bytes).expect("its header was read"),
            sha256: sha256(&bytes).into(),
            content: Content::Bytes(bytes),
        })
    }

    /// From a data URI or base64, or, given a `folder`, from the path of a file in it. Nothing is ever fetched.
    pub fn from_text(text: &str, folder: Option<&Path>) -> Result<Self, String> {
        const FIX: &str = "send the file as a data:image/...;base64, URI";

        let text = text.trim();
        match (
            after_data_prefix(text).or(has_signature(text).then_some(text)),
            folder,
        ) {
            (Some(base64), _) => Self::from_base64(base64),
            _ if text.contains("://") => {
                Err(format!("it is a URL, and those are not fetched; {FIX}"))
            }
            (None, Some(folder)) if !text.starts_with("data:") => {
                Self::from_file(folder, Path::new(text))
            }
            (None, _) => Err(format!(
                "it is not the base64 of a PNG, JPEG, WebP or GIF file; {FIX}"
            )),
        }
    }

    /// Line breaks, missing padding and the URL alphabet are accepted.
    fn from_base64(text: &str) -> Result<Self, String> {
        if text.len() > 2 * MAX_IMAGE_BYTES {
            return Err(too_large());
        }
        let characters = text.bytes().filter_map(|character| match character {
            b'-' => Some(b'+'),
            b'_' => Some(b'/'),
            b'=' | b' ' | b'\t' | b'\r' | b'\n' => None,
            other => Some(other),
        });
        let bytes = STANDARD_NO_PAD.decode(Vec::from_iter(characters));
        Self::from_bytes(
            bytes.map_err(|_| "its base64 is cut off or damaged; send the whole file")?,
        )
    }

    fn from_file(folder: &Path, name: &Path) -> Result<Self, String> {
        if !name
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(
                "its path leaves the data file's folder; put the image inside that folder".into(),
            );
        }
        let image = Self::from_bytes(read(folder, name)?)
            .map_err(|reason| format!("{}: {reason}", name.display()))?;
        Ok(Self {
            content: Content::File {
                folder: folder.into(),
                name: name.into(),
            },
            ..image
        })
    }

    /// Of its file.
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    /// Whether `extension`, such as `jpg`, names its format.
    pub fn is_of_format(&self, extension: &str) -> bool {
        ImageFormat::from_extension(extension) == Some(self.format)
    }

    /// The upright `[height, width]`.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Its path from the data file's folder, if it was given by one.
    pub fn path(&self) -> Option<&Path> {
        if let Content::File { name, .. } = &self.content {
            Some(name)
        } else {
            None
        }
    }

    /// Its file.
    pub fn bytes(&self) -> Result<Bytes, String> {
        match &self.content {
            Content::Bytes(bytes) => Ok(bytes.clone()),
            Content::File { folder, name } => Some(Bytes::from(read(folder, name)?))
                .filter(|bytes| sha256(bytes) == *self.sha256)
                .ok_or_else(|| {
                    format!(
                        "{} changed while it was in use; start again",
                        folder.join(name).display()
                    )
                }),
        }
    }

    /// As a request carries it.
    pub fn to_data_uri(&self) -> Result<String, String> {
        Ok(format!(
            "data:{};base64,{}",
            self.format.to_mime_type(),
            STANDARD.encode(self.bytes()?)
        ))
    }

    /// Fails if the pixels cannot be decoded.
    pub fn check(&self) -> Result<(), String> {
        self.decode().map(drop)
    }

    pub(crate) fn decode(&self) -> Result<RgbImage, String> {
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

    fn decoded(bytes: &[u8]) -> Result<RgbImage, String> {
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
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..Default::default() })]

        #[test]
        fn a_damaged_file_is_an_error_or_has_its_declared_size(
            name in prop::sample::select(&NAMES),
            damage in prop::collection::vec((0..400usize, any::<u8>()), 1..4),
        ) {
            let mut bytes = fixture(name);
            let length = bytes.len();
            damage.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
            prop_assert!(decoded(&bytes).err().is_none_or(|reason| reason.starts_with("it is")));
        }
    }
}
