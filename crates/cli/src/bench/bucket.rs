//! S3 on loopback: a private SeaweedFS with one bucket, which both sides use.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::process::Command;

use super::{Bench, machine, processes};

const URL: &str = "s3://bench";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Each of its parts also listens this far above its own port.
const GRPC_OFFSET: u16 = 10_000;
const FLAGS: &str = "server -dir=/tmp -ip=127.0.0.1 -master.peers=none -master.telemetry=false \
    -master.volumeSizeLimitMB=1024 -volume.max=1024 -s3 -s3.port.iceberg=0";

type Settings = [(&'static str, String); 5];

pub struct Bucket {
    pub store: Arc<dyn ObjectStore>,
    settings: Settings,
}

impl Bucket {
    /// It runs until [`super::Scratch::clear`].
    pub async fn start(bench: &Bench) -> Result<Self> {
        let [master, volume, filer, s3] = machine::free_ports(&[GRPC_OFFSET])?;
        let settings = [
            ("AWS_ACCESS_KEY_ID", "bench".into()),
            ("AWS_SECRET_ACCESS_KEY", (0..32).map(|_| fastrand::alphanumeric()).collect()),
            ("AWS_REGION", "us-east-1".into()),
            ("AWS_ENDPOINT", format!("http://127.0.0.1:{s3}")),
            ("AWS_ALLOW_HTTP", "true".into()),
        ];
        let mut client = AmazonS3Builder::new().with_url(URL);
        for (name, value) in &settings {
            client = client.with_config(name.to_lowercase().parse()?, value);
        }
        // A retry would hide in a sample.
        let store =
            Arc::new(client.with_retry(RetryConfig { max_retries: 0, ..Default::default() }).build()?);

        let dir = bench.scratch.bucket_dir();
        fs::create_dir(&dir)?;
        // It leaves sockets in /tmp, so its directory stands in for that.
        let mut weed = processes::command("unshare");
        weed.args(["--mount", "sh", "-c", r#"mount --bind "$0" /tmp && exec "$@""#]).arg(&dir);
        weed.arg(bench.weed()?).args(FLAGS.split_whitespace());
        for (part, port) in [("master", master), ("volume", volume), ("filer", filer), ("s3", s3)] {
            weed.arg(format!("-{part}.port={port}"));
        }
        let log = dir.join("log");
        let mut weed = processes::spawn(configure(&mut weed, &settings).stderr(File::create(&log)?), None)?;

        // The first write makes the bucket, and gives it volumes.
        let deadline = Instant::now() + START_TIMEOUT;
        while let Err(error) = store.put(&"first".into(), vec![0; 1 << 20].into()).await {
            ensure!(
                weed.try_wait()?.is_none() && Instant::now() < deadline,
                "SeaweedFS did not start ({error}): {}",
                fs::read_to_string(&log)?.lines().last().unwrap_or_default()
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(Self { store, settings })
    }

    /// Makes `hibernal up` keep its snapshots here.
    pub fn serve(&self, up: &mut Command) {
        configure(up, &self.settings).args(["--storage", &format!("{URL}/hibernal")]);
    }

    /// The size of the objects under a key or a URI. There must be some.
    pub async fn bytes_under(&self, prefix: &str) -> Result<u64> {
        let objects = self.store.list(Some(&prefix.trim_start_matches(URL).into()));
        let bytes = objects.try_fold(0, async |sum, object| Ok(sum + object.size)).await?;
        ensure!(bytes > 0, "the bucket has nothing under {prefix}");
        Ok(bytes)
    }
}

/// The user's own AWS settings could lead to a real bucket, so none is passed on.
fn configure<'a>(command: &'a mut Command, settings: &Settings) -> &'a mut Command {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_")) {
        command.env_remove(name);
    }
    command.envs(settings.clone())
}
