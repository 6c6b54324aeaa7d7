//! The blobs that make up an image.

use std::{fs, path::PathBuf};

use crate::{
    digest::Digest,
    error::{Blame, Result},
    manifest::{self, Document, Manifest},
};

pub struct Outline {
    /// From the digest that names the image, through any indexes, to its manifest's.
    pub documents: Vec<Digest>,
    pub manifest: Manifest,
}

impl Outline {
    /// Blocks. Of an image whose blobs are where `locate` says.
    pub fn read(image: Digest, locate: impl Fn(Digest) -> PathBuf) -> Result<Self> {
        let mut documents = vec![image];
        loop {
            let digest = documents[documents.len() - 1];
            let path = locate(digest);
            let bytes = fs::read(&path).on_disk("read", &path)?;
            digest.verify(Digest::of(&bytes), path.display())?;
            match Document::parse(&bytes)? {
                Document::Index(entries) => documents.push(manifest::choose(&entries)?.digest),
                Document::Manifest(manifest) => return Ok(Self { documents, manifest }),
            }
        }
    }

    pub fn blobs(&self) -> Vec<Digest> {
        [parts(&self.manifest), self.documents.clone()].concat()
    }
}

/// Its layers and its configuration, each once.
pub fn parts(manifest: &Manifest) -> Vec<Digest> {
    let mut parts: Vec<_> = manifest.layers.iter().chain([&manifest.config]).map(|it| it.digest).collect();
    parts.sort_by_key(Digest::hex);
    parts.dedup();
    parts
}
