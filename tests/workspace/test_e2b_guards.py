"""Who may do what through the E2B API, what it refuses, and what its flags open."""

import base64
import contextlib
import gzip
import json
import os
import signal
import struct
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import e2b
import httpx
import pytest
from e2b import ALL_TRAFFIC, Sandbox

from rig.access import User, bind, running
from rig.api import refused
from rig.e2b import every, serving, variables
from rig.internet import ip
from rig.waiting import PATIENCE, until

# The image is busybox, which has no bash.
SHELL = ["/bin/sh", "-c"]
SHOW_HEADERS = "#!/bin/sh\necho\nenv | grep ^HTTP_\n"
# It is put on the loopback of the tests' own namespace.
ORIGIN = "10.77.0.1"


@pytest.fixture(scope="module")
def default(server):
    with serving(server, "static") as space:
        yield space


@pytest.fixture(scope="module")
def sandbox(default):
    """It serves its request's headers on port 8000. Tests must leave it running."""
    return with_app(Sandbox.create(timeout=900))


@pytest.fixture
def http(server):
    with client(server) as http:
        yield http


@pytest.fixture
def start_with(tmp_path_factory):
    """Starts a server with some flags, and points the SDK at it."""
    with contextlib.ExitStack() as stack:

        def start(*flags):
            server = stack.enter_context(running(tmp_path_factory, "--pool-memory", "0", *flags))
            return stack.enter_context(serving(server, "static"))

        yield start


@pytest.fixture
def origin(tmp_path):
    """Port 80 of the node, as `localhost` and as ORIGIN."""
    (tmp_path / "index.html").write_text("reached")
    ip(f"address add {ORIGIN}/32 dev lo")
    with ThreadingHTTPServer(("", 80), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=[0.02]).start()
        yield
        site.shutdown()
    ip(f"address delete {ORIGIN}/32 dev lo")


def client(server, **options):
    """It has no credential."""
    return httpx.Client(base_url=server.config["gateway"], trust_env=False, timeout=PATIENCE, **options)


def sh(sandbox, script):
    return sandbox.commands.run(script, shell=SHELL).stdout.strip()


def with_app(sandbox):
    sandbox.files.write("/www/cgi-bin/index.cgi", SHOW_HEADERS)
    sh(sandbox, "chmod +x /www/cgi-bin/*; busybox httpd -p 8000 -h /www")
    return sandbox


def envd(sandbox, holder=None):
    """The headers of a call to a sandbox, with its own token or another's."""
    return {"e2b-sandbox-id": sandbox.sandbox_id, "x-access-token": (holder or sandbox)._envd_access_token}


def traffic(sandbox, holder=None):
    return {
        "host": sandbox.get_host(8000),
        "e2b-traffic-access-token": (holder or sandbox).traffic_access_token,
    }


def framed(message):
    data = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


def frames(response):
    buffer = b""
    for chunk in response.iter_bytes():
        buffer += chunk
        while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
            yield json.loads(buffer[5:end])
            buffer = buffer[end:]


def start(http, sandbox, script, headers=None, **fields):
    request = framed({"process": {"cmd": "/bin/sh", "args": ["-c", script]}} | fields)
    return http.stream(
        "POST", "/process.Process/Start", headers=envd(sandbox) | (headers or {}), content=request
    )


def fetched(sandbox, address):
    return sh(sandbox, f"busybox wget -q -O - --header 'Host: localhost' http://{address}/ || true")


def stand_in_address(sandbox):
    """What the gateway's DNS gives for `localhost`, if the policy has that name."""
    return sh(sandbox, r"nslookup -type=a localhost | grep -o '198\.1[89][0-9.]*' || true")


