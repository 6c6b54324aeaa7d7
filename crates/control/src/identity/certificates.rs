//! X.509 certificates for actors, and for the hosts that the gateway passes as.
//!
//! A process in a snapshot goes on trusting the CA that it started with. So every chain leads from the
//! active key through each other key of its pool, and whoever trusts any one of them accepts it.

use std::time::{Duration, SystemTime};

use hibernal_api::cached::Valid;
use hibernal_api::egress::Certificate;
use hibernal_api::hibernal::KeyPool;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SanType,
};

use super::{Key, unusable};
use crate::Control;
use crate::errors::Result;

const LIFETIME: Duration = Duration::from_hours(24);
/// For clocks that are behind.
const HEAD_START: Duration = Duration::from_hours(1);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    links: Vec<Vec<u8>>,
}

impl Authority {
    /// The first is the active one.
    pub(super) fn new(mut keys: Vec<Key>) -> std::result::Result<Self, rcgen::Error> {
        let mut links = Vec::new();
        for [key, next] in keys.array_windows() {
            let link = of_link(key).signed_by(&key.private, &Issuer::new(of_authority(next), &next.private));
            links.push(link?.der().to_vec());
        }
        let active = keys.remove(0);
        Ok(Self { issuer: Issuer::new(of_authority(&active), active.private), links })
    }
}

/// They follow from the key alone, so the stored certificate and every link agree.
pub(super) fn of_authority(key: &Key) -> CertificateParams {
    let what = if key.public.pool() == KeyPool::EgressCa { "egress" } else { "actor" };
    let mut authority = titled(&format!(
        "Hibernal {what} CA {:.12}",
        blake3::hash(key.private.der_bytes()).to_hex().as_str()
    ));
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    authority
}

fn of_link(key: &Key) -> CertificateParams {
    let mut link = of_authority(key);
    link.use_authority_key_identifier_extension = true;
    link
}

fn titled(name: &str) -> CertificateParams {
    let mut certificate = CertificateParams::default();
    certificate.distinguished_name = DistinguishedName::new();
    certificate.distinguished_name.push(DnType::CommonName, name);
    certificate
}

impl Control {
    /// `name` is a SPIFFE ID for the actors' CA, and a host name for the gateway's.
    pub(crate) fn certify(&self, pool: KeyPool, name: &str) -> Result<Valid<Certificate>> {
        let validity = self.epochs.credentials.validity(LIFETIME / 2).not_past(SystemTime::now() + LIFETIME);
        let authority = self
            .signers
            .authorities
            .read()
            .get(&pool)
            .cloned()
            .ok_or_else(|| unusable("it is not loaded"))?;
        let issue = || {
            let (title, name, usage) = match pool {
                KeyPool::EgressCa => (
                    "Hibernal egress",
                    SanType::DnsName(name.try_into()?),
                    ExtendedKeyUsagePurpose::ServerAuth,
                ),
                _ => ("Hibernal actor", SanType::URI(name.try_into()?), ExtendedKeyUsagePurpose::ClientAuth),
            };
            let (mut leaf, key, now) =
                (titled(title), KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?, SystemTime::now());
            (leaf.subject_alt_names, leaf.extended_key_usages) = (vec![name], vec![usage]);
            (leaf.not_before, leaf.not_after) = ((now - HEAD_START).into(), (now + LIFETIME).into());
            (leaf.is_ca, leaf.key_usages) = (IsCa::ExplicitNoCa, vec![KeyUsagePurpose::DigitalSignature]);
            leaf.use_authority_key_identifier_extension = true;
            let leaf = leaf.signed_by(&key, &authority.issuer)?.der().to_vec();
            Ok(Certificate { chain: [&[leaf], &authority.links[..]].concat(), pkcs8: key.serialize_der() })
        };
        Ok((issue().map_err(|error: rcgen::Error| unusable(error))?, validity))
    }
}
