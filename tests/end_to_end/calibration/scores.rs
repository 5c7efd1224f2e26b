//! `eval` against scikit-learn, scipy and NumPy, and the HTML and CSV reports.

use super::*;

/// What the Python libraries computed for the fixture's reads.
fn python_reference() -> Value {
    read_json(&fixture("calibration/reference.json"))
}

fn fixture_scores() -> Value {
    run(&["eval", "--reads", &fixture("reads.jsonl")])
}

#[test]
fn scores_by_option_count_match_scikit_learn() {
    let scores = fixture_scores();
    let reference = python_reference();
    for (option_count, want) in reference["by_option_count"].as_object().unwrap() {
        let got = &scores["by_option_count"][option_count];
        for metric in ["count", "accuracy", "nll", "brier"] {
            let case = format!("{metric} of {option_count} options");
            assert_number_close(&got[metric], &want[metric], 1e-9, &case);
        }
    }
}

#[test]
fn the_ece_and_its_reliability_bins_match_scikit_learn() {
    let scores = fixture_scores();
    let want = python_reference();
    assert_number_close(&scores["overall"]["ece"], &want["ece"], 1e-9, "ECE");
    for (index, key) in ["accuracy", "confidence"].into_iter().enumerate() {
        let got = numbers(&column(&scores["reliability"]["overall"], key));
        assert_close(&got, &numbers(&want["reliability"][index]), 1e-9, key);
    }
}

#[test]
fn the_confusion_matrix_matches_scikit_learn() {
    let scores = fixture_scores();
    let levels = ["0", "1", "2", "3", "4"];
    // The report leaves out the cells whose count is zero.
    let matrix = levels.map(|gold| {
        levels.map(|answer| {
            scores["confusion"]["score"][gold][answer]
                .as_u64()
                .unwrap_or(0)
        })
    });
    assert_eq!(json!(matrix), python_reference()["confusion"]);
}

#[test]
fn the_leaderboard_estimates_match_its_formulas_in_numpy() {
    let scratch = Scratch::new();
    // `board` in the result is the estimate of the JevBench leaderboard's scores. Those weight each
    // question by its tier, which is one of four levels of difficulty.
    let reads = write_edited_reads(&scratch, |index, mut read| {
        read["tier"] = json!(["easy", "standard", "judge", "hard"][index % 4]);
        Some(read)
    });
    let reference = python_reference();
    for (index, floor) in [0.0, 0.801].into_iter().enumerate() {
        let causal = json!({"choice": 1, "noul": 1, "score": 1, "noul_floor": floor});
        let calibration = write_calibration(&scratch, "c.json", causal);
        let scores = run(&["eval", "--reads", &reads, "--calibration", &calibration]);
        for (key, want) in reference["board"][index].as_object().unwrap() {
            assert_number_close(&scores["board"][key], want, 1e-9, key);
        }
    }
}

/// The command that compares the fixture's reads with `other_reads`.
fn compare_with(other_reads: &str) -> Command {
    let mut command = fulmen(&["eval", "--reads", &fixture("reads.jsonl")]);
    command.args(["--against", other_reads]);
    command
}

#[test]
fn a_comparison_pairs_by_id_and_matches_scipy() {
    let scratch = Scratch::new();
    let doubled = json!({"choice": 2, "noul": 2, "score": 2});
    let doubled = write_calibration(&scratch, "c.json", doubled);
    let mut lines = read_jsonl(&fixture("reads.jsonl"));
    lines[1..].reverse();
    let backwards = scratch.write("backwards.jsonl", to_jsonl(lines));
    let result = json_output(compare_with(&backwards).args(["--calibration", &doubled]));

    let comparison = &result["against"];
    let got = &comparison["overall"]["nll"];
    let want = &python_reference()["paired_nll"];
    assert_number_close(&got["difference"], &want["difference"], 1e-9, "difference");
    // The tolerance is wide because the two bootstraps draw different rows.
    assert_close(
        &numbers(&got["interval"]),
        &numbers(&want["interval"]),
        0.008,
        "interval",
    );
    assert_eq!(comparison["same_answers"], 1.0);
    assert_eq!(comparison["overall"]["accuracy"]["within_noise"], true);
}

