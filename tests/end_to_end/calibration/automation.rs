//! The values of recurring questions and thresholds in a model's answers, and in its exports.

use super::*;

const BIASES: [f64; 2] = [1.5, -0.5];
const TEMPERATURE: f64 = 2.0;

/// A copy of the tiny Llama with the stored calibration of version 2. That gives the question
/// `team` values of its own, and a threshold that every answer reaches.
fn calibrated_model(scratch: &Scratch) -> String {
    let model = scratch.copy("llama", "model");
    apply(&model);
    model
}

/// Applies the stored calibration, and returns the notices.
fn apply(model: &str) -> String {
    let calibration = fixture("calibration/version-2.json");
    let arguments = ["calibrate", "--calibration", &calibration, "--apply", model];
    result_of(&mut fulmen(&arguments), "").1
}

fn ask(model: &str, flags: &[&str], kwargs: Value) -> Value {
    let choice = json!({"criteria": {"b": null, "a": null}, "threshold": 0.5});
    let body = json!({
        "state": "late",
        "debug": true,
        "kwargs": kwargs,
        "questions": {
            "team": choice,
            "desk": choice,
            "q": {"type": "noul"},
            "mood": {"type": "score", "criteria": ["bad", "good"], "threshold": 1},
        },
    });
    let mut command = fulmen(&["decide", "-", "--model", model]);
    result_of(command.args(flags), &body.to_string()).0
}

fn automates_team(model: &str, flags: &[&str], kwargs: Value) -> Value {
    ask(model, flags, kwargs)["answers"]["team"]["automate"].take()
}

#[track_caller]
fn assert_team_has_its_values(response: &Value) {
    let logits = numbers(&response["debug"]["team"][0]["logits"]);
    // The request lists `b` before `a`.
    let log_odds_of_a = (logits[1] - logits[0]) / TEMPERATURE + BIASES[0] - BIASES[1];
    let want = json!(1.0 / (1.0 + (-log_odds_of_a).exp()));
    let got = &response["answers"]["team"]["probabilities"]["a"];
    assert_number_close(got, &want, 1e-6, "the probability of a");
}

#[test]
fn answers_have_their_questions_values_and_say_whether_to_automate() {
    let scratch = Scratch::new();
    let response = ask(&calibrated_model(&scratch), &[], json!({}));
    assert_team_has_its_values(&response);
    let answers = &response["answers"];
    assert_eq!(answers["team"]["automate"], true);
    assert_eq!(answers["desk"]["automate"], false);
    assert_eq!(answers["mood"]["automate"], false);

    assert_eq!(answers["desk"]["decision"], true);
    assert_eq!(answers["mood"]["decision"], false);
    let plain = ask(&fixture("llama"), &[], json!({}));
    assert!(plain["answers"]["team"].get("automate").is_none());
}

#[test]
fn an_answer_with_other_probabilities_than_were_tested_is_not_automated() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    for kwargs in [
        json!({"temperature": 0.1}),
        json!({"readout": {"orders": 2}}),
    ] {
        assert_eq!(automates_team(&model, &[], kwargs), false);
    }
    assert_eq!(
        automates_team(&model, &["--weights", "Q8_0"], json!({})),
        false
    );
}

#[test]
fn a_profile_gives_an_automated_answer_no_second_read() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    scratch.edit("model/decision.json", |decision| {
        decision["profile"] = json!({"orders": 2});
    });
    let response = ask(&model, &[], json!({}));
    assert_team_has_its_values(&response);
    assert_eq!(response["answers"]["team"]["automate"], true);
    assert_eq!(response["answers"]["desk"]["orders"], 2);
}

#[test]
fn health_names_the_questions_only_to_a_caller_with_the_key() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    for (flags, is_shown) in [(vec![], true), (vec!["--api-key", "secret"], false)] {
        let server = Server::spawn(fulmen(&["serve", "--model", &model]).args(flags));
        let values = server.health()["temperatures"].to_string();
        assert_eq!(values.contains("team"), is_shown, "{values}");
    }
}

