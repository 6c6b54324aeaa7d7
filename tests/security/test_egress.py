"""What each kind of rule lets through, and what happens to the rest."""

import socket

import grpc
import pytest

from rig.egress import (
    EVERYTHING,
    assert_refused,
    bearer,
    http,
    https,
    passthrough,
    raw_request,
    statuses,
    store_secret,
    tcp,
)

# Of curl.
UNRESOLVED, UNTRUSTED = 6, 60
DENIED = "TLSV1_ALERT_ACCESS_DENIED"
WEBSOCKET = """
import asyncio
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus
async def main():
    async with connect({url!r}, additional_headers={{"Authorization": "x"}}) as websocket:
        await websocket.send("hello" * 100_000)
        print(await websocket.recv() == "olleh" * 100_000)
try:
    asyncio.run(main())
except InvalidStatus as refusal:
    print(refusal.response.status_code)
"""


def via(site, port, address):
    """Has curl use an address for a site, without asking the resolver."""
    return "--resolve", f"{site.name}:{port}:{address}"


def test_nothing_leaves_without_a_policy_or_with_an_empty_one(agent, site):
    for _ in ("none", "empty"):
        assert agent.curl(site.https).exit == UNRESOLVED
        assert_refused(agent.curl(*via(site, 80, site.address), site.http), site.name)
        assert_refused(agent.curl(f"http://{site.address}"), site.address)
        assert DENIED in agent.wire("exchange", site.address, 443, tls=True, sni=site.name)
        agent.allow()
    assert site.connections == []


@pytest.mark.parametrize(
    ("scheme", "flag", "version"),
    [
        ("http", "--http1.0", "1"),
        ("http", "--http1.1", "1.1"),
        ("http", "--http2", "1.1"),
        ("http", "--http2-prior-knowledge", "2"),
        ("https", "--http1.1", "1.1"),
        ("https", "--http2", "2"),
    ],
)
def test_a_request_and_its_reply_pass_unchanged(agent, site, scheme, flag, version):
    agent.allow(http(site), https(site))
    site.app = lambda request: request.reply(418, "short and stout", {"x-reply": "yes"})
    report = "%{http_version} %{http_code} %header{x-reply}"
    url = f"{scheme}://{site.name}/a%20b/?c=d"
    said = agent.sh(f"curl -sS {flag} -X PUT -d body -H 'X-Mine: 1' -w ' {report}' '{url}'")
    assert said == f"short and stout {version} 418 yes"
    [request] = site.requests
    assert (request.method, request.path, request.body) == ("PUT", "/a%20b/?c=d", b"body")
    assert (request.headers["host"], request.headers["x-mine"]) == (site.name, "1")
    assert (request.sni, request.headers["upgrade"]) == (site.name if scheme == "https" else None, None)


def test_http_is_decided_for_each_request_on_its_authority(agent, internet):
    first, second, denied = internet.site(), internet.site(), internet.site()
    agent.allow(http(first, second))
    requests = [raw_request(site.name, last=site is denied) for site in (first, second, denied)]
    assert statuses(agent.wire("exchange", first.name, 80, "".join(requests))) == [200, 200, 403]
    assert [len(site.requests) for site in (first, second, denied)] == [1, 1, 0]
    assert_refused(
        agent.curl("--http2-prior-knowledge", "-H", f"Host: {denied.name}", first.http), denied.name
    )
    assert agent.curl("-H", f"Host: {second.name.upper()}", first.http).text == second.name


def test_a_rule_permits_only_its_own_protocol(agent, internet):
    plain, ended, passed = internet.site(), internet.site(), internet.site()
    agent.allow(http(plain, ports="all"), https(ended, ports="all"), passthrough(passed, ports="all"))
    assert DENIED in agent.wire("exchange", plain.name, 443, tls=True, sni=plain.name)
    for site in (ended, passed):
        assert_refused(agent.curl(site.http), site.name)
    assert plain.connections == ended.connections == passed.connections == []


def test_the_port_is_the_one_that_was_connected_to(agent, site):
    site.serve_http(8080)
    site.serve_http(8443, tls=True)
    agent.allow(http(site, ports=[8080]), https(site, ports=[8443]))
    assert_refused(agent.curl("-H", f"Host: {site.name}:8080", site.http), site.name)
    assert DENIED in agent.wire("exchange", site.name, 443, tls=True, sni=site.name)
    assert agent.curl("-H", f"Host: {site.name}:80", f"{site.http}:8080").status == 200
    assert agent.curl("-H", f"Host: {site.name}:443", f"{site.https}:8443").status == 200
    assert site.connections == [8080, 8443]


@pytest.mark.parametrize(("rule", "port"), [(http, 80), (https, 443), (passthrough, 443)])
def test_the_address_that_the_actor_chose_is_ignored(agent, internet, rule, port):
    named, chosen = internet.site(), internet.site()
    agent.allow(rule(named))
    url = named.http if rule is http else named.https
    assert agent.curl(*via(named, port, chosen.address), url).text == named.name
    assert chosen.connections == []


