//! Finds a registry's credentials where `docker login` put them.

use std::{collections::HashMap, io, path::Path, process::Stdio, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{
    error::{Blame, Error, Result},
    manifest::or_default,
    reference::{DOCKER_HUB, canonical_registry},
};

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

/// Not `Debug`, to keep it out of logs.
#[derive(Clone)]
pub enum Credentials {
    Password {
        username: String,
        password: String,
    },
    /// An OAuth refresh token, to exchange at the token service.
    IdentityToken(String),
    /// A bearer token for the registry itself.
    RegistryToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigFile {
    #[serde(deserialize_with = "or_default")]
    auths: HashMap<String, Login>,
    #[serde(deserialize_with = "or_default")]
    cred_helpers: HashMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

/// Tries the registry's own helper or else the general one, then the file's `auths`.
pub async fn find(docker_config: Option<&Path>, registry: &str) -> Result<Option<Credentials>> {
    let Some(path) = docker_config.map(|directory| directory.join("config.json")) else { return Ok(None) };
    let bytes = match tokio::fs::read(&path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.on_disk("read", &path)?,
    };
    // The parser's own message may quote a secret.
    let config: ConfigFile = serde_json::from_slice(&bytes).map_err(|error| {
        Error::Invalid(format!("{} is malformed at line {}", path.display(), error.line()))
    })?;

    let helper = entry_for(&config.cred_helpers, registry).or(config.creds_store.as_ref());
    if let Some(helper) = helper.filter(|helper| !helper.is_empty())
        && let Some(credentials) = ask_helper(helper, registry).await?
    {
        return Ok(Some(credentials));
    }
    let Some(login) = entry_for(&config.auths, registry) else { return Ok(None) };
    let password = |username: &str, password: &str| Credentials::Password {
        username: username.into(),
        password: password.into(),
    };
    Ok(if !login.registrytoken.is_empty() {
        Some(Credentials::RegistryToken(login.registrytoken.clone()))
    } else if !login.identitytoken.is_empty() {
        Some(Credentials::IdentityToken(login.identitytoken.clone()))
    } else if !login.auth.is_empty() {
        let pair = STANDARD.decode(&login.auth).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let (username, secret) = pair.as_ref().and_then(|pair| pair.split_once(':')).ok_or_else(|| {
            Error::Invalid(format!(
                "the login to {registry} in {} is malformed: log in again",
                path.display()
            ))
        })?;
        Some(password(username, secret))
    } else {
        (!login.username.is_empty()).then(|| password(&login.username, &login.password))
    })
}

/// Keys are hosts or, from older logins, URLs.
fn entry_for<'a, T>(entries: &'a HashMap<String, T>, registry: &str) -> Option<&'a T> {
    let host = |key: &str| {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        canonical_registry(key.split_once('/').map_or(key, |(host, _)| host))
    };
    entries
        .get(registry)
        .or_else(|| entries.iter().find(|(key, _)| host(key) == registry).map(|(_, entry)| entry))
}

async fn ask_helper(helper: &str, registry: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{helper}");
    let failed =
        |why: &str| Error::Denied(format!("the credential helper {program} failed: {:.300}", why.trim()));
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    let run = async {
        let mut command = Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A helper may exit without reading; its status tells more than a broken pipe.
            let _ = stdin.write_all(server.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(HELPER_TIMEOUT, run)
        .await
        .map_err(|_| failed("it did not answer in time"))?
        .map_err(|error| failed(&format!("{error}; is it on the server's PATH?")))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return if said.contains("credentials not found") { Ok(None) } else { Err(failed(&said)) };
    }
    let Reply { username, secret } =
        serde_json::from_slice(&output.stdout).map_err(|_| failed("its reply is not the expected JSON"))?;
    Ok(match username.as_str() {
        _ if secret.is_empty() => None,
        "<token>" => Some(Credentials::IdentityToken(secret)),
        _ => Some(Credentials::Password { username, password: secret }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_serves_only_its_own_registry() {
        let keys = ["https://index.docker.io/v1/", "example.com:5000", "http://old.example.com"];
        let entries: HashMap<_, _> = keys.map(String::from).into_iter().zip(0..).collect();
        assert_eq!(entry_for(&entries, "docker.io"), Some(&0));
        assert_eq!(entry_for(&entries, "example.com:5000"), Some(&1));
        assert_eq!(entry_for(&entries, "old.example.com"), Some(&2));
        assert_eq!(entry_for(&entries, "example.com"), None);
    }
}
