//! The values of `--to`, and the names of their artifacts.

use std::fmt;
use std::str::FromStr;

use fulmen_formats::text;
use fulmen_models::{Mix, Precision};
use serde::{Deserialize, Serialize};

const AUTO: &str = "auto:";

/// A kind of artifact.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    /// A GGUF file, or an FP8 folder.
    Fixed(Precision),
    /// A GGUF file whose types are chosen by measurement.
    Auto(Budget),
    /// A folder that transformers loads, in the checkpoint's own precision.
    Safetensors,
}

/// The most that a file may weigh.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Budget {
    Bytes {
        count: u64,
        spelling: String,
    },
    /// The size that this mix's file has.
    Like(Mix),
}

impl Budget {
    fn parse(text: &str) -> Option<Self> {
        if let Ok(Precision::Gguf(mix)) = text.parse() {
            return Some(Self::Like(mix));
        }
        text::parse_size(text).map(|(count, spelling)| Self::Bytes { count, spelling })
    }
}

impl Target {
    /// The usual artifact.
    pub const Q8_0: Self = Self::Fixed(Precision::Gguf(Mix::Q8_0));

    pub(crate) fn is_gguf(&self) -> bool {
        matches!(self, Self::Fixed(Precision::Gguf(_)) | Self::Auto(_))
    }

    /// The name of its copy without decision keys.
    pub(crate) fn stock(&self) -> String {
        format!("stock-{self}")
    }

    /// The name inside a release of the artifact called `tag`, which is this one or a variant of it.
    pub(crate) fn path(&self, model_name: &str, tag: &str) -> String {
        let plain =
            |text: &str| text.replace(|c: char| !(c.is_alphanumeric() || "-_.".contains(c)), "-");
        if !self.is_gguf() {
            return tag.into();
        }
        let stem = plain(model_name.rsplit('/').next().unwrap_or_default());
        let stem = Some(stem.trim_matches(['.', '-']))
            .filter(|stem| !stem.is_empty())
            .unwrap_or("model");
        format!("{stem}-{}.gguf", plain(tag))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(precision) => precision.fmt(formatter),
            Self::Auto(Budget::Bytes { spelling, .. }) => write!(formatter, "{AUTO}{spelling}"),
            Self::Auto(Budget::Like(mix)) => write!(formatter, "{AUTO}{}", Precision::Gguf(*mix)),
            Self::Safetensors => formatter.write_str("safetensors"),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let name = name.trim();
        match name.split_at_checked(AUTO.len()) {
            Some((start, size)) if start.eq_ignore_ascii_case(AUTO) => {
                Budget::parse(size.trim()).map(Self::Auto).ok_or_else(|| {
                    format!(
                        "{size:?} is not a size; write one such as auto:2.5GB, auto:900MiB or auto:Q4_K_M"
                    )
                })
            }
            _ if name.eq_ignore_ascii_case("safetensors") => Ok(Self::Safetensors),
            _ => name
                .parse()
                .map(Self::Fixed)
                .map_err(|known| format!("{name}: {known}, safetensors or auto:SIZE")),
        }
    }
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_are_read_in_decimal_and_binary_units() {
        let bytes = |text: &str| match Budget::parse(text)? {
            Budget::Bytes { count, .. } => Some(count),
            Budget::Like(_) => Some(0),
        };
        for (text, count) in [
            ("2.71GB", 2_710_000_000),
            ("1.5 gib", 3 << 29),
            ("90M", 90_000_000),
            ("123", 123),
            ("q4_k_m", 0),
        ] {
            assert_eq!(bytes(text), Some(count), "{text}");
        }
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
            assert_eq!(bytes(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..Default::default() })]

        #[test]
        fn a_target_reads_back_from_its_name_and_names_a_plain_file(text in "(auto:|AUTO: )?[0-9./é]{0,4} ?(GB|mib|Q8_0|fp8|)") {
            if let Ok(target) = text.parse::<Target>() {
                prop_assert_eq!(target.to_string().parse(), Ok(target.clone()));
                prop_assert!(!target.path("a/..", &target.to_string()).contains(['/', ':', ' ']));
            }
        }
    }
}
