//! What the HTML reports and the printed tables tell a person. `tests/clients/test_reports.py`
//! checks how the pages look in a browser.

use super::pages::{Page, printed, printed_row};
use super::questions::{half_sure_reads, write_drifted_reads, write_reads};
use super::*;

/// Each value's name in a report, and its key in a calibration file.
const VALUES: [(&str, &str); 4] = [
    ("choice temperature", "choice"),
    ("yes/no temperature", "noul"),
    ("score temperature", "score"),
    ("yes/no floor", "noul_floor"),
];

/// A calibration file's number as the reports show it.
fn shown(number: &Value) -> String {
    match number.as_f64().unwrap() {
        0.0 => "none".to_owned(),
        number => format!("{number:.3}"),
    }
}

#[test]
fn the_page_the_table_and_the_json_have_the_values_that_were_written() {
    let scratch = Scratch::new();
    // Only the choice temperature is wrong, so the rows' own verdict on the others is to keep them.
    let shipped = json!({"choice": 0.7, "noul": 0.6, "score": 1.0, "noul_floor": 0.7});
    let shipped_file = write_calibration(&scratch, "shipped.json", shipped.clone());
    let out = scratch.path("out.json");
    let report = scratch.path("page.html");
    for (flags, score_verdict) in [
        (&[][..], "keep"),
        (&["--always-refit"], "refit"),
        (&["--policy", "calibrated"], "keep"),
        (&["--policy", "floor"], "keep"),
        (&["--policy", "board"], "tune"),
    ] {
        let calibrate = || {
            let mut command = fulmen(&["calibrate", "--reads", &fixture("reads.jsonl")]);
            command.args(["--calibration", &shipped_file, "--out", &out]);
            command.args(["--report", &report]).args(flags);
            command
        };
        let text = printed(&mut calibrate());
        let result = json_output(&mut calibrate());
        let written = read_json(&out)["causal"].take();
        let page = Page::open(&report);
        assert_mentions(&page.text(), &format!("were written to {out}."));

        for (index, (name, key)) in VALUES.into_iter().enumerate() {
            let case = format!("{name} with {flags:?}");
            let before = shown(&shipped[key]);
            let after = shown(&written[key]);
            let value = &result["values"][index];
            let verdict = value["verdict"].as_str().unwrap();
            assert_eq!(verdict == "keep", written[key] == shipped[key], "{case}");
            let chosen = value["chosen"]["value"].as_f64().unwrap_or(0.0);
            assert_eq!(written[key], chosen, "{case}");
            let on_page = page.section("values").row(name);
            assert_eq!(on_page[1..4], [verdict, &before, &after], "{case}");
            let in_table = printed_row(&text, name);
            assert_eq!(in_table[1..4], [&before, &after, verdict], "{case}");
        }
        assert_eq!(result["values"][2]["verdict"], score_verdict, "{flags:?}");
        if score_verdict != "keep" {
            assert!(!printed_row(&text, "score").contains(&"keep"), "{text}");
        }
    }
}

#[test]
fn a_temperature_that_changes_beside_a_refit_is_not_called_kept() {
    let scratch = Scratch::new();
    // The score reads are right at 1. As images, they follow the types' differing temperatures
    // until choice is refitted, and must then get one of their own.
    let reads = write_edited_reads(&scratch, |_, mut read| {
        read["image"] = json!(read["type"] == "score");
        Some(read)
    });
    let shipped = json!({"choice": 0.7, "noul": 0.6, "score": 1.0});
    let shipped = write_calibration(&scratch, "shipped.json", shipped);
    let result = run(&["calibrate", "--reads", &reads, "--calibration", &shipped]);
    assert_eq!(result["fits"][2]["type"], "image");
    assert_eq!(result["fits"][2]["verdict"], "keep");
    let image = &result["values"][3];
    assert_eq!(image["verdict"], "refit");
    let written = &result["calibration"]["causal"]["image"];
    assert_eq!(&image["chosen"]["value"], written);
}