def test_a_wildcard_stands_for_exactly_one_label(agent, internet):
    names = ["a.wild.example", "wild.example", "a.b.wild.example", "a.notwild.example", "a.wild.example.com"]
    sites = [internet.site(name) for name in names]

    def outcomes():
        return [agent.curl(*via(site, 80, site.address), site.http).status for site in sites]

    agent.allow(http("*.wild.example"))
    assert outcomes() == [200, 403, 403, 403, 403]
    agent.allow(http("*"))
    assert outcomes() == [200] * 5
    assert_refused(agent.curl(f"http://{sites[0].address}"), sites[0].address)


@pytest.mark.parametrize("order", [list, reversed])
def test_the_closest_name_wins_and_then_a_listed_port(agent, space, site, order):
    wildcard = "*.example.com"
    ranked = [(host, ports) for host in (site.name, wildcard, "*") for ports in ([80], "all")]
    uri = store_secret(space, "won")
    rules = [
        http(host, ports=ports, inject=[{"header": f"x-{rank}", "credential_uri": uri}])
        for rank, (host, ports) in enumerate(ranked)
    ]
    every_header = [word for rank in range(len(rules)) for word in ("-H", f"x-{rank}: lost")]
    for best in range(len(rules)):
        agent.allow(*order(rules[best:]))
        assert agent.curl(*every_header, site.http).status == 200
        assert [name.lower() for name, value in site.last.headers.items() if value == "won"] == [f"x-{best}"]


def test_passthrough_shows_the_origins_own_certificate(agent, internet, ca):
    ended, passed = internet.site(), internet.site()
    agent.allow(https("*.example.com"), passthrough(passed))
    agent.sh(f"echo '{ca.pem.decode()}' >/tmp/origins.pem")

    def exits(roots):
        return [
            agent.curl("--cacert", roots, "--capath", "/none", site.https).exit for site in (ended, passed)
        ]

    assert exits("/tmp/origins.pem") == [UNTRUSTED, 0]
    assert exits("/.hibernal/gateway-ca.pem") == [0, UNTRUSTED]
    assert agent.curl("-X", "TRACE", "-H", "Host: anything", passed.https).status == 200
    assert passed.last.headers["host"] == "anything"


def test_an_origin_that_cannot_be_trusted_or_reached_is_a_503(agent, internet, ca, company_ca, stranger_ca):
    def showing(name, leaf):
        return internet.site(name, leaf=leaf)

    untrusted = [
        showing("stranger.example.com", stranger_ca.issue("stranger.example.com")),
        showing("expired.example.com", ca.issue("expired.example.com", expired=True)),
        showing("misnamed.example.com", ca.issue("another.example.com")),
    ]
    company = showing("company.example.com", company_ca.issue("company.example.com"))
    agent.allow(https("*.example.com", ports="all"))
    for site in untrusted:
        assert_refused(agent.curl(site.https), site.name, 503)
        assert (bool(site.connections), site.requests) == (True, [])
    assert agent.curl(company.https).text == company.name
    assert_refused(agent.curl(f"{company.https}:1"), company.name, 503)
    assert_refused(agent.curl("https://missing.example.com"), "missing.example.com", 503)


def test_upgrades_and_connect_are_refused_before_the_origin_is_dialled(agent, site):
    agent.allow(http(site), https(site))
    for scheme in ("ws", "wss"):
        assert agent.python(WEBSOCKET.format(url=f"{scheme}://{site.name}")) == "403"
    agent.allow(http(site, allow_websocket=True), https(site, allow_websocket=True))
    for url in (site.http, site.https):
        assert_refused(
            agent.curl("--http1.1", "-H", "Connection: upgrade", "-H", "Upgrade: ssh", url), site.name
        )
        tunnel = ["-X", "CONNECT", "--request-target", f"{site.name}:443"]
        assert_refused(agent.curl("--http1.1", *tunnel, url), site.name)
    assert site.connections == []


@pytest.mark.parametrize(("rule", "scheme"), [(http, "ws"), (https, "wss")])
def test_a_rule_may_allow_websocket(agent, space, site, rule, scheme):
    site.serve_websocket(9000, tls=rule is https)
    agent.allow(rule(site, ports=[9000], allow_websocket=True, inject=bearer(store_secret(space, "key"))))
    assert agent.python(WEBSOCKET.format(url=f"{scheme}://{site.name}:9000")) == "True"
    assert site.last.headers["authorization"] == "Bearer key"


def test_an_upgrade_that_the_origin_declines_opens_no_tunnel(agent, site):
    agent.allow(http(site, allow_websocket=True))
    upgrade = ["Connection: upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"]
    asking = raw_request(site.name, *upgrade, f"Sec-WebSocket-Key: {'A' * 22}==", last=False)
    replies = agent.wire("exchange", site.name, 80, asking + raw_request("denied.example.com"))
    assert statuses(replies) in ([200], [200, 403])
    assert [request.headers["host"] for request in site.requests] == [site.name]


