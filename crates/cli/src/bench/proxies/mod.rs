//! The cases that put a gateway and nginx under the same loads.

pub mod egress;
pub mod ingress;
mod nginx;
mod wrk;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::process::Child;

use self::wrk::Load;
use super::http::Route;
use super::processes::cpu_time;
use super::report::{Comparison, NO_SLOWER, Sample, Unit};
use super::{Bench, Case};

/// Three routes to the same server.
struct Contest<'a> {
    case: Case,
    /// Ends the subject of each figure.
    setting: &'a str,
    /// For all but CPU time, which always has one.
    target: Option<f64>,
    hibernal: (&'a Route<'a>, &'a Child),
    nginx: (&'a Route<'a>, &'a Child),
    direct: &'a Route<'a>,
}

impl Contest<'_> {
    async fn run(&self, bench: &Bench, loads: &[Load]) -> Result<()> {
        for &load in loads {
            let (what, unit) = load.figure(bench);
            let mut figure = self.comparison(&what, unit, self.target);
            let cpu_figure = load.cpu_figure();
            let mut cpu =
                self.comparison(cpu_figure.unwrap_or_default(), Unit::Microseconds, Some(NO_SLOWER));
            for _ in 0..bench.samples(3) {
                let sides = [
                    (self.hibernal.0, &mut figure.hibernal, Some((self.hibernal.1, &mut cpu.hibernal))),
                    (self.nginx.0, &mut figure.baseline, Some((self.nginx.1, &mut cpu.baseline))),
                    (self.direct, &mut figure.direct, None),
                ];
                // wrk cannot run for under a second, so a tiny run saves time by loading all at once.
                let at_once = bench.size(1, sides.len());
                let turns = sides.map(|(route, samples, proxy)| sample(bench, load, route, samples, proxy));
                stream::iter(turns).buffered(at_once).try_collect::<()>().await?;
            }
            bench.report.add(figure)?;
            if cpu_figure.is_some() {
                bench.report.add(cpu)?;
            }
        }
        Ok(())
    }

    fn comparison(&self, what: &str, unit: Unit, target: Option<f64>) -> Comparison {
        Comparison::new(self.case, format!("{what}; {}", self.setting), unit, "nginx", target)
    }
}

/// Adds one to `samples`, and one of its CPU time per request to the proxy's.
async fn sample(
    bench: &Bench,
    load: Load,
    route: &Route<'_>,
    samples: &mut Vec<Sample>,
    proxy: Option<(&Child, &mut Vec<Sample>)>,
) -> Result<()> {
    let sample = bench.settle().await?;
    let cpu_before = proxy.as_ref().map(|(process, _)| cpu_time(process)).transpose()?;
    let totals = load.apply(bench, route).await?;
    if let Some(((process, cpu), before)) = proxy.zip(cpu_before) {
        let value = (cpu_time(process)? - before).as_secs_f64() * 1e6 / totals.requests;
        cpu.push(Sample { value, ..sample.clone() });
    }
    samples.push(Sample { value: load.value(&totals), ..sample });
    Ok(())
}
