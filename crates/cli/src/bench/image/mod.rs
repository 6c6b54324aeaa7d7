//! The case `image`: `hibernal import image` into a fresh store, against `umoci unpack`.

mod layout;

use std::time::Instant;

use anyhow::Result;

use self::layout::Layout;
use super::report::{Comparison, Sample, Unit};
use super::server::Server;
use super::workload::umoci_unpack;
use super::{Bench, Case};

const TARGET: f64 = 2.0;

pub async fn measure(bench: &Bench) -> Result<()> {
    let (mebibytes, layers) = bench.size((1024, 32), (16, 4));
    let layout = Layout::generate(bench.scratch.root().join("layout"), mebibytes << 20, layers).await?;
    let subject = format!(
        "{mebibytes} MiB in {} files and {layers} layers, {} MiB as gzip",
        layout.file_count(),
        layout.stored_bytes()? >> 20
    );
    let mut comparison = Comparison::new(Case::Image, subject, Unit::Milliseconds, "umoci", Some(TARGET));
    let (store, bundle) = (bench.scratch.server_dir(), bench.scratch.baseline_dir());
    for _ in 0..bench.samples(2) {
        let server = Server::start(&bench.scratch).await?;
        comparison.hibernal.push(time(bench, server.import(&layout.dir)).await?);
        layout.check_unpacked(&store.join("images"))?;
        comparison.baseline.push(time(bench, umoci_unpack(&layout.dir, &bundle)).await?);
        layout.check_unpacked(&bundle)?;
        bench.scratch.clear().await?;
    }
    bench.report.add(comparison)
}

async fn time<T>(bench: &Bench, work: impl Future<Output = Result<T>>) -> Result<Sample> {
    let sample = bench.settle().await?;
    let started = Instant::now();
    work.await?;
    Ok(Sample { value: started.elapsed().as_secs_f64() * 1e3, ..sample })
}
