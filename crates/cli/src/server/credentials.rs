//! The installation's CA and token, made once, and the certificates made at each start.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hibernal_cluster::Authority;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair, PKCS_ECDSA_P256_SHA256, SanType};

use super::config::dialable;
use super::data_dir::{DataDir, Readers};
use crate::client::config::ClientConfig;

pub const CA_FILE: &str = "ca.pem";
pub const CA_KEY_FILE: &str = "ca.key";
pub const TOKEN_FILE: &str = "token";
pub const KEY_FILE: &str = "snapshot.keys";

pub struct Credentials {
    pub token: String,
    pub authority: Arc<Authority>,
    dir: PathBuf,
}

impl Credentials {
    /// Makes those that are not there yet.
    pub fn make(dir: &DataDir) -> Result<Self> {
        dir.read_or_make(TOKEN_FILE, Readers::Operator, new_token)?;
        let make_authority = || {
            let key = dir.read_or_make(CA_KEY_FILE, Readers::Root, || {
                ensure!(!dir.path.join(CA_FILE).exists(), "{CA_KEY_FILE} is missing");
                Authority::new_key()
            })?;
            dir.read_or_make(CA_FILE, Readers::Anyone, || Authority::new_certificate(&key))
        };
        make_authority().with_context(unusable_ca)?;
        Self::read(&dir.path)
    }

    pub fn read(dir: &Path) -> Result<Self> {
        let read = |name: &str| {
            let file = dir.join(name);
            fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}, which `hibernal init` makes", file.display()))
        };
        Self::from_texts(&read, dir)
    }

    /// `text` gives each of the files in `dir` by its name.
    pub fn from_texts(text: &dyn Fn(&str) -> Result<String>, dir: &Path) -> Result<Self> {
        let read = |name| anyhow::Ok(text(name)?.trim_start_matches('\u{feff}').trim().to_owned());
        let token = read(TOKEN_FILE)?;
        ensure!(!token.is_empty(), "{} is empty; remove it", dir.join(TOKEN_FILE).display());
        let authority = Authority::new(&read(CA_FILE)?, &read(CA_KEY_FILE)?).with_context(unusable_ca)?;
        Ok(Self { token, authority: authority.into(), dir: std::path::absolute(dir)? })
    }

    pub fn ca_file(&self) -> PathBuf {
        self.dir.join(CA_FILE)
    }

    pub fn key_file(&self) -> PathBuf {
        self.dir.join(KEY_FILE)
    }

    /// The settings of a client on this machine.
    pub fn client(&self, api: SocketAddr, gateway: String) -> ClientConfig {
        ClientConfig {
            api: dialable(api).to_string(),
            gateway,
            ca_file: self.ca_file(),
            token_file: self.dir.join(TOKEN_FILE),
            ..Default::default()
        }
    }

    /// A key and its certificate, as PEM.
    pub fn for_server(&self, names: Vec<String>) -> Result<String> {
        let server = CertificateParams::new(names).context("cannot use a --tls-name")?;
        self.issue(server, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// What the control plane shows to credential providers and CSI drivers.
    pub fn for_client(&self, spiffe_id: &str) -> Result<String> {
        let mut client = CertificateParams::default();
        client.subject_alt_names = vec![SanType::URI(spiffe_id.try_into()?)];
        self.issue(client, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Result<String> {
        params.distinguished_name.push(DnType::CommonName, "Hibernal");
        params.extended_key_usages = vec![usage];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        Ok(key.serialize_pem() + &self.authority.sign(params, &key)?)
    }
}

/// A new installation's files, by name.
pub fn new_files() -> Result<Vec<(&'static str, String)>> {
    let key = Authority::new_key()?;
    Ok(vec![
        (CA_FILE, Authority::new_certificate(&key)?),
        (CA_KEY_FILE, key),
        (TOKEN_FILE, new_token()?),
        (KEY_FILE, hibernal_control::KeyFile::new_contents()),
    ])
}

fn new_token() -> Result<String> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).ok().context("the system gave no randomness")?;
    Ok(hex::encode(secret))
}

fn unusable_ca() -> String {
    format!("cannot use the CA; to make a new one, remove {CA_KEY_FILE} and {CA_FILE}")
}
