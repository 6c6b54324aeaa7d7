"""A server whose outside world is a stand-in: see rig/internet.py."""

import contextlib

import pytest

from rig.certificates import Authority
from rig.egress import Agent, clients
from rig.internet import Internet
from rig.server import Server


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    """Stands in for the public roots: it signs the sites, and is the shared server's SSL_CERT_FILE."""
    return Authority(tmp_path_factory.mktemp("ca"), "Test public root")


@pytest.fixture(scope="session")
def company_ca(tmp_path_factory):
    """The shared server's --egress-ca-file."""
    return Authority(tmp_path_factory.mktemp("ca"), "Test company root")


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
def server(tmp_path_factory, internet, ca, company_ca, server_log):
    """The server that tests share. They must not stop it or change its worker."""
    flags = ["--egress-ca-file", company_ca.file, "--preview", "GoldenEgressPolicy"]
    data_dir = tmp_path_factory.mktemp("shared") / "data"
    with (
        server_log.open("a") as log,
        Server(data_dir, *flags, env={"SSL_CERT_FILE": str(ca.file)}, log=log) as server,
    ):
        server.start()
        yield server


@pytest.fixture(scope="session")
def clients_template(server):
    return server.shared.template(clients(server.shared))


@pytest.fixture
def agent(space, clients_template):
    """A new actor with real clients and no egress policy."""
    return Agent.of(space.actor(clients_template))