#[test]
fn a_gguf_file_carries_the_values_and_a_quantized_one_needs_its_own_test() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    let exact = ask(&export(&scratch, &model, "F32", &[]), &[], json!({}));
    assert_team_has_its_values(&exact);
    assert_eq!(exact["answers"]["team"]["automate"], true);

    let quantized = ask(&export(&scratch, &model, "Q8_0", &[]), &[], json!({}));
    assert_team_has_its_values(&quantized);
    assert_eq!(quantized["answers"]["team"]["automate"], false);

    // These rows ask only `q`. The promised accuracy is low enough for the tiny model to keep it.
    let rows = scratch.write("rows.jsonl", learnable_rows(0..64));
    let flags = ["--refit", "--calibration-data", &rows];
    let retested = ask(&export(&scratch, &model, "Q8_0", &flags), &[], json!({}));
    assert_eq!(retested["answers"]["q"]["automate"], true);
    assert_eq!(retested["answers"]["team"]["automate"], false);
}

#[test]
fn apply_names_what_llama_server_and_h2os_config_cannot_hold() {
    let scratch = Scratch::new();
    let gguf = export(&scratch, &fixture("llama"), "F32", &[]);
    let config = json!({"model": "tiny", "temperature": 1.0});
    let config = scratch.write("h2o/serve_config.json", config.to_string());
    for (target, phrase) in [(gguf, "not llama-server"), (config, "has no place for")] {
        let notices = apply(&target);
        for named in [
            phrase,
            "bias of question \"team\"",
            "threshold of question \"team\"",
        ] {
            assert_mentions(&notices, named);
        }
    }
}

#[test]
fn a_recipe_with_automate_gives_a_quantized_release_that_automates() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", learnable_rows(0..128));
    let recipe = format!(
        "model = {:?}\n[data]\ncalibration = \"rows.jsonl\"\n\
         [calibrate]\nper_question = true\nautomate = 0.01\n",
        fixture("llama")
    );
    let recipe = scratch.write("recipe.toml", recipe);
    let result = run(&["run", &recipe, "--out", &scratch.path("out")]);
    assert_eq!(result["questions"][0]["advice"], false);
    assert_eq!(result["thresholds"][0]["question"], "q");
    let response = ask(&scratch.path("out/release"), &[], json!({}));
    assert_eq!(response["answers"]["q"]["automate"], true);
}

#[test]
fn a_logged_answer_that_was_read_again_counts_as_not_automated() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    let log = scratch.path("log.jsonl");
    let server = Server::start(&["serve", "--model", &model, "--log-reads", &log]);
    let mut nll = 0.0;
    for orders in [1, 2] {
        let body = json!({
            "state": format!("late {orders}"),
            "kwargs": {"readout": {"orders": orders}},
            "questions": {"team": {"criteria": {"b": null, "a": null}}},
        });
        let id = orders.to_string();
        let headers = [("x-request-id", id.as_str())];
        let response = server.call("/v1/systemone", &headers, Some(body.to_string().as_bytes()));
        let response: Value = serde_json::from_str(response.body()).unwrap();
        let answer = &response["answers"]["team"];
        assert_eq!(answer["automate"], orders == 1);
        nll -= answer["probabilities"]["a"].as_f64().unwrap().ln() / 2.0;
    }

    let labels = scratch.write("labels.csv", "id,team\n1,a\n2,a\n");
    let scores = run(&["eval", "--reads", &log, "--labels", &labels]);
    assert_number_close(&scores["overall"]["nll"], &json!(nll), 1e-6, "the NLL");
    assert_eq!(scores["thresholds"][0]["count"], 2);
    assert_eq!(scores["thresholds"][0]["coverage"], 0.5);
}

