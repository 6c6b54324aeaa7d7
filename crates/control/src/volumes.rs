//! External volumes. Every function here that takes a record expects its actor's lock to be held.
//!
//! The record says that a volume may exist, or may be attached, before its driver is asked, and says
//! otherwise only once the driver has answered. So whatever is cut short can be undone from the record,
//! and a volume leaves one node before it goes to the next.

use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, stream};
use hibernal_api::admit::PREVIEW_HEADER;
use hibernal_api::ate::{ExternalVolumeStatus, ExternalVolumes};
use hibernal_api::volumes::{Attachment, Volume, VolumeHost};
use hibernal_csi::{Catalog, Controller, DriverSpec, Trust};
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use tonic::Status;

use crate::errors::{OnRecord, Result};
use crate::fleet::{Candidates, Member};
use crate::locks::Taker;
use crate::upkeep::SETTLED_AT_ONCE;
use crate::{Control, lifecycle};

pub struct VolumeConfig {
    pub catalog: Option<Arc<dyn Catalog>>,
    pub trust: Trust,
}

/// A worker that can reach an actor's volumes.
pub struct Berth {
    pub member: Arc<Member>,
    pub has_other_kinds: bool,
    /// For each volume, its driver and what that calls the worker.
    hosts: Vec<(DriverSpec, VolumeHost)>,
}

impl Control {
    /// For an actor that is not stored yet, as admission left it.
    pub(crate) async fn record_volumes(
        &self,
        actor: &mut ActorRecord,
        template: &TemplateRecord,
    ) -> Result<()> {
        let has_consent = actor.status_mut().external_volumes.take().is_some();
        for (name, wanted) in template.template.external_volumes() {
            if !has_consent {
                return Err(Status::invalid_argument(format!(
                    "actor.actor_template: has external volumes, which are in preview; start the server with \
                     --preview=ExternalVolumes and send \"{PREVIEW_HEADER}: true\" (the CLI's --preview)"
                )));
            }
            if actor.actor.source_tag.is_some() {
                let why =
                    "an actor with external volumes can have no source_tag: no tag holds their contents";
                return Err(Status::failed_precondition(why));
            }
            let class_name = &wanted.storage_class_name;
            let class = self.catalog()?.class(class_name).await?;
            let class =
                class.ok_or_else(|| unusable(name, &format!("StorageClass {class_name} does not exist")))?;
            let volume = class.volume(name, wanted.capacity_bytes);
            actor
                .volumes
                .push(volume.map_err(|why| unusable(name, &format!("StorageClass {class_name}: {why}")))?);
        }
        show(actor);
        self.drivers(actor).await.map(drop)
    }

    /// The best that is left.
    pub(crate) async fn next_berth(&self, candidates: &mut Candidates, actor: &ActorRecord) -> Result<Berth> {
        let drivers = self.drivers(actor).await?;
        loop {
            let (member, has_other_kinds) = candidates.take()?;
            let hosts = actor
                .volumes
                .iter()
                .zip(&drivers)
                .map(|(volume, driver)| self.host_of(&member, volume, driver));
            match join_all(hosts).await.into_iter().collect() {
                Ok(hosts) => return Ok(Berth { member, has_other_kinds, hosts }),
                Err(why) => candidates.passed_over(why),
            }
        }
    }

