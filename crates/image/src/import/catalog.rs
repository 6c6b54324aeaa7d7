//! Finds the images among an archive's files, by OCI's `index.json` or Docker's `manifest.json`.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::json;

use crate::{
    archive,
    digest::Digest,
    error::{Blame, Error, Result},
    limits,
    manifest::{self, Config, Descriptor, Document, Manifest, or_default, parse_json},
    reference::{Reference, is_tag},
    staging::Staging,
};

pub type Members = HashMap<PathBuf, Member>;

pub enum Member {
    Blob { digest: Digest, size: u64 },
    Link(PathBuf),
}

pub struct Found {
    /// From the digest that names the image, through any indexes, to its manifest's.
    pub digests: Vec<Digest>,
    pub manifest: Manifest,
    pub config: Config,
    /// What the archive calls it: references or bare tags.
    labels: Vec<String>,
}

impl Found {
    pub fn has_layer(&self, blob: Digest) -> bool {
        self.manifest.layers.iter().any(|layer| layer.digest == blob)
    }

    /// The archive's names for the image, or the `given` one. That takes the archive's tag if it has none.
    pub fn names(&self, given: Option<&Reference>) -> Vec<Reference> {
        let (tags, references): (Vec<_>, Vec<_>) = self.labels.iter().partition(|label| is_tag(label));
        let mut own = (references.into_iter().filter_map(|label| label.parse::<Reference>().ok()))
            .filter(|reference| reference.digest.is_none());
        let Some(mut name) = given.cloned() else { return own.collect() };
        name.tag = name.tag.or_else(|| tags.first().map(|&tag| tag.clone())).or_else(|| own.next()?.tag);
        vec![name]
    }
}

pub fn images(members: &Members, staging: &Staging) -> Result<Vec<Found>> {
    #[derive(Deserialize)]
    struct Index {
        #[serde(default, deserialize_with = "or_default")]
        manifests: Vec<Descriptor>,
    }
    let read = |name| match file(members, Path::new(name)) {
        Some((digest, _)) => staging.read_document(digest).map(Some),
        None => Ok(None),
    };
    // Newer Docker writes both files, but may leave an untagged image out of the index.
    if let Some(bytes) = read("index.json")?
        && let Index { manifests } = parse_json(&bytes, "index.json")?
        && !manifests.is_empty()
    {
        return from_index(&manifests, staging);
    }
    if let Some(bytes) = read("manifest.json")?
        && let saved = parse_json::<Vec<Saved>>(&bytes, "manifest.json")?
        && !saved.is_empty()
    {
        check_count(saved.len())?;
        return saved.into_iter().map(|image| image.convert(members, staging)).collect();
    }
    Err(Error::Invalid(
        "no index.json or manifest.json at its top lists an image: give an OCI layout or the output of `docker save`"
            .into(),
    ))
}

fn check_count(images: usize) -> Result<()> {
    if images > limits::ARCHIVE_IMAGES {
        return Err(Error::Invalid(format!(
            "it lists {images} images; the limit is {}",
            limits::ARCHIVE_IMAGES
        )));
    }
    Ok(())
}

fn from_index(entries: &[Descriptor], staging: &Staging) -> Result<Vec<Found>> {
    check_count(entries.len())?;
    // Entries under one name are that image's platforms.
    let mut groups: Vec<(Vec<String>, Vec<Descriptor>)> = Vec::new();
    for entry in entries {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        let labels: Vec<_> = keys.iter().filter_map(|&key| entry.annotations.get(key).cloned()).collect();
        match groups.iter_mut().find(|(other, _)| *other == labels && entry.platform.is_some()) {
            Some((_, group)) => group.push(entry.clone()),
            None => groups.push((labels, vec![entry.clone()])),
        }
    }
    let mut found = Vec::new();
    let mut other_platform = None;
    for (labels, group) in groups {
        match manifest::choose(&group).and_then(|entry| descend(entry.digest, labels, staging)) {
            Ok(image) => found.push(image),
            Err(error @ Error::NotFound(_)) => other_platform = Some(error),
            Err(error) => return Err(error),
        }
    }
    other_platform.filter(|_| found.is_empty()).map_or(Ok(found), Err)
}

fn descend(mut digest: Digest, labels: Vec<String>, staging: &Staging) -> Result<Found> {
    let mut digests = Vec::new();
    for _ in 0..=limits::INDEX_DEPTH {
        digests.push(digest);
        match Document::parse(&staging.read_document(digest)?)? {
            Document::Index(entries) => digest = manifest::choose(&entries)?.digest,
            Document::Manifest(manifest) => {
                let config = Config::parse(&staging.read_document(manifest.config.digest)?, &manifest)?;
                return Ok(Found { digests, manifest, config, labels });
            }
        }
    }
    Err(manifest::nested_too_deeply())
}

/// An entry of `docker save`'s own list.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    #[serde(default, deserialize_with = "or_default")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    layers: Vec<PathBuf>,
}

impl Saved {
    /// This format has no manifest, so one is written. Its bytes make the image's digest: keep them as is.
    fn convert(self, members: &Members, staging: &Staging) -> Result<Found> {
        let describe = |path: &PathBuf, media_type: &str| {
            let (digest, size) = file(members, &archive::clean(path).on_content("manifest.json")?)
                .ok_or_else(|| Error::Invalid(format!("manifest.json lists {path:?}, which is missing")))?;
            Ok(json!({ "digest": digest, "mediaType": media_type, "size": size }))
        };
        let layers = self.layers.iter().map(|path| describe(path, "application/vnd.oci.image.layer.v1.tar"));
        let manifest = json!({
            "config": describe(&self.config, "application/vnd.oci.image.config.v1+json")?,
            "layers": layers.collect::<Result<Vec<_>>>()?,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "schemaVersion": 2,
        });
        descend(staging.add_document(manifest.to_string().as_bytes())?, self.repo_tags, staging)
    }
}

/// Docker stores a repeated layer as a link.
fn file<'a>(members: &'a Members, mut path: &'a Path) -> Option<(Digest, u64)> {
    for _ in 0..limits::SYMLINK_HOPS {
        match members.get(path)? {
            Member::Blob { digest, size } => return Some((*digest, *size)),
            Member::Link(target) => path = target,
        }
    }
    None
}
