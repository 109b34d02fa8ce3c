//! What `/drawthru/metrics` reports.

use std::time::Duration;

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

type Label = [(&'static str, &'static str); 1];

/// A counter for each value of one label.
pub struct Tally {
    label: &'static str,
    counters: Family<Label, Counter>,
}

impl Tally {
    pub fn count(&self, value: &'static str) {
        self.counters.get_or_create(&[(self.label, value)]).inc();
    }
}

pub struct Metrics {
    registry: Registry,
    pub chats: Tally,
    pub image_requests: Counter,
    pub forwarded: Counter,
    pub upstream_errors: Tally,
    pub retries: Counter,
    pub unloads: Counter,
    pub early_rounds: Counter,
    pub wasted_rounds: Tally,
    pub warm_ups: Tally,
    pub drawings: Tally,
    pub connections: Gauge,
    pub drawings_in_progress: Gauge,
    pub held: Gauge,
    tasks: Gauge,
    bodies: Gauge,
    servers: Family<Label, Gauge>,
    stages: Family<Label, Histogram, fn() -> Histogram>,
}

struct Registrar(Registry);

impl Registrar {
    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.0.register(name, help, metric.clone());
        metric
    }

    /// Each of `values` is reported from the start, since Prometheus misses the first step of a counter that appears.
    fn tally(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: &[&'static str],
    ) -> Tally {
        let counters: Family<Label, Counter> = self.add(name, help);
        for value in values {
            counters.get_or_create(&[(label, value)]).inc_by(0);
        }
        Tally { label, counters }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let mut all = Registrar(Registry::with_prefix("drawthru"));
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.125, 2.0, 13));
        let stages = Family::new_with_constructor(histogram);
        all.0.register(
            "drawing_seconds",
            "Time of a drawing by stage",
            stages.clone(),
        );
        Self {
            servers: all.add("server_up", "Whether a server answers as it should"),
            chats: all.tally(
                "chat_requests",
                "Chat requests read",
                "api",
                &["completions", "responses", "ollama"],
            ),
            image_requests: all.add("image_requests", "Requests to draw without a chat"),
            forwarded: all.add("forwarded_requests", "Requests passed on unread"),
            upstream_errors: all.tally(
                "upstream_errors",
                "Requests that the upstream failed",
                "kind",
                &["no_answer", "status_5xx", "cut"],
            ),
            retries: all.add(
                "retries",
                "Chat requests sent again with something left out",
            ),
            unloads: all.add("unloads", "Times that the upstream's models were unloaded"),
            early_rounds: all.add(
                "early_rounds",
                "Rounds asked for before their pictures were drawn",
            ),
            wasted_rounds: all.tally(
                "wasted_rounds",
                "Early rounds that were thrown away",
                "reason",
                &["late", "failed", "drawing_differed"],
            ),
            warm_ups: all.tally(
                "warm_ups",
                "Attempts to load a model again for the next message",
                "outcome",
                &["done", "failed", "cancelled"],
            ),
            drawings: all.tally(
                "drawings",
                "Drawings that have ended",
                "outcome",
                &["done", "failed", "refused", "cancelled"],
            ),
            connections: all.add("connections", "Open client connections"),
            drawings_in_progress: all.add("drawings_in_progress", "Drawings waiting or running"),
            held: all.add("held_requests", "Upstream requests waiting for the GPU"),
            tasks: all.add("tasks", "Live tasks"),
            bodies: all.add("body_bytes", "Bytes of bodies held in memory"),
            stages,
            registry: all.0,
        }
    }
}

impl Metrics {
    /// The gauge that is 1 while this server is up.
    pub fn server_up(&self, server: &'static str) -> Gauge {
        self.servers.get_or_create(&[("server", server)]).clone()
    }

    /// Records how long one stage of a drawing took.
    pub fn time_stage(&self, stage: &'static str, time: Duration) {
        self.stages
            .get_or_create(&[("stage", stage)])
            .observe(time.as_secs_f64());
    }

    /// All metrics, as Prometheus reads them.
    pub fn text(&self) -> String {
        let tasks = tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks();
        self.tasks.set(tasks as i64);
        self.bodies.set(crate::net::budget::used() as i64);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}
