//! `watcher.v1`.

pub mod proto {
    tonic::include_proto!("watcher.v1");
}

use std::path::Path;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use hibernal_guest::files::place::STAGING_PREFIX;
use hibernal_guest::files::watch;
use hibernal_guest::proto::{FileChange, FileChangeKind, FileChanges, WatchFilesRequest};
use hibernal_rest::{Result, text};
use tonic::{Request, Response};

use self::proto::file_event::Kind;
use self::proto::file_watcher_service_server::FileWatcherService;
use self::proto::{FileEvent, WatchDirRequest};
use super::Api;
use crate::files::bytes;

#[tonic::async_trait]
impl FileWatcherService for Api {
    type WatchDirStream = BoxStream<'static, Result<FileEvent>>;

    async fn watch_dir(&self, request: Request<WatchDirRequest>) -> Result<Response<Self::WatchDirStream>> {
        let WatchDirRequest { path, recursive } = request.into_inner();
        // By its name, since the kernel does not tell of a directory's removal while it is held open.
        let (real, directory) = self.0.find(path.into()).await.map(|it| (it.real(), it.relative()))?;
        let request = WatchFilesRequest { path: bytes(real), recursive, ..Default::default() };
        let replies = self.0.guest.call(|service, call| watch(service, call, request).map(|()| None))?;
        let events = replies.begun().await?.flat_map(move |reply| {
            stream::iter(match reply {
                Ok(FileChanges { changes }) => {
                    changes.iter().filter_map(|it| event(&directory, it)).collect()
                }
                Err(end) => vec![FileEvent {
                    r#type: Kind::Error.into(),
                    path: directory.display().to_string(),
                    error: end.message().into(),
                }],
            })
        });
        Ok(events.map(Ok).boxed().into())
    }
}

/// An upload or a copy shows only when it takes its place.
fn event(directory: &Path, change: &FileChange) -> Option<FileEvent> {
    let kind = match change.kind() {
        FileChangeKind::Unspecified => Kind::Unspecified,
        FileChangeKind::Create => Kind::Create,
        FileChangeKind::Write => Kind::Write,
        FileChangeKind::Remove => Kind::Remove,
        FileChangeKind::Rename => Kind::Rename,
        FileChangeKind::Attributes => Kind::Chmod,
    };
    let name = text(&change.name);
    let is_staged = name.split('/').any(|part| part.starts_with(STAGING_PREFIX));
    let path = directory.join(name).display().to_string();
    (!is_staged).then(|| FileEvent { r#type: kind.into(), path, error: String::new() })
}
