//! `run`: from an image to a running actor and its URL.

mod deploy;
mod image;
mod plan;

use std::num::NonZeroU16;

use anyhow::{Context, Result};
use hibernal_api::ate::EnvVar;
use hibernal_api::names::{ActorKey, Label};
use hibernal_api::quantity;

use super::output::note;
use super::policy::PolicyArgs;
use super::{Connection, Output};
use image::Source;

const MIN_MEMORY_BYTES: i64 = 1 << 20;

#[derive(clap::Args)]
pub struct RunArgs {
    /// A reference, an OCI layout or archive, or a folder with a Dockerfile or Containerfile
    image: String,
    /// The actor's name [default: the image's]
    #[arg(long)]
    name: Option<Label>,
    /// Its atespace, created if need be
    #[arg(short, long, default_value = "default")]
    atespace: Label,
    /// The port that it serves HTTP on [default: the lowest that the image exposes]
    #[arg(short, long)]
    port: Option<NonZeroU16>,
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
    policy: PolicyArgs,
}

pub async fn run(api: &Connection, args: RunArgs, output: Output) -> Result<()> {
    args.policy.check()?;
    let gateway = api.config().gateway_url()?;
    let source = Source::of(&args.image)?;
    let name = args.name.clone().or_else(|| source.name()).context("cannot name the actor; give --name")?;
    let actor = ActorKey { atespace: args.atespace.clone(), name };

    let image = source.obtain(api, &actor.name).await?;
    let exposed = image.exposed_ports.iter().filter_map(|&port| u16::try_from(port).ok()).min();
    let port = args.port.map(NonZeroU16::get).or(exposed);
    let template = plan::template(&actor, image.reference, port, &args);
    let running = deploy::deploy(api, &actor, template, args.policy).await?;

    let (url, headers) = route(&gateway, &actor, port);
    output.print(&running, || format!("{url}\n"))?;
    if port.is_none() {
        note(
            "The image exposes no port, so nothing was probed. If it serves HTTP, run it again with --port.",
        );
        return Ok(());
    }
    let config = api.config();
    let mut flags: String = headers.iter().map(|header| format!(" -H {}", quoted(header))).collect();
    if is_tls(&gateway) {
        flags += &format!(" --cacert {}", quoted(&config.ca_file.to_string_lossy()));
    }
    let token = match &*config.token_file.to_string_lossy() {
        "-" => "$TOKEN".into(),
        file => format!("$(cat {})", quoted(file)),
    };
    note(format_args!("Try it: curl{flags} -H \"hibernal-token: {token}\" {url}"));
    Ok(())
}

/// The URL and headers that reach the actor. No certificate can cover every actor's own host name, so
/// with TLS the headers pick it.
fn route(gateway: &http::Uri, actor: &ActorKey, port: Option<u16>) -> (String, Vec<String>) {
    let port = port.filter(|&port| port != 80);
    if is_tls(gateway) {
        let headers =
            [Some(format!("ate-target-actor: {actor}")), port.map(|port| format!("hibernal-port: {port}"))];
        return (gateway.to_string(), headers.into_iter().flatten().collect());
    }
    let actor_port = port.map(|port| format!("{port}.")).unwrap_or_default();
    let gateway_port = gateway.port().map(|port| format!(":{port}")).unwrap_or_default();
    (format!("http://{actor_port}{}.{}.localhost{gateway_port}", actor.name, actor.atespace), Vec::new())
}

fn is_tls(gateway: &http::Uri) -> bool {
    gateway.scheme_str() == Some("https")
}

/// As one word for a POSIX shell.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn variable(text: &str) -> Result<EnvVar, String> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, value.to_owned()),
        None => (text, std::env::var(text).map_err(|error| format!("{error}; write KEY=VALUE"))?),
    };
    if name.is_empty() {
        return Err("the key is missing; write KEY=VALUE".into());
    }
    Ok(EnvVar { name: name.to_owned(), value })
}

fn cpu(text: &str) -> Result<i64> {
    let millicores = quantity::parse_millicores(text)?;
    anyhow::ensure!(millicores > 0, "give a limit above 0, as in 2 or 500m");
    Ok(millicores)
}

fn memory(text: &str) -> Result<i64> {
    let bytes = quantity::parse_bytes(text)?;
    anyhow::ensure!(bytes >= MIN_MEMORY_BYTES, "that is only {bytes} bytes; add a unit, as in 512Mi");
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_url_names_the_actor_and_any_port_but_80() {
        let (gateway, actor) = ("http://127.0.0.1:8000".parse().unwrap(), "demo/app".parse().unwrap());
        assert_eq!(route(&gateway, &actor, Some(80)).0, "http://app.demo.localhost:8000");
        assert_eq!(route(&gateway, &actor, Some(3000)).0, "http://3000.app.demo.localhost:8000");
    }
}
