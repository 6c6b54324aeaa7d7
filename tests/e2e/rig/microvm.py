"""The monitors that this machine can run, and a microVM as it looks from the host."""

import os
import re
import shutil
from pathlib import Path

from rig import footprint
from rig.atespace import MIB

# Small, since emulation is slow.
SMALL = {"cpu_millicores": 1000, "memory_bytes": 192 * MIB}
GUEST_KERNEL = Path(os.environ["GUEST_KERNEL"])
MICROVM = ["--sandbox-class", "microvm", "--guest-kernel", GUEST_KERNEL]
HAS_KVM = bool(re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())) and Path("/dev/kvm").exists()
EMULATION = [] if HAS_KVM else ["--insecure-emulation"]

# The flags of a server for each.
QEMU = ["--monitor", shutil.which("qemu-system-x86_64"), *EMULATION]
MONITORS = {"qemu": [*MICROVM, *QEMU]}
if HAS_KVM and (found := shutil.which("cloud-hypervisor")):
    MONITORS["cloud-hypervisor"] = [*MICROVM, "--monitor", found]


def monitor_of(actor):
    """Its directory in /proc."""
    path = f"{footprint.cgroup_name(actor.server.data_dir)}/{actor.sandbox.name}/cgroup.procs"
    [procs] = [*footprint.CGROUPS.glob(path), *footprint.CGROUPS.glob(f"unified/{path}")]
    [pid] = set(procs.read_text().split()) - {str(actor.kernel_pid)}
    return Path("/proc", pid)


def fields(text):
    """Of a file such as /proc/PID/status."""
    return dict(re.findall(r"^(\w+):\s*(.*)$", text, re.MULTILINE))
