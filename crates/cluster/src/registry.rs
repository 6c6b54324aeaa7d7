//! The control plane's service to nodes. A node is the worker that its certificate names, and no other.

use std::sync::Arc;

use async_trait::async_trait;
use hibernal_api::cluster::{Registry, Terms};
use hibernal_api::node::Event;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};

use crate::admission::bind_to_pod;
use crate::node_wire::{Result, duration, malformed, needed};
use crate::proto::hear_request::Event as Told;
use crate::proto::registry_server::{self, RegistryServer};
use crate::proto::{
    self, HearRequest, HearResponse, LeaveRequest, LeaveResponse, RegisterRequest, RenewRequest,
};
use crate::{Peer, Role};

pub struct Service(Arc<dyn Registry>);

pub fn service(registry: Arc<dyn Registry>) -> RegistryServer<Service> {
    RegistryServer::new(Service(registry))
}

fn from_worker<T>(request: Request<T>) -> Result<(String, T)> {
    Ok((Peer::calling(&request, &[Role::Node])?.name, request.into_inner()))
}

#[async_trait]
impl registry_server::Registry for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<proto::Terms>> {
        let member = request.extensions().get().cloned();
        let (worker, RegisterRequest { registration, load }) = from_worker(request)?;
        let mut registration = registration.ok_or_else(malformed)?;
        bind_to_pod(&mut registration.worker, member)?;
        if registration.worker.metadata.as_ref().is_none_or(|metadata| metadata.name != worker) {
            return Err(Status::permission_denied(format!(
                "node {worker} may register under that name alone"
            )));
        }
        Ok(Response::new(self.0.register(registration, load.unwrap_or_default()).await?.into()))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<proto::Terms>> {
        let (worker, RenewRequest { epoch, load }) = from_worker(request)?;
        Ok(Response::new(self.0.renew(&worker, epoch, load.unwrap_or_default()).await?.into()))
    }

    async fn hear(&self, request: Request<HearRequest>) -> Result<Response<HearResponse>> {
        let (worker, HearRequest { actor, event }) = from_worker(request)?;
        let hear = async |event| self.0.hear(&worker, needed(actor)?, event).await;
        let untold = |_| Status::unavailable("it was not dealt with; try again");
        let number =
            match event.ok_or_else(|| Status::unimplemented("the control plane is too old for this"))? {
                Told::Crashed(()) => hear(Event::Crashed).await.map(|()| 0)?,
                Told::Completed(()) => hear(Event::Completed).await.map(|()| 0)?,
                Told::Due(()) => hear(Event::Due).await.map(|()| 0)?,
                Told::ShouldMakeRoom(()) => hear(Event::ShouldMakeRoom).await.map(|()| 0)?,
                Told::Posted(event) => {
                    let (tell, id) = oneshot::channel();
                    hear(Event::Posted(event, tell)).await?;
                    id.await.map_err(untold)?
                }
                Told::AskedForCheckpoint(()) => {
                    let (tell, generation) = oneshot::channel();
                    hear(Event::AskedForCheckpoint(tell)).await?;
                    generation.await.map_err(untold)??.into()
                }
            };
        Ok(Response::new(HearResponse { number }))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Result<Response<LeaveResponse>> {
        Ok(Response::new(LeaveResponse { has_left: self.0.leave(&from_worker(request)?.0).await? }))
    }
}

impl From<Terms> for proto::Terms {
    fn from(Terms { epoch, duration, gateway_cas, storage }: Terms) -> Self {
        Self { epoch, duration: duration.try_into().ok(), gateway_cas, storage }
    }
}

impl TryFrom<proto::Terms> for Terms {
    type Error = Status;

    fn try_from(it: proto::Terms) -> Result<Self> {
        Ok(Self {
            epoch: it.epoch,
            duration: duration(it.duration)?,
            gateway_cas: it.gateway_cas,
            storage: it.storage,
        })
    }
}
