//! `hibernal bench`: measures Hibernal and a baseline in turn. docs/performance.md gives the method.

mod archive;
mod bucket;
mod control;
mod density;
mod fork;
mod http;
mod image;
mod machine;
mod population;
mod processes;
mod proxies;
mod report;
mod scratch;
mod server;
mod starts;
mod stock;
mod stored;
mod suspend;
mod trial;
mod verbs;
mod wakes;
mod workload;
mod workspace;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use self::bucket::Bucket;
pub use self::control::run_replica;
use self::report::{Report, Sample};
use self::scratch::Scratch;
use self::trial::Trial;
use self::workload::Workload;
use crate::client::Output;
use crate::client::output::{explain, note};

#[derive(clap::Args)]
pub struct BenchArgs {
    /// What to measure [default: everything but density]
    #[arg(value_enum, value_name = "CASE")]
    cases: Vec<Case>,
    /// What runs in the actors of new, burst, fork, suspend and the wakes [default: each in turn]
    #[arg(long = "workload", value_enum, value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<Workload>,
    /// The directory of OCI layouts that scripts/images makes
    #[arg(long, value_name = "DIR", default_value = "/var/cache/hibernal/images")]
    images: PathBuf,
    /// Where to keep temporary data; on a disk, or syncs cost nothing
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    /// Samples on each side [default: 1 to 30, by case]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    samples: Option<u16>,
    /// How many suspended actors density and control make [default: 10000 and 1000000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    actors: Option<u32>,
    /// SeaweedFS's program, which is the S3 of suspend and wake-remote
    #[arg(long, value_name = "PATH", env = "WEED")]
    weed: Option<PathBuf>,
    /// The directory of PostgreSQL's programs, for control
    #[arg(long, value_name = "DIR", env = "POSTGRES_BIN")]
    postgres: Option<PathBuf>,
    /// Run each case once and small, only to see that it works
    #[arg(long)]
    tiny: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Case {
    /// From creating an actor to its first reply
    New,
    /// Many new actors at once, until all reply
    Burst,
    /// A request to a frozen actor
    WakeFrozen,
    /// A request to a suspended actor that is still in memory
    WakeResident,
    /// A request to an actor suspended on this machine's disk
    WakeLocal,
    /// A request to an actor that is only in S3
    WakeRemote,
    /// A synchronous suspend to S3, second and later
    Suspend,
    /// The bytes stored for an actor after 50 requests
    Stored,
    /// Many clones of a running actor, until all reply
    Fork,
    /// Importing and unpacking an image of many layers
    Image,
    /// Requests and bulk data through the gateway
    Ingress,
    /// The same from an actor to a TLS origin: passed through, and with a secret injected
    Egress,
    /// Running `true` in an actor, and getting its status
    Exec,
    /// Copying a large file, and many small ones, in and out
    Files,
    /// Each everyday verb as a whole process, and MCP tools, against the bare call
    Verbs,
    /// Activations through one control replica on PostgreSQL, with simulated workers
    Control,
    /// Very many idle actors, and what the server then costs; takes most of an hour
    Density,
}

/// These share a server for each workload, with its snapshots in a directory. The last three come last
/// because they leave the pools fuller.
const DIRECTORY_CASES: [Case; 7] =
    [Case::New, Case::WakeFrozen, Case::WakeResident, Case::WakeLocal, Case::Burst, Case::Stored, Case::Fork];
/// These share one with its snapshots in S3.
const BUCKET_CASES: [Case; 2] = [Case::Suspend, Case::WakeRemote];

pub fn run(args: BenchArgs, output: Output) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "sandboxes need root; run this with sudo, or use scripts/bench"
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let interruption = interruption()?;
        processes::adopt_orphans()?;
        let bench = Bench { scratch: Scratch::create(&args.scratch)?, report: Report::new(output), args };
        let measured = tokio::select! {
            measured = bench.measure() => measured.inspect_err(|_| bench.scratch.show_server_log()),
            () = interruption => Err(anyhow!("interrupted")),
        };
        if let Err(error) = bench.scratch.remove().await {
            note(format_args!("warning: {}", explain(&error)));
        }
        measured.and_then(|()| bench.report.finish())
    })
}

/// The handlers stay installed, so a second signal cannot cut the clean-up short.
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

fn tier_name(tier: impl Debug) -> String {
    format!("{tier:?}").to_lowercase()
}

struct Bench {
    args: BenchArgs,
    scratch: Scratch,
    report: Report,
}

