//! `wait`.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use hibernal_api::ate::{Actor, ActorState, Completion};
use hibernal_api::hibernal::{ChangeKind, WatchActorsRequest};
use hibernal_api::manifest::parse_duration;
use hibernal_api::names::{ActorKey, Label};

use super::exit::{self, ExitWith};
use super::watch::Watch;
use super::{Connection, Options, Output, actor, grammar};

#[derive(clap::Args)]
pub struct WaitArgs {
    /// The actor's name, optionally after the word `actor`
    #[arg(required = true, value_name = "NAME")]
    words: Vec<Label>,
    /// The atespace that it is in
    #[arg(short, long)]
    atespace: Label,
    /// What to wait for
    #[arg(long = "for", value_enum, default_value_t, value_name = "WHAT")]
    goal: Goal,
    /// Give up after this long, with exit status 124; 0s only looks
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<prost_types::Duration>,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Goal {
    /// The end of its job, whose exit status becomes this command's
    #[default]
    Completion,
    Running,
    Suspended,
    Crashed,
    #[value(alias = "deleted", alias = "delete")]
    Deletion,
}

pub async fn wait(options: &Options, args: WaitArgs, output: Output) -> Result<()> {
    let key = ActorKey { atespace: args.atespace, name: grammar::one_actor(&args.words, "wait")?.clone() };
    let limit = args.timeout.map_or(Ok(Duration::MAX), Duration::try_from)?;
    let request = WatchActorsRequest {
        atespace: key.atespace.to_string(),
        name: key.name.to_string(),
        ..Default::default()
    };
    let api = &options.connect().await?;
    let (mut watch, mut present) = Watch::start(api, request).await?;
    let Some(mut actor) = present.pop() else {
        ensure!(args.goal == Goal::Deletion, "actor {key} does not exist");
        return Ok(());
    };
    if args.goal == Goal::Completion && completion(&actor).is_none() {
        require_job(api, &key, &actor).await?;
    }
    let waiting = async {
        while !is_reached(args.goal, &key, &actor)? {
            let change = watch.next().await?;
            if change.kind() == ChangeKind::Deleted {
                ensure!(args.goal == Goal::Deletion, "actor {key} was deleted");
                return Ok(None);
            }
            actor = change.actor.unwrap_or_default();
        }
        Ok(Some(actor))
    };
    let Ok(reached) = tokio::time::timeout(limit, waiting).await else {
        return Err(anyhow!("timed out waiting for actor {key}").context(ExitWith(exit::TIMED_OUT)));
    };
    let Some(actor) = reached? else { return Ok(()) };
    let code = completion(&actor).filter(|_| args.goal == Goal::Completion).map_or(0, |it| it.exit_code);
    let printed = output.one(actor);
    exit::with(code).and(printed)
}

fn is_reached(goal: Goal, key: &ActorKey, actor: &Actor) -> Result<bool> {
    let state = actor::state(actor);
    let reached = match goal {
        Goal::Completion => completion(actor).is_some(),
        Goal::Running => state == ActorState::Running,
        Goal::Suspended => state == ActorState::Suspended,
        Goal::Crashed => state == ActorState::Crashed,
        Goal::Deletion => return Ok(false),
    };
    if !reached && state == ActorState::Crashed {
        let crash = actor.status.clone().and_then(|status| status.crash).unwrap_or_default();
        return Err(anyhow!("actor {key} crashed: {}", crash.message).context(ExitWith(exit::CRASHED)));
    }
    Ok(reached)
}

/// Or the wait would have no end. A template that cannot be read gets the benefit of the doubt.
async fn require_job(api: &Connection, key: &ActorKey, actor: &Actor) -> Result<()> {
    match api.template(&actor.actor_template.clone().unwrap_or_default()).await {
        Ok(template) if !template.containers.iter().any(|container| container.runs_to_completion) => {
            bail!("actor {key} has no container that runs to completion; say what to wait for with --for")
        }
        _ => Ok(()),
    }
}

fn completion(actor: &Actor) -> Option<Completion> {
    actor.status.as_ref()?.completion
}
