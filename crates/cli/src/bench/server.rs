//! A private `hibernal up` with default settings, used through its API and gateway.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::{ObjectRef, WakeTier};
use hibernal_kernel::namespace::on_scratch_thread;
use hibernal_sandbox::Host;
use serde_json::json;
use tokio::process::{Child, Command};

use super::http::Route;
use super::machine;
use super::processes::{self, output};
use super::scratch::Scratch;
use super::workload::{PORT, PROBE_PATH, Workload};
use crate::client::Connection;
use crate::client::config::{self, ClientConfig};

const ATESPACE: &str = "bench";
const TEMPLATE: &str = "workload";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Server {
    pub api: Connection,
    pub process: Child,
    dir: PathBuf,
    gateway: SocketAddr,
}

impl Server {
    /// It runs until [`Scratch::clear`].
    pub async fn start(scratch: &Scratch) -> Result<Self> {
        let dir = scratch.server_dir();
        let mut up = hibernal(&dir)?;
        up.args(["up", "--api-addr=127.0.0.1:0", "--gateway-addr=127.0.0.1:0", "--data-dir"]).arg(&dir);
        let mut process = processes::spawn(up.stderr(File::create(scratch.server_log())?), None)?;
        let deadline = Instant::now() + START_TIMEOUT;
        let config = loop {
            if let Ok(config) = ClientConfig::load(&dir.join(config::FILE_NAME)) {
                break config;
            }
            ensure!(process.try_wait()?.is_none() && Instant::now() < deadline, "the server did not start");
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        let gateway =
            config.gateway_url()?.authority().context("the gateway has no address")?.as_str().parse()?;
        Ok(Self { api: Connection::open(&config).await?, process, dir, gateway })
    }

    /// Returns the image's reference.
    pub async fn import(&self, layout: &Path) -> Result<String> {
        let printed = output(hibernal(&self.dir)?.args(["import", "image"]).arg(layout), None).await?;
        Ok(printed.trim().to_owned())
    }

    /// Makes the template of every later actor, and waits for its golden snapshot.
    pub async fn deploy(&self, workload: Workload, layout: &Path) -> Result<()> {
        let name_file = json!({"field": "ACTOR_METADATA_FIELD_NAME", "path": "name"});
        let template = json!({
            "metadata": {"atespace": ATESPACE, "name": TEMPLATE},
            "containers": [{
                "name": "main",
                "image": self.import(layout).await?,
                "env": workload.env().map(|(name, value)| json!({"name": name, "value": value})).as_slice(),
                "wakeupProbe": {"httpGet": {"path": PROBE_PATH, "port": PORT}, "timeoutSeconds": 120},
                "volumeMounts": [
                    {"name": "data", "mountPath": "/data"},
                    {"name": "identity", "mountPath": "/run/ate"},
                ],
            }],
            "volumes": [
                {"name": "data", "durableDir": {}},
                {"name": "identity", "systemInfo": {"dataSources": [{"actorMetadata": {"items": [name_file]}}]}},
            ],
            "resources": {"limits": {"cpuMillicores": 2000, "memoryBytes": "2Gi"}},
        });
        let manifest = self.dir.with_extension("json");
        fs::write(&manifest, template.to_string())?;
        self.api.create_atespace(&ATESPACE.parse()?).await?;
        let mut create = hibernal(&self.dir)?;
        output(create.args(["create", "actor-template", "--wait", "-f"]).arg(manifest), None).await.map(drop)
    }

    pub async fn create_actor(&self, name: &str) -> Result<()> {
        self.api.create_actor(&reference(name), reference(TEMPLATE)).await.map(drop)
    }

    pub fn route(&self, actor: &str) -> Route<'static> {
        let headers = vec![
            ("hibernal-token", self.api.token().to_owned()),
            ("ate-target-actor", format!("{ATESPACE}/{actor}")),
        ];
        Route { network: None, address: self.gateway, headers }
    }

    /// The tier that last woke the actor.
    pub async fn tier(&self, actor: &str) -> Result<String> {
        let status = self.api.actor(&reference(actor)).await?.status;
        let tier = status.and_then(|status| status.last_wake).unwrap_or_default().tier();
        ensure!(tier != WakeTier::Unspecified, "actor {actor} replied, but has no wake on record");
        Ok(format!("{tier:?}").to_lowercase())
    }

    /// The memory of the sandboxes that belong to no actor: spares and prepared ones.
    pub fn pool_bytes(&self) -> Result<u64> {
        let pooled = self.sandboxes()?.into_iter().filter(|dir| !dir.join("note").exists());
        Ok(pooled
            .filter_map(|dir| machine::cgroup_memory(fs::read_to_string(dir.join("pid")).ok()?.trim()))
            .sum())
    }

    /// The namespace from which the gateway connects to the only running actor.
    pub fn outer_network(&self) -> Result<File> {
        let sandbox = self.sandboxes()?.into_iter().find(|dir| dir.join("note").exists());
        let sandbox = sandbox.context("no actor is running")?;
        let mounts = File::open(sandbox.join("mounts.ns"))?;
        let network = on_scratch_thread(|thread| {
            thread.enter_mounts(mounts.as_fd())?;
            File::open(sandbox.join("outer.ns"))
        });
        network.context("cannot open the actor's network")
    }

    fn sandboxes(&self) -> Result<Vec<PathBuf>> {
        fs::read_dir(self.dir.join("sandboxes"))?.map(|entry| Ok(entry?.path())).collect()
    }
}

pub fn reference(name: &str) -> ObjectRef {
    ObjectRef { atespace: ATESPACE.into(), name: name.into() }
}

/// Removes the mounts and cgroups of a killed server.
pub async fn sweep(dir: &Path) -> Result<()> {
    if dir.exists() {
        let host = Host::open(dir)?;
        for (sandbox, _) in host.adopt().await? {
            sandbox.destroy().await;
        }
        host.close();
    }
    Ok(())
}

fn hibernal(dir: &Path) -> Result<Command> {
    let mut command = processes::command(std::env::current_exe()?);
    command.env("HIBERNAL_CONFIG", dir.join(config::FILE_NAME));
    Ok(command)
}
