//! `events`.

use anyhow::{Context, Result};
use hibernal_api::hibernal::{Event, StreamEventsRequest};
use hibernal_api::names::{ActorKey, Label};

use super::{Connection, Output, grammar, tables};

#[derive(clap::Args)]
pub struct EventsArgs {
    /// The actor's name, optionally after the word `actor`
    #[arg(required = true, value_name = "NAME")]
    words: Vec<Label>,
    /// The atespace that it is in
    #[arg(short, long)]
    atespace: Label,
    /// Keep printing new ones, until the actor is deleted
    #[arg(short, long)]
    follow: bool,
    /// Only those after the one with this id
    #[arg(long, value_name = "ID", default_value_t = 0, value_parser = clap::value_parser!(i64).range(0..))]
    after: i64,
}

pub async fn print(api: &Connection, args: EventsArgs, output: Output) -> Result<()> {
    let actor =
        ActorKey { atespace: args.atespace, name: grammar::one_actor(&args.words, "events")?.clone() };
    let request =
        StreamEventsRequest { actor: Some(actor.to_ref()), after_id: args.after, follow: args.follow };
    let failed = || format!("cannot read the events of actor {actor}");
    let mut events = api.hibernal().stream_events(request).await.with_context(failed)?.into_inner();
    while let Some(event) = events.message().await.with_context(failed)? {
        output.streamed(&event, || line(&event))?;
    }
    Ok(())
}

/// The actor chooses the text, so newlines and terminal escapes are spelled out.
fn line(event: &Event) -> String {
    let mut line = format!("{} {} {} ", event.id, tables::until(event.time), tables::or_none(&event.r#type));
    for character in event.data.trim_end_matches('\n').chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line + "\n"
}
