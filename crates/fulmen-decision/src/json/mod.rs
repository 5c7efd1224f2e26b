//! JSON as Python reads and writes it. The models were trained on the output of Python's
//! `json.dumps`, so prompts must match that to the byte.

mod deserialize;
mod parse;
mod spell;

use indexmap::IndexMap;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

pub(crate) use parse::KeyPath;
pub use spell::JsonStyle;

/// How deep arrays and objects may nest.
pub const MAX_DEPTH: usize = 64;
/// How many values a document may hold. Each takes about 100 bytes, however short its spelling.
pub const MAX_VALUES: usize = 1 << 20;
/// How many characters of a value an error quotes.
const EXCERPT_CHARACTERS: usize = 60;

/// An object in request order. A repeated key keeps its first place and its last value, as in
/// Python.
pub type Object = IndexMap<String, Json>;

/// A JSON value that keeps key order and integers of any size.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub enum Json {
    #[default]
    Null,
    Bool(bool),
    /// The decimal digits, with their sign.
    Integer(String),
    Float(f64),
    String(String),
    Array(Vec<Json>),
    Object(Object),
}

/// Why a text is not accepted as JSON.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum JsonError {
    #[error("not valid JSON: {0}")]
    Syntax(serde_json::Error),
    #[error("not valid JSON: a \\u escape is half of a surrogate pair")]
    LoneSurrogate,
    #[error("nested deeper than {MAX_DEPTH} levels; flatten it")]
    TooDeep,
    #[error("made of over {MAX_VALUES} JSON values, which is too many tokens; shorten it")]
    TooManyValues,
}

impl Json {
    /// The value of `key`, if this is an object that has it and it is not `null`.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_object()?
            .get(key)
            .filter(|value| **value != Self::Null)
    }

    /// The entries, if this is an object.
    pub fn as_object(&self) -> Option<&Object> {
        if let Self::Object(entries) = self {
            Some(entries)
        } else {
            None
        }
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self {
            Some(text)
        } else {
            None
        }
    }

    /// The value, if this is a number.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Integer(digits) => digits.parse().ok(),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    /// A string as it is, and anything else spelled in `style`.
    pub fn to_text(&self, style: JsonStyle) -> String {
        self.as_str()
            .map_or_else(|| self.spell(style), str::to_owned)
    }

    /// The bytes in all keys, strings and integers. No spelling of the value is shorter.
    pub(crate) fn text_bytes(&self) -> usize {
        match self {
            Self::Null | Self::Bool(_) | Self::Float(_) => 0,
            Self::Integer(text) | Self::String(text) => text.len(),
            Self::Array(items) => items.iter().map(Self::text_bytes).sum(),
            Self::Object(entries) => entries
                .iter()
                .map(|(key, value)| key.len() + value.text_bytes())
                .sum(),
        }
    }

    /// The start of the value, to quote in an error.
    pub fn excerpt(&self) -> String {
        let text = self.spell(JsonStyle::Compact);
        match text.char_indices().nth(EXCERPT_CHARACTERS) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text,
        }
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(flag) => flag.serialize(serializer),
            Self::Integer(digits) => RawValue::from_string(digits.clone())
                .map_err(serde::ser::Error::custom)?
                .serialize(serializer),
            Self::Float(number) => number.serialize(serializer),
            Self::String(text) => text.serialize(serializer),
            Self::Array(items) => items.serialize(serializer),
            Self::Object(entries) => entries.serialize(serializer),
        }
    }
}
