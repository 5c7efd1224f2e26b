//! Profiles, which are named sets of serving settings, and the flags and H2O's environment
//! variables that override them.
//!
//! `MAX_LEN` is H2O's variable for the context length, and `SHIM_*` are those of the shim, H2O's
//! HTTP front end. The selector shortens a record that has over `max_state_tokens` tokens. An
//! answer whose top probability is under `reread_below` is read a second time. `di` is one of H2O's
//! profiles.

use super::*;

#[test]
fn health_shows_each_profile_as_h2os_card_lists_it() {
    for (asked, name, selector, below) in [
        ("two-way", "two-way", "bm25", 0.0),
        // `balanced` is another name for `decision-index`.
        ("balanced", "decision-index", "none", 0.9),
        ("decision-index-max", "decision-index-max", "none", 0.95),
    ] {
        let health = serve_with(
            &fixture("gemma4"),
            &[("MAX_LEN", "131072")],
            &["--profile", asked],
        )
        .health();
        assert_eq!(
            health["profile"],
            json!({"name": name, "overrides": {"context": 131_072}})
        );
        assert_eq!(
            health["auto"],
            json!({"engine": "one", "max_total_tokens": 4096, "two_way_window": 8192})
        );
        assert_eq!(health["serving"]["attention_mode"], "auto");
        // No choice is read a second time with its options reversed.
        assert_eq!(health["readout"]["orders"], "off");
        assert_eq!(health["selector"], selector);
        // The context, less 4,096 tokens that are kept for the question.
        assert_eq!(health["max_state_tokens"], 126_976);
        assert_eq!(
            health["noul_floor"],
            json!({"value": 0.801, "source": "profile"})
        );
        assert_eq!(
            health["settings"]["reread_below"],
            json!({"value": below, "source": "profile"})
        );
    }
}

#[test]
fn a_named_profile_accepts_variables_that_set_sizes() {
    let sizes = [
        ("MAX_LEN", "81920"),
        ("TWO_WAY_WINDOW", "16384"),
        ("GPU_UTIL", "0.92"),
        ("SHIM_SELECTOR", "none"),
    ];
    let server = serve_with(&fixture("gemma4"), &sizes, &["--profile", "decision-index"]);
    let health = server.health();
    // The context, less 4,096 tokens that are kept for the question.
    assert_eq!(health["max_state_tokens"], 77_824);
    assert_eq!(health["auto"]["two_way_window"], 16_384);
    assert!(server.log().contains("GPU_UTIL has no effect"));
}

/// Asserts that a server with one environment variable and `flags` fails to start.
#[track_caller]
fn assert_start_fails(variable: (&str, &str), flags: &[&str], causes: &[&str]) {
    let mut command = fulmen(&["serve", "--port", "0", "--model", &fixture("gemma4")]);
    assert_fails(command.args(flags).envs([variable]), causes);
}

#[test]
fn a_named_profile_refuses_a_conflicting_setting() {
    for (variable, flags, causes) in [
        (
            ("SHIM_REREAD_BELOW", "0.5"),
            ["--profile", "decision-index"].as_slice(),
            ["sets reread_below itself (0.9)", "SHIM_REREAD_BELOW=0.5"],
        ),
        (
            ("SHIM_TEMPERATURE", "1"),
            &["--profile", "two-way"],
            ["the model's own", "SHIM_TEMPERATURE=1"],
        ),
        (
            ("MAX_LEN", "900"),
            &["--profile", "di", "--noul-floor", "0"],
            ["profile di sets noul_floor", "--noul-floor 0"],
        ),
    ] {
        assert_start_fails(variable, flags, &causes);
    }
}

