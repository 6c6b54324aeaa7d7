//! Results go to standard output; everything else goes to standard error.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::thread;

use anyhow::{Context, Result};
use hibernal_api::ate::ObjectRef;
use hibernal_api::manifest;

use super::tables::{self, Resource};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    #[default]
    Table,
    Json,
    Yaml,
}

/// How many resources of a long list are converted at once. Their trees then stay in a core's cache.
const BATCH: usize = 32;

impl Output {
    /// Loads the descriptors that JSON and YAML need, which takes as long as connecting does, meanwhile.
    pub fn prepare(self) {
        if self != Self::Table {
            // Without the thread they are loaded when they are needed.
            let _ = thread::Builder::new().spawn(move || self.encode(&ObjectRef::default()));
        }
    }

    pub fn one<R: Resource>(self, resource: R) -> Result<()> {
        self.print(&resource, || tables::of(std::slice::from_ref(&resource)))
    }

    pub fn list<R: Resource>(self, mut resources: Vec<R>) -> Result<()> {
        fn key<R: Resource>(resource: &R) -> Option<(&str, &str)> {
            resource.metadata().map(|metadata| (&*metadata.atespace, &*metadata.name))
        }
        resources.sort_by(|a, b| key(a).cmp(&key(b)));
        match self {
            Self::Table => emit(tables::of(&resources)),
            _ => {
                let mut rest = resources.into_iter();
                let batches = (0..rest.len().div_ceil(BATCH).max(1))
                    .map(|_| R::list(rest.by_ref().take(BATCH).collect()));
                emit(self.join(&self.encode_each(&batches.collect::<Vec<_>>())?))
            }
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
        emit(if self == Self::Table { plain() } else { self.encode(message)? })
    }

    fn encode(self, message: &impl prost::Name) -> Result<String> {
        Ok(if self == Self::Yaml { manifest::to_yaml(message)? } else { manifest::to_json(message)? })
    }

    /// On every core.
    fn encode_each<M: prost::Name>(self, messages: &[M]) -> Result<Vec<String>> {
        if let [only] = messages {
            return Ok(vec![self.encode(only)?]);
        }
        let mut texts: Vec<_> = messages.iter().map(|_| Ok(String::new())).collect();
        let share = messages.len().div_ceil(hibernal_api::cores());
        thread::scope(|scope| {
            for (messages, texts) in messages.chunks(share).zip(texts.chunks_mut(share)) {
                scope
                    .spawn(move || messages.iter().zip(texts).for_each(|(it, text)| *text = self.encode(it)));
            }
        });
        texts.into_iter().collect()
    }

    /// One list from several, none of them empty. They differ only in the lines of their items.
    fn join(self, lists: &[String]) -> String {
        let (opening_lines, separator, end) =
            if self == Self::Yaml { (1, "", "") } else { (2, ",\n", "\n  ]\n}\n") };
        let mut whole = String::with_capacity(lists.iter().map(String::len).sum());
        for list in lists {
            if whole.is_empty() {
                whole += list;
            } else {
                whole.truncate(whole.len() - end.len());
                whole.extend([separator, list.splitn(opening_lines + 1, '\n').last().unwrap_or_default()]);
            }
        }
        whole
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

#[cfg(test)]
mod tests {
    use hibernal_api::ate::Actor;

    use super::*;

    #[test]
    fn a_list_in_batches_reads_as_it_would_whole() {
        let actor = |number: usize| {
            let parameters = [("text".into(), format!("{number}\n  ]\n}}\n"))].into();
            Actor { parameters, public_ports: vec![80; number % 2], ..Default::default() }
        };
        let actors: Vec<_> = (0..7).map(actor).chain([Actor::default()]).collect();
        for output in [Output::Json, Output::Yaml] {
            let whole = output.encode(&Actor::list(actors.clone())).unwrap();
            for batch in [1, 3, 8] {
                let lists: Vec<_> = actors.chunks(batch).map(|some| Actor::list(some.to_vec())).collect();
                assert_eq!(output.join(&output.encode_each(&lists).unwrap()), whole);
            }
        }
    }
}
