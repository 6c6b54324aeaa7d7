//! The case `egress`: the egress gateway against nginx, before the same TLS origin.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::{
    CreateActorEgressPolicyRequest, CredentialHeader, EgressPolicy, EgressRule, HttpRuleEffects, HttpsRule,
    Ports, ResourceMetadata, TlsPassthroughRule,
};
use hibernal_api::egress::OWN_PROVIDER;
use hibernal_api::hibernal::{CreateSecretRequest, KeyPool, ListSigningKeysRequest, Secret};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::process::Child;
use tokio_rustls::TlsConnector;

use super::Contest;
use super::nginx::{CONTENT, LISTEN_OPTIONS, Nginx};
use super::wrk::Load;
use crate::bench::http::{HOST, Route};
use crate::bench::report::NO_SLOWER;
use crate::bench::server::{ATESPACE, Server, reference};
use crate::bench::workload::Workload;
use crate::bench::{Bench, Case, machine};

const ACTOR: &str = "client";
const SECRET_NAME: &str = "origin-key";
const PLACEHOLDER: &str = "placeholder";
/// Like those that the actor's resolver gives. The gateway goes by the name, not the address.
const STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const LOADS: [Load; 4] = [Load::Busy, Load::Single, Load::Reconnecting, Load::Bulk];
/// For the origin and the proxy. The suite is the first choice of both OpenSSL and rustls.
const TLS: &str = "ssl_certificate origin.pem;
    ssl_certificate_key origin.key;
    ssl_protocols TLSv1.3;
    ssl_conf_command Ciphersuites TLS_AES_256_GCM_SHA384;
    ssl_session_cache shared:sessions:16m;";

pub async fn measure(bench: &Bench) -> Result<()> {
    let layout = Workload::Static.layout(&bench.args.images)?;
    let nginx = Nginx::unpack(bench, &layout).await?;
    let identity = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
    let certificate = nginx.write("origin.pem", &identity.cert.pem())?;
    nginx.write("origin.key", &identity.signing_key.serialize_pem())?;
    let secret: String = (0..48).map(|_| fastrand::alphanumeric()).collect();
    // A policy tells the two modes apart by the origin's port.
    let [relayed, intercepted, relay, interceptor] =
        machine::free_ports(&[])?.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    start_origin(&nginx, [relayed, intercepted], &secret)?;

    let server = Server::start_with(&bench.scratch, |up| {
        up.args(["--egress-allow-private=127.0.0.1/32", "--egress-ca-file"]).arg(certificate);
    })
    .await?;
    server.deploy(Workload::Static, &layout).await?;
    server.create_actor(ACTOR).await?;
    allow(&server, relayed.port(), intercepted.port(), &secret).await?;
    server.api.resume(&reference(ACTOR)).await?;
    let network = server.outer_network()?;

    // A route trusts one certificate, so a reply also shows who ended the TLS.
    let (origin_tls, gateway_tls) = (trusting(&identity.cert.pem())?, trusting(&gateway_ca(&server).await?)?);
    let route = |address, key: &str| Route {
        network: None,
        address,
        headers: vec![("authorization", format!("Bearer {key}"))],
        tls: Some(origin_tls.clone()),
    };
    let from_actor = |origin: SocketAddr, key| Route {
        network: Some(&network),
        ..route((STAND_IN, origin.port()).into(), key)
    };
    let direct = route(relayed, &secret);
    ensure!(route(intercepted, PLACEHOLDER).get("/").await.is_err(), "the origin takes the placeholder");

    let modes = [
        (
            "passthrough",
            from_actor(relayed, &secret),
            route(relay, &secret),
            start_relay(&nginx, relay, relayed)?,
        ),
        (
            "interception with injection",
            Route { tls: Some(gateway_tls), ..from_actor(intercepted, PLACEHOLDER) },
            route(interceptor, PLACEHOLDER),
            start_interceptor(&nginx, interceptor, intercepted, &secret)?,
        ),
    ];
    for (setting, gateway, proxied, proxy) in &modes {
        for route in [&direct, proxied, gateway] {
            Workload::Static.check(&route.get("/").await?, 1, None)?;
        }
        let (hibernal, nginx, target) = ((gateway, &server.process), (proxied, proxy), Some(NO_SLOWER));
        Contest { case: Case::Egress, setting, target, hibernal, nginx, direct: &direct }
            .run(bench, &LOADS)
            .await?;
    }
    bench.scratch.clear().await
}

