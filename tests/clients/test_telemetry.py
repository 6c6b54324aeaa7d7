"""Traces through a real collector, metrics through a real Prometheus, and the JSON log."""

import contextlib
import json
import re

import httpx
import pytest
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from rig import observers
from rig.access import User, bind, bind_globally, running
from rig.api import refused
from rig.browser import trusting
from rig.paths import ROOT
from rig.server import Server
from rig.waiting import until
from rig.workspace import command

ECHO_PARENT = r"""
echo '#!/bin/sh' >$site/cgi-bin/parent
cat >>$site/cgi-bin/parent <<'CGI'
printf 'Content-Type: text/plain\r\n\r\n%s' "$HTTP_TRACEPARENT"
CGI
chmod +x $site/cgi-bin/parent
"""
RESTORE = ["open snapshot", "fetch memory", "fetch files", "queue", "prepare sandbox", "hand over", "restore"]
RESTORE += ["probe", "greet", "wake hook"]


@pytest.fixture(scope="module")
def collected():
    with observers.collector() as collected:
        yield collected


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def server(tmp_path_factory, collected, log_file):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collected.address}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    flags = ["--log-format", "json", "--log-level", "debug", "--pool-memory", "0"]
    with log_file.open("w") as log, running(tmp_path_factory, *flags, env=env, log=log) as server:
        yield server


@pytest.fixture(scope="module")
def template(server):
    hook = {"command": ["/bin/sh", "-c", "printf %s $TRACEPARENT >/dev/shm/hook"]}
    return server.shared.template(server.shared.shell(ECHO_PARENT, wake_hook=hook))


class Trace:
    """One span of a caller that uses OpenTelemetry's own SDK, and all that comes under it."""

    def __init__(self, collected):
        self.collected = collected
        self.headers = {}

    @contextlib.contextmanager
    def calling(self):
        provider = TracerProvider(resource=Resource.create({"service.name": "caller"}))
        exporter = OTLPSpanExporter(self.collected.address, insecure=True)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        with provider.get_tracer("test").start_as_current_span("caller") as span:
            self.id = f"{span.get_span_context().trace_id:032x}"
            propagate.inject(self.headers)
            yield self
        provider.shutdown()

    @property
    def spans(self):
        return [span for span in self.collected.spans if span.trace == self.id]

    def __getitem__(self, name):
        [span] = until(lambda: [it for it in self.spans if it.name == name], f"the span {name}")
        return span

    def path(self, name):
        """The names from the root down to a span."""
        path = [self[name]]
        while parent := path[0].parent:
            path[:0] = until(lambda: [it for it in self.spans if it.id == parent], f"the parent of {path[0]}")
        return [span.name for span in path]

    def traceparent(self, name):
        return f"00-{self.id}-{self[name].id}-"


def test_one_trace_runs_from_the_caller_through_each_phase_of_a_restore_into_the_actor(
    space, template, collected
):
    actor = space.launch(template)
    actor.suspend_to("REMOTE")
    with Trace(collected).calling() as trace:
        reply = actor.request(path="/cgi-bin/parent?key=in-the-query", headers=trace.headers)

    waking = ["caller", "ingress", "wait for wake", "wake"]
    for phase in RESTORE:
        assert trace.path(phase) == [*waking, "node wake", phase]
        assert trace[phase].times.start in trace["node wake"].times
    assert trace.path("record") == [*waking, "record"]
    assert {span.service for span in trace.spans} == {"caller", "hibernal"}
    assert reply.text.startswith(trace.traceparent("ingress"))
    assert actor.sh("cat /dev/shm/hook").startswith(trace.traceparent("wake hook"))
    assert trace["ingress"].attributes == {
        "http.request.method": "GET",
        "http.response.status_code": 200,
        "hibernal.atespace": space.name,
        "hibernal.actor": actor.name,
    }
    wake = actor.status.last_wake
    assert wake.fetched_bytes > 0
    assert trace["node wake"].attributes == {
        "hibernal.tier": "UNPREPARED",
        "hibernal.fetched_bytes": wake.fetched_bytes,
    }
    assert not any(span.failed for span in trace.spans)


