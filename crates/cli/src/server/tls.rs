//! The listeners' TLS: our own certificate or the operator's, and client certificates for those who have one.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};

/// Clients that ask for these, or for an address, trust the installation's CA.
const OWN_DOMAINS: [&str; 2] = ["ate-system.svc", "localhost"];

#[derive(Debug)]
struct Certificates {
    own: Arc<CertifiedKey>,
    operators: Option<Renewed>,
}

/// A chain and a key that something else replaces from time to time.
#[derive(Debug)]
struct Renewed {
    files: [PathBuf; 2],
    loaded: Mutex<([Vec<u8>; 2], Arc<CertifiedKey>)>,
}

pub fn server_config(
    own: &str,
    operators: Option<[PathBuf; 2]>,
    client_cas: Vec<CertificateDer<'static>>,
) -> Result<Arc<ServerConfig>> {
    let mut roots = RootCertStore::empty();
    client_cas.into_iter().try_for_each(|ca| roots.add(ca)).context("cannot use a --client-ca-file")?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
        .allow_unauthenticated()
        .build()?;
    let operators =
        operators.map(Renewed::load).transpose().context("cannot use --tls-cert and --tls-key")?;
    let certificates = Certificates { own: certified(own.as_bytes(), own.as_bytes())?, operators };
    let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_client_cert_verifier(clients).with_cert_resolver(Arc::new(certificates))))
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
        Some(self.operators.as_ref().filter(|_| !is_own).map_or_else(|| self.own.clone(), Renewed::current))
    }
}

impl Renewed {
    fn load(files: [PathBuf; 2]) -> Result<Self> {
        let contents = read_both(&files)?;
        let key = certified(&contents[0], &contents[1])?;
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

fn certified(chain: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    Ok(Arc::new(CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(key)?, &provider())?))
}

fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