/// It refuses any request without the secret, which fails the run.
fn start_origin(nginx: &Nginx, addresses: [SocketAddr; 2], secret: &str) -> Result<Child> {
    let listen = addresses.map(|address| format!("listen {address} ssl {LISTEN_OPTIONS};")).concat();
    let guard = format!(r#"if ($http_authorization != "Bearer {secret}") {{ return 401; }}"#);
    nginx.start_http("origin", &format!("server {{ {listen} {TLS} {guard} {CONTENT} }}"), None)
}

fn start_relay(nginx: &Nginx, address: SocketAddr, origin: SocketAddr) -> Result<Child> {
    nginx.start_stream(&format!(
        "upstream origin {{ server {origin}; }}
        map $ssl_preread_server_name $allowed {{ {HOST} origin; }}
        server {{
            listen {address} {LISTEN_OPTIONS};
            ssl_preread on;
            proxy_pass $allowed;
            proxy_buffer_size 256k;
        }}"
    ))
}

fn start_interceptor(nginx: &Nginx, address: SocketAddr, origin: SocketAddr, secret: &str) -> Result<Child> {
    let front = format!(
        r#"listen {address} ssl {LISTEN_OPTIONS};
        {TLS}
        proxy_ssl_protocols TLSv1.3;
        proxy_ssl_verify on;
        proxy_ssl_trusted_certificate origin.pem;
        proxy_ssl_server_name on;
        proxy_ssl_name {HOST};
        proxy_set_header Host {HOST};
        proxy_set_header Authorization "Bearer {secret}";"#
    );
    nginx.start_proxy(&front, "https", origin, None)
}

/// Stores the secret, and gives the actor a rule for each of the origin's ports.
async fn allow(server: &Server, relayed: u16, intercepted: u16, secret: &str) -> Result<()> {
    let metadata =
        ResourceMetadata { atespace: ATESPACE.into(), name: SECRET_NAME.into(), ..Default::default() };
    let stored = Secret { metadata: Some(metadata), granted_atespaces: Vec::new() };
    let request = CreateSecretRequest { secret: Some(stored), value: secret.into() };
    server.api.hibernal().create_secret(request).await.context("cannot store the secret")?;

    let only = |port: u16| Some(Ports { all: None, numbers: vec![port.into()] });
    let header = CredentialHeader {
        header: "authorization".into(),
        prefix: "Bearer ".into(),
        credential_uri: format!("ate-secret://{OWN_PROVIDER}/{ATESPACE}/{SECRET_NAME}"),
        actor_jwt: None,
    };
    let effects = Some(HttpRuleEffects { replace_headers: vec![header], client_certificate: false });
    let https =
        HttpsRule { hostnames: vec![HOST.into()], ports: only(intercepted), effects, allow_websocket: false };
    let passthrough = TlsPassthroughRule { hostnames: vec![HOST.into()], ports: only(relayed) };
    let rules = vec![
        EgressRule { https: Some(https), ..Default::default() },
        EgressRule { tls_passthrough: Some(passthrough), ..Default::default() },
    ];
    let metadata =
        ResourceMetadata { atespace: ATESPACE.into(), name: "default".into(), ..Default::default() };
    let egress_policy = Some(EgressPolicy { metadata: Some(metadata), rules });
    let request = CreateActorEgressPolicyRequest { actor: Some(reference(ACTOR)), egress_policy };
    server.api.control().create_actor_egress_policy(request).await.context("cannot set the policy").map(drop)
}

async fn gateway_ca(server: &Server) -> Result<String> {
    let request = ListSigningKeysRequest { pool: KeyPool::EgressCa.into() };
    let mut keys = server.api.hibernal().list_signing_keys(request).await?.into_inner().keys;
    Ok(keys.pop().context("the gateway has no CA")?.certificate)
}

/// A client that takes only this root, and only the suite that nginx is given.
fn trusting(pem: &str) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes())?)?;
    let provider =
        CryptoProvider { cipher_suites: vec![cipher_suite::TLS13_AES_256_GCM_SHA384], ..default_provider() };
    let config =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}
