//! The installation's CA. Only control replicas hold its key.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SanType,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::identity::{SERVER_NAME, sleep_by_the_clock};
use crate::{Identity, Peer, Role, Trust};

/// For clocks that are behind.
const HEAD_START: Duration = Duration::from_hours(1);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    trust: Trust,
    public_keys: Vec<Vec<u8>>,
}

impl Authority {
    pub fn new_key() -> Result<String> {
        Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem())
    }

    pub fn new_certificate(key: &str) -> Result<String> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Hibernal CA");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(authority.self_signed(&KeyPair::from_pem(key)?)?.pem())
    }

    /// Both are PEM. One certificate is the key's, and any others are trusted as well.
    pub fn new(certificates: &str, key: &str) -> Result<Self> {
        let key = KeyPair::from_pem(key)?;
        let cas = CertificateDer::pem_slice_iter(certificates.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let public_key =
            |ca| anyhow::Ok(x509_parser::parse_x509_certificate(ca)?.1.public_key().raw.to_vec());
        let mut public_keys = cas.iter().map(|ca| public_key(ca)).collect::<Result<Vec<_>>>()?;
        let own = public_keys.iter().position(|it| *it == key.subject_public_key_info());
        let own = own.context("there is no certificate for the key")?;
        public_keys.swap(0, own);
        Ok(Self { issuer: Issuer::from_ca_cert_der(&cas[own], key)?, trust: Trust::new(cas)?, public_keys })
    }

    /// Of each CA that is trusted, beginning with this one.
    pub fn public_keys(&self) -> &[Vec<u8>] {
        &self.public_keys
    }

    /// The certificate, as PEM.
    pub fn sign(&self, mut params: CertificateParams, key: &impl PublicKeyData) -> Result<String> {
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    /// A control replica's own identity, which is renewed from now on.
    pub fn certify_replica(self: &Arc<Self>, name: String, lifetime: Duration) -> Result<Identity> {
        let (authority, peer) = (self.clone(), Peer { role: Role::Control, name });
        let issue = move || {
            let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let params = of_member(&peer, Role::Control.name(), vec![SERVER_NAME.into()], lifetime)?;
            anyhow::Ok(key.serialize_pem() + &authority.sign(params, &key)?)
        };
        let identity = Identity::new(self.trust.clone(), &issue()?)?;
        let renewed = identity.clone();
        tokio::spawn(async move {
            loop {
                sleep_by_the_clock(lifetime / 2).await;
                if let Err(error) = issue().and_then(|pem| renewed.replace(&pem)) {
                    tracing::error!("cannot renew the certificate: {error:#}");
                }
            }
        });
        Ok(identity)
    }
}

/// What [`crate::peer::Pass`] reads.
pub(crate) fn of_member(
    peer: &Peer,
    uid: &str,
    server_names: Vec<String>,
    lifetime: Duration,
) -> Result<CertificateParams> {
    let (mut params, now) = (CertificateParams::new(server_names)?, SystemTime::now());
    params.subject_alt_names.push(SanType::URI(peer.spiffe_id().try_into()?));
    params.distinguished_name.push(DnType::CommonName, uid);
    (params.not_before, params.not_after) = ((now - HEAD_START).into(), (now + lifetime).into());
    (params.is_ca, params.key_usages) = (IsCa::ExplicitNoCa, vec![KeyUsagePurpose::DigitalSignature]);
    params.extended_key_usages = vec![ServerAuth, ClientAuth];
    Ok(params)
}
