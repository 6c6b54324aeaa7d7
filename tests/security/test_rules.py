"""Egress policies as records: their calls, their validation, and where an actor's policy comes from."""

import pytest

from rig.api import ate, ref, refused
from rig.egress import EVERYTHING, Agent, bearer, http, https, passthrough, store_secret, tcp

HOST = "api.example.com"
URI = "ate-secret://hibernal.local/team/key"
PREVIEW = [("ate-preview-allowed", "true")]


def header(**fields):
    return https(HOST, inject=[{"header": "Authorization", "credential_uri": URI} | fields])


def actor_jwt(**fields):
    return header(credential_uri="", actor_jwt={"audiences": ["a"], "expiration_seconds": 300} | fields)


def hosts(count):
    return [f"host-{number}.example.com" for number in range(count)]


def headers(count):
    return [{"header": f"x-{number}", "credential_uri": URI} for number in range(count)]


BAD_PATTERNS = [
    *["", "API.example.com", "example.com.", "a..example.com", "-a.example.com", "a b.example.com"],
    *["203.0.113.1", "::1", "[::1]", "203.0.113.0/24", "example.com:443", "https://example.com"],
    *["bücher.example", "*example.com", "a*.example.com", "a.*.com", "*.*.com", "**", "*.", "example.*"],
    *["a" * 64 + ".com", "a." * 126 + "com"],
]
BAD_URIS = [
    *["https://k8s.io/a/b", "ate-secret://k8s.io", "ate-secret://k8s.io/a", "ate-secret:///a/b"],
    *["ate-secret://k8s.io/a//b", "ate-secret://k8s.io/a/b/", "ate-secret://k8s.io:1/a/b"],
    *["ate-secret://me@k8s.io/a/b", "ate-secret://K8S.io/a/b", f"{URI}?a", f"{URI}#a"],
]
# Each has the end of the path that the refusal must name, then the rules.
INVALID = [
    *[("rules[0].https.hostnames", https(pattern)) for pattern in BAD_PATTERNS],
    *[("replace_headers[0].credential_uri", header(credential_uri=uri)) for uri in BAD_URIS],
    ("rules", *map(https, hosts(257))),
    ("rules[0]", {}),
    ("rules[0]", http(HOST) | https(HOST)),
    ("rules[0].http.hostnames", http()),
    ("rules[0].http.hostnames", http(HOST, HOST)),
    ("rules[0].http.hostnames", http(*hosts(257))),
    ("rules[1].tls_passthrough.ports", http(HOST), passthrough(HOST, ports=None)),
    *[("rules[0].https.ports", https(HOST, ports=it)) for it in ([0], [-1], [65536], [1, 1], range(1, 18))],
    ("rules[0].https.ports", {"https": {"hostnames": [HOST], "ports": {}}}),
    ("rules[0].https.ports", {"https": {"hostnames": [HOST], "ports": {"all": {}, "numbers": [1]}}}),
    ("rules[1]", https(HOST), https(HOST)),
    ("rules[1]", https(HOST), passthrough(HOST)),
    ("rules[1]", http(HOST), https(HOST, ports=[443, 80])),
    ("rules[1]", http("*", ports="all"), passthrough("*", ports="all")),
    ("rules[1]", http(HOST), tcp(HOST, ports=[80])),
    ("rules[0].https.effects", https(HOST, effects={})),
    ("replace_headers", https(HOST, inject=headers(17))),
    (
        "replace_headers",
        https(HOST, inject=[*bearer(URI), {"header": "AUTHORIZATION", "credential_uri": URI}]),
    ),
    *[("replace_headers[0].header", header(header=it)) for it in ("", "a b", "a:", "é")],
    *[("replace_headers[0].prefix", header(prefix=it)) for it in ("a\r\nb: ", "\0", "\x7f")],
    ("replace_headers[0]", header(credential_uri="")),
    ("replace_headers[0]", header(actor_jwt={"audiences": ["a"], "expiration_seconds": 300})),
    *[("audiences", actor_jwt(audiences=it)) for it in ([], [""], ["a", "a"], ["a" * 513], hosts(17))],
    *[("expiration_seconds", actor_jwt(expiration_seconds=it)) for it in (0, 299, 3601)],
    ("rules[0].http.effects", http(HOST, effects={"client_certificate": True})),
    ("rules[0].tcp.ports", tcp(HOST, ports=None)),
    *[("rules[0].tcp.hostnames", tcp(pattern, ports=[22])) for pattern in ("*", "*.example.com")],
    ("rules", EVERYTHING, https(HOST)),
]
VALID = [
    [],
    [EVERYTHING],
    [*map(https, hosts(256))],
    [http(*hosts(256), ports=[1, 65535, *range(2, 16)])],
    [https("*", "*.example.com", "example.com", "localhost", "xn--bcher-kva.example", "1.example.com")],
    [http(HOST), https(HOST), passthrough(HOST, ports="all"), tcp(HOST, ports=[22])],
    [https(HOST, inject=headers(16))],
    [header(prefix="a\tb ")],
    [actor_jwt(audiences=["a" * 512, *hosts(15)], expiration_seconds=3600)],
]


@pytest.fixture
def agent(actor):
    """These tests need no client but wget."""
    return Agent.of(actor)


