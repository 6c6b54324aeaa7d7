//! Points the API's complaints about a message back at its manifest.

use super::ManifestError;
use super::tree::{Node, Value};

#[derive(Debug)]
pub struct Origin {
    file: String,
    request_field: &'static str,
    root: Node,
}

impl Origin {
    pub(super) fn new(file: &str, request_field: &'static str, root: Node) -> Self {
        Self { file: file.to_owned(), request_field, root }
    }

    /// A complaint that leads with a field's path gets that field's line, or its nearest parent's, and
    /// a manifest's spelling of the path. Any other gets the document's first line.
    pub fn locate(&self, complaint: &str) -> ManifestError {
        let (mut node, mut line) = (&self.root, self.root.line);
        let mut problem = complaint.to_owned();
        let within = complaint.strip_prefix(self.request_field).and_then(|rest| rest.strip_prefix('.'));
        if let Some((path, rest)) = within.map(split_path) {
            let path = camel_case(path);
            for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
                let Some(found) = child(node, step) else { break };
                (line, node) = found;
            }
            problem = path + rest;
        }
        ManifestError { file: self.file.clone(), line: Some(line), problem }
    }
}

/// The path ends at its colon, or at a quoted map key, which is the user's own text.
fn split_path(complaint: &str) -> (&str, &str) {
    complaint.split_at(complaint.find([':', '"']).unwrap_or(0))
}

fn camel_case(path: &str) -> String {
    let mut words = path.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |mut joined, word| {
        let mut letters = word.chars();
        joined.extend(letters.next().map(|initial| initial.to_ascii_uppercase()));
        joined + letters.as_str()
    })
}

fn child<'a>(node: &'a Node, step: &str) -> Option<(u64, &'a Node)> {
    match &node.value {
        Value::Map(entries) => {
            entries.iter().find(|entry| entry.is(step)).map(|entry| (entry.line, &entry.node))
        }
        Value::List(items) => items.get(step.parse::<usize>().ok()?).map(|item| (item.line, item)),
        _ => None,
    }
}
