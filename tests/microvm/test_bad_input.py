"""Hosts, flags and files with which microVMs cannot run, and what is said of them."""

import subprocess

import pytest

from rig.atespace import MIB, Atespace
from rig.microvm import EMULATION, GUEST_KERNEL, MICROVM, MONITORS, QEMU, SMALL
from rig.paths import BINARY
from rig.server import up_command
from rig.waiting import PATIENCE

# Runs a command with the CPU's flags from the file $0, and a /dev of plain files: those named in $1.
ON_A_STAND_IN = """
    mount --bind "$0" /proc/cpuinfo && mount -t tmpfs dev /dev && mkdir /dev/net &&
    (cd /dev && touch null loop-control net/tun $1) && shift && exec "$@"
"""


def fails(*command):
    """All that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 1, done
    return done.stdout + done.stderr


def test_doctor_passes_what_the_tests_run_on(tmp_path):
    said = subprocess.check_output([BINARY, "doctor", "--data-dir", tmp_path, *MONITORS["qemu"]], text=True)
    assert "QEMU" in said
    assert ("not a security boundary" in said) == bool(EMULATION)


@pytest.mark.parametrize(
    ("cpu", "device", "phrases"),
    [
        ("sse2", "kvm", ["there is no KVM", "nested virtualization", "--sandbox-class gvisor"]),
        ("sse2 vmx", "", ["there is no KVM", "modprobe kvm_intel"]),
    ],
)
def test_without_kvm_nothing_falls_back_to_emulation(tmp_path, cpu, device, phrases):
    data_dir, cpuinfo = tmp_path / "data", tmp_path / "cpuinfo"
    cpuinfo.write_text(f"flags : {cpu}\n")
    for command in ([BINARY, "doctor", "--data-dir", data_dir, *MICROVM], up_command(data_dir, *MICROVM)):
        said = fails("unshare", "--mount", "sh", "-c", ON_A_STAND_IN, cpuinfo, device, *command)
        for phrase in (*phrases, "--insecure-emulation"):
            assert phrase in said
    assert not data_dir.exists()


def test_flags_for_microvms_need_the_class(tmp_path):
    assert "need --sandbox-class microvm" in fails(*up_command(tmp_path, "--guest-kernel", GUEST_KERNEL))


@pytest.mark.parametrize(
    ("version", "phrase"),
    [
        ("QEMU emulator version 7.2.22", "8.2 or later"),
        ("cloud-hypervisor v51.1.0", "52 or later"),
        ("cloud-hypervisor v52.0.0", "cannot emulate"),
        ("something 1.0", "neither cloud-hypervisor nor qemu"),
    ],
)
def test_an_unfit_monitor(tmp_path, version, phrase):
    stand_in = tmp_path / "monitor"
    stand_in.write_text(f"#!/bin/sh\necho {version}\n")
    stand_in.chmod(0o755)
    assert phrase in fails(
        *up_command(tmp_path / "data", *MICROVM, "--insecure-emulation", "--monitor", stand_in)
    )


def test_a_kernel_that_is_missing_or_is_something_else(tmp_path):
    up = up_command(tmp_path / "data", "--sandbox-class", "microvm", "--guest-kernel", tmp_path, *EMULATION)
    assert "`scripts/guest-kernel` builds" in fails(*up)
    for name, phrase in [
        ("vmlinuz", "not an x86 Linux kernel"),
        ("modules.cpio", "not the archive of modules"),
    ]:
        for file in GUEST_KERNEL.iterdir():
            (tmp_path / file.name).write_bytes(b"nonsense" if file.name == name else file.read_bytes())
        assert phrase in fails(*up)


def test_a_kernel_that_cannot_boot_is_told_with_its_console(start_server, tmp_path):
    (tmp_path / "vmlinuz").symlink_to(GUEST_KERNEL / "vmlinuz")
    (tmp_path / "modules.cpio").write_bytes(
        (GUEST_KERNEL / "modules.cpio").read_bytes().replace(b"\x7fELF", b"none")
    )
    space = Atespace(start_server("--sandbox-class", "microvm", "--guest-kernel", tmp_path, *QEMU))
    said = space.golden(space.template(limits=SMALL, wait=False)).error_message
    assert "its console says: Error: loading /modules/01-" in said
    space.empty()


def test_gvisor_refuses_a_containers_own_limits(server_for):
    space = Atespace(server_for("gvisor"))
    template = space.template(space.shell(resources={"limits": {"memory_bytes": 32 * MIB}}), wait=False)
    assert "only a microVM enforces" in space.golden(template).error_message
    space.empty()
