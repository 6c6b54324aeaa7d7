//! Describing files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use prost::Message;
use rustix::fs::{XattrFlags, flistxattr, fremovexattr, fsetxattr, getxattr, listxattr};

use super::locate;
use crate::call::Call;
use crate::failure::{About, Result};
use crate::proto::{FileInfo, FileKind, FileList, ListFilesRequest, StatFileRequest};
use crate::service::Service;
use crate::user::Accounts;

const ATTRIBUTE_PREFIX: &str = "user.";
/// More than ext4 keeps for one file.
const ATTRIBUTE_BYTES: usize = 8 << 10;
const PAGE_BYTES: usize = 64 << 10;

pub fn stat(service: &Service, _: &Call, request: StatFileRequest) -> Result<FileInfo> {
    let (path, _) = locate(service, &request.path, &request.user)?;
    describe(&path, &Accounts::read()).about(&path)
}

pub fn list(service: &Service, call: &Call, request: ListFilesRequest) -> Result {
    let (root, _) = locate(service, &request.path, &request.user)?;
    let (mut page, mut bytes) = (FileList::default(), 0);
    visit(&root, request.depth as usize, |info| {
        bytes += info.encoded_len();
        page.files.push(info);
        if bytes >= PAGE_BYTES {
            bytes = 0;
            call.send(&std::mem::take(&mut page))?;
        }
        Ok(())
    })?;
    Ok(call.send(&page)?)
}

/// Describes each entry of a directory, and of those below it to a depth.
pub fn visit(root: &Path, depth: usize, mut found: impl FnMut(FileInfo) -> Result) -> Result {
    let (accounts, mut open) = (Accounts::read(), vec![fs::read_dir(root).about(root)?]);
    while let Some(directory) = open.last_mut() {
        let Some(entry) = directory.next().transpose().about(root)? else {
            open.pop();
            continue;
        };
        let path = entry.path();
        let Some(info) = unless_gone(describe(&path, &accounts)).about(&path)? else { continue };
        if info.kind() == FileKind::Directory && info.link_target.is_empty() && open.len() < depth {
            open.extend(unless_gone(fs::read_dir(&path)).about(&path)?);
        }
        found(info)?;
    }
    Ok(())
}

/// For an entry that may have been removed since its directory was read.
pub fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn describe(path: &Path, accounts: &Accounts) -> io::Result<FileInfo> {
    let own = fs::symlink_metadata(path)?;
    let (link_target, found) = match own.is_symlink() {
        true => (fs::read_link(path)?.into_os_string().into_vec(), fs::metadata(path).unwrap_or(own)),
        false => (Vec::new(), own),
    };
    let kind = match found.file_type() {
        kind if kind.is_symlink() => FileKind::Unspecified,
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Directory,
        _ => FileKind::Other,
    };
    let (owner, group) = accounts.names(found.uid(), found.gid());
    Ok(FileInfo {
        path: path.as_os_str().as_bytes().into(),
        kind: kind.into(),
        size: found.size().cast_signed(),
        mode: found.mode() & 0o7777,
        uid: found.uid(),
        gid: found.gid(),
        owner,
        group,
        modify_time: found.modified().ok().map(Into::into),
        link_target,
        attributes: attributes(path),
    })
}

fn attributes(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let read = |name: String| {
        let mut value = vec![0; ATTRIBUTE_BYTES];
        let length = getxattr(path, &name, &mut value).ok()?;
        Some((name[ATTRIBUTE_PREFIX.len()..].to_owned(), value[..length].to_owned()))
    };
    names(|list| listxattr(path, list)).into_iter().filter_map(read).collect()
}

pub fn set_attributes(file: &File, attributes: &BTreeMap<String, Vec<u8>>) -> rustix::io::Result<()> {
    names(|list| flistxattr(file, list)).into_iter().try_for_each(|name| fremovexattr(file, name))?;
    let set = |(name, value): (_, &Vec<u8>)| {
        fsetxattr(file, format!("{ATTRIBUTE_PREFIX}{name}"), value, XattrFlags::empty())
    };
    attributes.iter().try_for_each(set)
}

/// Some file systems have no attributes.
fn names(list: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> Vec<String> {
    let mut buffer = [0; ATTRIBUTE_BYTES];
    let length = list(&mut buffer).unwrap_or_default();
    let names = buffer[..length].split(|byte| *byte == 0).flat_map(str::from_utf8);
    names.filter(|name| name.starts_with(ATTRIBUTE_PREFIX)).map(String::from).collect()
}
