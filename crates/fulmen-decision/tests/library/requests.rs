//! The parser of a request's body.

use fulmen_decision::json::Json;
use fulmen_decision::{Attachments, MAX_REQUEST_BYTES, Request, RequestError};
use proptest::prelude::*;

use crate::json::documents;
use crate::seeded;

/// A body with one yes/no question, and these further top-level fields.
fn body_with(fields: &str) -> String {
    format!(r#"{{"state": "x", "questions": {{"q": {{"type": "noul"}}}}, {fields}}}"#)
}

fn parse_row(text: &str) -> Result<Request, RequestError> {
    Request::from_json(&Json::parse(text).unwrap(), Attachments::default())
}

#[test]
fn a_field_of_the_wrong_type_gets_a_message_that_says_how_to_fix_it() {
    for (fields, message) in [
        (r#""debug": 1"#, r#""debug" must be true or false"#),
        (
            r#""attention_mode": 2"#,
            "attention_mode 2 is unknown; use causal or bidirectional",
        ),
        (
            r#""kwargs": {"attention_mode": "up"}"#,
            r#"attention_mode "up" is unknown; use causal or bidirectional"#,
        ),
        (
            r#""kwargs": {"noul_floor": "0.8"}"#,
            r#"kwargs.noul_floor "0.8" is unknown; use a number"#,
        ),
        (
            r#""questions": {"q": null}"#,
            r#"question "q": it must be an object with "type" and "instructions""#,
        ),
        (
            r#""questions": {"q": {"type": ["noul"]}}"#,
            r#"question "q": the type ["noul"] is unknown; use choice, noul, score or box"#,
        ),
    ] {
        let error = Request::parse(&body_with(fields)).unwrap_err();
        assert_eq!(error.to_string(), message);
    }
}

#[test]
fn only_a_repeated_option_is_refused() {
    let repeated = r#"{"criteria": {"a": null, "a": null}}"#;
    let error = Request::parse(&body_with(&format!(r#""questions": {{"q": {repeated}}}"#)));
    assert!(error.unwrap_err().to_string().contains(r#"have "a" twice"#));
    for fields in [
        format!(r#""state": {{"q": {repeated}}}"#),
        format!(r#""state": {{"questions": {{"q": {repeated}}}}}"#),
        r#""questions": {"q": {"type": "noul", "instructions": {"a": 1, "a": 2}}}"#.to_owned(),
        r#""questions": {"q": {"criteria": {"x": {"a": 1, "a": 2}}}}"#.to_owned(),
    ] {
        assert!(Request::parse(&body_with(&fields)).is_ok(), "{fields}");
    }
}

#[test]
fn a_string_that_only_starts_like_an_image_counts_as_text() {
    const PNG_START: &str = "iVBORw0KGgoAAAANSUhEUgAA";
    let filler = "A".repeat(MAX_REQUEST_BYTES);
    for fields in [
        format!(r#""state": "data:{filler}""#),
        format!(r#""state": ["data:text/plain;base64,{PNG_START}{filler}"]"#),
        format!(r#""state": "{PNG_START}{filler} and some words""#),
        format!(r#""state": "she wrote \"data:image/png;base64,{filler}\"""#),
        format!(r#""state": {{"data:image/png;base64,{filler}": 1}}"#),
        format!(r#""questions": {{"q": {{"type": "noul", "instructions": "data:{filler}"}}}}"#),
        format!(r#""unused": "data:image/png;base64,{filler}""#),
    ] {
        let body = body_with(&fields);
        for parsed in [Request::parse(&body), parse_row(&body)] {
            let case = &fields[..60];
            assert!(matches!(parsed, Err(RequestError::TooLarge)), "{case}");
        }
    }
}

const TOP_LEVEL_FIELDS: [&str; 13] = [
    "state",
    "questions",
    "images",
    "files",
    "assets",
    "image",
    "videos",
    "model",
    "attention_mode",
    "effort",
    "temperature",
    "reasoning",
    "debug",
];
const KWARGS: [&str; 5] = [
    "attention_mode",
    "temperature",
    "noul_floor",
    "readout",
    "reasoning",
];
const QUESTION_FIELDS: [&str; 4] = ["type", "instructions", "criteria", "threshold"];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_record_and_the_questions_keep_their_key_order_and_their_digits(value in documents()) {
        let text = value.to_document();
        let question = format!(r#"{{"instructions": {text}, "criteria": {{"a": {text}}}}}"#);
        let body = format!(r#"{{"questions": {{"q": {question}}}, "state": {text}}}"#);
        let request = Request::parse(&body).unwrap();
        let question = &request.questions[0];
        let instructions = question.instructions.as_ref().unwrap();
        for kept in [&request.state, instructions, &question.options[0].description] {
            prop_assert_eq!(&kept.to_document(), &text);
        }
    }

    #[test]
    fn fields_that_h2os_server_ignores_change_nothing(value in documents()) {
        let plain = Request::parse(&body_with(r#""unused": 0"#)).unwrap();
        let text = value.to_document();
        let mut fields = vec![
            format!(r#""unused": {text}"#),
            format!(r#""kwargs": {{"unused": {text}}}"#),
            format!(r#""questions": {{"q": {{"unused": {text}, "type": "noul"}}}}"#),
        ];
        if value.as_object().is_none() {
            fields.push(format!(r#""kwargs": {text}"#));
        }
        if value.as_str().is_none() {
            fields.push(format!(r#""model": {text}"#));
        }
        if value != Json::Bool(true) {
            fields.push(format!(r#""reasoning": {text}"#));
        }
        if value.as_f64().is_none() {
            fields.push(format!(r#""questions": {{"q": {{"type": "noul", "threshold": {text}}}}}"#));
        }
        for field in fields {
            prop_assert_eq!(&Request::parse(&body_with(&field)).unwrap(), &plain);
        }
        let row = body_with(&format!(r#""temperature": {text}"#));
        prop_assert_eq!(parse_row(&row).unwrap(), plain);
    }

    #[test]
    fn any_value_in_any_field_is_accepted_or_gets_one_of_our_own_errors(value in documents()) {
        let text = value.to_document();
        let mut fields = vec![format!(r#""questions": {{"q": {text}}}"#)];
        for key in TOP_LEVEL_FIELDS {
            fields.push(format!(r#""{key}": {text}"#));
        }
        for key in KWARGS {
            fields.push(format!(r#""kwargs": {{"{key}": {text}}}"#));
        }
        for key in QUESTION_FIELDS {
            fields.push(format!(r#""questions": {{"q": {{"type": "noul", "{key}": {text}}}}}"#));
        }
        for field in fields {
            if let Err(RequestError::Malformed(cause)) = Request::parse(&body_with(&field)) {
                let is_serdes = cause.is::<serde_path_to_error::Error<serde_json::Error>>();
                prop_assert!(!is_serdes, "{}: {}", field, cause);
            }
        }
    }
}
