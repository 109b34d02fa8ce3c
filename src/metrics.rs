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
    registry::Registry,
};

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    registry: Registry,
    pub chats: Counter,
    pub forwarded: Counter,
    pub retries: Counter,
    pub unloads: Counter,
    pub early_rounds: Counter,
    pub wasted_rounds: Counter,
    pub warm_ups: Counter,
    pub connections: Gauge,
    pub drawing: Gauge,
    pub held: Gauge,
    tasks: Gauge,
    bodies: Gauge,
    drawings: Family<Label, Counter>,
    stages: Family<Label, Histogram, fn() -> Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("drawthru");
        let r = &mut registry;
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.125, 2.0, 13));
        Self {
            chats: add(r, "chat_requests", "Chat requests read", Counter::default()),
            forwarded: add(
                r,
                "forwarded_requests",
                "Requests passed on unread",
                Counter::default(),
            ),
            retries: add(
                r,
                "retries",
                "Chat requests sent again with something left out",
                Counter::default(),
            ),
            unloads: add(
                r,
                "unloads",
                "Times that the upstream's models were unloaded",
                Counter::default(),
            ),
            early_rounds: add(
                r,
                "early_rounds",
                "Rounds that were asked for before their pictures were drawn",
                Counter::default(),
            ),
            wasted_rounds: add(
                r,
                "wasted_rounds",
                "Early rounds that were thrown away",
                Counter::default(),
            ),
            warm_ups: add(
                r,
                "warm_ups",
                "Times that a model was loaded again for the next message",
                Counter::default(),
            ),
            connections: add(
                r,
                "connections",
                "Open client connections",
                Gauge::default(),
            ),
            drawing: add(
                r,
                "drawings_in_progress",
                "Drawings waiting or running",
                Gauge::default(),
            ),
            held: add(
                r,
                "held_requests",
                "Upstream requests waiting for the GPU",
                Gauge::default(),
            ),
            tasks: add(r, "tasks", "Live tasks", Gauge::default()),
            bodies: add(
                r,
                "body_bytes",
                "Bytes of bodies held in memory",
                Gauge::default(),
            ),
            drawings: add(r, "drawings", "Drawings by outcome", Family::default()),
            stages: add(
                r,
                "drawing_seconds",
                "Time of a drawing by stage",
                Family::new_with_constructor(histogram),
            ),
            registry,
        }
    }
}

impl Metrics {
    pub fn count_drawing(&self, outcome: &'static str) {
        self.drawings.get_or_create(&[("outcome", outcome)]).inc();
    }

    /// Records how long one stage of a drawing took.
    pub fn time_stage(&self, stage: &'static str, time: Duration) {
        self.stages
            .get_or_create(&[("stage", stage)])
            .observe(time.as_secs_f64());
    }

    /// All metrics, as Prometheus reads them.
    pub fn text(&self) -> String {
        self.tasks.set(
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks() as i64,
        );
        self.bodies.set(crate::net::budget::used() as i64);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}
