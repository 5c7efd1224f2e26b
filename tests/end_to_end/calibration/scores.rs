//! `eval` against scikit-learn, scipy and NumPy, and the pages and tables that are written.

use super::*;

#[test]
fn slices_bins_and_confusion_match_scikit_learn() {
    let (got, want) = (
        run(&["eval", "--reads", &fixture("reads.jsonl")]),
        read_json(&fixture("calibration/reference.json")),
    );
    for (count, scores) in want["by_option_count"].as_object().unwrap() {
        let values = |scores: &Value| {
            ["count", "accuracy", "nll", "brier"].map(|key| scores[key].as_f64().unwrap())
        };
        assert_close(
            &values(&got["by_option_count"][count]),
            &values(scores),
            1e-9,
            count,
        );
    }
    assert_close(
        &numbers(&json!([got["overall"]["ece"]])),
        &numbers(&json!([want["ece"]])),
        1e-9,
        "ECE",
    );
    for (at, key) in ["accuracy", "confidence"].into_iter().enumerate() {
        assert_close(
            &numbers(&column(&got["reliability"]["overall"], key)),
            &numbers(&want["reliability"][at]),
            1e-9,
            key,
        );
    }
    let cell = |gold: usize, answer: usize| {
        got["confusion"]["score"][gold.to_string()][answer.to_string()]
            .as_u64()
            .unwrap_or(0)
    };
    assert_eq!(
        json!([0, 1, 2, 3, 4].map(|gold| [0, 1, 2, 3, 4].map(|answer| cell(gold, answer)))),
        want["confusion"]
    );
}

#[test]
fn the_boards_estimates_match_its_formulas_in_numpy() {
    let scratch = Scratch::new();
    let reads = changed_reads(&scratch, |index, mut read| {
        read["tier"] = json!(["easy", "standard", "judge", "hard"][index % 4]);
        Some(read)
    });
    for (at, floor) in [0.0, 0.801].into_iter().enumerate() {
        let calibration = calibration_file(
            &scratch,
            "c.json",
            json!({"choice": 1, "noul": 1, "score": 1, "noul_floor": floor}),
        );
        let got = run(&["eval", "--reads", &reads, "--calibration", &calibration])["board"].take();
        for (key, want) in read_json(&fixture("calibration/reference.json"))["board"][at]
            .as_object()
            .unwrap()
        {
            assert_close(
                &[got[key].as_f64().unwrap()],
                &[want.as_f64().unwrap()],
                1e-9,
                key,
            );
        }
    }
}

#[test]
fn a_comparison_pairs_by_id_and_matches_scipy() {
    let (scratch, reads) = (Scratch::new(), fixture("reads.jsonl"));
    let doubled = calibration_file(
        &scratch,
        "c.json",
        json!({"choice": 2, "noul": 2, "score": 2}),
    );
    let mut backwards = lines_of(&reads);
    backwards[1..].reverse();
    let backwards = scratch.write("backwards.jsonl", jsonl(backwards));
    let got = run(&[
        "eval",
        "--reads",
        &reads,
        "--calibration",
        &doubled,
        "--against",
        &backwards,
    ])["against"]
        .take();
    let (nll, want) = (
        &got["overall"]["nll"],
        &read_json(&fixture("calibration/reference.json"))["paired_nll"],
    );
    assert_close(
        &[nll["difference"].as_f64().unwrap()],
        &[want["difference"].as_f64().unwrap()],
        1e-9,
        "difference",
    );
    // The two bootstraps draw different rows.
    assert_close(
        &numbers(&nll["interval"]),
        &numbers(&want["interval"]),
        0.008,
        "interval",
    );
    assert!(got["same_answers"] == 1.0 && got["overall"]["accuracy"]["within_noise"] == true);

    let half = changed_reads(&scratch, |index, read| (index < 150).then_some(read));
    assert_eq!(
        run(&["eval", "--reads", &reads, "--against", &half])["against"]["unpaired"],
        json!([150, 0])
    );
    let relabelled = changed_reads(&scratch, |_, mut read| {
        read["gold"] = json!(0);
        Some(read)
    });
    assert_fails(
        &mut fulmen(&["eval", "--reads", &reads, "--against", &relabelled]),
        &["another right answer"],
    );
}

#[test]
fn names_stay_text_in_pages_and_in_csv() {
    let scratch = Scratch::new();
    let reads = changed_reads(&scratch, |_, mut read| {
        if read["type"] == "choice" {
            (read["options"][0], read["options"][1], read["family"]) = (
                json!("<script>x</script>"),
                json!("=1+1"),
                json!("@<img src=x>"),
            );
        }
        read["family"] = json!(read["family"].as_str().unwrap_or("plain"));
        Some(read)
    });
    scratch.write(
        "reads.jsonl",
        fs::read_to_string(&reads)
            .unwrap()
            .replace("simulated", "</title><script>"),
    );
    let (page, table) = (scratch.path("page.html"), scratch.path("answers.csv"));
    for (command, texts) in [
        (
            &["calibrate"][..],
            &[
                "Reliability",
                "NLL over the temperature",
                "Risk against coverage",
                "Refit",
                "&lt;script&gt;",
            ][..],
        ),
        (
            &["eval", "--csv", &table, "--against", &reads],
            &["&lt;script&gt;x&lt;", "&lt;img src=x&gt;", "within noise"],
        ),
        (&["eval", "--csv", &table], &["Commonest mistakes"]),
    ] {
        run(&[command, &["--reads", &reads, "--report", &page]].concat());
        let html = fs::read_to_string(&page).unwrap();
        assert_eq!(texts.iter().find(|text| !html.contains(**text)), None);
        assert_eq!(
            ["<script", "<img", "http", "NaN", "inf\""]
                .into_iter()
                .find(|text| html.replace("http-equiv", "").contains(text)),
            None
        );
    }
    let text = fs::read_to_string(&table).unwrap();
    assert!(
        text.contains(",\"'=1+1\",")
            && text.contains("\"'@<img")
            && !text.contains("\"=")
            && text.lines().count() == 301
    );
    assert_fails(
        &mut fulmen(&["eval", "--reads", &reads, "--report", &reads]),
        &["not replaced"],
    );
}
