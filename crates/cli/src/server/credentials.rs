//! The installation's CA and token, made at the first start, and the certificate made at each.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hibernal_api::entrance::Token;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::PrivateKeyDer;

use super::data_dir::{DataDir, Readers};

pub const CA_FILE: &str = "ca.pem";
pub const TOKEN_FILE: &str = "token";
const CA_KEY_FILE: &str = "ca.key";
/// Agent Substrate's clients check the first two, whatever address they dial.
const NAMES: [&str; 5] =
    ["api.ate-system.svc", "atenet-router.ate-system.svc", "localhost", "127.0.0.1", "::1"];

pub struct Credentials {
    pub token: Token,
    pub tls: Arc<rustls::ServerConfig>,
}

impl Credentials {
    pub fn load(dir: &DataDir, more_names: Vec<String>) -> Result<Self> {
        let token = dir.read_or_make(TOKEN_FILE, Readers::Operator, new_token)?;
        ensure!(!token.trim().is_empty(), "{} is empty; remove it", dir.path.join(TOKEN_FILE).display());

        let authority = load_authority(dir).with_context(|| {
            format!("cannot use the CA; to make a new one, remove {CA_KEY_FILE} and {CA_FILE}")
        })?;
        let names: Vec<_> = NAMES.into_iter().map(String::from).chain(more_names).collect();
        let mut server = CertificateParams::new(names).context("cannot use a --tls-name")?;
        server.distinguished_name.push(DnType::CommonName, "Hibernal");
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        server.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = server.signed_by(&key, &authority)?;

        let private = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let tls =
            rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth();
        Ok(Self {
            token: Token::new(token.trim()),
            tls: Arc::new(tls.with_single_cert(vec![certificate.der().clone()], private)?),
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
        Ok(KeyPair::generate()?.serialize_pem())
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
