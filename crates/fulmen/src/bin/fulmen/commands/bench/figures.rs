//! From timed turns to figures and tables.

use std::time::Duration;

use fulmen_decision::AttentionMode;
use fulmen_formats::text;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::Turn;
use super::workloads::Workload;
use crate::output::table;

#[derive(Serialize)]
pub struct Figures {
    workload: Workload,
    attention_mode: AttentionMode,
    #[serde(flatten)]
    latency: Latency,
    /// Of the prompts, with a shared start counted once. Some of them are cached.
    tokens_per_second: f64,
    /// The time that the linear layers would take at the peak, over the whole time.
    share_of_peak: Option<f64>,
    /// For one round.
    op_ms: IndexMap<&'static str, f64>,
    endpoint: Option<Other>,
}

#[derive(Serialize)]
struct Latency {
    median_ms: f64,
    p95_ms: f64,
}

#[derive(Serialize)]
struct Other {
    #[serde(flatten)]
    latency: Latency,
    /// The median over rounds of its time over ours.
    ratio: f64,
    ratio_range: [f64; 2],
}

/// Between the two nearest ranks.
fn percentiles<const N: usize>(values: impl Iterator<Item = f64>, shares: [f64; N]) -> [f64; N] {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    shares
        .map(|share| share * (sorted.len() - 1) as f64)
        .map(|rank| {
            sorted[rank as usize] * (1.0 - rank.fract())
                + sorted[rank.ceil() as usize] * rank.fract()
        })
}

impl Latency {
    fn of<'a>(turns: impl Iterator<Item = &'a Turn>) -> Self {
        let [median_ms, p95_ms] = percentiles(
            turns
                .flat_map(|turn| &turn.latencies)
                .map(|seconds| 1e3 * seconds),
            [0.5, 0.95],
        );
        Self { median_ms, p95_ms }
    }
}

impl Figures {
    pub(super) fn new(
        workload: Workload,
        asked: AttentionMode,
        rounds: &[(Turn, Option<Turn>)],
        peaks: Option<[f64; 2]>,
    ) -> Self {
        let (own, mut op_ms) = (|| rounds.iter().map(|(own, _)| own), IndexMap::new());
        let (seconds, totals) = (own().map(|turn| turn.seconds).sum::<f64>(), || {
            own().filter_map(|turn| turn.totals.as_ref())
        });
        for turn in own() {
            let Some(by_op) = turn.totals.as_ref().map(|totals| totals.by_op) else {
                continue;
            };
            let rest = Duration::from_secs_f64(turn.seconds)
                .saturating_sub(by_op.iter().map(|(_, time)| time).sum());
            for (op, time) in by_op
                .into_iter()
                .filter(|(_, time)| !time.is_zero())
                .chain([("rest", rest)])
            {
                *op_ms.entry(op).or_default() += 1e3 * time.as_secs_f64() / rounds.len() as f64;
            }
        }
        let pairs = || {
            rounds
                .iter()
                .filter_map(|(own, other)| Some((own, other.as_ref()?)))
        };
        Self {
            workload,
            attention_mode: rounds[0].0.mode.unwrap_or(asked),
            latency: Latency::of(own()),
            tokens_per_second: own().map(|turn| turn.tokens).sum::<f64>() / seconds,
            share_of_peak: peaks.map(|peaks| {
                totals()
                    .map(|totals| totals.operations[0] / peaks[0] + totals.operations[1] / peaks[1])
                    .sum::<f64>()
                    / seconds
            }),
            endpoint: pairs().next().map(|_| {
                let [least, ratio, most] = percentiles(
                    pairs().map(|(own, other)| other.seconds / own.seconds),
                    [0.0, 0.5, 1.0],
                );
                Other {
                    latency: Latency::of(pairs().map(|(_, other)| other)),
                    ratio,
                    ratio_range: [least, most],
                }
            }),
            op_ms,
        }
    }

    fn names(&self) -> [String; 2] {
        [
            json!(self.workload).as_str().unwrap_or_default().into(),
            self.attention_mode.to_string(),
        ]
    }
}

/// The most that the process has held, mapped weights included. Only Linux says.
pub fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(
        1024 * status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))?
            .trim_end_matches("kB")
            .trim()
            .parse::<u64>()
            .ok()?,
    )
}

pub fn report(rows: &[Figures], peaks: Option<[f64; 2]>, memory: Option<u64>) -> String {
    let mut header = vec!["workload", "mode", "median", "p95", "tokens/s", "of peak"];
    header.extend(
        rows[0]
            .endpoint
            .iter()
            .flat_map(|_| ["endpoint's median", "p95", "times as fast (range)"]),
    );
    let times =
        |latency: &Latency| [latency.median_ms, latency.p95_ms].map(|ms| format!("{ms:.0} ms"));
    let speeds = rows.iter().map(|row| {
        let rates = [
            format!("{:.0}", row.tokens_per_second),
            row.share_of_peak
                .map_or(String::new(), |share| format!("{:.0}%", 100.0 * share)),
        ];
        let other = row.endpoint.iter().flat_map(
            |Other {
                 latency,
                 ratio,
                 ratio_range: [least, most],
             }| {
                times(latency)
                    .into_iter()
                    .chain([format!("{ratio:.2} ({least:.2} to {most:.2})")])
            },
        );
        row.names()
            .into_iter()
            .chain(times(&row.latency))
            .chain(rates)
            .chain(other)
    });
    let ops = Vec::from_iter(rows[0].op_ms.keys().copied());
    let shares =
        rows.iter().map(|row| {
            let total: f64 = row.op_ms.values().sum();
            row.names().into_iter().chain(ops.iter().map(move |op| {
                format!("{:.1}%", 100.0 * row.op_ms.get(op).unwrap_or(&0.0) / total)
            }))
        });
    let sections = [
        Some(table(&header, speeds)),
        (!ops.is_empty()).then(|| table(&[&["share of the time", ""], &ops[..]].concat(), shares)),
        peaks.map(|[floats, rounded]| {
            format!(
                "Measured peak: {:.0} GFLOP/s in f32, and {:.0} in 16-bit integers.",
                floats / 1e9,
                rounded / 1e9
            )
        }),
        memory.map(|bytes| {
            format!(
                "Peak memory, with the mapped weights: {}.",
                text::size(bytes)
            )
        }),
    ];
    Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
}
