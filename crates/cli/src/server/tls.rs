//! The listeners' TLS: our own certificate or the operator's, and client certificates for those who have one.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use hibernal_cluster::identity::{certified, provider};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig};

use super::config::dialable;
use super::security::TlsOptions;

pub const API_NAME: &str = "api.ate-system.svc";
pub const OPERATOR_NAME: &str = "operator.ate-system.svc";
/// Agent Substrate's clients check the first two, whatever address they dial.
pub const NAMES: [&str; 6] = [
    API_NAME,
    "atenet-router.ate-system.svc",
    "localhost",
    "127.0.0.1",
    "::1",
    hibernal_api::hosts::LOCAL_CONSOLE,
];
/// Clients that ask for these, or for an address, trust the installation's CA.
const OWN_DOMAINS: [&str; 2] = ["ate-system.svc", "localhost"];

#[derive(Debug)]
struct Certificates {
    own: Arc<dyn ResolvesServerCert>,
    operators: Option<Renewed>,
}

/// A chain and a key that something else replaces from time to time.
#[derive(Debug)]
struct Renewed {
    files: [PathBuf; 2],
    loaded: Mutex<([Vec<u8>; 2], Arc<CertifiedKey>)>,
}

impl TlsOptions {
    /// The names for our own certificate, on listeners with these addresses.
    pub fn server_names(&self, addresses: &[SocketAddr]) -> Vec<String> {
        let mut names: Vec<_> = NAMES.into_iter().map(String::from).chain(self.tls_name.clone()).collect();
        names.extend(addresses.iter().map(|address| dialable(*address).ip().to_string()));
        names.extend(self.domain.iter().flat_map(|domain| [domain.clone(), format!("*.{domain}")]));
        names
    }

    /// For listeners that users reach. `ca_file` is the installation's.
    pub fn server_config(
        &self,
        own: Arc<dyn ResolvesServerCert>,
        ca_file: &Path,
    ) -> Result<Arc<ServerConfig>> {
        let client_cas = read_certificates(&[&self.client_ca_file[..], &[ca_file.into()]].concat())?;
        let mut roots = RootCertStore::empty();
        client_cas.into_iter().try_for_each(|ca| roots.add(ca)).context("cannot use a --client-ca-file")?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
            .allow_unauthenticated()
            .build()?;
        let operators =
            self.tls_cert.clone().zip(self.tls_key.clone()).map(|files| Renewed::load(files.into()));
        let operators = operators.transpose()?;
        let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let certificates = Arc::new(Certificates { own, operators });
        Ok(Arc::new(config.with_client_cert_verifier(clients).with_cert_resolver(certificates)))
    }
}

/// For a listener that has only the operator's chain and key.
pub fn from_files(files: [PathBuf; 2]) -> Result<Arc<ServerConfig>> {
    let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_no_client_auth().with_cert_resolver(Arc::new(Renewed::load(files)?))))
}

/// `pem` holds a key and its certificate.
pub fn fixed(pem: &str) -> Result<Arc<dyn ResolvesServerCert>> {
    Ok(Arc::new(SingleCertAndKey::from(certified(pem.as_bytes(), pem.as_bytes())?)))
}

pub fn read_certificates(files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let read = |file: &Path| {
        let found = CertificateDer::pem_file_iter(file)?.collect::<Result<Vec<_>, _>>()?;
        ensure!(!found.is_empty(), "it holds no PEM certificate");
        Ok(found)
    };
    let each = files.iter().map(|file| read(file).with_context(|| format!("cannot use {}", file.display())));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let is_own = hello.server_name().is_none_or(|name| OWN_DOMAINS.iter().any(|own| name.ends_with(own)));
        self.operators.as_ref().filter(|_| !is_own).map(Renewed::current).or_else(|| self.own.resolve(hello))
    }
}

impl ResolvesServerCert for Renewed {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl Renewed {
    fn load(files: [PathBuf; 2]) -> Result<Self> {
        let unfit = "cannot use --tls-cert and --tls-key";
        let contents = read_both(&files).context(unfit)?;
        let key = certified(&contents[0], &contents[1]).context(unfit)?;
        Ok(Self { files, loaded: Mutex::new((contents, key)) })
    }

    /// Halfway through a renewal the two do not match, and the last pair that did stands.
    fn current(&self) -> Arc<CertifiedKey> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(contents) = read_both(&self.files).ok().filter(|contents| *contents != loaded.0) {
            match certified(&contents[0], &contents[1]) {
                Ok(key) => loaded.1 = key,
                Err(error) => tracing::warn!("cannot use the new --tls-cert and --tls-key: {error:#}"),
            }
            loaded.0 = contents;
        }
        loaded.1.clone()
    }
}

fn read_both([chain, key]: &[PathBuf; 2]) -> io::Result<[Vec<u8>; 2]> {
    Ok([fs::read(chain)?, fs::read(key)?])
}
