//! `fulmen bench`. Its figures are checked for sense, and never for speed.

use super::*;

/// Runs a short benchmark, and returns a row of results for each workload and attention mode.
fn bench(flags: &[&str]) -> Value {
    let model = fixture("qwen3_5");
    let mut command = fulmen(&["bench", "--model", &model]);
    command.args(["--rounds", "2", "--record-tokens", "100"]);
    let (mut report, _) = result_of(command.args(flags), "");
    report["workloads"].take()
}

#[test]
fn every_workload_is_timed_in_both_attention_modes() {
    let rows = bench(&[]);
    // Five workloads in two attention modes.
    assert_eq!(rows.as_array().unwrap().len(), 10);
    assert_eq!(rows[9]["attention_mode"], "bidirectional");
    assert_eq!(rows[9]["workload"], "many-clients");
    for row in rows.as_array().unwrap() {
        let figure = |key: &str| row[key].as_f64().unwrap();
        for key in ["median_ms", "p95_ms", "tokens_per_second", "share_of_peak"] {
            assert!(figure(key) > 0.0, "{row}");
        }
        // `delta_rule` is the op of Qwen's linear-attention layers.
        assert!(row["op_ms"]["delta_rule"].as_f64().unwrap() > 0.0, "{row}");
        assert!(figure("median_ms") <= figure("p95_ms"), "{row}");
    }
}

#[test]
fn another_server_is_timed_on_records_that_it_has_not_cached() {
    let other = serve("qwen3_5", &[]);
    let rows = bench(&[
        "--workloads",
        "one-question,six-questions",
        "--endpoint",
        &other.url,
    ]);
    assert!(rows[1]["endpoint"]["ratio"].as_f64().unwrap() > 0.0);
    // The other server has a cache entry for each of the five requests (a warm-up, and two rounds
    // of two workloads), so no record was sent twice.
    assert_eq!(other.health()["cache"]["records"], 5);
}
