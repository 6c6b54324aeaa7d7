//! Where a copy goes, by the rules of `docker cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

#[derive(Debug, PartialEq)]
pub struct Place {
    pub directory: PathBuf,
    /// What the copy is called there. With none, a directory's contents go straight in.
    pub name: Option<OsString>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Directory,
    Other,
}

impl Kind {
    pub fn of(is_directory: bool) -> Self {
        if is_directory { Self::Directory } else { Self::Other }
    }
}

impl Place {
    /// `found` is what is at the destination now.
    pub fn choose(source: &Path, kind: Kind, destination: &Path, found: Option<Kind>) -> Result<Self> {
        ensure!(kind == Kind::Directory || !asks_for_directory(source), "the source is not a directory");
        match (kind, found) {
            (_, Some(Kind::Directory)) => {
                Ok(Self { directory: destination.into(), name: own_name(source).map(OsStr::to_owned) })
            }
            (Kind::Directory, Some(Kind::Other)) => bail!("a directory cannot replace a file"),
            (Kind::Other, _) if asks_for_directory(destination) => {
                bail!("the destination is not an existing directory")
            }
            _ => Self::at(destination),
        }
    }

    pub fn at(path: &Path) -> Result<Self> {
        let path = trimmed(path);
        let (Some(parent), Some(name)) = (path.parent(), own_name(&path)) else {
            bail!("the destination does not exist");
        };
        let directory = if parent == "" { ".".into() } else { parent.into() };
        Ok(Self { directory, name: Some(name.into()) })
    }
}

/// `None` for a path that stands for a directory's contents: `x/.`, `..`, `/` or `~`.
pub fn own_name(path: &Path) -> Option<&OsStr> {
    let last = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|part| !part.is_empty())?;
    (last != b"." && last != b".." && path != "~").then(|| OsStr::from_bytes(last))
}

/// As with any program, such a path also leads through a link at its end.
pub fn asks_for_directory(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/") || own_name(path).is_none()
}

/// Without a last `/` or `/.`.
pub fn trimmed(path: &Path) -> PathBuf {
    path.components().collect()
}

#[cfg(test)]
mod tests {
    use super::Kind::{Directory, Other};
    use super::*;

    fn chosen(source: &str, kind: Kind, destination: &str, found: Option<Kind>) -> Option<String> {
        let place = Place::choose(source.as_ref(), kind, destination.as_ref(), found).ok()?;
        Some(format!("{} {}", place.directory.display(), place.name.unwrap_or("*".into()).display()))
    }

    #[test]
    fn the_rules_are_dockers() {
        for (source, kind, destination, found, expected) in [
            ("a/f", Other, "b/g", None, Some("b g")),
            ("a/f", Other, "g", Some(Other), Some(". g")),
            ("a/f", Other, "b", Some(Directory), Some("b f")),
            ("a/f", Other, "b/", None, None),
            ("a/f", Other, "b/.", Some(Other), None),
            ("a/f/", Other, "b", Some(Directory), None),
            ("a/d", Directory, "/b/", None, Some("/ b")),
            ("a/d/.", Directory, "b", None, Some(". b")),
            ("a/d", Directory, "b", Some(Other), None),
            ("a/d/", Directory, "b", Some(Directory), Some("b d")),
            ("a/d/.", Directory, "b", Some(Directory), Some("b *")),
            ("a/..", Directory, "b", Some(Directory), Some("b *")),
            ("/", Directory, "b", Some(Directory), Some("b *")),
            ("~/", Directory, "b", Some(Directory), Some("b *")),
            ("a/d", Directory, "b/..", None, None),
        ] {
            assert_eq!(
                chosen(source, kind, destination, found).as_deref(),
                expected,
                "{source} {destination}"
            );
        }
    }
}
