//! `filesystem.Filesystem`

use std::collections::BTreeMap;
use std::future::ready;

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::hibernal::{
    FileChange, FileChangeKind, FileChanges, FileInfo, FileKind, ListFilesRequest, MakeDirectoryRequest,
    MoveFileRequest, RemoveFileRequest, StatFileRequest, WatchFilesRequest,
};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use tonic::Streaming;

use super::connect::Replies;
use super::{Call, from_home, gather, is_missing, text};
use hibernal_api::client::Result;

/// Before each key of a file's metadata, among its extended attributes.
pub const METADATA_PREFIX: &str = "e2b.";

/// Each call about a path has some of these.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct About {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
}

/// It makes each entry only as it is written out.
#[derive(Serialize)]
pub struct Listing {
    #[serde(serialize_with = "entries")]
    entries: Vec<FileInfo>,
}

impl Call<'_> {
    pub async fn stat(&self, about: About) -> Result<Value> {
        let (actor, path, user) = (self.actor(), from_home(&about.path), self.user().await?);
        let file =
            self.workspace().stat_file(StatFileRequest { actor, path, user, ..Default::default() }).await?;
        Ok(json!({"entry": entry(file.get_ref())}))
    }

    pub async fn make_directory(&self, about: About) -> Result<Value> {
        let (actor, path, user) = (self.actor(), from_home(&about.path), self.user().await?);
        let request = MakeDirectoryRequest { actor, path, user, ..Default::default() };
        Ok(json!({"entry": entry(self.workspace().make_directory(request).await?.get_ref())}))
    }

    pub async fn rename(&self, about: About) -> Result<Value> {
        let (actor, path, user) = (self.actor(), required(&about.path)?, self.user().await?);
        let destination = required(&about.destination)?;
        let request = MoveFileRequest { actor, path, user, destination, ..Default::default() };
        Ok(json!({"entry": entry(self.workspace().move_file(request).await?.get_ref())}))
    }

    pub async fn list_files(&self, about: About) -> Result<Listing> {
        let (actor, path, user) = (self.actor(), from_home(&about.path), self.user().await?);
        let request = ListFilesRequest { actor, path, user, depth: about.depth, ..Default::default() };
        let lists = self.workspace().list_files(request).await?.into_inner();
        let mut entries = gather(lists.map_ok(|list| stream::iter(list.files).map(Ok)).try_flatten()).await?;
        entries.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(Listing { entries })
    }

    pub async fn remove(&self, about: About) -> Result<Value> {
        let (actor, path, user) = (self.actor(), required(&about.path)?, self.user().await?);
        let request = RemoveFileRequest { actor, path, user, recursive: true, ..Default::default() };
        match self.workspace().remove_file(request).await {
            Err(status) if !is_missing(&status) => Err(status),
            _ => Ok(json!({})),
        }
    }

    pub async fn watch(&self, about: About) -> Result<Replies> {
        let changes = self.changes(about).await?.map_ok(|it| stream::iter(it.changes).map(Ok)).try_flatten();
        let events = changes.map_ok(|it| json!({"filesystem": change(&it)}));
        let messages = stream::once(ready(Ok(json!({"start": {}})))).chain(events).boxed_local();
        Ok(Replies { messages, keepalive: json!({"keepalive": {}}) })
    }

    /// It returns once the watch is in place.
    pub async fn changes(&self, about: About) -> Result<Streaming<FileChanges>> {
        let (actor, path, user) = (self.actor(), from_home(&about.path), self.user().await?);
        let (recursive, include_info) = (about.recursive, about.include_entry);
        let request = WatchFilesRequest { actor, path, user, recursive, include_info, ..Default::default() };
        let mut changes = self.workspace().watch_files(request).await?.into_inner();
        changes.message().await?;
        Ok(changes)
    }
}

/// For a call that would otherwise do its work on the whole home directory.
pub fn required(path: &str) -> Result<Vec<u8>> {
    if path.is_empty() {
        Err(tonic::Status::invalid_argument("a path is required"))
    } else {
        Ok(from_home(path))
    }
}

pub fn change(change: &FileChange) -> Value {
    let kind = match change.kind() {
        FileChangeKind::Unspecified => "EVENT_TYPE_UNSPECIFIED",
        FileChangeKind::Create => "EVENT_TYPE_CREATE",
        FileChangeKind::Write => "EVENT_TYPE_WRITE",
        FileChangeKind::Remove => "EVENT_TYPE_REMOVE",
        FileChangeKind::Rename => "EVENT_TYPE_RENAME",
        FileChangeKind::Attributes => "EVENT_TYPE_CHMOD",
    };
    json!({"name": text(&change.name), "type": kind, "entry": change.info.as_ref().map(entry)})
}

pub fn name(file: &FileInfo) -> String {
    text(file.path.rsplit(|byte| *byte == b'/').find(|part| !part.is_empty()).unwrap_or(b"/"))
}

pub fn metadata(file: &FileInfo) -> BTreeMap<&str, String> {
    let pairs = file.attributes.iter();
    pairs.filter_map(|(key, value)| Some((key.strip_prefix(METADATA_PREFIX)?, text(value)))).collect()
}

fn entries<S: Serializer>(files: &[FileInfo], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_seq(files.iter().map(entry))
}

fn entry(file: &FileInfo) -> Value {
    let is_link = !file.link_target.is_empty();
    let (kind, letter) = match file.kind() {
        FileKind::File => ("FILE_TYPE_FILE", '-'),
        FileKind::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        _ if is_link => ("FILE_TYPE_SYMLINK", 'L'),
        _ => ("FILE_TYPE_UNSPECIFIED", '?'),
    };
    let bits =
        "rwxrwxrwx".char_indices().map(|(at, bit)| if file.mode & (0o400 >> at) == 0 { '-' } else { bit });
    let or_number = |name: &str, id: u32| if name.is_empty() { id.to_string() } else { name.to_owned() };
    json!({
        "name": name(file),
        "type": kind,
        "path": text(&file.path),
        "size": file.size.to_string(),
        "mode": file.mode & 0o777,
        "permissions": String::from_iter([if is_link { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": or_number(&file.owner, file.uid),
        "group": or_number(&file.group, file.gid),
        "modifiedTime": file.modify_time.map(|time| time.to_string()),
        "isSymlink": is_link,
        "symlinkTarget": is_link.then(|| text(&file.link_target)),
        "metadata": metadata(file),
    })
}
