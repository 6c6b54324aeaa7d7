//! `hibernal bench`: measures Hibernal and a baseline in turn. docs/performance.md gives the method.

mod http;
mod image;
mod ingress;
mod machine;
mod processes;
mod report;
mod scratch;
mod server;
mod starts;
mod stock;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use self::report::{Report, Sample};
use self::scratch::Scratch;
use self::workload::Workload;
use crate::client::Output;
use crate::client::output::{explain, note};

#[derive(clap::Args)]
pub struct BenchArgs {
    /// What to measure [default: everything]
    #[arg(value_enum, value_name = "CASE")]
    cases: Vec<Case>,
    /// What runs in the actors of new, burst and wake-local [default: each in turn]
    #[arg(long = "workload", value_enum, value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<Workload>,
    /// The directory of OCI layouts that scripts/images makes
    #[arg(long, value_name = "DIR", default_value = "/var/cache/hibernal/images")]
    images: PathBuf,
    /// Where to keep temporary data; on a disk, or syncs cost nothing
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    /// Samples on each side [default: 1 to 10, by case]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    samples: Option<u16>,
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
    /// A request to an actor suspended on this machine's disk
    WakeLocal,
    /// Importing and unpacking an image of many layers
    Image,
    /// Requests and bulk data through the gateway
    Ingress,
}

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

struct Bench {
    args: BenchArgs,
    scratch: Scratch,
    report: Report,
}

impl Bench {
    async fn measure(&self) -> Result<()> {
        let starts = [Case::New, Case::Burst, Case::WakeLocal].into_iter().any(|case| self.wants(case));
        let workloads = if starts { self.workloads() } else { &[] };
        for workload in workloads.iter().chain(self.wants(Case::Ingress).then_some(&Workload::Static)) {
            workload.layout(&self.args.images)?;
        }
        for &workload in workloads {
            starts::measure(self, workload).await?;
        }
        if self.wants(Case::Image) {
            image::measure(self).await?;
        }
        if self.wants(Case::Ingress) {
            ingress::measure(self).await?;
        }
        Ok(())
    }

    fn wants(&self, case: Case) -> bool {
        self.args.cases.is_empty() || self.args.cases.contains(&case)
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
