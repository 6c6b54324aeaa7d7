"""What a suspend keeps, and what happens when it cannot."""

import subprocess

import grpc
import pytest

from rig.api import ate, refused
from rig.atespace import VOLUMES
from rig.waiting import until

TREES = "/data /etc /root /tmp /usr/sbin /var"
LISTING = (
    f"find {TREES} | sort | xargs stat -c '%N %F %a %u:%g';"
    f"find {TREES} -type f | sort | xargs stat -c '%n %s %h %Y';"
    f"find {TREES} -type f | sort | xargs cat | md5sum"
)
CHANGES = {
    "small": "echo new >/root/new; echo >>/etc/passwd; echo scratch >/tmp/scratch; echo kept >/data/kept",
    "deleted": "rm /etc/group; rm -r /etc/nginx; rm -r /var/lib; mkdir /var/lib; echo fresh >/var/lib/fresh",
    "renamed": "mv /etc/group /root/group; mv /etc/nginx /etc/moved; mv /var/lib /tmp/lib",
    "metadata": "chmod 700 /data /etc/nginx; chown 12:34 /etc/group; touch -d 2001-02-03 /etc/passwd;"
    "echo x >/root/a; ln /root/a /root/b; ln -s /nowhere /root/c; chmod 4755 /root/a; mkdir /data/empty",
    "many": "for n in $(seq 1500); do echo $n >/root/$n; echo $n >/data/$n; done",
    "large": "for f in /root/big /data/big; do dd if=/dev/urandom of=$f bs=1M count=24; done",
}
MARK_LAYERS = "memory=kept; echo kept >/root/file; echo kept >/data/file"


def layers_kept(actor):
    script = (
        '[ "$memory" ] && echo memory; [ -e /root/file ] && echo rootfs; [ -e /data/file ] && echo volumes'
    )
    return actor.sh(script, check=False).split()


@pytest.fixture
def storage(tmp_path):
    """A small file system of its own."""
    path = tmp_path / "storage"
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "storage", path], check=True)
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def test_memory_and_files_hold_over_many_cycles(actor):
    step = """
        echo "$chain"; cat /root/chain /tmp/chain /data/chain | md5sum; md5sum </dev/shm/ballast
        chain=$(head -c 16 /dev/urandom | md5sum)
        for file in /root/chain /tmp/chain /data/chain; do echo "$chain" >>$file; done
        echo "$chain"; cat /root/chain /tmp/chain /data/chain | md5sum; md5sum </dev/shm/ballast
    """
    actor.sh(
        "chain=start; touch /root/chain /tmp/chain /data/chain; head -c 1m /dev/urandom >/dev/shm/ballast"
    )
    before = actor.sh(step).splitlines()[3:]
    for _ in range(30):
        actor.suspend()
        lines = actor.sh(step).splitlines()
        assert lines[:3] == before
        before = lines[3:]
    assert actor.sh("wc -l </root/chain") == "31"


@pytest.mark.parametrize("change", CHANGES)
def test_file_changes_survive(actor, change):
    untouched = actor.sh(LISTING)
    actor.sh(f"(set -e; {CHANGES[change]})")
    changed = actor.sh(LISTING)
    assert changed != untouched
    # The second snapshot is taken from what the first one restored.
    for _ in range(2):
        actor.suspend()
        assert actor.sh(LISTING) == changed


def test_changes_from_before_the_golden_are_inherited_and_can_be_undone(space):
    setup = ";".join([CHANGES["small"], CHANGES["renamed"], "mkdir /root/dir; touch /root/dir/a /data/b"])
    template = space.template(space.shell(setup))
    actor, sibling = space.actor(template), space.actor(template)
    golden = actor.sh(LISTING)
    assert actor.sh("cat /root/new /tmp/scratch /data/kept; ls /etc/moved").split() == [
        *("new", "scratch", "kept", "nginx.conf")
    ]
    actor.sh(
        "(set -e; rm /root/new /data/b; mv /root/dir /root/rid; mv /etc/moved /etc/nginx; date >/data/kept)"
    )
    changed = actor.sh(LISTING)
    for _ in range(2):
        actor.suspend()
        assert actor.sh(LISTING) == changed
    assert sibling.sh(LISTING) == golden


def test_processes_and_open_files_survive(actor):
    pid = actor.sh("sleep 1000 & echo $!")
    actor.sh("echo unlinked >/tmp/open; exec 5</tmp/open 6>/data/log; rm /tmp/open; echo one >&6")
    actor.suspend()
    assert actor.sh(f"cat <&5; echo two >&6; cat /data/log; kill -0 {pid}").split() == [
        "unlinked",
        "one",
        "two",
    ]


def test_memory_and_files_come_from_one_instant(actor):
    actor.sh("(n=0; while :; do echo $((n += 1)) >>/root/n; echo $n >>/data/n; done) & writer=$!")
    for _ in range(4):
        actor.suspend()
        actor.resume()
    # A number that is skipped or repeated would not match its line's.
    assert actor.sh("kill $writer; awk '$1 != FNR' /root/n /data/n; test -s /data/n") == ""


