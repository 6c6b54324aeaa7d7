"""The chart's routers. Pods here stay unscheduled, and their status names a site that the test serves."""

import contextlib
import ssl
import threading
import time

import grpc
import httpx
import pytest
from websockets.sync.client import connect

from rig.atespace import MIB
from rig.origin import Site
from rig.pod_model import PAST, POD, SANDBOX, condition, uid_of, unscheduled
from rig.router import RBAC, account, charts_routers, client, free_port, own_router
from rig.waiting import PATIENCE, until

TIMEOUT, LAST_USED = "hibernal/idle-timeout", "hibernal.internal/last-used"
IDLE = {"annotations": {TIMEOUT: "8s"}}
PROXY = {"apiGroups": ["agents.x-k8s.io"], "resources": ["sandboxes/proxy"], "verbs": ["create"]}


@pytest.fixture
def new_site(kubernetes):
    with contextlib.ExitStack() as sites:

        def new(name):
            host = kubernetes.site.network.host()
            site = Site(name, host.address, kubernetes.authority.issue(name), host.inside)
            site.serve_http(8888)
            return sites.enter_context(contextlib.closing(site))

        yield new


@pytest.fixture
def site(namespace, new_site):
    """What answers for the Sandbox `box`."""
    site = new_site("box")
    namespace.create(SANDBOX, "box", podTemplate=unscheduled())
    namespace.play_kubelet("box", address=site.address)
    return site


@pytest.fixture
def url(kubernetes, kubelet):
    return charts_routers(kubernetes)[0]


@pytest.fixture
def token(namespace):
    return namespace.kubernetes.token(namespace.name, account(namespace), "sandbox-router")


@pytest.fixture
def http(url, namespace, token):
    with client(url, namespace, "box", token) as http:
        yield http


def refusal(reply):
    return reply.status_code, reply.json()["detail"]


def test_a_request_reaches_the_pod_as_it_was_sent(http, site, url, kubernetes):
    site.app = lambda request: request.reply(418, request.body[::-1], {"x-own": "kept"})
    path, body = "/download/a%2Fb%20c/%2E%2E//d?x=%26&y", bytes(range(256)) * (8 * MIB // 256)
    reply = http.put(path, content=body, headers={"x-sandboxd-token": "inner", "x-forwarded-for": "forged"})
    assert (reply.status_code, reply.headers["x-own"], reply.content) == (418, "kept", body[::-1])
    assert (site.last.method, site.last.path, site.last.port) == ("PUT", path, 8888)

    seen = site.last.headers
    assert (seen["host"], seen["x-sandboxd-token"]) == ("localhost", "inner")
    assert http.headers["authorization"].split()[1] not in str(seen)
    forwarded = [seen.get_all(f"x-forwarded-{it}") for it in ("for", "host", "proto")]
    assert forwarded == [[kubernetes.site.network.address], [url.removeprefix("http://")], ["http"]]

    http.get("/", headers={"x-sandbox-port": "80"})
    assert site.last.port == 80
    assert httpx.get(f"{url}/healthz", trust_env=False).json() == {"status": "ok"}


def test_websockets_and_grpc_pass(http, site, url):
    site.serve_websocket(9000)
    headers = {name: value for name, value in http.headers.items() if name.startswith(("x-", "auth"))}
    options = {"additional_headers": headers | {"x-sandbox-port": "9000"}, "origin": url, "proxy": None}
    with connect(url.replace("http", "ws"), **options) as websocket:
        websocket.send("abc")
        assert websocket.recv(PATIENCE) == "cba"
    assert "origin" not in site.last.headers

    def chat(requests, context):
        assert "authorization" not in dict(context.invocation_metadata())
        yield from (request.upper() for request in requests)
        context.abort(grpc.StatusCode.DATA_LOSS, "its own")

    site.serve_grpc(9090, "test.Echo", {"Chat": grpc.stream_stream_rpc_method_handler(chat)})
    with grpc.insecure_channel(url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]) as channel:

        def call(**changed):
            metadata = list((headers | {"x-sandbox-port": "9090"} | changed).items())
            said = []
            with pytest.raises(grpc.RpcError) as end:
                said.extend(channel.stream_stream("/test.Echo/Chat")(iter([b"a", b"b"]), metadata=metadata))
            return said, end.value.code().name, end.value.details()

        assert call() == ([b"A", b"B"], "DATA_LOSS", "its own")
        assert call(authorization="Bearer wrong")[:2] == ([], "UNAUTHENTICATED")
        assert "there is no such Sandbox" in call(**{"x-sandbox-id": "other"})[2]