#[test]
fn a_questions_values_and_its_threshold_are_shown_as_written() {
    let scratch = Scratch::new();
    let out = scratch.path("out.json");
    let report = scratch.path("page.html");
    let calibrate = |reads: &str, flags: &[&str]| {
        let mut command = fulmen(&["calibrate", "--reads", reads, "--report", &report]);
        json_output(command.args(flags));
        Page::open(&report).section("values")
    };

    let drifted = write_drifted_reads(&scratch);
    let values = calibrate(&drifted, &["--per-question", "--out", &out]);
    let own = read_json(&out)["causal"]["questions"][0].take();
    let row = values.row("question \"team\"");
    assert_eq!(row[1..3], ["refit", "the type's"]);
    let bias = own["biases"]["a"].as_f64().unwrap();
    assert_mentions(
        &row[3],
        &format!("{} a {bias:+.2}", shown(&own["temperature"])),
    );
    let values = calibrate(&drifted, &["--per-question", "--calibration", &out]);
    assert_eq!(
        values.row("question \"team\"")[1..4],
        ["keep", &row[3], &row[3]]
    );

    let sure = write_reads(
        &scratch,
        "sure.jsonl",
        half_sure_reads(400, |index| index == 0),
    );
    let values = calibrate(&sure, &["--automate", "0.95", "--out", &out]);
    let threshold = read_json(&out)["causal"]["thresholds"][0]["threshold"].take();
    let promise = format!("{:.4} for an accuracy of 0.95", threshold.as_f64().unwrap());
    assert_eq!(
        values.row("threshold of \"team\"")[1..4],
        ["set", "none", &promise]
    );
    let unsure = half_sure_reads(400, |index| index.is_multiple_of(5));
    let unsure = write_reads(&scratch, "unsure.jsonl", unsure);
    let values = calibrate(&unsure, &["--calibration", &out]);
    assert_eq!(
        values.row("threshold of \"team\"")[1..4],
        ["remove", &promise, "none"]
    );
}

#[test]
fn the_page_says_whether_the_model_was_changed() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let report = scratch.path("page.html");
    let calibrate = |reads: &str, flags: &[&str]| {
        let mut command = fulmen(&["calibrate", "--reads", reads, "--report", &report]);
        command.args(flags);
        command
    };
    let reads = fixture("reads.jsonl");
    let page_text = || Page::open(&report).text();

    json_output(&mut calibrate(&reads, &[]));
    assert_mentions(&page_text(), "were not written anywhere");
    json_output(&mut calibrate(&reads, &["--apply", &model, "--dry-run"]));
    assert_mentions(&page_text(), &format!("dry run, so {model} is unchanged"));
    assert_mentions(&page_text(), "What would change");

    let mut lines = read_jsonl(&reads);
    lines[0]["made_from"]["base_identity"] = json!("0".repeat(64));
    let of_other_model = scratch.write("other.jsonl", to_jsonl(lines));
    let mut refused = calibrate(&of_other_model, &["--apply", &model]);
    assert_fails(&mut refused, &["another model"]);
    assert_mentions(&page_text(), &format!("were not applied to {model}"));

    json_output(&mut calibrate(
        &reads,
        &["--apply", &model, "--always-refit"],
    ));
    assert_mentions(&page_text(), &format!("were applied to {model}"));
    let stored = read_json(&format!("{model}/decision.json"))["calibration"]["causal"].take();
    let score = format!("{:.4}", stored["score"].as_f64().unwrap());
    let changes = Page::open(&report).section("changes");
    assert_mentions(&changes.text(), " model/decision.json ");
    assert_eq!(changes.row("score")[2], score);
    let history = printed(&mut fulmen(&["inspect", &model]));
    assert!(!history.contains("keep"), "{history}");
}

