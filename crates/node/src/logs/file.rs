//! A log of bounded size: one file that is appended to, and the one before it.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;

use hibernal_api::hibernal::LogLine;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::entry;

const BATCH_BYTES: usize = 256 << 10;

pub struct Log {
    path: PathBuf,
    file_bytes: u64,
    /// Held for every read and write, so that no reader sees half an entry or half a rotation.
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    file: Option<File>,
    /// Counts the files that this `Log` has written to.
    files: u64,
    closed: bool,
}

impl Log {
    pub fn new(path: PathBuf, file_bytes: u64) -> Self {
        Self { path, file_bytes, state: Mutex::default(), changed: Notify::new() }
    }

    /// Returns how many bytes it took. With the disk full, lines are lost and the workload goes on.
    pub fn append(&self, container: &str, output: &[u8]) -> usize {
        let entries = entry::encode(container, output);
        let _ = self.write(&entries);
        self.changed.notify_waiters();
        entries.len()
    }

    /// A line of the node's own.
    pub fn tell(&self, event: impl Display) {
        self.append("", format!("{event}\n").as_bytes());
    }

    /// Ends its followers.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_waiters();
    }

    fn write(&self, entries: &[u8]) -> io::Result<()> {
        let mut state = self.state.lock();
        let open = || File::options().create(true).append(true).open(&self.path);
        let mut file = state.file.take().map_or_else(open, Ok)?;
        if file.metadata()?.len() + entries.len() as u64 > self.file_bytes {
            fs::rename(&self.path, self.older())?;
            state.files += 1;
            file = open()?;
        }
        state.file.insert(file).write_all(entries)
    }

    fn older(&self) -> PathBuf {
        self.path.with_extension("log.1")
    }
}

pub struct Reader {
    log: Arc<Log>,
    files: VecDeque<BufReader<File>>,
    /// The log's count of files when these were opened, if the current one was among them.
    opened_at: Option<u64>,
    has_read_older: bool,
}

impl Reader {
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, files: VecDeque::new(), opened_at: None, has_read_older: false }
    }

    /// `None` at the end, which for a follower is the log's deletion.
    pub async fn next(&mut self, follow: bool) -> io::Result<Option<Vec<LogLine>>> {
        let log = self.log.clone();
        loop {
            let changed = log.changed.notified();
            let lines = self.read(follow)?;
            if !lines.is_empty() {
                return Ok(Some(lines));
            }
            if !follow || log.state.lock().closed {
                return Ok(None);
            }
            changed.await;
        }
    }

    /// Reads all that there is now, and gives the last `count` of the wanted lines, in batches.
    pub fn last(
        &mut self,
        count: usize,
        is_wanted: impl Fn(&LogLine) -> bool,
    ) -> io::Result<Vec<Vec<LogLine>>> {
        let mut batches = Vec::new();
        while let lines = self.read(false)?
            && !lines.is_empty()
        {
            batches.push(Vec::from_iter(lines.into_iter().filter(&is_wanted)));
        }
        // A line may have been written, and so be kept, in pieces.
        let mut begun = 0;
        let kept = batches.iter().flatten().rev().take_while(|piece| {
            begun += usize::from(begun == 0 || piece.text.ends_with(b"\n"));
            begun <= count
        });
        let mut surplus = batches.iter().map(Vec::len).sum::<usize>() - kept.count();
        batches.retain_mut(|batch| {
            surplus -= batch.drain(..surplus.min(batch.len())).count();
            !batch.is_empty()
        });
        Ok(batches)
    }

    /// The lines in about the last `bytes` of the log.
    pub fn tail(mut self, mut bytes: u64) -> io::Result<Vec<LogLine>> {
        let log = self.log.clone();
        self.open_new_files(log.state.lock().files);
        for file in self.files.iter_mut().rev() {
            let length = file.get_ref().metadata()?.len();
            file.seek(io::SeekFrom::Start(length.saturating_sub(bytes)))?;
            bytes = bytes.saturating_sub(length);
        }
        self.read(false)
    }

    fn read(&mut self, follow: bool) -> io::Result<Vec<LogLine>> {
        let log = self.log.clone();
        let state = log.state.lock();
        // A reader that does not follow ends with the files that it first found, even under a flood.
        if self.opened_at.is_none() || (follow && self.files.len() == 1) {
            self.open_new_files(state.files);
        }
        let (mut lines, mut bytes, mut line) = (Vec::new(), 0, Vec::new());
        while (bytes < BATCH_BYTES || lines.is_empty())
            && let Some(file) = self.files.front_mut()
        {
            line.clear();
            match file.read_until(b'\n', &mut line)? {
                0 if self.files.len() == 1 && self.opened_at.is_some() => break,
                0 => drop(self.files.pop_front()),
                length => bytes += length,
            }
            lines.extend(entry::decode(&line));
        }
        Ok(lines)
    }

    fn open_new_files(&mut self, count: u64) {
        let unread = match self.opened_at {
            Some(then) => count - then,
            None if self.has_read_older => 1,
            None => 2,
        };
        let open = |path| File::open(path).ok().map(BufReader::new);
        if unread >= 2 {
            self.files.extend(open(self.log.older()));
            self.has_read_older = !self.files.is_empty();
        }
        if unread >= 1
            && let Some(current) = open(self.log.path.clone())
        {
            self.files.push_back(current);
            self.opened_at = Some(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(lines: Vec<LogLine>) -> Vec<u8> {
        lines.into_iter().flat_map(|line| line.text).collect()
    }

    #[tokio::test]
    async fn a_follower_gets_every_byte_once_across_rotations() {
        let dir = tempfile::tempdir().unwrap();
        let log = Arc::new(Log::new(dir.path().join("it.log"), 1000));
        let mut follower = Reader::new(log.clone());
        assert!(follower.read(true).unwrap().is_empty());
        let (mut written, mut seen) = (Vec::new(), Vec::new());
        for number in 0..300 {
            let output = [format!("line {number} F \n\n").as_bytes(), b"\xff no end"].concat();
            log.append("main", &output);
            written.extend(output);
            if number % 7 == 0 || number == 299 {
                seen.extend(text(follower.next(true).await.unwrap().unwrap()));
            }
        }
        assert_eq!(seen, written);

        let kept = text(Reader::new(log.clone()).next(false).await.unwrap().unwrap());
        assert!(kept.len() > 100 && written.ends_with(&kept));
        assert!(
            fs::read_dir(&dir).unwrap().map(|it| it.unwrap().metadata().unwrap().len()).sum::<u64>() <= 2000
        );
        assert!(text(Reader::new(log.clone()).tail(200).unwrap()).ends_with(b"299 F \n\n\xff no end"));
        log.close();
        assert!(follower.next(true).await.unwrap().is_none());
    }
}
