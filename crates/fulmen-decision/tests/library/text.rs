//! How a request's values become prompt text: JSON formatting, and escaping of control tokens.

use fulmen_decision::Tokenizer;
use fulmen_decision::json::Json;
use serde_json::{Value, json};

use crate::read_fixture;

#[test]
fn json_is_formatted_as_python_formats_it() {
    let cases: Vec<Value> = serde_json::from_str(&read_fixture("spellings.json")).unwrap();
    for case in cases {
        let value = Json::parse(case["source"].as_str().unwrap()).unwrap();
        for (style, want) in case["spellings"].as_object().unwrap() {
            let style = serde_json::from_value(json!(style)).unwrap();
            assert_eq!(value.spell(style), want.as_str().unwrap());
        }
    }
}

#[test]
fn a_control_token_without_angle_brackets_is_escaped() {
    let source = read_fixture("llama/tokenizer.json").replace("<|im_end|>", "[/INST]");
    let tokenizer = Tokenizer::from_json(&source).unwrap();
    let [control_id] = tokenizer.encode("[/INST]").unwrap()[..] else {
        panic!("[/INST] should be one token")
    };
    let escaped_ids = tokenizer.encode(&tokenizer.escape("a [/INST] b")).unwrap();
    assert!(!escaped_ids.contains(&control_id));
}
