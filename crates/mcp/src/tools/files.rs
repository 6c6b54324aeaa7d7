//! Reading, writing and listing files.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use hibernal_api::client::Result;
use hibernal_api::hibernal::{
    FileInfo, FileKind, ListFilesRequest, ReadFileRequest, StatFileRequest, WriteFileRequest,
};
use rmcp::model::ContentBlock;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{Tool, refuse};
use crate::caller::Caller;
use crate::text::{self, PAGE_BYTES};

const MAX_READ_BYTES: usize = 1 << 20;
/// As base64 this is within what models' APIs take.
const MAX_IMAGE_BYTES: usize = 3 << 20;
const WRITE_PIECE_BYTES: usize = 1 << 20;
/// A listing comes in no order, so more is gathered than is shown.
const MAX_GATHERED_BYTES: usize = 4 << 20;
/// What an entry takes besides its names.
const ENTRY_BYTES: usize = 48;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Text,
    Base64,
}

/// Read a file in an actor. Text comes as it is, 32 KiB at a time; a PNG, JPEG, GIF or WebP file of up to
/// 3 MiB comes as an image; anything else comes as base64. To search, or to pick lines, use run_command.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// Absolute, or from the image's working directory.
    path: String,
    /// The byte to begin at, such as the next_offset of the call before.
    #[schemars(range(min = 0))]
    offset: Option<i64>,
    /// The most bytes to read. The default is 32768.
    #[schemars(range(min = 1, max = MAX_READ_BYTES))]
    length: Option<usize>,
    /// base64 gives the exact bytes of any file. text reads any file as UTF-8, and marks what is not.
    encoding: Option<Encoding>,
}

#[derive(Serialize, JsonSchema)]
pub struct Contents {
    path: String,
    /// Of the whole file.
    size: i64,
    /// Where the content begins.
    offset: i64,
    /// Present if the file goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<Encoding>,
    /// Absent for an image, which comes beside this.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip)]
    image: Option<ContentBlock>,
}

impl Tool for Read {
    type Output = Contents;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<Contents> {
        let (offset, length) = (self.offset.unwrap_or(0), self.length.unwrap_or(PAGE_BYTES));
        if offset < 0 || !(1..=MAX_READ_BYTES).contains(&length) {
            return refuse(format!("offset is 0 or more, and length is 1 to {MAX_READ_BYTES}"));
        }
        let (actor, path) = (Some(caller.resolve(&self.actor).await?), self.path.into_bytes());
        let range =
            ReadFileRequest { actor: actor.clone(), path: path.clone(), offset, ..Default::default() };
        let mut client = caller.workspace();
        let stat = client.stat_file(StatFileRequest { actor, path, ..Default::default() });
        let (info, (mut data, has_more)) = tokio::try_join!(stat, read(caller, range.clone(), length))?;
        let FileInfo { path, size, .. } = info.into_inner();
        let mut contents = Contents {
            path: lossy(&path),
            size,
            offset,
            next_offset: None,
            encoding: None,
            content: None,
            image: None,
        };

        let may_be_image = offset == 0 && self.encoding.is_none() && size <= MAX_IMAGE_BYTES as i64;
        if let Some(kind) = image_type(&data).filter(|_| may_be_image && (self.length.is_none() || !has_more))
        {
            if has_more {
                data = read(caller, range, MAX_IMAGE_BYTES).await?.0;
            }
            contents.image = Some(ContentBlock::image(BASE64_STANDARD.encode(data), kind));
            return Ok(contents);
        }

        let start = if offset > 0 { text::left_over(&data) } else { 0 };
        let end = data.len() - if has_more { text::unfinished(&data) } else { 0 };
        // A range that holds no whole character is given as it is, so that reading on makes progress.
        let (start, end) = if start < end { (start, end) } else { (0, data.len()) };
        let is_text = str::from_utf8(&data[start..end]).is_ok_and(|text| !text.contains('\0'));
        let encoding = self.encoding.unwrap_or(if is_text { Encoding::Text } else { Encoding::Base64 });
        let (start, end, content) = match encoding {
            Encoding::Text => (start, end, lossy(&data[start..end])),
            Encoding::Base64 => (0, data.len(), BASE64_STANDARD.encode(&data)),
        };
        contents.offset = offset.saturating_add(start as i64);
        contents.next_offset = has_more.then(|| offset.saturating_add(end as i64));
        (contents.encoding, contents.content) = (Some(encoding), Some(content));
        Ok(contents)
    }