def test_only_those_whom_kubernetes_allows_get_in(url, site, namespace, kubernetes, token):
    def get(token, sandbox="box", **headers):
        with client(url, namespace, sandbox, token) as http:
            return http.get("/", headers=headers)

    def token_of(rules, *audiences):
        return kubernetes.token(namespace.name, account(namespace, rules), *audiences)

    for stranger in (None, "made-up", token_of(None, "another-audience")):
        for sandbox in ("box", "absent"):
            reply = get(stranger, sandbox)
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    status, detail = refusal(get(token_of([])))
    assert (status, "may not create sandboxes/proxy" in detail) == (403, True)
    assert get(token, **{"x-sandbox-namespace": "default"}).status_code == 403
    assert not site.requests

    for allowed in (token, token_of(None), kubernetes.tokens["admin"]):
        assert get(allowed).text == "box"
    with client(url, namespace, "box", token_of([PROXY | {"resourceNames": ["box"]}])) as http:
        # On one connection, which remembers whom it let in.
        assert http.get("/").text == "box"
        assert http.get("/", headers={"x-sandbox-id": "other"}).status_code == 403
        assert http.get("/", headers={"authorization": "Bearer made-up"}).status_code == 401


def test_no_header_leads_anywhere_but_to_the_named_sandboxs_pod(http, site, new_site, namespace):
    other = new_site("other")
    namespace.create(SANDBOX, "other", podTemplate=unscheduled())
    namespace.play_kubelet("other", address=other.address)
    assert http.get("/", headers={"x-sandbox-pod-ip": other.address, "host": other.address}).text == "box"
    assert http.get("/", headers={"x-sandbox-uid": uid_of(namespace.get(SANDBOX, "box"))}).text == "box"
    status, detail = refusal(
        http.get("/", headers={"x-sandbox-uid": uid_of(namespace.get(SANDBOX, "other"))})
    )
    assert (status, "another uid" in detail) == (502, True)
    assert not other.connections

    for header, values in {
        "id": ["", "Box", "box.other", "../box", "b" * 64],
        "namespace": ["", "a_b"],
        "port": ["0", "65536", "http", "+80"],
        "pod-ip": ["other", "127.0.0.1", "::ffff:127.0.0.1", "fe80::1", "224.0.0.1", "0.0.0.0"],
    }.items():
        for value in values:
            status, detail = refusal(http.get("/", headers={f"x-sandbox-{header}": value}))
            assert (status, f"x-sandbox-{header}" in detail) == (400, True), value


def test_a_sandbox_that_cannot_answer_is_a_502_that_says_why(http, site, namespace):
    namespace.create(SANDBOX, "asleep", podTemplate=unscheduled(), operatingMode="Suspended")
    namespace.create(SANDBOX, "expired", podTemplate=unscheduled(), shutdownTime=PAST)
    namespace.create(SANDBOX, "invalid", podTemplate=unscheduled(container={"name": "Not A Name"}))
    namespace.create(SANDBOX, "failed", podTemplate=unscheduled())
    namespace.play_kubelet("failed", "Failed", address=site.address)
    namespace.create(SANDBOX, "host", podTemplate=unscheduled(hostNetwork=True))
    namespace.play_kubelet("host", address=site.address)
    namespace.pool("main", 1)
    [member] = namespace.warm("main", 1, site.address)
    for sandbox, phrase in {
        "absent": "no such Sandbox",
        "asleep": "it is suspended",
        "expired": "shutdownTime has passed",
        "invalid": "Not A Name",
        "failed": "its Pod has failed",
        "host": "hostNetwork",
        member: "nobody has claimed it",
    }.items():
        status, detail = refusal(http.get("/", headers={"x-sandbox-id": sandbox}))
        assert (status, phrase in detail) == (502, True), detail
    assert not site.connections

    namespace.claim("mine", "main")
    assert http.get("/", headers={"x-sandbox-id": namespace.bound("mine")}).status_code == 200
    status, detail = refusal(http.get("/", headers={"x-sandbox-port": "81"}))
    assert (status, "must listen on 0.0.0.0:81" in detail) == (502, True)


def test_requests_follow_the_sandbox_to_its_next_pod(http, site, new_site, namespace, background):
    arrived, never = threading.Event(), threading.Event()
    site.routes["/slow"] = lambda _: (arrived.set(), never.wait(PATIENCE))
    assert http.get("/").text == "box"
    slow = background(http.post, "/slow")
    assert arrived.wait(PATIENCE)
    first = uid_of(namespace.get(POD, "box"))
    namespace.delete(POD, "box")
    status, detail = refusal(slow.result())
    assert (status, "its Pod has gone" in detail) == (502, True)
    never.set()

    waiting = background(http.get, "/", headers={"x-sandbox-pod-ip": site.address})
    namespace.wait(POD, "box", lambda it: uid_of(it) != first)
    namespace.play_kubelet("box", address=new_site("next").address)
    assert waiting.result().text == "next"


