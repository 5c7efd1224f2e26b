//! Temperatures per request, several adapters, reloading, and the log of reads.
//!
//! A response's `effort_used` says how the request was read, and repeats any temperature that the
//! request set.

use std::fs;

use super::*;

/// A `debug` request with one yes/no question, and the per-request settings `kwargs`.
fn with_kwargs(kwargs: Value) -> Value {
    asking("x", json!({"debug": true, "kwargs": kwargs}))
}

#[test]
fn a_request_sets_its_own_temperature() {
    let server = serve("llama", &[]);
    for temperature in [json!(4), json!({"noul": 4, "score": 2})] {
        let response = server.ask(&with_kwargs(json!({"temperature": temperature})));
        assert_close(
            &shares(&response["answers"]["q"]),
            &softmax(&response["debug"]["q"][0]["logits"], 2, 4.0),
            1e-6,
            "tempered",
        );
        assert_eq!(response["effort_used"]["temperature"]["noul"], 4.0);
    }
}

#[test]
fn a_request_sets_its_own_noul_floor() {
    let server = serve("llama", &[]);
    // Temperature 20 brings the answer close to 0.5, so the floor applies.
    let floored = server.ask(&with_kwargs(json!({"temperature": 20, "noul_floor": 0.9})));
    assert_close(
        &[top_probability(&floored["answers"]["q"])],
        &[0.9],
        1e-12,
        "the floor",
    );
}

#[test]
fn a_temperature_outside_kwargs_applies_unless_it_is_zero() {
    let server = serve("llama", &[]);
    for (fields, applied) in [
        (json!({"temperature": 5}), 5.0),
        (json!({"temperature": 0}), 1.0),
        (json!({"temperature": 5, "kwargs": {"temperature": 2}}), 2.0),
    ] {
        let response = server.ask(&with(&asking("x", fields), json!({"debug": true})));
        assert_eq!(response["debug"]["q"][0]["temperature"], applied);
    }
}

#[test]
fn a_bad_temperature_or_floor_is_refused() {
    let server = serve("llama", &[]);
    for (kwargs, cause) in [
        (json!({"temperature": 0}), "from 0.05 to 20"),
        (json!({"temperature": "hot"}), "use a number"),
        (
            json!({"temperature": {"yes": 1}}),
            "use choice, noul, score or image",
        ),
        (json!({"noul_floor": 1}), "between 0.5 and 1"),
    ] {
        server.assert_refuses(&with_kwargs(kwargs), 400, cause);
    }
}

#[test]
fn adapters_share_a_base_and_are_picked_by_name() {
    let adapter = fixture("qwen3_5/adapter");
    let server = serve(
        "qwen3_5",
        &[
            "--adapter",
            &adapter,
            "--adapter",
            &format!("acme/second={adapter}"),
        ],
    );
    let (_, listing) = server.send("/v1/models", None);
    let models = listing["data"].as_array().unwrap();
    let ids: Vec<Value> = models.iter().map(|model| model["id"].clone()).collect();
    assert_eq!(ids, ["qwen3_5", "adapter", "acme/second"]);
    // The name in the request, the name in the response, and the key of the oracle's logits.
    for (asked, name, key) in [
        ("adapter", "adapter", "adapter_logits"),
        // TypeSafe's default model name, which selects the server's default model.
        ("jev-latest", "qwen3_5", "logits"),
        // The `owner/` prefix may be left out.
        ("second", "acme/second", "adapter_logits"),
    ] {
        let response = server.ask(&request_with(&format!(
            r#""debug": true, "model": "{asked}""#
        )));
        assert_eq!(response["model"], name);
        assert_close(
            &logits(&response),
            &reference_logits("qwen3_5", key),
            1e-4,
            asked,
        );
    }
    server.assert_refuses(
        &asking("x", json!({"model": "third"})),
        400,
        "use qwen3_5, adapter, acme/second",
    );
}

/// `spread` is llama-server's formula for the confidence of a score answer.
#[test]
fn the_formula_for_score_confidence_applies_to_adapters_too() {
    let adapter = fixture("llama/adapter");
    let server = serve(
        "llama",
        &["--adapter", &adapter, "--score-confidence", "spread"],
    );
    let health = server.health();
    assert_eq!(health["score_confidence"], "spread");
    assert_eq!(health["adapters"][0]["score_confidence"], "spread");
}

/// A command that serves `model`, with the Qwen fixture's adapter given twice.
fn serve_adapter_twice(model: &str) -> std::process::Command {
    let adapter = fixture("qwen3_5/adapter");
    let mut command = fulmen(&["serve", "--port", "0", "--model", model]);
    command.args(["--adapter", &adapter, "--adapter", &adapter]);
    command
}

#[test]
fn two_adapters_cannot_have_the_same_name() {
    let mut command = serve_adapter_twice(&fixture("qwen3_5"));
    assert_fails(&mut command, &["two models are called adapter"]);
}

#[test]
fn extra_adapters_need_a_base_model_without_an_adapter() {
    let mut command = serve_adapter_twice(&fixture("qwen3_5/adapter"));
    assert_fails(&mut command, &["needs the base as --model"]);
}