#[test]
fn a_comparison_counts_the_unpaired_reads_on_each_side() {
    let scratch = Scratch::new();
    let half = write_first_reads(&scratch, 150);
    let result = json_output(&mut compare_with(&half));
    assert_eq!(result["against"]["unpaired"], json!([150, 0]));
}

#[test]
fn a_comparison_with_other_gold_answers_is_refused() {
    let scratch = Scratch::new();
    let relabelled = write_edited_reads(&scratch, |_, mut read| {
        read["gold"] = json!(0);
        Some(read)
    });
    assert_fails(&mut compare_with(&relabelled), &["another right answer"]);
}

/// Writes reads whose header, options and families contain HTML and spreadsheet formulas.
fn write_reads_with_markup(scratch: &Scratch) -> String {
    let reads = write_edited_reads(scratch, |_, mut read| {
        if read["type"] == "choice" {
            read["options"][0] = json!("<script>x</script>");
            read["options"][1] = json!("=1+1");
            read["family"] = json!("@<img src=x>");
        }
        read["family"] = json!(read["family"].as_str().unwrap_or("plain"));
        Some(read)
    });
    let text = fs::read_to_string(reads).unwrap();
    // "simulated" is the model's name in the fixture's header.
    scratch.write("reads.jsonl", text.replace("simulated", "</title><script>"))
}

/// Checks that a page has each of `phrases`, and no active markup, URL or non-finite number.
#[track_caller]
fn assert_page_is_inert_and_shows(page: &str, phrases: &[&str]) {
    let html = fs::read_to_string(page).unwrap();
    for phrase in phrases {
        assert!(html.contains(phrase), "the page lacks {phrase}");
    }
    // This attribute of the page's own `<meta>` tag is not a URL, although it contains "http".
    let html = html.replace("http-equiv", "");
    for forbidden in ["<script", "<img", "http", "NaN", "inf\""] {
        assert!(!html.contains(forbidden), "the page has {forbidden}");
    }
}

#[test]
fn the_calibration_report_escapes_markup_in_names() {
    let scratch = Scratch::new();
    let reads = write_reads_with_markup(&scratch);
    let page = scratch.path("page.html");
    run(&["calibrate", "--reads", &reads, "--report", &page]);
    assert_page_is_inert_and_shows(
        &page,
        &[
            "Reliability",
            "NLL over the temperature",
            "Risk against coverage",
            ">refit<",
            "&lt;script&gt;",
        ],
    );
}

#[test]
fn the_evaluation_report_escapes_markup_and_its_csv_escapes_formulas() {
    let scratch = Scratch::new();
    let reads = write_reads_with_markup(&scratch);
    let page = scratch.path("page.html");
    let table = scratch.path("answers.csv");
    let eval = [
        "eval", "--reads", &reads, "--report", &page, "--csv", &table,
    ];

    json_output(fulmen(&eval).args(["--against", &reads]));
    assert_page_is_inert_and_shows(
        &page,
        &["&lt;script&gt;x&lt;", "&lt;img src=x&gt;", "within noise"],
    );
    run(&eval);
    assert_page_is_inert_and_shows(&page, &["Commonest mistakes"]);

    // A leading apostrophe keeps a spreadsheet from evaluating a cell.
    let csv = fs::read_to_string(&table).unwrap();
    assert_mentions(&csv, ",\"'=1+1\",");
    assert_mentions(&csv, "\"'@<img");
    assert!(!csv.contains("\"="));
    // The table has a header, and a line for each of the 300 reads.
    assert_eq!(csv.lines().count(), 301);
}

#[test]
fn a_report_does_not_replace_its_input() {
    let scratch = Scratch::new();
    let reads = write_reads_with_markup(&scratch);
    assert_fails(
        &mut fulmen(&["eval", "--reads", &reads, "--report", &reads]),
        &["not replaced"],
    );
}
