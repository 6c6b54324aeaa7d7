//! The case `image`: `hibernal import image` into a fresh store, against `umoci unpack`.

mod layout;

use anyhow::Result;

use self::layout::Layout;
use super::report::{Comparison, Unit};
use super::server::Server;
use super::workload::umoci_unpack;
use super::{Bench, Case, scratch};

const TARGET: f64 = 2.0;

pub async fn measure(bench: &Bench) -> Result<()> {
    let (mebibytes, layers) = bench.size((1024, 32), (16, 4));
    let layout = Layout::generate(bench.scratch.root().join("layout"), mebibytes << 20, layers).await?;
    let subject = format!(
        "{mebibytes} MiB in {} files and {layers} layers, {} MiB as gzip",
        layout.file_count(),
        scratch::bytes_in(&layout.dir)? >> 20
    );
    let mut comparison = Comparison::new(Case::Image, subject, Unit::Milliseconds, "umoci", Some(TARGET));
    let (store, bundle) = (bench.scratch.server_dir(), bench.scratch.baseline_dir());
    for _ in 0..bench.samples(2) {
        let server = Server::start(&bench.scratch, None).await?;
        comparison.hibernal.push(bench.settle().await?.time(server.import(&layout.dir)).await?);
        layout.check_unpacked(&store.join("images"))?;
        comparison.baseline.push(bench.settle().await?.time(umoci_unpack(&layout.dir, &bundle)).await?);
        layout.check_unpacked(&bundle)?;
        bench.scratch.clear().await?;
    }
    bench.report.add(comparison)
}