#[test]
fn the_page_names_the_values_that_a_model_has_no_place_for() {
    let scratch = Scratch::new();
    let config = scratch.write(
        "h2o/serve_config.json",
        r#"{"model": "a", "temperature": 1}"#,
    );
    let report = scratch.path("page.html");
    let mut command = fulmen(&["calibrate", "--reads", &write_drifted_reads(&scratch)]);
    json_output(command.args(["--per-question", "--apply", &config, "--report", &report]));
    let lost = "has no place for: temperature of question \"team\"";
    let text = Page::open(&report).text();
    assert_mentions(&text, lost);
    assert_mentions(&text, &format!("applied to {config}, with warnings."));
}

#[test]
fn a_model_and_its_adapter_are_told_apart_although_they_have_one_name() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..8));
    let [tuned, base] = ["tuned.jsonl", "base.jsonl"].map(|name| scratch.path(name));
    let model = fixture("llama");
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", &model, "--data", &rows]);
    json_output(command.args(["--method", "label-rows", "--out", &adapter]));
    for (model, out) in [(&adapter, &tuned), (&model, &base)] {
        run(&["read", "--model", model, "--data", &rows, "--out", out]);
    }
    assert_eq!(
        read_jsonl(&tuned)[0]["model"],
        read_jsonl(&base)[0]["model"]
    );
    let report = scratch.path("page.html");
    let mut command = fulmen(&["eval", "--reads", &tuned, "--against", &base]);
    let text = printed(command.args(["--report", &report]));
    assert_eq!(printed_row(&text, "A"), ["A", "tuned.jsonl"]);
    assert_eq!(printed_row(&text, "B"), ["B", "base.jsonl"]);
    assert_mentions(&text, "They differ in: adapter.");

    let page = Page::open(&report);
    assert_mentions(&page.text(), "A is tuned.jsonl, and B is base.jsonl.");
    let digest = read_jsonl(&tuned)[0]["made_from"]["adapter_identity"].take();
    let row = page.section("models").row("adapter");
    assert_eq!(row[1..], [&digest.as_str().unwrap()[..12], "none"]);
    let legend = page.parts("<ul class=\"legend\"", "</ul>")[0].text();
    assert_mentions(&legend, "A: tuned.jsonl");
    assert_mentions(&legend, "B: base.jsonl");
}

#[test]
fn two_calibrations_of_the_same_reads_are_told_apart_and_the_better_one_is_named() {
    let scratch = Scratch::new();
    let reads = fixture("reads.jsonl");
    let report = scratch.path("page.html");
    // The reads were simulated with the first temperatures. The others are far too low.
    for (causal, verdict) in [
        (json!({"choice": 2, "noul": 0.6, "score": 1}), "A is better"),
        (
            json!({"choice": 0.2, "noul": 0.1, "score": 0.2}),
            "B is better",
        ),
    ] {
        let calibration = write_calibration(&scratch, "new.json", causal);
        let mut command = fulmen(&["eval", "--reads", &reads, "--against", &reads]);
        let text = printed(command.args(["--calibration", &calibration, "--report", &report]));
        assert_mentions(printed_row(&text, "nll")[3], verdict);
        let page = Page::open(&report);
        for phrase in [
            "A is reads.jsonl with new.json, and B is reads.jsonl.",
            "They differ in: calibration.",
            &format!("{verdict} in NLL"),
        ] {
            assert_mentions(&page.text(), phrase);
        }
        assert_eq!(page.section("comparison").row("NLL")[1], verdict);
        assert_eq!(
            page.section("comparison").row("Accuracy")[1],
            "within noise"
        );
    }
}

#[test]
fn a_type_whose_questions_were_all_refused_has_no_scores_of_probabilities() {
    let scratch = Scratch::new();
    let reads = write_edited_reads(&scratch, |_, mut read| {
        if read["type"] == "noul" {
            read["flaw"] = json!("refused");
        }
        Some(read)
    });
    let report = scratch.path("page.html");
    run(&["eval", "--reads", &reads, "--report", &report]);
    let row = Page::open(&report).section("scores").row("yes/no");
    assert_eq!(row[1..3], ["100", "0.000"]);
    assert_eq!(row[4..], ["none"; 3]);
}

