"""A server whose outside world is a stand-in: see rig/internet.py."""

import contextlib
import inspect
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from rig.atespace import Atespace
from rig.certificates import Authority
from rig.credential_stand_ins import CredentialConfig, GoogleStandIn, PlugInStandIn
from rig.egress import Agent, clients
from rig.internet import Internet
from rig.oidc_stand_in import OidcStandIn
from rig.server import Server

OUTCOME = pytest.StashKey[Future]()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda test: bool(test.get_closest_marker("waits")))


@pytest.fixture(scope="session", autouse=True)
def _start_tests_that_wait(request, internet):
    """Tests marked `waits` run on threads while the others do, and are judged last."""
    with ThreadPoolExecutor(16) as threads:
        for test in request.session.items:
            if test.get_closest_marker("waits"):
                fixtures = map(request.getfixturevalue, inspect.signature(test.function).parameters)
                test.stash[OUTCOME] = threads.submit(test.function, *fixtures)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if OUTCOME in pyfuncitem.stash:
        pyfuncitem.stash[OUTCOME].result()
        return True


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    """Stands in for the public roots: it signs the sites, and is the shared server's SSL_CERT_FILE."""
    return Authority(tmp_path_factory.mktemp("ca"), "Test public root")


@pytest.fixture(scope="session")
def company_ca(tmp_path_factory):
    """The shared server's --egress-ca-file."""
    return Authority(tmp_path_factory.mktemp("ca"), "Test company root")


@pytest.fixture(scope="session")
def stranger_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"), "Trusted by no one")


@pytest.fixture(scope="module")
def issuer(ca):
    with contextlib.closing(OidcStandIn(ca)) as issuer:
        yield issuer


@pytest.fixture(scope="session", autouse=True)
def internet(tmp_path_factory, ca):
    with contextlib.closing(Internet(tmp_path_factory.mktemp("internet"), ca)) as internet:
        yield internet


@pytest.fixture
def site(internet):
    return internet.site()


@pytest.fixture(scope="session")
def server_log(tmp_path_factory):
    """All that the shared server has printed."""
    file = tmp_path_factory.mktemp("log") / "server.log"
    file.touch()
    return file


@pytest.fixture(autouse=True)
def _show_server_log(server_log):
    start = server_log.stat().st_size
    yield
    print(server_log.read_bytes()[start:].decode(errors="replace"))


@pytest.fixture(scope="session")
def google(tmp_path_factory, internet):
    return GoogleStandIn(internet, tmp_path_factory.mktemp("google"))


@pytest.fixture(scope="session")
def credential_config(tmp_path_factory):
    return CredentialConfig(tmp_path_factory.mktemp("credentials") / "config.yaml")


@pytest.fixture(scope="session")
def strict_server(tmp_path_factory, in_memory, ca, company_ca, google, credential_config, server_log):
    """The server that tests share. They must not stop it or change its worker."""
    flags = ["--egress-ca-file", company_ca.file, "--credential-config", credential_config.file]
    env = {"SSL_CERT_FILE": str(ca.file), "SSL_CERT_DIR": str(tmp_path_factory.mktemp("no-roots"))}
    env["GOOGLE_APPLICATION_CREDENTIALS"] = str(google.key_file)
    with (
        server_log.open("a") as log,
        Server(in_memory / "shared", *flags, "--preview", "GoldenEgressPolicy", env=env, log=log) as server,
    ):
        server.start()
        yield server


@pytest.fixture(scope="session")
def server(strict_server):
    """Modules may replace this one, so session fixtures ask for `strict_server`."""
    return strict_server


@pytest.fixture(scope="session")
def plug_in(strict_server, internet, company_ca, credential_config):
    """The shared server's provider `k8s.io`."""
    plug_in = PlugInStandIn(internet, company_ca, strict_server)
    credential_config.add("providers", name="k8s.io", address=plug_in.address, caFile=str(company_ca.file))
    return plug_in


@pytest.fixture(scope="session")
def clients_template(strict_server):
    return strict_server.shared.template(clients(strict_server.shared))


@pytest.fixture
def agent(space, clients_template):
    """A new actor with real clients and no egress policy."""
    return Agent.of(space.actor(clients_template))


@pytest.fixture(scope="session")
def new_agent(strict_server, clients_template):
    """Makes an `agent`, by default in an atespace of its own that lasts as long as the server."""
    spaces = []

    def make(space=None):
        if not space:
            spaces.append(space := Atespace(strict_server))
        return Agent.of(space.actor(clients_template))

    yield make
    for space in spaces:
        space.empty()


@pytest.fixture(scope="session")
def lax_server(in_memory, ca):
    """A second server, with every range open. Tests may restart it and rotate its keys."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        connect_port = free.getsockname()[1]
    flags = ["--egress-allow-private", "0.0.0.0/0", "--egress-allow-private", "::/0"]
    flags += ["--egress-ca-file", ca.file, "--connect-addr", f"127.0.0.1:{connect_port}"]
    with Server(in_memory / "lax", *flags) as server:
        server.connect_port = connect_port
        server.start()
        yield server


@pytest.fixture(scope="session")
def new_lax_agent(lax_server):
    template = lax_server.shared.template(clients(lax_server.shared))
    return lambda: Agent.of(lax_server.shared.actor(template))
