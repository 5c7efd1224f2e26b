//! Sends one round of requests to a server, and measures how long the server takes.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fulmen_client::Endpoint;
use fulmen_decision::AttentionMode;
use fulmen_decision::json::Json;
use fulmen_kernels::{OpTimings, TimingTotals};

use crate::cli::commands::bench::workloads::RoundRequests;

/// A server's idle threads spin for a moment after its last request, and would slow down the other
/// server. When two servers are timed, each round starts after this pause.
const PAUSE_BETWEEN_SERVERS: Duration = Duration::from_millis(300);

/// The measurements of one round on one server.
pub struct RoundTiming {
    /// The time until the last response arrived.
    pub seconds: f64,
    /// The time until each response arrived, in seconds.
    pub latencies: Vec<f64>,
    /// The prompt tokens that the server says it processed.
    pub tokens: f64,
    /// The attention mode that the server used, which may differ from the requested one.
    pub mode: Option<AttentionMode>,
    /// The time spent in each op. Only Fulmen's CPU backend measures this.
    pub op_totals: Option<TimingTotals>,
}

/// The measurements of the same round on Fulmen, and on the server at `--endpoint`.
pub struct PairedTiming {
    pub fulmen: RoundTiming,
    pub endpoint: Option<RoundTiming>,
}

/// The servers that are being timed.
pub struct BenchServers<'a> {
    pub fulmen: Endpoint,
    /// The timers in the ops of Fulmen's backend, if it has any.
    pub op_timers: Option<&'a OpTimings>,
    pub endpoint: Option<Endpoint>,
}

impl BenchServers<'_> {
    /// Sends an untimed request to each server, because the first request pays for paging in the
    /// weights and allocating the buffers.
    pub fn warm_up(&self, body: &str) -> Result<()> {
        self.fulmen.answer(body)?;
        if let Some(endpoint) = &self.endpoint {
            endpoint.answer(body)?;
        }
        Ok(())
    }

    /// Times a round on Fulmen, and then on the endpoint.
    pub fn time_round(&self, round: &RoundRequests) -> Result<PairedTiming> {
        let fulmen = self.time_on_server(&self.fulmen, round, self.op_timers)?;
        let endpoint = match &self.endpoint {
            Some(endpoint) => Some(self.time_on_server(endpoint, round, None)?),
            None => None,
        };
        Ok(PairedTiming { fulmen, endpoint })
    }

    fn time_on_server(
        &self,
        server: &Endpoint,
        round: &RoundRequests,
        op_timers: Option<&OpTimings>,
    ) -> Result<RoundTiming> {
        if let Some(body) = &round.priming_body {
            server.answer(body)?;
        }
        if self.endpoint.is_some() {
            thread::sleep(PAUSE_BETWEEN_SERVERS);
        }
        if let Some(timers) = op_timers {
            // Taking the totals resets the timers, which discards the time of untimed requests.
            timers.take();
        }

        let responses =
            send_concurrently(server, &round.bodies).context("a timed request failed")?;
        let latencies: Vec<f64> = responses.iter().map(|response| response.seconds).collect();
        Ok(RoundTiming {
            seconds: latencies.iter().copied().fold(0.0, f64::max),
            latencies,
            tokens: responses
                .iter()
                .filter_map(TimedResponse::processed_tokens)
                .sum(),
            mode: responses[0].attention_mode(),
            op_totals: op_timers.map(OpTimings::take),
        })
    }
}

struct TimedResponse {
    /// The time from the start of the round until this response arrived.
    seconds: f64,
    body: Json,
}

impl TimedResponse {
    fn processed_tokens(&self) -> Option<f64> {
        self.body
            .get("usage")?
            .get("processed_input_tokens")?
            .as_f64()
    }

    fn attention_mode(&self) -> Option<AttentionMode> {
        AttentionMode::from_name(self.body.get("attention_mode")?.as_str()?)
    }
}

/// Sends each request from a thread of its own, and waits for all the responses.
fn send_concurrently(server: &Endpoint, bodies: &[String]) -> Result<Vec<TimedResponse>> {
    let started = Instant::now();
    let send = |request: &str| -> Result<TimedResponse> {
        let body = server.answer(request)?;
        let seconds = started.elapsed().as_secs_f64();
        Ok(TimedResponse { seconds, body })
    };
    thread::scope(|scope| {
        let mut clients = Vec::new();
        for request in bodies {
            clients.push(scope.spawn(move || send(request)));
        }
        clients
            .into_iter()
            .map(|client| client.join().expect("a client does not panic"))
            .collect()
    })
}
