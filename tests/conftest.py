"""Run these with `scripts/test SUITE [PYTEST ARGUMENTS]`, for namespaces of their own."""

import contextlib
import gc
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.register_assert_rewrite("rig")

from rig.atespace import Atespace, unique  # noqa: E402
from rig.disks import SmallDisk  # noqa: E402
from rig.registry import Registry  # noqa: E402
from rig.runsc import GatedRunsc  # noqa: E402
from rig.server import Server  # noqa: E402


def pytest_sessionstart():
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    if os.geteuid() != 0 or has_routes:
        raise pytest.UsageError("these tests need root and their own namespaces: run `scripts/test`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Collects cycles only between tests. grpcio deadlocks if one of its threads collects an open stream."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        # What is left lasts, so later collections need not look at it.
        gc.freeze()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The server that tests share. They must not stop it or change its worker."""
    with Server(tmp_path_factory.mktemp("shared") / "data") as server:
        server.start()
        yield server


@pytest.fixture(scope="session")
def in_memory(tmp_path_factory):
    """For servers that unpack a large image, whose files a disk is slow to sync and delete."""
    directory = tmp_path_factory.mktemp("memory")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", directory], check=True)
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture
def api(server):
    return server.api


@pytest.fixture
def space(server):
    """An atespace of this test's own on the shared server."""
    space = Atespace(server)
    yield space
    space.empty()


@pytest.fixture
def actor(space):
    """A new, suspended actor that runs tests/workloads/shell.sh."""
    return space.actor()


@pytest.fixture
def start_server(tmp_path):
    """Starts a server of this test's own, with the given flags."""
    with contextlib.ExitStack() as servers:

        def start(*flags, **options):
            server = servers.enter_context(Server(tmp_path / unique("data"), *flags, **options))
            server.start()
            return server

        yield start


@pytest.fixture
def disk(tmp_path):
    with contextlib.closing(SmallDisk(tmp_path / "disk")) as disk:
        yield disk


@pytest.fixture
def runsc(tmp_path):
    return GatedRunsc(tmp_path)


@pytest.fixture
def gated(start_server, runsc):
    """A server of this test's own that uses `runsc`. It has no pools, which would run into the gates."""
    return start_server("--runsc", runsc.path, "--pool-memory", "0")


@pytest.fixture
def registry(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


@pytest.fixture
def background():
    """Runs a call on another thread, and returns its future."""
    with ThreadPoolExecutor(64) as threads:
        yield threads.submit
