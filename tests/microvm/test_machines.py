"""What only a microVM does."""

import os
import re
import resource
import signal
import time

import pytest

from rig.api import ate, refused
from rig.atespace import MIB
from rig.microvm import SMALL, fields, monitor_of
from rig.waiting import until

pytestmark = pytest.mark.on_machines

ADMIN = {"capabilities": {"add": ["SYS_ADMIN"]}}
MOUNT_AN_IMAGE = (
    "truncate -s 4M /data/image && mke2fs -F /data/image >/dev/null"
    " && mkdir /mnt && mount -o loop /data/image /mnt"
)


def test_a_real_kernel_mounts_a_disk_image_and_its_panic_is_a_crash(space, server_for):
    def admin(space):
        return space.cold_actor(space.shell(security_context=ADMIN), limits=SMALL)

    under_gvisor = admin(server_for("gvisor").shared)
    assert under_gvisor.send(MOUNT_AN_IMAGE).headers["exit-status"] != "0"
    under_gvisor.delete()

    actor = admin(space)
    assert "Debian" in actor.sh("cat /proc/version")
    actor.sh(f"{MOUNT_AN_IMAGE} && echo inside >/mnt/file")
    actor.suspend_to("PACKED")
    assert actor.sh("umount /mnt && mount -o loop /data/image /mnt && cat /mnt/file") == "inside"

    actor.sh("(sleep 1; echo c >/proc/sysrq-trigger) &")
    crash = actor.wait_for("CRASHED").crash
    assert crash.reason == ate.CRASH_REASON_SANDBOX_LOST
    assert "Kernel panic - not syncing: sysrq triggered crash" in crash.message
    assert any("Call Trace" in line for line in crash.last_log_lines)
    actor.revert()
    assert actor.sh("cat /mnt/file") == "inside"


def test_what_only_the_guests_cache_holds_is_saved_with_the_files(space):
    actor = space.cold_actor(space.shell(security_context=ADMIN), limits=SMALL, fidelity="ROOTFS")
    # Nor can it lift its own limits.
    assert "not permitted" in actor.sh("sh -c 'echo max >/sys/fs/cgroup/memory.max'", check=False)
    actor.sh(f"{MOUNT_AN_IMAGE} && echo inside >/mnt/file")
    actor.suspend_to("LOCAL")
    assert actor.sh("mount -o loop /data/image /mnt && cat /mnt/file") == "inside"


def test_a_link_that_the_guest_had_forgotten_is_the_same_file(space):
    actor = space.cold_actor(space.shell(security_context=ADMIN), limits=SMALL)
    actor.sh("cd /root; mkdir other; echo one >file; ln file other/link; cat file; exec 6<file")
    actor.sh("echo 2 >/proc/sys/vm/drop_caches; echo 2 >/proc/sys/vm/drop_caches; echo two >>other/link")
    assert actor.sh("cat file").split() == ["one", "two"]
    actor.sh("printf ONE 1<>other/link; rm other/link")
    assert actor.sh("cat file").split() == ["ONE", "two"]


def test_open_files_cannot_keep_it_from_a_suspend(actor):
    actor.sh("mkdir /root/many; cd /root/many; seq 100 | xargs touch")
    resource.prlimit(actor.kernel_pid, resource.RLIMIT_NOFILE, (64, 64))
    actor.sh("tail -f * >/dev/shm/said 2>&1 &")
    # The programs that are open already still run.
    until(lambda: "Too many open files" in actor.sh("cat /dev/shm/said"), "a refusal")
    actor.suspend_to("LOCAL")
    assert actor.sh("kill -0 $! && ls | wc -l") == "100"


def test_deleted_files_are_saved_up_to_a_bound_and_need_no_room_on_the_disk(space):
    actor = space.cold_actor(space.shell(security_context=ADMIN), limits=SMALL | {"disk_bytes": 16 * MIB})
    # Each link is looked up afresh, so it is a file of its own to the steward.
    actor.sh("""
        cd /root; fallocate -l 10M file; for n in $(seq 10 19); do ln file $n; done; rm file
        echo 2 >/proc/sys/vm/drop_caches
        for n in $(seq 10 19); do eval "exec $((n + 10))<$n"; done; rm 1?
    """)
    with refused("INTERNAL", "deleted files hold 100 MiB"):
        actor.suspend()
    actor.sh('for n in $(seq 20 29); do eval "exec $n<&-"; done')

    digest = actor.sh(
        "exec 6</bin/busybox; cp -p /bin/busybox /bin/new; mv /bin/new /bin/busybox; md5sum <&6"
    )
    actor.sh("cat /dev/zero >fill", check=False)
    actor.suspend_to("LOCAL")
    assert actor.sh("md5sum </proc/self/fd/6") == digest


