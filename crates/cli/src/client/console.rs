//! `console`: trades the token for a link that signs one browser in.

use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hibernal_api::hosts::LOCAL_CONSOLE;
use http::header::HOST;
use serde::Deserialize;

use super::connection::{CONNECT_TIMEOUT, bare_host};
use super::output::{emit, note};
use super::{Connection, tls};

#[derive(clap::Args)]
pub struct ConsoleArgs {
    /// Only print the link
    #[arg(long)]
    no_open: bool,
}

#[derive(Deserialize)]
struct Invitation {
    link: String,
    seconds: u64,
}

pub async fn open(api: &Connection, args: ConsoleArgs) -> Result<()> {
    let token = api.token().context("the console cannot use a client certificate; give --token-file")?;
    // For the API's own words if it refuses the token.
    api.sign_in().await?;
    let (gateway, port) = api.reachable_gateway().await?;
    let Invitation { link, seconds } = invitation(api, &gateway, port, token)
        .await
        .with_context(|| format!("cannot get a link from the gateway at {gateway}"))?;
    emit(format!("{link}\n"))?;
    note(format_args!("The link signs one browser in, within {seconds} seconds."));

    let is_local = bare_host(&gateway).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    let is_local = (is_local || bare_host(&gateway) == "localhost") && api.config().cluster.gateway.is_none();
    if link.contains(LOCAL_CONSOLE) && !is_local {
        note("The server has no --domain, so from another machine forward the link's port to its gateway.");
    } else if let Some(browser) = browser().filter(|_| !args.no_open && io::stdout().is_terminal()) {
        let mut command = Command::new(&browser);
        command.arg(&link).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Err(error) = command.spawn() {
            note(format_args!("warning: cannot run {}: {error}", browser.display()));
        }
    }
    Ok(())
}

async fn invitation(api: &Connection, gateway: &http::Uri, port: u16, token: &str) -> Result<Invitation> {
    let (config, scheme) = (api.config(), gateway.scheme_str().unwrap_or_default());
    let addresses = Vec::from_iter(tokio::net::lookup_host((bare_host(gateway), port)).await?);
    // It has the same certificate as the API: the installation's own, or the operator's.
    let name = match config.server_name.as_str() {
        tls::API_NAME => tls::GATEWAY_NAME,
        address if address.parse::<std::net::IpAddr>().is_ok() => gateway.host().unwrap_or_default(),
        name => name,
    };
    let http = reqwest::Client::builder()
        .tls_backend_preconfigured(tls::for_gateway(config)?)
        .resolve_to_addrs(name, &addresses)
        .no_proxy()
        .timeout(CONNECT_TIMEOUT)
        .build()?;
    let request = http.post(format!("{scheme}://{name}:{port}/api/link")).header(HOST, LOCAL_CONSOLE);
    let reply = request.bearer_auth(token).send().await?.error_for_status()?;
    let invitation: Invitation = serde_json::from_slice(&reply.bytes().await?)?;
    // It is about to be printed, and handed to a program that opens anything.
    let link = &invitation.link;
    let is_plain = link.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_plain && link.starts_with(&format!("{scheme}://console.")), "it answered with {link:?}");
    Ok(invitation)
}

fn browser() -> Option<OsString> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let has_desktop = variable("DISPLAY").or_else(|| variable("WAYLAND_DISPLAY")).is_some();
    let opener = if cfg!(target_os = "macos") { Some("open") } else { has_desktop.then_some("xdg-open") };
    variable("BROWSER").or(opener.map(Into::into))
}
