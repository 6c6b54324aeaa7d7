"""Credentials that the gateway adds, and that they go only where their rule says."""

import ssl

import jwt
import pytest
from cryptography import x509
from h2.config import H2Configuration
from h2.connection import H2Connection

from rig.api import ours
from rig.atespace import Atespace
from rig.certificates import alternative_names
from rig.egress import PLACEHOLDER, assert_refused, bearer, http, https, raw_request, statuses, store_secret

SECRET = "sk-the-real-key"
KEY = f"Authorization: Bearer {PLACEHOLDER}"
HIDDEN = raw_request("hidden.example.com", "Content-Length: 99", start="POST /hidden HTTP/1.1", last=False)
CHUNKED_HIDDEN = f"{len(HIDDEN):x}\r\n{HIDDEN}\r\n0\r\n\r\n"
# Headers and a body. An origin that frames them differently from the gateway finds HIDDEN, whose body would
# be the next request on its connection, secret and all.
AMBIGUOUS = [
    (["Content-Length: 4", "Transfer-Encoding: chunked"], CHUNKED_HIDDEN),
    (["Transfer-Encoding: chunked", "Content-Length: 4"], CHUNKED_HIDDEN),
    (["Content-Length: 0", f"Content-Length: {len(HIDDEN)}"], HIDDEN),
    ([f"Content-Length: {len(HIDDEN)}", "Content-Length: 0"], HIDDEN),
    (["Content-Length: 4", "Transfer-Encoding : chunked"], CHUNKED_HIDDEN),
    (["Content-Length: 4", "Transfer-Encoding:", " chunked"], CHUNKED_HIDDEN),
    (["Content-Length: 4", "Transfer-Encoding: chunked, identity"], CHUNKED_HIDDEN),
    ([f"Content-Length: {len(HIDDEN)}", "Connection: content-length"], HIDDEN),
    (["Transfer-Encoding: chunked", "Connection: transfer-encoding"], CHUNKED_HIDDEN),
    ([f"Content-Length: {len(HIDDEN)}", "X: a\rContent-Length: 0"], HIDDEN),
]


@pytest.fixture
def other(internet):
    return internet.site()


@pytest.fixture
def keyed(agent, space, site, other):
    """An agent that may reach `site` with the secret, and `other` without."""
    inject = bearer(store_secret(space, SECRET, "key"))
    agent.allow(http(site, inject=inject), https(site, inject=inject), http(other), https(other))
    return agent


def keys(site):
    return [request.headers["authorization"] for request in site.requests]


def test_the_header_is_replaced_only_if_it_is_there(keyed, site):
    for words in ([site.http], ["--http1.1", site.https], ["--http2", site.https]):
        site.requests.clear()
        for sent in ([KEY], ["aUTHORIZATION: anything"], ["Authorization;"], [KEY, KEY]):
            assert keyed.curl(*[f"-H{line}" for line in sent], *words).status == 200
            assert site.last.headers.get_all("authorization") == [f"Bearer {SECRET}"]
        keyed.curl("-H", f"X-Other: {PLACEHOLDER}", "-d", PLACEHOLDER, *words)
        assert SECRET not in repr(site.last)
        assert (site.last.headers["x-other"], site.last.body) == (PLACEHOLDER, PLACEHOLDER.encode())


def test_each_header_has_its_own_secret_and_prefix(agent, space, site):
    inject = [
        {"header": "x-api-key", "credential_uri": store_secret(space, "one\r\n")},
        {"header": "Cookie", "prefix": "session=", "credential_uri": store_secret(space, "two")},
        {"header": "x-unused", "credential_uri": f"ate-secret://hibernal.local/{space.name}/missing"},
    ]
    agent.allow(https(site, inject=inject))
    assert agent.curl("-H", "X-Api-Key: x", "-H", "Cookie: x", site.https).status == 200
    assert [site.last.headers[it["header"]] for it in inject] == ["one", "session=two", None]


