//! The case `ingress`: the gateway against nginx, before the same backend.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::Result;
use hibernal_sandbox::network::ACTOR_ADDRESS;

use super::Contest;
use super::nginx::{CONTENT, LISTEN_OPTIONS, Nginx};
use super::wrk::Load;
use crate::bench::http::Route;
use crate::bench::report::NO_SLOWER;
use crate::bench::server::{Server, reference};
use crate::bench::stock::ip;
use crate::bench::workload::{PORT, Workload};
use crate::bench::{Bench, Case};

const ACTOR: &str = "backend";
const BACKEND_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(ACTOR_ADDRESS), PORT);
const PROXY_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8080);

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

    let nginx = Nginx::unpack(bench, &layout).await?;
    if backend == Backend::Host {
        // The gateway's connections now end in the namespace that they start from.
        ip(&network, &format!("address add {ACTOR_ADDRESS}/32 dev lo")).await?;
        let http = format!("server {{ listen {BACKEND_ADDRESS} {LISTEN_OPTIONS}; {CONTENT} }}");
        nginx.start_http("backend", &http, Some(&network))?;
    }
    // It checks no token and has one fixed upstream, so it does less than the gateway.
    let front = format!(
        r#"listen {PROXY_ADDRESS} {LISTEN_OPTIONS};
        proxy_set_header hibernal-token "";
        proxy_set_header ate-target-actor "";"#
    );
    let proxy = nginx.start_proxy(&front, "http", BACKEND_ADDRESS, Some(&network))?;

    let gateway = server.route(ACTOR);
    let beside_actor = |address| Route { network: Some(&network), address, ..gateway.clone() };
    let (direct, proxied) = (beside_actor(BACKEND_ADDRESS), beside_actor(PROXY_ADDRESS));
    for route in [&direct, &proxied, &gateway] {
        Workload::Static.check(&route.get("/").await?, 1, None)?;
    }

    let (setting, target) = match backend {
        Backend::Host => ("backend on the host", Some(NO_SLOWER)),
        Backend::Actor => ("backend in the actor, the bottleneck", None),
    };
    let (hibernal, nginx) = ((&gateway, &server.process), (&proxied, &proxy));
    let contest = Contest { case: Case::Ingress, setting, target, hibernal, nginx, direct: &direct };
    contest.run(bench, &[Load::Busy, Load::Single, Load::Bulk]).await
}
