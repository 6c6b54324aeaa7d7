"""What an operator points at a server: an OpenTelemetry collector (Rotel), and Prometheus."""

import contextlib
import importlib.resources
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from rig.waiting import until


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def _serving(command, address):
    def is_listening():
        assert process.poll() is None, f"{command[0]} did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0

    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            until(is_listening, f"{command[0]} to listen")
            yield
        finally:
            process.kill()


@dataclass
class Span:
    trace: str
    id: str
    parent: str
    service: str
    name: str
    attributes: dict
    failed: bool
    times: range


def _values(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}


class Collected(trace_service_pb2_grpc.TraceServiceServicer):
    """The spans that the collector has accepted and passed on."""

    def __init__(self):
        self.address = unused_address()
        self.spans = []
        self.received = b""

    def Export(self, request, _context):
        self.received += request.SerializeToString()
        for batch in request.resource_spans:
            service = _values(batch.resource.attributes)["service.name"]
            for it in (span for scope in batch.scope_spans for span in scope.spans):
                ids = (id.hex() for id in (it.trace_id, it.span_id, it.parent_span_id))
                times = range(it.start_time_unix_nano, it.end_time_unix_nano)
                failed = it.status.code == it.status.STATUS_CODE_ERROR
                self.spans.append(Span(*ids, service, it.name, _values(it.attributes), failed, times))
        return trace_service_pb2.ExportTraceServiceResponse()


@contextlib.contextmanager
def collector():
    collected, reader = Collected(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collected, reader)
    onward = f"http://127.0.0.1:{reader.add_insecure_port('127.0.0.1:0')}"
    reader.start()
    command = [importlib.resources.files("rotel") / "rotel-agent", "start", "--batch-timeout", "20ms"]
    command += ["--otlp-grpc-endpoint", collected.address, "--otlp-http-endpoint", unused_address()]
    try:
        with _serving([*command, "--otlp-exporter-endpoint", onward], collected.address):
            yield collected
    finally:
        reader.stop(0)


@contextlib.contextmanager
def prometheus(directory, server):
    """Scrapes the server as docs/telemetry.md says, and gives a function that answers a query."""
    job = {
        "job_name": "hibernal",
        "scrape_interval": "200ms",
        "scheme": "https",
        "authorization": {"credentials_file": server.config["token_file"]},
        "tls_config": {"ca_file": server.config["ca_file"]},
        "static_configs": [{"targets": [server.config["api"]]}],
    }
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = unused_address()
    flags = [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/tsdb"]
    flags += [
        f"--web.listen-address={address}",
        "--log.level=warn",
        "--scrape.discovery-reload-interval=50ms",
    ]

    def query(text):
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": text}, trust_env=False)
        return [] if reply.status_code == 503 else reply.raise_for_status().json()["data"]["result"]

    with _serving(["prometheus", *flags], address):
        yield query