#[test]
fn a_bad_setting_is_named_in_the_error() {
    let scratch = Scratch::new();
    let file = scratch.write("mine.toml", "reread_above = 1");
    for (variable, flags, causes) in [
        (
            ("SHIM_SELECTOR", "basic"),
            [].as_slice(),
            ["SHIM_SELECTOR=basic", "bm25"],
        ),
        (
            ("SHIM_NOUL_FLOOR", "0.3"),
            &[],
            ["SHIM_NOUL_FLOOR=0.3", "between 0.5 and 1"],
        ),
        (("MAX_LEN", "many"), &[], ["MAX_LEN=many", "context"]),
        (
            ("MAX_LEN", "900"),
            &["--reread-below", "90"],
            ["--reread-below 90", "from 0 to 1"],
        ),
        (
            ("MAX_LEN", "900"),
            &["--profile", "fast"],
            ["fast is not a file", "decision-index"],
        ),
        (
            ("MAX_LEN", "900"),
            &["--profile", &file],
            ["mine.toml", "reread_above"],
        ),
    ] {
        assert_start_fails(variable, flags, &causes);
    }
}

/// A copy of the Gemma fixture, with serving settings in H2O's `serve_config.json`.
fn model_with_serve_config(scratch: &Scratch) -> String {
    let config = json!({
        "model": "h2oai/h2o-lightning-31b",
        "temperature": 0.7,
        "noul_floor": 0.999,
        "readout": {"orders": 1},
    });
    let model = scratch.copy("gemma4", "model");
    scratch.write("model/serve_config.json", config.to_string());
    model
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_model() {
    let scratch = Scratch::new();
    let model = model_with_serve_config(&scratch);
    let body = with(
        &second_read_reference("gemma4")["request"],
        json!({"debug": true}),
    );
    let temperatures = |response: &Value| {
        ["team", "late", "mood"].map(|id| response["debug"][id][0]["temperature"].as_f64().unwrap())
    };

    // H2O's folder for the 31B implies the `bm25` selector at 3,000 tokens. The source `model`
    // means that a value comes from the model's files.
    let shipped = serve_with(&model, &[], &[]);
    assert_eq!(
        shipped.health()["settings"]["max_state_tokens"],
        json!({"value": 3000, "source": "model"})
    );
    assert_eq!(shipped.health()["selector"], "bm25");
    assert_eq!(shipped.health()["attention_mode"], "causal");
    let response = shipped.ask(&body);
    assert_eq!(temperatures(&response), [0.7; 3]);
    assert_close(
        &[top_probability(&response["answers"]["late"])],
        &[0.999],
        1e-12,
        "the floor",
    );

    let variables = [
        ("SHIM_TEMPERATURE", "2"),
        ("SHIM_TEMPERATURE_NOUL", "3"),
        ("SHIM_TEMPERATURE_SCORE", "4"),
        ("SHIM_NOUL_FLOOR", "0"),
    ];
    let changed = serve_with(&model, &variables, &["--temperature-score", "5"]);
    let response = changed.ask(&body);
    let settings = &changed.health()["settings"];
    assert_eq!(temperatures(&response), [2.0, 3.0, 5.0]);
    assert_close(
        &shares(&response["answers"]["late"]),
        &softmax(&response["debug"]["late"][0]["logits"], 2, 3.0),
        1e-6,
        "no floor",
    );
    assert_eq!(settings["temperature_noul"]["source"], "environment");
    assert_eq!(settings["temperature_score"]["source"], "flag");
    assert_eq!(settings["orders_gate"]["source"], "default");
}

#[test]
fn a_release_keeps_the_settings_of_the_folder_that_it_was_made_from() {
    let scratch = Scratch::new();
    let release = export(&scratch, &model_with_serve_config(&scratch), "FP8", &[]);
    assert_eq!(
        serve_with(&release, &[], &[]).health()["max_state_tokens"],
        3000
    );
}

#[test]
fn weights_are_bf16_unless_fp8_is_asked_for() {
    let scratch = Scratch::new();
    let body = request_with(r#""debug": true"#);
    let stored = serve("gemma4", &[]);
    let converted = serve("gemma4", &["--weights", "fp8"]);
    // `weights` is null if the weights are used as they are stored.
    assert_eq!(stored.health()["weights"], Value::Null);
    assert_eq!(converted.health()["weights"], "FP8");
    assert_close(
        &logits(&stored.ask(&body)),
        &reference_logits("gemma4", "logits"),
        1e-4,
        "bf16",
    );
    assert_close(
        &logits(&converted.ask(&body)),
        &logits(&decide(
            &export(&scratch, &fixture("gemma4"), "FP8", &[]),
            &[],
        )),
        1e-5,
        "fp8",
    );
}
