"""What a suspend keeps, and what happens when it cannot."""

import pytest

from rig.api import ate, refused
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


@pytest.mark.parametrize("change", CHANGES)
def test_file_changes_survive(actor, change):
    untouched = actor.sh(LISTING)
    actor.sh(f"(set -e; {CHANGES[change]})")
    changed = actor.sh(LISTING)
    assert changed != untouched
    # Each snapshot is taken from what the one before restored. LOCAL may keep the disk as it is.
    for tier in ("PACKED", "LOCAL", "REMOTE"):
        actor.suspend_to(tier)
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
    for tier in ("PACKED", "REMOTE"):
        actor.suspend_to(tier)
        assert actor.sh(LISTING) == changed
    assert sibling.sh(LISTING) == golden


def test_processes_and_open_files_survive(actor):
    pid = actor.sh("sleep 1000 & echo $!")
    actor.sh("echo unlinked >/tmp/open; exec 5</tmp/open 6>/data/log; rm /tmp/open; echo one >&6")
    actor.suspend_to("PACKED")
    assert actor.sh(f"cat <&5; echo two >&6; cat /data/log; kill -0 {pid}").split() == [
        "unlinked",
        "one",
        "two",
    ]


def test_each_suspend_replaces_the_last_snapshot(server, actor):
    [seed] = actor.status.snapshots
    assert (seed.generation, seed.owner) == (1, ate.SNAPSHOT_OWNER_TAG)
    for generation, mode in [(2, "SYNCHRONOUS"), (3, "UNSPECIFIED")]:
        actor.resume()
        actor.suspend(mode)
        actor.wait_for_upload()
        status = actor.status
        [snapshot] = status.snapshots
        assert snapshot.generation == status.last_assigned_generation == generation
        assert (snapshot.owner, snapshot.fidelity) == (ate.SNAPSHOT_OWNER_ACTOR, ate.SNAPSHOT_FIDELITY_MEMORY)
        assert snapshot.actor_template_uid == server.shell_template.metadata.uid
    stored = server.data_dir / f"storage/atespaces/{actor.ref['atespace']}/actors/{actor.uid}/snapshots"
    assert actor.snapshot_directory == stored / snapshot.uuid
    until(lambda: actor.manifests() == [stored / snapshot.uuid / "manifest"], "the old snapshot to go")


def test_revert_discards_every_layer(actor):
    actor.resume()
    actor.suspend()
    actor.mark("discarded")
    actor.revert()
    assert actor.marks() == [""] * 3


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
    actor.suspend_to("LOCAL")
    with runsc.gate("fail-restore"), refused("INTERNAL", "restore"):
        actor.resume()
    assert actor.state == "CRASHED"
    actor.revert()
    assert actor.count() == 2


def test_an_actor_whose_snapshot_is_lost_does_not_start_afresh(actor):
    actor.count()
    actor.suspend_to("REMOTE")
    (actor.snapshot_directory / "manifest").unlink()
    assert actor.request().status_code in (500, 503)
    assert actor.state != "RUNNING"
    assert actor.delete().metadata.uid == actor.uid
