//! Listing actors, and what they can be made from.

use std::collections::BTreeMap;

use hibernal_api::ate::{self, Actor, ActorTemplate, GoldenSnapshotMode, ResourceMetadata, Tag};
use hibernal_api::client::Result;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Tool;
use crate::caller::Caller;

const PAGE_SIZE: i32 = 100;

/// List the actors in an atespace, which is a namespace, with their states. It wakes none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Actors {
    /// Leave it out for your default one.
    atespace: Option<String>,
    /// Only actors with all of these labels.
    labels: Option<BTreeMap<String, String>>,
    /// The next_page_token of the call before.
    page_token: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ActorPage {
    atespace: String,
    actors: Vec<ActorSummary>,
    /// Present if there may be more.
    #[serde(skip_serializing_if = "String::is_empty")]
    next_page_token: String,
}

#[derive(Serialize, JsonSchema)]
pub struct ActorSummary {
    /// ATESPACE/NAME, for the other tools' actor argument.
    actor: String,
    /// Such as running, suspended or crashed. A suspended actor wakes when it is used.
    state: String,
    template: String,
    created: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
    /// Why it crashed.
    #[serde(skip_serializing_if = "Option::is_none")]
    crash: Option<String>,
}

impl From<Actor> for ActorSummary {
    fn from(actor: Actor) -> Self {
        let (status, template) = (actor.status.unwrap_or_default(), actor.actor_template.unwrap_or_default());
        Self {
            actor: path(&actor.metadata),
            state: status.state().as_str_name().trim_start_matches("ACTOR_STATE_").to_lowercase(),
            template: format!("{}/{}", template.atespace, template.name),
            created: time(actor.metadata.and_then(|metadata| metadata.create_time)),
            labels: actor.labels,
            crash: status.crash.map(|crash| crash.message),
        }
    }
}

impl Tool for Actors {
    type Output = ActorPage;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<ActorPage> {
        let atespace = caller.atespace(self.atespace).await?;
        let selector = self.labels.map(|match_labels| ate::Selector { match_labels });
        let mut page_token = self.page_token.unwrap_or_default();
        loop {
            let request = ate::ListActorsRequest {
                atespace: atespace.clone(),
                options: Some(ate::ListOptions { page_size: PAGE_SIZE, page_token }),
                selector: selector.clone(),
                ..Default::default()
            };
            let ate::ListActorsResponse { actors, next_page_token } =
                caller.control().list_actors(request).await?.into_inner();
            // A selector may leave a page empty, which a model would take for the end.
            if !actors.is_empty() || next_page_token.is_empty() {
                let actors = actors.into_iter().map(Into::into).collect();
                return Ok(ActorPage { atespace, actors, next_page_token });
            }
            page_token = next_page_token;
        }
    }
}

/// List what create_actor can start from in an atespace: templates, which are prepared environments, and
/// tags, which are saved snapshots of actors.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Templates {
    /// Leave it out for your default one.
    atespace: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Origins {
    templates: Vec<TemplateSummary>,
    tags: Vec<TagSummary>,
    /// Whether there are more than the 100 of each that are shown.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct TemplateSummary {
    template: String,
    /// Of the container in which commands run.
    image: String,
    /// ready, building, or failed and why.
    state: String,
}

#[derive(Serialize, JsonSchema)]
struct TagSummary {
    tag: String,
    created: String,
}

impl Tool for Templates {
    type Output = Origins;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<Origins> {
        let atespace = caller.atespace(self.atespace).await?;
        let options = Some(ate::ListOptions { page_size: PAGE_SIZE, ..Default::default() });
        let request = ate::ListActorTemplatesRequest { atespace: atespace.clone(), options: options.clone() };
        let templates = caller.control().list_actor_templates(request).await?.into_inner();
        let tags = caller.control().list_tags(ate::ListTagsRequest { atespace, options }).await?.into_inner();
        let tag = |Tag { metadata, .. }| TagSummary {
            tag: path(&metadata),
            created: time(metadata.and_then(|metadata| metadata.create_time)),
        };
        Ok(Origins {
            truncated: !templates.next_page_token.is_empty() || !tags.next_page_token.is_empty(),
            templates: templates.actor_templates.into_iter().map(template).collect(),
            tags: tags.tags.into_iter().map(tag).collect(),
        })
    }
}

fn template(template: ActorTemplate) -> TemplateSummary {
    let golden = template.status.and_then(|status| status.golden_snapshot_status).unwrap_or_default();
    let config =
        template.snapshot_config.and_then(|config| config.golden_snapshot_config).unwrap_or_default();
    let state = match golden.error_message.lines().next() {
        Some(error) => format!("failed: {error}"),
        None if golden.golden_tag.is_some() || config.mode() == GoldenSnapshotMode::Disabled => {
            "ready".into()
        }
        None => "building".into(),
    };
    let image = template.containers.into_iter().next().unwrap_or_default().image;
    TemplateSummary { template: path(&template.metadata), image, state }
}

pub fn path(metadata: &Option<ResourceMetadata>) -> String {
    metadata.as_ref().map(|it| format!("{}/{}", it.atespace, it.name)).unwrap_or_default()
}

fn time(time: Option<prost_types::Timestamp>) -> String {
    prost_types::Timestamp { nanos: 0, ..time.unwrap_or_default() }.to_string()
}
