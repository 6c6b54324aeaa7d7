"""Who gets through the gateway to an actor: by token, certificate, link or public port."""

import contextlib
import os
import re
import socket
import ssl
import time
from datetime import timedelta
from http.client import HTTPResponse
from http.cookies import SimpleCookie

import httpx
import pytest

from rig.access import ROUTER, User, bind, bind_globally, client, running, workload_id
from rig.api import Api, refused
from rig.atespace import Atespace, unique
from rig.browser import Browser, trusting
from rig.egress import Agent, https
from rig.oidc_stand_in import authentication_flags
from rig.relay import Relay
from rig.waiting import PATIENCE, until

DOMAIN = "apps.example.com"
ROUTER_NAME = "atenet-router.ate-system.svc"
# Nothing else is in this network namespace to have taken the port.
CONNECT_ADDRESS = ("127.0.0.1", 8444)
LISTED = "spiffe://cluster.local/ns/apps/sa/listed"
# busybox cannot speak the gateway's TLS, so nginx does it in the actor.
TLS_CLIENT = """
echo 'user root; pid /tmp/nginx.pid; events {{}} http {{ access_log off; server {{ listen 81;
    location / {{ proxy_pass {url}; proxy_http_version 1.1; proxy_ssl_server_name on; }}
}} }}' >/tmp/nginx.conf
nginx -e /tmp/errors -c /tmp/nginx.conf
"""
# For the shell workload: a second port, and a page that shows the request's headers.
SETUP = r"""
printf '#!/bin/sh\necho Content-Type: text/plain\necho\nenv\n' >$site/cgi-bin/env
chmod +x $site/cgi-bin/env
busybox httpd -p 8080 -h $site
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, issuer, company_ca):
    """Its gateway is plain HTTP."""
    flags = [
        *authentication_flags(tmp_path_factory.mktemp("oidc") / "config.yaml", issuer.provider()),
        *("--connect-addr", "{}:{}".format(*CONNECT_ADDRESS)),
        *("--client-ca-file", company_ca.file, "--ingress-allowed-spiffe-ids", f"{LISTED},{LISTED}-too"),
    ]
    with running(tmp_path_factory, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def template(server):
    return server.shared.template(server.shared.shell(SETUP))


@pytest.fixture
def actor(space, template):
    return space.actor(template)


@pytest.fixture
def editor(server, space):
    editor = User(server)
    bind(space, editor=[editor.name])
    return editor


@pytest.fixture
def browser(server):
    with Browser(server) as browser:
        yield browser


def url(actor, path="/readyz", port=None):
    return f"http://{port or 80}.{actor.name}.{actor.ref['atespace']}.localhost{path}"


def status(browser, actor, bearer=None, port=None):
    return browser.get(url(actor, port=port), headers=bearer and {"hibernal-token": bearer}).status_code


def headers_seen(reply):
    assert reply.status_code == 200, reply.text
    variables = (line.partition("=") for line in reply.text.splitlines() if line.startswith("HTTP_"))
    return {name[5:].lower().replace("_", "-"): value for name, _, value in variables}


def is_untouched(actor):
    return actor.state == "SUSPENDED" and not actor.status.HasField("last_wake")


class Tunnel:
    """One connection to the CONNECT listener."""

    def __init__(self, server, leaf=None):
        plain = socket.create_connection(CONNECT_ADDRESS, PATIENCE)
        self.stream = trusting(server.ca, leaf).wrap_socket(plain, server_hostname=ROUTER_NAME)

    def exchange(self, method, target, headers):
        lines = [f"{method} {target} HTTP/1.1", "host: any", *map(": ".join, headers.items()), "", ""]
        self.stream.sendall("\r\n".join(lines).encode())
        reply = HTTPResponse(self.stream, method=method)
        reply.begin()
        return reply

    def open(self, actor, bearer=None, authority="any:8080"):
        token = {"hibernal-token": bearer} if bearer else {}
        return self.exchange("CONNECT", authority, actor.target | token).status

    def get(self, headers=None):
        reply = self.exchange("GET", "/readyz", headers or {})
        reply.read()
        return reply.status


# Tokens and certificates


def test_only_editors_get_in_and_a_refused_request_wakes_nothing(server, space, actor, issuer, browser):
    roles = ("viewer", "editor", "owner")
    here, elsewhere, everywhere = ({role: User(server) for role in roles} for _ in range(3))
    del everywhere["editor"]
    ids = [{role: [it.name] for role, it in each.items()} for each in (here, elsewhere, everywhere)]
    bind(space, **ids[0])
    bind(Atespace(server), **ids[1])
    bind_globally(server, **ids[2])

    def statuses(bearer):
        missing = browser.get(f"http://missing.{space.name}.localhost/", headers={"hibernal-token": bearer})
        return status(browser, actor, bearer), missing.status_code

    def credentials(*users):
        return [bearer for it in users for bearer in (it.bearer, issuer.token(it.name))]

    for bad in ("", "hib_wrong", issuer.token(here["owner"].name, aud="another")):
        assert statuses(bad) == (401, 401)
    # A bearer that is only named like a listed certificate is no more than any other.
    powerless = [
        User(server),
        User(server, LISTED),
        here["viewer"],
        everywhere["viewer"],
        *elsewhere.values(),
    ]
    for bearer in credentials(*powerless):
        assert statuses(bearer) == (403, 403)
    assert is_untouched(actor)
    for bearer in (server.token, *credentials(here["editor"], here["owner"], everywhere["owner"])):
        assert statuses(bearer) == (200, 404)


@pytest.mark.parametrize("http2", [False, True], ids=["HTTP/1.1", "HTTP/2"])
def test_each_request_on_a_connection_is_checked_anew(server, space, actor, template, editor, http2):
    foreign, connections = server.shared.actor(template), set()

    def ask(target=actor, bearer=editor.bearer):
        reply = browser.get(url(target), headers=bearer and {"hibernal-token": bearer})
        connections.add(reply.extensions["network_stream"])
        return reply.status_code

    with Browser(server, http2=http2) as browser:
        assert [ask(), ask(bearer=None), ask(), ask(foreign), ask()] == [200, 401, 200, 403, 200]
        bind(space, viewer=[editor.name])
        assert ask() == 403
        bind(space, editor=[editor.name])
        assert ask() == 200
        editor.revoke()
        assert ask() == 401
    assert len(connections) == 1
    assert is_untouched(foreign)


def test_a_bearer_expires_on_a_connection_that_it_has_used(server, space, actor, browser):
    actor.resume()
    brief = User(server, unique("brief"), seconds=2)
    bind(space, editor=[brief.name])
    assert status(browser, actor, brief.bearer) == 200
    until(lambda: status(browser, actor, brief.bearer) == 401, "the token to expire", 10, 0.1)


def test_a_tunnel_needs_a_role_to_open_and_for_each_request_inside(server, space, actor, template, editor):
    assert Tunnel(server).open(actor) == 401
    assert Tunnel(server).open(actor, User(server).bearer) == 403
    assert is_untouched(actor)

    foreign, tunnel = server.shared.actor(template), Tunnel(server)
    assert (tunnel.open(actor, editor.bearer), tunnel.get()) == (200, 200)
    tunnel.get(foreign.target)
    assert is_untouched(foreign)
    bind(space, viewer=[editor.name])
    assert tunnel.get() == 403
    bind(space, editor=[editor.name])
    assert tunnel.get() == 200
    editor.revoke()
    assert tunnel.get() == 401


def test_a_certificate_gets_in_by_role_or_by_being_listed(server, space, actor, ca, company_ca):
    def admit(name, bearer=None, authority=company_ca):
        tunnel = Tunnel(server, authority.issue(name))
        opened = tunnel.open(actor, bearer)
        return tunnel.get() if opened == 200 else opened

    viewer, editor = workload_id(), workload_id()
    bind(space, viewer=[viewer], editor=[editor])
    assert [admit(it) for it in (viewer, workload_id(), f"{LISTED}-not", ROUTER)] == [403] * 4
    assert admit(LISTED, bearer=User(server).bearer) == 403
    # The server may end the handshake, or let it pass and ignore the certificate.
    with contextlib.suppress(ssl.SSLError, ConnectionError):
        assert admit(LISTED, authority=ca) == 401
    assert is_untouched(actor)
    assert [admit(it) for it in (editor, LISTED, f"{LISTED}-too")] == [200] * 3
    with refused("PERMISSION_DENIED"):
        client(server, leaf=company_ca.issue(LISTED)).GetActor(actor=actor.ref)


def test_no_header_or_target_makes_the_gateway_dial_an_address(server, actor, site, browser):
    token = {"hibernal-token": server.token}
    for place in (site.address, f"{site.address}:80", site.name):
        named = [{"host": place}, {"ate-target-actor": place}, {"ate-target-actor": f"{place}/80"}]
        for headers in named:
            assert browser.get("http://gateway/", headers=headers | token).status_code == 404
            assert browser.get("http://gateway/", headers=headers).status_code in (401, 404)
        hints = dict.fromkeys(("host", "x-forwarded-host", "x-envoy-original-dst-host"), place)
        assert browser.get("http://gateway/readyz", headers=hints | actor.target | token).text == "ok\n"

    with httpx.Client(proxy=server.config["gateway"], headers=token, trust_env=False) as proxied:
        assert proxied.get(f"{site.http}/readyz").status_code == 404
        assert proxied.get(f"{site.http}/readyz", headers=actor.target).text == "ok\n"
    assert Tunnel(server).exchange("CONNECT", f"{site.address}:80", token).status == 404
    tunnel = Tunnel(server)
    assert (tunnel.open(actor, server.token, f"{site.address}:80"), tunnel.get()) == (200, 200)
    assert site.connections == []


# Public ports


def test_a_public_port_needs_no_credential_and_opens_nothing_else(server, space, actor, browser):
    assert status(browser, actor, port=8080) == 401
    actor.update(public_ports=[8080])
    assert status(browser, actor) == 401
    assert browser.get(url(actor, port=8080), headers={"hibernal-port": "80"}).status_code == 401
    assert is_untouched(actor)

    assert status(browser, actor, port=8080) == 200
    seen = browser.get(url(actor, "/cgi-bin/env", 8080), headers={"hibernal-token": server.token})
    assert "hibernal-token" not in headers_seen(seen)
    assert Tunnel(server).open(actor) == 401
    [fork] = actor.fork("fork")
    assert (fork.get().public_ports, status(browser, fork, port=8080)) == ([], 401)

    actor.update(public_ports=[])
    assert status(browser, actor, port=8080) == 401


def test_a_port_is_not_public_on_the_next_actor_of_that_name(space, template, browser):
    first = space.actor(template, "hook", public_ports=[80])
    assert status(browser, first) == 200
    first.delete()
    assert status(browser, first) == 401
    assert status(browser, space.actor(template, "hook")) == 401


@pytest.mark.parametrize("ports", [[0], [65536], [80, 80], range(1, 18)], ids=str)
def test_public_ports_are_checked(space, template, ports):
    with refused("INVALID_ARGUMENT", "actor.public_ports"):
        space.actor(template, public_ports=ports)


# Links


def enter(browser, link):
    """The cookie that a link sets. The browser is left without it."""
    reply = browser.get(link)
    assert reply.status_code == 303, reply.text
    browser.cookies.clear()
    [cookie] = SimpleCookie(reply.headers["set-cookie"]).values()
    return cookie


def holding(cookie):
    return {"cookie": f"{cookie.key}={cookie.value}"}


def test_a_link_lets_a_browser_in_with_a_cookie_that_the_actor_never_sees(actor, editor, browser):
    made = editor.api.CreateActorLink(actor=actor.ref, port=8080, path="/cgi-bin/env?a=b")
    assert abs(made.expire_time.seconds - time.time() - 3600) < 60
    assert editor.bearer not in made.link
    assert browser.get(made.url).status_code == 401
    cookie = enter(browser, made.link)
    assert (cookie.key, cookie["path"], cookie["domain"]) == ("hibernal-link", "/", "")
    assert (cookie["httponly"], cookie["samesite"]) == (True, "Lax")

    page = browser.get(made.link, follow_redirects=True)
    assert page.url == httpx.URL(made.url).join("/cgi-bin/env?a=b")
    assert "cookie" not in headers_seen(page)
    mixed = f"a=1; {holding(cookie)['cookie']}; b=2"
    for token in ({}, {"hibernal-token": editor.bearer}):
        assert headers_seen(browser.get(page.url, headers={"cookie": mixed} | token))["cookie"] == "a=1; b=2"


def test_a_link_opens_one_port_of_one_actor(server, space, actor, template, editor, browser):
    other = space.actor(template)
    link = editor.api.CreateActorLink(actor=actor.ref).link
    cookie = enter(browser, link)
    for place, headers in [
        (url(other), {}),
        (url(actor, port=8080), {}),
        (url(actor), other.target),
        (url(actor), {"hibernal-port": "8080"}),
    ]:
        assert browser.get(place, headers=holding(cookie) | headers).status_code == 401
        entrance = httpx.URL(link).copy_with(host=httpx.URL(place).host)
        assert browser.get(entrance, headers=headers).status_code == 401
    assert status(browser, actor, cookie.value) == 401
    with refused("UNAUTHENTICATED"):
        client(server, cookie.value).SignIn()
    assert is_untouched(actor)
    assert is_untouched(other)


def test_a_link_or_cookie_with_one_character_changed_is_refused(actor, editor, browser):
    def variants(text, start):
        # The last character of base64 has bits to spare.
        places = [at for at in range(start, len(text) - 1) if text[at].isalnum() and text[at + 1].isalnum()]
        assert len(places) > 30
        return [text[:at] + ("1" if text[at] == "0" else "0") + text[at + 1 :] for at in places]

    link = editor.api.CreateActorLink(actor=actor.ref).link
    cookie = enter(browser, link)
    assert {browser.get(it).status_code for it in variants(link, link.index("?"))} == {401}
    cookies = [{"cookie": f"{cookie.key}={it}"} for it in variants(cookie.value, 0)]
    assert {browser.get(url(actor), headers=it).status_code for it in cookies} == {401}
    assert is_untouched(actor)


def test_a_link_ends_with_its_makers_role_its_actor_or_its_time(space, actor, template, editor, browser):
    def new_link(**fields):
        link = editor.api.CreateActorLink(actor=actor.ref, **fields).link
        cookie = holding(enter(browser, link))

        def statuses():
            return browser.get(link).status_code, browser.get(url(actor), headers=cookie).status_code

        assert statuses() == (303, 200)
        return statuses

    lasting, brief = new_link(), new_link(lifetime=timedelta(seconds=3))
    bind(space, viewer=[editor.name])
    assert lasting() == (403, 403)
    bind(space, editor=[editor.name])
    until(lambda: brief() == (401, 401), "the link to expire", 10, 0.1)
    assert lasting() == (303, 200)

    actor.delete()
    namesake = space.actor(template, actor.name)
    assert lasting() == (401, 401)
    assert is_untouched(namesake)


def test_another_site_cannot_use_a_browsers_cookie(actor, editor, browser):
    made = editor.api.CreateActorLink(actor=actor.ref, path="/readyz")
    browser.get(made.link)
    page, own = httpx.URL(made.url).join("/cgi-bin/env"), made.url.rstrip("/")

    def ask(method, origin=None, site=None, mode="cors", **more):
        fetch = {"sec-fetch-site": site, "sec-fetch-mode": mode} if site else {}
        headers = fetch | ({"origin": origin} if origin else {}) | more
        return browser.request(method, page, headers=headers, content=b"").status_code

    for origin in (
        "http://other.example",
        own.replace(actor.name, "sibling"),
        f"{own}.other.example",
        "null",
    ):
        assert ask("POST", origin) == 403, origin
        assert ask("GET", origin, connection="upgrade", upgrade="websocket") == 403, origin
    for site in ("same-site", "cross-site"):
        assert [ask("GET", site=site), ask("POST", site=site, mode="navigate")] == [403, 403]
    assert is_untouched(actor)

    assert ask("POST", own, "same-origin") == 200
    assert ask("GET", site="cross-site", mode="navigate") == 200
    assert ask("POST", "http://other.example", "cross-site", **{"hibernal-token": editor.bearer}) == 200


def test_a_link_leads_nowhere_but_into_its_actor(api, actor, browser):
    away = "other.example"
    for path in (f"//{away}", f"https://{away}", f"/\\{away}", f"/\t/{away}", away, "/\r\nset-cookie: a=b"):
        with refused("INVALID_ARGUMENT", "path"):
            api.CreateActorLink(actor=actor.ref, path=path)
    reply = browser.get(f"{api.CreateActorLink(actor=actor.ref).link}&path=//{away}")
    assert (reply.status_code, reply.headers.get("location")) in [(303, "/"), (401, None)]


def test_a_link_needs_an_actor_a_port_and_a_short_life(api, space, actor):
    for field, value in [("port", 65536), ("lifetime", timedelta(days=8)), ("lifetime", timedelta(hours=-1))]:
        with refused("INVALID_ARGUMENT", field):
            api.CreateActorLink(actor=actor.ref, **{field: value})
    with refused("NOT_FOUND"):
        api.CreateActorLink(actor=space.named("missing"))


# An operator's domain and certificate


@pytest.fixture(scope="module")
def certificate_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("operator")
    return directory / "tls.crt", directory / "tls.key"


def install(leaf, files):
    for file, source in zip(files, (leaf.cert_file, leaf.key_file), strict=True):
        os.replace(source, file)


@pytest.fixture(scope="module")
def hosted(tmp_path_factory, certificate_files, ca, company_ca):
    """A server whose gateway has TLS, with a wildcard certificate that `ca` signed."""
    install(ca.issue(f"*.{DOMAIN}"), certificate_files)
    flags = [
        *("--domain", DOMAIN, "--tls-cert", certificate_files[0], "--tls-key", certificate_files[1]),
        *("--client-ca-file", company_ca.file, "--ingress-allowed-spiffe-ids", LISTED),
        *("--egress-ca-file", ca.file, "--egress-allow-private", "127.0.0.1/32"),
    ]
    with running(tmp_path_factory, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def app(hosted):
    return hosted.shared.actor(hosted.shared.template(hosted.shared.shell(SETUP), golden=False), "app")


def test_a_link_on_the_operators_domain_fits_one_wildcard_certificate(hosted, app, ca):
    made = hosted.api.CreateActorLink(actor=app.ref, port=8080, path="/cgi-bin/env")
    port = httpx.URL(hosted.config["gateway"]).port
    assert made.url.rstrip("/") == f"https://8080--app--shared.{DOMAIN}:{port}"
    with Browser(hosted, trusting(ca.pem), http2=True) as browser:
        cookie = enter(browser, made.link)
        assert (cookie.key, cookie["secure"], cookie["domain"]) == ("__Host-hibernal-link", True, "")
        assert "cookie" not in headers_seen(browser.get(made.link, follow_redirects=True))
        # A sibling actor could set a cookie without the prefix, for the whole domain.
        unprefixed = {"cookie": f"hibernal-link={cookie.value}"}
        assert browser.get(f"{made.url}/readyz", headers=unprefixed).status_code == 401

    dashed = hosted.shared.actor(hosted.shared.template(golden=False), "a--b")
    assert httpx.URL(hosted.api.CreateActorLink(actor=dashed.ref).url).host == f"a--b.shared.{DOMAIN}"


def test_host_names_under_the_domain_pick_the_actor_and_port(hosted, app, ca, company_ca):
    with Browser(hosted, trusting(ca.pem, company_ca.issue(LISTED))) as browser:

        def ask(host):
            return browser.get(f"https://any.{DOMAIN}/readyz", headers={"host": host}).status_code

        for name in ("app--shared", "8080--app--shared", "app.shared", "8080.app.shared"):
            assert ask(f"{name}.{DOMAIN}") == 200, name
        assert ask("app.shared.localhost") == 200
        assert [ask(f"{name}.{DOMAIN}") for name in ("81--app--shared", "81.app.shared")] == [503, 503]
        for host in (DOMAIN, f"app.{DOMAIN}", f"app--shared.x{DOMAIN}", f"app--shared.{DOMAIN}.example"):
            assert ask(host) == 404, host


def test_a_page_cannot_steer_a_browsers_certificate_to_another_actor_or_port(hosted, app, ca, company_ca):
    with Browser(hosted, trusting(ca.pem, company_ca.issue(LISTED))) as browser:

        def fetch(host, headers):
            headers |= {"sec-fetch-site": "same-origin"}
            return browser.get(f"https://{host}.{DOMAIN}/readyz", headers=headers).status_code

        assert fetch("app--shared", {}) == 200
        assert fetch("other--shared", dict(app.target)) == 403
        assert fetch("app--shared", {"hibernal-port": "8080"}) == 403


def test_the_operators_certificate_is_for_outside_names_and_is_reloaded(hosted, certificate_files, ca):
    def shown(port, name, root):
        with trusting(root).wrap_socket(socket.socket(), server_hostname=name) as stream:
            stream.connect(("127.0.0.1", port))
            return ssl.DER_cert_to_PEM_cert(stream.getpeercert(binary_form=True)).encode()

    ports = [httpx.URL(it).port for it in (hosted.config["gateway"], f"https://{hosted.config['api']}")]
    outside, old = f"api.{DOMAIN}", certificate_files[0].read_bytes()
    assert Api(hosted.config["api"], ca.pem, hosted.token, outside).SignIn().gateway.startswith("https://")
    for port in ports:
        assert shown(port, outside, ca.pem) == old
        assert shown(port, ROUTER_NAME, hosted.ca) == shown(port, "localhost", hosted.ca) != old

    renewed = ca.issue(f"*.{DOMAIN}")
    install(renewed, certificate_files)
    until(lambda: all(shown(it, outside, ca.pem) == renewed.pem for it in ports), "the reload", interval=0.1)


def test_an_actors_spiffe_certificate_is_no_credential_here(hosted, app, internet):
    space = hosted.shared
    agent = Agent.of(space.cold_actor())
    bind(space, owner=[f"spiffe://substrate-actor.local/actor/{space.name}/{agent.name}"])
    host = f"app--shared.{DOMAIN}"
    internet.point(host, "127.0.0.1")
    # Stands in for a load balancer, as an actor is never let through to the gateway's own port.
    with contextlib.closing(Relay(("127.0.0.1", httpx.URL(hosted.config["gateway"]).port))) as balancer:
        port = balancer.server_address[1]
        agent.allow(https(host, ports=[port]))
        agent.sh(TLS_CLIENT.format(url=f"https://{host}:{port}"))
        fetch = "wget -qO- http://127.0.0.1:81/readyz"
        assert agent.sh(f"{fetch} --header 'hibernal-token: {hosted.token}'") == "ok"
        agent.allow(https(host, ports=[port], effects={"client_certificate": True}))
        # 503 if the gateway ends the handshake.
        assert re.search("HTTP/1.1 (401|503)", agent.sh(fetch, check=False))
