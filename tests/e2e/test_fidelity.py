"""How much of a snapshot is used when the template, the runtime or the CPU is another."""

import pytest

from rig.api import ate, policy, ref, refused
from rig.atespace import MIB, VOLUMES
from rig.layouts import derive
from rig.upgrades import other_runsc, with_other_guest

MARKS = {"MEMORY": ["kept"] * 3, "ROOTFS": ["", "kept", "kept"], "VOLUMES": ["", "", "kept"]}


def assert_wakes_with(actor, fidelity, reason=""):
    assert actor.marks() == MARKS[fidelity]
    wake = actor.status.last_wake
    assert wake.fidelity == ate.SnapshotFidelity.Value(f"SNAPSHOT_FIDELITY_{fidelity}")
    assert reason in wake.reason


def assert_is_whole_from_now_on(actor):
    actor.mark("kept")
    actor.suspend_to("PACKED")
    assert_wakes_with(actor, "MEMORY")


@pytest.mark.parametrize("fidelity", MARKS)
def test_a_preferred_fidelity_keeps_its_layers(space, fidelity):
    actor = space.actor(space.template(fidelity=fidelity))
    actor.mark("kept")
    snapshot = actor.suspend().actor.status.snapshots[-1]
    actor.evict("LOCAL")
    assert_wakes_with(actor, fidelity)
    assert snapshot.fidelity == actor.status.last_wake.fidelity


@pytest.mark.parametrize(
    ("change", "fidelity", "reason"),
    [
        ("policy", "MEMORY", ""),
        ("limits", "ROOTFS", "limits"),
        ("variable", "ROOTFS", "settings"),
        ("image", "VOLUMES", "image"),
    ],
)
def test_a_new_template_loses_only_what_it_must(server, space, actor, tmp_path, change, fidelity, reason):
    def with_another_image():
        image = server.image(derive(tmp_path / "next", ["env=NEW=yes"]))
        # Its golden's files must not be put over the actor's own.
        return space.template(space.shell("[ -e /data/file ] || echo golden >/data/file", image=image))

    template = {
        "policy": lambda: space.template(policy=policy(keep_snapshots=2)),
        "limits": lambda: space.template(limits={"memory_bytes": 256 * MIB}),
        "variable": lambda: space.template(space.shell(env=[{"name": "NEW", "value": "yes"}])),
        "image": with_another_image,
    }[change]()
    actor.mark("kept")
    before = actor.suspend("SYNCHRONOUS").actor

    preview = server.api.PreviewTemplateChange(actor=actor.ref, actor_template=ref(template))
    assert reason in preview.reason
    assert bool(preview.reason) == bool(reason)
    assert actor.get() == before

    actor.change_template(template)
    assert_wakes_with(actor, fidelity, reason)
    assert preview.fidelity == actor.status.last_wake.fidelity
    assert actor.sh("echo $NEW") == ("yes" if change in ("variable", "image") else "")
    assert_is_whole_from_now_on(actor)


def test_a_new_template_must_have_the_same_volumes_and_mounts(api, space, actor):
    data = {"name": "data", "mount_path": "/data"}
    moved = [data, {"name": "identity", "mount_path": "/elsewhere"}]
    for template in (
        space.template(space.shell(volume_mounts=[data]), volumes=VOLUMES[:1], golden=False),
        space.template(space.shell(volume_mounts=moved), golden=False),
        ate.ActorTemplate(metadata=space.named("missing")),
    ):
        with refused("FAILED_PRECONDITION"):
            api.PreviewTemplateChange(actor=actor.ref, actor_template=ref(template))
        with refused("FAILED_PRECONDITION"):
            actor.change_template(template)


def upgrade_runsc(server, directory):
    server.flags = ("--runsc", other_runsc(directory))


def upgrade_guest(server, directory):
    server.binary = with_other_guest(server.data_dir, directory)


@pytest.mark.parametrize(("part", "upgrade"), [("runsc", upgrade_runsc), ("guest", upgrade_guest)])
def test_an_upgrade_keeps_memory_until_the_old_program_is_retired(start_server, tmp_path, part, upgrade):
    def kept():
        return {it.name: it for it in server.api.ListRuntimes().runtimes if it.name.startswith(part)}

    server = start_server()
    actor, unwoken = server.shared.actor(), server.shared.actor()
    actor.mark("kept")
    [old] = kept()
    upgrade(server, tmp_path)
    server.restart()

    [new] = kept().keys() - {old}
    assert (kept()[old].current, kept()[new].current) == (False, True)
    assert kept()[old].snapshots >= 2
    assert_wakes_with(actor, "MEMORY")
    for needed in (old, new):
        with refused("FAILED_PRECONDITION"):
            server.api.RetireRuntime(name=needed)

    actor.suspend()
    assert server.api.RetireRuntime(name=old).name == old
    assert list(kept()) == [new]
    assert {it.name for it in server.data_dir.glob(f"runtimes/{part}-*")} == {new, f"{old}.retired"}
    with refused("NOT_FOUND"):
        server.api.RetireRuntime(name=f"{part}-{'0' * 64}")
    assert_wakes_with(actor, "ROOTFS", "retired")
    assert_is_whole_from_now_on(actor)
    assert unwoken.count() == 1


def test_memory_is_not_restored_on_a_cpu_that_lacks_a_feature(gated, runsc):
    """The script round runsc stands in for another CPU: it lists one feature fewer."""
    actor, unwoken = gated.shared.actor(), gated.shared.actor()
    actor.mark("kept")
    with runsc.gate("fewer-cpu-features"):
        gated.restart()
        assert_wakes_with(actor, "ROOTFS", "CPU")
        assert_is_whole_from_now_on(actor)
        assert unwoken.count() == 1

    # Having more features than were used does no harm.
    gated.restart()
    assert_wakes_with(actor, "MEMORY")


def test_a_full_node_refuses_and_drops_no_memory(start_server):
    server = start_server("--max-actors", "1")
    actor, other = server.shared.actor(), server.shared.actor()
    actor.mark("kept")
    actor.suspend()
    other.resume()
    with refused("RESOURCE_EXHAUSTED"):
        actor.resume()
    other.suspend()
    assert_wakes_with(actor, "MEMORY")