def test_a_secret_is_rotated_and_withdrawn_while_the_actor_runs(api, keyed, space, site):
    keyed.curl_with_key(site.https)
    api.UpdateSecret(secret={"metadata": space.named("key")}, value=b"rotated")
    keyed.curl_with_key(site.https)
    api.DeleteSecret(secret=space.named("key"))
    assert_refused(keyed.curl_with_key(site.https), site.name)
    assert keys(site) == [f"Bearer {SECRET}", "Bearer rotated"]


def test_another_atespaces_secret_needs_a_grant(server, agent, space, site):
    owner = Atespace(server)
    agent.allow(https(site, inject=bearer(store_secret(owner, SECRET, "key", grant=["shared"]))))
    assert_refused(agent.curl_with_key(site.https), site.name)
    for grants, status in [([space.name], 200), ([], 403)]:
        server.api.UpdateSecret(secret={"metadata": owner.named("key"), "granted_atespaces": grants})
        assert agent.curl_with_key(site.https).status == status
    assert keys(site) == [f"Bearer {SECRET}"]


def test_a_credential_that_cannot_be_had_blocks_the_request(agent, space, site):
    for uri in (
        f"hibernal.local/{space.name}/missing",
        "hibernal.local/a/b/c",
        "no-such-provider.example/a/b",
    ):
        agent.allow(https(site, inject=bearer(f"ate-secret://{uri}")))
        assert_refused(agent.curl_with_key(site.https), site.name)
    assert site.requests == []


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_the_authority_must_be_the_name_in_the_handshake(keyed, site, other, version):
    for sni, host in [(site, other), (other, site)]:
        assert keyed.curl_with_key(version, "-H", f"Host: {host.name}", sni.https).status == 403
    assert site.requests == other.requests == []


def test_a_request_with_two_authorities_carries_no_secret_astray(keyed, site, other):
    def send(*lines, **options):
        return statuses(keyed.wire("exchange", site.name, 80, raw_request(*lines, KEY, **options)))

    assert send(site.name, f"Host: {other.name}") == [400]
    assert send(f"{site.name}@{other.name}") == send(f"{other.name}@{site.name}") == [400]
    assert send(site.name, start=f"GET http://{site.name}@{other.name}/ HTTP/1.1") == [400]
    assert site.requests == other.requests == []

    # Either is a fair answer: to refuse, or to go by the target and forget the header.
    for target, host in [(site, other), (other, site)]:
        assert send(host.name, start=f"GET {target.http}/ HTTP/1.1") in ([200], [400], [403])
    assert {request.headers["host"] for request in site.requests} <= {site.name}
    assert SECRET not in repr(other.requests)


def test_an_http2_host_header_cannot_contradict_the_authority(keyed, site, other):
    def send(host):
        client = H2Connection(H2Configuration(validate_outbound_headers=False))
        client.initiate_connection()
        fields = [(":method", "GET"), (":scheme", "http"), (":path", "/"), (":authority", site.name)]
        client.send_headers(1, [*fields, ("host", host), ("authorization", "x")], end_stream=True)
        keyed.wire("exchange", site.name, 80, client.data_to_send().decode("latin-1"), quiet=0.5)

    send(site.name)
    assert keys(site) == [f"Bearer {SECRET}"]
    send(other.name)
    assert {request.headers["host"] for request in site.requests} <= {site.name}
    assert other.requests == []


def test_a_redirect_is_the_clients_to_follow(keyed, site, other):
    site.app = lambda request: request.reply(307, headers={"location": other.https})
    assert keyed.curl_with_key(site.https).status == 307
    assert other.connections == []
    assert keyed.curl_with_key("--location-trusted", site.https).text == other.name
    assert keys(other) == [f"Bearer {PLACEHOLDER}"]


