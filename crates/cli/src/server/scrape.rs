//! A gateway's or a node's own `/metrics`, for whoever may read the control plane's.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use futures::FutureExt;
use hibernal_api::access::{Proof, bearer};
use hibernal_cluster::edge::Edge;
use hibernal_cluster::identity::provider;
use hibernal_cluster::{Door, Doors, Identity};
use hibernal_telemetry::metrics::{self, METRICS};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic::body::Body;

use super::process::for_tokio;

/// It serves until the process ends.
pub fn serve(socket: TcpListener, identity: &Identity, edge: Arc<Edge>) -> Result<()> {
    let tls = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let tls = tls.with_no_client_auth().with_cert_resolver(identity.resolver());
    let door = Door::new(tls, move |request, caller| {
        let is_known = caller.is_known.clone();
        let note = move |response: &Response<Body>| {
            is_known.fetch_or(response.status().is_success(), Ordering::Relaxed);
        };
        answer(edge.clone(), request).inspect(note).boxed()
    });
    tracing::info!("metrics are served on {}", socket.local_addr()?);
    tokio::spawn(
        Doors { users: Some(door), members: None }.serve(for_tokio(socket)?, CancellationToken::new()),
    );
    Ok(())
}

async fn answer(edge: Arc<Edge>, request: Request<Body>) -> Response<Body> {
    let (head, _) = request.into_parts();
    let (status, text) =
        match edge.admit_viewer(Proof::of(bearer(&head.headers).map(str::as_bytes), None)).await {
            Ok(()) if head.uri.path() == "/metrics" => (StatusCode::OK, METRICS.text()),
            Ok(()) => (StatusCode::NOT_FOUND, "only /metrics is served here\n".into()),
            Err(refusal) => {
                let status = match refusal.code() {
                    Code::Unauthenticated => StatusCode::UNAUTHORIZED,
                    Code::PermissionDenied => StatusCode::FORBIDDEN,
                    _ => StatusCode::SERVICE_UNAVAILABLE,
                };
                (status, format!("{}\n", refusal.message()))
            }
        };
    let content_type = if status.is_success() { metrics::CONTENT_TYPE } else { "text/plain; charset=utf-8" };
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
