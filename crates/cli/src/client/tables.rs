//! How each resource looks in a table.

use std::time::SystemTime;

use hibernal_api::ate::{self, ResourceMetadata};
use hibernal_api::hibernal;

use super::{actor, calls, secret, template};

const GAP: usize = 3;
const MAX_ERROR_WIDTH: usize = 80;
pub const NONE: &str = "<none>";

pub trait Resource: prost::Name + Sized {
    const NOUN: &str;
    const COLUMNS: &[&str];
    /// Whether the last column is left out when no row has a value for it.
    const LAST_IS_OPTIONAL: bool = false;
    /// What a list is printed as in JSON and YAML.
    type List: prost::Name;

    fn metadata(&self) -> Option<&ResourceMetadata>;
    fn list(items: Vec<Self>) -> Self::List;
    fn row(&self) -> Vec<String>;
}

impl Resource for ate::Atespace {
    const NOUN: &str = "atespace";
    const COLUMNS: &[&str] = &["NAME", "AGE"];
    type List = ate::ListAtespacesResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(atespaces: Vec<Self>) -> Self::List {
        Self::List { atespaces, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        vec![calls::reference(&self.metadata).name, age(self)]
    }
}

impl Resource for ate::ActorTemplate {
    const NOUN: &str = "actor-template";
    const COLUMNS: &[&str] = &["ATESPACE", "NAME", "GOLDEN TAG", "ERROR", "AGE"];
    type List = ate::ListActorTemplatesResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(actor_templates: Vec<Self>) -> Self::List {
        Self::List { actor_templates, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let ate::ObjectRef { atespace, name } = calls::reference(&self.metadata);
        let golden = template::golden(self);
        let tag = match golden.golden_tag {
            _ if template::golden_is_disabled(self) => "DISABLED".into(),
            tag => tag.unwrap_or_default().name,
        };
        vec![atespace, name, tag, shorten(&golden.error_message), age(self)]
    }
}

impl Resource for ate::Actor {
    const NOUN: &str = "actor";
    const COLUMNS: &[&str] = &[
        "ATESPACE",
        "NAME",
        "TEMPLATE",
        "STATE",
        "WORKER POD",
        "WORKER IP",
        "VERSION",
        "AGE",
        "TIER",
        "EXIT CODE",
    ];
    const LAST_IS_OPTIONAL: bool = true;
    type List = ate::ListActorsResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(actors: Vec<Self>) -> Self::List {
        Self::List { actors, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let ResourceMetadata { atespace, name, version, .. } = self.metadata.clone().unwrap_or_default();
        let worker = self.status.as_ref().and_then(|status| status.worker_assignment.as_ref());
        let completion = self.status.as_ref().and_then(|status| status.completion);
        vec![
            atespace,
            name,
            self.actor_template.as_ref().map_or(NONE.into(), calls::path),
            actor::state(self).as_str_name().into(),
            worker.map_or(NONE, |worker| &worker.worker_pod).into(),
            worker.and_then(|worker| worker.worker_pod_ips.first()).map_or(NONE, |ip| ip).into(),
            version.to_string(),
            age(self),
            bare(self.status.as_ref().map(ate::ActorStatus::tier).unwrap_or_default().as_str_name()),
            completion.map_or(NONE.into(), |completion| completion.exit_code.to_string()),
        ]
    }
}

impl Resource for ate::Tag {
    const NOUN: &str = "tag";
    const COLUMNS: &[&str] = &["ATESPACE", "NAME", "SCOPE", "SOURCE ACTOR", "FIDELITY", "AGE"];
    type List = ate::ListTagsResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(tags: Vec<Self>) -> Self::List {
        Self::List { tags, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let ate::ObjectRef { atespace, name } = calls::reference(&self.metadata);
        let snapshot = self.status.clone().and_then(|status| status.snapshot).unwrap_or_default();
        vec![
            atespace,
            name,
            bare(self.scope().as_str_name()),
            self.source_actor.as_ref().map_or(NONE, |actor| &actor.name).into(),
            bare(snapshot.fidelity().as_str_name()),
            age(self),
        ]
    }
}

impl Resource for ate::Worker {
    const NOUN: &str = "worker";
    const COLUMNS: &[&str] = &["NAME", "NAMESPACE", "POOL", "POD", "STATE", "ACTORS", "AGE"];
    type List = ate::ListWorkersResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(workers: Vec<Self>) -> Self::List {
        Self::List { workers, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let status = self.status.clone().unwrap_or_default();
        vec![
            calls::reference(&self.metadata).name,
            self.worker_namespace.clone(),
            self.worker_pool.clone(),
            self.worker_pod.clone(),
            status.state().as_str_name().into(),
            status.allocated.unwrap_or_default().actors.to_string(),
            age(self),
        ]
    }
}

impl Resource for hibernal::Secret {
    const NOUN: &str = "secret";
    const COLUMNS: &[&str] = &["ATESPACE", "NAME", "GRANTED TO", "URI", "VERSION", "AGE"];
    type List = hibernal::ListSecretsResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(secrets: Vec<Self>) -> Self::List {
        Self::List { secrets, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let ResourceMetadata { atespace, name, version, .. } = self.metadata.clone().unwrap_or_default();
        let uri = secret::uri(&calls::reference(&self.metadata));
        vec![atespace, name, or_none(&self.granted_atespaces.join(",")), uri, version.to_string(), age(self)]
    }
}

impl Resource for hibernal::Token {
    const NOUN: &str = "token";
    const COLUMNS: &[&str] = &["NAME", "USER", "DESCRIPTION", "EXPIRES", "AGE"];
    type List = hibernal::ListTokensResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(tokens: Vec<Self>) -> Self::List {
        Self::List { tokens, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let name = calls::reference(&self.metadata).name;
        vec![name, or_none(&self.user), shorten(&self.description), until(self.expire_time), age(self)]
    }
}

impl Resource for hibernal::Member {
    const NOUN: &str = "member";
    const COLUMNS: &[&str] = &["NAME", "ROLE", "NAMESPACE", "POD", "AGE"];
    type List = hibernal::ListMembersResponse;

