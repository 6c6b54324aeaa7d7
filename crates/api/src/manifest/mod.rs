//! Manifests: messages in protobuf's JSON form, written as YAML or JSON.
//!
//! Reading goes from text to a tree of untyped scalars (`tree`), respells what predates v1
//! (`pre_v1`), and then gives each scalar the type of its field (`typed`).

mod duration;
mod origin;
mod pre_v1;
#[cfg(test)]
mod tests;
mod tree;
mod typed;
mod write;

use std::io::{self, Read};

pub use duration::{DurationError, parse_duration};
pub use origin::Origin;
pub use write::{WriteError, to_json, to_yaml};

use crate::ate::{AccessPolicy, ActorTemplate, EgressPolicy};
use crate::field::{Field, Violation};
use tree::{Node, Value};

pub const MAX_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{file}{}: {problem}", line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct ManifestError {
    file: String,
    line: Option<u64>,
    problem: String,
}

/// A message, and where in its file it was written.
#[derive(Debug)]
pub struct Document<M> {
    pub message: M,
    pub origin: Origin,
}

/// A message that people write in files.
pub trait Manifest: prost::Name + Default {
    const NOUN: &str;
    /// What the least one holds.
    const NEEDS: &str;
    /// Its field in a request, with which the API's complaints begin.
    const REQUEST_FIELD: &str;
}

impl Manifest for ActorTemplate {
    const NOUN: &str = "template";
    const NEEDS: &str = "metadata, containers and resources";
    const REQUEST_FIELD: &str = "actor_template";
}

impl Manifest for EgressPolicy {
    const NOUN: &str = "egress policy";
    const NEEDS: &str = "rules, or `rules: []` to allow nothing";
    const REQUEST_FIELD: &str = "egress_policy";
}

impl Manifest for AccessPolicy {
    const NOUN: &str = "access policy";
    const NEEDS: &str = "bindings, or `bindings: []` for none";
    const REQUEST_FIELD: &str = "access_policy";
}

/// Reads one or more messages. `file` is the name to use in errors.
///
/// Only names and types are checked here; the rules are in [`crate::admit`].
pub fn read<M: Manifest>(file: &str, input: impl Read) -> Result<Vec<Document<M>>, ManifestError> {
    let error = |line, problem| ManifestError { file: file.to_owned(), line, problem };
    let text = read_text(input).map_err(|problem| error(None, problem))?;
    let documents = tree::parse(&text).map_err(|problem| error(None, problem))?;
    let nodes: Vec<_> = documents.into_iter().flat_map(unwrap_list).collect();
    if nodes.is_empty() {
        return Err(error(None, format!("holds no {}; it needs {}", M::NOUN, M::NEEDS)));
    }
    let read = |mut node: Node| {
        if M::NAME == <ActorTemplate as prost::Name>::NAME {
            pre_v1::respell(&mut node)?;
        }
        Ok(Document { message: typed::read(&node)?, origin: Origin::new(file, M::REQUEST_FIELD, node) })
    };
    let messages: Result<_, Mistake> = nodes.into_iter().map(read).collect();
    messages.map_err(|mistake| error(Some(mistake.line), mistake.violation.to_string()))
}

fn read_text(input: impl Read) -> Result<String, String> {
    let mut input = input.take(MAX_BYTES as u64 + 1);
    let text = io::read_to_string(&mut input);
    if input.limit() == 0 {
        return Err(format!("is larger than {} MiB; split it", MAX_BYTES >> 20));
    }
    text.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => "is not UTF-8 text; save it as UTF-8".into(),
        _ => format!("cannot be read: {error}"),
    })
}

/// A document may also be a list of templates, bare or as `get -o yaml` prints one.
fn unwrap_list(mut document: Node) -> Vec<Node> {
    if matches!(&document.value, Value::Map(entries) if entries.len() == 1) {
        document = document.take("actorTemplates").unwrap_or(document);
    }
    match document.value {
        Value::List(items) => items,
        _ => vec![document],
    }
}

struct Mistake {
    line: u64,
    violation: Violation,
}

impl Mistake {
    fn new(line: u64, at: &Field, problem: impl std::fmt::Display) -> Self {
        Self { line, violation: at.violation(problem) }
    }
}
