//! `/files`: downloads and uploads, a piece at a time.

use std::collections::BTreeMap;
use std::future::ready;
use std::io::{self, Write};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use hibernal_api::hibernal::{ReadFileRequest, WriteFileRequest};
use hibernal_rest::multipart::Multipart;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::filesystem::{METADATA_PREFIX, metadata, name, required};
use super::{Call, for_sdk, text};
use crate::wire::{self, Query, Response, Upload, header};
use hibernal_api::client::{Result, feed};

const METADATA_HEADER: &str = "x-metadata-";
/// In one request. Its reply lists them all.
const MOST_FILES: usize = 10_000;

impl Call<'_> {
    pub async fn download(&self) -> Result<Response> {
        let path = required(Query::of(self.head).get("path").unwrap_or_default())?;
        let request =
            ReadFileRequest { actor: self.actor(), path, user: self.user().await?, ..Default::default() };
        let mut chunks = self.workspace().read_file(request).await?.into_inner();
        // An error must be known before the status is sent.
        let first = chunks.message().await?;
        let is_empty = first.is_none();
        let chunks = stream::iter(first).map(Ok).chain(chunks).map_ok(|chunk| chunk.data);
        let mut response = wire::attachment(chunks.map_err(io::Error::other));
        response.headers_mut().extend(is_empty.then(|| (CONTENT_LENGTH, HeaderValue::from(0))));
        Ok(response)
    }

    pub async fn upload(&self, body: Upload<'_>) -> Result<Response> {
        let query = Query::of(self.head);
        let body = match header(self.head, "content-encoding") {
            None | Some("identity") => body,
            Some("gzip") => gunzip(body),
            Some(_) => return Err(Status::invalid_argument("the only Content-Encoding served is gzip")),
        };
        let content_type = header(self.head, "content-type").unwrap_or_default();
        if !content_type.to_ascii_lowercase().starts_with("multipart/form-data") {
            let written = self.write(query.get("path").unwrap_or_default(), body).await?;
            return Ok(wire::json(StatusCode::OK, &[written]));
        }
        let (mut form, mut written) = (Multipart::new(content_type, body)?, Vec::new());
        while let Some(file_name) = form.next_file().await? {
            if written.len() == query.get("path").map_or(MOST_FILES, |_| 1) {
                return Err(Status::invalid_argument(format!(
                    "send one file with a path, or {MOST_FILES} without"
                )));
            }
            written.push(self.write(query.get("path").unwrap_or(&file_name), form.contents()).await?);
        }
        Ok(wire::json(StatusCode::OK, &written))
    }

    async fn write(&self, path: &str, contents: impl Stream<Item = Result<Bytes>>) -> Result<Value> {
        let (path, user, attributes) = (required(path)?, self.user().await?, self.attributes());
        let first = WriteFileRequest { actor: self.actor(), path, user, attributes, ..Default::default() };
        let requests = stream::once(ready(Ok(first)))
            .chain(contents.map_ok(|data| WriteFileRequest { data, ..Default::default() }))
            .chain(stream::once(ready(Ok(WriteFileRequest { last: true, ..Default::default() }))));
        let file = feed(requests, async |requests| self.workspace().write_file(requests).await).await?;
        Ok(
            json!({"name": name(&file), "path": text(&file.path), "type": "file", "metadata": metadata(&file)}),
        )
    }

    fn attributes(&self) -> BTreeMap<String, Vec<u8>> {
        let attributes = self.head.headers.iter().filter_map(|(name, value)| {
            let key = name.as_str().strip_prefix(METADATA_HEADER)?;
            Some((format!("{METADATA_PREFIX}{key}"), value.as_bytes().into()))
        });
        attributes.collect()
    }
}

pub fn failure(status: Status) -> Response {
    let status = for_sdk(status);
    let code = match status.code() {
        Code::ResourceExhausted => StatusCode::INSUFFICIENT_STORAGE,
        Code::Unavailable => StatusCode::BAD_GATEWAY,
        _ => wire::http_status(&status),
    };
    wire::error(code, &status)
}

/// Each write to the decoder inflates one buffer's worth at most, however well the input is compressed.
fn gunzip(body: Upload<'_>) -> Upload<'_> {
    let start = Some((body, Bytes::new(), MultiGzDecoder::new(Vec::new())));
    let pieces = stream::try_unfold(start, |state| async move {
        let malformed = |error| Status::invalid_argument(format!("the body is not whole gzip: {error}"));
        let Some((mut body, mut input, mut decoder)) = state else { return Result::Ok(None) };
        while decoder.get_ref().is_empty() {
            if input.is_empty() {
                match body.try_next().await? {
                    Some(piece) => input = piece,
                    None => return Ok(Some((Bytes::from(decoder.finish().map_err(malformed)?), None))),
                }
                continue;
            }
            match decoder.write(&input).map_err(malformed)? {
                0 => return Err(malformed(io::ErrorKind::WriteZero.into())),
                taken => input.advance(taken),
            }
        }
        Ok(Some((std::mem::take(decoder.get_mut()).into(), Some((body, input, decoder)))))
    });
    pieces.boxed_local()
}