def test_calls_continue_a_trace_into_commands_and_snapshots_and_show_their_failures(
    api, space, template, collected
):
    actor = space.actor(template)
    with Trace(collected).calling() as trace:
        headers = list(trace.headers.items())
        events = api.Exec(
            actor=actor.ref, command=command(["sh", "-c", "echo $TRACEPARENT"]), headers=headers
        )
        printed = b"".join(event.output.data for event in events).decode()
        actor.suspend(headers=headers)
        with refused("NOT_FOUND"):
            api.GetActor(actor=space.named("nobody"), headers=headers)

    execute, control = "hibernal.v1.Workspace/Exec", "substrate.ateapi.v1.Control"
    assert trace.path("restore") == ["caller", execute, "wake", "node wake", "restore"]
    assert printed.startswith(trace.traceparent(execute))
    assert trace[execute].attributes["rpc.response.status_code"] == "OK"
    for phase in ["drain", "pause", "save memory", "save files", "write packs"]:
        assert trace.path(phase) == ["caller", f"{control}/SuspendActor", "save", phase]
    failure = trace[f"{control}/GetActor"]
    assert (failure.failed, failure.attributes["rpc.response.status_code"]) == (True, "NOT_FOUND")


def test_an_actor_gets_one_parent_and_its_last_words_are_in_no_span(space, template, collected):
    actor, crasher = space.launch(template), space.cold_actor(space.shell("echo last words; exit 3"))
    serve = r"""while read -r line && [ ${#line} -gt 1 ]; do echo "$line" >>/head; done
        printf 'HTTP/1.1 204 No Content\r\n\r\n'"""
    actor.spawn(["nc", "-ll", "-p", "81", "-e", "sh", "-c", serve])
    actor.wait_for_port(81)
    with Trace(collected).calling() as trace:
        headers = trace.headers | {"tracestate": "ours=1"}
        assert actor.request(port=81, headers=headers).status_code == 204
    seen = sorted(re.findall(r"(?m)^trace\w+: \S+", actor.read("/head").decode()))
    assert [it[:-2] for it in seen] == [f"traceparent: {trace.traceparent('ingress')}", "tracestate: ours"]

    with Trace(collected).calling() as trace:
        assert crasher.request(headers=trace.headers).status_code == 500
    assert trace["ingress"].failed
    assert trace["node wake"].failed
    assert b"last words" not in collected.received


def test_a_retried_command_is_the_same_one_although_its_span_is_not(space, template):
    actor = space.launch(template)
    first, again = (actor.run("echo $$ $TRACEPARENT", idempotency_key="key") for _ in range(2))
    assert first == again
    assert len(first.split()) == 2
    with refused("ALREADY_EXISTS"):
        actor.run("echo another", idempotency_key="key")


def test_an_unsampled_trace_stays_unsampled_and_a_broken_one_starts_anew(space, template, collected):
    actor, unsampled = space.launch(template), "ab" * 16

    def parent_seen(sent):
        return actor.request(path="/cgi-bin/parent", headers={"traceparent": sent}).text

    assert re.fullmatch(f"00-{unsampled}-.{{16}}-00", parent_seen(f"00-{unsampled}-{'cd' * 8}-00"))
    anew = parent_seen("nonsense").split("-")[1]
    [root] = until(lambda: [it for it in collected.spans if it.trace == anew], "the new trace")
    assert (root.name, root.parent) == ("ingress", "")
    assert not [it for it in collected.spans if it.trace == unsampled]


@pytest.mark.parametrize(
    ("env", "phrase"),
    [
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "gRPC only"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://not a host"}, "OTEL_EXPORTER_OTLP_ENDPOINT"),
    ],
)
def test_settings_that_would_lose_traces_are_refused(tmp_path, env, phrase):
    server = Server(tmp_path / "data", env={"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9"} | env)
    assert phrase in server.refusal()
    assert not server.data_dir.exists()


