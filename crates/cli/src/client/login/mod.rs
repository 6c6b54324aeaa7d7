//! `login`, `logout` and `whoami`.

mod device_flow;

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_api::hibernal::SignInResponse;
use tonic::Code;

use super::config::{self, ClientConfig, FILE_NAME, given};
use super::output::{explain, note};
use super::{Connection, Options, Output, calls, tables};

const CA_FILE: &str = "ca.pem";
const TOKEN_FILE: &str = "token";

pub async fn login(options: &Options, address: String, output: Output) -> Result<()> {
    let dir =
        config::user_dir().context("cannot tell where to keep settings; set HOME or XDG_CONFIG_HOME")?;
    let mut api = Connection::open(&options.for_login(address)?).await?;
    let mut login_token = String::new();
    if api.token().is_none() && given(&api.config().cert_file).is_none() {
        let id_token = device_flow::id_token(&api).await?;
        api = api.with_token(&id_token)?;
        let made = api.create_token(String::new(), "hibernal login".into(), None).await?;
        login_token = calls::reference(&made.token.unwrap_or_default().metadata).name;
        api = api.with_token(&made.bearer)?;
    }
    let caller = api.sign_in().await?;

    // Its token file is about to be replaced.
    if let Ok(earlier) = ClientConfig::load(&dir.join(FILE_NAME))
        && let Err(error) = revoke(&earlier).await
    {
        note(format_args!("warning: {}", explain(&error)));
    }
    let settings =
        ClientConfig { gateway: api.gateway_of(&caller)?.to_string(), login_token, ..api.config().clone() };
    save(&dir, settings, api.token())
        .with_context(|| format!("cannot save settings in {}", dir.display()))?;
    show(&api, &caller, output)?;
    note(format_args!("Signed in. The settings are in {}.", dir.display()));
    if ClientConfig::path() != dir.join(FILE_NAME) {
        note("HIBERNAL_CONFIG comes before them; unset it to use them.");
    }
    Ok(())
}

pub async fn logout() -> Result<()> {
    let dir = config::user_dir().filter(|dir| dir.join(FILE_NAME).exists());
    let dir = dir.context("you are not signed in; `hibernal login` has saved no settings")?;
    let revoked = async { revoke(&ClientConfig::load(&dir.join(FILE_NAME))?).await }.await;
    forget(&dir)?;
    revoked.context("the settings were removed, but")?;
    note("Signed out.");
    Ok(())
}

pub async fn whoami(api: &Connection, output: Output) -> Result<()> {
    show(api, &api.sign_in().await?, output)
}

fn show(api: &Connection, caller: &SignInResponse, output: Output) -> Result<()> {
    let user = if caller.user.is_empty() { "<installation token>" } else { &caller.user };
    let row = [user, &caller.global_role, &caller.atespace, &api.config().api].map(tables::or_none).into();
    output.print(caller, || tables::render(&["USER", "GLOBAL ROLE", "ATESPACE", "API"], [row]))
}

/// Only a token that `login` made: one from --token-file may be in use elsewhere.
async fn revoke(settings: &ClientConfig) -> Result<()> {
    let ClientConfig { api, login_token: name, .. } = settings;
    if name.is_empty() {
        return Ok(());
    }
    match async { Connection::open(settings).await?.delete_token(name).await }.await {
        Err(error) if !matches!(calls::code(&error), Some(Code::Unauthenticated | Code::NotFound)) => {
            Err(error.context(format!("token {name} of {api} was not revoked")))
        }
        _ => Ok(()),
    }
}

fn save(dir: &Path, mut settings: ClientConfig, token: Option<&str>) -> Result<()> {
    // Temporary files are made with mode 0600.
    let write = |name: &str, content: &[u8]| {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(content)?;
        file.persist(dir.join(name))?;
        anyhow::Ok(dir.join(name))
    };
    let ca = given(&settings.ca_file).map(fs::read).transpose()?;
    fs::create_dir_all(dir)?;
    // Old settings must never be read with the new token, which may be another server's.
    forget(dir)?;
    if let Some(ca) = ca {
        settings.ca_file = write(CA_FILE, &ca)?;
    }
    if let Some(token) = token {
        settings.token_file = write(TOKEN_FILE, token.as_bytes())?;
    }
    if let Some(file) = given(&settings.cert_file) {
        settings.cert_file = std::path::absolute(file)?;
    }
    write(FILE_NAME, (serde_json::to_string_pretty(&settings)? + "\n").as_bytes()).map(drop)
}

fn forget(dir: &Path) -> Result<()> {
    for file in
        [FILE_NAME, TOKEN_FILE, CA_FILE].map(|name| dir.join(name)).iter().filter(|file| file.exists())
    {
        fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    Ok(())
}

/// Reads `https://HOST[:PORT]` or `HOST[:PORT]` as `HOST:PORT`.
pub fn address(text: &str) -> Result<String> {
    const FORM: &str = "write the API's address as https://HOST:PORT or HOST:PORT";
    let bare = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
    let authority = bare.parse::<http::uri::Authority>().ok().context(FORM)?;
    let (host, port) = (authority.host(), authority.port_u16());
    ensure!(!host.is_empty() && !bare.contains('@') && (port.is_some() || host == bare), FORM);
    Ok(format!("{host}:{}", port.unwrap_or(443)))
}
