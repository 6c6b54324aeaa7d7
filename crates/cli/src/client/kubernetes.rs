//! Settings that come from a Kubernetes cluster, in place of a client.json.

use std::net::SocketAddr;

use anyhow::Result;
use hibernal_kubeconfig::Cluster;

use super::config::{ClientConfig, given};
use super::output::{explain, note};

/// None of it is ever saved.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FromCluster {
    /// As PEM.
    pub ca: Option<String>,
    pub token: Option<String>,
    /// The near end of a tunnel.
    pub gateway: Option<SocketAddr>,
}

/// Asks the cluster only for what `config` lacks.
pub async fn complete(cluster: &Cluster, config: ClientConfig, needs_token: bool) -> Result<ClientConfig> {
    let report = |error| note(format_args!("warning: {}", explain(&error)));
    let ca = async { if given(&config.ca_file).is_none() { cluster.ca().await.map(Some) } else { Ok(None) } };
    let token = async { if needs_token { cluster.token().await.map(Some) } else { Ok(None) } };
    let addresses = async {
        if !config.api.is_empty() {
            return anyhow::Ok((config.api.clone(), None));
        }
        Ok((cluster.tunnel_to_api(report).await?.to_string(), Some(cluster.tunnel_to_gateway(report).await?)))
    };
    // Where nothing is installed all three fail, and the first says it best.
    let (ca, token, addresses) = tokio::join!(ca, token, addresses);
    let (ca, (api, gateway), token) = (ca?, addresses?, token?);
    Ok(ClientConfig { api, cluster: FromCluster { ca, token, gateway }, ..config })
}
