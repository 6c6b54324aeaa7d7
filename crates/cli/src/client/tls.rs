//! Whom the client trusts, and the certificate that it shows.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};

use super::config::{ClientConfig, given};

/// The names in the certificate that an installation makes for itself, whatever address is dialled.
pub const API_NAME: &str = "api.ate-system.svc";
pub const GATEWAY_NAME: &str = "atenet-router.ate-system.svc";

pub fn for_api(endpoint: Endpoint, config: &ClientConfig, name: &str) -> Result<Endpoint> {
    let mut tls = ClientTlsConfig::new().domain_name(name);
    if let Some(file) = given(&config.cert_file) {
        let (pem, ..) = identity(file)?;
        tls = tls.identity(Identity::from_pem(&pem, &pem));
    }
    endpoint.tls_config_with_verifier(tls, verifier(config)?).context("cannot set up TLS")
}

pub fn for_gateway(config: &ClientConfig) -> Result<rustls::ClientConfig> {
    let builder = rustls::ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier(config)?);
    Ok(match given(&config.cert_file).map(identity).transpose()? {
        Some((_, chain, key)) => builder.with_client_auth_cert(chain, key)?,
        None => builder.with_no_client_auth(),
    })
}

/// Trusts the CA file or the cluster's CA alone, or else the system's roots.
fn verifier(config: &ClientConfig) -> Result<Arc<dyn ServerCertVerifier>> {
    let provider = default_provider().into();
    let (source, pem) = match (given(&config.ca_file), &config.cluster.ca) {
        (Some(file), _) => {
            let source = format!("the CA file {}", file.display());
            let pem = fs::read(file).with_context(|| format!("cannot read {source}"))?;
            (source, pem)
        }
        (None, Some(pem)) => ("the cluster's ca.pem".into(), pem.clone().into()),
        (None, None) => {
            let system = rustls_platform_verifier::Verifier::new(provider);
            return Ok(Arc::new(system.context("cannot load the system's roots; give --ca-file")?));
        }
    };
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten());
    ensure!(!roots.is_empty(), "{source} holds no PEM certificate");
    Ok(WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?)
}

/// The file's text, its chain and its key.
fn identity(file: &Path) -> Result<(Vec<u8>, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let shown = file.display();
    let pem = fs::read(file).with_context(|| format!("cannot read the certificate file {shown}"))?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&pem).flatten().collect();
    let key = PrivateKeyDer::from_pem_slice(&pem).ok().filter(|_| !chain.is_empty());
    let key =
        key.with_context(|| format!("{shown} must hold both a private key and its certificate, as PEM"))?;
    Ok((pem, chain, key))
}
