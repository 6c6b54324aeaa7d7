//! Credentials that others keep, and the operator's file that grants them to atespaces.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hibernal_api::cached::{BRIEFLY, Epoch, Valid};
use hibernal_api::egress::{CredentialUri, KubernetesSecrets};
use hibernal_api::names::{ActorKey, is_subdomain};
use hibernal_api::provider::FetchSecretRequest;
use hibernal_api::provider::credential_provider_client::CredentialProviderClient;
use parking_lot::Mutex;
use serde::Deserialize;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Status};

use super::google::{self, Google};
use crate::errors::Result;
use crate::{Control, settings};

const KUBERNETES: &str = "k8s.io";
/// How long a rotation at a provider can go unnoticed.
const REMEMBERED: Duration = Duration::from_secs(30);
const TOKEN_REMEMBERED: Duration = Duration::from_mins(30);
const WATCH_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    providers: Vec<PlugIn>,
    grants: Vec<Grant>,
    /// Agent Substrate's name for them.
    policies: Vec<Grant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PlugIn {
    name: String,
    address: String,
    ca_file: PathBuf,
    server_name: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Grant {
    atespace: String,
    #[serde(default)]
    google_projects: Vec<String>,
    #[serde(default)]
    google_service_accounts: Vec<String>,
    #[serde(default)]
    allowed_namespaces: Vec<String>,
    #[serde(default)]
    providers: Vec<String>,
}

#[derive(Default)]
struct Loaded {
    /// `None` if the file could not be read.
    text: Option<String>,
    grants: Vec<Grant>,
    plug_ins: HashMap<String, Channel>,
}

pub struct Providers {
    file: Option<PathBuf>,
    /// The gateway's, for plug-ins.
    identity: Identity,
    loaded: Mutex<Arc<Loaded>>,
    google: Google,
    pub kubernetes: Option<Arc<dyn KubernetesSecrets>>,
}

impl Providers {
    /// With no file, nothing is granted.
    pub fn load(file: Option<PathBuf>, identity: Identity) -> anyhow::Result<Self> {
        let providers =
            Self { file, identity, loaded: Mutex::default(), google: Google::default(), kubernetes: None };
        if let Some(path) = &providers.file {
            *providers.loaded.lock() = Arc::new(providers.parse(path, settings::read(path)?)?);
        }
        Ok(providers)
    }

    pub(super) async fn fetch(
        &self,
        text: &str,
        uri: &CredentialUri,
        actor: &ActorKey,
        epoch: &Epoch,
    ) -> Result<Valid<Vec<u8>>> {
        self.reload(epoch);
        let (validity, loaded) = (epoch.validity(TOKEN_REMEMBERED), self.loaded.lock().clone());
        let require = |list: fn(&Grant) -> &Vec<String>, item: &String| {
            let mut grants = loaded.grants.iter().filter(|grant| grant.atespace == actor.atespace.as_str());
            let refusal =
                || format!("--credential-config does not grant {item} to atespace {}", actor.atespace);
            grants
                .any(|grant| list(grant).contains(item))
                .then_some(())
                .ok_or_else(|| Status::permission_denied(refusal()))
        };
        let secret = match (uri.provider.as_str(), &uri.path[..]) {
            (google::TOKENS, [kind, account]) if kind == "service-accounts" => {
                require(|grant| &grant.google_service_accounts, account)?;
                let (token, usable_until) = self.google.access_token(account).await?;
                return Ok((token.into(), validity.not_past(usable_until)));
            }
            (google::SECRET_MANAGER, [kind, project, ..]) if kind == "projects" => {
                require(|grant| &grant.google_projects, project)?;
                self.google.secret(&uri.path).await?
            }
            (KUBERNETES, path) if !loaded.plug_ins.contains_key(KUBERNETES) => {
                let (namespace, name, key) = secret_at(path)?;
                require(|grant| &grant.allowed_namespaces, namespace)?;
                let none = || Status::not_found("the server reads no Secrets without --kubernetes");
                let secret = self.kubernetes.as_ref().ok_or_else(none)?.read(namespace, name, key).await?;
                let missing =
                    || Status::not_found(format!("there is no Secret {namespace}/{name} with that key"));
                return Ok((secret.ok_or_else(missing)?, validity.at_most(BRIEFLY)));
            }
            (name, _) => {
                require(|grant| &grant.providers, &uri.provider)?;
                let channel = loaded
                    .plug_ins
                    .get(name)
                    .ok_or_else(|| Status::not_found(format!("there is no provider {name}")))?;
                ask(channel, text, actor).await?
            }
        };
        Ok((secret, validity.at_most(REMEMBERED)))
    }

    /// While the file is unusable nothing is granted, since the edit may have been a revocation.
    fn reload(&self, epoch: &Epoch) {
        let Some(path) = &self.file else { return };
        let mut loaded = self.loaded.lock();
        let read = settings::read(path);
        let text = read.as_ref().ok().cloned();
        if text != loaded.text {
            *loaded = Arc::new(read.and_then(|text| self.parse(path, text)).unwrap_or_else(|error| {
                tracing::error!("no outside credential is granted for now: {error:#}");
                Loaded { text, ..Default::default() }
            }));
            epoch.end();
        }
    }

    fn parse(&self, path: &Path, text: String) -> anyhow::Result<Loaded> {
        let File { providers, mut grants, policies } =
            settings::parse::<Option<File>>(path, &text)?.unwrap_or_default();
        grants.extend(policies);
        let connect = |PlugIn { name, address, ca_file, server_name }: PlugIn| {
            let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(settings::read(&ca_file)?));
            let tls = server_name
                .into_iter()
                .fold(tls.identity(self.identity.clone()), ClientTlsConfig::domain_name);
            let endpoint =
                Endpoint::from_shared(format!("https://{address}")).and_then(|it| it.tls_config(tls));
            let endpoint =
                endpoint.with_context(|| format!("{}: cannot use the provider {name:?}", path.display()))?;
            Ok((name, endpoint.connect_lazy()))
        };
        Ok(Loaded {
            plug_ins: providers.into_iter().map(connect).collect::<anyhow::Result<_>>()?,
            grants,
            text: Some(text),
        })
    }
}

/// Its namespace, name and key.
fn secret_at(path: &[String]) -> Result<(&String, &String, &String)> {
    match path {
        [cluster, namespace, name, key]
            if cluster == "default" && is_subdomain(namespace) && is_subdomain(name) =>
        {
            Ok((namespace, name, key))
        }
        _ => Err(Status::not_found("write a Secret as ate-secret://k8s.io/default/NAMESPACE/NAME/KEY")),
    }
}

/// The provider's own words stay out of the refusal, which the actor reads.
async fn ask(channel: &Channel, uri: &str, actor: &ActorKey) -> Result<Vec<u8>> {
    let request = FetchSecretRequest { uri: uri.into(), actor_spiffe_id: actor.spiffe_id() };
    let reply = CredentialProviderClient::new(channel.clone()).fetch_secret(request).await.map_err(|error| {
        let is_down = std::error::Error::source(&error).is_some()
            || matches!(error.code(), Code::Unavailable | Code::DeadlineExceeded);
        let code = if is_down { Code::Unavailable } else { Code::PermissionDenied };
        Status::new(code, format!("its provider answered {:?}", error.code()))
    });
    Ok(reply?.into_inner().opaque_bytes)
}

impl Control {
    pub(crate) async fn watch_providers(self: Arc<Self>) {
        while self.config.providers.file.is_some() {
            tokio::time::sleep(WATCH_PERIOD).await;
            self.config.providers.reload(&self.epochs.credentials);
        }
    }
}
