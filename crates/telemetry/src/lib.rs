//! What the server says of itself: logs, traces and metrics.
//!
//! Other crates write logs and spans with `tracing`. While no receiver is set, a span costs one load.

mod logs;
pub mod metrics;
pub mod traces;

use anyhow::Result;
use tracing::Level;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub use self::logs::LogFormat;

/// Once, within the runtime that is to send the spans. Dropping the result sends the last of them.
pub fn start(format: LogFormat, level: Level) -> Result<Option<traces::Exporter>> {
    let exporter = traces::Exporter::from_environment()?;
    let spans = exporter.as_ref().map(traces::Exporter::layer);
    tracing_subscriber::registry().with(logs::layer(format, level)).with(spans).try_init()?;
    Ok(exporter)
}

/// Libraries' spans and debugging lines are many, and may quote credentials.
fn is_ours(metadata: &tracing::Metadata<'_>) -> bool {
    metadata.target().starts_with("hibernal")
}
