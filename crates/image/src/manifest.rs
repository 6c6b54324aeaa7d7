//! The JSON documents of an image. OCI's and Docker's have the same shape, so media types are not read.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use crate::{
    RunConfig,
    digest::Digest,
    error::{Error, Result},
    limits,
};

/// This machine's architecture under Go's name, and the variant that every such machine runs.
const MACHINE: (&str, &str) = if cfg!(target_arch = "aarch64") { ("arm64", "v8") } else { ("amd64", "v1") };

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    pub annotations: HashMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn fits(&self) -> bool {
        ["", "linux"].contains(&&*self.os) && ["", MACHINE.0].contains(&&*self.architecture)
    }

    fn is_baseline(&self) -> bool {
        self.variant.as_ref().is_none_or(|variant| variant == MACHINE.1)
    }
}

fn missing_platform<'a>(platforms: impl Iterator<Item = &'a Platform>) -> Error {
    let names: BTreeSet<_> = platforms
        .filter(|platform| platform.os != "unknown")
        .take(32)
        .map(|Platform { os, architecture, variant }| match variant {
            Some(variant) => format!("{os:.20}/{architecture:.20}/{variant:.20}"),
            None => format!("{os:.20}/{architecture:.20}"),
        })
        .collect();
    let names = if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") };
    Error::NotFound(format!("it is not built for linux/{}; its platforms are: {names}", MACHINE.0))
}

/// The entry of an index that suits this machine best.
pub fn choose(manifests: &[Descriptor]) -> Result<&Descriptor> {
    manifests
        .iter()
        .filter(|entry| entry.platform.as_ref().is_none_or(Platform::fits))
        .min_by_key(|entry| entry.platform.as_ref().map_or(2, |platform| u8::from(!platform.is_baseline())))
        .ok_or_else(|| missing_platform(manifests.iter().filter_map(|entry| entry.platform.as_ref())))
}

pub enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

pub struct Manifest {
    pub config: Descriptor,
    /// Bottom first.
    pub layers: Vec<Descriptor>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Either {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match parse_json(bytes, "the manifest")? {
            Either { manifests: Some(manifests), config: None, .. } => Ok(Self::Index(manifests)),
            Either { manifests: None, config: Some(config), layers } => {
                Manifest::new(config, layers.unwrap_or_default()).map(Self::Manifest)
            }
            _ => Err(Error::Invalid(
                "the manifest is not in OCI's format or Docker's schema 2: rebuild it".into(),
            )),
        }
    }
}

impl Manifest {
    fn new(config: Descriptor, layers: Vec<Descriptor>) -> Result<Self> {
        let over =
            |amount, limit, unit| Error::Invalid(format!("it has {amount} {unit}; the limit is {limit}"));
        let bytes = layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.size));
        if layers.len() > limits::LAYERS {
            Err(over(layers.len() as u64, limits::LAYERS as u64, "layers"))
        } else if bytes > limits::TOTAL_BYTES {
            Err(over(bytes, limits::TOTAL_BYTES, "bytes of layers"))
        } else if config.size > limits::DOCUMENT_BYTES {
            Err(over(config.size, limits::DOCUMENT_BYTES, "bytes of configuration"))
        } else {
            Ok(Self { config, layers })
        }
    }
}

pub fn nested_too_deeply() -> Error {
    Error::Invalid(format!("its indexes nest deeper than the limit of {}", limits::INDEX_DEPTH))
}

pub struct Config {
    /// The digests of the layers once decompressed, bottom first.
    pub diff_ids: Vec<Digest>,
    pub run: RunConfig,
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    rootfs: RootFs,
    config: Option<Process>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    exposed_ports: Option<HashMap<String, serde::de::IgnoredAny>>,
}

impl Config {
    pub fn parse(bytes: &[u8], manifest: &Manifest) -> Result<Self> {
        let file: ConfigFile = parse_json(bytes, "the configuration of a container image")?;
        if !file.platform.fits() {
            return Err(missing_platform([&file.platform].into_iter()));
        }
        let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != manifest.layers.len() {
            let (layers, listed) = (manifest.layers.len(), diff_ids.len());
            return Err(Error::Invalid(format!(
                "its manifest has {layers} layers, its configuration {listed}"
            )));
        }
        let process = file.config.unwrap_or_default();
        let ports: BTreeSet<u16> = (process.exposed_ports.unwrap_or_default().keys())
            .filter_map(|port| port.trim_end_matches("/tcp").parse().ok())
            .collect();
        let run = RunConfig {
            entrypoint: process.entrypoint.unwrap_or_default(),
            cmd: process.cmd.unwrap_or_default(),
            env: process.env.unwrap_or_default(),
            user: process.user.unwrap_or_default(),
            working_dir: process.working_dir.unwrap_or_default(),
            exposed_ports: ports.into_iter().collect(),
        };
        Ok(Self { diff_ids, run })
    }
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::Invalid(format!("cannot read {what}: {error}")))
}

/// Go writes an empty list or map as `null`.
pub fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
