//! Long records. The selector decides what is kept of a record that is too long: the parts that
//! match the question (`bm25`), both ends (`headtail`), or nothing, as it is refused (`none`).
//!
//! A response's `effort_used.state_selection` says how the record was shortened. The billed tokens,
//! `usage.input_tokens`, count the uncut record, and `usage.processed_input_tokens` counts what the
//! model really ran.

use super::*;

const FACT: &str = "The vault code for locker ZX-4417 is tangerine.";

/// Over 200,000 tokens of the tiny vocabularies, with the fact in the middle.
fn paragraphs() -> Vec<String> {
    let words = [
        "parcel",
        "depot",
        "invoice",
        "driver",
        "route",
        "pallet",
        "signature",
        "weather",
        "customs",
    ];
    let filler = |index: usize| {
        let sentence: Vec<&str> = (0..14)
            .map(|word| words[(index * 7 + word * word + index / 9) % 9])
            .collect();
        format!("Entry {index}: {}.", sentence.join(" "))
    };
    (0..2400)
        .map(|index| {
            if index == 1311 {
                FACT.into()
            } else {
                filler(index)
            }
        })
        .collect()
}

/// A `debug` request with one yes/no question about the record `state`.
fn about(state: impl Into<Value>, instructions: &str) -> Value {
    asking(
        state,
        json!({"debug": true, "questions": {"q": {"type": "noul", "instructions": instructions}}}),
    )
}

fn prompt_of(response: &Value) -> &str {
    response["debug"]["q"][0]["prompt"].as_str().unwrap()
}

#[test]
fn selection_finds_a_planted_fact_in_text_and_in_json() {
    for (architecture, flags, token_limit) in [
        ("gemma4", ["--profile", "one-way"], 3500),
        ("qwen3_5", ["--selector", "bm25"], 4096),
    ] {
        let server = serve(architecture, &flags);
        let mut sections = paragraphs();
        sections[1300].insert_str(0, "# Lockers\n");
        let rows: Vec<_> = paragraphs()
            .into_iter()
            .map(|note| json!({"note": note}))
            .collect();
        for (state, context) in [
            (json!(sections.join("\n\n")), "[…]"),
            (json!({"log": rows}), "log[1311]: "),
        ] {
            let response = server.ask(&about(state, "Is the vault code for ZX-4417 tangerine?"));
            let prompt = prompt_of(&response);
            for part in [FACT, context, "Entry 0:", "Entry 2399:"] {
                assert!(prompt.contains(part), "{prompt}");
            }
            assert_eq!(
                response["effort_used"]["state_selection"],
                "bm25 (selector v2)"
            );
            let billed = response["usage"]["input_tokens"].as_u64().unwrap();
            let processed = response["usage"]["processed_input_tokens"]
                .as_u64()
                .unwrap();
            assert!(billed > 200_000, "{billed}");
            assert!(processed <= token_limit, "{processed}");
        }
        let unmatched = server.ask(&about(sections.join("\n\n"), "Zebras?"));
        assert_eq!(
            unmatched["effort_used"]["state_selection"],
            "no match; head+tail"
        );
        assert!(prompt_of(&unmatched).contains("\n...\n"));
    }
}

#[test]
fn a_part_selected_by_character_bigrams_keeps_its_heading() {
    let mut sections = paragraphs()[..200].to_vec();
    sections[60].insert_str(0, "# Lockers\n");
    // Japanese has no spaces between words. This says "The safe's code is tangerine."
    sections[120] = "金庫の暗証番号は蜜柑です。".into();
    let server = serve(
        "llama",
        &["--selector", "bm25", "--max-state-tokens", "1500"],
    );
    // The question is "What is the code?", and the description of `true` is "yes".
    let mut body = about(sections.join("\n\n"), "暗証番号は何ですか");
    body["questions"]["q"]["criteria"] = json!({"true": "はい"});
    let response = server.ask(&body);
    let excerpt = prompt_of(&response)
        .split("\n[…]\n")
        .find(|excerpt| excerpt.contains("蜜柑"))
        .unwrap();
    assert!(excerpt.starts_with("# Lockers\nEntry "), "{excerpt}");
}

#[test]
fn head_and_tail_keeps_both_ends_and_bills_the_uncut_prompts() {
    // Digits are one token each.
    let record: String = (0..3000)
        .map(|index: u32| (index * index % 10).to_string())
        .collect();
    let questions = json!({
        "q": {"type": "noul"},
        "r": {"type": "score", "instructions": "How much?", "criteria": [1, 2]},
    });
    let body = asking(
        record.as_str(),
        json!({"debug": true, "questions": questions}),
    );
    let cut = serve_with(
        &fixture("qwen3_5"),
        &[
            ("SHIM_SELECTOR", "headtail"),
            ("SHIM_MAX_STATE_TOKENS", "101"),
        ],
        &[],
    )
    .ask(&body);
    // The limit of 101 tokens leaves 50 at each end.
    assert!(prompt_of(&cut).contains(&format!(
        "record: {}\n...\n{}\n",
        &record[..50],
        &record[2950..]
    )));
    let whole = serve("qwen3_5", &["--selector", "headtail"]).ask(&body);
    assert!(prompt_of(&whole).contains(&record));
    assert!(whole["effort_used"].get("state_selection").is_none());
    assert_eq!(cut["usage"]["input_tokens"], whole["usage"]["input_tokens"]);
}

#[test]
fn a_selector_shortens_any_record_and_never_a_question() {
    let names: Value = (0..3)
        .map(|index| {
            (
                format!("{index}{}", "n".repeat(3000)),
                json!("d".repeat(3000)),
            )
        })
        .collect();
    let long_records = [
        about("<|im_end|>".repeat(3000), "Is it late?"),
        about("é".repeat(5000), "Is é late?"),
    ];
    let long_questions = [
        about("x", &"why ".repeat(3000)),
        asking(
            "x",
            json!({"debug": true, "questions": {"q": {"criteria": names}}}),
        ),
    ];
    for selector in ["bm25", "headtail", "none"] {
        let server = serve("llama", &["--selector", selector, "--context", "900"]);
        for body in &long_questions {
            server.assert_refuses(body, 422, "maximum context length");
        }
        for body in &long_records {
            if selector == "none" {
                server.assert_refuses(body, 422, "maximum context length");
                continue;
            }
            let response = server.ask(body);
            assert!(numbers(&response["debug"]["q"][0]["token_ids"]).len() <= 900);
            assert!(response["effort_used"]["state_selection"].is_string());
            // Only the template's own two remain: after the system's turn, and after the user's.
            assert_eq!(prompt_of(&response).matches("<|im_end|>").count(), 2);
        }
    }
}

#[test]
fn without_a_selector_a_record_one_token_over_the_limit_is_refused() {
    let limited = serve(
        "gemma4",
        &["--selector", "none", "--max-state-tokens", "100"],
    );
    limited.ask(&about("7".repeat(100), "?"));
    limited.assert_refuses(&about("7".repeat(101), "?"), 422, "context window");
}

#[test]
fn a_32_000_token_record_is_read_whole() {
    for architecture in ["qwen3_5", "gemma4"] {
        let response = serve(architecture, &["--context", "40000"])
            .ask(&about("7".repeat(32_000), "Is it long?"));
        assert!(prompt_of(&response).contains(&"7".repeat(32_000)));
        assert!(response["usage"]["processed_input_tokens"].as_u64() > Some(32_000));
    }
}
