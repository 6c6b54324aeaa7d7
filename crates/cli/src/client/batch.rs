//! The calls about many actors, each of which may fail by itself.

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::{Actor, ObjectRef, Selector};
use hibernal_api::hibernal::{ActorResult, DeleteActorsRequest, MoveActorsRequest};
use tonic::{Response, Status, Streaming};

use super::grammar::Labels;
use super::output::note;
use super::{Connection, Output, calls};

pub async fn delete(api: &Connection, atespace: String, labels: Labels, output: Output) -> Result<()> {
    let request = DeleteActorsRequest { atespace, selector: Some(Selector { match_labels: labels }) };
    gather("delete", api.hibernal().delete_actors(request).await, |actors| match output {
        Output::Table => actors.into_iter().try_for_each(|actor| output.deleted(actor)),
        _ => output.list(actors),
    })
    .await
}

pub async fn move_to(
    api: &Connection,
    atespace: String,
    labels: Labels,
    template: ObjectRef,
    output: Output,
) -> Result<()> {
    let selector = Some(Selector { match_labels: labels });
    let request = MoveActorsRequest { atespace, selector, actor_template: Some(template) };
    gather("move", api.hibernal().move_actors(request).await, |actors| output.list(actors)).await
}

/// Tells each failure as it comes. `print` gets the successes, even if the call is cut short.
pub async fn gather(
    verb: &str,
    reply: Result<Response<Streaming<ActorResult>>, Status>,
    print: impl FnOnce(Vec<Actor>) -> Result<()>,
) -> Result<()> {
    let failed = || format!("cannot {verb} the actors");
    let mut results = reply.with_context(failed)?.into_inner();
    let (mut done, mut failures) = (Vec::new(), 0);
    let ended = loop {
        match results.message().await {
            Ok(Some(result)) if result.code == 0 => done.extend(result.actor),
            Ok(Some(result)) => {
                failures += 1;
                let name = calls::reference(&result.actor.unwrap_or_default().metadata).name;
                let name = if name.is_empty() { format!("number {}", result.index + 1) } else { name };
                note(format_args!("cannot {verb} actor {name}: {}", result.message));
            }
            other => break other.with_context(failed),
        }
    };
    let all = done.len() + failures;
    let printed = if done.is_empty() && (failures > 0 || ended.is_err()) { Ok(()) } else { print(done) };
    ended?;
    ensure!(failures == 0, "could not {verb} {failures} of {all} actors");
    if all == 0 {
        note("No actor has those labels.");
    }
    printed
}
