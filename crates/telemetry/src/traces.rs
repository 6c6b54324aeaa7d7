//! Spans: sending them by OTLP, and carrying their context in W3C headers.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName};
use opentelemetry::KeyValue;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Status, TraceContextExt, TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tonic::transport::{Certificate, ClientTlsConfig};
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

/// A receiver that is down must not hold up a shutdown.
const LAST_SPANS: Duration = Duration::from_secs(2);

static ARE_ON: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn are_on() -> bool {
    ARE_ON.load(Ordering::Relaxed)
}

pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `None` unless OpenTelemetry's variables name a receiver.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"))
            || variable("OTEL_TRACES_EXPORTER").is_some_and(|it| it == "none");
        let Some(endpoint) = setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
        ensure!(
            setting("PROTOCOL").is_none_or(|it| it == "grpc"),
            "traces are sent by gRPC only: unset OTEL_EXPORTER_OTLP_PROTOCOL, and name the receiver's port 4317"
        );
        let mut exporter = SpanExporter::builder().with_tonic();
        if !endpoint.starts_with("http://") {
            exporter = exporter.with_tls_config(tls()?);
        }
        let exporter = exporter.build().context("cannot use OTEL_EXPORTER_OTLP_ENDPOINT")?;
        let mut resource =
            Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let name = Resource::builder().build().get(&"service.name".into());
        if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
            resource = resource.with_service_name("hibernal");
        }
        ARE_ON.store(true, Ordering::Relaxed);
        let provider = SdkTracerProvider::builder().with_resource(resource.build());
        Ok(Some(Self(provider.with_batch_exporter(exporter).build())))
    }

    /// Log lines are left out, since they may quote an actor.
    pub(crate) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let layer = tracing_opentelemetry::layer().with_tracer(self.0.tracer("hibernal"));
        let layer = layer.with_location(false).with_threads(false).with_target(false);
        layer.with_tracked_inactivity(false).with_filter(filter_fn(|it| it.is_span() && crate::is_ours(it)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(LAST_SPANS);
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn tls() -> Result<ClientTlsConfig> {
    let Some(file) = setting("CERTIFICATE") else {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(ClientTlsConfig::new().trust_anchors(roots.roots));
    };
    let pem = std::fs::read(&file).with_context(|| format!("cannot read the OTLP receiver's CA, {file}"))?;
    Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
}

/// Puts a span that has not been entered yet under the caller's, if the headers name one.
pub fn continue_from(headers: &HeaderMap, span: &Span) {
    let caller = TraceContextPropagator::new().extract_with_context(&Default::default(), &Headers(headers));
    if caller.span().span_context().is_valid() {
        let _ = span.set_parent(caller);
    }
}

/// The current span's `traceparent` and `tracestate`.
fn context() -> impl Iterator<Item = (String, String)> {
    let mut fields = std::collections::HashMap::new();
    if are_on() {
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut fields);
    }
    fields.into_iter().filter(|(_, value)| !value.is_empty())
}

/// Makes the current span the parent of whatever serves this request.
#[inline]
pub fn pass_on(headers: &mut HeaderMap) {
    if are_on() {
        headers.remove("traceparent");
        headers.remove("tracestate");
        headers.extend(
            context()
                .filter_map(|(name, value)| Some((HeaderName::try_from(name).ok()?, value.parse().ok()?))),
        );
    }
}

/// The same for a process, as variables.
pub fn variables() -> impl Iterator<Item = (String, String)> {
    context().map(|(name, value)| (name.to_ascii_uppercase(), value))
}

pub fn mark_failed(span: &Span, why: impl Display) {
    span.set_status(Status::error(why.to_string()));
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(HeaderName::as_str).collect()
    }
}
