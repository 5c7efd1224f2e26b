use std::fmt;
use std::str::FromStr;

use fulmen_formats::Encoding;
use serde::{Deserialize, Serialize};

/// A value of `--to`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    /// A GGUF file whose matrices have this encoding.
    Gguf(Encoding),
    /// A folder that transformers loads, in the checkpoint's own precision.
    Safetensors,
}

impl Target {
    /// The artifact's name inside a release.
    pub(crate) fn path(self, model_name: &str) -> String {
        if self == Self::Safetensors {
            return self.to_string();
        }
        let last_part = model_name.rsplit('/').next().unwrap_or_default();
        let stem = last_part.replace(|c: char| !(c.is_alphanumeric() || "-_.".contains(c)), "-");
        format!(
            "{}-{self}.gguf",
            Some(stem.trim_matches(['.', '-'])).filter(|stem| !stem.is_empty()).unwrap_or("model")
        )
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gguf(encoding) => encoding.fmt(formatter),
            Self::Safetensors => formatter.write_str("safetensors"),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = || Encoding::ALL.into_iter().map(Self::Gguf).chain([Self::Safetensors]);
        all().find(|target| target.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            format!(
                "{name} is not a format that this build writes; use {}",
                Vec::from_iter(all().map(String::from)).join(", ")
            )
        })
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