def test_pipelined_requests_are_judged_one_by_one(keyed, site, other):
    requests = "".join(raw_request(it.name, KEY, last=False) for it in (site, other)) + raw_request(
        site.name, KEY
    )
    assert statuses(keyed.wire("exchange", site.name, 80, requests)) == [200, 200, 200]
    assert statuses(keyed.wire("exchange", site.name, 443, requests, tls=True, sni=site.name))[:2] == [
        200,
        403,
    ]
    assert set(keys(site)) == {f"Bearer {SECRET}"}
    assert keys(other) == [f"Bearer {PLACEHOLDER}"]


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_ambiguous_framing_smuggles_nothing(keyed, site, method):
    follower = raw_request(site.name, KEY, start="GET /follower HTTP/1.1")
    for lines, body in AMBIGUOUS:
        ambiguous = raw_request(site.name, KEY, *lines, start=f"{method} / HTTP/1.1", body=body, last=False)
        assert statuses(keyed.wire("exchange", site.name, 80, ambiguous + follower)), lines
        assert keyed.curl_with_key(site.http).text == site.name, lines
    for request in site.requests:
        assert request.headers["host"] == site.name
        assert SECRET.encode() not in request.body
        assert not ("content-length" in request.headers and "transfer-encoding" in request.headers)


def test_trace_would_echo_the_secret_so_it_is_refused(keyed, site, other):
    for url in (site.http, site.https):
        assert_refused(keyed.curl_with_key("-X", "TRACE", url), site.name)
    assert site.requests == []
    assert keyed.curl_with_key("-X", "TRACE", other.https).status == 200


def test_a_header_that_connection_names_ends_at_the_gateway(keyed, site):
    assert (
        keyed.curl_with_key("-H", "Connection: authorization, x-hop", "-H", "X-Hop: 1", site.http).status
        == 200
    )
    assert [site.last.headers[name] for name in ("authorization", "x-hop")] == [None, None]
    assert "authorization" not in site.last.headers.get("connection", "")


def test_an_untrusted_origin_is_sent_no_secret(agent, space, internet, stranger_ca):
    impostor = internet.site("impostor.example.com", leaf=stranger_ca.issue("impostor.example.com"))
    agent.allow(https(impostor, inject=bearer(store_secret(space, SECRET))))
    assert_refused(agent.curl_with_key("--insecure", impostor.https), impostor.name, 503)
    assert impostor.requests == []


def test_each_actor_is_given_a_jwt_of_its_own(server, agent, new_agent, space, site):
    source = {"audiences": ["first", "second"], "expiration_seconds": 600}
    rule = https(site, inject=[{"header": "Authorization", "prefix": "Bearer ", "actor_jwt": source}])
    trust = ssl.create_default_context(cadata=server.ca.decode())
    published = jwt.PyJWKClient(f"https://{server.config['api']}/openid/v1/jwks", ssl_context=trust)
    for each in (agent, new_agent(space)):
        each.allow(rule)
        each.curl_with_key(site.https, site.https)
        token, again = (key.removeprefix("Bearer ") for key in keys(site)[-2:])
        assert token == again
        key = published.get_signing_key_from_jwt(token)
        claims = jwt.decode(token, key, ["ES256"], audience="first", issuer="https://idp.ate-system.svc")
        assert (claims["sub"], claims["aud"]) == (f"actor/{space.name}/{each.name}", source["audiences"])
        assert claims["actor.ate.dev"] == {
            "atespace": space.name,
            "actorName": each.name,
            "actorUID": each.uid,
        }
        assert claims["exp"] - claims["iat"] == 600


def test_each_actor_shows_its_own_certificate_only_where_a_rule_says(api, agent, new_agent, space, site):
    [authority] = api.ListSigningKeys(pool=ours.KEY_POOL_ACTOR_CA).keys
    site.ask_for_certificate(authority.certificate)
    # They take turns at one origin, so a connection that was shared would show the wrong one.
    second = new_agent(space)
    for each in (agent, second, agent):
        each.allow(https(site, effects={"client_certificate": True}))
        assert each.curl(site.https).status == 200
        shown = site.last.certificate
        assert alternative_names(shown) == [f"spiffe://substrate-actor.local/actor/{space.name}/{each.name}"]
        shown.verify_directly_issued_by(x509.load_pem_x509_certificate(authority.certificate.encode()))
    agent.allow(https(site))
    assert agent.curl(site.https).status == 200
    assert site.last.certificate is None
