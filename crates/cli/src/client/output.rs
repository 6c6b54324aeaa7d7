//! Results go to standard output; everything else goes to standard error.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use hibernal_api::manifest;

use super::tables::{self, Resource};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    #[default]
    Table,
    Json,
    Yaml,
}

impl Output {
    pub fn one<R: Resource>(self, resource: R) -> Result<()> {
        self.print(&resource, || tables::of(std::slice::from_ref(&resource)))
    }

    pub fn list<R: Resource>(self, mut resources: Vec<R>) -> Result<()> {
        resources.sort_by_cached_key(|resource| {
            resource.metadata().map(|metadata| (metadata.atespace.clone(), metadata.name.clone()))
        });
        match self {
            Self::Table => emit(tables::of(&resources)),
            _ => self.print(&R::list(resources), String::new),
        }
    }

    pub fn deleted<R: Resource>(self, resource: R) -> Result<()> {
        let name = resource.metadata().map_or("", |metadata| &metadata.name);
        self.print(&resource, || format!("{} {name:?} deleted\n", R::NOUN))
    }

    /// One of a series of messages: a line of JSON, a YAML document, or else its form for people.
    pub fn streamed(self, message: &impl prost::Name, plain: impl FnOnce() -> String) -> Result<()> {
        emit(match self {
            Self::Table => plain(),
            Self::Json => format!("{}\n", manifest::to_json(message)?.parse::<serde_json::Value>()?),
            Self::Yaml => format!("---\n{}", manifest::to_yaml(message)?),
        })
    }

    /// The message as JSON or YAML, or else its form for people.
    pub fn print(self, message: &impl prost::Name, plain: impl FnOnce() -> String) -> Result<()> {
        emit(match self {
            Self::Table => plain(),
            Self::Json => manifest::to_json(message)?,
            Self::Yaml => manifest::to_yaml(message)?,
        })
    }
}

/// Whoever was reading has seen enough, as `head` does. It ends the program without complaint.
#[derive(Debug)]
pub struct ClosedStdout;

impl Display for ClosedStdout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

pub fn emit(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(anyhow::Error::msg(ClosedStdout)),
        other => other.context("cannot write to standard output"),
    }
}

/// A line on standard error. Messages may quote a workload's logs, so terminal escapes are removed.
pub fn note(message: impl Display) {
    let message = message.to_string().replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "");
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{message}");
}

/// An error and its causes, with a gRPC status cut down to its message.
pub fn explain(error: &anyhow::Error) -> String {
    let mut causes: Vec<_> = error
        .chain()
        .map(|cause| match cause.downcast_ref::<tonic::Status>() {
            Some(status) if status.message().is_empty() => status.code().description().to_owned(),
            Some(status) => status.message().to_owned(),
            None => cause.to_string(),
        })
        .filter(|cause| !cause.is_empty())
        .collect();
    causes.dedup();
    causes.join(": ")
}