@pytest.mark.parametrize("rule", [http, https])
def test_grpc_streams_both_ways_with_its_trailers(agent, space, site, rule):
    def chat(requests, context):
        context.set_trailing_metadata([("saw", dict(context.invocation_metadata())["authorization"][::-1])])
        yield from (request.upper() for request in requests)

    handlers = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
    site.serve_grpc(50051, "test.Echo", handlers, tls=rule is https)
    agent.allow(rule(site, ports=[50051], inject=bearer(store_secret(space, "key"))))
    channel = (
        "secure_channel(target, grpc.ssl_channel_credentials())"
        if rule is https
        else "insecure_channel(target)"
    )
    said = agent.python(f"""
import grpc, queue
target, requests = "{site.name}:50051", queue.Queue()
channel = grpc.{channel}
call = channel.stream_stream("/test.Echo/Chat")(iter(requests.get, None), 20, [("authorization", "x")])
for word in (b"one", b"two"):
    requests.put(word)
    print(next(call).decode())
requests.put(None)
print(list(call), dict(call.trailing_metadata())["saw"][::-1])
""")
    assert said.splitlines() == ["ONE", "TWO", "[] Bearer key"]


def every_rule_but_tcp(site):
    return http(site, ports=[1]), https(site, ports=[2]), passthrough(site, ports="all")


def test_tls_without_a_name_and_other_protocols_are_closed_with_no_data(agent, site):
    agent.allow(*every_rule_but_tcp(site))
    for port in (1, 2, 3):
        site.serve_echo(port, b"hello")
    for port in (2, 3):
        assert agent.wire("exchange", site.name, port, tls=True).startswith("handshake failed")
    postgres_starttls = "\0\0\0\x08\x04\xd2\x16\x2f"
    for port, opening in [(1, "SSH-2.0-OpenSSH_9.2\r\n"), (2, postgres_starttls), (3, postgres_starttls)]:
        assert agent.wire("exchange", site.name, port, opening) == ""
    assert site.connections == []


@pytest.mark.waits
def test_a_client_that_waits_for_the_server_to_speak_is_closed(new_agent, internet):
    agent, site = new_agent(), internet.site()
    site.serve_echo(25, b"220 ready\r\n")
    agent.allow(*every_rule_but_tcp(site))
    assert agent.wire("exchange", site.name, 25) == ""
    assert site.connections == []


def test_udp_and_ping_go_nowhere_even_if_everything_is_allowed(agent, internet, site):
    listeners = {port: internet.bind(site.address, port, socket.SOCK_DGRAM) for port in (53, 443)}
    agent.allow(EVERYTHING)
    controls = [["169.254.17.1", 53], ["127.0.0.1", 0]]
    outside = [[site.name, port] for port in (0, *listeners)]
    assert agent.wire("answering", *controls, *outside) == controls
    for listener in listeners.values():
        with pytest.raises(BlockingIOError):
            listener.recv(512, socket.MSG_DONTWAIT)


def test_a_tcp_rule_relays_anything_to_its_host_and_port(agent, internet):
    database, other = internet.site(), internet.site()
    for site, port in [(database, 5432), (database, 22), (other, 5432)]:
        site.serve_echo(port, b"hello ")
    agent.allow(tcp(database, ports=[5432]), https(other))
    assert agent.wire("exchange", database.name, 5432, "\0\xff ", half_close=True) == "hello \0\xff bye"
    assert agent.wire("exchange", database.name, 5432, half_close=True) == "hello bye"
    for host, port in [(database.name, 22), (other.name, 5432), (other.address, 5432)]:
        assert agent.wire("exchange", host, port, "\0\xff ", half_close=True) == ""
    assert (database.connections, other.connections) == ([5432, 5432], [])


def test_the_rule_for_everything_gives_real_addresses_and_any_tcp(agent, site):
    site.serve_echo(22, b"hello ")
    agent.allow(EVERYTHING)
    assert agent.sh(f"musl-resolve {site.name}") == site.address
    assert agent.curl("https://missing.example.org").exit == UNRESOLVED
    assert agent.wire("exchange", site.address, 22, half_close=True) == "hello bye"
    assert agent.curl(site.http).text == agent.curl(site.https).text == site.name


@pytest.mark.parametrize("rule", [http, https])
def test_a_change_reaches_the_next_request_of_an_open_connection(agent, site, rule):
    def revoke(request):
        agent.allow()
        request.reply(200)

    site.routes["/revoke"] = revoke
    agent.allow(rule(site))
    url = site.http if rule is http else site.https
    report = "-w '%{http_code} %{num_connects},' -o /dev/null -o /dev/null"
    assert agent.sh(f"curl -sS {report} {url}/revoke {url}/after") == "200 1,403 0,"


def test_one_actors_policy_does_nothing_for_another(agent, new_agent, space, site):
    agent.allow(http(site))
    address = agent.sh(f"musl-resolve {site.name}")
    assert_refused(new_agent(space).curl(*via(site, 80, address), site.http), site.name)


def test_an_actor_has_a_bounded_number_of_connections(agent, site):
    site.serve_echo(7, b"hello")
    agent.allow(tcp(site, ports=[7]), http(site))
    assert agent.wire("crowd", site.name, 7, 1025) == 1024
    assert agent.curl("--retry", 3, "--retry-all-errors", site.http).status == 200
