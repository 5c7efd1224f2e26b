//! `fulmen bench`. Its figures are checked for sense, and never for speed.

use super::*;

#[test]
fn every_workload_is_timed_in_both_modes_and_beside_another_server() {
    let model = fixture("qwen3_5");
    let bench = |flags: &[&str]| {
        run(&[
            &[
                "bench",
                "--model",
                &model,
                "--rounds",
                "2",
                "--record-tokens",
                "100",
            ],
            flags,
        ]
        .concat())["workloads"]
            .take()
    };
    let rows = bench(&[]);
    assert_eq!(
        (
            rows.as_array().unwrap().len(),
            &rows[9]["attention_mode"],
            &rows[9]["workload"]
        ),
        (10, &json!("bidirectional"), &json!("many-clients"))
    );
    for row in rows.as_array().unwrap() {
        let figures = numbers(&json!([
            row["median_ms"],
            row["p95_ms"],
            row["tokens_per_second"],
            row["share_of_peak"],
            row["op_ms"]["delta_rule"]
        ]));
        assert!(
            figures.iter().all(|&figure| figure > 0.0) && figures[0] <= figures[1],
            "{row}"
        );
    }

    let other = serve("qwen3_5", &[]);
    let rows = bench(&[
        "--workloads",
        "one-question,six-questions",
        "--endpoint",
        &other.url,
    ]);
    assert!(rows[1]["endpoint"]["ratio"].as_f64().unwrap() > 0.0);
    // It cached every record, so none came twice.
    assert_eq!(other.health()["cache"]["records"], 5);
}