def test_a_policy_is_created_read_replaced_and_deleted(api, agent):
    target = {"actor": agent.ref, "name": "default"}
    created = agent.allow(http(HOST), https(HOST))
    assert [created.rules[0].http.ports.numbers, created.rules[1].https.ports.numbers] == [[80], [443]]
    assert api.GetActorEgressPolicy(**target) == created
    with refused("ALREADY_EXISTS"):
        api.CreateActorEgressPolicy(actor=agent.ref, egress_policy=agent.policy_with())

    updated = agent.allow(passthrough(HOST))
    assert list(updated.rules) == [ate.EgressRule(**passthrough(HOST))]
    assert updated.metadata.uid == created.metadata.uid
    assert updated.metadata.version > created.metadata.version
    with refused("ABORTED"):
        api.UpdateActorEgressPolicy(actor=agent.ref, egress_policy=created)
    with refused("INVALID_ARGUMENT"):
        api.UpdateActorEgressPolicy(actor=agent.ref, egress_policy=agent.policy_with())
    with refused("ABORTED"):
        api.DeleteActorEgressPolicy(**target, options={"version": created.metadata.version})

    assert api.DeleteActorEgressPolicy(**target) == updated
    for call in (api.GetActorEgressPolicy, api.DeleteActorEgressPolicy):
        with refused("NOT_FOUND"):
            call(**target)
    with refused("NOT_FOUND"):
        api.UpdateActorEgressPolicy(actor=agent.ref, egress_policy=updated)


def test_a_policy_needs_its_actor_and_goes_with_it(api, space, agent):
    agent.allow(http(HOST))
    agent.delete()
    with refused("FAILED_PRECONDITION"):
        agent.allow(http(HOST))
    space.actor(name=agent.name)
    with refused("NOT_FOUND"):
        api.GetActorEgressPolicy(actor=agent.ref, name="default")


def test_a_policy_is_named_default_and_lives_beside_its_actor(api, agent):
    for metadata in (None, agent.ref, {"name": "default"}, {"atespace": "shared", "name": "default"}):
        with refused("INVALID_ARGUMENT", "egress_policy.metadata"):
            api.CreateActorEgressPolicy(actor=agent.ref, egress_policy={"metadata": metadata})


def test_invalid_rules_are_refused_by_their_path(agent, subtests):
    agent.allow()
    for path, *rules in INVALID:
        with subtests.test(str(rules)[:200]), refused("INVALID_ARGUMENT", "egress_policy.", path):
            agent.allow(*rules)


def test_rules_at_the_limits_are_accepted(agent):
    for rules in VALID:
        assert len(agent.allow(*rules).rules) == len(rules)


def test_a_templates_policies_are_validated_too(api, space):
    for field in ("default_egress_policy", "golden_egress_policy"):
        for rules in ([], [https("203.0.113.1")], [https(HOST), passthrough(HOST)]):
            with refused("INVALID_ARGUMENT", f"{field}.rules"):
                api.CreateActorTemplate(
                    actor_template=space.spec(**{field: {"rules": rules}}), headers=PREVIEW
                )
    with refused("INVALID_ARGUMENT", "golden_egress_policy"):
        space.template(golden_egress_policy={"rules": [https(HOST)]})


def fetching(space, *sites):
    """A container that tries each site as it starts, and keeps the answers in $fetched."""
    fetches = "; ".join(f"wget -q -O - --header 'Authorization: x' {site.http}" for site in sites)
    return space.shell(f"fetched=$({fetches})")


def test_the_default_policy_serves_the_golden_build_and_actors_without_their_own(api, space, internet):
    usual, special = internet.site(), internet.site()
    rules = [http(usual, inject=bearer(store_secret(space, "for-the-build")))]
    agent = Agent.of(
        space.actor(space.template(fetching(space, usual), default_egress_policy={"rules": rules}))
    )
    assert usual.last.headers["authorization"] == "Bearer for-the-build"
    assert agent.sh("echo $fetched") == usual.name

    def reachable():
        return [site for site in (usual, special) if agent.wget(site.http) == site.name]

    assert reachable() == [usual]
    with refused("NOT_FOUND"):
        api.GetActorEgressPolicy(actor=agent.ref, name="default")
    agent.allow(http(special))
    assert reachable() == [special]
    agent.allow()
    assert reachable() == []
    api.DeleteActorEgressPolicy(actor=agent.ref, name="default")
    assert reachable() == [usual]


def test_the_golden_policy_serves_the_golden_build_alone(api, space, internet):
    for_build, for_actors = internet.site(), internet.site()
    spec = space.spec(
        fetching(space, for_build, for_actors),
        golden_egress_policy={"rules": [http(for_build)]},
        default_egress_policy={"rules": [http(for_actors)]},
    )
    template = api.CreateActorTemplate(actor_template=spec, headers=PREVIEW)
    assert space.golden(template).error_message == ""
    stored = api.GetActorTemplate(actor_template=ref(template)).golden_egress_policy
    assert stored.rules[0].http.ports.numbers == [80]
    assert for_actors.connections == []

    agent = Agent.of(space.actor(template))
    assert agent.sh("echo $fetched") == for_build.name
    assert "bad address" in agent.wget(for_build.http)
    assert agent.wget(for_actors.http) == for_actors.name


def test_a_fork_has_a_copy_of_its_sources_policy(agent, site):
    agent.allow(http(site))
    agent.resume()
    fork = Agent.of(agent.fork("fork")[0])
    agent.allow()
    assert fork.wget(site.http) == site.name
    assert "bad address" in agent.wget(site.http)
