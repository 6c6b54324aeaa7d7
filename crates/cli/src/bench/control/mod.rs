//! The case `control`: activations through one replica on PostgreSQL, whose workers are simulated.
//!
//! An activation is ResumeActor and then SuspendActor, with the upload and the collection that follow.

mod postgres;
mod seed;
mod workers;

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use hibernal_api::ate::ActorState;
use serde_json::json;

use self::postgres::Postgres;
use self::seed::{FIRST_NUMBER, Model};
pub use self::workers::run_replica;
use super::processes::{self, cpu_time, family_cpu_time};
use super::report::{Comparison, Reading, Sample, Unit};
use super::server::{ATESPACE, Server, reference};
use super::{Bench, Case, machine};
use crate::client::output::note;

const CLIENTS: u32 = 48;
/// As many as a replica has.
const PGBENCH_CLIENTS: u32 = 20;
/// As the store sets them.
const PLANNING: &str = "-c plan_cache_mode=force_generic_plan -c jit=off -c enable_seqscan=off \
    -c enable_bitmapscan=off -c enable_hashjoin=off -c enable_mergejoin=off";
const SHARE_OF_PGBENCH: f64 = 0.5;
const SLOWDOWN_LIMIT_PERCENT: f64 = 20.0;
/// A prime, so that a client comes to each of its actors in turn, and neighbours come far apart.
const STRIDE: u64 = 1_000_003;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub async fn measure(bench: &Bench) -> Result<()> {
    let few = bench.size(1000, 200);
    let many = bench.args.actors.unwrap_or(bench.size(1_000_000, 400)).max(few + 1);
    let rig = Rig::start(bench).await?;
    let model = rig.make_model().await?;

    let empty_bytes = rig.stored_bytes().await?;
    model.multiply(&rig.postgres, 0..few).await?;
    let rate_with_few = rig.compare(few).await?;
    note(format_args!("control: storing {many} actors"));
    model.multiply(&rig.postgres, few..many).await?;
    let bytes = (rig.stored_bytes().await? - empty_bytes) / f64::from(many);
    rig.report(many, "tables and indexes for each", bytes, "bytes", None)?;
    let slowdown = 100.0 * (1.0 - rig.compare(many).await? / rate_with_few);
    rig.report(many, &format!("slower than with {few}"), slowdown, "%", Some(SLOWDOWN_LIMIT_PERCENT))?;
    bench.scratch.clear().await
}

struct Rig<'a> {
    bench: &'a Bench,
    postgres: Postgres,
    server: Server,
    /// Of each sample.
    duration: Duration,
}

/// What has been spent, in the units of [`Rig::COSTS`].
type Costs = [f64; 3];

impl<'a> Rig<'a> {
    const COSTS: [(&'static str, &'static str); 3] = [
        ("WAL for each activation", "KiB"),
        ("control's CPU for each activation", "µs"),
        ("PostgreSQL's CPU for each activation", "µs"),
    ];

    async fn start(bench: &'a Bench) -> Result<Self> {
        let postgres = Postgres::start(bench).await?;
        let server = Server::start_simulated(&bench.scratch, &postgres.url()).await?;
        Ok(Self { bench, postgres, server, duration: Duration::from_secs(bench.size(10, 1)) })
    }

    async fn make_model(&self) -> Result<Model> {
        let image = format!("simulated.invalid/image@sha256:{}", "0".repeat(64));
        let container = json!({"name": "main", "image": image, "guestOnly": true});
        self.server.create_template(json!({"containers": [container]})).await?;
        // Of the same length as the others' names.
        let name = seed::name(0).replace("actor", "model");
        self.server.create_actor(&name).await?;
        self.activate(&name).await?;
        self.drain().await?;
        Model::read(&self.postgres, &name).await
    }

    /// Returns Hibernal's mean rate.
    async fn compare(&self, actors: u32) -> Result<f64> {
        let subject = format!("{actors} actors stored, {} simulated workers", workers::WORKERS);
        let target = Some(SHARE_OF_PGBENCH);
        let mut rates =
            Comparison::new(Case::Control, subject, Unit::ActivationsPerSecond, "pgbench", target);
        // Opens the connections, and has them prepare their statements.
        self.activate_many(actors, self.duration / 5).await?;
        let (mut spent, mut activations, mut seconds) = (Costs::default(), 0.0, 0.0);
        for _ in 0..self.bench.samples(3) {
            let (sample, before, started) = (self.bench.settle().await?, self.costs().await?, Instant::now());
            let count = self.activate_many(actors, self.duration).await?;
            let (took, after) = (started.elapsed().as_secs_f64(), self.costs().await?);
            (0..spent.len()).for_each(|cost| spent[cost] += after[cost] - before[cost]);
            (activations, seconds) = (activations + count, seconds + took);
            rates.hibernal.push(Sample { value: count / took, ..sample });

            let sample = self.bench.settle().await?;
            rates.baseline.push(Sample { value: self.run_pgbench(actors).await?, ..sample });
        }
        self.bench.report.add(rates)?;
        for ((what, unit), spent) in Self::COSTS.into_iter().zip(spent) {
            self.report(actors, what, spent / activations, unit, None)?;
        }
        Ok(activations / seconds)
    }

