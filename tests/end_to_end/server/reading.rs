//! Two-way (bidirectional) attention, the choice of a request's attention mode, and second reads.
//!
//! A second read, or re-read, asks an unsure question again in another prompt, and averages the two
//! answers. The layouts `header` and `twice` are two forms of that prompt. A response's
//! `effort_used` says how the request was read, and `passes_per_decision` in it is the most reads
//! that any question got. Billed tokens are `usage.input_tokens`, which leaves out second reads.

use super::*;

/// A response's attention mode and the reason for it, which `effort_used` must repeat.
fn attention_of(response: &Value) -> [&str; 2] {
    for key in ["attention_mode", "attention_reason"] {
        assert_eq!(response[key], response["effort_used"][key]);
    }
    ["attention_mode", "attention_reason"].map(|key| response[key].as_str().unwrap())
}

/// The total length of the prompts in the oracle's reads.
fn token_count(reads: &Value) -> u64 {
    reads
        .as_object()
        .unwrap()
        .values()
        .map(|read| read["tokens"].as_u64().unwrap())
        .sum()
}

#[test]
fn two_way_logits_match_transformers_with_unmasked_full_attention_layers() {
    for architecture in ["qwen3_5", "gemma4"] {
        let want = &second_read_reference(architecture)["two_way"];
        let want_logits: Vec<_> = want
            .as_object()
            .unwrap()
            .values()
            .flat_map(|read| numbers(&read["logits"]))
            .collect();
        for device in ["cpu", "cpu-plain"] {
            let response = serve(architecture, &["--device", device]).ask(&request_with(
                r#""debug": true, "kwargs": {"attention_mode": "two-way"}"#,
            ));
            assert_close(&logits(&response), &want_logits, 1e-4, architecture);
            assert_eq!(attention_of(&response), ["bidirectional", "requested"]);
            assert_eq!(
                response["usage"]["processed_input_tokens"],
                token_count(want)
            );
        }
    }
}

#[test]
fn long_requests_fall_back_to_one_way_attention_and_its_temperature() {
    let calibration = repository("calibration/h2o-lightning-31b.json");
    let variables = [
        ("TWO_WAY_WINDOW", "600"),
        ("SHIM_AUTO_MAX_TOTAL_TOKENS", "1200"),
    ];
    let server = serve_with(
        &fixture("gemma4"),
        &variables,
        &["--attention-mode", "two-way", "--calibration", &calibration],
    );
    // Four prompts together exceed the limit of 1,200 tokens in total.
    let heavy = json!({
        "questions": {
            "q": {"type": "noul"},
            "r": {"type": "noul"},
            "s": {"type": "noul"},
            "t": {"type": "noul"},
        },
    });
    let two_way = json!({"attention_mode": "two_way"});
    for (length, fields, route) in [
        (600, json!({}), ["bidirectional", "default"]),
        (601, json!({}), ["causal", "over_window"]),
        (601, two_way.clone(), ["causal", "over_window"]),
        (1, heavy.clone(), ["causal", "over_total_tokens"]),
        (
            1,
            with(&heavy, two_way.clone()),
            ["bidirectional", "requested"],
        ),
        (
            1,
            json!({"attention_mode": "one-way"}),
            ["causal", "requested"],
        ),
    ] {
        let response = server.ask(&asking(
            "7".repeat(length),
            with(&fields, json!({"debug": true})),
        ));
        assert_eq!(attention_of(&response), route);
        assert_eq!(
            response["debug"]["q"][0]["temperature"],
            // The 31B's yes/no temperatures for one-way and for two-way reading.
            if route[0] == "causal" { 0.6 } else { 0.5 }
        );
    }
}

#[test]
fn an_architecture_without_two_way_attention_reads_one_way() {
    let llama = serve("llama", &["--profile", "two-way"]);
    assert_eq!(
        attention_of(&llama.ask(&asking("x", json!({})))),
        ["causal", "architecture"]
    );
    let two_way = json!({"attention_mode": "two_way"});
    llama.assert_refuses(&asking("x", two_way), 400, "one-way only");
}

