//! `exec` and `attach`.

mod follow;
mod terminal;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use hibernal_api::hibernal::{self, AttachRequest, Command, ExecRequest, ProcessEvent, process_event};
use hibernal_api::manifest::parse_duration;
use hibernal_api::names::Label;
use tonic::{Response, Status, Streaming};

use super::container::ContainerArgs;
use super::process::ProcessArgs;
use super::{Options, Output, grammar};
use follow::Follower;

#[derive(Args)]
pub struct ExecArgs {
    /// The actor's name, optionally after the word `actor`
    #[arg(required = true, value_name = "NAME")]
    words: Vec<Label>,
    #[command(flatten)]
    within: ContainerArgs,
    /// Pass standard input on to it
    #[arg(short, long, alias = "stdin")]
    interactive: bool,
    /// Run it on a terminal
    #[arg(short, long)]
    tty: bool,
    /// NAME or UID, optionally with :GROUP [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
    /// Where it starts [default: the container's working directory]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// An environment variable; KEY alone passes on the value it has here
    #[arg(short, long, value_name = "KEY=VALUE")]
    env: Vec<OsString>,
    /// Kill it after this long, as in 90s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<prost_types::Duration>,
    /// Print its pid and return once it has started
    #[arg(short, long)]
    detach: bool,
    /// Let the actor count as idle while it runs, as suits a server
    #[arg(long)]
    background: bool,
    /// A name for `attach` and `kill` to find it by
    #[arg(long, value_parser = tag)]
    tag: Option<String>,
    /// The program and its arguments; no shell is involved
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct AttachArgs {
    #[command(flatten)]
    process: ProcessArgs,
    /// Pass standard input, SIGINT and SIGTERM on to it
    #[arg(short, long, alias = "stdin")]
    interactive: bool,
    /// Begin this many bytes into its output [default: at the oldest that is kept]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(i64).range(0..))]
    offset: Option<i64>,
    /// Begin with what it writes next
    #[arg(long, conflicts_with = "offset")]
    from_now: bool,
}

pub async fn exec(options: &Options, args: ExecArgs, output: Output) -> Result<()> {
    let target = args.within.of(grammar::one_actor(&args.words, "exec")?);
    if args.interactive && !args.detach {
        options.reserve_stdin()?;
    }
    let command = Command {
        argv: args.command.into_iter().map(OsString::into_vec).collect(),
        env: args.env.into_iter().map(variable).collect::<Result<_>>()?,
        user: args.user.unwrap_or_default(),
        directory: args.workdir.unwrap_or_default().into_vec(),
        time_limit: args.timeout,
        terminal: args.tty.then(|| terminal::size().unwrap_or(terminal::DEFAULT_SIZE)),
        open_input: args.interactive,
        background: args.background,
        tag: args.tag.unwrap_or_default(),
    };
    let (actor, container) = target.fields();
    let request =
        ExecRequest { actor, container, command: Some(command), detach: args.detach, ..Default::default() };
    let api = options.connect().await?;
    let (process, events) = started(api.workspace().exec(request).await)
        .await
        .with_context(|| format!("cannot run the command in actor {}", target.actor))?;
    if args.detach {
        return output.print(&process, || format!("{}\n", process.pid));
    }
    let follower = Follower {
        api: &api,
        container: target,
        pid: process.pid,
        on_terminal: args.tty,
        sends_input: args.interactive,
        sends_signals: true,
    };
    follower.follow(events, Some(0)).await
}

pub async fn attach(options: &Options, args: AttachArgs) -> Result<()> {
    let wanted = args.process.process("attach")?;
    if args.interactive {
        options.reserve_stdin()?;
    }
    let (actor, container) = wanted.container.fields();
    let offset = if args.from_now { -1 } else { args.offset.unwrap_or(0) };
    let request =
        AttachRequest { actor, container, process: Some(wanted.reference), offset, may_skip: false };
    let api = options.connect().await?;
    let (process, events) = started(api.workspace().attach(request).await)
        .await
        .with_context(|| format!("cannot attach to a command in actor {}", wanted.container.actor))?;
    let follower = Follower {
        api: &api,
        container: wanted.container,
        pid: process.pid,
        on_terminal: process.command.is_some_and(|command| command.terminal.is_some()),
        sends_input: args.interactive,
        sends_signals: args.interactive,
    };
    follower.follow(events, args.offset).await
}

async fn started(
    reply: Result<Response<Streaming<ProcessEvent>>, Status>,
) -> Result<(hibernal::Process, Streaming<ProcessEvent>)> {
    let mut events = reply?.into_inner();
    match events.message().await?.and_then(|first| first.event) {
        Some(process_event::Event::Started(process)) => Ok((process, events)),
        _ => bail!("the server did not say that it had started"),
    }
}

fn variable(text: OsString) -> Result<(String, Vec<u8>)> {
    let mut parts = text.as_encoded_bytes().splitn(2, |&byte| byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()).filter(|name| !name.is_empty());
    let name = name.context("write -e as KEY=VALUE, with a key in UTF-8")?;
    let value = parts.next().map(<[u8]>::to_vec).or_else(|| Some(std::env::var_os(name)?.into_vec()));
    Ok((name.into(), value.with_context(|| format!("{name} is not set here; write -e {name}=VALUE"))?))
}

fn tag(text: &str) -> Result<String> {
    ensure!(text.parse::<u32>().is_err(), "a number would be taken for a pid; put a letter in it");
    Ok(text.into())
}