def test_a_token_opens_one_sandbox_for_one_purpose_and_a_fork_has_its_own(sandbox, http):
    [fork] = sandbox.fork(timeout=900)

    def status(path, headers):
        return http.get(path, headers=headers).status_code

    assert [status("/health", envd(it)) for it in (sandbox, fork)] == [204, 204]
    assert [status("/", traffic(it)) for it in (sandbox, fork)] == [200, 200]
    for one, other in ((sandbox, fork), (fork, sandbox)):
        assert (status("/health", envd(one, other)), status("/", traffic(one, other))) == (401, 403)
    assert status("/health", envd(fork) | {"x-access-token": fork.traffic_access_token}) == 401
    assert status("/", traffic(fork) | {"e2b-traffic-access-token": fork._envd_access_token}) == 403
    assert status("/v2/sandboxes", {"x-api-key": fork._envd_access_token}) == 401
    assert status("/health", {"host": fork.get_host(49983), "x-access-token": fork._envd_access_token}) == 204

    watcher = http.post(
        "/filesystem.Filesystem/CreateWatcher", headers=envd(fork), json={"path": "/www"}
    ).json()
    poll = partial(http.post, "/filesystem.Filesystem/GetWatcherEvents", json=watcher)
    assert [poll(headers=envd(it)).status_code for it in (fork, sandbox)] == [200, 404]
    fork.kill()
    assert (status("/health", envd(fork)), status("/", traffic(fork))) == (502, 502)


def test_a_stranger_cannot_tell_whether_a_sandbox_exists(sandbox, http):
    for port, status in (("49983", 401), ("8000", 403)):
        real, made_up = (
            http.get("/health", headers={"e2b-sandbox-id": it, "e2b-sandbox-port": port})
            for it in (sandbox.sandbox_id, uuid.uuid4().hex)
        )
        assert (real.status_code, real.text) == (status, made_up.text)
    assert "--e2b-public-ports" in real.text
    assert http.get("/health", headers={"e2b-sandbox-id": "x"}).status_code == 400


def test_a_signed_url_is_for_one_path_direction_user_and_time(sandbox, http):
    sandbox.files.write("/tmp/signed", "text")
    url = httpx.URL(sandbox.download_url("/tmp/signed", use_signature_expiration=600))
    reply = http.get(url)
    assert (reply.text, reply.headers["content-disposition"]) == ("text", "attachment")
    assert http.get(url, headers={"host": sandbox.get_host(49983)}).text == "text"
    later = int(url.params["signature_expiration"]) + 1
    for reply in (
        http.get(url.copy_set_param("path", "/etc/passwd")),
        http.get(url.copy_set_param("username", "root")),
        http.get(url.copy_set_param("signature_expiration", later)),
        http.get(url.copy_remove_param("signature_expiration")),
        http.get(url.copy_with(path="/health"), headers={"e2b-sandbox-id": sandbox.sandbox_id}),
        http.get(url, headers={"e2b-sandbox-id": uuid.uuid4().hex}),
        http.post(url, content=b"changed"),
        http.get(sandbox.download_url("/tmp/signed", use_signature_expiration=-5)),
    ):
        assert reply.status_code == 401, reply.request.url
    with Sandbox.create() as new:
        assert http.post(new.upload_url("/tmp/signed"), content=b"new").status_code == 200
        assert (new.files.read("/tmp/signed"), sandbox.files.read("/tmp/signed")) == ("new", "text")


def test_a_port_is_reached_by_host_or_headers_and_sees_no_token(sandbox, http, server):
    assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.localhost:{http.base_url.port}"
    by_headers = traffic(sandbox) | envd(sandbox) | {"host": "gateway", "e2b-sandbox-port": "8000"}
    for headers in (traffic(sandbox), by_headers):
        seen = http.get("/", headers=headers | {"hibernal-token": server.token, "x-api-key": "the-apps"}).text
        assert "HTTP_X_API_KEY=the-apps" in seen
        assert ("TOKEN" in seen, "E2B" in seen) == (False, False), seen
    assert "X_ACCESS_TOKEN=own" in http.get("/", headers=traffic(sandbox) | {"x-access-token": "own"}).text


def test_http2_is_served_too(sandbox, server):
    with client(server, http1=False, http2=True) as http:
        assert http.get("/", headers=traffic(sandbox)).status_code == 200
        http.post("/files?path=/tmp/h2", headers=envd(sandbox), content=b"text").raise_for_status()
        with start(http, sandbox, "cat /tmp/h2") as response:
            _, data, _, end = frames(response)
    assert (response.http_version, base64.b64decode(data["event"]["data"]["stdout"]), end) == (
        "HTTP/2",
        b"text",
        {},
    )


