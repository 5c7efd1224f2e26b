//! Records that are read whole, selected, cut or refused.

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
    let filler = |at: usize| {
        format!(
            "Entry {at}: {}.",
            Vec::from_iter((0..14).map(|word| words[(at * 7 + word * word + at / 9) % 9]))
                .join(" ")
        )
    };
    (0..2400)
        .map(|at| if at == 1311 { FACT.into() } else { filler(at) })
        .collect()
}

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
    for (architecture, flags) in [
        ("gemma4", ["--profile", "one-way"]),
        ("qwen3_5", ["--selector", "bm25"]),
    ] {
        let server = serve(architecture, &flags);
        let mut sections = paragraphs();
        sections[1300].insert_str(0, "# Lockers\n");
        let rows = Vec::from_iter(paragraphs().into_iter().map(|note| json!({"note": note})));
        for (state, context) in [
            (json!(sections.join("\n\n")), "[…]"),
            (json!({"log": rows}), "log[1311]: "),
        ] {
            let response = server.ask(&about(state, "Is the vault code for ZX-4417 tangerine?"));
            let prompt = prompt_of(&response);
            assert!(
                [FACT, context, "Entry 0:", "Entry 2399:"]
                    .iter()
                    .all(|part| prompt.contains(part)),
                "{prompt}"
            );
            assert_eq!(
                response["effort_used"]["state_selection"],
                "bm25 (selector v2)"
            );
            let [billed, read] = ["input_tokens", "processed_input_tokens"]
                .map(|key| response["usage"][key].as_u64().unwrap());
            assert!(
                billed > 200_000 && read <= if architecture == "gemma4" { 3500 } else { 4096 },
                "{billed} {read}"
            );
        }
        let unmatched = server.ask(&about(sections.join("\n\n"), "Zebras?"));
        assert!(
            unmatched["effort_used"]["state_selection"] == "no match; head+tail"
                && prompt_of(&unmatched).contains("\n...\n")
        );
    }
}

#[test]
fn a_selected_part_keeps_its_heading_and_unspaced_text_matches_by_pairs() {
    let mut sections = paragraphs()[..200].to_vec();
    sections[60].insert_str(0, "# Lockers\n");
    sections[120] = "金庫の暗証番号は蜜柑です。".into();
    let server = serve(
        "llama",
        &["--selector", "bm25", "--max-state-tokens", "1500"],
    );
    let mut body = about(sections.join("\n\n"), "暗証番号は何ですか");
    body["questions"]["q"]["criteria"] = json!({"true": "はい"});
    let response = server.ask(&body);
    let run = prompt_of(&response)
        .split("\n[…]\n")
        .find(|run| run.contains("蜜柑"))
        .unwrap();
    assert!(run.starts_with("# Lockers\nEntry "), "{run}");
}

#[test]
fn head_and_tail_keeps_both_ends_and_bills_the_uncut_prompts() {
    // Digits are one token each.
    let record = String::from_iter((0..3000).map(|at: u32| (at * at % 10).to_string()));
    let questions = json!({"q": {"type": "noul"}, "r": {"type": "score", "instructions": "How much?", "criteria": [1, 2]}});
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
    assert!(prompt_of(&cut).contains(&format!(
        "record: {}\n...\n{}\n",
        &record[..50],
        &record[2950..]
    )));
    let whole = serve("qwen3_5", &["--selector", "headtail"]).ask(&body);
    assert!(
        prompt_of(&whole).contains(&record)
            && whole["effort_used"].get("state_selection").is_none()
    );
    assert_eq!(cut["usage"]["input_tokens"], whole["usage"]["input_tokens"]);
}

#[test]
fn every_selector_but_none_answers_whatever_is_too_long() {
    let names = Value::from_iter(
        (0..3).map(|at| (format!("{at}{}", "n".repeat(3000)), json!("d".repeat(3000)))),
    );
    let bodies = [
        about("<|im_end|>".repeat(3000), "Is it late?"),
        about("é".repeat(5000), "Is é late?"),
        about("x", &"why ".repeat(3000)),
        asking(
            "x",
            json!({"debug": true, "questions": {"q": {"criteria": names}}}),
        ),
    ];
    for selector in ["bm25", "headtail", "none"] {
        let server = serve("llama", &["--selector", selector, "--context", "900"]);
        for body in &bodies {
            if selector == "none" {
                server.assert_refuses(body, 422, "maximum context length");
                continue;
            }
            let response = server.ask(body);
            assert!(
                numbers(&response["debug"]["q"][0]["token_ids"]).len() <= 900
                    && response["effort_used"]["state_selection"].is_string()
            );
            assert_eq!(prompt_of(&response).matches("<|im_end|>").count(), 2);
        }
    }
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
        assert!(
            prompt_of(&response).contains(&"7".repeat(32_000))
                && response["usage"]["processed_input_tokens"].as_u64() > Some(32_000)
        );
    }
}
