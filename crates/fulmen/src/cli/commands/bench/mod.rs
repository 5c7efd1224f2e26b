//! `fulmen bench`: times a model on generated requests, alone or against another server.
//!
//! A workload is a pattern of requests, such as one question about a long record. A round is one
//! timed repetition of a workload.

mod stats;
mod tables;
mod timing;
mod workloads;

use std::net::TcpListener;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use fulmen_client::Endpoint;
use fulmen_decision::AttentionMode;
use fulmen_engine::{Decider, arithmetic_of};
use fulmen_formats::{Arithmetic, text};
use fulmen_kernels::{GemmFlops, measure_peak_flops};
use fulmen_loader::{ModelFiles, Progress};
use serde_json::json;

use crate::cli::model_args::InferenceArgs;
use crate::cli::output::{CommandReport, OutputFormat};
use crate::cli::profile_args::parse_attention_mode;
use crate::cli::server_args::{DEFAULT_CACHE_BYTES, ServerArgs};
use stats::WorkloadStats;
use timing::BenchServers;
use workloads::{RequestGenerator, RoundRequests, Workload};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(50);
const GIGA: f64 = 1e9;

#[derive(clap::Args)]
pub struct BenchCommand {
    /// Another server with a /v1/systemone route, to time in alternation with Fulmen
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The endpoint's bearer token
    #[arg(
        long,
        value_name = "KEY",
        env = "FULMEN_ENDPOINT_KEY",
        hide_env_values = true
    )]
    endpoint_key: Option<String>,
    /// The workloads to time [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// The attention modes to time: one-way, two-way, or both with a comma [default: all that the
    /// model supports; one-way with --endpoint]
    #[arg(long, value_name = "MODES", value_delimiter = ',', value_parser = parse_attention_mode)]
    modes: Vec<AttentionMode>,
    /// How many times each workload is timed in each mode
    #[arg(long, default_value = "7")]
    rounds: NonZeroU16,
    /// The length of the records, except in the long-record and known-record workloads
    #[arg(long, value_name = "TOKENS", default_value = "300")]
    record_tokens: NonZeroU32,
    /// The seed of the generated records. An endpoint that has been timed with the same seed may
    /// still have those records in its cache
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    inference: InferenceArgs,
}

/// All the requests of a benchmark. They are generated before any timing starts.
struct BenchRequests {
    warm_up_body: String,
    cases: Vec<BenchCase>,
}

/// The rounds of one workload in one attention mode.
struct BenchCase {
    workload: Workload,
    mode: AttentionMode,
    rounds: Vec<RoundRequests>,
}

impl BenchCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let endpoint = match &self.endpoint {
            Some(url) => Some(connect(url, self.endpoint_key.clone())?),
            None => None,
        };
        let model_files = self.inference.open()?;
        let converted = self.inference.quantize(&model_files)?;
        let mut devices = self.inference.open_devices()?;
        // Individual ops can only be timed if the CPU backend is the only device.
        let op_timing = match devices.all.as_mut_slice() {
            [only_device] => only_device.start_timing(),
            _ => None,
        };
        let placement =
            devices.place_for_server(&model_files, converted.as_ref(), &[], DEFAULT_CACHE_BYTES)?;
        let context = placement.context.unwrap_or(model_files.serving.context);
        let requests = self.generate_requests(&model_files, context)?;

        let model_name = model_files.serving.name.clone();
        let kernels = placement.first_replica().backend_name();
        let arithmetic = arithmetic_of(&model_files, converted.as_ref(), placement.first_replica());
        // The CPU's peak matmul throughput, with which the measured speed is compared.
        let peak = op_timing.as_ref().map(|(isa, _)| measure_peak_flops(*isa));
        let op_timers = op_timing.map(|(_, timers)| timers);
        let load = move || {
            let decider = Decider::new(model_files, converted, &placement);
            placement.reserve_memory();
            decider
        };
        let servers = BenchServers {
            fulmen: start_server(load)?,
            op_timers: op_timers.as_deref(),
            endpoint,
        };
        servers.warm_up(&requests.warm_up_body)?;
        let results = time_cases(&servers, &requests.cases, peak)?;
        output.show_report(&build_report(
            &model_name,
            kernels,
            arithmetic,
            &results,
            peak,
        ))
    }

    /// Returns the modes of `--modes`, or else the default ones.
    fn attention_modes(&self, model_files: &ModelFiles) -> Vec<AttentionMode> {
        if !self.modes.is_empty() {
            self.modes.clone()
        } else if model_files.serving.reads_two_way && self.endpoint.is_none() {
            vec![AttentionMode::Causal, AttentionMode::Bidirectional]
        } else {
            vec![AttentionMode::Causal]
        }
    }

    fn generate_requests(&self, model_files: &ModelFiles, context: usize) -> Result<BenchRequests> {
        let modes = self.attention_modes(model_files);
        let workloads = if self.workloads.is_empty() {
            Workload::value_variants()
        } else {
            &self.workloads
        };
        let record_tokens = self.record_tokens.get() as usize;
        ensure!(
            record_tokens < context,
            "--record-tokens must be under the model's context of {context}"
        );

        let tokenizer = model_files.prompter.tokenizer();
        let mut generator = RequestGenerator::new(self.seed, tokenizer, record_tokens, context);
        let mut warm_up_round = generator.next_round(Workload::OneQuestion, modes[0])?;
        let mut cases = Vec::new();
        for &mode in &modes {
            for &workload in workloads {
                let rounds = (0..self.rounds.get())
                    .map(|_| generator.next_round(workload, mode))
                    .collect::<Result<Vec<_>>>()?;
                cases.push(BenchCase {
                    workload,
                    mode,
                    rounds,
                });
            }
        }
        Ok(BenchRequests {
            warm_up_body: warm_up_round.bodies.remove(0),
            cases,
        })
    }
}

