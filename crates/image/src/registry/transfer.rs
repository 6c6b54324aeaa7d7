//! HTTP downloads that retry, resume and verify.

use std::{error::Error as _, fs, io, path::Path, time::Duration};

use reqwest::{
    Client, ClientBuilder, Response, StatusCode,
    header::{CONTENT_RANGE, HeaderMap, RANGE},
};
use serde::Deserialize;
use tokio::{
    fs::File,
    io::{AsyncWriteExt, BufWriter},
};

use crate::{
    digest::{Digest, Hasher},
    error::{Blame, Error, Result},
    limits,
    room::Room,
    stream::BUFFER_BYTES,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(120);
const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(500), Duration::from_secs(2)];
/// An attempt that gets this much further than any before it is not counted as failed.
const HEADWAY_BYTES: u64 = 1 << 20;
/// For a file whose size nobody stated.
const DOWNLOAD_BYTES: u64 = 1 << 30;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(3600);

pub fn client_builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("hibernal/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(STALL_TIMEOUT)
}

/// Downloads `url` to the file `to`, which appears only once it is verified and synced, with mode 0600.
pub async fn download(url: &str, sha256_hex: &str, to: &Path) -> Result<()> {
    let run = async {
        let digest = format!("sha256:{sha256_hex}").parse()?;
        let client = &client_builder().timeout(DOWNLOAD_TIMEOUT).build().map_err(unreachable)?;
        let directory = to.parent().unwrap_or(to);
        fs::create_dir_all(directory).on_disk("create", directory)?;
        let draft = tempfile::NamedTempFile::new_in(directory).on_disk("write in", directory)?;
        let request = |range| async move {
            check_status(client.get(url).headers(range).send().await.map_err(unreachable)?).await
        };
        Transfer { path: draft.path(), digest, size: None, room: None, report: &|_| () }.run(request).await?;
        File::open(&draft).await.on_disk("open", to)?.sync_all().await.on_disk("sync", to)?;
        draft.persist(to).map(drop).on_disk("create", to)
    };
    run.await.map_err(|error| error.during(format_args!("cannot download {url}")))
}

/// A download into a file that may already hold its start.
pub struct Transfer<'a> {
    pub path: &'a Path,
    pub digest: Digest,
    pub size: Option<u64>,
    /// `None` for what actors cannot run without.
    pub room: Option<Room>,
    pub report: &'a (dyn Fn(u64) + Sync),
}

/// The file so far.
struct Held {
    file: BufWriter<File>,
    hasher: Hasher,
    length: u64,
}

