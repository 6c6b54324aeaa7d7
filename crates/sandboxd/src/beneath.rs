//! Finding a path beneath a root.
//!
//! Each step opens one name in the directory before it, without following a link, and what a link holds is
//! walked by the same rules. The result is handed on as a path through `/proc/self/fd`, so swapping a
//! directory for a link afterwards changes nothing. `openat2` is not in every kernel that a Pod meets, and
//! would refuse absolute links that stay inside.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use hibernal_guest::failure::{About, Code, Result};
use hibernal_guest::files::place::{Owner, make_directory};
use rustix::fs::{CWD, Mode, OFlags, openat, readlinkat};
use rustix::io::Errno;

/// As in Linux.
const MOST_LINKS: usize = 40;
const LONGEST_PATH: usize = 4096;

pub struct Root {
    real: PathBuf,
    /// As the user knows it, which may be through a link.
    given: PathBuf,
}

/// What to do about a link at the very end of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Follow,
    Keep,
}

/// Where a path leads, whether or not anything is there.
pub struct Place {
    /// The root by its real path, and then each name with what it opened.
    steps: Vec<(OsString, Option<File>)>,
}

impl Root {
    /// Makes the directory if need be.
    pub fn new(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        Ok(Self { real: path.canonicalize()?, given: path::absolute(path)? })
    }

    /// An absolute path must start with the root's own.
    pub fn find(&self, wanted: &Path, last: Link) -> Result<Place> {
        if wanted.as_os_str().len() > LONGEST_PATH {
            return Err(Code::InvalidArgument.because(format!("a path may have {LONGEST_PATH} bytes")));
        }
        let outside = || Code::PermissionDenied.because(format!("{wanted:?} leads out of {:?}", self.given));
        let mut place =
            Place { steps: vec![(self.real.clone().into(), Some(self.open().about(&self.real)?))] };
        let (mut ahead, mut links) = (self.names(wanted).ok_or_else(outside)?, 0);
        while let Some(name) = ahead.pop() {
            if name == ".." {
                place.steps.pop().filter(|_| !place.steps.is_empty()).ok_or_else(outside)?;
                continue;
            }
            let found = place.file().map_or(Ok(None), |parent| open(parent, &name)).about(wanted)?;
            match &found {
                Some(link)
                    if (last == Link::Follow || !ahead.is_empty()) && link.metadata()?.is_symlink() =>
                {
                    links += 1;
                    let target = if links > MOST_LINKS { Err(Errno::LOOP) } else { readlinkat(link, "", []) };
                    let target = PathBuf::from(OsStr::from_bytes(target.about(wanted)?.as_bytes()));
                    ahead.extend(self.names(&target).ok_or_else(outside)?);
                    if target.is_absolute() {
                        place.steps.truncate(1);
                    }
                }
                _ => place.steps.push((name, found)),
            }
        }
        Ok(place)
    }

    /// Afresh each time, since a command may remove it, and no other could then start.
    fn open(&self) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = || Ok(openat(CWD, &self.real, flags, Mode::empty())?.into());
        open().or_else(|_: io::Error| fs::create_dir_all(&self.real).and_then(|()| open()))
    }

    /// The last comes first.
    fn names(&self, path: &Path) -> Option<Vec<OsString>> {
        let relative = match path.is_absolute() {
            true => path.strip_prefix(&self.given).or(path.strip_prefix(&self.real)).ok()?,
            false => path,
        };
        Some(relative.iter().rev().filter(|name| *name != ".").map(Into::into).collect())
    }
}

impl Place {
    /// With no link in it.
    pub fn real(&self) -> PathBuf {
        self.steps.iter().map(|(name, _)| name).collect()
    }

    /// From the root.
    pub fn relative(&self) -> PathBuf {
        self.steps[1..].iter().map(|(name, _)| name).collect()
    }

    pub fn exists(&self) -> bool {
        self.file().is_some()
    }

    pub fn is_directory(&self) -> bool {
        self.metadata().is_ok_and(|it| it.is_dir())
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.file().ok_or(Errno::NOENT.into()).and_then(File::metadata).about(self.real())
    }

    /// A path to the very file that was found. It lasts as long as this does.
    pub fn pinned(&self) -> Result<PathBuf> {
        self.file().map(pin).ok_or(Errno::NOENT).about(self.real())
    }

    /// A path to its name in the very directory that was found, for calls that follow no last link.
    pub fn slot(&self) -> Result<PathBuf> {
        let [.., (_, parent), (name, _)] = &self.steps[..] else {
            return Err(Code::InvalidArgument.because(format!("{:?} is the root itself", self.real())));
        };
        parent.as_ref().map(|parent| pin(parent).join(name)).ok_or(Errno::NOENT).about(self.real())
    }

    pub fn make_parents(&mut self) -> Result {
        let real = self.real();
        for depth in 1..self.steps.len() - 1 {
            if let [(_, Some(parent)), (name, missing @ None)] = &mut self.steps[depth - 1..=depth] {
                match make_directory(&pin(parent).join(&name), Owner::GUEST) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    made => made.about(&real)?,
                }
                // If it is a link by now, the next step must not go through it.
                *missing =
                    open(parent, name).about(&real)?.filter(|it| it.metadata().is_ok_and(|it| it.is_dir()));
            }
        }
        Ok(())
    }

    /// Puts real paths in a failure's message, in place of pinned ones.
    pub fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|mut failure| {
            let mut real = PathBuf::new();
            for (name, file) in &self.steps {
                real.push(name);
                for (pinned, end) in file.iter().flat_map(|file| ['/', '"'].map(|end| (pin(file), end))) {
                    let [from, to] = [&pinned, &real].map(|path| format!("\"{}{end}", path.display()));
                    failure.message = failure.message.replace(&from, &to);
                }
            }
            failure
        })
    }

    fn file(&self) -> Option<&File> {
        self.steps.last()?.1.as_ref()
    }
}

fn open(parent: &File, name: &OsStr) -> io::Result<Option<File>> {
    match openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        opened => Ok(Some(opened?.into())),
    }
}

fn pin(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
