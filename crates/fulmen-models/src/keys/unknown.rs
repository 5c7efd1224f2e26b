//! Refusing the keys that Fulmen does not know, and leaving them out of what it writes.

use std::path::Path;

use fulmen_formats::FormatError;
use serde_json::Value;

/// What the names of an image processor's keys start with, whichever file holds them.
pub const PROCESSOR_SECTION: &str = "image_processor";
/// An error lists this many keys and counts the rest, as a file can have thousands.
const MAX_KEYS_SHOWN: usize = 12;

/// A model's file has keys that Fulmen neither applies nor knows to be harmless.
#[derive(Debug, thiserror::Error)]
#[error("{}, and an unknown key may change the model's answers", self.describe())]
pub struct UnknownKeys {
    names: Vec<String>,
}

impl UnknownKeys {
    /// Fails unless each of the `unknown` keys of the file or folder at `path` is `ignored`.
    pub fn check(path: &Path, unknown: &[String], ignored: &[String]) -> Result<(), FormatError> {
        let mut names = unknown.to_vec();
        names.retain(|name| !ignored.contains(name));
        if names.is_empty() {
            return Ok(());
        }
        Err(FormatError::invalid(path, Self { names }))
    }

    /// The keys that the message names.
    pub fn shown(&self) -> &[String] {
        &self.names[..self.names.len().min(MAX_KEYS_SHOWN)]
    }

    fn describe(&self) -> String {
        let shown = self.shown().join(", ");
        match self.names.len() - self.shown().len() {
            0 => format!("Fulmen does not know {shown}"),
            more => format!("Fulmen does not know {shown} and {more} more keys"),
        }
    }
}

/// Removes the keys with these `names` from a JSON config. `prefix` is what the names of the keys
/// at its top level start with.
pub fn remove_keys(config: &mut Value, prefix: &str, names: &[String]) {
    let Value::Object(keys) = config else {
        return;
    };
    keys.retain(|key, _| !names.contains(&format!("{prefix}{key}")));
    for (key, section) in keys {
        remove_keys(section, &format!("{prefix}{key}."), names);
    }
}
