"""Addresses that an allowed name does not open. Each is a stand-in, in the tests' own namespaces."""

import pytest

from rig.atespace import unique
from rig.egress import EVERYTHING, Agent, assert_refused, http, https, passthrough, raw_request, tcp
from rig.internet import NODE
from rig.waiting import until

PRIVATE = ["10.20.0.1", "10.21.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "198.18.0.1", "240.0.0.1"]
# A Service on GKE.
PRIVATE += ["34.118.224.1"]
ON_NODE = ["127.0.0.9", NODE]
# After the link-local ones come Alibaba's and Azure's metadata addresses.
NEVER = ["169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16"]


@pytest.fixture(scope="module")
def forbidden_sites(internet):
    beyond = [internet.site(address=address) for address in PRIVATE + NEVER]
    return {site.address: site for site in [*beyond, *map(internet.site_on_node, ON_NODE)]}


@pytest.fixture
def sites(forbidden_sites):
    """By address. Each would answer, were it dialled."""
    for site in forbidden_sites.values():
        site.connections.clear()
    return forbidden_sites


def dialled(sites):
    return [address for address, site in sites.items() if site.connections]


def alias(internet, *addresses):
    name = f"{unique('alias')}.example.com"
    internet.point(name, *addresses)
    return name


def outcomes(agent, urls, *flags):
    """The status of each, from one run of curl. 0 means that no answer came."""
    targets = " ".join(f"-o /dev/null {url}" for url in urls)
    said = agent.sh(f"curl -s -m 20 -w '%{{http_code}} ' {' '.join(flags)} {targets}", check=False)
    return dict(zip(urls, map(int, said.split()), strict=True))


def assert_closed_under_every_rule(agent, names, open_name):
    """`open_name` shows that each rule does work."""
    everyone = [*names, open_name]
    for rule, scheme, refusal in [
        (http(*everyone), "http", 403),
        (https(*everyone), "https", 403),
        (passthrough(*everyone), "https", 0),
        (tcp(*everyone, ports=[80]), "http", 0),
    ]:
        agent.allow(rule)
        expected = {f"{scheme}://{name}": 200 if name == open_name else refusal for name in everyone}
        assert outcomes(agent, list(expected)) == expected, rule


def test_an_allowed_name_does_not_open_a_forbidden_address(agent, internet, sites, site):
    disguised = [
        alias(internet, it) for it in ("0.0.0.0", "::1", f"::ffff:{PRIVATE[0]}", f"::ffff:{NEVER[0]}")
    ]
    assert_closed_under_every_rule(agent, [it.name for it in sites.values()] + disguised, site.name)
    assert dialled(sites) == []


def test_a_refusal_names_the_host(agent, sites):
    private = sites[PRIVATE[0]]
    agent.allow(https(private))
    assert_refused(agent.curl(private.https), private.name)


def test_the_rule_for_everything_does_not_open_them(agent, sites, site):
    agent.allow(EVERYTHING)
    # A loopback address would be the actor's own.
    hosts = [
        host for it in sites.values() for host in (it.name, it.address) if not it.address.startswith("127.")
    ]
    found = outcomes(agent, [f"http://{host}" for host in [site.address, *hosts]])
    assert [url for url, status in found.items() if status not in (0, 403)] == [f"http://{site.address}"]
    assert dialled(sites) == []


def test_link_local_addresses_are_closed_whatever_the_request_names(agent, sites, site):
    agent.allow(http(site))
    assert agent.wire("exchange", NEVER[0], 80, raw_request(site.name)) == ""
    assert (dialled(sites), site.connections) == ([], [])


def test_only_the_public_addresses_of_a_name_are_dialled(agent, internet, sites, site):
    # Nothing listens at the second, so a dialler that checked only one address would go on to the last.
    names = [alias(internet, PRIVATE[0], site.address), alias(internet, internet.add_address(), PRIVATE[0])]
    agent.allow(http(*names))
    assert agent.curl(f"http://{names[0]}").status in (200, 403)
    assert agent.curl(f"http://{names[1]}").status in (403, 503)
    assert dialled(sites) == []


@pytest.mark.waits
def test_a_name_that_changes_its_answer_is_checked_again(new_agent, internet):
    agent, public, private = new_agent(), internet.site(), internet.site(address="10.30.0.1")
    public.app = lambda request: request.reply(200, headers={"connection": "close"})
    agent.allow(http(public))
    assert agent.curl(public.http).status == 200
    internet.point(public.name, private.address)
    until(lambda: agent.curl(public.http).status == 403, "the new answer", timeout=20, interval=1)
    assert private.connections == []


def test_the_flag_opens_its_range_and_no_other(start_server, sites):
    space = start_server("--egress-allow-private", "10.20.0.0/16", "--pool-memory", "0").shared
    agent = Agent.of(space.cold_actor())
    agent.allow(http("*"))
    for address, site in sites.items():
        assert (site.name if address == "10.20.0.1" else "403") in agent.wget(site.http)
    assert dialled(sites) == ["10.20.0.1"]


def test_no_range_opens_link_local_or_metadata_addresses(new_lax_agent, internet, sites):
    agent = new_lax_agent()
    names = [sites[it].name for it in NEVER] + [
        alias(internet, it) for it in ("0.0.0.0", f"::ffff:{NEVER[0]}")
    ]
    assert_closed_under_every_rule(agent, names, sites[PRIVATE[0]].name)
    agent.allow(http("*"))
    assert set(outcomes(agent, [sites[it].http for it in PRIVATE + ON_NODE]).values()) == {200}
    agent.allow(EVERYTHING)
    assert set(outcomes(agent, [f"http://{it}" for it in NEVER]).values()) <= {0, 403}
    assert dialled(sites) == PRIVATE + ON_NODE


def test_no_range_opens_the_servers_ports_or_other_actors(lax_server, new_lax_agent, internet):
    agent, victim = new_lax_agent(), new_lax_agent()
    api, gateway = (lax_server.config[it].rpartition(":")[2] for it in ("api", "gateway"))
    names = [alias(internet, it) for it in ("127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0")]
    urls = [
        f"http://{name}:{port}/readyz" for name in names for port in (api, gateway, lax_server.connect_port)
    ]
    # Even with a stolen token.
    routing = [
        f"-H '{name}: {value}'"
        for name, value in (victim.target | {"hibernal-token": lax_server.token}).items()
    ]

    agent.allow(http(*names, ports="all"))
    assert set(outcomes(agent, urls, *routing).values()) == {403}
    for rule in (tcp(*names, ports="all"), EVERYTHING):
        agent.allow(rule)
        assert set(outcomes(agent, [*urls, f"http://169.254.17.1:{gateway}/readyz"], *routing).values()) == {
            0
        }
        assert outcomes(agent, [f"https://{names[0]}:{api}"], "--insecure") == {
            f"https://{names[0]}:{api}": 0
        }
    assert victim.state == "SUSPENDED"

    # Every actor has the same address, at which each finds only itself.
    victim.sh("echo victim >/dev/shm/site-80/who")
    assert agent.curl("http://169.254.17.2/who").status == 404
