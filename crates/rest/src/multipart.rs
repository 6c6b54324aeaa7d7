//! Reads the files of a `multipart/form-data` body as they arrive, in bounded memory. `multer` reads ahead
//! for as long as its input is ready.

use bytes::{Buf, Bytes, BytesMut};
use futures::{Stream, TryStreamExt, stream};
use memchr::memmem;
use tonic::Status;

use crate::{Result, Upload, text};

const MAX_HEAD_BYTES: usize = 32 << 10;
const MOST_HEADERS: usize = 16;

pub struct Multipart<'a> {
    body: Upload<'a>,
    buffer: BytesMut,
    /// A line end, two dashes and the boundary.
    delimiter: Vec<u8>,
    /// The buffer begins just after a delimiter.
    is_between_parts: bool,
}

impl<'a> Multipart<'a> {
    pub fn new(content_type: &str, body: Upload<'a>) -> Result<Self> {
        let boundary = parameter(content_type, "boundary").ok_or_else(|| malformed("has no boundary"))?;
        // The first delimiter comes with no line end before it.
        let (buffer, delimiter) = ("\r\n".into(), format!("\r\n--{boundary}").into());
        Ok(Self { body, buffer, delimiter, is_between_parts: false })
    }

    /// Moves to the next part named `file`, and gives its file name.
    pub async fn next_file(&mut self) -> Result<Option<String>> {
        loop {
            while self.piece().await?.is_some() {}
            let Some(disposition) = self.head().await? else { return Ok(None) };
            self.is_between_parts = false;
            if parameter(&disposition, "name").as_deref() == Some("file") {
                let name = parameter(&disposition, "filename").unwrap_or_default();
                // As the HTML standard escapes them.
                return Ok(Some(name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r")));
            }
        }
    }

    /// Those of the current part.
    pub fn contents(&mut self) -> impl Stream<Item = Result<Bytes>> {
        stream::try_unfold(self, |form| async move { Ok(form.piece().await?.map(|piece| (piece, form))) })
    }

    async fn piece(&mut self) -> Result<Option<Bytes>> {
        while !self.is_between_parts {
            // The end of the buffer may be the start of a delimiter.
            let safe = self.buffer.len().saturating_sub(self.delimiter.len());
            match (memmem::find(&self.buffer, &self.delimiter), safe) {
                (Some(0), _) => {
                    self.buffer.advance(self.delimiter.len());
                    self.is_between_parts = true;
                }
                (None, 0) => self.fill().await?,
                (Some(length), _) | (None, length) => return Ok(Some(self.buffer.split_to(length).freeze())),
            }
        }
        Ok(None)
    }

    /// The next part's Content-Disposition, or `None` after the last part.
    async fn head(&mut self) -> Result<Option<String>> {
        while !self.buffer.starts_with(b"--") {
            let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
            let head = self.buffer.get(2..self.buffer.len().min(MAX_HEAD_BYTES)).unwrap_or_default();
            let parsed = httparse::parse_headers(head, &mut headers);
            match parsed.map_err(|_| malformed("has a part with bad headers"))? {
                httparse::Status::Complete((length, headers)) => {
                    let found = headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-disposition"));
                    let disposition = found.map(|header| text(header.value)).unwrap_or_default();
                    self.buffer.advance(2 + length);
                    return Ok(Some(disposition));
                }
                _ if self.buffer.len() >= MAX_HEAD_BYTES => {
                    return Err(malformed("has a part whose head is too long"));
                }
                _ => self.fill().await?,
            }
        }
        Ok(None)
    }

    async fn fill(&mut self) -> Result<()> {
        let piece = self.body.try_next().await?.ok_or_else(|| malformed("ends early"))?;
        self.buffer.extend_from_slice(&piece);
        Ok(())
    }
}

/// From a header such as `form-data; name="file"; filename="a;b"`.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => {
                let (token, rest) = after.split_at(after.find(';').unwrap_or(after.len()));
                (token.trim().to_owned(), rest)
            }
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

/// The text before the closing quote, and what follows that. Not every client escapes backslashes.
fn unquote(quoted: &str) -> Option<(String, &str)> {
    let (mut value, mut letters) = (String::new(), quoted.chars());
    loop {
        match letters.next()? {
            '"' => return Some((value, letters.as_str())),
            '\\' if letters.as_str().starts_with(['\\', '"']) => value.extend(letters.next()),
            letter => value.push(letter),
        }
    }
}

fn malformed(problem: &str) -> Status {
    Status::invalid_argument(format!("the form {problem}"))
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    const FORM: &str = "--b\r\nContent-Disposition: form-data; name=other\r\n\r\nx\r\n\
        --b\r\ncontent-disposition: form-data; filename=\"/a;name=%22\\\\\"; name=\"file\"\r\n\r\n\r\n--a\r\n-\r\n\
        --b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"empty\"\r\n\r\n\r\n--b--";

    pub async fn files(form: &[u8], piece: usize) -> Result<Vec<(String, String)>> {
        let body = stream::iter(form.chunks(piece).map(Bytes::copy_from_slice).map(Ok)).boxed_local();
        let (mut form, mut files) = (Multipart::new("multipart/form-data; boundary=b", body)?, Vec::new());
        while let Some(name) = form.next_file().await? {
            files.push((name, text(&form.contents().try_collect::<Vec<_>>().await?.concat())));
        }
        Ok(files)
    }

    #[tokio::test]
    async fn a_form_reads_the_same_however_it_is_split_and_fails_wherever_it_is_cut() {
        let expected = [("/a;name=\"\\".into(), "\r\n--a\r\n-".into()), ("empty".into(), String::new())];
        for size in 1..=FORM.len() {
            assert_eq!(files(FORM.as_bytes(), size).await.unwrap(), expected, "{size}");
            assert!(files(&FORM.as_bytes()[..size - 1], 7).await.is_err(), "{size}");
        }
    }
}