    /// Makes the volumes that are not made yet, and attaches all. `actor` is kept current, even if it fails.
    pub(crate) async fn attach(&self, actor: &mut ActorRecord, berth: &Berth) -> Result<Vec<Attachment>> {
        if actor.volumes.is_empty() {
            return Ok(Vec::new());
        }
        let mut controllers = Vec::new();
        for (index, (driver, host)) in berth.hosts.iter().enumerate() {
            let mut controller = self.controller(driver, &actor.volumes[index]).await?;
            if actor.volumes[index].id.is_empty() {
                self.provision(actor, index, host, &mut controller).await?;
            }
            controllers.push(controller);
        }
        let intend = |actor: &mut ActorRecord| {
            actor.volumes_on = berth.member.name().into();
            for (volume, (_, host)) in actor.volumes.iter_mut().zip(&berth.hosts) {
                volume.attached_to.clone_from(&host.id);
            }
        };
        *actor = self.revise(actor, intend).await?;
        let is_new = actor.actor.status.as_ref().is_none_or(|status| status.last_wake.is_none());
        let each = actor.volumes.iter().zip(controllers).zip(&berth.hosts);
        let attaching = each.map(|((volume, mut controller), (driver, _))| async move {
            let context = controller.attach(volume).await.map_err(|it| it.about(&volume.name))?;
            Ok(Attachment { volume: volume.clone(), socket: driver.node_socket(), context, is_new })
        });
        join_all(attaching).await.into_iter().collect()
    }

    /// For an actor that is not to run any longer.
    pub(crate) async fn detach(&self, actor: ActorRecord) -> Result<ActorRecord> {
        if actor.volumes_on.is_empty() {
            return Ok(actor);
        }
        // Only a worker's deletion says that it has stopped writing. Its silence does not.
        if self.member(&actor.volumes_on).await?.is_some() {
            let node = self.node_at(&actor.volumes_on, actor.metadata().version).await?;
            node.unmount(&lifecycle::id(&actor)?).await?;
        }
        let detaching =
            actor.volumes.iter().zip(self.drivers(&actor).await?).map(|(volume, driver)| async move {
                self.controller(&driver, volume)
                    .await?
                    .detach(volume)
                    .await
                    .map_err(|it| it.about(&volume.name))
            });
        join_all(detaching).await.into_iter().collect::<Result<()>>()?;
        let free = |actor: &mut ActorRecord| {
            actor.volumes_on.clear();
            actor.volumes.iter_mut().for_each(|volume| volume.attached_to.clear());
        };
        self.revise(&actor, free).await
    }

    /// If it fails, the next resume or round of upkeep tries again.
    pub(crate) async fn try_detach(&self, actor: ActorRecord) -> ActorRecord {
        if actor.volumes_on.is_empty() {
            return actor;
        }
        self.detach(actor.clone()).await.unwrap_or_else(|error| {
            let (name, worker) = (actor.reference(), &actor.volumes_on);
            let why = error.message().escape_debug();
            tracing::warn!(
                "the volumes of actor {}/{} are still on {worker}: {why}",
                name.atespace,
                name.name
            );
            actor
        })
    }

    pub(crate) async fn finish_detaching(self: Arc<Self>) {
        let actors = self.store.actors_detaching().await.or_internal().unwrap_or_default();
        let finish = async |actor: ActorRecord| {
            if let Ok((_lock, actor)) = self.lock(&actor.reference(), Taker::Sweep).await
                && actor.worker().is_none()
            {
                self.try_detach(actor).await;
            }
        };
        stream::iter(actors).for_each_concurrent(SETTLED_AT_ONCE, finish).await;
    }

    /// For an actor that is being deleted.
    pub(crate) async fn delete_volumes(&self, actor: ActorRecord) -> Result<ActorRecord> {
        let actor = self.detach(actor).await?;
        if actor.volumes.iter().all(|volume| volume.ordered_for.is_none()) {
            return Ok(actor);
        }
        for (volume, driver) in actor.volumes.iter().zip(self.drivers(&actor).await?) {
            if volume.is_retained && !volume.id.is_empty() {
                tracing::info!("volume {} of driver {} outlives its actor", volume.id, volume.driver);
            } else if volume.ordered_for.is_some() {
                let mut controller = self.controller(&driver, volume).await?;
                // Only the same order again tells the id of what an unanswered one made.
                let made = match volume.id.as_str() {
                    "" => controller.create(order_name(&actor, volume), volume).await,
                    _ => Ok(volume.clone()),
                };
                match made {
                    Ok(made) => controller.delete(&made).await,
                    Err(error) if error.is_refusal() => Ok(()),
                    Err(error) => Err(error),
                }
                .map_err(|it| it.about(&volume.name))?;
            }
        }
        Ok(actor)
    }

