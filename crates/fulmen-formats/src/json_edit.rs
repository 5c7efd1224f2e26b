//! Changing one value of a JSON file, and leaving every other byte as its author wrote it.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{FormatError, text};

/// The text of a JSON object.
pub struct JsonText {
    /// Where it came from.
    pub path: PathBuf,
    /// With any byte-order mark.
    pub text: String,
}

impl JsonText {
    /// Reads a file, which must be UTF-8.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        text::read_json::<IndexMap<String, Value>>(path)?;
        let text = String::from_utf8(text::read_bytes(path, text::MAX_DOCUMENT_BYTES)?);
        Ok(Self {
            path: path.into(),
            text: text.map_err(|_| FormatError::invalid(path, "it is UTF-16; save it as UTF-8"))?,
        })
    }

    /// The value under these keys, or null.
    pub fn get(&self, keys: &[&str]) -> Value {
        let whole: Value = serde_json::from_str(self.root()).expect("edits keep it JSON");
        keys.iter().fold(&whole, |value, key| &value[key]).clone()
    }

    fn root(&self) -> &str {
        self.text.trim_start_matches('\u{feff}').trim()
    }

    /// Sets the value under these keys. What is missing on the way, or no object, becomes one.
    pub fn set(&mut self, keys: &[&str], value: Value) {
        if self.get(keys) == value {
            return;
        }
        let nested = |keys: &[&str]| {
            keys.iter()
                .rev()
                .fold(value.clone(), |inner, &key| serde_json::json!({key: inner}))
        };
        let (mut holder, mut depth) = (self.root(), 0);
        let (old, new) = loop {
            let entries = serde_json::from_str::<IndexMap<String, &RawValue>>(holder)
                .ok()
                .filter(|_| depth < keys.len());
            let Some(entries) = entries else {
                break (holder, nested(&keys[depth..]).to_string());
            };
            if let Some(inner) = entries.get(keys[depth]) {
                (holder, depth) = (inner.get(), depth + 1);
                continue;
            }
            // The new key goes last, after the same white space as the first.
            let (inside, end) = (&holder[1..], holder[..holder.len() - 1].trim_end().len());
            let (space, comma) = (
                &inside[..inside.len() - inside.trim_start().len()],
                if entries.is_empty() { "" } else { "," },
            );
            break (
                &holder[end..end],
                format!(
                    "{comma}{space}{}: {}",
                    Value::from(keys[depth]),
                    nested(&keys[depth + 1..])
                ),
            );
        };
        let start = old.as_ptr().addr() - self.text.as_ptr().addr();
        self.text.replace_range(start..start + old.len(), &new);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_named_value_changes() {
        for (before, keys, after) in [
            (
                "\u{feff}{ \"b\":1.50, \"a\" : {\"b\": 1e0 } }\r\n",
                &["a", "b"][..],
                "\u{feff}{ \"b\":1.50, \"a\" : {\"b\": 2 } }\r\n",
            ),
            (
                "{\r\n\t\"x\": \"}\"\r\n}",
                &["a", "b"],
                "{\r\n\t\"x\": \"}\",\r\n\t\"a\": {\"b\":2}\r\n}",
            ),
            ("{\"a\": null}", &["a", "b"], "{\"a\": {\"b\":2}}"),
            ("{\"a\": 0, \"a\": 1}", &["a"], "{\"a\": 0, \"a\": 2}"),
            ("{}", &["a"], "{\"a\": 2}"),
        ] {
            let mut file = JsonText {
                path: PathBuf::new(),
                text: before.into(),
            };
            file.set(keys, json!(2));
            assert_eq!(file.text, after);
        }
    }
}
