"""Golden snapshots, and the sandboxes that are made ahead from them."""

import string
import time

import pytest

from rig import footprint
from rig.api import ate, names, ref, refused
from rig.atespace import SHELL, probe
from rig.layouts import derive
from rig.paths import WORKLOADS
from rig.waiting import until

BOOT_ID = "boot=$(head -c 16 /dev/urandom | md5sum)"
IDENTITY = "cat /run/ate/atespace; echo; cat /run/ate/name; echo; cat /run/ate/uid"


def test_actors_share_one_boot_and_nothing_after_it(api, space):
    template = space.template(space.shell(f"{BOOT_ID}; built_in=$(cat /run/ate/atespace)"))
    golden = space.golden(template)
    assert (golden.golden_tag.atespace, golden.golden_tag.name) == (space.name, template.metadata.uid)
    assert golden.snapshot_time.seconds > 0
    assert not golden.HasField("progress")
    assert not api.ListActors(atespace=space.name).actors

    actors = [space.actor(template) for _ in range(4)]
    assert len({actor.sh("echo $boot") for actor in actors}) == 1
    assert len({actor.sh(f"{BOOT_ID}; echo $boot") for actor in actors}) == 4
    for actor in actors:
        assert actor.sh(IDENTITY).split("\n") == [space.name, actor.name, actor.uid]
        assert actor.sh("echo $built_in; ls /data /root; touch /data/mine /root/mine").split() == [
            *(space.name, "/data:", "/root:")
        ]


def test_wakes_use_spares_and_prepared_sandboxes(space):
    template = space.template()

    def woken_by(tier, actor):
        return actor.resume().actor.status.last_wake.tier == tier and actor

    def new_actor():
        return woken_by(ate.WAKE_TIER_SPARE, space.actor(template))

    def same_actor():
        actor.suspend()
        return woken_by(ate.WAKE_TIER_PREPARED, actor)

    # Pools fill in the background, so a wake may come too early for them.
    actor = until(new_actor, "a spare", interval=1)
    assert actor.sh(IDENTITY).split("\n") == [space.name, actor.name, actor.uid]
    assert actor.count() == 1
    until(same_actor, "a prepared sandbox", interval=1)
    assert actor.count() == 2


def test_a_busy_workload_rests_as_a_spare_and_comes_to_no_harm(start_server):
    # A freeze at a bad moment can make gVisor kill a process that is faulting pages in.
    faulting = "for n in 1 2 3; do while :; do /bin/true || echo $? >>/tmp/deaths; done & done"
    server = start_server()
    space = server.shared
    template = space.template(space.shell(f"touch /tmp/deaths; {faulting}; while :; do :; done &"))

    def is_at_rest():
        before = footprint.cpu_statistic(server.data_dir, "usage_usec")
        time.sleep(0.5)
        return footprint.cpu_statistic(server.data_dir, "usage_usec") - before < 25_000

    until(is_at_rest, "the spares to rest")
    tiers = []

    def tried_enough_spares():
        actor = space.actor(template)
        assert actor.sh("sleep 0.1; cat /tmp/deaths") == ""
        tiers.append(actor.delete().status.last_wake.tier)
        return tiers.count(ate.WAKE_TIER_SPARE) == 8

    until(tried_enough_spares, "spares", timeout=180, interval=0.3)


def test_without_pools_wakes_are_only_slower(start_server):
    server = start_server("--pool-memory", "0")
    actor = server.shared.actor()
    for count in (1, 2):
        assert actor.count() == count
        assert actor.status.last_wake.tier == ate.WAKE_TIER_UNPREPARED
        actor.suspend()
    until(lambda: not server.sandboxes(), "every sandbox to go")


def test_an_actor_that_comes_before_its_golden_waits_for_it(gated, runsc, background):
    space = gated.shared
    with runsc.gate("before-checkpoint") as reached:
        template = space.template(space.shell(BOOT_ID), wait=False)
        reached()
        building = gated.api.GetActorTemplate(actor_template=ref(template)).status.golden_snapshot_status
        assert building.progress.phase == "snapshotting"
        assert not building.HasField("golden_tag")
        assert template.metadata.uid in names(gated.api.ListActors(atespace=space.name).actors)
        boot = background(space.actor(template).sh, "echo $boot")
        with pytest.raises(TimeoutError):
            boot.result(timeout=1)
    assert boot.result() == space.actor(template).sh("echo $boot")


def test_a_cold_boot_is_on_record(space):
    actor = space.cold_actor()
    assert not actor.status.snapshots
    wake = actor.resume().actor.status.last_wake
    assert wake.tier == ate.WAKE_TIER_COLD
    assert "golden" in wake.reason


