"""Getting out of a full disk. The other tests' disks are given more room from outside."""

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