    fn metadata(&self) -> Option<&ResourceMetadata> {
        self.metadata.as_ref()
    }

    fn list(members: Vec<Self>) -> Self::List {
        Self::List { members, ..Default::default() }
    }

    fn row(&self) -> Vec<String> {
        let (name, role) =
            (calls::reference(&self.metadata).name, format!("{:?}", self.role()).to_lowercase());
        vec![name, role, or_none(&self.pod_namespace), or_none(&self.pod), age(self)]
    }
}

pub fn of<R: Resource>(resources: &[R]) -> String {
    let rows: Vec<_> = resources.iter().map(R::row).collect();
    let is_unused = R::LAST_IS_OPTIONAL && rows.iter().all(|row| row.last().is_some_and(|cell| cell == NONE));
    render(&R::COLUMNS[..R::COLUMNS.len() - usize::from(is_unused)], rows)
}

pub fn render(columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    Table::new(columns).lines(rows)
}

/// One that is printed in parts. Its columns widen as they must, and never narrow.
pub struct Table {
    /// Until it has been printed.
    header: Option<Vec<String>>,
    widths: Vec<usize>,
}

impl Table {
    pub fn new(columns: &[&str]) -> Self {
        Self {
            header: Some(columns.iter().map(|&column| column.into()).collect()),
            widths: vec![0; columns.len()],
        }
    }

    pub fn lines(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        let rows: Vec<Vec<String>> = self.header.take().into_iter().chain(rows).collect();
        for (column, width) in self.widths.iter_mut().enumerate() {
            *width = rows.iter().map(|row| row[column].chars().count()).fold(*width, usize::max);
        }
        let blank = " ".repeat(self.widths.iter().max().unwrap_or(&0) + GAP);
        let mut text = String::new();
        for row in rows {
            let start = text.len();
            for (cell, width) in row.iter().zip(&self.widths) {
                text.extend([cell, &blank[..width + GAP - cell.chars().count()]]);
            }
            text.truncate(start + text[start..].trim_end().len());
            text.push('\n');
        }
        text
    }
}

/// The last word of an enum value's name: `RESIDENT` for `TIER_RESIDENT`.
pub fn bare(name: &str) -> String {
    name.rsplit('_').next().filter(|word| *word != "UNSPECIFIED").unwrap_or(NONE).into()
}

/// Other users choose some of this text, so terminal escapes are removed.
pub fn or_none(text: &str) -> String {
    if text.is_empty() { NONE.into() } else { text.replace(char::is_control, "") }
}

/// The start of the first line.
pub fn shorten(message: &str) -> String {
    let message = message.trim_end();
    let start: String = message.chars().take_while(|c| !c.is_control()).take(MAX_ERROR_WIDTH).collect();
    if start.len() < message.len() { start + "..." } else { start }
}

fn age(resource: &impl Resource) -> String {
    since(resource.metadata().and_then(|metadata| metadata.create_time))
}

pub fn until(end: Option<prost_types::Timestamp>) -> String {
    end.map_or("never".into(), |end| prost_types::Timestamp { nanos: 0, ..end }.to_string())
}

pub fn since(time: Option<prost_types::Timestamp>) -> String {
    let Some(Ok(time)) = time.map(SystemTime::try_from) else { return NONE.into() };
    match time.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_errors_stay_on_one_line() {
        let rows = [vec!["counter".into(), shorten("Exited: 1\nTraceback")], vec!["b".into(), String::new()]];
        assert_eq!(render(&["NAME", "ERROR"], rows), "NAME      ERROR\ncounter   Exited: 1...\nb\n");
    }
}
