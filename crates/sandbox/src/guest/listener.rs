//! Reading from a guest, which may have been taken over. It never waits for a caller.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hibernal_guest::frame::{HEADER_BYTES, Header, MARK, TRAILER};
use hibernal_guest::{Report, Status};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::calls::Calls;

const LONGEST_LINE: u64 = 16 << 10;
/// After this many messages in a row that no call was waiting for, each is followed by a pause.
const MOST_UNASKED: u32 = 64;
const PAUSE: Duration = Duration::from_millis(1);
/// Above all that a guest can have had under way when its node was killed.
const MOST_SKIPPED_BYTES: usize = 1 << 30;

type Input = BufReader<pipe::Receiver>;

/// With a `first_token`, all is skipped until a report has that.
pub async fn listen(
    fifo: pipe::Receiver,
    first_token: Option<u64>,
    publish: watch::Sender<Option<Report>>,
    calls: Arc<Calls>,
) {
    let mut input = BufReader::new(fifo);
    let hear_all = async {
        if let Some(token) = first_token {
            publish.send_replace(Some(skip_to(&mut input, token).await?));
        }
        let mut unasked = 0u32;
        loop {
            let was_awaited = hear(&mut input, &publish, &calls).await?;
            unasked = if was_awaited { 0 } else { unasked.saturating_add(1) };
            if unasked > MOST_UNASKED {
                tokio::time::sleep(PAUSE).await;
            }
        }
    };
    let _: io::Result<()> = hear_all.await;
    calls.hang_up();
}

async fn hear(input: &mut Input, publish: &watch::Sender<Option<Report>>, calls: &Calls) -> io::Result<bool> {
    if input.fill_buf().await?.first() != Some(&MARK) {
        let line = read_line(input).await?;
        if !line.ends_with(b"\n") {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let old_guests =
            |_| serde_json::from_slice(&line).map(|status: Status| Report { status, ..Default::default() });
        // `runsc` shares this stream, and prints its errors on it.
        if let Ok(report) = serde_json::from_slice(&line).or_else(old_guests) {
            publish.send_replace(Some(report));
        }
        return Ok(false);
    }
    let mut header = [0; HEADER_BYTES];
    input.read_exact(&mut header).await?;
    let header = Header::decode(header).ok_or(io::ErrorKind::InvalidData)?;
    let (mut payload, mut rest) =
        (Vec::with_capacity(header.length + 1), input.take(header.length as u64 + 1));
    while rest.limit() > 0 && rest.read_buf(&mut payload).await? > 0 {}
    // The guest died halfway, and what followed was another's.
    if payload.len() <= header.length || payload.pop() != Some(TRAILER) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(calls.hear(header, payload.into()))
}

async fn skip_to(input: &mut Input, token: u64) -> io::Result<Report> {
    let mut skipped = 0;
    while skipped < MOST_SKIPPED_BYTES {
        let line = read_line(input).await?;
        skipped += line.len().max(1);
        if let Some(report) = serde_json::from_slice::<Report>(&line).ok().filter(|it| it.token == token) {
            return Ok(report);
        }
        tokio::task::consume_budget().await;
    }
    Err(io::ErrorKind::InvalidData.into())
}

async fn read_line(input: &mut Input) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    input.take(LONGEST_LINE).read_until(b'\n', &mut line).await.map(|_| line)
}

#[cfg(test)]
mod fuzz;