def test_a_request_that_names_an_actor_is_never_taken_for_e2bs(sandbox, default, http, server):
    name = default.actor_of(sandbox).ref["name"]
    e2bs = envd(sandbox) | {"x-api-key": server.token, "hibernal-port": "8000"}
    for naming in ({"ate-target-actor": f"default/{name}"}, {"host": f"{name}.default.localhost"}):
        assert http.get("/health", headers=e2bs | naming).status_code == 401
        assert "E2B_SANDBOX_ID" in server.gateway.get("/", headers=e2bs | naming).text
    assert server.gateway.get("/health", headers=e2bs | {"ate-target-actor": "bad"}).status_code == 404


def test_a_key_has_its_users_role(sandbox, default, http, server):
    editor, viewer, stranger = User(server), User(server), User(server)
    bind(default, editor=[editor.name], viewer=[viewer.name])
    name = sandbox.sandbox_id
    assert sh(Sandbox.connect(name, api_key=editor.bearer), "echo in") == "in"
    shown = http.get(f"/sandboxes/{name}", headers={"x-api-key": viewer.bearer})
    assert (shown.json()["state"], "Token" in shown.text) == ("running", False)
    for call in (partial(Sandbox.connect, name, timeout=1), partial(Sandbox.kill, name), Sandbox.create):
        with pytest.raises(e2b.SandboxException, match="403"):
            call(api_key=viewer.bearer)
    with pytest.raises(e2b.SandboxException, match="403"):
        Sandbox.get_info(name, api_key=stranger.bearer)
    editor.revoke()
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.get_info(name, api_key=editor.bearer)


def test_only_what_e2b_made_is_a_sandbox(sandbox, default):
    template = default.server.api.GetActorTemplate(actor_template=default.named("base"))
    other = default.actor(template).get().metadata.uid.replace("-", "")
    assert [it.sandbox_id for it in every(Sandbox.list())] == [sandbox.sandbox_id]
    assert (Sandbox.kill(other), Sandbox.kill("not-an-id")) == (False, False)
    with pytest.raises(e2b.TemplateException, match="is a template"):
        Sandbox.delete_snapshot("base")
    for name in ("base", "Capital", "a" * 41):
        with pytest.raises(e2b.SandboxException, match="400: name"):
            sandbox.create_snapshot(name)


def test_a_sandbox_that_its_policy_suspends_is_still_running(sandbox, default):
    default.actor_of(sandbox).suspend()
    assert (sandbox.is_running(), sandbox.get_info().state) == (True, "running")
    assert sh(sandbox, "echo awake") == "awake"


