//! Snapshots are tags named `e2b-SOURCE-RANDOM[-NAME]`.
//!
//! SOURCE is the start of the sandbox's id, which must be known after the sandbox has gone. RANDOM lets a
//! name pass to a new snapshot before the old one is deleted.

use std::time::{SystemTime, UNIX_EPOCH};

use hibernal_api::ate::{
    CreateTagRequest, DeleteTagRequest, ListOptions, ListTagsRequest, ResourceMetadata, Tag, TagScope,
};
use hibernal_api::names::Label;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;
use uuid::Uuid;

use super::Caller;
use super::page::Page;
use crate::sandbox::{Sandbox, fidelity, time};
use crate::wire::{self, Query, Response, Unserved};
use hibernal_api::client::{Result, optional, patiently};

const PREFIX: &str = "e2b-";
const SOURCE_LENGTH: usize = 10;
const RANDOM_LENGTH: usize = 6;
/// With the rest, it fits in a tag's name.
const MAX_NAME_LENGTH: usize = 40;
/// E2B's ids end in the tag of a build. Here each has only one.
const BUILD: &str = ":default";

#[derive(Deserialize)]
pub struct Take {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    unserved: Unserved,
}

pub struct Snapshot {
    pub tag: String,
    pub template_uid: String,
    source: String,
    name: Option<String>,
    time: SystemTime,
}

impl Snapshot {
    /// `None` for a tag that E2B did not make.
    fn of(tag: Tag) -> Option<Self> {
        let metadata = tag.metadata?;
        let mut parts = metadata.name.strip_prefix(PREFIX)?.splitn(3, '-');
        let (source, random) = (parts.next()?, parts.next()?);
        ((source.len(), random.len()) == (SOURCE_LENGTH, RANDOM_LENGTH)).then_some(Self {
            tag: metadata.name.clone(),
            template_uid: tag.status?.actor_template_uid,
            source: source.into(),
            name: parts.next().map(String::from),
            time: time(metadata.create_time).unwrap_or(UNIX_EPOCH),
        })
    }

    fn id(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.tag)
    }

    fn shown(&self) -> Value {
        let id = format!("{}{BUILD}", self.id());
        json!({"snapshotID": id, "names": self.name.as_ref().map(|_| &id).as_slice()})
    }
}

/// A template's or snapshot's id, without its build.
pub fn bare(id: &str) -> &str {
    id.strip_suffix(BUILD).unwrap_or(id)
}

impl Caller {
    pub async fn take_snapshot(&self, sandbox: &Sandbox, request: Take) -> Result<Response> {
        request.unserved.refuse()?;
        let (source, random) = (sandbox.id.to_string(), Uuid::new_v4().to_string());
        let mut tag = format!("{PREFIX}{source:.SOURCE_LENGTH$}-{random:.RANDOM_LENGTH$}");
        let mut replaced = Vec::new();
        if let Some(name) = request.name.as_deref().map(bare) {
            self.check_name(name).await?;
            replaced = self.snapshots_named(name).await?;
            tag = format!("{tag}-{name}");
        }
        let tag = Tag {
            metadata: Some(ResourceMetadata {
                atespace: self.atespace.clone(),
                name: tag,
                ..Default::default()
            }),
            source_actor: sandbox.reference(),
            scope: TagScope::Atespace.into(),
            status: None,
        };
        let fidelity = fidelity(request.memory.unwrap_or(true)).into();
        let request = CreateTagRequest { tag: Some(tag), live: true, fidelity };
        let tag = patiently(async || self.api.control().create_tag(request.clone()).await).await?;
        self.remove(&replaced).await?;
        Ok(wire::json(StatusCode::CREATED, &Snapshot::of(tag.into_inner()).map(|it| it.shown())))
    }

    pub async fn list_snapshots(&self, query: &Query) -> Result<Response> {
        let mut page = Page::new(query)?;
        let listed = self.for_each_snapshot(|snapshot| {
            if query.get("sandboxID").is_none_or(|id| id.starts_with(&snapshot.source))
                && query.get("name").is_none_or(|name| bare(name) == snapshot.id())
            {
                page.offer(snapshot.time, &snapshot.tag, snapshot.shown());
            }
        });
        listed.await?;
        Ok(page.respond(&page.items().cloned().collect::<Vec<_>>()))
    }

    pub async fn delete_snapshot(&self, id: &str) -> Result<Response> {
        let snapshots = self.snapshots_named(id).await?;
        if !snapshots.is_empty() {
            self.remove(&snapshots).await.map(|()| wire::no_content())
        } else if self.template(bare(id)).await?.is_some() {
            Err(Status::invalid_argument(format!("{id} is a template; delete it with `hibernal delete`")))
        } else {
            Err(Status::not_found(format!("snapshot {id} was not found")))
        }
    }

    /// The newest is last. There are several only if they were taken at once.
    pub async fn snapshots_named(&self, id: &str) -> Result<Vec<Snapshot>> {
        let mut found = Vec::new();
        self.for_each_snapshot(|snapshot| found.extend((snapshot.id() == bare(id)).then_some(snapshot)))
            .await?;
        found.sort_by_key(|snapshot| snapshot.time);
        Ok(found)
    }

    async fn check_name(&self, name: &str) -> Result<()> {
        let problem = match name.parse::<Label>() {
            _ if name.len() > MAX_NAME_LENGTH => format!("use at most {MAX_NAME_LENGTH} characters"),
            Err(error) => error.to_string(),
            Ok(_) if self.template(name).await?.is_some() => format!("{name} is the name of a template"),
            Ok(_) => return Ok(()),
        };
        Err(Status::invalid_argument(format!("name: {problem}")))
    }

    async fn remove(&self, snapshots: &[Snapshot]) -> Result<()> {
        for snapshot in snapshots {
            let request = DeleteTagRequest { tag: Some(self.named(&snapshot.tag)), options: None };
            optional(self.api.control().delete_tag(request).await)?;
        }
        Ok(())
    }

    async fn for_each_snapshot(&self, mut visit: impl FnMut(Snapshot)) -> Result<()> {
        let mut options = ListOptions::default();
        loop {
            let request = ListTagsRequest { atespace: self.atespace.clone(), options: Some(options) };
            let page = self.api.control().list_tags(request).await?.into_inner();
            page.tags.into_iter().filter_map(Snapshot::of).for_each(&mut visit);
            if page.next_page_token.is_empty() {
                return Ok(());
            }
            options = ListOptions { page_token: page.next_page_token, page_size: 0 };
        }
    }
}
