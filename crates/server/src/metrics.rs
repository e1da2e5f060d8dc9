//! What `/metrics` reports.

use std::sync::atomic::AtomicU64;

use axum::http::StatusCode;
use blockdraft_runtime::{Load, Reply, StepRecord};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

/// Acceptance is counted this far into a draft.
const POSITIONS: usize = 16;

type Labelled<const N: usize> = Family<[(&'static str, String); N], Counter>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: Labelled<2>,
    replies: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    cache_hits: Counter,
    generated_tokens: Counter,
    steps: Counter,
    accepted_tokens: Counter,
    tau: Gauge<f64, AtomicU64>,
    /// For each position, the drafts that reached it and those that were right there.
    positions: Vec<[Counter; 2]>,
    width: Histogram,
    draft_seconds: Histogram,
    verify_seconds: Histogram,
    first_token_seconds: Histogram,
    preemptions: Counter,
    /// In the order of `record_load`.
    load: [Gauge; 7],
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut registry = Registry::with_prefix("blockdraft");
        let r = &mut registry;
        let seconds = || Histogram::new(exponential_buckets(0.00025, 2.0, 20));
        let by_position = [
            ("position_drafted", "Steps whose draft reached this position"),
            ("position_accepted", "Steps that accepted a guess at this position"),
        ]
        .map(|(name, help)| add(r, name, help, Labelled::<1>::default()));
        let position = |at: usize| {
            by_position
                .each_ref()
                .map(|family| family.get_or_create_owned(&[("position", at.to_string())]))
        };
        Metrics {
            requests: add(r, "requests", "HTTP requests", Family::default()),
            replies: add(
                r,
                "replies",
                "Replies that have ended, dropped ones too",
                Counter::default(),
            ),
            prompt_tokens: add(
                r,
                "prefilled_tokens",
                "Tokens of prompts that were read",
                Counter::default(),
            ),
            cached_tokens: add(
                r,
                "cached_tokens",
                "Tokens of prompts that the prefix cache had",
                Counter::default(),
            ),
            cache_hits: add(
                r,
                "cache_hits",
                "Replies that resumed from the prefix cache",
                Counter::default(),
            ),
            generated_tokens: add(
                r,
                "generated_tokens",
                "Tokens of replies that have ended",
                Counter::default(),
            ),
            steps: add(
                r,
                "steps",
                "Verify passes, counted once for each request in them",
                Counter::default(),
            ),
            accepted_tokens: add(
                r,
                "accepted_tokens",
                "Guesses that those accepted",
                Counter::default(),
            ),
            tau: add(r, "tau", "Tokens per step since the start", Gauge::default()),
            positions: (1..=POSITIONS).map(position).collect(),
            width: add(
                r,
                "width",
                "A request's rows in a step",
                Histogram::new(exponential_buckets(1.0, 2.0, 7)),
            ),
            draft_seconds: add(r, "draft_seconds", "Drafting and planning in a pass", seconds()),
            verify_seconds: add(
                r,
                "verify_seconds",
                "The target and the sampler in a pass",
                seconds(),
            ),
            first_token_seconds: add(
                r,
                "first_token_seconds",
                "Waiting and reading a prompt",
                seconds(),
            ),
            preemptions: add(
                r,
                "preemptions",
                "Times that a request was set aside for lack of pages",
                Counter::default(),
            ),
            load: [
                ("requests_running", "Requests in the batch"),
                ("requests_waiting", "Requests in the queue"),
                ("cache_entries", "Texts in the prefix cache"),
                ("kv_pages_running", "KV pages that running requests hold"),
                ("kv_pages_cached", "KV pages that only the prefix cache holds"),
                (
                    "kv_pages_used",
                    "KV pages that are allocated, which must be the sum of those two",
                ),
                ("kv_pages_limit", "KV pages that may be allocated, of 32 tokens each"),
            ]
            .map(|(name, help)| add(r, name, help, Gauge::default())),
            registry,
        }
    }

    pub(crate) fn count_request(&self, route: String, status: StatusCode) {
        self.requests
            .get_or_create(&[("route", route), ("status", status.as_str().to_owned())])
            .inc();
    }

    pub(crate) fn record_reply(&self, reply: &Reply) {
        self.replies.inc();
        self.prompt_tokens.inc_by(reply.prefilled as u64);
        self.cached_tokens.inc_by(reply.cached as u64);
        self.cache_hits.inc_by((reply.cached > 0).into());
        self.generated_tokens.inc_by(reply.tokens.len() as u64);
        if !reply.tokens.is_empty() {
            self.first_token_seconds.observe((reply.queue_time + reply.prefill_time).as_secs_f64());
        }
    }

    pub(crate) fn record_pass(&self, steps: &[StepRecord]) {
        let Some(first) = steps.first() else { return };
        self.draft_seconds.observe(first.draft_time.as_secs_f64());
        self.verify_seconds.observe(first.verify_time.as_secs_f64());
        for StepRecord { tree, accepted, .. } in steps {
            self.steps.inc();
            self.accepted_tokens.inc_by(*accepted as u64);
            self.width.observe(tree.width() as f64);
            let depth = (0..tree.width()).map(|node| tree.depth(node)).max().unwrap_or(0);
            for (position, [drafted, right]) in self.positions.iter().take(depth).enumerate() {
                drafted.inc();
                right.inc_by((position < *accepted).into());
            }
        }
        self.tau.set(1.0 + self.accepted_tokens.get() as f64 / self.steps.get() as f64);
    }

    pub(crate) fn record_load(&self, load: Load) {
        let Load {
            running, waiting, cached, pages_running, pages_cached, pages_in_use, pages, ..
        } = load;
        let values = [running, waiting, cached, pages_running, pages_cached, pages_in_use, pages];
        for (gauge, value) in self.load.iter().zip(values) {
            gauge.set(value as i64);
        }
        self.preemptions.inc_by(load.preemptions - self.preemptions.get());
    }

    pub(crate) fn encode(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