/// Asserts that a page defines each score that it mentions, and explains each chart and its lines.
#[track_caller]
fn assert_explains_itself(path: &str) {
    let page = Page::open(path);
    let terms = Vec::from_iter(page.parts("<dt", "</dt>").iter().map(Page::text));
    assert!(terms.contains(&"NLL".to_owned()), "{terms:?}");
    for score in ["Brier", "ECE", "Commonest"] {
        let is_mentioned = page.text().contains(score);
        assert_eq!(is_mentioned, terms.contains(&score.to_owned()), "{score}");
    }
    let figures = page.parts("<figure", "</figure>");
    assert!(!figures.is_empty());
    for figure in figures {
        let legend = Vec::from_iter(figure.parts("<li class", "</li>").iter().map(Page::text));
        assert_eq!(legend.len(), figure.0.matches("<polyline").count());
        assert!(!legend.contains(&String::new()), "{legend:?}");
        let explanation = figure.parts("<p class", "</p>")[0].text();
        assert!(explanation.ends_with('.'), "{explanation}");
    }
}

#[test]
fn every_score_and_every_line_is_explained() {
    let scratch = Scratch::new();
    let reads = fixture("reads.jsonl");
    let report = scratch.path("page.html");
    for arguments in [
        &["calibrate", "--policy", "board", "--automate", "0.7"][..],
        &["eval"],
        &["eval", "--against", &reads],
    ] {
        json_output(fulmen(arguments).args(["--reads", &reads, "--report", &report]));
        assert_explains_itself(&report);
    }
}

#[test]
fn every_report_of_a_model_repeats_the_warnings_of_its_training() {
    let scratch = Scratch::new();
    scratch.copy("llama", "model");
    // The rate is far too high, and the validation rows are among the training rows.
    scratch.write("train.jsonl", learnable_rows(0..8));
    scratch.write("held-out.jsonl", learnable_rows(8..48));
    let recipe = "model = 'model'\n\
                  data = {train = 'train.jsonl', validation = 'train.jsonl', \
                  calibration = 'held-out.jsonl'}\n\
                  train = {method = 'label-rows', learning_rate = 10, epochs = 1}\n\
                  calibrate = {per_question = true}\n\
                  export = {to = ['F32'], self_check = false}";
    scratch.write("recipe.toml", recipe);
    let notices_of = |line: &str| {
        let mut command = fulmen(&Vec::from_iter(line.split(' ')));
        result_of(command.current_dir(scratch.path("")), "").1
    };
    let notices = notices_of("run recipe.toml --out run");
    let warnings = [
        "8 of the validation questions are trained on",
        "the validation NLL is",
    ];
    for warning in warnings {
        assert_mentions(&notices, warning);
    }
    assert_explains_itself(&scratch.path("run/adapter/training.html"));

    // The second run does not train, and writes its report again.
    fs::remove_file(scratch.path("run/calibration.html")).unwrap();
    assert_mentions(
        &notices_of("run recipe.toml --out run"),
        "adapter is up to date",
    );
    notices_of("read --model run/release --data held-out.jsonl --out reads.jsonl");
    notices_of("eval --reads reads.jsonl --report release.html");
    notices_of("eval --model model --data held-out.jsonl --against reads.jsonl --report both.html");
    for (page, heading) in [
        ("run/adapter/training.html", "Warnings"),
        ("run/calibration.html", "this model's training"),
        ("release.html", "this model's training"),
        ("both.html", "B's training"),
    ] {
        let boxes = Page::open(&scratch.path(page)).parts("<section class", "</section>");
        let text = boxes.last().unwrap_or_else(|| panic!("{page}")).text();
        for phrase in [heading].into_iter().chain(warnings) {
            assert_mentions(&text, phrase);
        }
    }
}
