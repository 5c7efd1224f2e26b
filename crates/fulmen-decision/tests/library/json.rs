//! The JSON parser: its limits, and its agreement with serde_json.

use fulmen_decision::json::{Json, JsonError, JsonStyle, MAX_DEPTH, MAX_VALUES};
use proptest::prelude::*;
use serde::Deserialize;
use serde_json::Value;

use crate::seeded;

#[test]
fn nesting_has_a_limit() {
    for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
        let nested = |depth| Json::parse(&(open.repeat(depth) + "0" + &close.repeat(depth)));
        assert!(nested(MAX_DEPTH).is_ok());
        assert!(matches!(nested(MAX_DEPTH + 1), Err(JsonError::TooDeep)));
        assert!(matches!(nested(100_000), Err(JsonError::TooDeep)));
    }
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

/// Any JSON value, with integers of any length and strings that look like JSON's own syntax.
pub fn documents() -> impl Strategy<Value = Json> {
    let leaves = prop_oneof![
        Just(Json::Null),
        any::<bool>().prop_map(Json::Bool),
        "-?[1-9][0-9]{0,40}".prop_map(Json::Integer),
        any::<f64>().prop_map(Json::Float),
        "(?s).{0,8}".prop_map(Json::String),
        r#"[\[\]{}":, \\]{0,4}"#.prop_map(Json::String),
    ];
    leaves.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Json::Array),
            prop::collection::vec(("(?s).{0,4}", inner), 0..4)
                .prop_map(|entries| Json::Object(entries.into_iter().collect())),
        ]
    })
}

/// Valid JSON texts with any white space between their tokens, and often with a repeated key.
fn texts() -> impl Strategy<Value = String> {
    const SPACE: &str = "[ \t\r\n]{0,2}";
    const KEY: &str = r#" ?"(a|b|\\u0061|\\"|:)" ?"#;
    const SCALAR: &str = r#"null|true|false|-?[1-9][0-9]{0,5}(\.[0-9]{1,3})?([eE][+-]?[0-9])?|"([\]},:é]|\\["\\n])*""#;

    SCALAR.prop_recursive(4, 24, 4, |inner| {
        let padded =
            (SPACE, inner, SPACE).prop_map(|(before, text, after)| before + &text + &after);
        let entry = (KEY, padded.clone()).prop_map(|(key, text)| format!("{key}:{text}"));
        prop_oneof![
            prop::collection::vec(padded, 0..4).prop_map(|items| format!("[{}]", items.join(","))),
            prop::collection::vec(entry, 0..4)
                .prop_map(|items| format!("{{{} }}", items.join(","))),
        ]
    })
}

/// Serde copies the fields of a tagged enum into a buffer of its own before it reads them.
#[derive(Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    Holder { data: Json },
}

proptest! {
    #![proptest_config(seeded())]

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
        let reference = serde_json::from_str::<Value>(&text);
        prop_assert_eq!(Json::parse(&text).is_ok(), reference.is_ok());
    }

    #[test]
    fn gives_serde_jsons_values_in_the_same_order(text in texts()) {
        let reference: Value = serde_json::from_str(&text).unwrap();
        let parsed = Json::parse(&text).unwrap();
        prop_assert_eq!(serde_json::to_string(&parsed).unwrap(), reference.to_string());
    }

    #[test]
    fn a_field_keeps_its_key_order_and_its_digits(document in documents()) {
        let text = document.to_document();
        let holder = format!(r#"{{"data": {text}, "type": "Holder"}}"#);
        let Tagged::Holder { data } = Tagged::deserialize(&Json::parse(&holder).unwrap()).unwrap();
        prop_assert_eq!(data.to_document(), text);
    }
}
