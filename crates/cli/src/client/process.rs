//! One command in a container: how it is named, listed and signalled.

use anyhow::{Context, Result, bail};
use clap::Args;
use futures::TryStreamExt;
use hibernal_api::hibernal::{self, ListProcessesRequest, ProcessRef, SignalRequest};
use hibernal_api::names::Label;

use super::container::{Container, ContainerArgs};
use super::output::emit;
use super::{Connection, Output, tables};

/// Linux's, from number 1 on, whatever they are on this machine.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

#[derive(Args)]
pub struct ProcessArgs {
    /// The actor's name, optionally after the word `actor`; then the command's pid or tag
    #[arg(required = true, value_name = "NAME")]
    words: Vec<String>,
    #[command(flatten)]
    within: ContainerArgs,
}

impl ProcessArgs {
    pub fn process(&self, verb: &str) -> Result<Process> {
        let usage = format!("{verb} actor NAME PID|TAG -a ATESPACE");
        let (container, [word]) = self.within.split(&self.words, &usage)? else {
            bail!("{verb} takes one command: `{usage}`");
        };
        let reference = match word.parse() {
            Ok(pid) => ProcessRef { pid, tag: String::new() },
            Err(_) => ProcessRef { pid: 0, tag: word.clone() },
        };
        Ok(Process { container, reference })
    }
}

#[derive(Args)]
pub struct KillArgs {
    #[command(flatten)]
    process: ProcessArgs,
    /// A name such as INT or KILL, or Linux's number
    #[arg(short, long, default_value = "TERM", value_parser = signal_number)]
    signal: i32,
}

#[derive(Args)]
pub struct ListArgs {
    /// The actor
    name: Label,
    #[command(flatten)]
    within: ContainerArgs,
}

pub struct Process {
    pub container: Container,
    pub reference: ProcessRef,
}

impl Process {
    pub async fn signal(&self, api: &Connection, signal: i32) -> Result<()> {
        let (actor, container) = self.container.fields();
        let request = SignalRequest { actor, container, process: Some(self.reference.clone()), signal };
        let reply = api.workspace().signal(request).await;
        reply.map(drop).with_context(|| format!("cannot signal a command in actor {}", self.container.actor))
    }
}

pub async fn kill(api: &Connection, args: KillArgs) -> Result<()> {
    args.process.process("kill")?.signal(api, args.signal).await
}

pub async fn list(api: &Connection, args: ListArgs, output: Output) -> Result<()> {
    let target = args.within.of(&args.name);
    let (actor, container) = target.fields();
    let listing = async {
        let replies = api.workspace().list_processes(ListProcessesRequest { actor, container }).await?;
        replies.into_inner().try_collect::<Vec<_>>().await
    };
    let mut all = listing.await.with_context(|| format!("cannot list the commands of {}", target.actor))?;
    all.sort_by_key(|process| process.pid);
    if output != Output::Table {
        return all.iter().try_for_each(|process| output.streamed(process, String::new));
    }
    emit(tables::render(&["PID", "TAG", "STATE", "EXIT CODE", "AGE", "COMMAND"], all.into_iter().map(row)))
}

fn row(process: hibernal::Process) -> Vec<String> {
    let command = process.command.unwrap_or_default();
    let state = match process.exit {
        None if command.background => "BACKGROUND",
        None => "RUNNING",
        Some(exit) if exit.timed_out => "TIMED OUT",
        Some(_) => "EXITED",
    };
    vec![
        process.pid.to_string(),
        tables::shorten(&tables::or_none(&command.tag)),
        state.into(),
        process.exit.map_or(tables::NONE.into(), |exit| exit.code.to_string()),
        tables::since(process.start_time),
        tables::shorten(&String::from_utf8_lossy(&command.argv.join(&b' '))),
    ]
}

pub fn signal_number(text: &str) -> Result<i32> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let named = (1..).zip(SIGNALS).find_map(|(number, known)| (known == name).then_some(number));
    let number = named.or_else(|| text.parse().ok()).filter(|number| (1..=64).contains(number));
    number.context("give a signal's name, as in INT or KILL, or a number from 1 to 64")
}
