//! The files that tell a workload who it is.

use std::io;

use hibernal_api::ate::{ActorMetadataField, ActorTemplate};
use hibernal_api::node::{ActorId, Introduction, Template};
use hibernal_sandbox::Sandbox;

/// Programs written before v1 wait until their atespace is anything else.
const PRE_V1_GOLDEN_ATESPACE: &str = "ate-golden";

/// What a workload reads in its systemInfo volumes, and in `/.hibernal/actor`.
pub struct Identity<'a> {
    atespace: &'a str,
    name: &'a str,
    uid: &'a str,
}

impl<'a> Identity<'a> {
    pub fn of(actor: &'a ActorId) -> Self {
        Self { atespace: actor.key.atespace.as_str(), name: actor.key.name.as_str(), uid: &actor.uid }
    }

    /// The same in a golden build and in each spare, so that a workload sees no change until it has an actor.
    pub fn golden(template: &'a Template) -> Self {
        let atespace = match (&template.definition.pre_v1, &template.definition.metadata) {
            (None, Some(metadata)) => &metadata.atespace,
            _ => PRE_V1_GOLDEN_ATESPACE,
        };
        Self { atespace, name: &template.uid, uid: &template.uid }
    }

    pub fn publish(&self, template: &ActorTemplate, sandbox: &Sandbox) -> io::Result<()> {
        for volume in &template.volumes {
            let sources = volume.system_info.iter().flat_map(|info| &info.data_sources);
            for item in sources.flat_map(|source| &source.actor_metadata).flat_map(|metadata| &metadata.items)
            {
                let value = match item.field() {
                    ActorMetadataField::Atespace => self.atespace,
                    ActorMetadataField::Name => self.name,
                    ActorMetadataField::Uid | ActorMetadataField::Unspecified => self.uid,
                };
                sandbox.publish(&volume.name, &item.path, value)?;
            }
        }
        let files = [("atespace", self.atespace), ("name", self.name), ("uid", self.uid)];
        files.into_iter().try_for_each(|(name, contents)| sandbox.publish_to_all(name, contents))
    }
}

/// The generation comes last, so that a workload that waits for it finds the rest.
pub fn introduce(introduction: &Introduction, sandbox: &Sandbox) -> io::Result<()> {
    sandbox.publish_to_all("labels.json", &serde_json::to_string(&introduction.labels)?)?;
    sandbox.publish_to_all("parameters.json", &serde_json::to_string(&introduction.parameters)?)?;
    sandbox.publish_to_all("generation", &introduction.generation.to_string())
}
