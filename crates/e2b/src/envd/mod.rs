//! What E2B's daemon serves inside a sandbox: commands and files. Here the guest does the work.

mod connect;
mod filesystem;
mod process;
mod transfer;
mod watchers;

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{Stream, TryStreamExt};
use hibernal_api::ate::{ActorState, ObjectRef};
use hibernal_api::cached::{BRIEFLY, Cached, Epoch};
use hibernal_api::hibernal::StatFileRequest;
use hibernal_api::hibernal::workspace_client::WorkspaceClient;
use http::StatusCode;
use http::request::Parts;
use prost::Message;
use tonic::{Code, Status};

use self::connect::{client_stream, server_stream, unary};
pub use self::watchers::Watchers;
use crate::E2b;
use crate::door::MOST_REMEMBERED;
use crate::sandbox::{Id, Sandbox};
use crate::wire::{self, Query, Response, Upload, header, text};
use hibernal_api::client::{Channel, Result};

pub const PORT: u16 = 49983;
pub const HEALTH: &str = "/health";
const DEFAULT_USER: &str = "user";
/// A list is one reply, and what a guest sends is not to be trusted.
const MAX_LIST_BYTES: usize = 32 << 20;

/// From the user that a request names, if any, to the one that it runs as.
pub struct Users(Cached<(Id, Option<String>), String>);

impl Default for Users {
    fn default() -> Self {
        Self(Cached::new(MOST_REMEMBERED))
    }
}

/// One request that has been let in.
struct Call<'a> {
    e2b: &'a E2b,
    sandbox: Arc<Sandbox>,
    head: &'a Parts,
}

pub async fn answer(e2b: &E2b, sandbox: Arc<Sandbox>, head: &Parts, body: Upload<'_>) -> Response {
    let call = Call { e2b, sandbox, head };
    match (head.method.as_str(), head.uri.path()) {
        ("GET", HEALTH) => call.health(),
        ("GET", "/files") => call.download().await.unwrap_or_else(transfer::failure),
        ("POST", "/files") => call.upload(body).await.unwrap_or_else(transfer::failure),
        ("POST", "/process.Process/Start") => server_stream(head, body, |it| call.start(it)).await,
        ("POST", "/process.Process/Connect") => server_stream(head, body, |it| call.attach(it)).await,
        ("POST", "/process.Process/List") => unary(body, |it| call.list_processes(it)).await,
        ("POST", "/process.Process/SendInput") => unary(body, |it| call.send_input(it)).await,
        ("POST", "/process.Process/StreamInput") => client_stream(body, |it| call.stream_input(it)).await,
        ("POST", "/process.Process/CloseStdin") => unary(body, |it| call.close_input(it)).await,
        ("POST", "/process.Process/Update") => unary(body, |it| call.resize(it)).await,
        ("POST", "/process.Process/SendSignal") => unary(body, |it| call.signal(it)).await,
        ("POST", "/filesystem.Filesystem/Stat") => unary(body, |it| call.stat(it)).await,
        ("POST", "/filesystem.Filesystem/MakeDir") => unary(body, |it| call.make_directory(it)).await,
        ("POST", "/filesystem.Filesystem/Move") => unary(body, |it| call.rename(it)).await,
        ("POST", "/filesystem.Filesystem/ListDir") => unary(body, |it| call.list_files(it)).await,
        ("POST", "/filesystem.Filesystem/Remove") => unary(body, |it| call.remove(it)).await,
        ("POST", "/filesystem.Filesystem/WatchDir") => server_stream(head, body, |it| call.watch(it)).await,
        ("POST", "/filesystem.Filesystem/CreateWatcher") => unary(body, |it| call.create_watcher(it)).await,
        ("POST", "/filesystem.Filesystem/GetWatcherEvents") => unary(body, |it| call.poll_watcher(it)).await,
        ("POST", "/filesystem.Filesystem/RemoveWatcher") => unary(body, |it| call.remove_watcher(it)).await,
        (_, path) => wire::error(StatusCode::NOT_IMPLEMENTED, &wire::not_served(&head.method, path)),
    }
}

impl Call<'_> {
    fn health(&self) -> Response {
        if self.sandbox.state() != ActorState::Crashed {
            return wire::no_content();
        }
        wire::error(
            StatusCode::BAD_GATEWAY,
            &Status::unavailable("the sandbox has crashed, and its port is not open"),
        )
    }

    fn workspace(&self) -> WorkspaceClient<Channel> {
        self.e2b.api.workspace()
    }

    fn actor(&self) -> Option<ObjectRef> {
        self.sandbox.reference()
    }

    /// With none named, it is `user` if the container has one, and else the image's.
    async fn user(&self) -> Result<String> {
        let key = (self.sandbox.id, self.named_user());
        let find = async || {
            let (user, validity) =
                (key.1.as_deref().unwrap_or(DEFAULT_USER), Epoch::default().validity(BRIEFLY));
            let request = StatFileRequest {
                actor: self.actor(),
                path: "/".into(),
                user: user.into(),
                ..Default::default()
            };
            match self.workspace().stat_file(request).await {
                Ok(_) => Ok((user.into(), validity)),
                Err(status) if !is_missing(&status) => Err(status),
                Err(_) if key.1.is_none() => Ok((String::new(), validity)),
                Err(_) => Err(Status::unauthenticated(format!("the sandbox has no user {user:?}"))),
            }
        };
        Ok(self.e2b.users.0.get_or(&key, find).await?.0)
    }

    /// Transfers name it in the query alone, which is what a signature covers.
    fn named_user(&self) -> Option<String> {
        if self.head.uri.path() == "/files" {
            return Query::of(self.head).get("username").map(String::from);
        }
        let pair =
            BASE64_STANDARD.decode(header(self.head, "authorization")?.strip_prefix("Basic ")?).ok()?;
        text(&pair).split(':').next().filter(|user| !user.is_empty()).map(String::from)
    }
}

/// E2B's relative paths start at the user's home.
fn from_home(path: &str) -> Vec<u8> {
    match path {
        "" | "~" => "~".into(),
        _ if path.starts_with('/') || path.starts_with("~/") => path.into(),
        _ => format!("~/{path}").into(),
    }
}

/// E2B's names are text.
/// A file, process or user, and not the actor itself.
fn is_missing(status: &Status) -> bool {
    status.code() == Code::NotFound && !status.message().starts_with("actor ")
}

/// The SDKs would take a missing actor for a missing file.
fn for_sdk(status: Status) -> Status {
    if status.code() == Code::NotFound && !is_missing(&status) {
        return Status::unavailable("the sandbox was not found");
    }
    status
}

async fn gather<T: Message>(mut stream: impl Stream<Item = Result<T>> + Unpin) -> Result<Vec<T>> {
    let (mut messages, mut size) = (Vec::new(), 0);
    while let Some(message) = stream.try_next().await? {
        size += size_of::<T>() + message.encoded_len();
        if size > MAX_LIST_BYTES {
            return Err(Status::out_of_range(format!(
                "the list is over {} MiB; ask for less",
                MAX_LIST_BYTES >> 20
            )));
        }
        messages.push(message);
    }
    Ok(messages)
}
