//! What a user may say about a data file, because the file itself does not say it.

use std::fmt::{self, Display};
use std::str::FromStr;

use encoding_rs::Encoding;
use serde::Deserialize;

/// How data files are opened.
#[derive(Clone, Debug, Default)]
pub struct FileOptions {
    /// The sheet to read, if the file is a workbook. The default is its only sheet with a header.
    pub sheet: Option<String>,
    /// The encoding of a text file that has no byte-order mark.
    pub encoding: TextEncoding,
    /// Whether Parquet and Arrow files yield their rows of only empty cells. Such a row has a
    /// position in a data frame, unlike a blank line of a text file or a sheet.
    pub keeps_empty_rows: bool,
}

/// A character encoding, by one of its names in the WHATWG Encoding Standard. The default is UTF-8.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub struct TextEncoding(pub(super) &'static Encoding);

/// A name that stands for no [`TextEncoding`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a known encoding; use a name such as windows-1252, shift_jis or utf-16le")]
pub struct UnknownEncoding(String);

impl Default for TextEncoding {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl Display for TextEncoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.name())
    }
}

impl FromStr for TextEncoding {
    type Err = UnknownEncoding;

    fn from_str(name: &str) -> Result<Self, UnknownEncoding> {
        Encoding::for_label_no_replacement(name.as_bytes())
            .map(Self)
            .ok_or_else(|| UnknownEncoding(name.to_owned()))
    }
}

impl TryFrom<String> for TextEncoding {
    type Error = UnknownEncoding;

    fn try_from(name: String) -> Result<Self, UnknownEncoding> {
        name.parse()
    }
}