#[test]
fn an_unsure_answer_is_read_again_in_its_profiles_layout() {
    // `first_weight` is the first read's share of the average. The high temperatures make the
    // answers unsure.
    for (architecture, profile, first_weight, temperature) in [
        ("gemma4", "decision-index", 0.5, 9.0),
        ("qwen3_5", "di", 2.0 / 3.0, 20.0),
    ] {
        let want = second_read_reference(architecture);
        let body = with(
            &want["request"],
            json!({
                "attention_mode": "two-way",
                "debug": true,
                "kwargs": {"temperature": temperature, "noul_floor": 0},
            }),
        );
        let server = serve(architecture, &["--profile", profile]);
        let response = server.ask(&body);
        for (id, answer) in response["answers"].as_object().unwrap() {
            let got = shares(answer);
            let mut expected = softmax(&want["first"][id]["logits"], got.len(), temperature);
            if let Some(reread) = want["reread"].get(id) {
                assert_close(
                    &numbers(&response["debug"][id][1]["logits"]),
                    &numbers(&reread["logits"]),
                    1e-4,
                    id,
                );
                let mut second = softmax(&reread["logits"], got.len(), temperature);
                // The second read of this yes/no question lists its options in reverse.
                if id == "late" {
                    assert_eq!(
                        response["debug"][id][1]["label_options"],
                        json!(["false", "true"])
                    );
                    second.reverse();
                }
                for (first, second) in expected.iter_mut().zip(second) {
                    *first = first_weight * *first + (1.0 - first_weight) * second;
                }
            }
            assert_close(&got, &expected, 1e-4, id);
        }
        let effort = &response["effort_used"];
        let usage = &response["usage"];
        assert_eq!(
            effort["reread"]["questions"],
            json!(
                want["reread"]
                    .as_object()
                    .unwrap()
                    .keys()
                    .collect::<Vec<_>>()
            )
        );
        assert_eq!(effort["passes_per_decision"], 2);
        assert_eq!(usage["output_tokens"], 4);
        assert_eq!(
            usage["processed_input_tokens"],
            token_count(&want["first"]) + token_count(&want["reread"])
        );
        assert_eq!(
            usage["input_tokens"],
            serve(architecture, &[]).ask(&body)["usage"]["input_tokens"]
        );
    }
}

/// The settings that decide whether a question is read again.
struct RereadSettings {
    /// An answer whose top probability is below this is read again.
    below: f64,
    /// The longest request that is read again, in billed tokens. 0 sets no limit.
    max_tokens: u64,
    context: u64,
    layout: &'static str,
}

impl RereadSettings {
    /// Settings under which every short request is read again.
    const ALWAYS: Self = Self {
        below: 1.0,
        max_tokens: 0,
        context: 4096,
        layout: "header",
    };

    /// How many times a server with these settings reads the question in `body`.
    fn passes(&self, body: &Value) -> Value {
        let below = self.below.to_string();
        let max_tokens = self.max_tokens.to_string();
        let context = self.context.to_string();
        let variables = [
            ("SHIM_REREAD_BELOW", below.as_str()),
            ("SHIM_REREAD_MAX_TOKENS", max_tokens.as_str()),
            ("MAX_LEN", context.as_str()),
            ("SHIM_REREAD_LAYOUT", self.layout),
        ];
        let mut response = serve_with(&fixture("gemma4"), &variables, &[]).ask(body);
        response["effort_used"]["passes_per_decision"].take()
    }
}

