//! Snapshot locations.

use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LocationError {
    #[error("locations other than file: URLs are not supported yet; use one like file:///var/lib/snapshots")]
    NotAFileUrl,
    #[error("a file: URL needs an absolute directory and no host; use one like file:///var/lib/snapshots")]
    NotAbsolute,
    #[error("the URL has a query, a fragment, a dot segment or an unprintable character; give a plain path")]
    NotPlain,
}

/// The directory that `file:///a/b` or `file:/a/b` names.
pub fn storage_directory(location: &str) -> Result<PathBuf, LocationError> {
    let rest = location.strip_prefix("file:").ok_or(LocationError::NotAFileUrl)?;
    let encoded = rest.strip_prefix("//").unwrap_or(rest);
    if !encoded.starts_with('/') {
        return Err(LocationError::NotAbsolute);
    }
    let path = percent_decode_str(encoded).decode_utf8().map_err(|_| LocationError::NotPlain)?;
    let has_dot_segment = path.split('/').any(|segment| matches!(segment, "." | ".."));
    if has_dot_segment || encoded.contains(['?', '#']) || path.contains(char::is_control) {
        return Err(LocationError::NotPlain);
    }
    let directory: PathBuf = Path::new(&*path).components().collect();
    if directory.parent().is_none() { Err(LocationError::NotAbsolute) } else { Ok(directory) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absolute_file_urls_name_directories() {
        for (url, path) in [("file:///a/b", "/a/b"), ("file:/a/b/", "/a/b"), ("file:///a%20b//c", "/a b/c")] {
            assert_eq!(storage_directory(url).unwrap().to_str(), Some(path));
        }
    }

    #[test]
    fn other_locations_are_refused() {
        let elsewhere = ["gs://b/a", "/a", "file:a", "file://host/a", "file:///", "file:"];
        let not_plain = ["file:///a/../b", "file:///a/.", "file:///a/%2e%2e", "file:///a?x", "file:///a%00"];
        for url in elsewhere.into_iter().chain(not_plain) {
            assert!(storage_directory(url).is_err(), "{url}");
        }
    }
}