    async fn provision(
        &self,
        actor: &mut ActorRecord,
        index: usize,
        host: &VolumeHost,
        controller: &mut Controller,
    ) -> Result<()> {
        if actor.volumes[index].ordered_for.is_none() {
            *actor =
                self.revise(actor, |it| it.volumes[index].ordered_for = Some(host.topology.clone())).await?;
        }
        let ordered = actor.volumes[index].clone();
        let (volume, outcome) = match controller.create(order_name(actor, &ordered), &ordered).await {
            Ok(made) => (made, Ok(())),
            Err(error) if error.is_refusal() => (Volume { ordered_for: None, ..ordered }, Err(error)),
            Err(error) => return Err(error.about(&ordered.name)),
        };
        let note = |actor: &mut ActorRecord| {
            actor.volumes[index] = volume;
            show(actor);
        };
        *actor = self.revise(actor, note).await?;
        outcome.map_err(|error| error.about(&actor.volumes[index].name))
    }

    async fn host_of(
        &self,
        member: &Member,
        volume: &Volume,
        driver: &DriverSpec,
    ) -> Result<(DriverSpec, VolumeHost)> {
        let (name, worker) = (&volume.name, member.name());
        let host = self.fleet.node(member, 0).volume_host(&driver.node_socket()).await;
        let host =
            host.map_err(|it| Status::unavailable(format!("volume {name}: on {worker}: {}", it.message())))?;
        if !volume.suits(&host) {
            return Err(unusable(name, &format!("it is out of the reach of worker {worker}")));
        }
        Ok((driver.clone(), host))
    }

    /// One for each of its volumes.
    async fn drivers(&self, actor: &ActorRecord) -> Result<Vec<DriverSpec>> {
        let wanted: Vec<_> = actor.volumes.iter().map(|volume| volume.driver.as_str()).collect();
        let known = if wanted.is_empty() { Vec::new() } else { self.catalog()?.drivers(&wanted).await? };
        let find = |Volume { name, driver, .. }: &Volume| match known
            .iter()
            .filter(|it| it.driver_name == *driver)
            .collect::<Vec<_>>()[..]
        {
            [only] => Ok(only.clone()),
            [] => Err(unusable(name, &format!("no CSIDriverConfig has the driverName {driver}"))),
            _ => Err(unusable(name, &format!("more than one CSIDriverConfig has the driverName {driver}"))),
        };
        actor.volumes.iter().map(find).collect()
    }

    async fn controller(&self, driver: &DriverSpec, volume: &Volume) -> Result<Controller> {
        Controller::connect(driver, &self.config.volumes.trust).await.map_err(|it| it.about(&volume.name))
    }

    fn catalog(&self) -> Result<&dyn Catalog> {
        let none = "the server has no storage classes; start it with --volume-config or --kubernetes";
        self.config.volumes.catalog.as_deref().ok_or_else(|| Status::failed_precondition(none))
    }
}

/// Short, since drivers make the names of disks from it: a volume's own name may have 63 characters.
fn order_name(actor: &ActorRecord, volume: &Volume) -> String {
    let index = actor.volumes.iter().position(|it| it.name == volume.name).unwrap_or_default();
    format!("actor-{}-{index}", actor.metadata().uid)
}

fn show(actor: &mut ActorRecord) {
    let status = |volume: &Volume| ExternalVolumeStatus {
        name: volume.name.clone(),
        storage_volume_id: volume.id.clone(),
        volume_type: volume.driver.clone(),
        volume_context: volume.context.clone(),
    };
    let volumes: Vec<_> = actor.volumes.iter().map(status).collect();
    actor.status_mut().external_volumes = (!volumes.is_empty()).then_some(ExternalVolumes { volumes });
}

fn unusable(volume: &str, why: &str) -> Status {
    Status::failed_precondition(format!("volume {volume}: {why}"))
}
