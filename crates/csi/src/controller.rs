//! A driver's controller, which makes volumes and attaches them to nodes.

use hibernal_api::volumes::{Entries, Volume};
use tonic::Code;
use tonic::transport::Channel;

use crate::proto::controller_client::ControllerClient;
use crate::proto::controller_service_capability::rpc::Type;
use crate::{DriverSpec, Error, Trust, call, capability, connect, or_gone, proto};

pub struct Controller {
    client: ControllerClient<Channel>,
    /// Some, as for NFS, leave all to the node.
    attaches: bool,
}

impl Controller {
    pub async fn connect(driver: &DriverSpec, trust: &Trust) -> Result<Self, Error> {
        let tls = driver.tls.enabled.then(|| trust.config(&driver.tls));
        let mut client = ControllerClient::new(connect::channel(&driver.controller_endpoint, tls).await?);
        let offered = client.controller_get_capabilities(proto::ControllerGetCapabilitiesRequest {});
        let offered = call("ControllerGetCapabilities", offered).await?.capabilities;
        let offers = |wanted| offered.iter().filter_map(|it| it.rpc).any(|it| it.r#type() == wanted);
        if !offers(Type::CreateDeleteVolume) {
            return Err(Error::new("CreateVolume", Code::Unimplemented, "the driver does not make volumes"));
        }
        Ok(Self { attaches: offers(Type::PublishUnpublishVolume), client })
    }

    /// The volume with its id. The same `name` gives the same volume.
    pub async fn create(&mut self, name: String, volume: &Volume) -> Result<Volume, Error> {
        let place = volume.ordered_for.clone().filter(|place| !place.segments.is_empty());
        let request = proto::CreateVolumeRequest {
            name,
            capacity_range: Some(proto::CapacityRange { required_bytes: volume.capacity_bytes }),
            volume_capabilities: vec![capability(volume)],
            parameters: volume.parameters.clone(),
            accessibility_requirements: place.map(|place| proto::TopologyRequirement {
                requisite: vec![place.clone()],
                preferred: vec![place],
            }),
        };
        let made = call("CreateVolume", self.client.create_volume(request)).await?.volume;
        let made = (made.filter(|made| !made.volume_id.is_empty()))
            .ok_or_else(|| Error::new("CreateVolume", Code::Internal, "the driver gave no id"))?;
        Ok(Volume {
            id: made.volume_id,
            context: made.volume_context,
            topologies: made.accessible_topology,
            ..volume.clone()
        })
    }

    pub async fn delete(&mut self, volume: &Volume) -> Result<(), Error> {
        let request = proto::DeleteVolumeRequest { volume_id: volume.id.clone() };
        or_gone(call("DeleteVolume", self.client.delete_volume(request)).await)
    }

    /// To the node that the volume names. Returns what that node must be told.
    pub async fn attach(&mut self, volume: &Volume) -> Result<Entries, Error> {
        if !self.attaches {
            return Ok(Entries::new());
        }
        let request = proto::ControllerPublishVolumeRequest {
            volume_id: volume.id.clone(),
            node_id: volume.attached_to.clone(),
            volume_capability: Some(capability(volume)),
            volume_context: volume.context.clone(),
        };
        Ok(call("ControllerPublishVolume", self.client.controller_publish_volume(request))
            .await?
            .publish_context)
    }

    /// NOT_FOUND is a failure here: by it a driver says that it cannot vouch for the detachment.
    pub async fn detach(&mut self, volume: &Volume) -> Result<(), Error> {
        if !self.attaches {
            return Ok(());
        }
        let (volume_id, node_id) = (volume.id.clone(), volume.attached_to.clone());
        let request = proto::ControllerUnpublishVolumeRequest { volume_id, node_id };
        call("ControllerUnpublishVolume", self.client.controller_unpublish_volume(request)).await.map(drop)
    }
}
