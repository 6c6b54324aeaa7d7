//! `logs`.

use anyhow::{Context, Result};
use hibernal_api::hibernal::{LogSource, StreamLogsRequest};
use hibernal_api::names::{ActorKey, Label};

use super::output::emit;
use super::{Connection, grammar};

#[derive(clap::Args)]
pub struct LogsArgs {
    /// The actor's name, optionally after the word `actor`
    #[arg(required = true, value_name = "NAME")]
    words: Vec<Label>,
    /// The atespace that it is in
    #[arg(short, long)]
    atespace: Label,
    /// Keep printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Start with the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<i32>,
    /// Only this container
    #[arg(short, long)]
    container: Option<String>,
    /// Which log to read
    #[arg(long, value_enum, default_value_t)]
    source: Source,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Source {
    /// What the workload wrote
    #[default]
    Containers,
    /// What happened to the actor
    Lifecycle,
    /// What it was allowed and refused on its way out
    Egress,
}

pub async fn print(api: &Connection, args: LogsArgs) -> Result<()> {
    let name = grammar::one_actor(&args.words, "logs")?;
    let actor = ActorKey { atespace: args.atespace, name: name.clone() };
    let source = match args.source {
        Source::Containers => LogSource::Containers,
        Source::Lifecycle => LogSource::Lifecycle,
        Source::Egress => LogSource::Egress,
    };
    let request = StreamLogsRequest {
        actor: Some(actor.to_ref()),
        follow: args.follow,
        tail: args.tail,
        container: args.container.unwrap_or_default(),
        source: source.into(),
    };
    let failed = || format!("cannot read the logs of actor {actor}");
    let mut batches = api.hibernal().stream_logs(request).await.with_context(failed)?.into_inner();
    while let Some(batch) = batches.message().await.with_context(failed)? {
        let mut text = Vec::new();
        for line in batch.lines {
            if let (LogSource::Lifecycle | LogSource::Egress, Some(time)) = (source, line.time) {
                text.extend(format!("{} ", prost_types::Timestamp { nanos: 0, ..time }).as_bytes());
            }
            text.extend(line.text);
        }
        emit(text)?;
    }
    Ok(())
}
