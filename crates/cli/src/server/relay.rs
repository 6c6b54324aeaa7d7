//! A node's relay, and how members reach one.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hibernal_api::entrance::Directory;
use hibernal_cluster::edge::Edge;
use hibernal_cluster::identity::server_name;
use hibernal_cluster::{Identity, Role};
use hibernal_ingress::{Gateway, Toward};

use super::config::ingress_config;
use super::options::RequestOptions;

/// For requests that it is passing on to the nodes that its actors went to.
const GRACE: Duration = Duration::from_secs(30);

pub struct Relay(Gateway);

impl Relay {
    pub fn start(
        socket: TcpListener,
        identity: &Identity,
        edge: Arc<Edge>,
        directory: Arc<dyn Directory>,
        requests: &RequestOptions,
    ) -> Result<Self> {
        let (tls, worker) =
            (identity.server_config(&[Role::Gateway, Role::Node]), identity.peer().name.clone());
        let (config, toward) = (ingress_config(requests, None), toward_nodes(identity));
        Ok(Self(Gateway::start_relay(socket, tls, config, worker, directory, edge, toward)?))
    }

    /// Tells gateways to hang up, and waits until they have. Its actors should have left by now.
    pub async fn shutdown(self) {
        self.0.shutdown(GRACE).await;
    }
}

pub fn toward_nodes(identity: &Identity) -> Toward {
    let identity = identity.clone();
    Box::new(move |worker| (identity.client_config(Role::Node, Some(worker)), server_name()))
}
