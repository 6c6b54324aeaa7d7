//! Every metric. A label's value is a `&'static str`, so no name that a user chose can become one.

use std::sync::LazyLock;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const SECONDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    registry: Registry,
    pub api_calls: By<Counter, 2>,
    pub api_call_seconds: By<Histogram>,
    pub actors: By<Gauge>,
    pub crashes: Counter,
    pub wake_seconds: By<Histogram>,
    pub wake_failures: By<Counter>,
    pub wake_fetched_bytes: Counter,
    pub snapshot_seconds: By<Histogram>,
    pub snapshot_bytes: Counter,
    pub snapshot_failures: Counter,
    pub uploading_actors: Gauge,
    pub upload_failures: Counter,
    pub sandboxes: By<Gauge>,
    pub available_memory_bytes: Gauge,
    /// For 1xx to 5xx. These and the next two are looked up ahead, since each request counts.
    pub ingress_requests: [Counter; 5],
    pub egress_allowed: Counter,
    pub egress_denied: Counter,
    pub ingress_wait_seconds: Histogram,
}

/// A metric for each set of values of some labels.
pub struct By<M, const N: usize = 1> {
    labels: [&'static str; N],
    family: Family<[(&'static str, &'static str); N], M>,
}

impl<M: Clone, const N: usize> By<M, N> {
    pub fn of(&self, values: [&'static str; N]) -> M {
        self.family.get_or_create_owned(&std::array::from_fn(|index| (self.labels[index], values[index])))
    }
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("hibernal");
        let it = &mut registry;
        let (counter, gauge, seconds) = (Counter::default, Gauge::default, || Histogram::new(SECONDS));
        let ingress = by(it, "ingress_requests", ["status"], counter, "Requests that the gateway answered");
        let egress = by(it, "egress_decisions", ["decision"], counter, "What actors were allowed and denied");
        Self {
            api_calls: by(
                it,
                "api_calls",
                ["method", "code"],
                counter,
                "Calls, by the status of their start",
            ),
            api_call_seconds: by(
                it,
                "api_call_seconds",
                ["method"],
                seconds,
                "From a call to its first answer",
            ),
            actors: by(it, "actors", ["state"], gauge, "Actors on record"),
            crashes: one(it, "crashes", counter(), "Actors that crashed"),
            wake_seconds: by(it, "wake_seconds", ["tier"], seconds, "Wakes, as timed on the node"),
            wake_failures: by(
                it,
                "wake_failures",
                ["outcome"],
                counter,
                "Wakes that were refused or crashed",
            ),
            wake_fetched_bytes: one(it, "wake_fetched_bytes", counter(), "What wakes read from storage"),
            snapshot_seconds: by(
                it,
                "snapshot_seconds",
                ["kind"],
                seconds,
                "Until a snapshot is on the disk",
            ),
            snapshot_bytes: one(it, "snapshot_bytes", counter(), "What snapshots added"),
            snapshot_failures: one(it, "snapshot_failures", counter(), "Snapshots that could not be taken"),
            uploading_actors: one(
                it,
                "uploading_actors",
                gauge(),
                "Actors with a snapshot not yet in storage",
            ),
            upload_failures: one(it, "upload_failures", counter(), "Failed attempts to upload"),
            sandboxes: by(it, "sandboxes", ["kind"], gauge, "Sandboxes on the node"),
            available_memory_bytes: one(it, "available_memory_bytes", gauge(), "The node's available memory"),
            ingress_requests: ["1xx", "2xx", "3xx", "4xx", "5xx"].map(|status| ingress.of([status])),
            egress_allowed: egress.of(["allow"]),
            egress_denied: egress.of(["deny"]),
            ingress_wait_seconds: one(it, "ingress_wait_seconds", seconds(), "Requests' waits for wakes"),
            registry,
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}

fn one<M: Metric + Clone>(registry: &mut Registry, name: &str, metric: M, help: &str) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn by<M, const N: usize>(
    registry: &mut Registry,
    name: &str,
    labels: [&'static str; N],
    new: fn() -> M,
    help: &str,
) -> By<M, N>
where
    Family<[(&'static str, &'static str); N], M>: Metric + Clone,
{
    By { labels, family: one(registry, name, Family::new_with_constructor(new), help) }
}
