//! Verbs on secrets. A value comes only from standard input, and is never shown.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use clap::Args;
use hibernal_api::ate::ObjectRef;
use hibernal_api::egress::OWN_PROVIDER;
use hibernal_api::hibernal::Secret;
use hibernal_api::names::Label;

use super::grammar::{Named, Query};
use super::output::note;
use super::{Connection, Options, Output, calls};

/// Well over the server's limit, which it states itself.
const MAX_INPUT_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct CreateArgs {
    #[command(flatten)]
    secret: Named,
    /// Another atespace whose actors may have it injected; repeat it for more
    #[arg(long, value_name = "ATESPACE")]
    grant: Vec<Label>,
}

#[derive(Args)]
pub struct UpdateArgs {
    #[command(flatten)]
    common: CreateArgs,
    /// Take it away from every other atespace
    #[arg(long, conflicts_with = "grant")]
    no_grants: bool,
}

impl CreateArgs {
    fn grants(&self) -> Vec<String> {
        self.grant.iter().map(Label::to_string).collect()
    }
}

pub async fn create(options: &Options, args: CreateArgs) -> Result<Secret> {
    let value = read_value(options, "Type the value, then Enter.")?;
    ensure!(!value.is_empty(), "standard input is empty; pipe the secret's value in");
    options.connect().await?.create_secret(&args.secret.to_ref(), args.grants(), &value).await
}

pub async fn update(options: &Options, UpdateArgs { common, no_grants }: UpdateArgs) -> Result<Secret> {
    let value = read_value(options, "Type the new value, or nothing to keep it, then Enter.")?;
    let grants = (no_grants || !common.grant.is_empty()).then(|| common.grants());
    ensure!(
        !value.is_empty() || grants.is_some(),
        "standard input is empty; pipe the new value in, or give --grant or --no-grants"
    );
    options.connect().await?.update_secret(&common.secret.to_ref(), grants, &value).await
}

pub async fn get(api: &Connection, query: Query, output: Output) -> Result<()> {
    match query.named() {
        Some(name) => output.one(api.secret(&name).await?),
        None => output.list(api.secrets(query.within.atespace()).await?),
    }
}

/// What an egress rule calls it.
pub fn uri(secret: &ObjectRef) -> String {
    format!("ate-secret://{OWN_PROVIDER}/{}", calls::path(secret))
}

fn read_value(options: &Options, prompt: &str) -> Result<Vec<u8>> {
    options.reserve_stdin()?;
    let mut value = Vec::new();
    if io::stdin().is_terminal() {
        // The prompt needs a terminal to write to, as well as one to read from.
        let terminal = [console::Term::stderr(), console::Term::stdout()].into_iter().find(|it| it.is_term());
        let terminal = terminal.context("cannot hide what you type; pipe the value in")?;
        note(format_args!("Reading the secret from standard input, unseen. {prompt}"));
        value = terminal.read_secure_line()?.into_bytes();
    } else {
        io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut value).context("cannot read standard input")?;
    }
    while value.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
    Ok(value)
}
