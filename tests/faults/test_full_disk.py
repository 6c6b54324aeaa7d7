"""Keeping out of a full disk, and getting out of one. Other tests give theirs more room from outside."""

import os
import shutil

from rig import faults
from rig.atespace import MIB
from rig.stage import Stage
from rig.waiting import until


def test_a_server_starts_on_a_full_disk_and_deleting_actors_makes_room(tmp_path):
    with Stage(tmp_path, faults.full_disk, "--pool-memory", "0") as stage:
        actor = stage.space.actor()
        actor.fill(mib=2)
        actor.suspend("SYNCHRONOUS")
        actor.demote("REMOTE")
        with stage.full_disk():
            # More writes than the database's log has ever held.
            for _ in range(30):
                stage.space.actor().delete()
            stage.kill_and_restart()
            stage.disk.leave_free(0)
            actor.delete()
            until(lambda: shutil.disk_usage(stage.disk.path).free > 5 * MIB, "room")
        stage.assert_all_is_well()


def test_an_actor_that_outgrows_the_servers_disk_is_refused_and_nothing_is_lost(tmp_path):
    def free():
        return shutil.disk_usage(stage.disk.path).free

    def write(actor, mib):
        return actor.sh(f"dd if=/dev/zero of=/root/fill bs=1M count={mib} status=none", check=False)

    def has_filled_the_disk():
        # While it writes, its ration errs on the small side.
        append = "dd if=/dev/zero bs=1M count=1 status=none >>/root/fill"
        assert "No space left" in hog.sh(f"for n in $(seq 400); do {append} || break; done", check=False)
        return free() < 50 * MIB

    with Stage(tmp_path, faults.kill, "--pool-memory", "0") as stage:
        hog = stage.space.actor()
        # The server's reserve is a share of the disk's size, and this makes it about 25 MiB.
        with open(stage.disk.path / "other", "wb") as other:
            os.posix_fallocate(other.fileno(), 0, 700 * MIB)
        stage.disk.leave_free(200 * MIB)
        until(has_filled_the_disk, "its writes to reach the server's disk")
        assert free() > MIB
        assert write(stage.bystander, 1) == ""

        hog.sh("rm /root/fill")
        until(lambda: free() > 150 * MIB, "the server to get the space back")
        stage.disk.leave_free(1024 * MIB)
        until(lambda: write(hog, 300) == "", "its ration to grow")
        hog.suspend_to("REMOTE")
        assert hog.sh("wc -c </root/fill") == str(300 * MIB)
        stage.bystander.checkpoint()
        stage.assert_all_is_well()
