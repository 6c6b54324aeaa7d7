"""What can befall a server. When one of these returns, its cause is gone and a server runs.

The server may be stopped at a step when the fault begins. `go_on` lets it continue, and returns once the
calls that are under way have had time to meet the fault.
"""

import contextlib
import shutil

from rig.snapshots import flipped


def kill(stage, go_on):
    stage.kill_and_restart()


def full_disk(stage, go_on):
    with stage.full_disk():
        go_on()


def full_disk_and_kill(stage, go_on):
    with stage.full_disk():
        go_on()
        stage.kill_and_restart()


def failing_bucket(stage, go_on):
    with stage.store.outage():
        go_on()
        stage.kill_and_restart()


def slow_bucket(stage, go_on):
    with stage.store.slowness():
        go_on()
        stage.kill_and_restart()


def lost_cache(stage, go_on):
    shutil.rmtree(stage.server.data_dir / "cache", ignore_errors=True)
    go_on()


def damaged_cache(stage, go_on):
    """A file that is open keeps its contents, or this would be writing to a sandbox's memory."""
    damaged = stage.disk.path / "damaged"
    for file in stage.server.cached("sealed") | stage.server.cached("plain"):
        with contextlib.suppress(FileNotFoundError):
            damaged.write_bytes(flipped(file.read_bytes() or b"\0"))
            damaged.replace(file)
    go_on()


ALL = [kill, full_disk, full_disk_and_kill, failing_bucket, slow_bucket, lost_cache, damaged_cache]
NEED_A_BUCKET = {failing_bucket, slow_bucket}
# The sandboxes' own files are on that disk.
MAY_SPOIL_A_SANDBOX = {full_disk, full_disk_and_kill}
# A restore that has begun to read the cache fails, and its actor goes back to the same snapshot.
MAY_CRASH_A_WAKE = MAY_SPOIL_A_SANDBOX | {lost_cache, damaged_cache}