def test_an_idle_sandbox_is_suspended_and_a_request_resumes_it(http, site, namespace, token, background):
    namespace.pool("main", 2, podTemplate=unscheduled(IDLE))
    members = namespace.warm("main", 2, site.address)
    namespace.claim("mine", "main")
    busy = namespace.bound("mine")

    def mode(sandbox):
        return namespace.get(SANDBOX, sandbox)["spec"]["operatingMode"]

    arrived, done = threading.Event(), threading.Event()
    site.routes["/slow"] = lambda request: (arrived.set(), done.wait(PATIENCE), request.reply(200, "late"))
    slow = background(http.get, "/slow", headers={"x-sandbox-id": busy})
    assert arrived.wait(PATIENCE)
    # Its last use comes later than the start of the slow request.
    time.sleep(1)
    namespace.create(SANDBOX, "idle", IDLE, podTemplate=unscheduled())
    namespace.play_kubelet("idle", address=site.address)
    assert http.get("/", headers={"x-sandbox-id": "idle"}).status_code == 200
    namespace.reaches(SANDBOX, "idle", "PodTerminated", "Suspended")
    assert "8s with no request" in namespace.event(SANDBOX, "idle", "SandboxIdle")["message"]
    assert {mode(it) for it in (*members, "box")} == {"Running"}
    done.set()
    assert slow.result().text == "late"

    def ask(url):
        with client(url, namespace, "idle", token) as http:
            return http.post("/", content="kept").status_code

    asked = [background(ask, url) for url in charts_routers(namespace.kubernetes) * 5]
    namespace.play_kubelet("idle", address=site.address)
    assert [it.result() for it in asked] == [200] * 10
    assert (site.last.body, condition(namespace.get(SANDBOX, "idle"))["status"]) == (b"kept", "True")


def test_a_new_timeout_counts_from_when_it_is_set(namespace, site):
    def annotate(annotations):
        namespace.kubernetes.patch(namespace.path(SANDBOX, "box"), {"metadata": {"annotations": annotations}})

    def last_used(it):
        return it["metadata"].get("annotations", {}).get(LAST_USED, "")

    annotate({TIMEOUT: "10"})
    namespace.fault(SANDBOX, "box", "InvalidConfiguration", 'idle-timeout is "10"')
    annotate({TIMEOUT: "10m", LAST_USED: f"{PAST} 86400s"})
    namespace.wait(SANDBOX, "box", lambda it: last_used(it).endswith(" 600s") and PAST not in last_used(it))
    annotate({TIMEOUT: None})
    assert namespace.wait(SANDBOX, "box", lambda it: not last_used(it))["spec"]["operatingMode"] == "Running"


def test_open_access_takes_a_flag_and_tls_a_certificate(site, namespace, kubernetes, token):
    address, secure = kubernetes.site.network.address, free_port()
    leaf, trust = (
        kubernetes.authority.issue(address),
        ssl.create_default_context(cafile=kubernetes.authority.file),
    )
    tls = [f"--tls-addr={address}:{secure}", f"--tls-cert={leaf.cert_file}", f"--tls-key={leaf.key_file}"]

    def status(url, token=None):
        with client(url, namespace, "box", token, verify=trust) as http:
            return http.get("/").status_code

    for flags, expected in {
        (): [401, 401],
        ("--open-to=port-forward",): [200, 401],
        ("--open-to=everyone",): [200, 200],
    }.items():
        with own_router(kubernetes, *flags, *tls) as port:
            assert [status(f"http://{host}:{port}") for host in ("127.0.0.1", address)] == expected
            assert status(f"https://{address}:{secure}", token) == 200
            assert site.last.headers["x-forwarded-proto"] == "https"


def test_a_request_waits_only_so_long(namespace, kubernetes, token):
    namespace.create(SANDBOX, "box", podTemplate=unscheduled())
    namespace.reaches(SANDBOX, "box", "DependenciesNotReady")
    with (
        own_router(kubernetes, "--wake-timeout=100ms") as port,
        client(f"http://127.0.0.1:{port}", namespace, "box", token) as http,
    ):
        status, detail = refusal(http.get("/"))
    assert (status, "Sandbox" in detail and "100ms" in detail) == (502, True), detail


def test_a_withdrawn_right_ends_on_an_open_connection(url, site, namespace, kubernetes):
    name = account(namespace)
    with client(url, namespace, "box", kubernetes.token(namespace.name, name)) as http:
        assert http.get("/").status_code == 200
        kubernetes.delete(f"{RBAC}/{namespace.name}/rolebindings/{name}")
        until(lambda: http.get("/").status_code == 403, "the right to end", interval=0.2)
