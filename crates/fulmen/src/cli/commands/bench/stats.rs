//! Summarizes the timed rounds of a workload. These structs are also the output of `--json`.

use std::time::Duration;

use fulmen_decision::AttentionMode;
use fulmen_kernels::GemmFlops;
use indexmap::IndexMap;
use serde::Serialize;

use crate::cli::commands::bench::timing::{PairedTiming, RoundTiming};
use crate::cli::commands::bench::workloads::Workload;

/// Returns how long the linear layers of a round would have taken at the CPU's peak throughput.
fn ideal_seconds(peak: GemmFlops, round: &RoundTiming) -> Option<f64> {
    let operations = round.op_totals.as_ref()?.operations;
    Some(operations.float / peak.float + operations.int16 / peak.int16)
}

/// The results of one workload in one attention mode.
#[derive(Serialize)]
pub struct WorkloadStats {
    pub workload: Workload,
    pub attention_mode: AttentionMode,
    #[serde(flatten)]
    pub latency: Latency,
    /// Prompt tokens per second. A prefix that several prompts share counts once, and tokens that
    /// come from the cache count too.
    pub tokens_per_second: f64,
    /// The time that the linear layers would take at the CPU's peak, divided by the total time.
    pub share_of_peak: Option<f64>,
    /// The mean time that a round spends in each op. `rest` is the time outside all ops.
    pub op_ms: IndexMap<&'static str, f64>,
    pub endpoint: Option<EndpointStats>,
}

/// The latency of single requests, over all rounds.
#[derive(Serialize)]
pub struct Latency {
    pub median_ms: f64,
    pub p95_ms: f64,
}

/// The results of the server at `--endpoint`, compared with Fulmen's.
#[derive(Serialize)]
pub struct EndpointStats {
    #[serde(flatten)]
    pub latency: Latency,
    /// The endpoint's time divided by Fulmen's time, as the median over the rounds.
    pub ratio: f64,
    /// The lowest and the highest ratio of any round.
    pub ratio_range: [f64; 2],
}

impl WorkloadStats {
    pub fn new(
        workload: Workload,
        requested_mode: AttentionMode,
        rounds: &[PairedTiming],
        peak: Option<GemmFlops>,
    ) -> Self {
        let fulmen_rounds: Vec<&RoundTiming> = rounds.iter().map(|round| &round.fulmen).collect();
        let total_seconds: f64 = fulmen_rounds.iter().map(|round| round.seconds).sum();
        let total_tokens: f64 = fulmen_rounds.iter().map(|round| round.tokens).sum();
        let share_of_peak = peak.map(|peak| {
            let seconds_at_peak: f64 = fulmen_rounds
                .iter()
                .filter_map(|round| ideal_seconds(peak, round))
                .sum();
            seconds_at_peak / total_seconds
        });
        Self {
            workload,
            attention_mode: fulmen_rounds[0].mode.unwrap_or(requested_mode),
            latency: Latency::new(&fulmen_rounds),
            tokens_per_second: total_tokens / total_seconds,
            share_of_peak,
            op_ms: mean_ms_by_op(&fulmen_rounds),
            endpoint: EndpointStats::new(rounds),
        }
    }
}

impl Latency {
    fn new(rounds: &[&RoundTiming]) -> Self {
        let mut milliseconds: Vec<f64> = rounds
            .iter()
            .flat_map(|round| &round.latencies)
            .map(|seconds| 1e3 * seconds)
            .collect();
        milliseconds.sort_by(f64::total_cmp);
        Self {
            median_ms: quantile(&milliseconds, 0.5),
            p95_ms: quantile(&milliseconds, 0.95),
        }
    }
}

impl EndpointStats {
    /// Returns `None` if no endpoint was timed.
    fn new(rounds: &[PairedTiming]) -> Option<Self> {
        let mut endpoint_rounds = Vec::new();
        let mut ratios = Vec::new();
        for round in rounds {
            let endpoint = round.endpoint.as_ref()?;
            endpoint_rounds.push(endpoint);
            ratios.push(endpoint.seconds / round.fulmen.seconds);
        }
        ratios.sort_by(f64::total_cmp);
        Some(Self {
            latency: Latency::new(&endpoint_rounds),
            ratio: quantile(&ratios, 0.5),
            ratio_range: [quantile(&ratios, 0.0), quantile(&ratios, 1.0)],
        })
    }
}

/// Averages the time in each op over the rounds. Ops that never ran are left out.
fn mean_ms_by_op(rounds: &[&RoundTiming]) -> IndexMap<&'static str, f64> {
    let share_of_mean = |time: Duration| 1e3 * time.as_secs_f64() / rounds.len() as f64;
    let mut mean_ms: IndexMap<&'static str, f64> = IndexMap::new();
    for round in rounds {
        let Some(totals) = &round.op_totals else {
            continue;
        };
        let mut time_outside_ops = Duration::from_secs_f64(round.seconds);
        for (op, time) in totals.by_op {
            time_outside_ops = time_outside_ops.saturating_sub(time);
            if !time.is_zero() {
                *mean_ms.entry(op).or_default() += share_of_mean(time);
            }
        }
        *mean_ms.entry("rest").or_default() += share_of_mean(time_outside_ops);
    }
    mean_ms
}

/// Returns a quantile of sorted values, interpolated linearly between the two nearest ranks.
fn quantile(sorted: &[f64], fraction: f64) -> f64 {
    let rank = fraction * (sorted.len() - 1) as f64;
    let below = sorted[rank as usize];
    let above = sorted[rank.ceil() as usize];
    below * (1.0 - rank.fract()) + above * rank.fract()
}

/// Returns the process's peak resident memory in bytes, including the memory-mapped weights. Only
/// Linux reports it.
pub fn peak_memory_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: u64 = value.trim_end_matches("kB").trim().parse().ok()?;
    Some(1024 * kibibytes)
}
