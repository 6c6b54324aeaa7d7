//! A span and a count for each call.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Instant;

use hibernal_telemetry::metrics::METRICS;
use hibernal_telemetry::traces;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tonic::body::Body;
use tonic::{Code, Status};
use tracing::field::Empty;
use tracing::{Instrument, Span};

const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

static METHODS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let of = |service: prost_reflect::ServiceDescriptor| -> Vec<_> {
        service.methods().map(|method| format!("{}/{}", service.full_name(), method.name())).collect()
    };
    hibernal_api::DESCRIPTORS.services().flat_map(of).collect()
});

/// A path that is none of our methods is not observed, so a caller cannot make up labels.
pub async fn observed<F: Future<Output = Response<Body>>>(
    request: Request<Body>,
    answer: impl FnOnce(Request<Body>) -> F,
) -> Response<Body> {
    let Some(method) = METHODS.get(request.uri().path().trim_start_matches('/')) else {
        return answer(request).await;
    };
    let span = tracing::info_span!(
        "call",
        otel.name = method,
        otel.kind = "server",
        rpc.system.name = "grpc",
        rpc.method = method,
        rpc.response.status_code = Empty,
    );
    traces::continue_from(request.headers(), &span);
    let started = Instant::now();
    let response = answer(request).instrument(span.clone()).await;
    let code = end(&span, response.headers()).unwrap_or(Code::Ok);
    METRICS.api_calls.of([method, CODES[code as usize]]).inc();
    METRICS.api_call_seconds.of([method]).observe(started.elapsed().as_secs_f64());
    if span.is_disabled() {
        return response;
    }
    // The span lasts as long as the replies.
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            frame.trailers_ref().and_then(|trailers| end(&span, trailers));
            frame
        }))
    })
}

/// The call's status, if these headers hold it.
fn end(span: &Span, headers: &HeaderMap) -> Option<Code> {
    let status = Status::from_header_map(headers)?;
    span.record("rpc.response.status_code", CODES[status.code() as usize]);
    if status.code() != Code::Ok {
        // Its message may quote the request.
        traces::mark_failed(span, status.code().description());
    }
    Some(status.code())
}
