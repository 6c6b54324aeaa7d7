//! Telling of changes under a directory.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::event::PollFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::info::{describe, unless_gone};
use super::locate;
use crate::call::Call;
use crate::failure::{About, Code, Result};
use crate::proto::{FileChange, FileChangeKind, FileChanges, WatchFilesRequest};
use crate::service::Service;
use crate::user::Accounts;

const KINDS: [(ReadFlags, FileChangeKind); 6] = [
    (ReadFlags::CREATE, FileChangeKind::Create),
    (ReadFlags::MOVED_TO, FileChangeKind::Create),
    (ReadFlags::MODIFY, FileChangeKind::Write),
    (ReadFlags::DELETE, FileChangeKind::Remove),
    (ReadFlags::MOVED_FROM, FileChangeKind::Rename),
    (ReadFlags::ATTRIB, FileChangeKind::Attributes),
];
const MOST_DIRECTORIES: usize = 100_000;
/// Keeps a message within a frame, however long its paths and attributes.
const CHANGES_PER_MESSAGE: usize = 12;

struct Watch {
    inotify: OwnedFd,
    root: PathBuf,
    is_recursive: bool,
    /// Relative to the root.
    directories: HashMap<i32, PathBuf>,
}

pub fn watch(service: &Service, call: &Call, request: WatchFilesRequest) -> Result {
    let (root, _) = locate(service, &request.path, &request.user)?;
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let (events, accounts) = (inotify.try_clone()?, Accounts::read());
    let mut watch = Watch { inotify, root, is_recursive: request.recursive, directories: HashMap::new() };
    watch.root.join(".").metadata().about(&watch.root)?;
    watch.add(PathBuf::new(), &mut |_| ())?;
    call.send(&FileChanges::default())?;

    let until_readable = call.waiter(&events, PollFlags::IN)?;
    let mut buffer = vec![MaybeUninit::uninit(); 16 << 10];
    let mut reader = inotify::Reader::new(&events, &mut buffer);
    let mut changes = Vec::new();
    while !watch.directories.is_empty() {
        match reader.next() {
            Err(Errno::AGAIN) => until_readable()?,
            event => changes.extend(watch.interpret(&event?)?),
        }
        if !reader.is_buffer_empty() && !watch.directories.is_empty() {
            continue;
        }
        let tell = |(name, kind): &(PathBuf, FileChangeKind)| FileChange {
            name: name.as_os_str().as_bytes().into(),
            kind: (*kind).into(),
            info: request.include_info.then(|| describe(&watch.root.join(name), &accounts).ok()).flatten(),
        };
        for batch in std::mem::take(&mut changes).chunks(CHANGES_PER_MESSAGE) {
            call.send(&FileChanges { changes: batch.iter().map(tell).collect() })?;
        }
    }
    Err(Code::NotFound.because(format!("{:?} was removed", watch.root)))
}

impl Watch {
    /// Watches a directory and, if need be, those below it. `found` hears of each entry in them.
    fn add(&mut self, top: PathBuf, found: &mut impl FnMut(&Path)) -> Result {
        let wanted = KINDS.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits())).collect();
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            if self.directories.len() >= MOST_DIRECTORIES {
                return Err(
                    Code::ResourceExhausted.because(format!("a watch covers {MOST_DIRECTORIES} directories"))
                );
            }
            let path = self.root.join(&directory);
            let added = inotify::add_watch(&self.inotify, &path, wanted).map_err(Into::into);
            let Some(watch) = unless_gone(added).about(&path)? else { continue };
            let entries = self.is_recursive.then(|| fs::read_dir(&path).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let name = directory.join(entry.file_name());
                found(&name);
                pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then_some(name));
            }
            self.directories.insert(watch, directory);
        }
        Ok(())
    }

    fn interpret(&mut self, event: &inotify::Event<'_>) -> Result<Vec<(PathBuf, FileChangeKind)>> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(
                Code::ResourceExhausted.because("changes came faster than they were read; watch again")
            );
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&event.wd());
        }
        let (Some(directory), Some(name), Some(&(_, kind))) = (
            self.directories.get(&event.wd()),
            event.file_name(),
            KINDS.iter().find(|(flag, _)| flags.contains(*flag)),
        ) else {
            return Ok(Vec::new());
        };
        let name = directory.join(OsStr::from_bytes(name.to_bytes()));
        let mut changes = vec![(name.clone(), kind)];
        match kind {
            _ if !self.is_recursive => {}
            // What was put in it before it was watched would never be heard of.
            FileChangeKind::Create
                if fs::symlink_metadata(self.root.join(&name)).is_ok_and(|it| it.is_dir()) =>
            {
                self.add(name, &mut |entry| changes.push((entry.into(), kind)))?;
            }
            FileChangeKind::Rename => {
                for (watch, _) in self.directories.extract_if(|_, directory| directory.starts_with(&name)) {
                    let _ = inotify::remove_watch(&self.inotify, watch);
                }
            }
            _ => {}
        }
        Ok(changes)
    }
}
