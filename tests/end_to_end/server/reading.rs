//! Two-way reading, routing, and second reads.

use super::*;

fn route_of(response: &Value) -> [&str; 2] {
    assert!(
        ["attention_mode", "attention_reason"]
            .iter()
            .all(|key| response[key] == response["effort_used"][key])
    );
    ["attention_mode", "attention_reason"].map(|key| response[key].as_str().unwrap())
}

fn tokens(reads: &Value) -> u64 {
    reads
        .as_object()
        .unwrap()
        .values()
        .map(|read| read["tokens"].as_u64().unwrap())
        .sum()
}

#[test]
fn two_way_logits_match_transformers_with_the_full_layers_opened() {
    for architecture in ["qwen3_5", "gemma4"] {
        let want = &readings(architecture)["two_way"];
        let all = Vec::from_iter(
            want.as_object()
                .unwrap()
                .values()
                .flat_map(|read| numbers(&read["logits"])),
        );
        for device in ["cpu", "cpu-plain"] {
            let response = serve(architecture, &["--device", device]).ask(&request_with(
                r#""debug": true, "kwargs": {"attention_mode": "two-way"}"#,
            ));
            assert_close(&logits(&response), &all, 1e-4, architecture);
            assert_eq!(route_of(&response), ["bidirectional", "requested"]);
            assert_eq!(response["usage"]["processed_input_tokens"], tokens(want));
        }
    }
}

#[test]
fn long_and_heavy_requests_are_read_one_way_at_its_own_temperature() {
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
    let heavy = json!({"questions": {"q": {"type": "noul"}, "r": {"type": "noul"}, "s": {"type": "noul"}, "t": {"type": "noul"}}});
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
        assert_eq!(route_of(&response), route);
        assert_eq!(
            response["debug"]["q"][0]["temperature"],
            if route[0] == "causal" { 0.6 } else { 0.5 }
        );
    }
    let llama = serve("llama", &["--profile", "two-way"]);
    assert_eq!(
        route_of(&llama.ask(&asking("x", json!({})))),
        ["causal", "architecture"]
    );
    llama.assert_refuses(&asking("x", two_way), 400, "one-way only");
}

#[test]
fn an_unsure_answer_is_read_again_in_its_profiles_layout() {
    for (architecture, profile, first_weight, temperature) in [
        ("gemma4", "decision-index", 0.5, 9.0),
        ("qwen3_5", "di", 2.0 / 3.0, 20.0),
    ] {
        let want = readings(architecture);
        let body = with(
            &want["request"],
            json!({"attention_mode": "two-way", "debug": true, "kwargs": {"temperature": temperature, "noul_floor": 0}}),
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
                if id == "late" {
                    assert_eq!(
                        response["debug"][id][1]["label_options"],
                        json!(["false", "true"])
                    );
                    second.reverse();
                }
                expected.iter_mut().zip(second).for_each(|(first, second)| {
                    *first = first_weight * *first + (1.0 - first_weight) * second
                });
            }
            assert_close(&got, &expected, 1e-4, id);
        }
        let (effort, usage) = (&response["effort_used"], &response["usage"]);
        assert_eq!(
            effort["reread"]["questions"],
            json!(Vec::from_iter(want["reread"].as_object().unwrap().keys()))
        );
        assert_eq!(
            [&effort["passes_per_decision"], &usage["output_tokens"]],
            [2, 4]
        );
        assert_eq!(
            usage["processed_input_tokens"],
            tokens(&want["first"]) + tokens(&want["reread"])
        );
        assert_eq!(
            usage["input_tokens"],
            serve(architecture, &[]).ask(&body)["usage"]["input_tokens"]
        );
    }
}

#[test]
fn a_reread_needs_doubt_a_short_request_and_room() {
    let body = asking("x", json!({}));
    let plain = serve("gemma4", &[]).ask(&body);
    let (top, billed) = (
        shares(&plain["answers"]["q"])
            .into_iter()
            .fold(0.0, f64::max),
        plain["usage"]["input_tokens"].as_u64().unwrap(),
    );
    for (below, max_tokens, context, passes) in [
        (top + 1e-6, billed, 4096, 2),
        (top - 1e-6, billed, 4096, 1),
        (1.0, billed - 1, 4096, 1),
        (1.0, 0, 2 * billed - 1, 1),
    ] {
        let [below, max_tokens, context] = [
            below.to_string(),
            max_tokens.to_string(),
            context.to_string(),
        ];
        let layout = if max_tokens == "0" { "twice" } else { "header" };
        let variables = [
            ("SHIM_REREAD_BELOW", &*below),
            ("SHIM_REREAD_MAX_TOKENS", &max_tokens),
            ("MAX_LEN", &context),
            ("SHIM_REREAD_LAYOUT", layout),
        ];
        let long_choice = json!({"state": "7".repeat(billed as usize / 2), "questions": {"q": {"criteria": {"a": null, "b": null}}}});
        let response = serve_with(&fixture("gemma4"), &variables, &[]).ask(if layout == "twice" {
            &long_choice
        } else {
            &body
        });
        assert_eq!(
            response["effort_used"]["passes_per_decision"], passes,
            "{variables:?}"
        );
    }
}

#[test]
fn a_choice_is_read_in_both_orders_when_asked_or_unsure() {
    let (want, server) = (readings("gemma4"), serve("gemma4", &[]));
    let orders = |orders: Value| {
        with(
            &want["request"],
            json!({"kwargs": {"readout": {"orders": orders}}}),
        )
    };
    let (once, twice) = (server.ask(&want["request"]), server.ask(&orders(json!(2))));
    for (id, answer) in twice["answers"].as_object().unwrap() {
        let mut expected = shares(&once["answers"][id]);
        assert_eq!(answer["orders"] == 2, answer["type"] == "choice");
        if answer["type"] == "choice" {
            let reversed = softmax(&want["reversed_one_way"][id]["logits"], expected.len(), 1.0);
            expected
                .iter_mut()
                .zip(reversed.iter().rev())
                .for_each(|(first, second)| *first = (*first + second) / 2.0);
        }
        assert_close(&shares(answer), &expected, 1e-4, id);
    }
    let count = |response: &Value, key: &str| response["usage"][key].as_u64().unwrap();
    assert!(
        count(&twice, "input_tokens") == count(&once, "input_tokens")
            && count(&twice, "processed_input_tokens") > count(&once, "input_tokens")
    );
    server.assert_refuses(&orders(json!(3)), 400, "use 1, 2 or auto");

    let mut ranked = shares(&once["answers"]["team"]);
    ranked.sort_by(|a, b| b.total_cmp(a));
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
            assert_eq!(server.ask(&orders(json!(1)))["answers"], once["answers"]);
        }
    }
}

#[test]
fn a_long_question_does_not_get_past_the_window() {
    let server = serve("gemma4", &["--two-way-window", "100", "--context", "8000"]);
    for (tokens, reason) in [(300, "requested"), (4300, "over_window")] {
        let question = json!({"q": {"type": "noul", "instructions": "7".repeat(tokens)}});
        let body = asking(
            "x",
            json!({"questions": question, "attention_mode": "two-way"}),
        );
        assert_eq!(server.ask(&body)["attention_reason"], reason);
    }
}
