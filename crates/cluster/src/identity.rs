//! This process's key and certificate, and the mutual TLS that members speak.
//!
//! A peer is known by the SPIFFE ID in its certificate, whatever address it was dialled at. Only the
//! installation's CA counts. No session is resumed, so each connection shows a current certificate.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    RootCertStore, ServerConfig, SignatureScheme,
};

use crate::{Peer, Role};

/// What members ask for in a handshake. On control's API address it tells them from users.
pub const SERVER_NAME: &str = "members.hibernal.internal";
const LONGEST_NAP: Duration = Duration::from_secs(10);
const HAS_TLS13: &str = "the provider has TLS 1.3";

/// The installation's CA.
#[derive(Clone, Debug)]
pub struct Trust {
    roots: Arc<RootCertStore>,
    clients: Arc<dyn ClientCertVerifier>,
}

/// Clones share the certificate, and configs made from it follow each renewal.
#[derive(Clone, Debug)]
pub struct Identity(Arc<Current>);

#[derive(Debug)]
struct Current {
    trust: Trust,
    peer: Peer,
    certified: RwLock<Arc<CertifiedKey>>,
    renewals: AtomicU64,
}

impl Trust {
    pub fn new(cas: Vec<CertificateDer<'static>>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        cas.into_iter().try_for_each(|ca| roots.add(ca))?;
        let roots = Arc::new(roots);
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build()?;
        Ok(Self { roots, clients })
    }

    pub(crate) fn client_config(
        &self,
        role: Role,
        name: Option<&str>,
        own: Option<&Identity>,
    ) -> ClientConfig {
        let expected = ExpectedServer {
            roots: self.roots.clone(),
            algorithms: provider().signature_verification_algorithms,
            role,
            name: name.map(String::from),
        };
        let config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .expect(HAS_TLS13)
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(expected));
        let mut config = match own {
            Some(identity) => config.with_client_cert_resolver(identity.0.clone()),
            None => config.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        config
    }
}

impl Identity {
    /// `pem` holds a key and its certificate.
    pub fn new(trust: Trust, pem: &str) -> Result<Self> {
        let (peer, certified) = read(pem)?;
        Ok(Self(Arc::new(Current { trust, peer, certified: certified.into(), renewals: 0.into() })))
    }

    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }

    /// For a listener that only these roles may connect to. It offers no ALPN protocol.
    pub fn server_config(&self, roles: &[Role]) -> ServerConfig {
        self.server_config_with(roles, true)
    }

    /// For connections to a member with this role and, if one is given, this name. Dial with
    /// [`server_name`]. It asks for no ALPN protocol.
    pub fn client_config(&self, role: Role, name: Option<&str>) -> ClientConfig {
        self.0.trust.client_config(role, name, Some(self))
    }

    /// A gateway's certificate also holds the names under which users reach it.
    pub fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        self.0.clone()
    }

    /// Connections made before this last changed rest on a certificate that will expire.
    pub fn renewals(&self) -> u64 {
        self.0.renewals.load(Ordering::Acquire)
    }

    pub(crate) fn trust(&self) -> &Trust {
        &self.0.trust
    }

    pub(crate) fn replace(&self, pem: &str) -> Result<()> {
        let (peer, certified) = read(pem)?;
        ensure!(peer == self.0.peer, "the new certificate is for {peer}, not {}", self.0.peer);
        *self.0.certified.write() = certified;
        self.0.renewals.fetch_add(1, Ordering::Release);
        Ok(())
    }

    pub(crate) fn server_config_with(&self, roles: &[Role], needs_certificate: bool) -> ServerConfig {
        let expected =
            ExpectedClient { chains: self.0.trust.clients.clone(), roles: roles.into(), needs_certificate };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .expect(HAS_TLS13)
            .with_client_cert_verifier(Arc::new(expected))
            .with_cert_resolver(self.resolver());
        config.send_tls13_tickets = 0;
        config
    }
}

pub fn server_name() -> ServerName<'static> {
    SERVER_NAME.try_into().expect("it is a DNS name")
}

pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

/// Both are PEM. It fails unless they match.
pub fn certified(chain: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    Ok(Arc::new(CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(key)?, &provider())?))
}

/// Certificates end by the wall clock, which goes on while a machine is suspended.
pub(crate) async fn sleep_by_the_clock(duration: Duration) {
    let end = SystemTime::now() + duration;
    while let Ok(left) = end.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.min(LONGEST_NAP)).await;
    }
}

fn read(pem: &str) -> Result<(Peer, Arc<CertifiedKey>)> {
    let certified = certified(pem.as_bytes(), pem.as_bytes())?;
    Ok((Peer::of(Some(&certified.cert)).context("the certificate names no member")?, certified))
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.certified.read().clone())
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.certified.read().clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct ExpectedServer {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
    role: Role,
    name: Option<String>,
}

impl ServerCertVerifier for ExpectedServer {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        match Peer::of(Some(std::slice::from_ref(leaf))) {
            Some(peer) if peer.role == self.role && self.name.as_ref().is_none_or(|it| *it == peer.name) => {
                Ok(ServerCertVerified::assertion())
            }
            Some(peer) => Err(Error::General(format!("{peer} answers there"))),
            None => Err(Error::General("what answers there is no member of a cluster".into())),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[derive(Debug)]
struct ExpectedClient {
    chains: Arc<dyn ClientCertVerifier>,
    roles: Vec<Role>,
    needs_certificate: bool,
}

impl ClientCertVerifier for ExpectedClient {
    fn client_auth_mandatory(&self) -> bool {
        self.needs_certificate
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.chains.verify_client_cert(leaf, intermediates, now)?;
        let peer = Peer::of(Some(std::slice::from_ref(leaf))).filter(|peer| self.roles.contains(&peer.role));
        peer.map(|_| verified).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
