//! AES-256-GCM. Each key seals one object, whose parts are numbered, so a nonce never repeats.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use hibernal_api::node::Secret;

use crate::{Error, FORMAT_VERSION};

pub(crate) const HEADER_BYTES: usize = 12;

pub(crate) struct Cipher {
    key: LessSafeKey,
    header: [u8; HEADER_BYTES],
}

impl Cipher {
    pub(crate) fn new(magic: &[u8; 8], key: &Secret) -> Self {
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).expect("the key has 256 bits"));
        let mut header = [0; HEADER_BYTES];
        header[..8].copy_from_slice(magic);
        header[8..].copy_from_slice(&FORMAT_VERSION.to_le_bytes());
        Self { key, header }
    }

    /// What the object starts with. Every part's tag covers it.
    pub(crate) fn header(&self) -> &[u8] {
        &self.header
    }

    pub(crate) fn check_header(&self, object: &[u8], uri: &str) -> Result<(), Error> {
        let version = object.strip_prefix(&self.header[..8]).and_then(|rest| rest.first_chunk());
        match version.map(|version| u32::from_le_bytes(*version)) {
            Some(FORMAT_VERSION) => Ok(()),
            Some(version) if version > FORMAT_VERSION => Err(Error::TooNew { uri: uri.into(), version }),
            _ => Err(Error::Damaged { uri: uri.into(), how: "its header is wrong" }),
        }
    }

    pub(crate) fn seal(&self, part: u32, mut plain: Vec<u8>) -> Vec<u8> {
        let sealed = self.key.seal_in_place_append_tag(nonce(part), Aad::from(self.header), &mut plain);
        sealed.expect("parts are far below the cipher's limit");
        plain
    }

    pub(crate) fn open<'a>(&self, part: u32, sealed: &'a mut [u8], uri: &str) -> Result<&'a [u8], Error> {
        match self.key.open_in_place(nonce(part), Aad::from(self.header), sealed) {
            Ok(plain) => Ok(plain),
            Err(_) => Err(Error::Damaged { uri: uri.into(), how: "it fails authentication" }),
        }
    }
}

fn nonce(part: u32) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..4].copy_from_slice(&part.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}
