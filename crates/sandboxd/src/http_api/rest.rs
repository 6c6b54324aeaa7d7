//! sandboxd's files, health and metadata.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use futures::future::LocalBoxFuture;
use futures::stream;
use hibernal_guest::files::place::{DEFAULT_MODE, Occupant};
use hibernal_rest::{Query, Response, Result, Upload, header, json, no_content};
use http::request::Parts;
use http::{Method, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::{attachment, decode, download, error, form, is_reading, no_route, wrong_method};
use crate::Workspace;
use crate::files::{Transfer, Writing};
use crate::guest::status;

const HEALTH: &str = "/v1/health";
/// A variable with one of these in its name is never shown.
const CREDENTIAL_WORDS: [&str; 5] = ["CREDENTIAL", "KEY", "PASSWORD", "SECRET", "TOKEN"];

pub struct Api {
    workspace: Arc<Workspace>,
    metadata: Value,
    started: Instant,
}

#[derive(Serialize)]
struct Listing<'a> {
    path: &'a str,
    entries: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a str,
    size: i64,
    r#type: &'a str,
    modified_at: String,
    mode: String,
}

pub fn metadata(env: &[(OsString, OsString)], prefix: &str) -> Value {
    let is_shown = |name: &str| {
        name.starts_with(prefix) && !CREDENTIAL_WORDS.iter().any(|word| name.to_uppercase().contains(word))
    };
    let env = env.iter().map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy()));
    json!({"env": BTreeMap::from_iter(env.filter(|(name, _)| is_shown(name)))})
}

impl super::Api for Api {
    fn health_path(&self) -> &'static str {
        HEALTH
    }

    fn serve<'a>(&'a self, head: &'a Parts, body: Upload<'a>) -> LocalBoxFuture<'a, Result<Response>> {
        Box::pin(self.route(head, body))
    }
}

impl Api {
    pub fn new(workspace: Arc<Workspace>, metadata: Value) -> Self {
        Self { workspace, metadata, started: Instant::now() }
    }

    async fn route(&self, head: &Parts, body: Upload<'_>) -> Result<Response> {
        let path = match head.uri.path() {
            HEALTH | "/v1/metadata" if !is_reading(head) => return Err(wrong_method(head)),
            HEALTH => {
                let health = json!({"status": "ok", "uptime_seconds": self.started.elapsed().as_secs()});
                return Ok(json(StatusCode::OK, &health));
            }
            "/v1/metadata" => return Ok(json(StatusCode::OK, &self.metadata)),
            "/v1/files" => "",
            other => other.strip_prefix("/v1/files/").ok_or_else(|| no_route(head))?,
        };
        let query = Query::of(head);
        match head.method {
            Method::GET => return self.get(decode(path)).await,
            Method::HEAD => {
                let found = self.workspace.find(decode(path)).await?.metadata().map_err(status)?;
                return Ok(attachment(found.is_file().then_some(found.len()), stream::empty()));
            }
            Method::PUT => match query.get("type") {
                None | Some("file") => return self.put(decode(path), head, &query, body).await,
                Some("directory") => {
                    self.workspace.make_directory(decode(path), is_set(&query, "parents")?).await?
                }
                Some(other) => return Err(Status::invalid_argument(format!("type cannot be {other:?}"))),
            },
            Method::DELETE => self.workspace.remove(decode(path), is_set(&query, "recursive")?).await?,
            Method::POST => self.transfer(path, &query).await?,
            _ => return Err(wrong_method(head)),
        }
        Ok(no_content())
    }

    async fn get(&self, path: PathBuf) -> Result<Response> {
        let place = self.workspace.find(path.clone()).await?;
        if !place.is_directory() {
            return download(&self.workspace, place).await;
        }
        let entries = self.workspace.list(path.clone()).await?;
        let entries = entries.iter().map(|it| Entry {
            name: &it.name,
            size: it.size,
            r#type: it.kind,
            modified_at: it.modified.to_string(),
            mode: format!("{:04o}", it.mode & 0o777),
        });
        Ok(json(StatusCode::OK, &Listing { path: &path.to_string_lossy(), entries: entries.collect() }))
    }

    async fn put(&self, path: PathBuf, head: &Parts, query: &Query, body: Upload<'_>) -> Result<Response> {
        let writing = match (is_set(query, "append")?, header(head, "if-none-match")) {
            (false, None) => Writing::Whole(Occupant::Replace),
            (false, Some("*")) => Writing::Whole(Occupant::Keep),
            (true, None) => Writing::Append,
            _ => return Err(Status::invalid_argument("If-None-Match takes only `*`, and not with append")),
        };
        let mode = query.get("mode").map(mode).transpose()?;
        let mode = mode.or((writing != Writing::Append).then_some(DEFAULT_MODE));
        let content_type = header(head, "content-type").unwrap_or_default().to_ascii_lowercase();
        let written = match content_type.starts_with("multipart/form-data") {
            true => self.workspace.write(path, writing, mode, form(head, body).await?.0.contents()).await,
            false => self.workspace.write(path, writing, mode, body).await,
        };
        match written {
            Err(status) if status.code() == Code::AlreadyExists => {
                Ok(error(StatusCode::PRECONDITION_FAILED, "PRECONDITION_FAILED", status.message()))
            }
            written => written.map(|()| no_content()),
        }
    }

    /// A colon in the name itself comes encoded.
    async fn transfer(&self, target: &str, query: &Query) -> Result<()> {
        let (source, how) = match target.rsplit_once(':') {
            Some((source, "move")) => (source, Transfer::Move),
            Some((source, "copy")) => (source, Transfer::Copy),
            _ => return Err(Status::invalid_argument("POST takes a path that ends in :move or :copy")),
        };
        let destination =
            query.get("destination").ok_or_else(|| Status::invalid_argument("give a destination"))?;
        self.workspace.transfer(how, [decode(source), destination.into()], is_set(query, "overwrite")?).await
    }
}

fn is_set(query: &Query, name: &str) -> Result<bool> {
    Ok(query.parse(name)?.unwrap_or_default())
}

fn mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or_else(|| {
        Status::invalid_argument(format!("mode goes from 0000 to 0777, and cannot be {text:?}"))
    })
}