def test_a_golden_that_does_not_restore_is_not_offered(gated, runsc):
    space = gated.shared
    with runsc.gate("fail-restore"):
        template = space.template(wait=False)
        golden = space.golden(template)
    assert "restore" in golden.error_message
    assert not golden.HasField("golden_tag")
    wake = space.actor(template).resume().actor.status.last_wake
    assert wake.tier == ate.WAKE_TIER_COLD
    assert "golden" in wake.reason


@pytest.mark.parametrize("fault", ["image", "probe", "exit", "command"])
def test_a_failed_build_says_why_and_leaves_nothing(start_server, registry, fault):
    missing = f"{registry.address}/missing@sha256:{'0' * 64}"
    fields, phrases = {
        "image": ({"image": missing}, ["missing"]),
        "probe": ({"wakeup_probe": probe(path="/absent", timeout_seconds=1)}, ["probe", "/absent"]),
        "exit": ({"command": ["/bin/sh", "-c", "echo no such flag; exit 3"]}, ["3", "no such flag"]),
        "command": ({"command": ["/no/such/program"]}, ["/no/such/program"]),
    }[fault]
    server = start_server()
    golden = server.shared.golden(server.shared.template(server.shared.shell(**fields), wait=False))
    assert not golden.HasField("golden_tag")
    for phrase in phrases:
        assert phrase in golden.error_message
    assert not server.api.ListActors().actors
    until(lambda: not server.sandboxes(), "every sandbox to go")
    assert not [path for path in server.data_dir.glob("storage/atespaces/**/*") if path.is_file()]


def test_a_tcp_probe_waits_for_the_port(space):
    container = space.shell("sleep 0.5; started=yes", port=8000, wakeup_probe={"tcp_socket": {"port": 8000}})
    assert space.cold_actor(container).sh("echo $started", port=8000) == "yes"


def test_deleting_a_template_ends_its_build(start_server):
    server = start_server()
    space = server.shared
    template = space.template(
        space.shell(wakeup_probe=probe(path="/never", timeout_seconds=3600)), wait=False
    )
    until(server.sandboxes, "the build to start")
    server.api.DeleteActorTemplate(actor_template=ref(template))
    until(lambda: not server.sandboxes() and not server.api.ListActors().actors, "the build to end")


def test_actors_outlive_their_template(server, api, space):
    template = space.template(space.shell("echo golden >/root/file"))
    running, suspended, new = actors = [space.actor(template) for _ in range(3)]
    running.count()
    suspended.count()
    suspended.suspend()
    api.DeleteActorTemplate(actor_template=ref(template))
    with refused("FAILED_PRECONDITION"):
        space.actor(template)
    space.template(name=template.metadata.name, golden=False)

    running.suspend()
    assert [running.count(), suspended.count(), new.count()] == [2, 2, 1]
    for actor in actors:
        assert actor.sh("cat /root/file") == "golden"
        actor.delete()
    stored = server.data_dir / "storage/atespaces" / space.name
    until(lambda: not list(stored.glob("*/*")), "the golden to go with its last user")


def test_a_template_in_the_old_spelling_is_built_in_ate_golden(server, space, tmp_path):
    # Like the runners written for that spelling, it starts its work as soon as it is out of ate-golden.
    runner = """(
        cd /run/ate/metadata
        while [ "$(cat actor-atespace)" = ate-golden ]; do sleep 0.05; done
        echo "$(cat actor-atespace)/$(cat actor-name)" >>/tmp/work
    ) &"""
    command = [f"cmd={word}" for word in ("/bin/sh", "-c", SHELL, "shell", runner)]
    manifest = string.Template((WORKLOADS / "pre-v1-template.yaml").read_text()).substitute(
        ATESPACE=space.name,
        IMAGE=server.image(derive(tmp_path / "runner", [*command, "env=PORT=8080"])),
        LOCATION=(tmp_path / "snapshots").as_uri(),
    )
    server.cli("create", "actor-template", "--wait", "-f", "-", input=manifest)
    template = server.api.GetActorTemplate(actor_template=space.named("storyteller"))
    limits = template.resources.limits
    assert (limits.cpu_millicores, limits.memory_bytes) == (2000, 4 << 30)

    for actor in (space.actor(template), space.actor(template)):
        work = actor.sh("until [ -s /tmp/work ]; do sleep 0.05; done; cat /tmp/work", port=8080)
        assert work == f"{space.name}/{actor.name}"
    actor.suspend()
    assert actor.snapshot_directory.is_relative_to(tmp_path / "snapshots")
