//! Verbs that hand out a way in: tokens and browser links.

use std::num::NonZeroU16;

use anyhow::{Result, ensure};
use clap::Args;
use hibernal_api::manifest::parse_duration;
use prost_types::Duration;

use super::grammar::Named;
use super::output::note;
use super::{Connection, Output, calls, tables};

#[derive(Args)]
pub struct TokenArgs {
    /// Whose rights it has; only a global owner may name another [default: yours]
    #[arg(long, value_name = "ID")]
    user: Option<String>,
    /// How long it works, as in 12h, or `never` for no end [default: 30d]
    #[arg(long = "for", value_name = "DURATION", value_parser = token_lifetime)]
    lifetime: Option<Duration>,
    /// What it is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

#[derive(Args)]
pub struct LinkArgs {
    #[command(flatten)]
    actor: Named,
    /// The actor's port
    #[arg(short, long, default_value = "80")]
    port: NonZeroU16,
    /// How long it works, up to 7d [default: 1h]
    #[arg(long = "for", value_name = "DURATION", value_parser = lifetime)]
    lifetime: Option<Duration>,
    /// The page to open
    #[arg(long, default_value = "/")]
    path: String,
}

pub async fn create_token(api: &Connection, args: TokenArgs, output: Output) -> Result<()> {
    let (user, description) = (args.user.unwrap_or_default(), args.description.unwrap_or_default());
    let made = api.create_token(user, description, args.lifetime).await?;
    output.print(&made, || format!("{}\n", made.bearer))?;
    let token = made.token.unwrap_or_default();
    let (name, end) = (calls::reference(&token.metadata).name, tables::until(token.expire_time));
    note(format_args!("Token {name} is shown only this once. Expires: {end}."));
    Ok(())
}

pub async fn create_link(api: &Connection, args: LinkArgs, output: Output) -> Result<()> {
    let made = api.create_link(&args.actor.to_ref(), args.port.get(), args.lifetime, args.path).await?;
    output.print(&made, || format!("{}\n", made.link))
}

fn token_lifetime(text: &str) -> Result<Duration> {
    if text == "never" { Ok(Duration::default()) } else { lifetime(text) }
}

/// To the API a token's 0 means for ever, which nobody who writes 0s wants.
pub fn lifetime(text: &str) -> Result<Duration> {
    let duration = parse_duration(text)?;
    ensure!(duration != Duration::default(), "give a duration above 0");
    Ok(duration)
}
