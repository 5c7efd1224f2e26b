//! The formats that `--to` accepts, and the file names of their artifacts.
//!
//! A *mix*, such as `Q4_K_M`, is llama.cpp's rule for which quantization type each matrix gets. A
//! *tag* is the format's name as it appears in an artifact's path. *Decision keys* are the GGUF
//! metadata (prompt template, label tokens and temperatures) from which llama-server answers
//! `/v1/systemone`.

use std::fmt;
use std::str::FromStr;

use fulmen_formats::text;
use fulmen_models::{GgufMix, Precision};
use serde::{Deserialize, Serialize};

const AUTO_PREFIX: &str = "auto:";
/// Starts the tag of a stock copy, which is a GGUF file without decision keys.
pub(crate) const STOCK_PREFIX: &str = fulmen_formats::manifest::Artifact::STOCK_PREFIX;

/// A format to export to.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum ExportTarget {
    /// A GGUF file with a standard mix of types, or an FP8 folder.
    Fixed(Precision),
    /// A GGUF file whose types are chosen by measurement, to fit a size.
    Auto(SizeBudget),
    /// A folder that transformers loads, in the checkpoint's own precision.
    Safetensors,
}

/// The largest size that a file may have.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum SizeBudget {
    Bytes {
        count: u64,
        /// The size as it appears in names, such as `2.5GB`.
        spelling: String,
    },
    /// The size that a file with this mix has.
    SameAs(GgufMix),
}

/// Why a text names no export format.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ParseTargetError {
    #[error("{0:?} is not a size; write one such as auto:2.5GB, auto:900MiB or auto:Q4_K_M")]
    InvalidSize(String),
    /// The message of `cause` ends with a list of the precisions, which this variant's message
    /// continues.
    #[error("{name}: {cause}, safetensors or auto:SIZE")]
    UnknownFormat {
        name: String,
        cause: <Precision as FromStr>::Err,
    },
}

impl SizeBudget {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(Precision::Gguf(mix)) = text.parse() {
            return Some(Self::SameAs(mix));
        }
        let (count, spelling) = text::parse_size(text)?;
        Some(Self::Bytes { count, spelling })
    }
}

/// Replaces each character that is unsafe in a file name by a dash.
fn sanitize(text: &str) -> String {
    text.replace(|c: char| !(c.is_alphanumeric() || "-_.".contains(c)), "-")
}

impl ExportTarget {
    /// The default format.
    pub const Q8_0: Self = Self::Fixed(Precision::Gguf(GgufMix::Q8_0));

    pub(crate) fn is_gguf(&self) -> bool {
        matches!(self, Self::Fixed(Precision::Gguf(_)) | Self::Auto(_))
    }

    /// Whether the target is a folder with FP8 weights.
    pub fn is_fp8(&self) -> bool {
        matches!(self, Self::Fixed(Precision::Fp8(_)))
    }

    /// The tag of this target's stock copy.
    pub(crate) fn stock_tag(&self) -> String {
        format!("{STOCK_PREFIX}{self}")
    }

    /// An artifact's path inside a release: `<model>-<tag>.gguf`, or the folder `<tag>`. The `tag`
    /// is this target's name, or a variant of it such as [`stock_tag`](Self::stock_tag).
    pub(crate) fn artifact_path(&self, model_name: &str, tag: &str) -> String {
        if !self.is_gguf() {
            return tag.into();
        }
        let name_without_owner = sanitize(model_name.rsplit('/').next().unwrap_or_default());
        let mut stem = name_without_owner.trim_matches(['.', '-']);
        if stem.is_empty() {
            stem = "model";
        }
        format!("{stem}-{}.gguf", sanitize(tag))
    }
}

impl fmt::Display for ExportTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(precision) => precision.fmt(formatter),
            Self::Auto(SizeBudget::Bytes { spelling, .. }) => {
                write!(formatter, "{AUTO_PREFIX}{spelling}")
            }
            Self::Auto(SizeBudget::SameAs(mix)) => {
                write!(formatter, "{AUTO_PREFIX}{}", Precision::Gguf(*mix))
            }
            Self::Safetensors => formatter.write_str("safetensors"),
        }
    }
}

impl FromStr for ExportTarget {
    type Err = ParseTargetError;

    fn from_str(name: &str) -> Result<Self, ParseTargetError> {
        let name = name.trim();
        if let Some((prefix, size)) = name.split_at_checked(AUTO_PREFIX.len())
            && prefix.eq_ignore_ascii_case(AUTO_PREFIX)
        {
            return SizeBudget::parse(size.trim())
                .map(Self::Auto)
                .ok_or_else(|| ParseTargetError::InvalidSize(size.into()));
        }
        if name.eq_ignore_ascii_case("safetensors") {
            return Ok(Self::Safetensors);
        }
        name.parse::<Precision>().map(Self::Fixed).map_err(|cause| {
            ParseTargetError::UnknownFormat {
                name: name.into(),
                cause,
            }
        })
    }
}

impl TryFrom<String> for ExportTarget {
    type Error = ParseTargetError;

    fn try_from(name: String) -> Result<Self, ParseTargetError> {
        name.parse()
    }
}

impl From<ExportTarget> for String {
    fn from(target: ExportTarget) -> Self {
        target.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A regular expression for texts that are, or nearly are, names of targets.
    const NAME_PATTERN: &str = "(auto:|AUTO: )?[0-9./é]{0,4} ?(GB|mib|Q8_0|fp8|)";

    #[test]
    fn sizes_are_read_in_decimal_and_binary_units() {
        for (text, expected) in [
            ("2.71GB", 2_710_000_000),
            ("1.5 gib", 3 << 29),
            ("90M", 90_000_000),
            ("123", 123),
        ] {
            let Some(SizeBudget::Bytes { count, .. }) = SizeBudget::parse(text) else {
                panic!("{text} was not read as a number of bytes");
            };
            assert_eq!(count, expected, "{text}");
        }
    }

    #[test]
    fn the_name_of_a_mix_is_a_size() {
        assert!(matches!(
            SizeBudget::parse("q4_k_m"),
            Some(SizeBudget::SameAs(_))
        ));
    }

    #[test]
    fn other_texts_are_no_sizes() {
        for text in [
            "",
            "GB",
            "0",
            "-1GB",
            "1.2.3GB",
            "1e9",
            "2TB",
            "FP8",
            "9999999999999GB",
        ] {
            assert_eq!(SizeBudget::parse(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 512,
            ..Default::default()
        })]

        #[test]
        fn a_target_reads_back_from_its_name(text in NAME_PATTERN) {
            if let Ok(target) = text.parse::<ExportTarget>() {
                let read_back = target.to_string().parse::<ExportTarget>().ok();
                prop_assert_eq!(read_back, Some(target));
            }
        }

        #[test]
        fn an_artifact_has_a_plain_file_name(text in NAME_PATTERN) {
            if let Ok(target) = text.parse::<ExportTarget>() {
                // The model's name is one that would be unsafe as part of a path.
                let path = target.artifact_path("a/..", &target.to_string());
                prop_assert!(!path.contains(['/', ':', ' ']));
            }
        }
    }
}
