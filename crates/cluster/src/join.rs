//! How a node or a gateway gets its certificate, and each later one.
//!
//! Every certificate is for a new key, which the last key endorses. The new key is on disk before control
//! hears of it, so a lost reply or a crash never costs the member its name.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rcgen::{CertificateParams, KeyPair, SigningKey};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::identity::{Trust, certified, sleep_by_the_clock};
use crate::peer::Pass;
use crate::proto::JoinRequest;
use crate::proto::members_client::MembersClient;
use crate::{Identity, Link, Role};

/// The key and its certificate.
const MEMBER_FILE: &str = "member.pem";
const NEXT_KEY_FILE: &str = "member-next.key";
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const ATTEMPTS_PER_WARNING: u32 = 15;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub struct Applicant {
    pub role: Role,
    /// By default the name that it joined under, or else `host_name`.
    pub name: Option<String>,
    pub host_name: String,
    pub server_names: Vec<String>,
    /// Each is HOST:PORT.
    pub control: Vec<String>,
    pub trust: Trust,
    pub dir: PathBuf,
    pub join_token_file: Option<PathBuf>,
    pub service_account_token_file: Option<PathBuf>,
}

/// What is in [`MEMBER_FILE`].
struct Held {
    pem: String,
    pass: Pass,
    key: KeyPair,
}

impl Applicant {
    /// Waits for the control plane, unless the certificate from an earlier run still holds. It fails if the
    /// control plane refuses. From then on the certificate is renewed at half its life.
    pub async fn join(self) -> Result<(Identity, Link)> {
        let mut pauses = Pauses::default();
        let (pem, renew_in) = loop {
            let error = match self.apply().await {
                Ok(granted) => break granted,
                Err(error) if is_passing(&error) => error,
                Err(error) => return Err(error.context("cannot join the cluster")),
            };
            if let Some(held) = self.held()?.filter(|held| held.pass.expiry > SystemTime::now()) {
                break (held.pem, Duration::ZERO);
            }
            pauses.after(&error).await;
        };
        let identity = Identity::new(self.trust.clone(), &pem)?;
        let control = Link::to_control(&self.trust, Some(&identity), &self.control);
        tokio::spawn(self.keep_renewing(identity.clone(), renew_in));
        Ok((identity, control))
    }

    async fn keep_renewing(self, identity: Identity, mut renew_in: Duration) {
        loop {
            sleep_by_the_clock(renew_in).await;
            let mut pauses = Pauses::default();
            renew_in = loop {
                match self.apply().await.and_then(|(pem, next)| identity.replace(&pem).map(|()| next)) {
                    Ok(next) => break next,
                    Err(error) if is_passing(&error) => pauses.after(&error).await,
                    Err(error) => {
                        tracing::error!("cannot renew the certificate: {error:#}");
                        sleep(PAUSE_AFTER_REFUSAL).await;
                    }
                }
            };
            tracing::debug!("renewed the certificate");
        }
    }

    /// A key with its certificate, and when to renew them.
    async fn apply(&self) -> Result<(String, Duration)> {
        let (held, next_file) = (self.held()?, self.dir.join(NEXT_KEY_FILE));
        let key = match read_if_there(&next_file)? {
            Some(pem) => KeyPair::from_pem(&pem).with_context(|| damaged(&next_file))?,
            None => {
                let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
                write_private(&next_file, key.serialize_pem()).await?;
                key
            }
        };
        let signing_request = CertificateParams::default().serialize_request(&key)?.der().to_vec();
        let name = self.name.as_ref().or(held.as_ref().map(|held| &held.pass.peer.name));
        let request = JoinRequest {
            role: self.role.joining().into(),
            name: name.unwrap_or(&self.host_name).clone(),
            server_names: self.server_names.clone(),
            endorsement: held.as_ref().map_or(Ok(Vec::new()), |held| held.key.sign(&signing_request))?,
            signing_request,
            join_token: read_token(self.join_token_file.as_deref(), held.is_none())?,
            service_account_token: read_token(self.service_account_token_file.as_deref(), held.is_none())?,
        };
        // With no certificate, since the one that it holds may have expired.
        let mut control = MembersClient::new(Link::to_control(&self.trust, None, &self.control));
        let reply = timeout(CALL_TIMEOUT, control.join(request)).await;
        let reply =
            match reply.unwrap_or_else(|_| Err(Status::unavailable("the control plane is not answering"))) {
                Ok(reply) => reply.into_inner(),
                Err(status) => bail!(Refusal(status)),
            };
        let pem = key.serialize_pem() + &reply.certificate;
        write_private(&self.dir.join(MEMBER_FILE), pem.clone()).await?;
        fs::remove_file(&next_file).with_context(|| format!("cannot remove {}", next_file.display()))?;
        Ok((pem, Duration::try_from(reply.lifetime.unwrap_or_default())? / 2))
    }

    /// `None` too if it is for another role or name than is now wanted.
    fn held(&self) -> Result<Option<Held>> {
        let file = self.dir.join(MEMBER_FILE);
        let Some(pem) = read_if_there(&file)? else { return Ok(None) };
        let parse = || {
            let pass = Pass::of(Some(&certified(pem.as_bytes(), pem.as_bytes()).ok()?.cert))?;
            Some((pass, KeyPair::try_from(&PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok()?).ok()?))
        };
        let (pass, key) = parse().with_context(|| damaged(&file))?;
        let is_wanted =
            pass.peer.role == self.role && self.name.as_ref().is_none_or(|it| *it == pass.peer.name);
        Ok(is_wanted.then_some(Held { pem, pass, key }))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message())]
struct Refusal(Status);

fn is_passing(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|Refusal(status)| {
        use Code::*;
        matches!(status.code(), Unavailable | Aborted | Internal | Unknown | Cancelled | DeadlineExceeded)
    })
}

/// The waits between attempts that find the control plane unreachable.
#[derive(Default)]
struct Pauses(u32);

impl Pauses {
    async fn after(&mut self, error: &anyhow::Error) {
        if self.0.is_multiple_of(ATTEMPTS_PER_WARNING) {
            tracing::warn!("waiting for a certificate: {error:#}");
        }
        sleep(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.0)).min(LONGEST_PAUSE)).await;
        self.0 += 1;
    }
}

/// A member may have removed the token that it joined with.
fn read_token(file: Option<&Path>, is_needed: bool) -> Result<String> {
    let Some(file) = file else { return Ok(String::new()) };
    let text = read_if_there(file)?.unwrap_or_default();
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(!is_needed || !token.is_empty(), "{} is missing or empty", file.display());
    Ok(token.into())
}

fn read_if_there(file: &Path) -> Result<Option<String>> {
    match fs::read_to_string(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", file.display())),
    }
}

async fn write_private(file: &Path, contents: String) -> Result<()> {
    let path = file.to_owned();
    let write = move || {
        let dir = path.parent().unwrap_or(&path);
        let mut new = tempfile::NamedTempFile::new_in(dir)?;
        new.write_all(contents.as_bytes())?;
        new.as_file().sync_all()?;
        new.persist(&path)?;
        File::open(dir)?.sync_all()
    };
    tokio::task::spawn_blocking(write).await?.with_context(|| format!("cannot write {}", file.display()))
}

fn damaged(file: &Path) -> String {
    format!("{} is damaged; remove it, and join with a token made for this member's name", file.display())
}
