//! The case `ingress`: the gateway against nginx, before the same backend.

mod nginx;
mod wrk;

use anyhow::Result;
use hibernal_sandbox::network::ACTOR_ADDRESS;
use tokio::process::Child;

use self::wrk::Load;
use super::http::Route;
use super::processes::cpu_time;
use super::report::{Comparison, NO_SLOWER, Sample, Unit};
use super::server::{Server, reference};
use super::stock::ip;
use super::workload::{PORT, Workload, umoci_unpack};
use super::{Bench, Case};

const ACTOR: &str = "backend";
const BUSY: Load = Load { path: "/", connections: 64 };
const SINGLE: Load = Load { path: "/", connections: 1 };
const BULK: Load = Load { path: "/bulk", connections: 4 };

#[derive(Clone, Copy, PartialEq)]
enum Backend {
    /// nginx on the host's kernel, at the actor's address. It is far faster than either proxy.
    Host,
    /// nginx in the actor. gVisor's network is the bottleneck, so only the proxy's CPU time has a target.
    Actor,
}

pub async fn measure(bench: &Bench) -> Result<()> {
    for &backend in bench.size(&[Backend::Host, Backend::Actor][..], &[Backend::Host]) {
        compare(bench, backend).await?;
        bench.scratch.clear().await?;
    }
    Ok(())
}

async fn compare(bench: &Bench, backend: Backend) -> Result<()> {
    let layout = Workload::Static.layout(&bench.args.images)?;
    let server = Server::start(&bench.scratch, None).await?;
    server.deploy(Workload::Static, &layout).await?;
    server.create_actor(ACTOR).await?;
    server.api.resume(&reference(ACTOR)).await?;
    let network = server.outer_network()?;

    umoci_unpack(&layout, &bench.scratch.baseline_dir()).await?;
    let root = bench.scratch.baseline_dir().join("rootfs");
    if backend == Backend::Host {
        // The gateway's connections now end in the namespace that they start from.
        ip(&network, &format!("address add {ACTOR_ADDRESS}/32 dev lo")).await?;
        nginx::start_backend(&root, &network)?;
    }
    let proxy = nginx::start_proxy(&root, &network)?;

    let gateway = server.route(ACTOR);
    let beside_actor = |address| Route { network: Some(&network), address, headers: gateway.headers.clone() };
    let (direct, proxied) = (beside_actor((ACTOR_ADDRESS, PORT).into()), beside_actor(nginx::PROXY_ADDRESS));
    for route in [&direct, &proxied, &gateway] {
        Workload::Static.check(&route.get("/").await?, 1, None)?;
    }

    let (place, target) = match backend {
        Backend::Host => ("on the host", Some(NO_SLOWER)),
        Backend::Actor => ("in the actor, the bottleneck", None),
    };
    let comparison = |what: &str, unit, target| {
        Comparison::new(Case::Ingress, format!("{what}; backend {place}"), unit, "nginx", target)
    };
    let mut rate =
        comparison(&format!("rate at {} connections", BUSY.connections), Unit::RequestsPerSecond, target);
    let mut cpu = comparison("proxy CPU per request", Unit::Microseconds, Some(NO_SLOWER));
    let mut latency = comparison("latency at one connection", Unit::Microseconds, target);
    let mut bulk = comparison("bulk download", Unit::MebibytesPerSecond, target);
    for _ in 0..bench.samples(3) {
        type Side = fn(&mut Comparison) -> &mut Vec<Sample>;
        let sides: [(Side, &Route, Option<&Child>); 3] = [
            (|comparison| &mut comparison.hibernal, &gateway, Some(&server.process)),
            (|comparison| &mut comparison.baseline, &proxied, Some(&proxy)),
            (|comparison| &mut comparison.direct, &direct, None),
        ];
        for (side, route, proxy) in sides {
            let sample = bench.settle().await?;
            let cpu_before = proxy.map(cpu_time).transpose()?;
            let totals = BUSY.apply(route, bench.scratch.root()).await?;
            if let Some((proxy, before)) = proxy.zip(cpu_before) {
                let value = (cpu_time(proxy)? - before).as_secs_f64() * 1e6 / totals.requests;
                side(&mut cpu).push(Sample { value, ..sample.clone() });
            }
            side(&mut rate).push(Sample { value: totals.requests / totals.seconds, ..sample });

            let sample = bench.settle().await?;
            let totals = SINGLE.apply(route, bench.scratch.root()).await?;
            side(&mut latency).push(Sample { value: totals.median_micros, ..sample });

            let sample = bench.settle().await?;
            let totals = BULK.apply(route, bench.scratch.root()).await?;
            side(&mut bulk)
                .push(Sample { value: totals.bytes / totals.seconds / f64::from(1 << 20), ..sample });
        }
    }
    [rate, cpu, latency, bulk].into_iter().try_for_each(|comparison| bench.report.add(comparison))
}