    fn content(contents: &Contents) -> Option<Vec<ContentBlock>> {
        let Contents { size, offset, .. } = contents;
        let note = match contents.next_offset {
            Some(next) => Some(format!("[bytes {offset} to {next} of {size}; read on at offset {next}]")),
            None if contents.content.as_deref() == Some("") => {
                Some(format!("[no content; it has {size} bytes]"))
            }
            None => None,
        };
        let base64 = (contents.encoding == Some(Encoding::Base64)).then(|| "[as base64]".to_owned());
        let texts =
            contents.content.clone().filter(|it| !it.is_empty()).into_iter().chain(base64).chain(note);
        Some(texts.map(ContentBlock::text).chain(contents.image.clone()).collect())
    }
}

/// Up to `length` bytes, and whether more follow. A file's size does not tell that of those in /proc.
async fn read(caller: &Caller, range: ReadFileRequest, length: usize) -> Result<(Vec<u8>, bool)> {
    let request = ReadFileRequest { length: length as i64 + 1, ..range };
    let mut chunks = caller.workspace().read_file(request).await?.into_inner();
    let mut data = Vec::new();
    while data.len() <= length {
        let Some(chunk) = chunks.message().await? else { return Ok((data, false)) };
        data.extend_from_slice(&chunk.data);
    }
    data.truncate(length);
    Ok((data, true))
}

fn image_type(data: &[u8]) -> Option<&'static str> {
    match data {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// Create a file in an actor, or replace the whole of one. Missing directories are made.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// Absolute, or from the image's working directory.
    path: String,
    content: String,
    /// How content is written. The default is text.
    encoding: Option<Encoding>,
    /// Permissions in octal, such as "755". By default a new file gets 644, and an old one keeps its own.
    mode: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    path: String,
    size: i64,
}

impl Tool for Write {
    type Output = Written;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<Written> {
        let mut content = self.content.into_bytes();
        if self.encoding == Some(Encoding::Base64) {
            content.retain(|byte| !byte.is_ascii_whitespace());
            content = BASE64_STANDARD
                .decode(content)
                .map_err(|error| Status::invalid_argument(format!("content is not base64: {error}")))?;
        }
        let mode = match self.mode.map(|mode| u32::from_str_radix(&mode, 8)) {
            None => 0,
            Some(Ok(mode @ 1..=0o7777)) => mode,
            Some(_) => return refuse("write mode in octal, from \"001\" to \"7777\""),
        };
        let actor = Some(caller.resolve(&self.actor).await?);
        let mut next = WriteFileRequest { actor, path: self.path.into(), mode, ..Default::default() };
        let (mut rest, mut requests) = (Bytes::from(content), Vec::new());
        while requests.is_empty() || !rest.is_empty() {
            let data = rest.split_to(rest.len().min(WRITE_PIECE_BYTES));
            requests.push(WriteFileRequest { data, last: rest.is_empty(), ..std::mem::take(&mut next) });
        }
        let info = caller.workspace().write_file(futures::stream::iter(requests)).await?.into_inner();
        Ok(Written { path: lossy(&info.path), size: info.size })
    }
}

/// List a directory in an actor, with the type and size of each entry. A long listing keeps the entries
/// nearest the top.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// The default is the image's working directory.
    path: Option<String>,
    /// How many levels to go down. The default is 1: the directory's own entries.
    #[schemars(range(min = 1))]
    depth: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Listing {
    entries: Vec<ListedFile>,
    /// Whether entries were left out. List less, or use find in run_command.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct ListedFile {
    path: String,
    /// file, directory or other. For a link, that of what it leads to.
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<i64>,
    #[serde(skip_serializing_if = "String::is_empty")]
    link_target: String,
}

impl ListedFile {
    fn new(info: &FileInfo) -> Self {
        let (r#type, size) = match info.kind() {
            FileKind::File => ("file", Some(info.size)),
            FileKind::Directory => ("directory", None),
            _ => ("other", None),
        };
        Self { path: lossy(&info.path), r#type, size, link_target: lossy(&info.link_target) }
    }

    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.path.len() + self.link_target.len()
    }
}

impl Tool for List {
    type Output = Listing;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<Listing> {
        let request = ListFilesRequest {
            actor: Some(caller.resolve(&self.actor).await?),
            path: self.path.filter(|path| !path.is_empty()).unwrap_or(".".into()).into(),
            depth: self.depth.unwrap_or(1),
            ..Default::default()
        };
        let mut lists = caller.workspace().list_files(request).await?.into_inner();
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while bytes <= MAX_GATHERED_BYTES
            && let Some(list) = lists.message().await?
        {
            entries.extend(list.files.iter().map(ListedFile::new).inspect(|entry| bytes += entry.bytes()));
        }
        let truncated = bytes > PAGE_BYTES;
        entries.sort_by_cached_key(|entry| (entry.path.matches('/').count(), entry.path.clone()));
        while bytes > PAGE_BYTES
            && let Some(deepest) = entries.pop()
        {
            bytes -= deepest.bytes();
        }
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Listing { entries, truncated })
    }
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