impl Bench {
    async fn measure(&self) -> Result<()> {
        self.check_inputs()?;
        for &workload in Workload::value_variants() {
            if self.runs_any(&DIRECTORY_CASES, workload) {
                self.measure_with_directory(workload).await?;
                self.scratch.clear().await?;
            }
            if self.runs_any(&BUCKET_CASES, workload) {
                self.measure_with_bucket(workload).await?;
                self.scratch.clear().await?;
            }
        }
        if self.wants(Case::Image) {
            image::measure(self).await?;
        }
        if self.wants(Case::Ingress) {
            proxies::ingress::measure(self).await?;
        }
        if self.wants(Case::Egress) {
            proxies::egress::measure(self).await?;
        }
        if self.wants(Case::Exec) || self.wants(Case::Files) {
            workspace::measure(self).await?;
        }
        if self.wants(Case::Verbs) {
            verbs::measure(self).await?;
        }
        if self.wants(Case::Control) {
            control::measure(self).await?;
        }
        if self.wants(Case::Density) {
            density::measure(self).await?;
        }
        Ok(())
    }

    async fn measure_with_directory(&self, workload: Workload) -> Result<()> {
        let mut trial = Trial::start(self, workload, None).await?;
        for case in DIRECTORY_CASES.into_iter().filter(|case| self.runs(*case, workload)) {
            match case {
                Case::New => starts::new(&trial).await?,
                Case::WakeFrozen => wakes::frozen(&trial).await?,
                Case::WakeResident => wakes::resident(&trial).await?,
                Case::WakeLocal => wakes::local(&trial).await?,
                Case::Burst => starts::burst(&mut trial).await?,
                Case::Stored => stored::measure(&trial).await?,
                Case::Fork => fork::measure(&mut trial).await?,
                other => unreachable!("{other} has a server of its own"),
            }
        }
        Ok(())
    }

    async fn measure_with_bucket(&self, workload: Workload) -> Result<()> {
        let bucket = Bucket::start(self).await?;
        let trial = Trial::start(self, workload, Some(&bucket)).await?;
        if self.wants(Case::Suspend) {
            suspend::measure(&trial, &bucket).await?;
        }
        if self.wants(Case::WakeRemote) {
            wakes::remote(&trial, &bucket).await?;
        }
        Ok(())
    }

    /// So that a long run does not fail near its end.
    fn check_inputs(&self) -> Result<()> {
        for &workload in Workload::value_variants() {
            if self.runs_any(Case::value_variants(), workload) {
                workload.layout(&self.args.images)?;
            }
        }
        if BUCKET_CASES.into_iter().any(|case| self.wants(case)) {
            self.weed()?;
        }
        if self.wants(Case::Control) {
            self.postgres_programs()?;
        }
        Ok(())
    }

    fn weed(&self) -> Result<&Path> {
        let weed = self.args.weed.as_deref().filter(|weed| weed.is_file());
        weed.context("suspend and wake-remote need SeaweedFS; give the path of `weed` with --weed, or use scripts/bench")
    }

    fn postgres_programs(&self) -> Result<&Path> {
        let dir = self.args.postgres.as_deref().filter(|dir| dir.join("pgbench").is_file());
        dir.context("control needs PostgreSQL; give the directory of its initdb and pgbench with --postgres, or use scripts/bench")
    }

    fn wants(&self, case: Case) -> bool {
        match self.args.cases.as_slice() {
            [] => case != Case::Density || self.args.tiny,
            named => named.contains(&case),
        }
    }

    fn runs(&self, case: Case, workload: Workload) -> bool {
        let workloads: &[Workload] = match case {
            Case::Image | Case::Control => &[],
            Case::Ingress | Case::Egress => &[Workload::Static],
            Case::Stored | Case::Density => &[Workload::Python],
            Case::Exec | Case::Files => &[workspace::WORKLOAD],
            Case::Verbs => &[verbs::WORKLOAD],
            _ => self.workloads(),
        };
        self.wants(case) && workloads.contains(&workload)
    }

    fn runs_any(&self, cases: &[Case], workload: Workload) -> bool {
        cases.iter().any(|case| self.runs(*case, workload))
    }

    fn workloads(&self) -> &[Workload] {
        match self.args.workloads.as_slice() {
            [] => self.size(Workload::value_variants(), &[Workload::Python]),
            chosen => chosen,
        }
    }

    fn size<T>(&self, full: T, tiny: T) -> T {
        if self.args.tiny { tiny } else { full }
    }

    fn samples(&self, default: u16) -> u16 {
        self.args.samples.unwrap_or(self.size(default, 1))
    }

    /// Paces both sides alike. Returns a sample that still needs its value.
    async fn settle(&self) -> Result<Sample> {
        processes::reap_orphans()?;
        let patience = self.size(Duration::from_secs(5), Duration::from_millis(200));
        Ok(Sample { idle: machine::settle(self.scratch.root(), patience).await?, ..Sample::default() })
    }
}
