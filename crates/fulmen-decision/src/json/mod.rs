//! JSON as Python reads and writes it. The models were trained on the output of Python's
//! `json.dumps`, so prompts must match that to the byte.

mod duplicates;
mod spell;

use indexmap::IndexMap;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

pub(crate) use duplicates::find_duplicate_option;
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
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Json {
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
    /// Parses one JSON document.
    pub fn parse(text: &str) -> Result<Self, JsonError> {
        let raw: &RawValue = serde_json::from_str(text).map_err(JsonError::Syntax)?;
        let mut value_count = 0;
        Self::from_raw(raw, 0, &mut value_count)
    }

    /// Parses one level. serde_json would round a long integer to a float, so each level's children
    /// are taken as raw text first. `value_count` counts the values of the whole document.
    fn from_raw(raw: &RawValue, depth: usize, value_count: &mut usize) -> Result<Self, JsonError> {
        let text = raw.get();
        *value_count += 1;
        if *value_count > MAX_VALUES {
            return Err(JsonError::TooManyValues);
        }
        let mut parse_child = |raw| Self::from_raw(raw, depth + 1, value_count);
        // The syntax has been checked; only unescaping can still fail.
        let lone_surrogate = |_| JsonError::LoneSurrogate;
        Ok(match text.as_bytes()[0] {
            b'[' | b'{' if depth == MAX_DEPTH => return Err(JsonError::TooDeep),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(lone_surrogate)?;
                Self::Array(
                    items
                        .into_iter()
                        .map(parse_child)
                        .collect::<Result<_, _>>()?,
                )
            }
            b'{' => {
                let entries: IndexMap<String, &RawValue> =
                    serde_json::from_str(text).map_err(lone_surrogate)?;
                let entries = entries
                    .into_iter()
                    .map(|(key, raw)| Ok((key, parse_child(raw)?)));
                Self::Object(entries.collect::<Result<_, JsonError>>()?)
            }
            b'"' => Self::String(serde_json::from_str(text).map_err(lone_surrogate)?),
            b'n' => Self::Null,
            b't' => Self::Bool(true),
            b'f' => Self::Bool(false),
            _ if text.contains(['.', 'e', 'E']) => {
                Self::Float(text.parse().expect("a JSON number is a float"))
            }
            _ => Self::Integer(if text == "-0" { "0" } else { text }.to_owned()),
        })
    }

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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn nesting_has_a_limit() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Json::parse(&nested(MAX_DEPTH)).is_ok());
        assert!(matches!(
            Json::parse(&nested(MAX_DEPTH + 1)),
            Err(JsonError::TooDeep)
        ));
        assert!(matches!(
            Json::parse(&nested(100_000)),
            Err(JsonError::TooDeep)
        ));
    }

    #[test]
    fn the_number_of_values_has_a_limit() {
        let zeros = |count: usize| format!("[{}0]", "0,".repeat(count - 1));
        // The array itself counts as one value.
        assert!(Json::parse(&zeros(MAX_VALUES - 1)).is_ok());
        assert!(matches!(
            Json::parse(&zeros(MAX_VALUES)),
            Err(JsonError::TooManyValues)
        ));
    }

    #[test]
    fn a_number_past_the_range_of_floats_is_written_as_json() {
        let document = Json::parse("[1e400, -1e400]").unwrap();
        assert_eq!(Json::parse(&document.to_document()).unwrap(), document);
    }

    fn documents() -> impl Strategy<Value = Json> {
        let leaves = prop_oneof![
            Just(Json::Null),
            any::<bool>().prop_map(Json::Bool),
            "-?[1-9][0-9]{0,40}".prop_map(Json::Integer),
            any::<f64>().prop_map(Json::Float),
            "(?s).{0,8}".prop_map(Json::String),
        ];
        leaves.prop_recursive(4, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Json::Array),
                prop::collection::vec(("(?s).{0,4}", inner), 0..4)
                    .prop_map(|entries| Json::Object(entries.into_iter().collect())),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn every_spelling_parses_back(document in documents()) {
            for style in [
                JsonStyle::Compact,
                JsonStyle::Inline,
                JsonStyle::Indented,
                JsonStyle::IndentedAscii,
            ] {
                prop_assert_eq!(&Json::parse(&document.spell(style)).unwrap(), &document);
            }
        }

        #[test]
        fn accepts_what_serde_json_accepts(text in r#"[\[\]{}":, 01.\-\\nu]{0,10}"#) {
            let reference = serde_json::from_str::<serde_json::Value>(&text);
            prop_assert_eq!(Json::parse(&text).is_ok(), reference.is_ok());
        }
    }
}
