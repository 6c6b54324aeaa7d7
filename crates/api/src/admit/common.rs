//! Rules for the messages that every resource uses.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::ate::{DeleteOptions, ListOptions, ObjectRef, ResourceMetadata, Selector};
use crate::field::{Checked, Field};
use crate::names::{Label, MAX_LABEL_LENGTH, MAX_SUBDOMAIN_LENGTH, is_label_key, is_label_word};

const MAX_PAGE_SIZE: i32 = 1000;

#[derive(Clone, Copy)]
pub enum Scope {
    Global,
    Atespace,
}

pub fn label(at: &Field, text: &str) -> Checked {
    at.parsed(text.parse::<Label>()).map(drop)
}

/// For a name that may be left out.
pub fn optional_label(at: &Field, text: &str) -> Checked {
    if text.is_empty() { Ok(()) } else { label(at, text) }
}

fn identity(at: &Field, atespace: &str, name: &str, scope: Scope) -> Checked {
    match scope {
        Scope::Global => {
            at.child("atespace").ensure(atespace.is_empty(), "this resource is global; leave it empty")?
        }
        Scope::Atespace => label(&at.child("atespace"), atespace)?,
    }
    label(&at.child("name"), name)
}

pub fn reference(at: &Field, reference: &Option<ObjectRef>, scope: Scope) -> Checked {
    let reference = at.required(reference.as_ref())?;
    identity(at, &reference.atespace, &reference.name, scope)
}

/// Keeps only the name of a resource that is to be created.
pub fn new_metadata(resource: &Field, metadata: &mut Option<ResourceMetadata>, scope: Scope) -> Checked {
    let at = resource.child("metadata");
    let ResourceMetadata { atespace, name, .. } = at.required(metadata.take())?;
    identity(&at, &atespace, &name, scope)?;
    *metadata = Some(ResourceMetadata { atespace, name, ..Default::default() });
    Ok(())
}

/// An update must say which version of which resource it replaces.
pub fn updated_metadata(resource: &Field, metadata: &Option<ResourceMetadata>, scope: Scope) -> Checked {
    const MISSING: &str = "is required in an update; get the resource first and send back its value";
    let at = resource.child("metadata");
    let metadata = at.required(metadata.as_ref())?;
    identity(&at, &metadata.atespace, &metadata.name, scope)?;
    at.child("uid").ensure(!metadata.uid.is_empty(), MISSING)?;
    uid(&at.child("uid"), &metadata.uid)?;
    at.child("version").ensure(metadata.version > 0, MISSING)
}

pub fn uid(at: &Field, text: &str) -> Checked {
    let is_uuid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
    at.ensure(is_uuid, "is not a UUID; copy it from the resource's metadata")
}

pub fn list_options(options: &mut Option<ListOptions>) -> Checked {
    let at = Field::root("options");
    let options = options.get_or_insert_default();
    at.child("page_size").ensure(options.page_size >= 0, "is negative; use 0 for the largest page")?;
    if !(1..=MAX_PAGE_SIZE).contains(&options.page_size) {
        options.page_size = MAX_PAGE_SIZE;
    }
    at.child("page_token").at_most(&options.page_token, 256)
}

pub fn delete_options(options: &Option<DeleteOptions>) -> Checked {
    let Some(options) = options else { return Ok(()) };
    let at = Field::root("options");
    at.child("version").ensure(options.version >= 0, "is negative; use 0 to delete any version")?;
    if options.uid.is_empty() { Ok(()) } else { uid(&at.child("uid"), &options.uid) }
}

pub fn worker_selector(resource: &Field, selector: &Option<Selector>) -> Checked {
    let Some(selector) = selector else { return Ok(()) };
    labels(&resource.child("worker_selector.match_labels"), &selector.match_labels, 1..=10)
}

/// Kubernetes labels.
pub fn labels(at: &Field, labels: &BTreeMap<String, String>, count: RangeInclusive<usize>) -> Checked {
    const SYNTAX: &str = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    at.count(labels.len(), count)?;
    for (key, value) in labels {
        at.at_most(key, MAX_SUBDOMAIN_LENGTH + 1 + MAX_LABEL_LENGTH)?;
        let at = at.index(format_args!("{key:?}"));
        at.ensure(is_label_key(key), format_args!("invalid key; after an optional DOMAIN/, use {SYNTAX}"))?;
        at.ensure(value.is_empty() || is_label_word(value), format_args!("invalid value; use {SYNTAX}"))?;
    }
    Ok(())
}

pub fn ports(at: &Field, ports: &[i32], fewest: usize) -> Checked {
    at.each(ports, fewest..=16, |at, port| at.within(*port, 1..=65535))?;
    at.distinct("", ports)
}

/// Sample manifests are written for `envsubst`, and forgetting to run it is a common slip.
pub fn expanded(at: &Field, text: &str) -> Checked {
    let Some(start) = text.find("${") else { return Ok(()) };
    let variable = text[start..].split_inclusive('}').next().unwrap_or_default();
    Err(at
        .violation(format_args!("{variable} was not expanded; fill it in first, for example with envsubst")))
}

/// An image reference with a tag, a digest or neither.
pub fn image(at: &Field, reference: &str) -> Checked {
    at.text(reference, 512)?;
    expanded(at, reference)?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
    at.ensure(
        reference.chars().all(allowed) && !reference.starts_with(['@', '/']) && !reference.contains("//"),
        format_args!(
            "{reference:?} is not an image reference; write one like registry.example/app@sha256:DIGEST"
        ),
    )
}

pub fn pinned_image(at: &Field, reference: &str) -> Checked {
    image(at, reference)?;
    let Some((_, digest)) = reference.split_once("@sha256:") else {
        return Err(at.violation(format_args!(
            "{reference:?} has no digest; write NAME@sha256:DIGEST, as `hibernal import image` and `docker push` print it"
        )));
    };
    at.ensure(
        digest.len() == 64 && digest.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')),
        "the digest is not 64 lower-case hexadecimal digits; copy it whole",
    )
}

/// Whether one normalised path is the other or lies under it.
pub fn is_within(path: &str, directory: &str) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Remembers `path`, unless it is the same as, above or below one seen before.
pub fn claim_path<'a>(at: &Field, path: &'a str, claimed: &mut Vec<&'a str>) -> Checked {
    if let Some(other) = claimed.iter().find(|other| is_within(path, other) || is_within(other, path)) {
        return Err(
            at.violation(format_args!("overlaps {other:?}; use paths that are distinct and not nested"))
        );
    }
    claimed.push(path);
    Ok(())
}

/// Whether a path is relative, with no segment that is empty, `.` or `..`.
pub fn is_normal_relative(path: &str) -> bool {
    path.split('/').all(|segment| !matches!(segment, "" | "." | ".."))
}

/// For a resource of which its parent has at most one.
pub fn only_name(at: &Field, name: &str) -> Checked {
    at.ensure(name == crate::names::ONLY_NAME, "must be \"default\"")
}
