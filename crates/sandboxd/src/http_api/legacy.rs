//! The legacy API, which is the SDK's default.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use hibernal_guest::files::place::Occupant;
use hibernal_guest::proto::{Command, Exit};
use hibernal_rest::{Response, Result, Upload, json, parse, read_message, text};
use http::request::Parts;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tonic::Status;

use super::{decode, download, form, is_reading, no_route, words, wrong_method};
use crate::Workspace;
use crate::files::Writing;

/// As `timeout` has it.
const TIMED_OUT: i32 = 124;

pub struct Api {
    pub workspace: Arc<Workspace>,
    pub time_limit: Duration,
}

#[derive(Deserialize)]
struct Execute {
    command: String,
    timeout_seconds: Option<f64>,
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a str,
    size: i64,
    r#type: &'a str,
    mod_time: f64,
}

impl super::Api for Api {
    fn health_path(&self) -> &'static str {
        "/"
    }

    fn serve<'a>(&'a self, head: &'a Parts, body: Upload<'a>) -> LocalBoxFuture<'a, Result<Response>> {
        Box::pin(self.route(head, body))
    }
}

impl Api {
    async fn route(&self, head: &Parts, body: Upload<'_>) -> Result<Response> {
        let target = head.uri.path().trim_start_matches('/');
        let (verb, path) = target.split_once('/').map_or((target, PathBuf::new()), |it| (it.0, decode(it.1)));
        let (workspace, is_post) = (&self.workspace, head.method == Method::POST);
        let reply = match verb {
            "" if is_reading(head) => json!({"status": "ok"}),
            "execute" if is_post => self.execute(parse(&read_message(body).await?)?).await?,
            "upload" if is_post => {
                let (mut form, name) = form(head, body).await?;
                if name.is_empty() {
                    return Err(Status::invalid_argument("the part named `file` has no file name"));
                }
                let writing = Writing::Whole(Occupant::Replace);
                workspace.write(relative(name.as_ref()), writing, None, form.contents()).await?;
                json!({"message": format!("{name:?} was written")})
            }
            "download" if is_reading(head) => {
                let place = workspace.find(relative(&path)).await?;
                if place.is_directory() {
                    return Err(Status::not_found(format!("{:?} is a directory", place.real())));
                }
                return download(workspace, place).await;
            }
            "list" if is_reading(head) => return self.list(&path).await,
            "exists" if is_reading(head) => {
                json!({"path": path.to_string_lossy(), "exists": workspace.find(relative(&path)).await?.exists()})
            }
            "" | "execute" | "upload" | "download" | "list" | "exists" => return Err(wrong_method(head)),
            _ => return Err(no_route(head)),
        };
        Ok(json(StatusCode::OK, &reply))
    }

    async fn list(&self, path: &Path) -> Result<Response> {
        let entries = self.workspace.list(relative(path)).await?;
        let entries = entries.iter().map(|it| Entry {
            name: &it.name,
            size: it.size,
            r#type: it.kind,
            mod_time: it.modified.seconds as f64 + f64::from(it.modified.nanos) / 1e9,
        });
        Ok(json(StatusCode::OK, &Vec::from_iter(entries)))
    }

    /// A command that cannot start is one that failed, and no error of the request's.
    async fn execute(&self, Execute { command, timeout_seconds }: Execute) -> Result<Value> {
        let time_limit = match timeout_seconds {
            Some(..=0.0) => return Err(Status::invalid_argument("timeout_seconds must be above zero")),
            Some(seconds) => Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
            None => Duration::MAX,
        };
        // The guest reads zero as no limit.
        let time_limit = time_limit.clamp(Duration::from_nanos(1), self.time_limit);
        let run = async {
            let argv = words::split(&command).map_err(Status::invalid_argument)?.into_iter().map(Into::into);
            let command = Command {
                argv: argv.collect(),
                time_limit: time_limit.try_into().ok(),
                ..Default::default()
            };
            self.workspace.execute(command, PathBuf::new(), [None; 2]).await
        };
        let (exit, [stdout, stderr]) = match run.await {
            Ok(outcome) => (outcome.exit, outcome.into_noted()),
            Err(failure) => (Exit { code: 1, ..Default::default() }, [Vec::new(), failure.message().into()]),
        };
        let exit_code = match exit {
            Exit { timed_out: true, .. } => TIMED_OUT,
            Exit { signal: 0, code, .. } => code,
            Exit { signal, .. } => -signal,
        };
        Ok(
            json!({"stdout": text(&stdout), "stderr": text(&stderr), "exit_code": exit_code, "timed_out": exit.timed_out}),
        )
    }
}

/// The SDK drops a leading slash from what it writes and reads, but not from what it lists or looks for.
fn relative(path: &Path) -> PathBuf {
    path.strip_prefix("/").unwrap_or(path).into()
}
