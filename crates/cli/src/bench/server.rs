//! A private `hibernal up` with default settings, used through its API and gateway.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use hibernal_api::ate::{Actor, ActorStatus, DurabilityMode, ObjectRef, SuspendOptions, Tier, Wake};
use hibernal_kernel::namespace::on_scratch_thread;
use hibernal_sandbox::Host;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use super::bucket::Bucket;
use super::http::Route;
use super::machine;
use super::processes::{self, output};
use super::scratch::{self, Scratch};
use super::workload::{PORT, PROBE_PATH, Workload};
use crate::client::Connection;
use crate::client::config::{self, ClientConfig};

pub const ATESPACE: &str = "bench";
pub const TEMPLATE: &str = "workload";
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
    pub async fn start(scratch: &Scratch, bucket: Option<&Bucket>) -> Result<Self> {
        Self::start_with(scratch, |up| {
            if let Some(bucket) = bucket {
                bucket.serve(up);
            }
        })
        .await
    }

    /// `configure` adds to the command line of `hibernal up`.
    pub async fn start_with(scratch: &Scratch, configure: impl FnOnce(&mut Command)) -> Result<Self> {
        let dir = scratch.server_dir();
        let mut up = hibernal(&dir)?;
        up.args(["up", "--api-addr=127.0.0.1:0", "--gateway-addr=127.0.0.1:0", "--data-dir"]).arg(&dir);
        configure(&mut up);
        Self::serve(scratch, up).await
    }

    /// One replica of a control plane instead, whose workers are simulated, and which has no gateway.
    pub async fn start_simulated(scratch: &Scratch, database: &str) -> Result<Self> {
        let (dir, credentials) = (scratch.server_dir(), scratch.server_dir().join("credentials"));
        output(hibernal(&dir)?.arg("init").arg(&credentials), None).await?;
        let mut control = hibernal(&dir)?;
        control.args(["simulated-control", "--api-addr=127.0.0.1:0", "--gateway-url=https://127.0.0.1:0"]);
        // Nothing is ever put there. The length of its URIs counts.
        control.args(["--storage=file:///mnt/hibernal/snapshots", "--database", database]);
        control.arg("--credentials-dir").arg(credentials).arg("--data-dir").arg(&dir);
        Self::serve(scratch, control).await
    }

    async fn serve(scratch: &Scratch, mut command: Command) -> Result<Self> {
        let dir = scratch.server_dir();
        let mut process = processes::spawn(command.stderr(File::create(scratch.server_log())?), None)?;
        let deadline = Instant::now() + START_TIMEOUT;
        let config = loop {
            if let Ok(config) = ClientConfig::load(&dir.join(config::FILE_NAME)) {
                break config;
            }
            ensure!(process.try_wait()?.is_none() && Instant::now() < deadline, "the server did not start");
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        let api = Connection::open(&config).await?;
        let gateway =
            api.gateway().await?.authority().context("the gateway has no address")?.as_str().parse()?;
        Ok(Self { api, process, dir, gateway })
    }

    /// Only for one that has no bucket.
    pub async fn restart(&mut self, scratch: &Scratch) -> Result<()> {
        processes::terminate(&mut self.process).await.context("cannot stop the server")?;
        // Or it might be read before the next server has removed it.
        let _ = fs::remove_file(self.dir.join(config::FILE_NAME));
        *self = Self::start(scratch, None).await?;
        Ok(())
    }

    /// This program, set to use this server.
    pub fn client(&self) -> Result<Command> {
        hibernal(&self.dir)
    }

    /// Returns the image's reference.
    pub async fn import(&self, layout: &Path) -> Result<String> {
        let printed = output(self.client()?.args(["import", "image"]).arg(layout), None).await?;
        Ok(printed.trim().to_owned())
    }

    /// Makes the template of every later actor, and waits for its golden snapshot.
    pub async fn deploy(&self, workload: Workload, layout: &Path) -> Result<()> {
        let name_file = json!({"field": "ACTOR_METADATA_FIELD_NAME", "path": "name"});
        self.create_template(json!({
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
        }))
        .await
    }

    /// The same for actors in which only the guest runs. Returns the image's reference.
    pub async fn deploy_guest(&self, layout: &Path) -> Result<String> {
        let image = self.import(layout).await?;
        let container = json!({"name": "main", "image": image, "guestOnly": true});
        self.create_template(json!({"containers": [container]})).await.map(|()| image)
    }

    pub async fn create_template(&self, mut template: Value) -> Result<()> {
        template["metadata"] = json!({"atespace": ATESPACE, "name": TEMPLATE});
        template["resources"] = json!({"limits": {"cpuMillicores": 2000, "memoryBytes": "2Gi"}});
        let manifest = self.dir.with_extension("json");
        fs::write(&manifest, template.to_string())?;
        self.api.create_atespace(&ATESPACE.parse()?).await?;
        let mut create = self.client()?;
        output(create.args(["create", "actor-template", "--wait", "-f"]).arg(manifest), None).await.map(drop)
    }

    pub async fn create_actor(&self, name: &str) -> Result<()> {
        self.api.create_actor(&reference(name), reference(TEMPLATE)).await.map(drop)
    }

    pub async fn delete_actors(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let deletions = names.iter().map(async |name| self.api.delete_actor(&reference(name.as_ref())).await);
        try_join_all(deletions).await.map(drop)
    }

    /// Returns once the snapshot is in storage.
    pub async fn suspend(&self, actor: &str) -> Result<Actor> {
        let options = SuspendOptions { mode: DurabilityMode::Synchronous.into(), ..Default::default() };
        self.api.suspend(&reference(actor), options).await
    }

    pub async fn evict(&self, actor: &str, tier: Tier) -> Result<()> {
        self.api.demote(&reference(actor), tier).await.map(drop)
    }

    /// Takes a running actor down to `tier`. It is resident only for as long as the node has room.
    pub async fn put_away(&self, actor: &str, tier: Tier) -> Result<()> {
        if tier != Tier::Frozen {
            self.suspend(actor).await?;
        }
        if tier != Tier::Resident {
            self.evict(actor, tier).await?;
        }
        Ok(())
    }

    pub fn route(&self, actor: &str) -> Route<'static> {
        let headers = vec![
            ("hibernal-token", self.api.token().unwrap_or_default().to_owned()),
            ("ate-target-actor", format!("{ATESPACE}/{actor}")),
        ];
        Route { network: None, address: self.gateway, headers, tls: None }
    }

    pub async fn status(&self, actor: &str) -> Result<ActorStatus> {
        Ok(self.api.actor(&reference(actor)).await?.status.unwrap_or_default())
    }

    pub async fn last_wake(&self, actor: &str) -> Result<Wake> {
        let wake = self.status(actor).await?.last_wake;
        wake.with_context(|| format!("actor {actor} replied, but has no wake on record"))
    }

    /// The size of the actor's own objects in the storage directory.
    pub async fn stored_bytes(&self, actor: &str) -> Result<u64> {
        let uid = self.api.actor(&reference(actor)).await?.metadata.context("the actor has no uid")?.uid;
        scratch::bytes_in(&self.storage().join("actors").join(uid))
    }

    pub fn golden_bytes(&self) -> Result<u64> {
        scratch::bytes_in(&self.storage().join("tags"))
    }

    /// The memory of the sandboxes in which no actor runs: spares, prepared ones and resident copies.
    pub fn pool_bytes(&self) -> Result<u64> {
        Ok(self.sandboxes(false)?.iter().filter_map(|dir| memory_bytes(dir)).sum())
    }

    /// The memory of the running and frozen actors.
    pub fn actor_bytes(&self) -> Result<u64> {
        Ok(self.sandboxes(true)?.iter().filter_map(|dir| memory_bytes(dir)).sum())
    }

    pub fn prepared_count(&self) -> Result<usize> {
        Ok(self.sandboxes(false)?.iter().filter(|dir| is_prepared(dir)).count())
    }

    /// The namespace from which the gateway connects to the only running actor.
    pub fn outer_network(&self) -> Result<File> {
        let sandbox = self.sandboxes(true)?.pop().context("no actor is running")?;
        let mounts = File::open(sandbox.join("mounts.ns"))?;
        let network = on_scratch_thread(|thread| {
            thread.enter_mounts(mounts.as_fd())?;
            File::open(sandbox.join("outer.ns"))
        });
        network.context("cannot open the actor's network")
    }

    fn sandboxes(&self, with_actor: bool) -> Result<Vec<PathBuf>> {
        let all = fs::read_dir(self.dir.join("sandboxes"))?.flatten().map(|entry| entry.path());
        Ok(all.filter(|dir| dir.join("note").exists() == with_actor).collect())
    }

    fn storage(&self) -> PathBuf {
        self.dir.join("storage/atespaces").join(ATESPACE)
    }
}

fn memory_bytes(sandbox: &Path) -> Option<u64> {
    machine::cgroup_memory(fs::read_to_string(sandbox.join("pid")).ok()?.trim())
}

/// The server has finished making it, and by `runsc`'s state file nothing has been restored into it.
fn is_prepared(sandbox: &Path) -> bool {
    let files =
        scratch::file_sizes(&sandbox.join("runsc")).unwrap_or_default().into_iter().map(|(path, _)| path);
    let mut states = files.filter(|path| path.extension().is_some_and(|it| it == "state"));
    let state = states.find_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
    sandbox.join("sandbox.json").exists() && state.is_some_and(|state| state["status"] == "created")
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
