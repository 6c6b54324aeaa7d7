"""Credentials from beyond the server. Google and the plug-in are the stand-ins of the rig."""

import threading
import time

import pytest
from grpc import RpcError, StatusCode

from rig.atespace import Atespace, unique
from rig.credential_stand_ins import LOCATION, SERVER_ACCOUNT, PlugInStandIn
from rig.egress import Agent, bearer, http, https
from rig.waiting import PATIENCE, until

GATEWAY = "spiffe://cluster.local/ns/ate-system/sa/atenet-egress"
SECRET_MANAGER = "ate-secret://secretmanager.googleapis.com"
TOKENS = "ate-secret://oauth2.googleapis.com/service-accounts"
SHORT_LIFE = 2


def injected(agent, site, uri):
    """The credential that reaches the origin, or else the status of the refusal."""
    agent.allow(https(site, inject=bearer(uri)))
    before = len(site.requests)
    if (reply := agent.curl_with_key(site.https)).status == 200:
        return site.last.headers["authorization"].removeprefix("Bearer ")
    assert (len(site.requests), reply.text[:10]) == (before, "hibernal: ")
    return reply.status


def test_a_plug_in_is_asked_over_mutual_tls_on_behalf_of_each_actor(
    agent, new_agent, space, site, plug_in, credential_config
):
    uri = plug_in.holding(b"from-the-plug-in\r\n")
    assert injected(agent, site, uri) == 403
    assert plug_in.callers(uri) == []

    credential_config.grant(agent, providers=["k8s.io"])
    agents = [agent, new_agent(space)]
    for each in agents * 2:
        assert injected(each, site, uri) == "from-the-plug-in"
    actors = [f"spiffe://substrate-actor.local/actor/{space.name}/{each.name}" for each in agents]
    assert plug_in.callers(uri) == [(GATEWAY, actor) for actor in actors]

    credential_config.revoke(agent)
    until(lambda: injected(agent, site, uri) == 403, "the file to be read again", timeout=5)


def test_nothing_is_fetched_for_a_request_that_does_not_need_it(agent, site, plug_in, credential_config):
    credential_config.grant(agent, providers=["k8s.io"])
    uri = plug_in.holding(b"unused")
    agent.allow(http(site, inject=bearer(uri)))
    assert agent.curl(site.http).status == 200
    assert (
        agent.curl_with_key("-H", "Connection: upgrade", "-H", "Upgrade: websocket", site.http).status == 403
    )
    assert plug_in.callers(uri) == []


def test_a_plug_ins_failures_block_the_request(agent, site, plug_in, credential_config):
    credential_config.grant(agent, providers=["k8s.io"])
    for value, status in [
        (StatusCode.NOT_FOUND, 403),
        (StatusCode.PERMISSION_DENIED, 403),
        (StatusCode.UNAVAILABLE, 503),
        (b"", 503),
        (b"\n", 503),
        (b"a\r\nX-Evil: 1", 503),
        (b"a\0b", 503),
    ]:
        uri = plug_in.holding(value)
        assert injected(agent, site, uri) == status, value
    plug_in.values[uri] = b"mended"
    assert injected(agent, site, uri) == "mended"


def test_a_plug_in_that_is_down_or_an_impostor_is_a_503(
    server, agent, site, internet, company_ca, stranger_ca, credential_config
):
    impostor = PlugInStandIn(internet, stranger_ca, server)
    addresses = {"down.example": f"{site.name}:1", "impostor.example": impostor.address}
    credential_config.grant(agent, providers=list(addresses))
    for name, address in addresses.items():
        credential_config.add("providers", name=name, address=address, caFile=str(company_ca.file))
        assert injected(agent, site, f"ate-secret://{name}/a/b") == 503
    assert impostor.calls == []


@pytest.mark.waits
def test_a_slow_plug_in_is_a_503(new_agent, internet, plug_in, credential_config):
    agent, given_up = new_agent(), threading.Event()
    credential_config.grant(agent, providers=["k8s.io"])
    uri = plug_in.holding(lambda: given_up.wait(PATIENCE) and b"late")
    assert injected(agent, internet.site(), uri) == 503
    given_up.set()


@pytest.mark.waits
def test_a_value_that_changes_at_its_provider_needs_no_restart(
    new_agent, internet, plug_in, google, credential_config
):
    agent, site = new_agent(), internet.site()
    credential_config.grant(agent, providers=["k8s.io"], googleProjects=["rotating"])
    version = "projects/rotating/secrets/key/versions/latest"
    uris = [plug_in.holding(b"old"), f"{SECRET_MANAGER}/{version}"]
    google.versions[version] = b"old"
    assert [injected(agent, site, uri) for uri in uris] == ["old", "old"]
    plug_in.values[uris[0]] = google.versions[version] = b"new"
    for uri in uris:
        until(lambda uri=uri: injected(agent, site, uri) == "new", "the new value", interval=4)


