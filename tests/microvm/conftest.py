"""A server for each runtime. A test that uses `server` runs on all, and `on_machines` leaves gVisor out."""

import contextlib
import functools

import pytest

from rig.certificates import Authority
from rig.internet import Internet
from rig.microvm import MONITORS, SMALL
from rig.server import Server

RUNTIMES = {"gvisor": []} | MONITORS


def pytest_configure(config):
    config.addinivalue_line("markers", "on_machines: runs under each monitor, and not under gVisor")


def pytest_generate_tests(metafunc):
    if "runtime" in metafunc.fixturenames:
        is_for_machines = metafunc.definition.get_closest_marker("on_machines")
        metafunc.parametrize("runtime", MONITORS if is_for_machines else RUNTIMES)


@pytest.fixture(scope="session", autouse=True)
def internet(tmp_path_factory):
    ca = Authority(tmp_path_factory.mktemp("ca"), "Test public root")
    with contextlib.closing(Internet(tmp_path_factory.mktemp("internet"), ca)) as internet:
        yield internet


@pytest.fixture(scope="session")
def server_for(tmp_path_factory):
    """Tests share them, and must not stop them."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(runtime):
            data_dir = tmp_path_factory.mktemp(runtime) / "data"
            server = servers.enter_context(Server(data_dir, *RUNTIMES[runtime]))
            server.start()
            server.shell_template = server.shared.template(limits=SMALL)
            return server

        yield start


@pytest.fixture
def server(server_for, runtime):
    return server_for(runtime)


@pytest.fixture
def flags(runtime):
    """For a server of the test's own. It has no pools, to save their making."""
    return [*RUNTIMES[runtime], "--pool-memory", "0"]