#[test]
fn a_reread_needs_an_unsure_answer_a_short_request_and_room_in_the_context() {
    let body = asking("x", json!({}));
    let plain = serve("gemma4", &[]).ask(&body);
    let top = top_probability(&plain["answers"]["q"]);
    let billed = plain["usage"]["input_tokens"].as_u64().unwrap();

    let just_unsure = RereadSettings {
        below: top + 1e-6,
        max_tokens: billed,
        ..RereadSettings::ALWAYS
    };
    assert_eq!(just_unsure.passes(&body), 2);

    let just_sure = RereadSettings {
        below: top - 1e-6,
        max_tokens: billed,
        ..RereadSettings::ALWAYS
    };
    assert_eq!(just_sure.passes(&body), 1);

    let too_long = RereadSettings {
        max_tokens: billed - 1,
        ..RereadSettings::ALWAYS
    };
    assert_eq!(too_long.passes(&body), 1);

    // `twice` re-reads only choices and scores, and about doubles the prompt. This choice's prompt
    // has somewhat more than `billed` tokens, so it fits the context once but not twice.
    let no_room = RereadSettings {
        context: 2 * billed - 1,
        layout: "twice",
        ..RereadSettings::ALWAYS
    };
    let long_choice = json!({
        "state": "7".repeat(billed as usize / 2),
        "questions": {"q": {"criteria": {"a": null, "b": null}}},
    });
    assert_eq!(no_room.passes(&long_choice), 1);
}

/// The oracle's request, with `orders` saying in how many orders a choice's options are read.
fn with_orders(orders: u32) -> Value {
    with(
        &second_read_reference("gemma4")["request"],
        json!({"kwargs": {"readout": {"orders": orders}}}),
    )
}

#[test]
fn a_choice_is_read_in_both_orders_when_asked() {
    let want = second_read_reference("gemma4");
    let server = serve("gemma4", &[]);

    let once = server.ask(&want["request"]);
    let twice = server.ask(&with_orders(2));
    for (id, answer) in twice["answers"].as_object().unwrap() {
        let mut expected = shares(&once["answers"][id]);
        assert_eq!(answer["orders"] == 2, answer["type"] == "choice");
        if answer["type"] == "choice" {
            let reversed = softmax(&want["reversed_one_way"][id]["logits"], expected.len(), 1.0);
            for (first, second) in expected.iter_mut().zip(reversed.iter().rev()) {
                *first = (*first + second) / 2.0;
            }
        }
        assert_close(&shares(answer), &expected, 1e-4, id);
    }
    let count = |response: &Value, key: &str| response["usage"][key].as_u64().unwrap();
    assert_eq!(count(&twice, "input_tokens"), count(&once, "input_tokens"));
    assert!(count(&twice, "processed_input_tokens") > count(&once, "input_tokens"));
    server.assert_refuses(&with_orders(3), 400, "use 1, 2 or auto");
}

#[test]
fn with_auto_orders_a_choice_is_read_in_both_orders_only_when_unsure() {
    let want = second_read_reference("gemma4");
    let once = serve("gemma4", &[]).ask(&want["request"]);

    let mut ranked = shares(&once["answers"]["team"]);
    ranked.sort_by(|a, b| b.total_cmp(a));
    // `cutoff` tests the top probability, and `margin` its lead over the second. Each limit is set
    // just above and just below the value at which this answer counts as unsure.
    for (gate, variable, edge) in [
        ("cutoff", "SHIM_READOUT_CUTOFF_CHOICE", ranked[0]),
        ("margin", "SHIM_READOUT_MARGIN", ranked[0] - ranked[1]),
    ] {
        for shift in [1e-6, -1e-6] {
            let variables = [
                ("SHIM_READOUT_ORDERS", "auto"),
                ("SHIM_READOUT_GATE", gate),
                (variable, &(edge + shift).to_string()),
            ];
            let server = serve_with(&fixture("gemma4"), &variables, &[]);
            assert_eq!(
                server.ask(&want["request"])["answers"]["team"]["orders"] == 2,
                shift > 0.0,
                "{gate}"
            );
            assert_eq!(server.ask(&with_orders(1))["answers"], once["answers"]);
        }
    }
}

#[test]
fn a_long_question_also_counts_against_the_two_way_window() {
    let server = serve("gemma4", &["--two-way-window", "100", "--context", "8000"]);
    // The window limits the record. A whole prompt may exceed it by 4,096 tokens.
    for (token_count, reason) in [(300, "requested"), (4300, "over_window")] {
        let question = json!({"q": {"type": "noul", "instructions": "7".repeat(token_count)}});
        let body = asking(
            "x",
            json!({"questions": question, "attention_mode": "two-way"}),
        );
        assert_eq!(server.ask(&body)["attention_reason"], reason);
    }
}
