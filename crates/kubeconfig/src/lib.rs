//! How a client reaches an installation through the user's kubeconfig, with the user's own rights.

mod tunnel;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::{Value, json};

const NAMESPACE: &str = "ate-system";
const CLIENT_ACCOUNT: &str = "ate-client";
const AUDIENCE: &str = "api.ate-system.svc";
/// It is kept only in memory, and `proxy` or `mcp` may run all day.
const TOKEN_LIFETIME: Duration = Duration::from_hours(12);
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Cluster(Client);

/// Whether kubectl would find a kubeconfig with no flag.
pub fn exists() -> bool {
    std::env::var_os("KUBECONFIG").is_some_and(|files| !files.is_empty())
        || std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

impl Cluster {
    pub async fn open(file: Option<&Path>, context: Option<String>) -> Result<Self> {
        let open = async {
            let kubeconfig = file.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
            let options = KubeConfigOptions { context, ..Default::default() };
            anyhow::Ok(Self(Config::from_custom_kubeconfig(kubeconfig, &options).await?.try_into()?))
        };
        // Each of its errors repeats its cause.
        open.await.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
    }

    /// The installation's CA, as PEM.
    pub async fn ca(&self) -> Result<String> {
        let map = self.call("configmaps/hibernal-ca", None).await;
        let map = map.with_context(|| format!("cannot find Hibernal's CA in the namespace {NAMESPACE}"))?;
        Ok(map["data"]["ca.pem"].as_str().context("the ConfigMap hibernal-ca has no ca.pem")?.into())
    }

    /// One of the service account that the chart makes a global owner.
    pub async fn token(&self) -> Result<String> {
        let wanted =
            json!({"spec": {"audiences": [AUDIENCE], "expirationSeconds": TOKEN_LIFETIME.as_secs()}});
        let made = self.call(&format!("serviceaccounts/{CLIENT_ACCOUNT}/token"), Some(wanted)).await;
        let made =
            made.context("cannot get a token (give --token-file, or ask for the Role hibernal-admin)")?;
        Ok(made["status"]["token"].as_str().context("Kubernetes made no token")?.into())
    }

    /// A POST if there is a body.
    async fn call(&self, path: &str, body: Option<Value>) -> Result<Value> {
        let request = http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("/api/v1/namespaces/{NAMESPACE}/{path}"))
            .header("content-type", "application/json")
            .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default())?;
        Ok(serde_json::from_str(&in_time(self.0.request_text(request)).await?)?)
    }
}

async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(TIMEOUT, call).await.context("Kubernetes did not answer")? {
        Err(kube::Error::Api(refusal)) => Err(anyhow!(refusal.message)),
        answer => Ok(answer?),
    }
}
