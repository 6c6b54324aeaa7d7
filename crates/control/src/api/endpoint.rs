//! What answers on the API's address. Only health and OIDC discovery need no credential.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hibernal_api::access::{Certified, Proof, bearer};
use hibernal_api::ate::control_server::ControlServer;
use hibernal_api::hibernal::hibernal_server::HibernalServer;
use hibernal_api::hibernal::workspace_server::WorkspaceServer;
use hibernal_api::{DESCRIPTOR_SET, deferring_unknown_fields, pre_v1};
use hibernal_telemetry::metrics;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::{Code, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::Api;
use super::observe::observed;
use crate::access::Caller;
use crate::oracle::is_gateways_own;

/// Above the largest template that validation allows.
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// 4 MiB of data, and the message round it.
const MAX_PIECE_BYTES: usize = 5 << 20;
/// Anyone may send these.
const MAX_HEALTH_BYTES: usize = 1 << 10;
const METRICS: &str = "/metrics";
const HEALTH: &str = "/grpc.health.v1.Health/";

#[derive(Clone)]
pub struct Endpoint {
    api: Api,
    routes: Routes,
    health: HealthReporter,
}

impl Endpoint {
    pub async fn new(api: Api) -> Self {
        let (health, health_service) = tonic_health::server::health_reporter();
        report(&health, ServingStatus::Serving).await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(hibernal_api::ate::control_server::SERVICE_NAME)
                .with_service_name(hibernal_api::hibernal::hibernal_server::SERVICE_NAME)
                .with_service_name(hibernal_api::hibernal::workspace_server::SERVICE_NAME)
                .with_service_name(pre_v1::control_server::SERVICE_NAME)
                .with_service_name(HEALTH.trim_matches('/'))
        };
        const CHECKED: &str = "the build checked the descriptors";
        let routes = Routes::new(health_service.max_decoding_message_size(MAX_HEALTH_BYTES))
            .add_service(ControlServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(HibernalServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(WorkspaceServer::new(api.clone()).max_decoding_message_size(MAX_PIECE_BYTES))
            .add_service(pre_v1::control_server::ControlServer::new(api.clone()))
            .add_service(reflection().build_v1().expect(CHECKED))
            .add_service(reflection().build_v1alpha().expect(CHECKED));
        Self { api, routes: routes.prepare(), health }
    }

    pub async fn report_stopping(&self) {
        report(&self.health, ServingStatus::NotServing).await;
    }

    /// `is_known` is set once the caller has been authenticated.
    pub async fn answer(
        self,
        request: Request<Body>,
        certified: Option<Certified>,
        is_known: Arc<AtomicBool>,
    ) -> Response<Body> {
        observed(request, |request| self.route(request, certified, is_known)).await
    }

    async fn route(
        mut self,
        mut request: Request<Body>,
        certified: Option<Certified>,
        is_known: Arc<AtomicBool>,
    ) -> Response<Body> {
        if let Some(json) = self.api.0.discovery_document(request.uri().path()) {
            let mut response = document(json.to_string(), "application/json");
            response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("max-age=60"));
            return response;
        }
        if request.uri().path().starts_with(HEALTH) {
            let Ok(response) = self.routes.call(request).await;
            return response;
        }
        let proof = Proof::of(bearer(request.headers()).map(str::as_bytes), certified.as_ref());
        let caller = if is_gateways_own(proof, request.uri().path()) {
            Caller::Installation
        } else {
            match self.api.0.authenticate(proof).await {
                Ok((caller, _)) => caller,
                Err(refusal) => return refuse(refusal, request.headers()),
            }
        };
        is_known.store(true, Ordering::Relaxed);
        if request.uri().path() == METRICS {
            return match self.api.0.metrics(&caller).await {
                Ok(text) => document(text, metrics::CONTENT_TYPE),
                Err(refusal) => refuse(refusal, request.headers()),
            };
        }
        request.extensions_mut().insert(caller);
        let Ok(response) = deferring_unknown_fields(self.routes.call(request)).await;
        response
    }
}

async fn report(health: &HealthReporter, status: ServingStatus) {
    for service in ["", ControlServer::<Api>::NAME, HibernalServer::<Api>::NAME, WorkspaceServer::<Api>::NAME]
    {
        health.set_service_status(service, status).await;
    }
}

fn refuse(status: Status, asked: &HeaderMap) -> Response<Body> {
    let is_grpc = asked.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
    let code = status.code();
    let mut response = status.into_http();
    if !is_grpc {
        *response.status_mut() = match code {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
    }
    response
}

fn document(text: String, content_type: &'static str) -> Response<Body> {
    let mut response = Response::new(Body::new(text));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
