//! `run`: from an image to a running actor and its URL.

mod deploy;
mod egress;
mod hints;
mod image;
mod plan;

use std::num::NonZeroU16;

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::ate::EnvVar;
use hibernal_api::names::{ActorKey, Label};
use hibernal_api::quantity;
use tonic::Code;

use super::calls::unless;
use super::output::note;
use super::policy::PolicyArgs;
use super::{Connection, Output, tables};
use deploy::Wanted;
pub use egress::AllowArgs;
use egress::{Egress, EgressArgs};
pub use image::Source;

const MIN_MEMORY_BYTES: i64 = 1 << 20;

#[derive(clap::Args)]
pub struct RunArgs {
    /// A reference, an OCI layout or archive, or a folder with a Dockerfile or Containerfile
    image: String,
    /// The actor's name [default: the image's]
    #[arg(long)]
    name: Option<Label>,
    /// Its atespace, created if need be [default: your own if you have one, or else `default`]
    #[arg(short, long)]
    atespace: Option<Label>,
    /// The port that it serves HTTP on [default: the lowest that the image exposes]
    #[arg(short, long)]
    port: Option<NonZeroU16>,
    /// Let anyone reach that port, with no credential
    #[arg(long)]
    public: bool,
    /// An environment variable; KEY alone passes on the value it has here
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = variable)]
    env: Vec<EnvVar>,
    /// The memory limit
    #[arg(long, default_value = "1Gi", value_parser = memory)]
    memory: i64,
    /// The CPU limit, such as 2 or 500m
    #[arg(long, default_value = "2", value_parser = cpu)]
    cpu: i64,
    /// Replaces the image's CMD
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
    #[command(flatten)]
    egress: EgressArgs,
    #[command(flatten)]
    policy: PolicyArgs,
}

pub async fn run(api: &Connection, args: RunArgs, output: Output) -> Result<()> {
    args.policy.check()?;
    let source = Source::of(&args.image)?;
    let name = args.name.clone().or_else(|| source.name()).context("cannot name the actor; give --name")?;
    let actor = ActorKey { atespace: atespace(api, &args).await?, name };
    let egress = Egress::new(&args.egress, &actor)?;
    if let Some(both) = egress.placeholders().find(|it| args.env.iter().any(|given| given.name == it.name)) {
        bail!("{} is given to both -e and --secret; leave out -e, which shows it to the actor", both.name);
    }
    let secrets = egress.values(api).await?;

    let image = source.obtain(api, &actor.name).await?;
    let exposed = image.exposed_ports.iter().filter_map(|&port| u16::try_from(port).ok()).min();
    let port = args.port.map(NonZeroU16::get).or(exposed);
    ensure!(port.is_some() || !args.public, "the image exposes no port, so --public needs --port");
    let template = plan::template(&actor, image.reference, port, &args, &egress);
    let wanted = Wanted { policy: args.policy, public_port: port.filter(|_| args.public), secrets };
    let running = deploy::deploy(api, &actor, template, wanted).await?;

    let entry = api.create_link(&actor.to_ref(), port.unwrap_or(80), None, String::new()).await?;
    output.print(&running, || format!("{}\n", entry.url))?;
    if !egress.rules.is_empty() && unless(Code::NotFound, api.egress_policy(&actor.to_ref()).await)?.is_some()
    {
        note(format_args!(
            "warning: the actor has its own egress policy, which hides --allow and --secret. To remove it: \
             hibernal delete egress-policy {} -a {}",
            actor.name, actor.atespace
        ));
    }
    let Some(port) = port else {
        note(
            "The image exposes no port, so nothing was probed. If it serves HTTP, run it again with --port.",
        );
        return Ok(());
    };
    let public = running.public_ports.contains(&port.into());
    if public {
        note("It is public: anyone who reaches the gateway can use that URL.");
    }
    note(format_args!("In a browser, until {}: {}", tables::until(entry.expire_time), entry.link));
    note(format_args!("Try it: {}", hints::curl(api, &actor, port, &entry.url, public).await?));
    Ok(())
}

async fn atespace(api: &Connection, args: &RunArgs) -> Result<Label> {
    match &args.atespace {
        Some(given) => Ok(given.clone()),
        None => api.own_atespace().await,
    }
}

pub fn variable(text: &str) -> Result<EnvVar, String> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, value.to_owned()),
        None => (text, std::env::var(text).map_err(|error| format!("{error}; write KEY=VALUE"))?),
    };
    if name.is_empty() {
        return Err("the key is missing; write KEY=VALUE".into());
    }
    Ok(EnvVar { name: name.to_owned(), value })
}

pub fn cpu(text: &str) -> Result<i64> {
    let millicores = quantity::parse_millicores(text)?;
    ensure!(millicores > 0, "give a limit above 0, as in 2 or 500m");
    Ok(millicores)
}

pub fn memory(text: &str) -> Result<i64> {
    let bytes = quantity::parse_bytes(text)?;
    ensure!(bytes >= MIN_MEMORY_BYTES, "that is only {bytes} bytes; add a unit, as in 512Mi");
    Ok(bytes)
}
