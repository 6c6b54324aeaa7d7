"""Hosts and flags on which `hibernal up` cannot run, and what `hibernal doctor` says of them."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from rig import footprint
from rig.paths import BINARY
from rig.server import up_command
from rig.waiting import PATIENCE

NOBODY = 65534


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False, **options)


def assert_up_fails(data_dir, *flags, saying, user=None, **where):
    done = run(up_command(data_dir, *flags, **where), user=user)
    assert done.returncode == 1, done.stderr
    assert "panicked" not in done.stderr
    for phrase in saying:
        assert phrase in done.stderr
    assert footprint.find(data_dir) == {}
    assert not (data_dir / "client.json").exists()


def test_doctor_passes_this_host(tmp_path):
    done = run([BINARY, "doctor", "--data-dir", tmp_path / "data"])
    assert done.returncode == 0, done.stdout + done.stderr
    for check in ("root", "cgroups", "runsc"):
        assert check in done.stdout
    assert footprint.find(tmp_path / "data") == {}


def test_without_root():
    # Outside pytest's directory, which only root may enter.
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        binary, data_dir = shutil.copy(BINARY, home), Path(home, "data")
        assert_up_fails(data_dir, binary=binary, user=NOBODY, saying=["root", "sudo"])
        assert not data_dir.exists()
        done = run([binary, "doctor", "--data-dir", data_dir], user=NOBODY)
        assert done.returncode == 1
        assert "sudo" in done.stdout


@pytest.mark.parametrize("listener", ["api", "gateway"])
def test_a_port_in_use(tmp_path, listener):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = "{}:{}".format(*taken.getsockname())
        assert_up_fails(tmp_path / "data", saying=[address, f"--{listener}-addr"], **{listener: address})


def test_a_second_server_on_one_data_directory(server, actor):
    assert actor.count() == 1
    config = server.config_file.read_text()
    done = run(up_command(server.data_dir))
    assert done.returncode == 1
    assert str(server.data_dir) in done.stderr
    assert server.config_file.read_text() == config
    assert actor.count() == 2


def test_a_runsc_that_is_too_old(tmp_path):
    old = tmp_path / "runsc"
    old.write_text("#!/bin/sh\necho -overlay2 -allow-suid -host-settings -qdisc\n")
    old.chmod(0o755)
    assert_up_fails(tmp_path / "data", "--runsc", old, saying=[str(old), "2026"])
    done = run([BINARY, "doctor", "--data-dir", tmp_path / "data", "--runsc", old])
    assert done.returncode == 1
    assert "2026" in done.stdout


def test_a_runsc_that_is_missing(tmp_path):
    assert_up_fails(tmp_path / "data", "--runsc", tmp_path / "absent", saying=[str(tmp_path / "absent")])
