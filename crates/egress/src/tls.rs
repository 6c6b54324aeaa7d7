//! The gateway's two sides of an intercepted connection.

use std::sync::Arc;

use hibernal_api::cached::Cached;
use hibernal_api::egress::Certificate;
use hibernal_proxy::{Protocol, Refusal};
use rustls::client::Resumption;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WantsServerCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};
use tonic::Status;

use crate::exit::{State, refusal};

const MOST_HOSTS: usize = 1024;

pub struct Tls {
    pub roots: Vec<String>,
    http1: Arc<ClientConfig>,
    http2: Arc<ClientConfig>,
    server: ConfigBuilder<ServerConfig, WantsServerCert>,
    hosts: Cached<String, Arc<ServerConfig>>,
}

impl Tls {
    pub fn new(more_roots: Vec<CertificateDer<'static>>) -> anyhow::Result<Self> {
        let roots = [rustls_native_certs::load_native_certs().certs, more_roots].concat();
        if roots.is_empty() {
            tracing::warn!(
                "this machine has no root certificates, so https rules trust no origin; install ca-certificates"
            );
        }
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let client =
            ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
        let config = client.with_root_certificates(store).with_no_client_auth();
        let speaking = |protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.into()];
            Arc::new(config)
        };
        Ok(Self {
            roots: roots.iter().map(|root| pem(root)).collect(),
            http1: speaking(b"http/1.1"),
            http2: speaking(b"h2"),
            server: ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_no_client_auth(),
            hosts: Cached::new(MOST_HOSTS),
        })
    }
}

impl State {
    /// For passing as `host` to the actor.
    pub async fn server_config(&self, host: &str) -> Result<Arc<ServerConfig>, Refusal> {
        let make = async || {
            let (certificate, validity) = self.egress.authority().await.host_certificate(host).await?;
            let mut config = self.egress.tls.server.clone().with_cert_resolver(only(certificate)?);
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            Ok((Arc::new(config), validity))
        };
        let found = self.egress.tls.hosts.get_or(host, make).await;
        found.map(|(config, _)| config).map_err(|status| refusal("a certificate for it", &status))
    }

    pub async fn client_config(
        &self,
        protocol: Protocol,
        as_actor: bool,
    ) -> Result<Arc<ClientConfig>, Refusal> {
        let shared =
            if protocol == Protocol::Http1 { &self.egress.tls.http1 } else { &self.egress.tls.http2 };
        if !as_actor {
            return Ok(shared.clone());
        }
        let certificate = self.egress.authority().await.actor_certificate(&self.actor).await;
        let mut own = ClientConfig::clone(shared);
        own.client_auth_cert_resolver = (certificate.and_then(|(certificate, _)| only(certificate)))
            .map_err(|status| refusal("the actor's certificate", &status))?;
        // A resumed session would lend one actor's identity to another.
        own.resumption = Resumption::disabled();
        Ok(Arc::new(own))
    }
}

fn only(Certificate { chain, pkcs8 }: Certificate) -> Result<Arc<SingleCertAndKey>, Status> {
    let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&PrivateKeyDer::Pkcs8(pkcs8.into()));
    let key = key.map_err(|error| Status::internal(error.to_string()))?;
    Ok(Arc::new(CertifiedKey::new(chain.into_iter().map(Into::into).collect(), key).into()))
}

fn pem(certificate: &[u8]) -> String {
    pem::encode_config(
        &pem::Pem::new("CERTIFICATE", certificate),
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    )
}
