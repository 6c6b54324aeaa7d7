"""What a server holds in the kernel, found from outside by its data directory."""

import contextlib
import re
import subprocess
from pathlib import Path

from blake3 import blake3

from rig.waiting import until

CGROUPS = Path("/sys/fs/cgroup")


def cgroup_name(data_dir):
    return f"hibernal-{blake3(bytes(data_dir)).hexdigest()[:12]}"


def cpu_statistic(data_dir, name, sandbox="."):
    """A counter of one sandbox's cgroup, or of all together, from whichever hierarchy has it."""
    path = f"{cgroup_name(data_dir)}/{sandbox}/cpu.stat"
    text = "".join(file.read_text() for file in [*CGROUPS.glob(path), *CGROUPS.glob(f"*/{path}")])
    return int(re.search(rf"^{name} (\d+)", text, re.MULTILINE)[1])


def find(data_dir):
    """The kinds of which something is left, and what."""
    name = cgroup_name(data_dir)
    mount_points = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    found = {
        "processes": [
            file.parent.name
            for file in Path("/proc").glob("[0-9]*/cgroup")
            if (name in _read(file) or _works_in(data_dir, _read(file.with_name("cmdline"))))
            and "(zombie)" not in _read(file.with_name("status"))
        ],
        "mounts": [point for point in mount_points if Path(point).is_relative_to(data_dir)],
        "cgroups": [*CGROUPS.glob(name), *CGROUPS.glob(f"*/{name}")],
        "loop devices": [
            device.name
            for device in Path("/sys/block").glob("loop*")
            if _read(device / "loop/backing_file").startswith(f"{data_dir}/")
        ],
    }
    return {kind: left for kind, left in found.items() if left}


def assert_none(data_dir):
    # The kernel lets go of loop devices a moment after their last user.
    with contextlib.suppress(AssertionError):
        until(lambda: not find(data_dir), "the clean-up", timeout=15)
    assert find(data_dir) == {}


def remove(data_dir):
    """One round of cleaning up after a server that did not."""
    left = find(data_dir)
    for cgroup in left.get("cgroups", []):
        if (kill := cgroup / "cgroup.kill").exists():
            kill.write_text("1")
        for directory in [*cgroup.glob("*/"), cgroup]:
            with contextlib.suppress(OSError):
                directory.rmdir()
    for point in reversed(left.get("mounts", [])):
        subprocess.run(["umount", "--lazy", point], check=False)
    return not left


def cgroups_of(pid):
    return _read(Path(f"/proc/{pid}/cgroup"))


def _works_in(data_dir, command_line):
    """Whether it is `runsc`, or the process that serves a restore."""
    return any(f"{data_dir}/{part}" in command_line for part in ("runtimes", "cache"))


def _read(file):
    """Empty for a process or device that has just gone."""
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
