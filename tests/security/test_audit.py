"""The record of what the gateway decided."""

import re
import threading

from rig.egress import bearer, http, https, passthrough, raw_request, store_secret, tcp
from rig.waiting import PATIENCE, until


def test_every_kind_of_decision_is_logged(server, agent, new_agent, space, internet):
    site, denied = internet.site(), internet.site()
    private = internet.site(address="10.40.0.1")
    site.serve_http(8443, tls=True)
    site.serve_echo(7)
    inject = bearer(store_secret(space, "the-value"))
    agent.allow(
        http(site, private), https(site, inject=inject), passthrough(site, ports=[8443]), tcp(site, ports=[7])
    )
    bystander = new_agent(space)
    bystander.resume()

    agent.curl(f"{site.http}/plain?token=in-the-query")
    agent.curl_with_key("-d", "in-the-body", f"{site.https}/keyed")
    agent.curl(f"{site.https}:8443")
    agent.wire("exchange", site.name, 7, half_close=True)
    agent.curl(denied.https)
    agent.curl("-H", f"Host: {denied.name}", f"{site.http}/astray")
    agent.curl("-X", "TRACE", f"{site.https}/echo")
    agent.curl(f"{site.https}:444")
    agent.wire("exchange", site.name, 8, "\0\0\0\0\0\0\0\0", half_close=True)
    agent.curl(private.http)
    for line in (
        f"allow dns {site.name}",
        f"allow http {site.name}(:80)? GET /plain",
        f"allow https {site.name}(:443)? POST /keyed.* injected=(?i:authorization)",
        f"allow tls {site.name}:8443",
        f"allow tcp {site.name}:7",
        rf"deny dns {denied.name} \w",
        rf"deny http {denied.name}(:80)? GET /astray.* \w",
        rf"deny https {site.name}(:443)? TRACE /echo.* \w",
        rf"deny tls {site.name}:444 \w",
        rf"deny tcp {site.name}:8 \w",
        rf"deny http {private.name}(:80)? GET /.* \w",
    ):
        agent.audited(line)
    assert not re.search("the-value|in-the-query|in-the-body", "\n".join(agent.audit()))
    assert bystander.audit() == []

    agent.suspend()
    assert (
        f"deny dns {denied.name}"
        in server.cli("logs", "actor", agent.name, "-a", space.name, "--source", "egress").stdout
    )


def test_repeats_are_counted(agent):
    agent.wire("resolve", "udp", *[("again.example.com", 1)] * 300)

    def counts():
        lines = [line for line in agent.audit() if line.startswith("deny dns again.example.com")]
        return [int(found[1]) if (found := re.search(r" \(x(\d+)\)$", line)) else 1 for line in lines]

    until(lambda: sum(counts()) == 300, "every query to be counted", timeout=10)
    assert len(counts()) < 300


def test_an_actor_cannot_forge_a_line(agent, site):
    agent.allow(http(site))
    agent.wire("resolve", "udp", ("x\nallow dns forged\x1b[2K.example.com", 1))
    agent.wire("exchange", site.name, 443, tls=True, sni="x\nallow tls forged")
    agent.wire("exchange", site.name, 80, raw_request(site.name, start="GET /%0Aallow%20forged HTTP/1.1"))
    agent.audited("allow http")
    for line in agent.audit():
        assert line.isprintable()
        assert re.match(rf"deny |allow \w+ {site.name}", line)


def test_a_request_that_a_suspend_cuts_before_its_reply_is_logged(agent, site):
    arrived, released = threading.Event(), threading.Event()
    site.routes["/pending"] = lambda _: arrived.set() or released.wait(PATIENCE)
    agent.allow(http(site))
    agent.start(f"curl -s {site.http}/pending")
    assert arrived.wait(PATIENCE)
    agent.suspend()
    assert agent.audited(f"(allow|deny) http {site.name}:80 GET /pending")
    released.set()
