//! The installation's CA and token, made at the first start, and the certificates made at each.

use anyhow::{Context, Result, ensure};
use hibernal_api::egress::GATEWAY_SPIFFE_ID;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, SanType,
};

use super::data_dir::{DataDir, Readers};

pub const CA_FILE: &str = "ca.pem";
pub const TOKEN_FILE: &str = "token";
const CA_KEY_FILE: &str = "ca.key";
/// Agent Substrate's clients check the first two, whatever address they dial.
const NAMES: [&str; 5] =
    ["api.ate-system.svc", "atenet-router.ate-system.svc", "localhost", "127.0.0.1", "::1"];

pub struct Credentials {
    pub token: String,
    /// Each is a key and its certificate, as PEM.
    pub server: String,
    /// What the egress gateway shows to credential providers.
    pub egress_client: String,
}

impl Credentials {
    pub fn load(dir: &DataDir, more_names: Vec<String>) -> Result<Self> {
        let token = dir.read_or_make(TOKEN_FILE, Readers::Operator, new_token)?;
        ensure!(!token.trim().is_empty(), "{} is empty; remove it", dir.path.join(TOKEN_FILE).display());

        let authority = load_authority(dir).with_context(|| {
            format!("cannot use the CA; to make a new one, remove {CA_KEY_FILE} and {CA_FILE}")
        })?;
        let names: Vec<_> = NAMES.into_iter().map(String::from).chain(more_names).collect();
        let issue = |mut params: CertificateParams, usage| {
            params.distinguished_name.push(DnType::CommonName, "Hibernal");
            params.extended_key_usages = vec![usage];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            anyhow::Ok(key.serialize_pem() + &params.signed_by(&key, &authority)?.pem())
        };
        let server = CertificateParams::new(names).context("cannot use a --tls-name")?;
        let mut client = CertificateParams::default();
        client.subject_alt_names = vec![SanType::URI(GATEWAY_SPIFFE_ID.try_into()?)];
        Ok(Self {
            token: token.trim().into(),
            server: issue(server, ExtendedKeyUsagePurpose::ServerAuth)?,
            egress_client: issue(client, ExtendedKeyUsagePurpose::ClientAuth)?,
        })
    }
}

fn new_token() -> Result<String> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).ok().context("the system gave no randomness")?;
    Ok(hex::encode(secret))
}

fn load_authority(dir: &DataDir) -> Result<Issuer<'static, KeyPair>> {
    let new_key = || {
        ensure!(!dir.path.join(CA_FILE).exists(), "{CA_KEY_FILE} is missing");
        Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?.serialize_pem())
    };
    let key = KeyPair::from_pem(&dir.read_or_make(CA_KEY_FILE, Readers::Root, new_key)?)?;
    let certificate = dir.read_or_make(CA_FILE, Readers::Anyone, || {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Hibernal CA");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(authority.self_signed(&key)?.pem())
    })?;
    Ok(Issuer::from_ca_cert_pem(&certificate, key)?)
}