#[test]
fn inspect_shows_a_questions_values_and_its_threshold() {
    let scratch = Scratch::new();
    let output = finish(&mut fulmen(&["inspect", &calibrated_model(&scratch)]), "");
    let text = String::from_utf8(output.stdout).unwrap();
    assert_mentions(
        &text,
        r#"question "team": temperature 2.000, "a" +1.50, "b" -0.50"#,
    );
    assert_mentions(&text, r#"question "team": automated from"#);
}

#[test]
fn a_score_with_other_levels_gets_neither_the_biases_nor_the_threshold() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let mood = |levels: [&str; 2]| json!({"mood": {"type": "score", "criteria": levels}});
    let fitted = ["bad", "good"];
    let reversed = ["good", "bad"];
    let rows_file = |levels: [&str; 2]| {
        let row = |index: usize| {
            let labels = json!({"mood": "good"});
            json!({"state": index.to_string(), "questions": mood(levels), "labels": labels})
        };
        scratch.write(&format!("{}.jsonl", levels[0]), to_jsonl((0..80).map(row)))
    };
    let stored = scratch.path("reads.jsonl");
    run(&[
        "read",
        "--model",
        &model,
        "--data",
        &rows_file(fitted),
        "--out",
        &stored,
    ]);
    // These logits favour the right level in only three rows of four, which a bias mends.
    let mut lines = read_jsonl(&stored);
    for (index, read) in lines[1..].iter_mut().enumerate() {
        read["logits"] = json!([0.0, if index % 4 == 0 { -0.5 } else { 0.5 }]);
    }
    let stored = scratch.write("edited.jsonl", to_jsonl(lines));
    let mut command = fulmen(&["calibrate", "--reads", &stored, "--apply", &model]);
    let result = json_output(command.args(["--per-question", "--automate", "0.6"]));
    let values = &result["calibration"]["causal"];
    assert_eq!(values["questions"][0]["levels"], json!(fitted));
    assert_eq!(values["thresholds"][0]["levels"], json!(fitted));

    for (levels, has_biases) in [(fitted, true), (reversed, false)] {
        let mut questions = mood(levels);
        questions["other"] = questions["mood"].clone();
        let body = json!({"state": "late", "questions": questions}).to_string();
        let response = result_of(&mut fulmen(&["decide", "-", "--model", &model]), &body).0;
        let answers = &response["answers"];
        let gap = largest_gap(&shares(&answers["mood"]), &shares(&answers["other"]));
        assert_eq!(gap > 1e-6, has_biases, "{levels:?}");

        let mut eval = fulmen(&["eval", "--json", "--model", &model]);
        let printed = finish(eval.args(["--data", &rows_file(levels)]), "").stdout;
        let scores: Value = serde_json::from_slice(&printed).unwrap();
        assert_eq!(
            scores["thresholds"].get(0).is_some(),
            has_biases,
            "{levels:?}"
        );
    }
}

#[test]
fn a_shortened_record_is_not_automated() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    let questions = json!({"team": {"criteria": {"b": null, "a": null}}});
    for (sentences, is_automated) in [(1, true), (300, false)] {
        let state = "The parcel is late again. ".repeat(sentences);
        let body = json!({"state": state, "questions": questions}).to_string();
        let mut command = fulmen(&["decide", "-", "--model", &model]);
        command.args(["--context", "1000", "--selector", "bm25"]);
        let response = result_of(&mut command, &body).0;
        assert_eq!(response["answers"]["team"]["automate"], is_automated);
    }
}

#[test]
fn thresholds_that_were_tested_on_converted_weights_hold_only_for_those() {
    let scratch = Scratch::new();
    let model = calibrated_model(&scratch);
    let server = Server::spawn(&mut fulmen(&[
        "serve",
        "--model",
        &model,
        "--weights",
        "Q8_0",
    ]));
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let reads = scratch.path("reads.jsonl");
    run(&[
        "read",
        "--endpoint",
        &server.url,
        "--data",
        &rows,
        "--out",
        &reads,
    ]);
    let format = read_jsonl(&reads)[0]["made_from"]["weights_format"].take();
    scratch.edit("model/decision.json", |decision| {
        decision["calibration"]["made_from"]["weights_format"] = format;
    });

    assert_eq!(
        automates_team(&model, &["--weights", "Q8_0"], json!({})),
        true
    );
    assert_eq!(automates_team(&model, &[], json!({})), false);
    let exported = export(&scratch, &model, "F32", &[]);
    assert_eq!(automates_team(&exported, &[], json!({})), false);
}
