//! The one call of Kubernetes' runtime interface that the agent makes. A Pod's status would be too late.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

const LIST_CONTAINERS: &str = "/runtime.v1.RuntimeService/ListContainers";
const RUNNING: i32 = 1;
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Containerd(Channel);

#[derive(Message)]
struct Request {
    #[prost(message, required, tag = "1")]
    filter: Filter,
}

#[derive(Message)]
struct Filter {
    #[prost(string, tag = "3")]
    pod_sandbox_id: String,
}

#[derive(Message)]
struct Reply {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Container>,
}

#[derive(PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(message, required, tag = "3")]
    metadata: Metadata,
    /// By digest.
    #[prost(string, tag = "5")]
    pub image: String,
    #[prost(int32, tag = "6")]
    state: i32,
}

#[derive(PartialEq, Message)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
}

impl Containerd {
    pub fn new(socket: &Path) -> Result<Self> {
        Ok(Self(
            Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(TIMEOUT).connect_lazy(),
        ))
    }

    /// By name.
    pub async fn running(&self, sandbox: &str) -> Result<BTreeMap<String, Container>> {
        let running = self.list(sandbox).await?.into_iter().filter(|it| it.state == RUNNING);
        Ok(running.map(|it| (it.metadata.name.clone(), it)).collect())
    }

    pub async fn image_of(&self, sandbox: &str, container: &str) -> Result<String> {
        let found = self.list(sandbox).await?.into_iter().find(|it| it.id == container);
        Ok(found.with_context(|| format!("containerd has no container {container}"))?.image)
    }

    async fn list(&self, sandbox: &str) -> Result<Vec<Container>> {
        let call = async {
            let mut client = Grpc::new(self.0.clone());
            client.ready().await?;
            let request = tonic::Request::new(Request { filter: Filter { pod_sandbox_id: sandbox.into() } });
            let reply = client.unary(request, LIST_CONTAINERS.parse()?, ProstCodec::<_, Reply>::default());
            anyhow::Ok(reply.await?.into_inner().containers)
        };
        call.await.context("cannot ask containerd for the Pod's containers")
    }
}