impl Transfer<'_> {
    /// `request` sends a GET with the given headers and checks its status.
    pub async fn run<F: Future<Output = Result<Response>>>(
        &self,
        request: impl Fn(HeaderMap) -> F,
    ) -> Result<()> {
        let mut held = self.open().await?;
        let mut pauses = PAUSES.iter();
        let mut furthest = held.length;
        loop {
            let resumed = held.length > 0;
            let outcome = self.attempt(&mut held, &request).await;
            held.file.flush().await.on_disk("write", self.path)?;
            match outcome.and_then(|()| self.digest.verify(held.hasher.digest(), "the download")) {
                Ok(()) => return Ok(()),
                Err(error @ Error::Invalid(_)) => {
                    self.start_over(&mut held).await?;
                    // The fault may lie in the part that was there before.
                    if !resumed || pauses.next().is_none() {
                        return Err(error);
                    }
                }
                Err(error @ Error::Unavailable(_)) => {
                    if held.length >= furthest + HEADWAY_BYTES {
                        (furthest, pauses) = (held.length, PAUSES.iter());
                    }
                    tokio::time::sleep(*pauses.next().ok_or(error)?).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn open(&self) -> Result<Held> {
        let path = self.path.to_owned();
        let rehash = tokio::task::spawn_blocking(move || -> io::Result<_> {
            let file = fs::File::options().read(true).append(true).create(true).open(path)?;
            let mut hasher = Hasher::default();
            let length = io::copy(&mut io::BufReader::with_capacity(BUFFER_BYTES, &file), &mut hasher)?;
            Ok(Held { file: BufWriter::with_capacity(BUFFER_BYTES, file.into()), hasher, length })
        });
        rehash.await.on_disk("read", self.path)?.on_disk("read", self.path)
    }

    async fn start_over(&self, held: &mut Held) -> Result<()> {
        (held.hasher, held.length) = (Hasher::default(), 0);
        // Or what is still buffered would become the file's start.
        held.file.flush().await.on_disk("write", self.path)?;
        held.file.get_ref().set_len(0).await.on_disk("empty", self.path)
    }

    async fn attempt<F: Future<Output = Result<Response>>>(
        &self,
        held: &mut Held,
        request: &impl Fn(HeaderMap) -> F,
    ) -> Result<()> {
        (self.report)(held.length);
        if self.size == Some(held.length) {
            return Ok(());
        }
        let ask =
            |bytes| self.room.as_ref().map_or(Ok(()), |room| room.ask(bytes)).on_disk("write", self.path);
        ask(self.size.unwrap_or_default().saturating_sub(held.length))?;
        let range = format!("bytes={}-", held.length).parse().ok().filter(|_| held.length > 0);
        let mut response = request(range.map(|range| (RANGE, range)).into_iter().collect()).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.start_over(held).await?;
        } else if !(response.headers().get(CONTENT_RANGE))
            .is_some_and(|range| range.as_bytes().starts_with(format!("bytes {}-", held.length).as_bytes()))
        {
            return Err(Error::Invalid("the server sent a part that was not asked for".into()));
        }
        let limit = self.size.unwrap_or(DOWNLOAD_BYTES);
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            held.length += chunk.len() as u64;
            if held.length > limit {
                return Err(Error::Invalid(format!("the server sends more than the {limit} bytes expected")));
            }
            if let Err(error) = ask(chunk.len() as u64) {
                // What it has would keep the disk full.
                self.start_over(held).await?;
                return Err(error);
            }
            held.hasher.update(&chunk);
            held.file.write_all(&chunk).await.on_disk("write", self.path)?;
            (self.report)(held.length);
        }
        match self.size {
            Some(size) if held.length < size => {
                Err(Error::Unavailable(format!("the server sent only {} of {size} bytes", held.length)))
            }
            _ => Ok(()),
        }
    }
}

pub async fn retry<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for pause in PAUSES {
        match attempt().await {
            Err(Error::Unavailable(_)) => tokio::time::sleep(pause).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

pub async fn read_document(mut response: Response) -> Result<Vec<u8>> {
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() as u64 > limits::DOCUMENT_BYTES {
                let limit = limits::DOCUMENT_BYTES;
                return Err(Error::Invalid(format!("the server's reply is over the limit of {limit} bytes")));
            }
        }
        Ok(bytes)
    };
    let outcome = tokio::time::timeout(DOCUMENT_TIMEOUT, read).await;
    outcome.unwrap_or_else(|_| Err(Error::Unavailable("the server's reply is too slow".into())))
}

pub async fn check_status(response: Response) -> Result<Response> {
    #[derive(Deserialize)]
    struct Reply {
        errors: Vec<Problem>,
    }
    #[derive(Deserialize)]
    struct Problem {
        message: String,
    }
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let mut why = format!("{} answered {status}", response.url().authority());
    let reply = serde_json::from_slice::<Reply>(&read_document(response).await.unwrap_or_default());
    if let Some(problem) = reply.ok().and_then(|reply| reply.errors.into_iter().next()) {
        why += &format!(" ({:.300})", problem.message.replace(char::is_control, " "));
    }
    Err(match status.as_u16() {
        401 | 403 => Error::Denied(why),
        404 => Error::NotFound(why),
        408 | 429 | 500.. => Error::Unavailable(why),
        _ => Error::Invalid(why),
    })
}

/// Names the host and the root cause. The rest of a redirected URL may hold a signature.
pub fn unreachable(error: reqwest::Error) -> Error {
    let host = error.url().map_or("the server", |url| url.authority()).to_owned();
    let error = error.without_url();
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last().unwrap_or(&error);
    let hint = if cause.to_string().contains("certificate") || cause.to_string().contains("corrupt message") {
        "; trust its CA on this machine, or list it as an insecure registry"
    } else {
        ""
    };
    Error::Unavailable(format!("no answer from {host}: {cause}{hint}"))
}
