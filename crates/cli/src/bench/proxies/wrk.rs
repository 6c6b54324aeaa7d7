//! Load from `wrk`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::bench::http::Route;
use crate::bench::machine;
use crate::bench::processes::{command, output};

const DURATION: &str = "1s";
/// Runs only at the end, so it costs the requests nothing.
const SCRIPT: &str = r#"
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"seconds": %f, "requests": %f, "bytes": %f, "median_micros": %f, "errors": %d}\n',
    summary.duration / 1e6, summary.requests, summary.bytes, latency:percentile(50),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"#;

pub struct Load {
    pub path: &'static str,
    pub connections: usize,
}

#[derive(Deserialize)]
pub struct Totals {
    pub seconds: f64,
    pub requests: f64,
    pub bytes: f64,
    pub median_micros: f64,
    errors: u64,
}

impl Load {
    /// Fails if any request does.
    pub async fn apply(&self, route: &Route<'_>, scratch: &Path) -> Result<Totals> {
        let (script, url) = (scratch.join("totals.lua"), format!("http://{}{}", route.address, self.path));
        fs::write(&script, SCRIPT)?;
        // The other cores are for the proxy and the backend.
        let threads = (machine::cores() / 3).clamp(1, self.connections);
        let mut wrk = command("wrk");
        wrk.args(["--duration", DURATION, "--timeout", "10s", "--script"]).arg(script);
        wrk.args([format!("--threads={threads}"), format!("--connections={}", self.connections)]);
        wrk.args(route.headers.iter().map(|(name, value)| format!("--header={name}: {value}")));
        let printed = output(wrk.arg(&url), route.network).await?;
        let totals: Totals = serde_json::from_str(printed.lines().last().unwrap_or_default())
            .with_context(|| format!("wrk gave no totals: {printed}"))?;
        ensure!(totals.errors == 0 && totals.bytes > 0.0, "requests to {url} failed: {printed}");
        Ok(totals)
    }
}
