//! Changing one value of a JSON file, and leaving every other byte as its author wrote it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{DocumentError, FormatError, text};

/// The text of a JSON object.
pub struct JsonText {
    /// The file that the text was read from.
    pub path: PathBuf,
    /// The file's content, including any byte-order mark.
    pub text: String,
}

impl JsonText {
    /// Reads a file, which must be a JSON object in UTF-8.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        // This first read only checks that the file is a JSON object.
        text::read_json::<IndexMap<String, Value>>(path)?;
        let text = String::from_utf8(text::read_bytes(path, text::MAX_DOCUMENT_BYTES)?);
        Ok(Self {
            path: path.into(),
            text: text.map_err(|_| FormatError::document(path, DocumentError::Utf16NotEditable))?,
        })
    }

    /// The value at the path `keys` through nested objects, or null if there is none.
    pub fn get(&self, keys: &[&str]) -> Value {
        let whole: Value = serde_json::from_str(self.root()).expect("edits keep it JSON");
        keys.iter().fold(&whole, |value, key| &value[key]).clone()
    }

    /// The text of the outermost object, without a byte-order mark or white space around it.
    fn root(&self) -> &str {
        self.text.trim_start_matches('\u{feff}').trim()
    }

    /// Sets the value at the path `keys`. Anything on that path that is missing or is not an
    /// object becomes an object.
    pub fn set(&mut self, keys: &[&str], value: Value) {
        if self.get(keys) == value {
            return;
        }
        let (old_text, new_text) = find_edit(self.root(), keys, value);
        let range = self.byte_range_of(old_text);
        self.text.replace_range(range, &new_text);
    }

    /// The position of `part`, which must be a slice of `self.text`.
    fn byte_range_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        start..start + part.len()
    }
}

/// Returns the slice of `json` to replace, and its replacement, so that `keys` leads to `value`.
fn find_edit<'a>(json: &'a str, keys: &[&str], value: Value) -> (&'a str, String) {
    let Some((&key, inner_keys)) = keys.split_first() else {
        return (json, value.to_string());
    };
    // A `RawValue` borrows from `json`, so it tells where each member's value stands.
    let Ok(members) = serde_json::from_str::<IndexMap<String, &'a RawValue>>(json) else {
        return (json, nest(keys, value).to_string());
    };
    if let Some(&member) = members.get(key) {
        return find_edit(member.get(), inner_keys, value);
    }

    // The new key is inserted after the last member, with the same indentation as the first.
    let after_brace = &json[1..];
    let indentation = &after_brace[..after_brace.len() - after_brace.trim_start().len()];
    let comma = if members.is_empty() { "" } else { "," };
    let quoted_key = Value::from(key);
    let new_value = nest(inner_keys, value);
    let insert_at = json[..json.len() - 1].trim_end().len();
    (
        &json[insert_at..insert_at],
        format!("{comma}{indentation}{quoted_key}: {new_value}"),
    )
}

/// Wraps `value` in one object for each key: `["a", "b"]` gives `{"a": {"b": value}}`.
fn nest(keys: &[&str], value: Value) -> Value {
    keys.iter()
        .rev()
        .fold(value, |inner, &key| serde_json::json!({key: inner}))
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
            // Of two equal keys the last one counts, so that one is changed.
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
