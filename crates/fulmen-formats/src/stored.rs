//! The format name and version at the start of every JSON file Fulmen stores.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{DocumentError, FormatError, text};

/// A file's provenance: a SHA-256 or a name for each input.
pub type MadeFrom = BTreeMap<String, String>;

/// A JSON object that is stored with `format` and `version` keys.
pub trait Stored: Serialize + DeserializeOwned {
    /// The value of the `format` key.
    const FORMAT: &str;
    /// The newest version that this build reads and writes.
    const VERSION: u64;

    /// The version that this object is written as. A format may choose an older one that holds the
    /// object whole, so that the same content keeps the same bytes and hashes.
    fn version(&self) -> u64 {
        Self::VERSION
    }

    /// The object with its `format` and `version` first.
    fn to_stored(&self) -> Value {
        #[derive(Serialize)]
        struct WithHeader<'a, T> {
            format: &'a str,
            version: u64,
            #[serde(flatten)]
            content: &'a T,
        }
        json!(WithHeader {
            format: Self::FORMAT,
            version: self.version(),
            content: self
        })
    }

    /// Checks the format and version of `value`, which came from `path`, and converts the rest.
    fn from_stored(path: &Path, mut value: Value) -> Result<Self, FormatError> {
        let invalid = |cause: DocumentError| FormatError::document(path, cause);
        let mut remove_key = |key: &str| value.as_object_mut()?.shift_remove(key);
        if remove_key("format").is_none_or(|format| format != Self::FORMAT) {
            return Err(invalid(DocumentError::WrongFormatName {
                expected: Self::FORMAT,
            }));
        }
        match remove_key("version").and_then(|version| version.as_u64()) {
            None | Some(0) => Err(invalid(DocumentError::InvalidVersion)),
            Some(found) if found > Self::VERSION => Err(FormatError::TooNew {
                path: path.into(),
                found,
                known: Self::VERSION,
            }),
            Some(_) => {
                text::from_value(&value).map_err(|cause| invalid(DocumentError::Schema(cause)))
            }
        }
    }

    /// Reads the file at `path`.
    fn load(path: &Path) -> Result<Self, FormatError> {
        Self::from_stored(path, text::read_json(path)?)
    }

    /// Writes the file at `path`, whole or not at all.
    fn save(&self, path: &Path) -> Result<(), FormatError> {
        text::write_json(path, &self.to_stored())
    }
}
