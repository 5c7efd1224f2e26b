//! The text output of `fulmen bench`.

use serde_json::json;

use crate::cli::commands::bench::stats::{Latency, WorkloadStats};
use crate::cli::output::table;

/// Formats the latency and the throughput of each workload, next to the endpoint's if it was timed.
pub fn speed_table(results: &[WorkloadStats]) -> String {
    let mut header = vec!["workload", "mode", "median", "p95", "tokens/s", "of peak"];
    if results[0].endpoint.is_some() {
        header.extend(["endpoint's median", "p95", "times as fast (range)"]);
    }
    table(&header, results.iter().map(speed_row))
}

fn speed_row(stats: &WorkloadStats) -> Vec<String> {
    let mut cells = name_cells(stats);
    cells.extend(latency_cells(&stats.latency));
    cells.push(format!("{:.0}", stats.tokens_per_second));
    cells.push(match stats.share_of_peak {
        Some(share) => format!("{:.0}%", 100.0 * share),
        None => String::new(),
    });
    if let Some(endpoint) = &stats.endpoint {
        let [lowest, highest] = endpoint.ratio_range;
        cells.extend(latency_cells(&endpoint.latency));
        cells.push(format!(
            "{:.2} ({lowest:.2} to {highest:.2})",
            endpoint.ratio
        ));
    }
    cells
}

/// Formats each op's share of the time in each workload. Returns `None` if ops were not timed.
pub fn op_share_table(results: &[WorkloadStats]) -> Option<String> {
    let ops: Vec<&str> = results[0].op_ms.keys().copied().collect();
    if ops.is_empty() {
        return None;
    }
    let mut rows = Vec::new();
    for stats in results {
        let total_ms: f64 = stats.op_ms.values().sum();
        let mut cells = name_cells(stats);
        for &op in &ops {
            let op_ms = stats.op_ms.get(op).copied().unwrap_or(0.0);
            cells.push(format!("{:.1}%", 100.0 * op_ms / total_ms));
        }
        rows.push(cells);
    }
    let mut header = vec!["share of the time", ""];
    header.extend(ops);
    Some(table(&header, rows))
}

/// Returns the first two cells of a row: the workload's name, and the attention mode.
fn name_cells(stats: &WorkloadStats) -> Vec<String> {
    let workload_name = json!(stats.workload);
    vec![
        workload_name.as_str().unwrap_or_default().to_owned(),
        stats.attention_mode.to_string(),
    ]
}

fn latency_cells(latency: &Latency) -> [String; 2] {
    [
        format!("{:.0} ms", latency.median_ms),
        format!("{:.0} ms", latency.p95_ms),
    ]
}
