//! Having workloads trust the egress gateway: with no set-up, and through the bundles that templates name.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use hibernal_api::ate::ActorTemplate;
use hibernal_sandbox::bundle::GUEST_DIR;
use hibernal_sandbox::{Runtimes, Sandbox};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::instance::Running;

const GATEWAY: &str = "egress-mitm.ate.dev";
const SYSTEM: &str = "system-roots.ate.dev";

/// The files beside the guest.
const BUNDLE_FILE: &str = "ca-bundle.pem";
const GATEWAY_FILE: &str = "gateway-ca.pem";
const APT_FILE: &str = "apt.conf";

const VARIABLES: [(&str, &str); 12] = [
    ("APT_CONFIG", APT_FILE),
    ("AWS_CA_BUNDLE", BUNDLE_FILE),
    ("CARGO_HTTP_CAINFO", BUNDLE_FILE),
    ("CONDA_SSL_VERIFY", BUNDLE_FILE),
    ("CURL_CA_BUNDLE", BUNDLE_FILE),
    ("DENO_CERT", GATEWAY_FILE),
    ("GIT_SSL_CAINFO", BUNDLE_FILE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE_FILE),
    ("NODE_EXTRA_CA_CERTS", GATEWAY_FILE),
    ("PIP_CERT", BUNDLE_FILE),
    ("REQUESTS_CA_BUNDLE", BUNDLE_FILE),
    ("SSL_CERT_FILE", BUNDLE_FILE),
];
/// Of Debian and Alpine, Red Hat, and SUSE. They serve programs that lose their environment, as under `sudo`.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// A file of a systemInfo volume.
#[derive(Clone, Serialize, Deserialize)]
pub struct BundleFile {
    volume: String,
    path: String,
    names: Vec<String>,
}

pub struct Trust {
    /// Each as PEM.
    system: Vec<String>,
    gateway: RwLock<Vec<String>>,
}

impl Trust {
    pub fn new(system: Vec<String>) -> Self {
        Self { system, gateway: RwLock::default() }
    }

    pub fn replace(&self, gateway: Vec<String>, runtimes: &Runtimes) -> Result<()> {
        *self.gateway.write() = gateway.clone();
        runtimes.publish(GATEWAY_FILE, &gateway.concat())?;
        runtimes.publish(BUNDLE_FILE, &(gateway.concat() + &self.system.concat()))?;
        Ok(runtimes.publish(APT_FILE, &format!("Acquire::https::CAInfo \"{GUEST_DIR}/{BUNDLE_FILE}\";\n"))?)
    }

    pub fn publish(&self, files: &[BundleFile], sandbox: &Sandbox) -> Result<()> {
        // Held throughout, so that a rotation's files come last.
        let gateway = self.gateway.read();
        for BundleFile { volume, path, names } in files {
            let mut union = BTreeSet::new();
            for name in names {
                let bundle = match name.as_str() {
                    GATEWAY => &gateway[..],
                    SYSTEM => &self.system[..],
                    _ => bail!("there is no trust bundle {name:?}; use {GATEWAY} or {SYSTEM}"),
                };
                ensure!(
                    !bundle.is_empty(),
                    "the trust bundle {name} is empty; install ca-certificates on the node"
                );
                union.extend(bundle.iter().map(String::as_str));
            }
            sandbox.publish(volume, path, &union.into_iter().collect::<String>())?;
        }
        Ok(())
    }
}

impl Running {
    pub fn renew_trust(&self, trust: &Trust) {
        if let Err(error) =
            trust.publish(&self.notebook.read(|note| note.trust_bundles.clone()), &self.sandbox)
        {
            tracing::warn!("cannot give actor {} its trust bundle: {error:#}", self.actor.key);
        }
    }
}

pub fn bundle_files(template: &ActorTemplate) -> Vec<BundleFile> {
    let mut files = Vec::new();
    for volume in &template.volumes {
        let sources = volume.system_info.iter().flat_map(|info| &info.data_sources);
        files.extend(sources.filter_map(|source| source.trust_bundle.clone()).map(|bundle| BundleFile {
            volume: volume.name.clone(),
            path: bundle.path,
            names: bundle.names,
        }));
    }
    files
}

pub fn environment() -> impl Iterator<Item = (String, String)> {
    VARIABLES.into_iter().map(|(name, file)| (name.into(), format!("{GUEST_DIR}/{file}")))
}

/// Each of an image's own bundles, and the file to add to it.
pub fn additions() -> Vec<(String, String)> {
    SYSTEM_BUNDLES.map(|bundle| (bundle.into(), format!("{GUEST_DIR}/{GATEWAY_FILE}"))).into()
}
