//! Load from `wrk`.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::bench::http::{HOST, Route};
use crate::bench::processes::{command, output};
use crate::bench::report::Unit;
use crate::bench::{Bench, machine};

/// Runs only at the start and the end, so it costs the requests nothing. It sends the URL's name to `address`.
const SCRIPT: &str = r#"
local lookup = wrk.lookup
function wrk.lookup(_, port) return lookup(address, port) end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"seconds": %f, "requests": %f, "bytes": %f, "median_micros": %f, "errors": %d}\n',
    summary.duration / 1e6, summary.requests, summary.bytes, latency:percentile(50),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Busy,
    Single,
    /// Each request on a connection of its own.
    Reconnecting,
    Bulk,
}

#[derive(Deserialize)]
pub struct Totals {
    seconds: f64,
    pub requests: f64,
    bytes: f64,
    median_micros: f64,
    errors: u64,
}

impl Load {
    /// A tiny run has few, as a busy machine may take all its time for many handshakes.
    fn connections(self, bench: &Bench) -> usize {
        match self {
            Self::Busy => bench.size(64, 4),
            Self::Single => 1,
            Self::Reconnecting => bench.size(16, 1),
            Self::Bulk => bench.size(4, 1),
        }
    }

    /// What it is there to measure.
    pub fn figure(self, bench: &Bench) -> (String, Unit) {
        match self {
            Self::Busy => {
                (format!("rate at {} connections", self.connections(bench)), Unit::RequestsPerSecond)
            }
            Self::Single => ("latency at one connection".into(), Unit::Microseconds),
            Self::Reconnecting => ("rate with a new connection each".into(), Unit::RequestsPerSecond),
            Self::Bulk => ("bulk download".into(), Unit::MebibytesPerSecond),
        }
    }

    /// What the proxy's CPU time under it is called, if that is worth a figure.
    pub fn cpu_figure(self) -> Option<&'static str> {
        match self {
            Self::Busy => Some("proxy CPU per request"),
            Self::Reconnecting => Some("proxy CPU per new connection"),
            Self::Single | Self::Bulk => None,
        }
    }

    pub fn value(self, totals: &Totals) -> f64 {
        match self {
            Self::Busy | Self::Reconnecting => totals.requests / totals.seconds,
            Self::Single => totals.median_micros,
            Self::Bulk => totals.bytes / totals.seconds / f64::from(1 << 20),
        }
    }

    /// Fails if any request does.
    pub async fn apply(self, bench: &Bench, route: &Route<'_>) -> Result<Totals> {
        let Route { address, tls, .. } = route;
        let script = bench.scratch.root().join(format!("{address}.lua"));
        fs::write(&script, format!("local address = '{}'{SCRIPT}", address.ip()))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let path = if self == Self::Bulk { "/bulk" } else { "/" };
        let url = format!("{scheme}://{HOST}:{}{path}", address.port());
        // A run includes its handshakes, which would be much of one second, and CPU time comes in ticks.
        let duration =
            if self.cpu_figure().is_some() && tls.is_some() { bench.size("5s", "1s") } else { "1s" };
        // The other cores are for the proxy and the server.
        let threads = (machine::cores() / 3).clamp(1, self.connections(bench));
        let mut wrk = command("wrk");
        wrk.args(["--duration", duration, "--timeout", "10s", "--script"]).arg(script);
        wrk.args([format!("--threads={threads}"), format!("--connections={}", self.connections(bench))]);
        wrk.args((self == Self::Reconnecting).then_some("--header=Connection: close"));
        wrk.args(route.headers.iter().map(|(name, value)| format!("--header={name}: {value}")));
        let printed = output(wrk.arg(&url), route.network).await?;
        let totals: Totals = serde_json::from_str(printed.lines().last().unwrap_or_default())
            .with_context(|| format!("wrk gave no totals: {printed}"))?;
        ensure!(totals.errors == 0 && totals.bytes > 0.0, "requests to {url} at {address} failed: {printed}");
        Ok(totals)
    }
}