def test_secret_manager_serves_the_projects_that_are_granted(
    agent, new_agent, site, google, credential_config
):
    project = unique("project")
    credential_config.grant(agent, googleProjects=[project])
    plain, regional = f"projects/{project}/secrets", f"projects/{project}/locations/{LOCATION}/secrets"
    foreign = f"projects/{project}0/secrets/key/versions/1"
    google.versions |= {
        f"{plain}/key/versions/latest": b"newest??>>\n",
        f"{plain}/key/versions/1": b"first",
        f"{regional}/key/versions/1": b"regional",
        f"{plain}/json/versions/1": b'{"user": "me", "password": "inner"}',
        f"{plain}/empty/versions/1": b"",
        f"{plain}/forbidden/versions/1": 403,
        f"{plain}/outage/versions/1": 503,
        foreign: b"not theirs",
    }
    expected = {
        f"{plain}/key/versions/latest": "newest??>>",
        f"{plain}/key/versions/1": "first",
        f"{regional}/key/versions/1": "regional",
        f"{plain}/json/versions/1/keys/password": "inner",
        f"{plain}/json/versions/1/keys/missing": 403,
        f"{plain}/missing/versions/1": 403,
        f"{plain}/forbidden/versions/1": 403,
        f"{plain}/empty/versions/1": 503,
        f"{plain}/outage/versions/1": 503,
        foreign: 403,
    }
    assert {path: injected(agent, site, f"{SECRET_MANAGER}/{path}") for path in expected} == expected
    assert foreign not in google.asked
    # What is cached for one atespace is not another's.
    assert injected(new_agent(), site, f"{SECRET_MANAGER}/{plain}/key/versions/1") == 403


def test_a_secret_manager_path_cannot_leave_its_project_or_google(agent, site, google, credential_config):
    credential_config.grant(agent, googleProjects=["mine"])
    google.versions["projects/theirs/secrets/key/versions/1"] = b"not mine"
    for path in (
        "projects/mine/../theirs/secrets/key/versions/1",
        "projects/mine/secrets/..%2F..%2Ftheirs%2Fsecrets%2Fkey/versions/1",
        "projects/mine/secrets/..\\..\\theirs\\secrets\\key/versions/1",
        f"projects/mine/locations/x@{site.name}\\/secrets/key/versions/1",
    ):
        try:
            assert injected(agent, site, f"{SECRET_MANAGER}/{path}") == 403, path
        except RpcError as error:
            assert error.code() == StatusCode.INVALID_ARGUMENT  # noqa: PT017 (either refusal will do)
    assert site.connections == []
    assert not [name for name in google.asked if "theirs" in name]


def test_google_access_tokens_are_for_the_accounts_that_are_granted(agent, site, google, credential_config):
    bot, unwilling, foreign = (f"{unique('bot')}@team.iam.gserviceaccount.com" for _ in range(3))
    google.accounts |= {bot: 3600, foreign: 3600}
    assert injected(agent, site, f"{TOKENS}/default") == 403
    credential_config.grant(agent, googleServiceAccounts=["default", bot, unwilling])
    for name, account in [("default", SERVER_ACCOUNT), (bot, bot), (bot, bot)]:
        assert google.account_of(f"Bearer {injected(agent, site, f'{TOKENS}/{name}')}") == account
    assert (
        injected(agent, site, f"{TOKENS}/{unwilling}") == injected(agent, site, f"{TOKENS}/{foreign}") == 403
    )
    assert (google.asked.count(bot), google.asked.count(foreign)) == (1, 0)


@pytest.mark.waits
def test_an_impersonated_accounts_token_is_replaced_when_it_expires(
    new_agent, internet, google, credential_config
):
    agent, site, bot = new_agent(), internet.site(), "brief@team.iam.gserviceaccount.com"
    google.accounts[bot] = SHORT_LIFE
    credential_config.grant(agent, googleServiceAccounts=[bot])
    first = injected(agent, site, f"{TOKENS}/{bot}")
    google.accounts[bot] = 3600
    time.sleep(SHORT_LIFE)
    second = injected(agent, site, f"{TOKENS}/{bot}")
    assert first.startswith("ya29.")
    assert [google.account_of(f"Bearer {token}") for token in (first, second)] == [None, bot]


def test_the_nodes_own_token_comes_from_a_metadata_server_that_is_closed_to_the_actor(
    start_server, tmp_path, internet, site, google, credential_config
):
    metadata = internet.site("metadata.google.internal", "169.254.169.253")
    metadata.app = google.metadata_server("node", SHORT_LIFE)
    # Away from the gcloud credentials of whoever runs the tests.
    env = {"HOME": str(tmp_path), "CLOUDSDK_CONFIG": str(tmp_path)}
    server = start_server("--credential-config", credential_config.file, "--pool-memory", "0", env=env)
    agent = Agent.of(Atespace(server).cold_actor())
    credential_config.grant(agent, googleServiceAccounts=["default"])
    agent.allow(http(site, inject=bearer(f"{TOKENS}/default")), http(metadata))
    assert "403" in agent.wget(f"{metadata.http}/from-the-actor")
    assert agent.wget(site.http) == site.name
    metadata.app = google.metadata_server("node", 3600)
    time.sleep(SHORT_LIFE)
    assert agent.wget(site.http) == site.name
    assert [google.account_of(it.headers["authorization"]) for it in site.requests] == [None, "node"]
    assert "/from-the-actor" not in [request.path for request in metadata.requests]
