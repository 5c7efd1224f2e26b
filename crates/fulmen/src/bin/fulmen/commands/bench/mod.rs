mod figures;
mod workloads;

use std::net::TcpListener;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use fulmen_client::Endpoint;
use fulmen_decision::AttentionMode;
use fulmen_engine::{Decider, Progress};
use fulmen_kernels::{Timings, Totals, measure_peaks};
use serde_json::json;

use super::serve::ServerArgs;
use crate::model_args::AnsweringArgs;
use crate::output::Output;
use crate::profile_args::attention_mode;
use figures::Figures;
use workloads::{Round, Source, Workload};

/// A server's idle threads spin for a moment after its last request, and would slow the other.
const SETTLING: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Args {
    /// Another server of /v1/systemone, to time turn about with ours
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
    /// What to time [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// one-way, two-way or both [default: all that the model has; one-way with --endpoint]
    #[arg(long, value_name = "MODES", value_delimiter = ',', value_parser = attention_mode)]
    modes: Vec<AttentionMode>,
    /// How often each is timed
    #[arg(long, default_value = "7")]
    rounds: NonZeroU16,
    /// The length of a record that is not a long one
    #[arg(long, value_name = "TOKENS", default_value = "300")]
    record_tokens: NonZeroU32,
    /// Decides the records. An endpoint that has seen one seed's may still have them cached
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    answering: AnsweringArgs,
}

/// One round on one server.
struct Turn {
    seconds: f64,
    latencies: Vec<f64>,
    tokens: f64,
    /// As the server answered, which may not be as it was asked.
    mode: Option<AttentionMode>,
    totals: Option<Totals>,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let other = self
            .endpoint
            .as_deref()
            .map(|url| connect(url, self.endpoint_key.clone()))
            .transpose()?;
        let (mut package, mut devices) = (
            self.answering.convert(self.answering.open()?)?,
            self.answering.device.open()?,
        );
        let timing = if let [only] = &mut devices.all[..] {
            only.start_timing()
        } else {
            None
        };
        let replicas =
            devices.place(&mut package, ServerArgs::quiet_options().cache_bytes as u64)?;
        let has_two_way = package.policy().reads_two_way && other.is_none();
        let all_modes = Vec::from_iter(
            [AttentionMode::Causal]
                .into_iter()
                .chain(has_two_way.then_some(AttentionMode::Bidirectional)),
        );
        let modes = if self.modes.is_empty() {
            &all_modes
        } else {
            &self.modes
        };
        let workloads = if self.workloads.is_empty() {
            Workload::value_variants()
        } else {
            &self.workloads
        };
        let (tokens, context) = (
            self.record_tokens.get() as usize,
            package.prompter.context(),
        );
        ensure!(
            tokens < context,
            "--record-tokens must be under the model's context of {context}"
        );
        let mut source = Source::new(self.seed, package.prompter.tokenizer(), tokens, context);
        // The first request pays for touching the weights and the buffers.
        let (warm_up, mut cases) = (
            source
                .round(Workload::OneQuestion, modes[0])?
                .bodies
                .remove(0),
            Vec::new(),
        );
        for (&mode, &workload) in modes
            .iter()
            .flat_map(|mode| workloads.iter().map(move |workload| (mode, workload)))
        {
            let rounds = (0..self.rounds.get()).map(|_| source.round(workload, mode));
            cases.push((workload, mode, rounds.collect::<Result<Vec<_>>>()?));
        }
        let (name, kernels) = (package.decision.name.clone(), replicas[0].kernels());
        let (peaks, timings) = timing
            .map(|(isa, timings)| (measure_peaks(isa), timings))
            .unzip();
        let ours = start_server(move || Decider::new(package, &replicas))?;

        ours.answer(&warm_up).and(
            other
                .iter()
                .try_for_each(|other| other.answer(&warm_up).map(drop)),
        )?;
        let (progress, mut rows) = (
            Progress::steps("timing", cases.len() * usize::from(self.rounds.get())),
            Vec::new(),
        );
        for (workload, mode, rounds) in cases {
            let turns = rounds.iter().map(|round| {
                let own = take_turn(&ours, round, timings.as_deref(), other.is_some())?;
                progress.advance(1);
                Ok((
                    own,
                    other
                        .as_ref()
                        .map(|other| take_turn(other, round, None, true))
                        .transpose()?,
                ))
            });
            rows.push(Figures::new(
                workload,
                mode,
                &turns.collect::<Result<Vec<_>>>()?,
                peaks,
            ));
        }
        drop(progress);

        let (threads, memory) = (rayon::current_num_threads(), figures::peak_memory());
        let peak_gflops =
            peaks.map(|[floats, rounded]| json!({"f32": floats / 1e9, "int16": rounded / 1e9}));
        let result = json!({"model": name, "kernels": kernels, "threads": threads, "peak_gflops": peak_gflops, "peak_memory_bytes": memory, "workloads": rows});
        output.show(
            &result,
            format!(
                "{name}, on {threads} threads with the {kernels} kernels\n\n{}",
                figures::report(&rows, peaks, memory)
            ),
        )
    }
}

fn connect(url: &str, key: Option<String>) -> Result<Endpoint> {
    let options = fulmen_client::Options {
        key,
        model: String::new(),
        concurrency: 1,
        retries: 0,
        timeout: Duration::from_secs(3600),
    };
    Ok(Endpoint::new(url, options)?)
}

/// Our own server on a loopback port, so that both sides pay for HTTP and both batch their callers.
fn start_server(load: impl FnOnce() -> Decider + Send + 'static) -> Result<Endpoint> {
    let (listener, (failure, failed)) = (TcpListener::bind("127.0.0.1:0")?, mpsc::channel());
    let endpoint = connect(&format!("http://{}", listener.local_addr()?), None)?;
    thread::spawn(move || {
        failure.send(fulmen_serve::serve(
            listener,
            ServerArgs::quiet_options(),
            || Ok(vec![load()]),
        ))
    });
    while !endpoint.is_ready() {
        if let Ok(outcome) = failed.recv_timeout(Duration::from_millis(50)) {
            return Err(outcome.map_or_else(Into::into, |()| anyhow!("interrupted")));
        }
    }
    Ok(endpoint)
}

fn take_turn(
    server: &Endpoint,
    round: &Round,
    timings: Option<&Timings>,
    settles: bool,
) -> Result<Turn> {
    round
        .earlier
        .iter()
        .try_for_each(|body| server.answer(body).map(drop))?;
    thread::sleep(if settles { SETTLING } else { Duration::ZERO });
    timings.map(Timings::take);
    let started = Instant::now();
    let call = |body: &String| {
        server
            .answer(body)
            .map(|response| (started.elapsed().as_secs_f64(), response))
    };
    let answers = thread::scope(|scope| {
        let callers = Vec::from_iter(round.bodies.iter().map(|body| scope.spawn(|| call(body))));
        callers
            .into_iter()
            .map(|caller| caller.join().expect("a caller does not panic"))
            .collect::<Result<Vec<_>, _>>()
    });
    let (latencies, responses): (Vec<_>, Vec<_>) = answers
        .context("a timed request failed")?
        .into_iter()
        .unzip();
    Ok(Turn {
        seconds: latencies.iter().copied().fold(0.0, f64::max),
        tokens: responses
            .iter()
            .filter_map(|response| {
                response
                    .get("usage")?
                    .get("processed_input_tokens")?
                    .as_f64()
            })
            .sum(),
        mode: responses[0]
            .get("attention_mode")
            .and_then(|mode| AttentionMode::from_name(mode.as_str()?)),
        totals: timings.map(Timings::take),
        latencies,
    })
}
