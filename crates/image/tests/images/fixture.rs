//! Layers, OCI layouts and a store, in a temporary directory.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use hibernal_image::{Error, Image, ImageStore, Options};
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

/// Bytes that do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut state = length as u64;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    (0..length).map(|_| next()).collect()
}

pub fn plain(bytes: &[u8]) -> Vec<u8> {
    bytes.into()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// Writes any entry as it is told to, however wrong. Each gets a time of its own.
#[derive(Default)]
pub struct Tar(pub Vec<u8>);

impl Tar {
    pub fn header(
        mut self,
        kind: EntryType,
        path: &str,
        link: &str,
        (mode, owner): (u32, u64),
        size: u64,
    ) -> Self {
        let mut header = Header::new_ustar();
        for (key, text) in [("path", path), ("linkpath", link)] {
            if text.len() > 100 {
                self = self.pax(&[(key, text.as_bytes())]);
            }
        }
        let fields = header.as_old_mut();
        fields.name.iter_mut().zip(path.bytes()).for_each(|(slot, byte)| *slot = byte);
        fields.linkname.iter_mut().zip(link.bytes()).for_each(|(slot, byte)| *slot = byte);
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner * 2);
        header.set_size(size);
        header.set_mtime(1_000_000_000 + self.0.len() as u64 + u64::from(mode));
        header.set_cksum();
        self.0.extend(header.as_bytes());
        self
    }

    pub fn body(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    /// Applies to the next entry.
    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let record = |&(key, value): &(&str, &[u8])| {
            let rest = key.len() + value.len() + 3;
            let length = (rest..).find(|length| length.to_string().len() + rest == *length).unwrap();
            [format!("{length} {key}=").as_bytes(), value, b"\n"].concat()
        };
        let body: Vec<u8> = records.iter().flat_map(record).collect();
        self.header(EntryType::XHeader, "pax", "", (0, 0), body.len() as u64).body(&body)
    }

    pub fn file_as(self, path: &str, mode: u32, owner: u64, contents: impl AsRef<[u8]>) -> Self {
        let contents = contents.as_ref();
        self.header(EntryType::Regular, path, "", (mode, owner), contents.len() as u64).body(contents)
    }

    pub fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.file_as(path, 0o644, 0, contents)
    }

    pub fn dir(self, path: &str, mode: u32, owner: u64) -> Self {
        self.header(EntryType::Directory, path, "", (mode, owner), 0)
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.header(EntryType::Symlink, path, target, (0o777, 7), 0)
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.header(EntryType::Link, path, target, (0o644, 0), 0)
    }

    pub fn end(self) -> Vec<u8> {
        self.body(&[0; 1024]).0
    }
}

pub struct Layout(pub TempDir);

impl Layout {
    pub fn empty() -> Self {
        let layout = Self(TempDir::new().unwrap());
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        layout
    }

    /// One image of gzip layers, tagged `latest`.
    pub fn of(layers: &[Vec<u8>]) -> Self {
        let layout = Self::empty();
        layout.list(&[("latest", layout.image(layers, gzip, ARCH))]);
        layout
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn blob_path(&self, descriptor: &Value) -> PathBuf {
        self.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub fn blob(&self, kind: &str, bytes: &[u8]) -> Value {
        let (media_type, digest) =
            (format!("application/vnd.oci.image.{kind}"), format!("sha256:{}", sha256(bytes)));
        let descriptor = json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() });
        fs::write(self.blob_path(&descriptor), bytes).unwrap();
        descriptor
    }

    pub fn image(&self, layers: &[Vec<u8>], compress: fn(&[u8]) -> Vec<u8>, architecture: &str) -> Value {
        let blobs: Vec<_> = layers.iter().map(|layer| compress(layer)).collect();
        self.image_of_blobs(&blobs, layers.iter().map(|layer| sha256(layer)).collect(), architecture)
    }