def scrape(server, bearer):
    headers = {"authorization": f"Bearer {bearer}"} if bearer else {}
    url = f"https://{server.config['api']}/metrics"
    return httpx.get(url, headers=headers, verify=trusting(server.ca), trust_env=False)


def test_metrics_need_a_global_role_and_hold_no_name_that_a_user_chose(server, space, template):
    member, watcher = User(server), User(server)
    bind(space, owner=[member.name])
    bind_globally(server, viewer=[watcher.name])
    assert [scrape(server, it).status_code for it in (None, "wrong", member.bearer)] == [401, 401, 403]

    space.launch(template, name="chosen").request(path="/chosen")
    with refused("UNIMPLEMENTED"):
        server.api.raw("/hibernal.v1.Hibernal/chosen", b"")
    text = scrape(server, watcher.bearer).raise_for_status().text
    assert 'hibernal_api_calls_total{method="hibernal.v1.Hibernal/LaunchActor",code="OK"}' in text
    assert not re.search(f"chosen|{space.name}|{template.metadata.name}", text)


def test_prometheus_sees_what_happened_and_answers_every_query_of_the_dashboard(
    server, space, template, tmp_path
):
    with observers.prometheus(tmp_path, server) as query:

        def value(name):
            return sum(float(it["value"][1]) for it in query(f"hibernal_{name}"))

        growth = {
            'wake_seconds_count{tier="UNPREPARED"}': 3,
            'wake_failures_total{outcome="crashed"}': 1,
            'snapshot_seconds_count{kind="suspend"}': 1,
            "crashes_total": 1,
            'ingress_requests_total{status="4xx"}': 1,
            "ingress_wait_seconds_count": 1,
            'actors{state="RUNNING"}': 2,
            'actors{state="CRASHED"}': 1,
        }
        until(lambda: query("hibernal_crashes_total"), "the first scrape")
        before = {name: value(name) for name in growth}

        actor, frozen = space.launch(template), space.launch(template)
        frozen.demote("FROZEN")
        actor.suspend()
        assert actor.request(path="/missing").status_code == 404
        actor.sh("nslookup forbidden.example", check=False)
        with refused("INTERNAL"):
            space.cold_actor(space.shell("exit 3")).resume()

        until(lambda: {name: value(name) - before[name] for name in growth} == growth, "each count to grow")
        until(lambda: value('sandboxes{kind="frozen"}') == 1, "the frozen one to be counted")
        assert value('egress_decisions_total{decision="deny"}') > 0
        assert value("snapshot_bytes_total") > 0
        for panel in json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                text = target["expr"].replace("$__rate_interval", "5m")
                until(lambda text=text: query(text), f"an answer to {text}")


def test_the_latest_wakes_are_listed_with_their_times(api, space, template):
    actor = space.launch(template)
    first = actor.status.last_wake
    actor.suspend()
    second = actor.resume().actor.status.last_wake
    wakes = api.ListWakes(atespace=space.name).wakes
    assert [(it.actor.name, it.wake) for it in wakes] == [(actor.name, first), (actor.name, second)]
    assert first.duration.ToNanoseconds() > 0
    assert list(api.ListWakes().wakes[-2:]) == list(wakes)


def test_each_line_of_the_log_is_json_and_holds_no_token(server, space, template, log_file):
    actor = space.launch(template)
    actor.send("exit 7")
    actor.wait_for("CRASHED")
    text = log_file.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert all({"timestamp", "level", "target", "message"} <= line.keys() for line in lines)
    name = f"{space.name}/{actor.name}"
    [woke] = [line for line in lines if line.get("actor") == name and line["message"] == "woke"]
    assert (woke["level"], woke["tier"]) == ("DEBUG", "UNPREPARED")
    assert any(line["level"] == "WARN" and f"{name} crashed" in line["message"] for line in lines)
    assert server.token not in text