    /// Of actors with even numbers. Returns how many, once all that they left in the background is done.
    async fn activate_many(&self, actors: u32, duration: Duration) -> Result<f64> {
        let (end, each) = (Instant::now() + duration, u64::from(actors / 2 / CLIENTS));
        let client = async |client: u32| {
            let (mut place, mut count) = (fastrand::u64(..each), 0.0);
            while Instant::now() < end {
                place = (place + STRIDE) % each;
                self.activate(&seed::name(2 * (client + CLIENTS * place as u32))).await?;
                count += 1.0;
            }
            anyhow::Ok(count)
        };
        let counts = try_join_all((0..CLIENTS).map(client)).await?;
        self.drain().await.map(|()| counts.into_iter().sum())
    }

    async fn activate(&self, name: &str) -> Result<()> {
        let (api, actor) = (&self.server.api, reference(name));
        let resumed = api.resume(&actor).await?.status.unwrap_or_default();
        let suspended = api.suspend(&actor, Default::default()).await?.status.unwrap_or_default();
        ensure!(
            (resumed.state(), suspended.state()) == (ActorState::Running, ActorState::Suspended)
                && suspended.last_assigned_generation > resumed.last_assigned_generation,
            "actor {name} was not resumed and then saved"
        );
        Ok(())
    }

    async fn drain(&self) -> Result<()> {
        let is_left = "SELECT (SELECT MIN(uploading) FROM actors) IS NOT NULL OR (SELECT MIN(uri) FROM garbage) IS NOT NULL";
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        while self.postgres.query(is_left).await? == "t" {
            ensure!(Instant::now() < deadline, "uploads or garbage are left");
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn run_pgbench(&self, actors: u32) -> Result<f64> {
        let script = self.bench.scratch.root().join("activation.sql");
        fs::write(&script, include_str!("activation.sql"))?;
        let golden = self.postgres.query("SELECT uid FROM snapshots WHERE template_uid IS NULL").await?;
        let manifest = format!("SELECT MIN(uri) FROM objects WHERE snapshot_uid = '{golden}'");
        let manifest = self.postgres.query(&manifest).await?;
        let atespace_uri = manifest.rsplit_once("/tags/").context("the template has no golden snapshot")?.0;
        let mut pgbench = self.postgres.client("pgbench");
        pgbench.env("PGOPTIONS", PLANNING).args(["--no-vacuum", "--protocol=prepared", "--file"]).arg(script);
        pgbench.args([
            format!("--time={}", self.duration.as_secs()),
            format!("--client={PGBENCH_CLIENTS}"),
            format!("--jobs={}", machine::cores().min(PGBENCH_CLIENTS as usize)),
            format!("--define=clients={PGBENCH_CLIENTS}"),
            format!("--define=each={}", actors / 2 / PGBENCH_CLIENTS),
            format!("--define=first={FIRST_NUMBER}"),
            format!("--define=atespace={ATESPACE}"),
            format!("--define=actors={atespace_uri}/actors/"),
            format!("--define=golden_uri={atespace_uri}/tags/{golden}"),
            format!("--define=bytes={}", workers::OBJECT_BYTES),
        ]);
        let printed = processes::output(&mut pgbench, None).await?;
        let rate =
            printed.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        rate.with_context(|| format!("pgbench printed no rate: {printed}"))
    }

    async fn costs(&self) -> Result<Costs> {
        let wal = self.postgres.number("SELECT pg_current_wal_insert_lsn() - '0/0'").await?;
        let (control, postgres) = (cpu_time(&self.server.process)?, family_cpu_time(&self.postgres.process)?);
        Ok([wal / 1024.0, control.as_micros() as f64, postgres.as_micros() as f64])
    }

    /// Without the journal, whose size has a bound.
    async fn stored_bytes(&self) -> Result<f64> {
        let text = "SELECT SUM(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname NOT LIKE '%changes'";
        self.postgres.number(text).await
    }

    fn report(
        &self,
        actors: u32,
        what: &str,
        value: f64,
        unit: &'static str,
        limit: Option<f64>,
    ) -> Result<()> {
        let subject = format!("{actors} actors stored, {what}");
        self.bench.report.add_reading(Reading::new(Case::Control, subject, value, unit, limit))
    }
}
