"""The resolver that actors use."""

from ipaddress import ip_address, ip_network

import pytest

from rig.egress import http, https, passthrough, tcp

STAND_INS = ip_network("198.18.0.0/15")
A, MX, TXT, AAAA = 1, 15, 16, 28
NOERROR, NXDOMAIN = 0, 3
NODE = "node -e 'dns.{}(process.argv[1], (error, found) => console.log(error?.code ?? `${{found}}`))' {{}}"
# Each prints the address of a name, or else the words beside it.
RESOLVERS = {
    "glibc": (
        "getent ahosts {} | awk '/STREAM/ {print $1; found=1} END {if (!found) print \"none\"}'",
        "none",
    ),
    "musl": ("musl-resolve {}", "Name does not resolve"),
    "Node with getaddrinfo": (NODE.format("lookup"), "ENOTFOUND"),
    "Node with c-ares": (NODE.format("resolve4"), "ENOTFOUND"),
}


@pytest.mark.parametrize("transport", ["udp", "tcp"])
def test_only_names_that_match_a_rule_resolve(agent, internet, transport):
    agent.allow(
        http("a.dns.example", ports=[1]),
        https("*.wild.dns.example"),
        passthrough("b.dns.example"),
        tcp("c.dns.example", ports=[22]),
    )
    allowed = ["a.dns.example", "x.wild.dns.example", "y.wild.dns.example", "b.dns.example", "c.dns.example"]
    denied = ["dns.example", "x.a.dns.example", "wild.dns.example", "x.y.wild.dns.example"]

    def ask(names, kinds=(A,)):
        return agent.wire("resolve", transport, *[(name, kind) for name in names for kind in kinds])

    answers = ask(allowed)
    assert all(code == NOERROR and ip_address(address) in STAND_INS for code, address in answers)
    assert ask(name.upper() for name in allowed) == answers
    assert ask(allowed[:1], [AAAA, MX, TXT]) == [[NOERROR, None]] * 3
    assert ask(denied, [A, TXT]) == [[NXDOMAIN, None]] * 8
    # Nothing was asked upstream, so a name carries no data out.
    assert [name for name in internet.queries if "dns.example" in name] == []


@pytest.mark.parametrize("resolver", RESOLVERS)
def test_common_resolvers_work(agent, site, resolver):
    command, not_found = RESOLVERS[resolver]
    agent.allow(https(site))
    assert ip_address(agent.sh(command.replace("{}", site.name))) in STAND_INS
    assert agent.sh(command.replace("{}", "denied.example.com"), check=False) == not_found


def test_gos_own_resolver_works(agent, site):
    site.app = lambda request: request.reply(200, {"from": "origin"})
    agent.allow(https(site))
    said = agent.sh(f"GODEBUG=netdns=go+1 gron --monochrome {site.https}")
    assert "use of Go's resolver" in said
    assert 'json.from = "origin";' in said
    assert "no such host" in agent.sh("GODEBUG=netdns=go gron https://denied.example.com", check=False)


def test_answers_follow_the_policy(agent, site):
    lookup = f"musl-resolve {site.name}"
    assert agent.sh(lookup, check=False) == "Name does not resolve"
    agent.allow(https(site))
    assert ip_address(agent.sh(lookup)) in STAND_INS
    agent.allow()
    assert agent.sh(lookup, check=False) == "Name does not resolve"


def test_malformed_queries_do_not_stop_the_resolver(agent, site):
    agent.allow(https(site))
    head = b"\0\7\1\0\0\1\0\0\0\0\0\0"
    junk = [b"", b"\0", head, head + b"\xc0\x0c\0\1\0\1", head + b"\x3fshort", b"\xff" * 1400]
    agent.python(f"""
import socket
for query in {junk!r}:
    socket.socket(type=socket.SOCK_DGRAM).sendto(query, ("169.254.17.1", 53))
    socket.create_connection(("169.254.17.1", 53)).send(len(query).to_bytes(2) + query)
""")
    for transport in ("udp", "tcp"):
        assert agent.wire("resolve", transport, (site.name, A))[0][0] == NOERROR
