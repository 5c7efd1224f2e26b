//! What `/metrics` reports.

use std::time::Duration;

use fulmen_decision::{Inquiry, Usage};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

type Labels = Vec<(&'static str, String)>;
type Timings = Family<Labels, Histogram, fn() -> Histogram>;

#[derive(Clone, Copy, Debug)]
pub enum Stage {
    Preparing,
    Waiting,
    Reading,
}

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    request_seconds: Timings,
    stage_seconds: Timings,
    batch_requests: Histogram,
    batch_tokens: Histogram,
    reads: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    queue_depth: Gauge,
    ready: Gauge,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn name(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("fulmen");
        let all = &mut registry;
        let timings = || {
            Timings::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20)))
        };
        Self {
            requests: add(
                all,
                "requests",
                "Requests by route, status and cause of failure",
                Family::default(),
            ),
            request_seconds: add(
                all,
                "request_seconds",
                "From a request's header to its response",
                timings(),
            ),
            stage_seconds: add(
                all,
                "stage_seconds",
                "A request's time preparing, waiting and reading",
                timings(),
            ),
            batch_requests: add(
                all,
                "batch_requests",
                "Requests in a batch",
                Histogram::new(exponential_buckets(1.0, 2.0, 8)),
            ),
            batch_tokens: add(
                all,
                "batch_tokens",
                "First-read tokens in a batch",
                Histogram::new(exponential_buckets(64.0, 2.0, 12)),
            ),
            reads: add(
                all,
                "reads",
                "Prompts read, by attention mode and pass",
                Family::default(),
            ),
            tokens: add(
                all,
                "tokens",
                "Tokens billed and processed",
                Family::default(),
            ),
            queue_depth: add(
                all,
                "queue_depth",
                "Requests being prepared, waiting or running",
                Gauge::default(),
            ),
            ready: add(
                all,
                "ready",
                "1 once the models are warm and checked",
                Gauge::default(),
            ),
            registry,
        }
    }

    pub fn visit(&self, route: &str, status: u16, cause: &str, elapsed: Duration) {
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

    pub fn time(&self, stage: Stage, elapsed: Duration) {
        self.stage_seconds
            .get_or_create(&vec![("stage", name(stage))])
            .observe(elapsed.as_secs_f64());
    }

    pub fn batch(&self, requests: usize, tokens: usize) {
        self.batch_requests.observe(requests as f64);
        self.batch_tokens.observe(tokens as f64);
    }

    pub fn answered(&self, inquiry: &Inquiry, usage: &Usage) {
        for reading in &inquiry.readings {
            self.reads
                .get_or_create(&vec![
                    ("mode", name(inquiry.attention_mode)),
                    ("pass", name(reading.pass)),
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

    /// In the OpenMetrics text format.
    pub fn text(&self, queue_depth: usize, is_ready: bool) -> String {
        self.queue_depth.set(queue_depth as i64);
        self.ready.set(is_ready.into());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}