def test_without_the_capability_root_cannot_change_the_kernel(actor):
    for file in ("/proc/sysrq-trigger", "/proc/sys/kernel/core_pattern", "/sys/fs/cgroup/memory.max"):
        assert "Read-only" in actor.sh(f"sh -c 'echo h >{file}'", check=False)


def test_each_container_has_limits_of_its_own(space):
    own = {"limits": {"cpu_millicores": 500, "memory_bytes": 32 * MIB}}
    actor = space.cold_actor(space.shell(), space.guest(name="side", resources=own), limits=SMALL)
    side, hog = actor.inside("side"), "dd if=/dev/zero of=/dev/null bs=48M count=1"
    assert side.run("cat /sys/fs/cgroup/cpu.max") == "50000 100000"
    side.run("until grep -q '^nr_throttled [1-9]' /sys/fs/cgroup/cpu.stat; do :; done")
    actor.sh(hog)
    side.spawn(f"sleep 1; {hog}")
    crash = actor.wait_for("CRASHED").crash
    assert (crash.reason, crash.container) == (ate.CRASH_REASON_OUT_OF_MEMORY, "side")
    assert "32 MiB" in crash.message


def test_the_monitor_and_the_steward_are_confined(space):
    actors = [space.actor(), space.actor()]
    for actor in actors:
        actor.resume()
    monitor, other = map(monitor_of, actors)
    status = fields((monitor / "status").read_text())
    assert len({"0", *status["Uid"].split(), *fields((other / "status").read_text())["Uid"].split()}) == 3
    assert [int(status[it], 16) for it in ("CapEff", "CapBnd", "NoNewPrivs")] == [0, 0, 1]
    assert any(fields(it.read_text())["Seccomp"] == "2" for it in monitor.glob("task/*/status"))
    assert set(os.listdir(monitor / "root")) <= {
        "dev",
        "etc",
        "image",
        "lib",
        "lib64",
        "proc",
        "run",
        "sys",
        "usr",
    }
    assert os.listdir(monitor / "root/etc") == ["ld.so.cache"]
    assert re.findall(r"(\w+):", (monitor / "net/dev").read_text()) == ["lo", "actor"]
    writable = [line.split()[1] for line in (monitor / "mounts").read_text().splitlines() if " rw," in line]
    assert writable == ["/run"]

    steward = monitor.with_name(str(actors[0].kernel_pid))
    assert set(os.listdir(steward / "root")) == {"root.0", "volume.data", "volume.identity", "guest", "actor"}
    status = fields((steward / "status").read_text())
    # CHOWN, DAC_OVERRIDE, FOWNER and FSETID.
    assert (int(status["CapPrm"], 16), status["Seccomp"]) == (0b11011, "2")
    assert [int((it / "oom_score_adj").read_text()) for it in (monitor, steward)] == [500, 500]


def test_clones_under_qemu_map_one_image_and_share_its_pages(server_for):
    parent = server_for("qemu").shared.actor()
    parent.sh("head -c 16m /dev/urandom >/dev/shm/ballast")
    forks = parent.fork("first", "second")
    assert len({it.sh("md5sum /dev/shm/ballast") for it in (parent, *forks)}) == 1
    for fork in forks:
        mapping = re.search(r"rw-p .*/memory.*\n((?:\w+: .*\n)+)", (monitor_of(fork) / "smaps").read_text())
        shared = sum(int(fields(mapping[1])[it].split()[0]) << 10 for it in ("Shared_Clean", "Shared_Dirty"))
        assert shared >= 16 * MIB
    for actor in (parent, *forks):
        actor.delete()


def test_a_machine_that_hangs_is_a_crash_and_one_that_is_frozen_is_not(space):
    hung, frozen = space.actor(), space.actor()
    frozen.mark("kept")
    frozen.demote("FROZEN")
    hung.resume()
    # To the host, a monitor that has stopped is a guest that has.
    os.kill(int(monitor_of(hung).name), signal.SIGSTOP)

    # Meanwhile, a clock that has run ahead is put back.
    fast = space.cold_actor(
        space.shell(security_context={"capabilities": {"add": ["SYS_TIME"]}}), limits=SMALL
    )
    assert int(fast.sh(f"date -s @{int(time.time()) + 3600} +%s")) > time.time() + 3000
    until(lambda: int(fast.sh("date +%s")) <= time.time() + 1, "the right time", interval=1)

    crash = hung.wait_for("CRASHED").crash
    assert crash.reason == ate.CRASH_REASON_SANDBOX_LOST
    assert "hung" in crash.message
    assert frozen.marks() == ["kept"] * 3


def test_too_little_memory_is_told(space):
    template = space.template(limits={"memory_bytes": 64 * MIB}, wait=False)
    assert "needs 128 MiB" in space.golden(template).error_message