fn connect(url: &str, key: Option<String>) -> Result<Endpoint> {
    let options = fulmen_client::EndpointOptions {
        key,
        // Each generated request names its model itself.
        model: String::new(),
        concurrency: 1,
        retries: 0,
        timeout: REQUEST_TIMEOUT,
    };
    Ok(Endpoint::new(url, options)?)
}

/// Starts Fulmen's server on a loopback port, and waits until it is ready. Timing through HTTP
/// keeps the comparison fair: both servers then pay for HTTP, and both batch concurrent requests.
fn start_server(load: impl FnOnce() -> Decider + Send + 'static) -> Result<Endpoint> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = connect(&format!("http://{}", listener.local_addr()?), None)?;
    let (exit_sender, exit_receiver) = mpsc::channel();
    thread::spawn(move || {
        let options = ServerArgs::quiet_options();
        let outcome = fulmen_serve::serve(listener, options, || Ok(vec![load()]));
        _ = exit_sender.send(outcome);
    });
    while !endpoint.is_ready() {
        if let Ok(outcome) = exit_receiver.recv_timeout(READINESS_POLL_INTERVAL) {
            outcome?;
            // Only a signal stops the server without an error.
            bail!("interrupted");
        }
    }
    Ok(endpoint)
}

fn time_cases(
    servers: &BenchServers,
    cases: &[BenchCase],
    peak: Option<GemmFlops>,
) -> Result<Vec<WorkloadStats>> {
    let round_count: usize = cases.iter().map(|case| case.rounds.len()).sum();
    let progress = Progress::steps("timing", round_count);
    let mut results = Vec::new();
    for case in cases {
        let mut timings = Vec::new();
        for round in &case.rounds {
            timings.push(servers.time_round(round)?);
            progress.advance(1);
        }
        results.push(WorkloadStats::new(case.workload, case.mode, &timings, peak));
    }
    Ok(results)
}

fn build_report(
    model_name: &str,
    kernels: &str,
    arithmetic: Arithmetic,
    results: &[WorkloadStats],
    peak: Option<GemmFlops>,
) -> CommandReport {
    let threads = rayon::current_num_threads();
    let peak_memory_bytes = stats::peak_memory_bytes();
    let peak_gflops =
        peak.map(|peak| json!({"f32": peak.float / GIGA, "int16": peak.int16 / GIGA}));
    let json = json!({
        "model": model_name,
        "kernels": kernels,
        "arithmetic": arithmetic,
        "threads": threads,
        "peak_gflops": peak_gflops,
        "peak_memory_bytes": peak_memory_bytes,
        "workloads": results,
    });

    let mut sections = vec![
        format!("{model_name}, on {threads} threads with the {kernels} kernels, in {arithmetic}"),
        tables::speed_table(results),
    ];
    if let Some(op_shares) = tables::op_share_table(results) {
        sections.push(op_shares);
    }
    if let Some(peak) = peak {
        sections.push(format!(
            "Measured peak: {:.0} GFLOP/s in f32, and {:.0} in 16-bit integers.",
            peak.float / GIGA,
            peak.int16 / GIGA
        ));
    }
    if let Some(bytes) = peak_memory_bytes {
        let size = text::size(bytes);
        sections.push(format!("Peak memory, with the mapped weights: {size}."));
    }
    CommandReport { json, sections }
}
