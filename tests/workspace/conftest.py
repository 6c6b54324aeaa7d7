"""Actors and a second server that tests share, to keep the suite quick."""

import pytest

from rig.access import running
from rig.atespace import Atespace, unique

USERS = "agent:x:1000:1001::/home/agent:/bin/sh"
GROUPS = r"agents:x:1001:\nstaff:x:50:agent"


@pytest.fixture(scope="module")
def box(server):
    """A running guest on busybox, with the user `agent`. Tests must leave it working."""
    space = Atespace(server)
    box = space.launch()
    box.run(f"echo {USERS} >>/etc/passwd; echo -e '{GROUPS}' >>/etc/group; mkdir -p /home/agent")
    box.run("chown agent /home/agent")
    yield box
    space.empty()


@pytest.fixture
def folder(box):
    """An empty directory in `box`."""
    path = f"/tmp/{unique('folder')}"
    box.call("MakeDirectory", path=path)
    return path


@pytest.fixture(scope="session")
def second_server(tmp_path_factory):
    flags = ["--max-actors", "4", "--pool-memory", "0", "--drain-timeout", "1s"]
    with running(tmp_path_factory, *flags, "--egress-allow-private", "127.0.0.1/32") as server:
        yield server


@pytest.fixture
def apart(second_server):
    """An atespace on a server that tests may kill, with room for four running actors and no pools."""
    space = Atespace(second_server)
    yield space
    if second_server.process.returncode is not None:
        second_server.start()
    space.empty()
