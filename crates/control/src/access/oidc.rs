//! Bearer tokens from outside issuers, whose keys are found by OIDC discovery.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use hibernal_api::access::MAX_USER_LENGTH;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};
use tonic::Status;

use super::{Caller, unknown};
use crate::errors::Result;
use crate::settings;

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Strangers can name unknown keys, and must not make us flood an issuer.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const KEYS_FRESH: Duration = Duration::from_mins(5);
const LEEWAY_SECONDS: u64 = 5;

#[derive(Default)]
pub struct JwtProviders(Vec<Issuer>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct File {
    jwt_providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Provider {
    name: String,
    issuer: String,
    audiences: Vec<String>,
    certificate_authority_file: Option<PathBuf>,
    discovery_token_file: Option<PathBuf>,
    login_client_id: Option<String>,
}

struct Issuer {
    provider: Provider,
    client: reqwest::Client,
    keys: parking_lot::Mutex<Option<Keys>>,
    fetching: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Keys {
    asked: Instant,
    /// `None` until a fetch has worked.
    found: Option<Arc<[Jwk]>>,
}

#[derive(Deserialize)]
struct Claims {
    iss: String,
    sub: String,
    exp: f64,
}

impl JwtProviders {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let File { jwt_providers } = settings::parse(path, &settings::read(path)?)?;
        let issuer = |provider: Provider| {
            let name = provider.name.clone();
            Issuer::new(provider).with_context(|| format!("{}: provider {name:?}", path.display()))
        };
        jwt_providers.into_iter().map(issuer).collect::<anyhow::Result<_>>().map(Self)
    }

    /// Where `hibernal login` signs a user in.
    pub(crate) fn login(&self) -> Option<Value> {
        let mut providers = self.0.iter().map(|issuer| &issuer.provider);
        providers.find_map(|it| Some(json!({"issuer": it.issuer, "client_id": it.login_client_id.as_ref()?})))
    }

    pub(super) async fn verify(&self, jwt: &str) -> Result<(Caller, Option<SystemTime>)> {
        let unchecked =
            jsonwebtoken::dangerous::insecure_decode::<Claims>(jwt).map_err(|_| unknown("is wrong"))?;
        let (header, Claims { iss, sub, exp }) = (unchecked.header, unchecked.claims);
        let mut refusal = unknown("is from an issuer that the server does not trust");
        if header.alg.family() == AlgorithmFamily::Hmac || !(1..=MAX_USER_LENGTH).contains(&sub.len()) {
            return Err(unknown("has no subject, or is not signed with a public key"));
        }
        for issuer in self.0.iter().filter(|it| it.provider.issuer == iss) {
            let mut validation = Validation::new(header.alg);
            validation.set_audience(&issuer.provider.audiences);
            validation.set_required_spec_claims(&["exp", "aud"]);
            (validation.validate_nbf, validation.leeway) = (true, LEEWAY_SECONDS);
            refusal = unknown("is signed with a key that its issuer does not list");
            for key in issuer.keys(header.kid.as_deref()).await? {
                match jsonwebtoken::decode::<Claims>(jwt, &key, &validation) {
                    Ok(_) => {
                        let expiry = Duration::try_from_secs_f64(exp)
                            .ok()
                            .and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it));
                        return Ok((Caller::Oidc(sub.into()), expiry));
                    }
                    Err(error) => refusal = unknown(&format!("is not valid ({error})")),
                }
            }
        }
        Err(refusal)
    }
}

impl Issuer {
    fn new(provider: Provider) -> anyhow::Result<Self> {
        ensure!(provider.issuer.starts_with("https://"), "its issuer must be an https URL");
        ensure!(!provider.audiences.is_empty(), "it needs at least one audience");
        let mut client = reqwest::Client::builder().https_only(true).timeout(FETCH_TIMEOUT);
        if let Some(file) = &provider.certificate_authority_file {
            let roots = reqwest::Certificate::from_pem_bundle(settings::read(file)?.as_bytes())?;
            ensure!(!roots.is_empty(), "{} holds no PEM certificate", file.display());
            client = client.tls_certs_only(roots);
        }
        Ok(Self { provider, client: client.build()?, keys: Default::default(), fetching: Default::default() })
    }

    async fn keys(&self, id: Option<&str>) -> Result<Vec<DecodingKey>> {
        let matching = |keys: &[Jwk]| -> Vec<_> {
            let named = keys.iter().filter(|key| id.is_none() || key.common.key_id.as_deref() == id);
            named.flat_map(DecodingKey::from_jwk).collect()
        };
        let (began, known) = (Instant::now(), self.keys.lock().clone());
        let fresh = known.filter(|known| began < known.asked + KEYS_FRESH).and_then(|known| known.found);
        if let Some(keys) = fresh.map(|keys| matching(&keys)).filter(|keys| !keys.is_empty()) {
            return Ok(keys);
        }
        let found = self.refresh(began).await.found;
        let name = &self.provider.name;
        found
            .map(|keys| matching(&keys))
            .ok_or_else(|| Status::unavailable(format!("cannot get the keys of {name}")))
    }

    /// While the issuer is out of reach, its last keys stand.
    async fn refresh(&self, since: Instant) -> Keys {
        let _fetching = self.fetching.lock().await;
        let known = self.keys.lock().clone();
        match &known {
            Some(known) if known.asked >= since => return known.clone(),
            Some(known) => sleep_until(known.asked + SHORTEST_PAUSE).await,
            None => {}
        }
        let (asked, name) = (Instant::now(), &self.provider.name);
        let fetched = self
            .fetch()
            .await
            .inspect_err(|error| tracing::warn!("cannot get the keys of {name}: {error:#}"));
        let keys = Keys { asked, found: fetched.ok().or(known.and_then(|known| known.found)) };
        self.keys.lock().insert(keys).clone()
    }

    async fn fetch(&self) -> anyhow::Result<Arc<[Jwk]>> {
        let issuer = &self.provider.issuer;
        let discovery = self
            .get(&format!("{}{}", issuer.trim_end_matches('/'), hibernal_api::access::DISCOVERY_PATH))
            .await?;
        ensure!(
            discovery["issuer"] == **issuer,
            "its discovery document names the issuer {}",
            discovery["issuer"]
        );
        let set = self
            .get(discovery["jwks_uri"].as_str().context("its discovery document has no jwks_uri")?)
            .await?;
        // A key of a kind that we do not know spoils no other.
        Ok(set["keys"]
            .as_array()
            .context("its key set has no keys")?
            .iter()
            .flat_map(Jwk::deserialize)
            .collect())
    }

    async fn get(&self, url: &str) -> anyhow::Result<Value> {
        let mut request = self.client.get(url);
        if let Some(file) = &self.provider.discovery_token_file {
            request = request.bearer_auth(fs::read_to_string(file)?.trim());
        }
        Ok(serde_json::from_slice(&request.send().await?.error_for_status()?.bytes().await?)?)
    }
}
