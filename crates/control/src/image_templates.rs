//! The templates that the server makes for actors that are launched straight from an image.

use std::time::{Duration, SystemTime};

use hibernal_api::ate::{
    self, ActorTemplate, DeleteOptions, GoldenSnapshotMode, ObjectRef, SnapshotFidelity,
};
use hibernal_api::hibernal::FromImage;
use hibernal_store::{Record, TemplateRecord};
use prost::Message;
use tonic::Code;

use crate::Control;
use crate::clones::named;
use crate::errors::{OnRecord, Result};

/// A younger one stays though it has no actor, so that a run of launches keeps its prepared sandboxes.
const SHORTEST_LIFE: Duration = Duration::from_mins(5);

impl Control {
    pub(crate) async fn template_for_image(
        &self,
        atespace: &str,
        image: &FromImage,
        pinned: &str,
    ) -> Result<TemplateRecord> {
        let container = ate::Container {
            name: "main".into(),
            image: pinned.into(),
            command: image.command.clone(),
            env: image.env.clone(),
            guest_only: image.command.is_empty(),
            runs_to_completion: !image.command.is_empty(),
            ..Default::default()
        };
        let mut template = ActorTemplate {
            containers: vec![container],
            resources: Some(ate::ResourceRequirements { limits: image.limits }),
            snapshot_config: Some(ate::SnapshotConfig {
                preferred_fidelity: SnapshotFidelity::Memory.into(),
                golden_snapshot_config: Some(ate::GoldenSnapshotConfig {
                    mode: GoldenSnapshotMode::Disabled.into(),
                }),
                ..Default::default()
            }),
            ..Default::default()
        };
        let hash = blake3::hash(&template.encode_to_vec()).to_hex();
        let name = ObjectRef { atespace: atespace.into(), name: format!("image-{hash:.20}") };
        if let Some(found) = self.find(&name).await? {
            return Ok(found);
        }
        template.metadata = Some(named(&name));
        let mut record = TemplateRecord { template, is_for_image: true, ..Default::default() };
        record.golden_status_mut();
        match self.create(record).await {
            Err(taken) if taken.code() == Code::AlreadyExists => self.referenced(&name).await,
            created => created,
        }
    }

    /// The old ones that nothing uses, and with an atespace its young ones too.
    pub(crate) async fn remove_idle_image_templates(&self, atespace: Option<&str>) -> Result<()> {
        for template in self.store.idle_image_templates().await.or_internal()? {
            let created = template.metadata().create_time.and_then(|time| SystemTime::try_from(time).ok());
            let is_old = created.is_some_and(|created| created + SHORTEST_LIFE < SystemTime::now());
            if is_old || atespace == Some(&template.metadata().atespace) {
                self.delete_template(template.reference(), DeleteOptions::default()).await?;
            }
        }
        Ok(())
    }
}
