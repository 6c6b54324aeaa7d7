//! The case `exec`: run `true` and get its status, against `runsc exec`.

use anyhow::Result;

use super::{ACTOR, Sides, expect, status};
use crate::bench::Case;
use crate::bench::report::{Comparison, Unit};
use crate::bench::server::ATESPACE;

const TARGET: f64 = 5.0;

pub async fn measure(sides: &Sides<'_>) -> Result<()> {
    let bench = sides.bench;
    let verb = async |argv: &[&str]| {
        status(sides.server.client()?.args(["exec", ACTOR, "-a", ATESPACE, "--"]).args(argv)).await
    };
    // Each way does pass a status on, and has run the program once before it is timed.
    for (argv, wanted) in [(&["sh", "-c", "exit 7"][..], 7), (&["true"], 0)] {
        expect(wanted, sides.call(argv)).await?;
        expect(wanted, verb(argv)).await?;
        expect(wanted, sides.runsc_exec(argv)).await?;
    }

    let comparison = |subject: &str, target| {
        Comparison::new(Case::Exec, subject.into(), Unit::Milliseconds, "runsc", target)
    };
    let mut call = comparison("`true`, by Exec on an open connection", Some(TARGET));
    let mut process = comparison("`true`, by a whole `hibernal exec` process", None);
    for _ in 0..bench.samples(30) {
        call.hibernal.push(bench.settle().await?.time(expect(0, sides.call(&["true"]))).await?);
        process.hibernal.push(bench.settle().await?.time(expect(0, verb(&["true"]))).await?);
        call.baseline.push(bench.settle().await?.time(expect(0, sides.runsc_exec(&["true"]))).await?);
    }
    process.baseline.clone_from(&call.baseline);
    bench.report.add(call)?;
    bench.report.add(process)
}