#[test]
fn the_calibration_reloads_and_a_bad_file_changes_nothing() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let ours = |noul: f64| {
        json!({
            "format": "fulmen-calibration",
            "version": 1,
            "causal": {"choice": 1, "noul": noul, "score": 1},
        })
    };
    // The same temperature in H2O's `serve_config.json`.
    let h2os = |noul: f64| json!({"model": "m", "temperature": noul});
    let cases: [(&str, &dyn Fn(f64) -> Value); 2] =
        [("c.json", &ours), ("model/serve_config.json", &h2os)];
    for (file, content) in cases {
        let flags = [
            "--calibration",
            &scratch.write(file, content(2.0).to_string()),
        ];
        let server = serve_with(&model, &[], if file == "c.json" { &flags } else { &[] });
        // A temperature of 99 is out of range, so the earlier one stays in force.
        for (written, status, in_force) in [(3.0, 200, 3.0), (99.0, 422, 3.0)] {
            scratch.write(file, content(written).to_string());
            assert_eq!(server.send("/v1/calibration/reload", Some(b"")).0, status);
            assert_eq!(
                server.ask(&asking("x", json!({"debug": true})))["debug"]["q"][0]["temperature"],
                in_force
            );
            assert_eq!(server.health()["temperature_by_type"]["noul"], in_force);
        }
    }
}

#[test]
fn logged_reads_with_labels_score_as_reads_of_the_same_rows() {
    let scratch = Scratch::new();
    let log = scratch.path("log.jsonl");
    let rows = learnable_rows(0..6);
    let mut labels = String::new();
    // Two servers write the log in turn. Each leaves half a line at its end, as a crash would.
    for half in rows.lines().collect::<Vec<_>>().chunks(3) {
        let server = serve("llama", &["--log-reads", &log]);
        server.ask(&asking("never labelled", json!({})));
        for row in half {
            let answered = server.call(ROUTE, &[], Some(row.as_bytes()));
            let id_field = format!("{{\"id\":{:?},", answered.headers()["x-request-id"]);
            labels += &row.replacen('{', &id_field, 1);
            labels.push('\n');
        }
        drop(server);
        scratch.write(
            "log.jsonl",
            fs::read_to_string(&log).unwrap() + "{\"id\":\"torn",
        );
    }
    // Every record contains "it's", and no record may reach the log.
    assert!(!fs::read_to_string(&log).unwrap().contains("it's"));
    let labels = scratch.write("labels.jsonl", labels);
    let joined = run(&["eval", "--reads", &log, "--labels", &labels])["overall"].take();
    let direct = run(&["eval", "--model", &fixture("llama"), "--data", &labels])["overall"].take();
    assert_eq!(joined["count"], 6);
    assert_close(
        &[joined["nll"].as_f64().unwrap()],
        &[direct["nll"].as_f64().unwrap()],
        1e-5,
        "NLL",
    );

    // Labels can also be written into the log itself.
    let inline = scratch.write(
        "inline.jsonl",
        fs::read_to_string(&log)
            .unwrap()
            .replace("\"question\"", "\"label\":\"yes\",\"question\""),
    );
    // The six rows, and the "never labelled" request to each of the two servers.
    assert_eq!(run(&["eval", "--reads", &inline])["overall"]["count"], 8);
    assert_fails(
        &mut fulmen(&["calibrate", "--reads", &log, "--labels", &labels]),
        &["6 questions are too few"],
    );
    assert_fails(
        &mut fulmen(&["calibrate", "--reads", &log]),
        &["no read in this log has a label"],
    );

    // A server appends only to a log of reads, and only to one that its own weights wrote.
    let serve_other_model = |log: &str| {
        fulmen(&[
            "serve",
            "--port",
            "0",
            "--model",
            &fixture("qwen3_5"),
            "--log-reads",
            log,
        ])
    };
    assert_fails(&mut serve_other_model(&log), &["other weights"]);
    assert_fails(&mut serve_other_model(&labels), &["fulmen-read-log"]);
}

#[test]
fn a_logged_read_scores_as_it_was_served_after_a_reload() {
    let scratch = Scratch::new();
    let calibration = |noul: f64| {
        let causal = json!({"choice": 1, "noul": noul, "score": 1});
        scratch.write(
            "c.json",
            json!({"format": "fulmen-calibration", "version": 1, "causal": causal}).to_string(),
        )
    };
    let log = scratch.path("log.jsonl");
    let adapter = fixture("llama/adapter");
    let flags = [
        "--log-reads",
        &log,
        "--calibration",
        &calibration(0.5),
        "--weights",
        "q8_0",
        "--adapter",
        &adapter,
    ];
    let server = serve("llama", &flags);
    calibration(5.0);
    server.send("/v1/calibration/reload", Some(b""));
    let health = server.health();
    assert_eq!(
        health["settings"]["temperature_noul"],
        // A calibration file counts as part of the model, even one that a flag names.
        json!({"value": 5.0, "source": "model"})
    );
    assert_eq!(health["adapters"][0]["weights"], "Q8_0");

    let question = json!({"type": "predicate", "name": "late", "instructions": "Late?"});
    let body = json!({"model": "llama", "input": "x", "questions": [question]}).to_string();
    let answered = server.call(
        "/v1/decisions",
        &[("x-request-id", "r1")],
        Some(body.as_bytes()),
    );
    let yes = serde_json::from_str::<Value>(answered.body()).unwrap()["answers"][0]["probability"]
        .as_f64()
        .unwrap();
    let labels = scratch.write("labels.jsonl", r#"{"id": "r1", "labels": {"late": true}}"#);
    let scores = run(&["eval", "--reads", &log, "--labels", &labels]);
    assert_close(
        &[scores["overall"]["nll"].as_f64().unwrap()],
        &[-yes.ln()],
        1e-9,
        "NLL as served",
    );
}
