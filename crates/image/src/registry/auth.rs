//! Answers a registry's challenge with a password, or with a token from the service that it names.

use std::{collections::HashMap, path::PathBuf};

use parking_lot::Mutex;
use reqwest::{
    Client, RequestBuilder, Url,
    header::{HeaderMap, WWW_AUTHENTICATE},
};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::{
    credentials::{self, Credentials},
    transfer::{check_status, read_document, unreachable},
};
use crate::{
    error::{Error, Result},
    manifest::parse_json,
    reference::Reference,
};

pub struct Authenticator {
    client: Client,
    registry: String,
    scope: String,
    docker_config: Option<PathBuf>,
    insecure: bool,
    /// Looked up at the first challenge. A failure matters only if the image turns out to be private.
    credentials: OnceCell<Result<Option<Credentials>>>,
    proof: Mutex<Option<Proof>>,
}

enum Proof {
    Basic { username: String, password: String },
    Bearer(String),
}

impl Authenticator {
    pub fn new(
        client: Client,
        reference: &Reference,
        docker_config: Option<PathBuf>,
        insecure: bool,
    ) -> Self {
        Self {
            client,
            registry: reference.registry.clone(),
            scope: format!("repository:{}:pull", reference.repository),
            docker_config,
            insecure,
            credentials: OnceCell::new(),
            proof: Mutex::default(),
        }
    }

    pub fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        match &*self.proof.lock() {
            Some(Proof::Basic { username, password }) => request.basic_auth(username, Some(password)),
            Some(Proof::Bearer(token)) => request.bearer_auth(token),
            None => request,
        }
    }

    pub async fn answer(&self, headers: &HeaderMap) -> Result<()> {
        let lookup = || credentials::find(self.docker_config.as_deref(), &self.registry);
        let credentials = self.credentials.get_or_init(lookup).await.clone().unwrap_or_default();
        let bearer =
            headers.get_all(WWW_AUTHENTICATE).iter().find_map(|value| bearer_challenge(value.to_str().ok()?));
        let proof = match (bearer, credentials) {
            (_, Some(Credentials::RegistryToken(token))) => Proof::Bearer(token),
            (Some(challenge), credentials) => {
                Proof::Bearer(self.token(&challenge, credentials).await.map_err(|error| self.explain(error))?)
            }
            (None, Some(Credentials::Password { username, password })) => Proof::Basic { username, password },
            (None, _) => return Ok(()),
        };
        *self.proof.lock() = Some(proof);
        Ok(())
    }

    async fn token(
        &self,
        challenge: &HashMap<String, String>,
        credentials: Option<Credentials>,
    ) -> Result<String> {
        #[derive(Deserialize)]
        struct Reply {
            token: Option<String>,
            access_token: Option<String>,
        }
        let realm = (challenge.get("realm").and_then(|realm| Url::parse(realm).ok()))
            .filter(|realm| self.insecure || realm.scheme() == "https")
            .ok_or_else(|| Error::Invalid("the registry names no HTTPS service for its tokens".into()))?;
        let mut fields = vec![("scope", self.scope.as_str())];
        fields.extend(challenge.get("service").map(|service| ("service", service.as_str())));
        let request = match &credentials {
            Some(Credentials::IdentityToken(token)) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                    ("client_id", "hibernal"),
                ]);
                self.client.post(realm).form(&fields)
            }
            Some(Credentials::Password { username, password }) => {
                self.client.get(realm).query(&fields).basic_auth(username, Some(password))
            }
            _ => self.client.get(realm).query(&fields),
        };
        let response = check_status(request.send().await.map_err(unreachable)?).await?;
        let reply: Reply = parse_json(&read_document(response).await?, "the token service's reply")?;
        ([reply.token, reply.access_token].into_iter().flatten().find(|token| !token.is_empty()))
            .ok_or_else(|| Error::Denied("the token service gave no token".into()))
    }

    /// Adds the likely fix to a refusal.
    pub fn explain(&self, error: Error) -> Error {
        let Error::Denied(why) = error else { return error };
        let registry = &self.registry;
        Error::Denied(match self.credentials.get() {
            Some(Err(failure)) => format!("{why}; {failure}"),
            Some(Ok(Some(_))) => {
                format!("{why}; check the name, and that your login to {registry} may read it")
            }
            _ => format!("{why}; check the name, or run `docker login {registry}` if the image is private"),
        })
    }
}

/// The parameters of `Bearer key="value",key=value`.
fn bearer_challenge(header: &str) -> Option<HashMap<String, String>> {
    let (_, mut rest) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let mut parameters = HashMap::new();
    while let Some((key, after)) = rest.split_once('=') {
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        parameters.insert(key.trim_matches([',', ' ']).to_ascii_lowercase(), value.into());
    }
    Some(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_may_quote_commas() {
        let parameters =
            bearer_challenge(r#"bearer scope="a:pull,push", Realm="https://x/?a=b",service=s"#).unwrap();
        assert_eq!(parameters["scope"], "a:pull,push");
        assert_eq!(parameters["realm"], "https://x/?a=b");
        assert_eq!(parameters["service"], "s");
        assert_eq!(bearer_challenge(r#"Basic realm="x""#), None);
    }
}
