"""What `scripts/upgrade-from` runs: data that an earlier program wrote, opened by the present one."""

import contextlib
import os
from pathlib import Path

import pytest

from rig.api import ate, ref
from rig.paths import BINARY
from rig.server import Server
from rig.stores import Directory

EARLIER = Path(os.environ["HIBERNAL_EARLIER_BIN"])


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_all_that_the_earlier_program_left_is_whole(tmp_path, ending):
    assert EARLIER.read_bytes() != BINARY.read_bytes(), "that is the present program"
    store = Directory(tmp_path / "storage")
    with Server(tmp_path / "data", "--storage", store.url) as server, contextlib.ExitStack() as outage:
        server.binary = EARLIER
        server.start()
        space = server.shared
        template = space.template(space.shell("echo golden >/root/base"))
        actors = {name: space.actor(template, name) for name in ("stored", "pending", "running")}
        unwoken, stored = space.actor(template), actors["stored"]
        server.api.CreateSecret(secret={"metadata": space.named("key")}, value=b"secret")
        ballasts = {}
        for name, actor in actors.items():
            actor.mark(name)
            actor.fill(mib=2)
            actor.sh(f"echo {name} >&3")
            ballasts[name] = actor.ballast()
        stored.suspend_to("REMOTE")
        tag, [fork] = stored.tag(), stored.fork("fork")
        outage.enter_context(store.outage())
        actors["pending"].suspend()
        getattr(server, ending)()
        outage.close()

        server.binary = BINARY
        server.start()
        assert actors["running"].state == ("RUNNING" if ending == "kill" else "SUSPENDED")
        server.cli("check")
        clones = [fork, space.actor(template, source_tag=ref(tag))]
        for name, actor in [*actors.items(), *(("stored", clone) for clone in clones)]:
            # The second time from a snapshot that the present program wrote over the earlier one's.
            for _ in range(2):
                assert (actor.marks(), actor.ballast()) == ([name] * 3, ballasts[name])
                assert actor.sh("cat /root/base") == "golden"
                actor.suspend_to("REMOTE")
        assert [actor.logs() for actor in actors.values()] == [f"{name}\n" for name in actors]
        assert unwoken.resume().actor.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
        assert space.actor(space.template()).count() == 1
        server.cli("rotate", "key")
        server.cli("check")
