//! A loopback port that leads to some ready Pod. TLS passes through it, so the Pod authenticates whoever calls.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::Value;
use tokio::io::{DuplexStream, copy_bidirectional};
use tokio::net::TcpListener;

use crate::{Cluster, NAMESPACE, in_time};

const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

impl Cluster {
    /// The first connection is made at once, so that a fault is told in Kubernetes' words.
    pub async fn tunnel_to_api(&self, report: fn(anyhow::Error)) -> Result<SocketAddr> {
        self.tunnel("control", Some(self.dial("control").await?), report).await
    }

    /// Nothing is asked of Kubernetes until it is used.
    pub async fn tunnel_to_gateway(&self, report: fn(anyhow::Error)) -> Result<SocketAddr> {
        self.tunnel("gateway", None, report).await
    }

    async fn tunnel(
        &self,
        role: &'static str,
        mut first: Option<DuplexStream>,
        report: fn(anyhow::Error),
    ) -> Result<SocketAddr> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
        let (address, cluster) = (listener.local_addr()?, self.clone());
        tokio::spawn(async move {
            loop {
                let Ok((mut near, _)) = listener.accept().await else {
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                };
                let (cluster, ready) = (cluster.clone(), first.take());
                tokio::spawn(async move {
                    let _ = near.set_nodelay(true);
                    let far = if let Some(far) = ready { Ok(far) } else { cluster.dial(role).await };
                    match far {
                        Ok(mut far) => drop(copy_bidirectional(&mut near, &mut far).await),
                        Err(error) => report(error),
                    }
                });
            }
        });
        Ok(address)
    }

    /// A Pod is chosen for each connection, so a long command outlasts an upgrade.
    async fn dial(&self, role: &str) -> Result<DuplexStream> {
        let selector = format!("app.kubernetes.io/name%3Dhibernal,app.kubernetes.io/component%3D{role}");
        let pods = self.call(&format!("pods?labelSelector={selector}"), None).await;
        let pods = pods.with_context(|| format!("cannot list the {role} Pods"))?;
        let ready: Vec<_> = items(&pods["items"]).filter_map(door).collect();
        let (name, port) = fastrand::choice(ready)
            .with_context(|| format!("no {role} Pod is ready; see `kubectl get pods -n {NAMESPACE}`"))?;
        let forward =
            in_time(Api::<Pod>::namespaced(self.0.clone(), NAMESPACE).portforward(name, &[port])).await;
        let stream = forward.map(|mut it| it.take_stream(port));
        stream.with_context(|| format!("cannot forward a port to Pod {name}"))?.context("the port is taken")
    }
}

/// A ready Pod's name and TLS port.
fn door(pod: &Value) -> Option<(&str, u16)> {
    items(&pod["status"]["conditions"]).find(|it| it["type"] == "Ready" && it["status"] == "True")?;
    let ports = items(&pod["spec"]["containers"]).flat_map(|it| items(&it["ports"]));
    let port = ports.into_iter().find(|it| it["name"] == "https")?["containerPort"].as_u64()?;
    let name = pod["metadata"]["name"].as_str().filter(|_| pod["metadata"]["deletionTimestamp"].is_null())?;
    Some((name, port.try_into().ok()?))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
