//! A driver's part on one node, which mounts volumes there.

use hibernal_api::volumes::{Attachment, VolumeHost};
use tonic::Code;
use tonic::transport::Channel;

use crate::proto::node_client::NodeClient;
use crate::proto::node_service_capability::rpc::Type;
use crate::{Error, call, capability, connect, or_gone, proto};

pub struct NodePlugin {
    client: NodeClient<Channel>,
    stages: bool,
}

impl NodePlugin {
    pub async fn connect(socket: &str) -> Result<Self, Error> {
        let mut client = NodeClient::new(connect::channel(socket, None).await?);
        let offered = client.node_get_capabilities(proto::NodeGetCapabilitiesRequest {});
        let offered = call("NodeGetCapabilities", offered).await?.capabilities;
        let stages = offered.iter().filter_map(|it| it.rpc).any(|it| it.r#type() == Type::StageUnstageVolume);
        Ok(Self { client, stages })
    }

    pub async fn host(&mut self) -> Result<VolumeHost, Error> {
        let info = call("NodeGetInfo", self.client.node_get_info(proto::NodeGetInfoRequest {})).await?;
        if info.node_id.is_empty() {
            return Err(Error::new("NodeGetInfo", Code::Internal, "the driver gave no id"));
        }
        Ok(VolumeHost { id: info.node_id, topology: info.accessible_topology.unwrap_or_default() })
    }

    /// `staging` and the parent of `target` must exist.
    pub async fn mount(&mut self, attachment: &Attachment, staging: &str, target: &str) -> Result<(), Error> {
        let Attachment { volume, context, .. } = attachment;
        if self.stages {
            let request = proto::NodeStageVolumeRequest {
                volume_id: volume.id.clone(),
                publish_context: context.clone(),
                staging_target_path: staging.into(),
                volume_capability: Some(capability(volume)),
                volume_context: volume.context.clone(),
            };
            call("NodeStageVolume", self.client.node_stage_volume(request)).await?;
        }
        let request = proto::NodePublishVolumeRequest {
            volume_id: volume.id.clone(),
            publish_context: context.clone(),
            staging_target_path: if self.stages { staging.into() } else { String::new() },
            target_path: target.into(),
            volume_capability: Some(capability(volume)),
            volume_context: volume.context.clone(),
        };
        call("NodePublishVolume", self.client.node_publish_volume(request)).await.map(drop)
    }

    pub async fn unpublish(&mut self, volume_id: &str, target: &str) -> Result<(), Error> {
        let request =
            proto::NodeUnpublishVolumeRequest { volume_id: volume_id.into(), target_path: target.into() };
        or_gone(call("NodeUnpublishVolume", self.client.node_unpublish_volume(request)).await)
    }

    pub async fn unstage(&mut self, volume_id: &str, staging: &str) -> Result<(), Error> {
        if !self.stages {
            return Ok(());
        }
        let request = proto::NodeUnstageVolumeRequest {
            volume_id: volume_id.into(),
            staging_target_path: staging.into(),
        };
        or_gone(call("NodeUnstageVolume", self.client.node_unstage_volume(request)).await)
    }
}