def test_a_crashed_sandbox_says_so_and_keeps_its_deadline_after_a_failed_pause(default):
    with Sandbox.create() as crashed:
        actor, deadline = default.actor_of(crashed), crashed.get_info().end_at
        os.kill(actor.kernel_pid, signal.SIGKILL)
        actor.wait_for("CRASHED")
        assert not crashed.is_running()
        for call in (crashed.commands.list, crashed.pause):
            with pytest.raises(e2b.SandboxException, match="crashed"):
                call()
        assert crashed.get_info().end_at == deadline


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"template": "missing"}, "hibernal create e2b-template IMAGE --name missing"),
        ({"allow_internet_access": True}, "--e2b-egress all"),
        ({"network": {"allow_out": [ALL_TRAFFIC]}}, "--e2b-egress all"),
        ({"network": {"allow_out": ["example.com"], "deny_out": [ALL_TRAFFIC]}}, "--e2b-egress listed"),
        ({"network": {"deny_out": ["192.0.2.1"]}}, "denyOut"),
        ({"network": {"allow_public_traffic": True}}, "--e2b-public-ports"),
        ({"network": {"mask_request_host": "a"}}, "maskRequestHost"),
        ({"network": {"expose_localhost_ports": True}}, "exposeLocalhostPorts"),
        ({"network": {"rules": {"example.com": [{"transform": {"headers": {"a": "b"}}}]}}}, "rules"),
        ({"volume_mounts": {"/data": "volume"}}, "volumeMounts"),
        ({"mcp": {"fetch": {}}}, "mcp"),
        ({"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}}, "iam"),
        ({"memory_mb": 4096}, "fixed by the template"),
        ({"envs": {"A=B": "c"}}, "envVars"),
        ({"timeout": -1}, "cannot read the request"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(sandbox, options, words):
    with pytest.raises(e2b.SandboxException, match=words):
        Sandbox.create(**options)
    assert len(every(Sandbox.list())) == 1


def test_older_paths_are_served_and_other_calls_say_that_they_are_not(sandbox, http, server):
    key = {"x-api-key": server.token}
    made = http.post("/sandboxes", headers=key, json={"templateID": "base", "secure": True})
    at = f"/sandboxes/{made.json()['sandboxID']}"
    steps = [http.post(f"{at}/{it}", headers=key) for it in ("pause", "resume", "connect")]
    assert [it.status_code for it in (made, *steps, http.delete(at, headers=key))] == [
        201,
        204,
        201,
        200,
        204,
    ]

    for path, headers in (("/volumes", key), (f"{at}/logs", key), ("/envs", envd(sandbox))):
        reply = http.get(path, headers=headers)
        assert (reply.status_code, path in reply.json()["message"]) == (501, True)
    for query in ("limit=101", "state=gone", "order=up", "startedAfter=today"):
        assert http.get(f"/v2/sandboxes?{query}", headers=key).status_code == 400


def test_a_command_is_found_by_tag_and_its_quiet_stream_is_kept_alive(sandbox, http):
    with start(http, sandbox, "exec sleep 900", {"keepalive-ping-interval": "1"}, tag="quiet") as response:
        events = frames(response)
        assert [list(next(events)["event"]) for _ in range(2)] == [["start"], ["keepalive"]]
        request = {"process": {"tag": "quiet"}, "signal": "SIGNAL_SIGTERM"}
        http.post("/process.Process/SendSignal", headers=envd(sandbox), json=request).raise_for_status()
        *_, last, end = events
    assert (last["event"]["end"]["exitCode"], last["event"]["end"]["exited"], end) == (-1, False, {})


def test_an_unread_command_finishes_and_says_what_was_skipped(sandbox, http):
    size = 64 << 20
    with start(http, sandbox, f"head -c {size} /dev/zero; touch /tmp/finished") as response:
        until(lambda: sandbox.files.exists("/tmp/finished"), "the command to go on", interval=0.25)
        _, *data, last, _ = frames(response)
    received = sum(len(base64.b64decode(it["event"]["data"]["stdout"])) for it in data)
    assert f" {size - received} bytes of output" in last["event"]["end"]["error"]


def test_a_bad_upload_leaves_the_old_file(sandbox, http):
    sandbox.files.write("/tmp/old", "old")
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + b"new" * 100
    for headers, content in (
        ({"content-encoding": "gzip"}, gzip.compress(b"new" * 100000)[:-4]),
        ({"content-encoding": "gzip"}, b"this is not gzip"),
        ({"content-encoding": "br"}, b"new"),
        ({"content-type": "multipart/form-data; boundary=b"}, form),
        ({"content-type": "multipart/form-data; boundary=b"}, b"--b\r\nlong: " + b"a" * (1 << 20)),
        ({"content-type": "multipart/form-data"}, form),
    ):
        reply = http.post("/files?path=/tmp/old", headers=envd(sandbox) | headers, content=content)
        assert (reply.status_code, sandbox.files.read("/tmp/old")) == (400, "old"), headers


def test_a_bad_message_is_refused(sandbox, http):
    for content in (b"", b"\0\0", b"\0\xff\xff\xff\xff", b"\1\0\0\0\2{}", framed([]), framed({"process": 1})):
        [end] = frames(http.post("/process.Process/Start", headers=envd(sandbox), content=content))
        assert end["error"]["code"] == "invalid_argument", content
    for content in (b"{", b" " * (9 << 20)):
        reply = http.post("/filesystem.Filesystem/Stat", headers=envd(sandbox), content=content)
        assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument")


def test_a_large_file_passes_in_bounded_memory(sandbox, http, server):
    def resident():
        with open(f"/proc/{server.process.pid}/statm") as statm:
            return int(statm.read().split()[1]) * 4096

    size, samples = 192 << 20, [resident()]

    def body():
        for _ in range(size >> 20):
            samples.append(resident())
            yield bytes(1 << 20)

    http.post("/files?path=/tmp/large", headers=envd(sandbox), content=body()).raise_for_status()
    with http.stream("GET", "/files?path=/tmp/large", headers=envd(sandbox)) as response:
        samples += [resident() for _ in response.iter_raw(1 << 20)]
    sandbox.files.remove("/tmp/large")
    assert response.num_bytes_downloaded == size
    assert max(samples) - samples[0] < size / 2


def test_polled_watchers_are_limited(sandbox):
    watchers = [sandbox.files.watch_dir("/www") for _ in range(32)]
    with pytest.raises(e2b.RateLimitException, match="32 watchers"):
        sandbox.files.watch_dir("/www")
    for watcher in watchers:
        watcher.stop()
    sandbox.files.watch_dir("/www").stop()


def test_by_default_a_sandbox_has_no_egress(sandbox, default):
    with refused("NOT_FOUND"):
        default.server.api.GetActorEgressPolicy(actor=default.actor_of(sandbox).ref, name="default")
    with pytest.raises(e2b.SandboxException, match="--e2b-egress"):
        sandbox.update_network({"allow_out": ["localhost"]})
    assert stand_in_address(sandbox) == ""


def test_listed_egress_user_atespaces_and_a_restart(start_with, origin):
    server = start_with(
        "--e2b-egress", "listed", "--egress-allow-private", "127.0.0.1", "--user-atespaces"
    ).server
    sandbox = Sandbox.create(network={"allow_out": ["LOCALHOST", "*.example.com"], "deny_out": [ALL_TRAFFIC]})
    address = stand_in_address(sandbox)
    assert fetched(sandbox, address) == "reached"
    sandbox.update_network({})
    assert (fetched(sandbox, address), stand_in_address(sandbox)) == ("", "")
    sandbox.update_network({"allow_out": ["localhost"]})
    assert fetched(sandbox, stand_in_address(sandbox)) == "reached"
    for network, words in (
        ({"allow_out": [ORIGIN]}, "not a host name"),
        ({"allow_out": [ALL_TRAFFIC]}, "all`"),
    ):
        with pytest.raises(e2b.SandboxException, match=words):
            sandbox.update_network(network)

    user = User(server)
    assert not Sandbox.kill(sandbox.sandbox_id, api_key=user.bearer)
    server.cli("create", "e2b-template", server.image("static"), "-a", user.api.SignIn().atespace)
    with Sandbox.create(api_key=user.bearer) as own:
        assert [it.sandbox_id for it in every(Sandbox.list(api_key=user.bearer))] == [own.sandbox_id]

    sandbox.files.write("/tmp/kept", "text")
    server.restart()
    with client(server) as http:
        assert http.get("/files?path=/tmp/kept", headers=envd(sandbox)).text == "text"
    assert Sandbox.get_info(sandbox.sandbox_id, api_url=variables(server)["E2B_API_URL"]).state == "running"


def test_open_egress_and_public_ports(start_with, origin):
    flags = ["--e2b-egress", "all", "--egress-allow-private", ORIGIN, "--e2b-public-ports"]
    server = start_with(*flags, "--domain", "example.com").server
    public = with_app(Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}))
    closed = with_app(Sandbox.create(allow_internet_access=False, network={"allow_public_traffic": False}))
    assert (fetched(public, ORIGIN), fetched(closed, ORIGIN)) == ("reached", "")
    closed.update_network({"allow_internet_access": True})
    assert fetched(closed, ORIGIN) == "reached"

    public.pause()
    assert ".example.com:" in public.get_host(8000)
    with client(server) as http:
        assert [
            http.get("/", headers={"host": it.get_host(8000)}).status_code for it in (public, closed)
        ] == [200, 403]
        assert http.get("/", headers=traffic(closed)).status_code == 200
        assert http.get("/health", headers={"host": public.get_host(49983)}).status_code == 401
