//! Places in storage.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::percent_decode_str;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LocationError {
    #[error("use a URL like file:///var/lib/snapshots, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX")]
    UnknownScheme,
    #[error("a file: URL needs an absolute directory and no host; use one like file:///var/lib/snapshots")]
    NotAbsolute,
    #[error("the URL needs a bucket's name, of a-z, 0-9, '.', '_' and '-'")]
    NoBucket,
    #[error("the URL has a query, a fragment, a dot segment or an unprintable character; give a plain path")]
    NotPlain,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Service {
    Files,
    S3(String),
    Gcs(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub service: Service,
    /// Absolute and normalised.
    pub path: PathBuf,
}

impl Location {
    pub fn contains(&self, other: &Self) -> bool {
        self.service == other.service && other.path.starts_with(&self.path)
    }
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(url: &str) -> Result<Self, LocationError> {
        let (service, encoded) = match url.split_once(':').ok_or(LocationError::UnknownScheme)? {
            ("file", rest) => (Service::Files, rest.strip_prefix("//").unwrap_or(rest)),
            ("s3", rest) => split_bucket(rest, Service::S3)?,
            ("gs", rest) => split_bucket(rest, Service::Gcs)?,
            _ => return Err(LocationError::UnknownScheme),
        };
        let path = percent_decode_str(encoded).decode_utf8().map_err(|_| LocationError::NotPlain)?;
        let has_dot_segment = path.split('/').any(|segment| matches!(segment, "." | ".."));
        if has_dot_segment || encoded.contains(['?', '#']) || path.contains(char::is_control) {
            return Err(LocationError::NotPlain);
        }
        let path: PathBuf = Path::new("/").join(&*path).components().collect();
        if service == Service::Files && (!encoded.starts_with('/') || path.parent().is_none()) {
            return Err(LocationError::NotAbsolute);
        }
        Ok(Self { service, path })
    }
}

fn split_bucket(rest: &str, service: fn(String) -> Service) -> Result<(Service, &str), LocationError> {
    let rest = rest.strip_prefix("//").ok_or(LocationError::NoBucket)?;
    let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-');
    if bucket.is_empty() || !bucket.bytes().all(allowed) {
        return Err(LocationError::NoBucket);
    }
    Ok((service(bucket.to_owned()), path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_contains_only_what_lies_under_it() {
        for (outer, inner, expected) in [
            ("s3://b", "s3://b/x", true),
            ("s3://b/x/", "s3://b//x/y", true),
            ("s3://b/x", "s3://b/xy", false),
            ("s3://b", "s3://bb", false),
            ("s3://b", "gs://b", false),
            ("file:/a b", "file:///a%20b/c", true),
            ("file:///a/b", "file:///a", false),
        ] {
            let contains = outer.parse::<Location>().unwrap().contains(&inner.parse().unwrap());
            assert_eq!(contains, expected, "{outer} {inner}");
        }
    }

    #[test]
    fn unplain_urls_are_refused() {
        for (url, error) in [
            ("/var/lib", LocationError::UnknownScheme),
            ("https://host/a", LocationError::UnknownScheme),
            ("file://host/a", LocationError::NotAbsolute),
            ("file:///", LocationError::NotAbsolute),
            ("s3:///a", LocationError::NoBucket),
            ("gs://user@b/a", LocationError::NoBucket),
            ("s3://b/a/%2e%2e/c", LocationError::NotPlain),
            ("file:///a?b", LocationError::NotPlain),
        ] {
            assert_eq!(url.parse::<Location>(), Err(error), "{url}");
        }
    }
}
