"""How the Python SDK finds and trusts a server, and what it does when the connection breaks."""
# ruff: noqa: F811

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import hibernal
import pytest
from hibernal import proto
from opentelemetry import trace
from python_sdk import box, client, connect, emit, guest, loop, shared_box  # noqa: F401

from rig.access import bind, running, workload_id
from rig.atespace import Atespace, unique
from rig.certificates import Authority
from rig.relay import Relay
from rig.waiting import PATIENCE, until


class Wire(Relay):
    """A relay to the API."""

    def __init__(self, server):
        self.sockets = []
        super().__init__(("127.0.0.1", int(server.config["api"].rpartition(":")[2])))
        self.address = self.url.removeprefix("http://")

    def process_request(self, request, address):
        self.sockets.append(request)
        super().process_request(request, address)

    def sever(self):
        for each in list(self.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def lose_reply(self, start, has_worked):
        """The server does its part, and the client hears only that the connection broke."""
        with self.faulty("mute"):
            future = start()
            until(has_worked, "the server to act")
            self.sever()
        return future.result(PATIENCE)


@pytest.fixture
def wire(server):
    with contextlib.closing(Wire(server)) as wire:
        yield wire


@pytest.fixture
def relayed(connect, space, wire):
    client = connect(space.name, endpoint=wire.address)
    client.whoami()
    return client


@pytest.fixture(scope="module")
def operator_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def own_server(tmp_path_factory, operator_ca):
    """It has TLS on its gateway, traces, and lets actors reach loopback."""
    leaf = operator_ca.issue("hibernal.test")
    flags = ["--tls-cert", leaf.cert_file, "--tls-key", leaf.key_file, "--pool-memory", "0"]
    flags += ["--egress-allow-private", "127.0.0.1/32", "--drain-timeout", "100ms"]
    flags += ["--preview", "GoldenEgressPolicy"]
    # It only turns tracing on, and refuses the spans.
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}"}
        with running(tmp_path_factory, *flags, env=env) as server:
            yield server


def test_a_lost_reply_repeats_neither_a_launch_nor_a_command(relayed, client, wire, guest, background):
    def count():
        return len(list(client.actors()))

    actor = wire.lose_reply(lambda: background(relayed.launch, template=guest), count)
    assert (count(), actor.state) == (1, "running")

    files = client.get(actor.name).files
    command = "echo once >>/runs; cat /runs"
    result = wire.lose_reply(lambda: background(actor.exec, command), lambda: files.exists("/runs"))
    assert result.stdout == files.read_text("/runs") == "once\n"

    many = relayed.launch_many([{"template": guest}] * 2)
    outcomes = wire.lose_reply(lambda: background(list, many), lambda: count() == 3)
    assert (sorted(it.index for it in outcomes if it.result()), count()) == ([0, 1], 3)

    with pytest.raises(hibernal.Unavailable):
        wire.lose_reply(lambda: background(actor.files.move, "/runs", "/ran"), lambda: files.exists("/ran"))
    actor.refresh()
    with pytest.raises(hibernal.Unavailable):
        wire.lose_reply(lambda: background(actor.fork), lambda: count() == 4)
    assert count() == 4


def test_streams_go_on_with_no_gap_or_repeat(relayed, space, wire):
    shell = space.launch(space.server.shell_template)
    actor = relayed.get(shell.name)
    process = actor.spawn(["cat"], open_input=True, tag="cat")
    logs, events, watch = actor.logs(follow=True), actor.events(follow=True), relayed.watch()
    output = process.output()
    assert [next(watch).kind for _ in range(2)] == ["present", "synced"]
    for number in range(3):
        # Lines of one write have one time, and these are also alike.
        shell.sh(f"printf 'same\\nsame\\n{number}\\n' >&3; {emit(number)}")
        space.server.api.SendInput(
            {"actor": space.named(shell.name), "process": {"tag": "cat"}, "data": b"x"}
        )
        created = space.actor(space.server.guest_template)
        assert [next(logs).text for _ in range(3)] == ["same\n", "same\n", f"{number}\n"]
        assert next(events).data == str(number)
        assert [(it.offset, it.text) for it in [next(output)]] == [(number, "x")]
        assert next(it for it in watch if it.actor).actor.name == created.name
        wire.sever()


def test_retries_end(connect, space, wire):
    client = connect(space.name, endpoint=wire.address, retry_for=0.2)
    watch = client.watch()
    next(watch)
    with wire.faulty("cut"):
        wire.sever()
        for call in (client.whoami, lambda: next(watch)):
            with pytest.raises(hibernal.Unavailable):
                call()
        # A server that was never there is not waited for.
        with pytest.raises(hibernal.Unavailable, match="check that `hibernal up` is running"):
            connect(endpoint=wire.address, retry_for="1h").whoami()


def test_overlapping_calls_are_retried(client, guest, background):
    actor = client.launch(template=guest)
    calls = [background(client.get(actor.name).checkpoint) for _ in range(3)]
    calls += [background(client.get(actor.name).update, labels={key: "1"}) for key in "abc"]
    generations = [it.result(PATIENCE) for it in calls][:3]
    assert (len(set(generations)), sorted(actor.refresh().labels)) == (3, ["a", "b", "c"])


def test_streams_outlast_a_restart(connect, own_server):
    with contextlib.closing(Wire(own_server)) as wire:
        client = connect(config=own_server.config_file, endpoint=wire.address, retry_for=PATIENCE)
        script = "echo one; until [ -e /go ]; do sleep 0.02; done; echo two; sleep 600"
        with client.launch(image=own_server.image("static"), command=script) as actor:
            process = actor.spawn(f"{emit(1)}; read _; {emit(2)}", open_input=True)
            logs, events = actor.logs(follow=True), actor.events(follow=True)
            assert (next(logs).text, next(events).data) == ("one\n", "1")
            own_server.restart()
            wire.origin = ("127.0.0.1", int(own_server.config["api"].rpartition(":")[2]))
            actor.files.write("/go", "")
            process.close_input()
            assert process.wait().stdout == "1\n2\n"
            assert (next(logs).text, next(events).data) == ("two\n", "2")


