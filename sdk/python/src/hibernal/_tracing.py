"""Passes on the caller's trace, if the program uses OpenTelemetry."""

import sys


def headers() -> dict[str, str]:
    carrier: dict[str, str] = {}
    # A program that has not imported it has no span.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        # Not the global propagator, which would show the caller's baggage to actors.
        TraceContextTextMapPropagator().inject(carrier)
    return carrier