def test_each_suspend_replaces_the_last_snapshot(server, actor):
    [seed] = actor.status.snapshots
    assert (seed.generation, seed.owner) == (1, ate.SNAPSHOT_OWNER_TAG)
    for generation, mode in [(2, "DURABILITY_MODE_SYNCHRONOUS"), (3, None)]:
        actor.resume()
        status = actor.suspend(options={"mode": mode}).actor.status
        [snapshot] = status.snapshots
        assert snapshot.generation == status.last_assigned_generation == generation
        assert (snapshot.owner, snapshot.fidelity) == (ate.SNAPSHOT_OWNER_ACTOR, ate.SNAPSHOT_FIDELITY_MEMORY)
        assert snapshot.durable_snapshot.state == ate.SNAPSHOT_STORAGE_STATE_COMPLETED
        assert snapshot.actor_template_uid == server.shell_template.metadata.uid
    stored = server.data_dir / f"storage/atespaces/{actor.ref['atespace']}/actors/{actor.uid}/snapshots"
    assert actor.snapshot_directory == stored / snapshot.uuid
    until(lambda: list(stored.iterdir()) == [stored / snapshot.uuid], "the old snapshot to be removed")


def test_revert_discards_every_layer(actor):
    actor.resume()
    actor.suspend()
    actor.sh(MARK_LAYERS)
    actor.revert()
    assert layers_kept(actor) == []


@pytest.mark.parametrize(
    ("fidelity", "kept"),
    [
        ("MEMORY", ["memory", "rootfs", "volumes"]),
        ("ROOTFS", ["rootfs", "volumes"]),
        ("VOLUMES", ["volumes"]),
    ],
)
def test_a_fidelity_keeps_its_layers(space, fidelity, kept):
    actor = space.actor(space.template(fidelity=fidelity))
    actor.sh(MARK_LAYERS)
    [snapshot] = actor.suspend().actor.status.snapshots
    assert layers_kept(actor) == kept
    expected = ate.SnapshotFidelity.Value(f"SNAPSHOT_FIDELITY_{fidelity}")
    assert snapshot.fidelity == actor.status.last_wake.fidelity == expected


def test_a_new_template_keeps_only_durable_directories(space, actor):
    actor.sh(MARK_LAYERS)
    actor.suspend()
    actor.change_template(space.template(space.shell("version=2; echo golden >/data/file")))
    assert layers_kept(actor) == ["volumes"]
    assert actor.sh("echo $version") == "2"
    wake = actor.status.last_wake
    assert wake.fidelity == ate.SNAPSHOT_FIDELITY_VOLUMES
    assert "template" in wake.reason

    actor.sh(MARK_LAYERS)
    actor.suspend()
    assert layers_kept(actor) == ["memory", "rootfs", "volumes"]


def test_a_new_template_must_have_the_same_volumes_and_mounts(space, actor):
    data = {"name": "data", "mount_path": "/data"}
    moved = [data, {"name": "identity", "mount_path": "/elsewhere"}]
    for template in (
        space.template(space.shell(volume_mounts=[data]), volumes=VOLUMES[:1], golden=False),
        space.template(space.shell(volume_mounts=moved), golden=False),
        ate.ActorTemplate(metadata=space.named("missing")),
    ):
        with refused("FAILED_PRECONDITION"):
            actor.change_template(template)


def test_a_suspend_that_cannot_be_stored_leaves_the_actor_running(storage, start_server):
    def remount(options):
        subprocess.run(["mount", "-o", f"remount,{options}", storage], check=True)

    actor = start_server("--storage", storage.as_uri()).shared.actor()
    assert actor.count() == 1
    [snapshot] = actor.suspend().actor.status.snapshots
    stored = sorted(storage.rglob("*"))
    actor.sh("head -c 8m /dev/urandom >/dev/shm/ballast")
    used = sum(path.stat().st_blocks for path in stored) * 512

    for count, fault in enumerate(["ro", f"rw,size={used + (2 << 20)}"], start=2):
        remount(fault)
        with refused("INTERNAL"):
            actor.suspend()
        assert actor.state == "RUNNING"
        assert actor.count() == count
        assert list(actor.status.snapshots) == [snapshot]
        assert sorted(storage.rglob("*")) == stored
    remount("size=64m")
    actor.suspend()
    assert actor.count() == 4


@pytest.mark.parametrize("verb", ["pause", "checkpoint"])
def test_a_suspend_that_gvisor_fails_leaves_the_actor_running(gated, runsc, verb):
    actor = gated.shared.actor()
    assert actor.count() == 1
    with runsc.gate(f"fail-{verb}"), refused("INTERNAL", verb):
        actor.suspend()
    assert actor.state == "RUNNING"
    assert actor.count() == 2


def test_a_failed_restore_crashes_the_actor_and_keeps_its_snapshot(gated, runsc):
    actor = gated.shared.actor()
    assert actor.count() == 1
    actor.suspend()
    with runsc.gate("fail-restore"), refused("INTERNAL", "restore"):
        actor.resume()
    assert actor.state == "CRASHED"
    actor.revert()
    assert actor.count() == 2


def test_a_damaged_snapshot_is_refused(actor):
    actor.sh(MARK_LAYERS)
    actor.suspend()
    files = [path for path in actor.snapshot_directory.rglob("*") if path.is_file()]
    assert len(files) >= 4
    for file in files:
        whole = file.read_bytes()
        damaged = bytearray(whole)
        damaged[len(whole) // 2] ^= 1
        file.write_bytes(damaged)
        with pytest.raises(grpc.RpcError, match="damaged"):
            actor.resume()
        assert actor.state != "RUNNING"
        file.write_bytes(whole)
        actor.revert()
    assert layers_kept(actor) == ["memory", "rootfs", "volumes"]


def test_an_actor_whose_snapshot_is_lost_does_not_start_afresh(actor):
    actor.count()
    actor.suspend()
    (actor.snapshot_directory / "manifest").unlink()
    assert actor.request().status_code in (500, 503)
    assert actor.state != "RUNNING"
    assert actor.delete().metadata.uid == actor.uid