    pub fn image_of_blobs(&self, blobs: &[Vec<u8>], diff_ids: Vec<String>, architecture: &str) -> Value {
        let diff_ids: Vec<_> = diff_ids.iter().map(|hex| format!("sha256:{hex}")).collect();
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
            "config": {
                "Entrypoint": null, "Cmd": ["serve", "now"], "Env": ["A=b"], "User": "0:0", "WorkingDir": "/srv",
                "ExposedPorts": { "8080/tcp": {}, "53/udp": {}, "80": {} },
            },
        });
        let layer = |blob: &Vec<u8>| match blob.first() {
            Some(0x1f) => self.blob("layer.v1.tar+gzip", blob),
            Some(0x28) => self.blob("layer.v1.tar+zstd", blob),
            _ => self.blob("layer.v1.tar", blob),
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.blob("config.v1+json", config.to_string().as_bytes()),
            "layers": blobs.iter().map(layer).collect::<Vec<_>>(),
        });
        self.blob("manifest.v1+json", manifest.to_string().as_bytes())
    }

    /// An index with an image for each architecture, whose file `arch` names it.
    pub fn index(&self, architectures: &[&str]) -> Value {
        let entry = |architecture: &&str| {
            let mut entry =
                self.image(&[Tar::default().file("arch", architecture).end()], gzip, architecture);
            entry["platform"] = json!({ "os": "linux", "architecture": architecture });
            entry
        };
        let index = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.index.v1+json",
            "manifests": architectures.iter().map(entry).collect::<Vec<_>>(),
        });
        self.blob("index.v1+json", index.to_string().as_bytes())
    }

    pub fn list(&self, images: &[(&str, Value)]) {
        let entry = |(name, descriptor): &(&str, Value)| {
            let mut entry = descriptor.clone();
            entry["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
            entry
        };
        let index = json!({ "schemaVersion": 2, "manifests": images.iter().map(entry).collect::<Vec<_>>() });
        fs::write(self.path().join("index.json"), index.to_string()).unwrap();
    }

    /// The digest of the first image listed.
    pub fn digest(&self) -> String {
        let index: Value =
            serde_json::from_slice(&fs::read(self.path().join("index.json")).unwrap()).unwrap();
        index["manifests"][0]["digest"].as_str().unwrap().into()
    }

    pub fn archive(&self) -> Vec<u8> {
        run(Command::new("tar").args(["--create", "--sort=name", "."]).current_dir(self.path()))
    }
}

pub struct Store {
    pub images: ImageStore,
    pub directory: TempDir,
}

impl Store {
    pub fn new() -> Self {
        Self::with(Options::default())
    }

    pub fn with(options: Options) -> Self {
        let directory = TempDir::new().unwrap();
        Self { images: ImageStore::open(directory.path(), options).unwrap(), directory }
    }

    pub fn import(&self, layout: &Layout) -> Result<Arc<Image>, Error> {
        self.images.import(&layout.archive()[..], None).map(|mut images| images.remove(0))
    }

    pub async fn pull(&self, reference: &str) -> Result<Arc<Image>, Error> {
        self.images.pull(reference, |_| ()).await
    }

    pub fn items(&self, shelf: &str) -> Vec<PathBuf> {
        fs::read_dir(self.directory.path().join(shelf)).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[track_caller]
    pub fn assert_no_image(&self) {
        for shelf in ["blobs", "layers", "diff-ids", "images", "tags", "tmp"] {
            assert_eq!(self.items(shelf), [] as [PathBuf; 0]);
        }
    }
}

/// Asserts an error's variant and a part of its message.
macro_rules! assert_fails {
    ($outcome:expr, $variant:ident, $text:expr) => {
        match $outcome {
            Err(hibernal_image::Error::$variant(message)) => assert!(message.contains($text), "{message}"),
            other => panic!("expected {}: {other:?}", $text),
        }
    };
}
pub(crate) use assert_fails;
