//! `launch`: create, apply an egress policy and start, in one call.

use anyhow::{Context, Result};
use clap::{ArgGroup, Args, value_parser};
use hibernal_api::ate::{Actor, EgressPolicyTemplate, EnvVar, ObjectRef, Resources};
use hibernal_api::hibernal::{FromImage, LaunchActorRequest, LaunchActorsRequest};
use hibernal_api::names::Label;

use super::actor::Settings;
use super::run::{self, AllowArgs, Source};
use super::{Connection, Output, batch, calls, grammar};

#[derive(Args)]
#[command(group = ArgGroup::new("origin").required(true).multiple(true))]
pub struct LaunchArgs {
    /// The actor's name, optionally after the word `actor` [default: the server picks one]
    #[arg(value_name = "NAME")]
    words: Vec<Label>,
    /// The atespace to put it in
    #[arg(short, long)]
    atespace: Label,
    /// The template, as NAME or ATESPACE/NAME
    #[arg(long, group = "origin")]
    template: Option<String>,
    /// Start from this tag's snapshot, as NAME or ATESPACE/NAME
    #[arg(long, group = "origin")]
    tag: Option<String>,
    /// Boot this image, with no template; it is given as for `run`
    #[arg(long, group = "origin", conflicts_with_all = ["template", "tag"])]
    image: Option<String>,
    /// Launch this many, named NAME-1, NAME-2 and so on; each waits for room
    #[arg(long, value_parser = value_parser!(u16).range(1..=10_000))]
    count: Option<u16>,
    /// The same command with the same key launches nothing new
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    boot: BootArgs,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    allow: AllowArgs,
}

#[derive(Args)]
#[group(conflicts_with_all = ["template", "tag"])]
struct BootArgs {
    /// With --image: an environment variable; KEY alone passes on the value it has here
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = run::variable)]
    env: Vec<EnvVar>,
    /// With --image: the memory limit
    #[arg(long, default_value = "1Gi", value_parser = run::memory)]
    memory: i64,
    /// With --image: the CPU limit, such as 2 or 500m
    #[arg(long, default_value = "1", value_parser = run::cpu)]
    cpu: i64,
    /// With --image: a job to run to completion [default: nothing runs until `exec`]
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

pub async fn launch(api: &Connection, args: LaunchArgs, output: Output) -> Result<()> {
    let name = (!args.words.is_empty()).then(|| grammar::one_actor(&args.words, "launch")).transpose()?;
    let resolve = |given: &Option<String>| given.as_ref().map(|it| grammar::resolve(&args.atespace, it));
    let actor = Actor {
        actor_template: resolve(&args.template),
        source_tag: resolve(&args.tag),
        ..args.settings.actor()?
    };
    let rules = args.allow.rules()?;
    let egress_policy = (!rules.is_empty()).then_some(EgressPolicyTemplate { rules });
    let image = match &args.image {
        Some(image) => Some(from_image(api, image, args.boot).await?),
        None => None,
    };
    let request = |suffix: &str| {
        let name = name.map(|name| format!("{name}{suffix}")).unwrap_or_default();
        let metadata = calls::metadata(&ObjectRef { atespace: args.atespace.to_string(), name });
        LaunchActorRequest {
            actor: Some(Actor { metadata, ..actor.clone() }),
            egress_policy: egress_policy.clone(),
            image: image.clone(),
            idempotency_key: args
                .idempotency_key
                .as_ref()
                .map(|key| format!("{key}{suffix}"))
                .unwrap_or_default(),
        }
    };
    let Some(count) = args.count else {
        let reply = api.hibernal().launch_actor(request("")).await;
        return output.one(reply.context("cannot launch the actor")?.into_inner());
    };
    let actors = (1..=count).map(|number| request(&format!("-{number}"))).collect();
    let reply = api.hibernal().launch_actors(LaunchActorsRequest { actors }).await;
    batch::gather("launch", reply, |actors| output.list(actors)).await
}

async fn from_image(api: &Connection, image: &str, boot: BootArgs) -> Result<FromImage> {
    let reference = match Source::of(image)? {
        // The server resolves it, so that a retry is the same request even if the tag has moved.
        Source::Reference(reference) => reference,
        local => local.obtain(api, &local.name().map_or_else(|| "image".parse(), Ok)?).await?.reference,
    };
    let limits = Resources { cpu_millicores: boot.cpu, memory_bytes: boot.memory, ..Default::default() };
    Ok(FromImage { reference, limits: Some(limits), command: boot.command, env: boot.env })
}
