//! The Prometheus counters, gauges and histograms that `/metrics` reports.

use std::time::Duration;

use fulmen_decision::{Inquiry, Usage};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

type Labels = Vec<(&'static str, String)>;
type LatencyHistograms = Family<Labels, Histogram, fn() -> Histogram>;

/// The stages of a request. Each variant's name in lower case is a value of the `stage` label.
#[derive(Clone, Copy, Debug)]
pub enum RequestStage {
    /// Parsing the body, and rendering and tokenizing the prompts.
    Preparing,
    /// Waiting in the queue for a worker.
    Waiting,
    /// Running the model.
    Reading,
}

/// How much of each bounded thing is in use.
#[derive(Clone, Copy)]
pub struct ServerLoad {
    pub queue_depth: usize,
    pub request_bytes: usize,
    pub connections: usize,
}

/// All the metrics of one server.
pub struct ServerMetrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    request_seconds: LatencyHistograms,
    stage_seconds: LatencyHistograms,
    batch_requests: Histogram,
    batch_tokens: Histogram,
    reads: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    overtakes: Counter,
    queue_depth: Gauge,
    request_bytes: Gauge,
    connections: Gauge,
    ready: Gauge,
}

/// Registers a metric, and returns a handle through which it can be updated.
fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// Returns the name of an enum's variant in lower case.
fn label_value(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

impl ServerMetrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("fulmen");
        // The bucket bounds double from 1 ms to about 9 minutes.
        let latency_histograms = || {
            LatencyHistograms::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 2.0, 20))
            })
        };
        Self {
            requests: register(
                &mut registry,
                "requests",
                "Requests by route, status and cause of failure",
                Family::default(),
            ),
            request_seconds: register(
                &mut registry,
                "request_seconds",
                "From a request's header to its response",
                latency_histograms(),
            ),
            stage_seconds: register(
                &mut registry,
                "stage_seconds",
                "A request's time preparing, waiting and reading",
                latency_histograms(),
            ),
            batch_requests: register(
                &mut registry,
                "batch_requests",
                "Requests in a batch",
                // From 1 to 128 requests.
                Histogram::new(exponential_buckets(1.0, 2.0, 8)),
            ),
            batch_tokens: register(
                &mut registry,
                "batch_tokens",
                "First-read tokens in a batch",
                // From 64 to 131,072 tokens.
                Histogram::new(exponential_buckets(64.0, 2.0, 12)),
            ),
            reads: register(
                &mut registry,
                "reads",
                "Prompts read, by attention mode and pass",
                Family::default(),
            ),
            tokens: register(
                &mut registry,
                "tokens",
                "Tokens billed and processed",
                Family::default(),
            ),
            queue_depth: register(
                &mut registry,
                "queue_depth",
                "Requests being prepared, waiting or running",
                Gauge::default(),
            ),
            overtakes: register(
                &mut registry,
                "overtakes",
                "Requests for which a larger one paused",
                Counter::default(),
            ),
            request_bytes: register(
                &mut registry,
                "request_bytes",
                "Memory that bodies, prompts and unsent responses take",
                Gauge::default(),
            ),
            connections: register(
                &mut registry,
                "connections",
                "Open connections",
                Gauge::default(),
            ),
            ready: register(
                &mut registry,
                "ready",
                "1 once the models are warm and checked",
                Gauge::default(),
            ),
            registry,
        }
    }

    /// Records a finished request. `cause` is the code of its error, or `none`.
    pub fn record_request(&self, route: &str, status: u16, cause: &str, elapsed: Duration) {
        self.requests
            .get_or_create(&vec![
                ("route", route.into()),
                ("status", status.to_string()),
                ("cause", cause.into()),
            ])
            .inc();
        self.request_seconds
            .get_or_create(&vec![("route", route.into())])
            .observe(elapsed.as_secs_f64());
    }

    /// Records how long a request spent in one stage.
    pub fn record_stage(&self, stage: RequestStage, elapsed: Duration) {
        self.stage_seconds
            .get_or_create(&vec![("stage", label_value(stage))])
            .observe(elapsed.as_secs_f64());
    }

    /// Records the size of a batch that a worker is about to run.
    pub fn record_batch(&self, requests: usize, tokens: usize) {
        self.batch_requests.observe(requests as f64);
        self.batch_tokens.observe(tokens as f64);
    }

    /// Records that a batch pauses for this many smaller requests.
    pub fn record_overtaking(&self, requests: usize) {
        self.overtakes.inc_by(requests as u64);
    }

    /// Counts the prompts and the tokens of a request that was answered.
    ///
    /// The `pass` label says whether a prompt was a question's first read, or which kind of second
    /// read. `billed` tokens are the response's `usage.input_tokens`: the first prompts, with their
    /// shared prefix counted once. `processed` tokens are those of every read.
    pub fn record_answer(&self, inquiry: &Inquiry, usage: &Usage) {
        for reading in &inquiry.reads {
            self.reads
                .get_or_create(&vec![
                    ("mode", label_value(inquiry.attention_mode)),
                    ("pass", label_value(reading.kind)),
                ])
                .inc();
        }
        for (kind, count) in [
            ("billed", usage.input_tokens),
            ("processed", usage.processed_input_tokens),
        ] {
            self.tokens
                .get_or_create(&vec![("kind", kind.into())])
                .inc_by(count as u64);
        }
    }

    /// Updates the gauges, and returns all metrics in the OpenMetrics text format.
    pub fn encode(&self, load: ServerLoad, is_ready: bool) -> String {
        self.queue_depth.set(load.queue_depth as i64);
        self.request_bytes.set(load.request_bytes as i64);
        self.connections.set(load.connections as i64);
        self.ready.set(is_ready.into());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a String cannot fail");
        text
    }
}