class Origin(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.append((self.headers["authorization"], self.headers["x-key"]))
        self.send_response(204)
        self.end_headers()


def test_a_secret_is_injected_and_other_hosts_are_refused(own_server):
    with (
        HTTPServer(("127.0.0.1", 0), Origin) as origin,
        hibernal.Client(config=own_server.config_file) as client,
    ):
        origin.keys, host = [], f"localhost:{origin.server_port}"
        threading.Thread(target=origin.handle_request, daemon=True).start()
        client.secrets.set("first", "s3cret")
        client.secrets.set("second", "other")
        secrets = [
            hibernal.Inject("first", f"http://{host}", env="KEY"),
            hibernal.Inject("default/second", f"http://{host}", "X-Key", "key="),
        ]
        allow = ["allowed.test", "tcp://db.test:5432"]
        egress = [{"tlsPassthrough": {"hostnames": ["pinned.test"], "ports": {"numbers": [443]}}}]
        with client.launch(
            image=own_server.image("static"), secrets=secrets, allow=allow, egress=egress
        ) as box:

            def address(name):
                return box.exec(rf"nslookup -type=a {name} | grep -o '198\.1[89][0-9.]*'").stdout.strip()

            headers = f"--header 'Host: {host}' --header \"Authorization: $KEY\" --header 'X-Key: -'"
            box.exec(f"wget -qO- {headers} http://{address('localhost')}:{origin.server_port}/", check=True)
            assert origin.keys == [("Bearer s3cret", "key=other")]
            assert box.exec("echo $KEY").stdout == "injected-by-hibernal\n"
            known = [bool(address(f"{it}.test")) for it in ("allowed", "db", "pinned", "other")]
            assert known == [True, True, True, False]
            until(
                lambda: any("deny dns other.test" in it.text for it in box.logs(source="egress")), "the audit"
            )


def test_a_preview_field_needs_the_callers_agreement(connect, own_server):
    space = Atespace(own_server)
    policy = {"rules": [{"http": {"hostnames": ["a.example"]}}]}
    template = proto.ActorTemplate(**space.spec(golden_egress_policy=policy))
    with pytest.raises(hibernal.InvalidArgument, match="preview"):
        connect(space.name, own_server.config_file).templates.create(template)
    made = connect(space.name, own_server.config_file, preview=True).templates.create(template)
    assert made.HasField("golden_egress_policy")


def test_trust_and_certificates(connect, own_server, operator_ca, tmp_path):
    space = Atespace(own_server)
    actor = space.launch(image={"reference": own_server.image("static")})
    actor.run("mkdir /site; echo hi >/site/index.html; httpd -h /site")
    identity = workload_id()
    bind(space, editor=[identity])
    certificate = Authority.of_server(own_server, tmp_path).issue(identity).file
    # As `hibernal login` saves it for a server with its operator's certificate.
    saved = own_server.config | {
        "ca_file": str(operator_ca.file),
        "server_name": "hibernal.test",
        "gateway": "",
    }
    (tmp_path / "client.json").write_text(json.dumps(saved))
    assert connect(config=own_server.config_file, cert_file=certificate).whoami().user == identity
    for options in ({}, {"cert_file": certificate}, {"config": tmp_path / "client.json"}):
        handle = connect(space.name, **{"config": own_server.config_file} | options).get(actor.name)
        assert until(lambda handle=handle: handle.request("GET").text == "hi\n", "httpd")
    with pytest.raises(hibernal.ConfigError, match="cannot trust the server"):
        connect(config=own_server.config_file, ca_file=Authority(tmp_path).file).whoami()
    space.empty()


def test_the_config_is_found_as_the_command_line_finds_it(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HIBERNAL_CONFIG", "")
    user = unique("user")
    (tmp_path / "token").write_text(server.api.CreateToken(user=user).bearer)
    flags = ["--ca-file", server.config["ca_file"], "--token-file", tmp_path / "token"]
    server.cli("login", server.config["api"], *flags, env=None)
    with hibernal.Client() as client:
        assert client.whoami().user == user

    saved = tmp_path / "other.json"
    monkeypatch.setenv("HIBERNAL_CONFIG", str(saved))
    with pytest.raises(hibernal.ConfigError, match=r"cannot read .*other\.json.*hibernal login"):
        hibernal.Client()
    saved.write_text("[]")
    with pytest.raises(hibernal.ConfigError, match=r"not a client\.json"):
        hibernal.Client()
    saved.write_text("\ufeff" + json.dumps(server.config))
    with hibernal.Client() as client:
        assert client.whoami().global_role == "owner"
    for options, why in [
        ({"endpoint": server.config["api"], "ca_file": server.config["ca_file"]}, "needs token or cert_file"),
        ({"endpoint": f"https://{server.config['api']}"}, "HOST:PORT"),
        ({"token": "two words"}, "nothing else"),
        ({"ca_file": saved}, "holds no certificate"),
    ]:
        with pytest.raises(hibernal.ConfigError, match=why):
            hibernal.Client(**options).whoami()


def test_calls_carry_the_trace(connect, own_server):
    span = trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, False, trace.TraceFlags(1)))
    client = connect(config=own_server.config_file)
    with client.launch(image=own_server.image("static")) as box, trace.use_span(span):
        assert box.exec("echo $TRACEPARENT").stdout.startswith(f"00-{0xABC:032x}-")
