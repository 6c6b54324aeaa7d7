"""External volumes, on the stand-in driver of rig/csi_stand_in.py."""

import contextlib
import subprocess
from functools import partial

import grpc
import pytest
import yaml

from rig.api import ate, ref, refused, unless_aborted
from rig.atespace import MIB, Atespace
from rig.certificates import Authority
from rig.cluster import Cluster
from rig.csi_stand_in import ZONE, DriverStandIn
from rig.server import Server
from rig.volumes import PREVIEW, actor_of, driver_config, storage_class, volume_of, with_volume
from rig.waiting import until

# Each host has a loopback of its own, while all share their files.
NODE_PLUG_IN = "127.0.0.1:7000"
ATTACH = ["ControllerPublishVolume", "NodeStageVolume", "NodePublishVolume"]
DETACH = ["NodeUnpublishVolume", "NodeUnstageVolume", "ControllerUnpublishVolume"]


def woke(actor):
    wake = actor.status.last_wake
    return ate.WakeTier.Name(wake.tier).removeprefix("WAKE_TIER_"), wake.reason


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with contextlib.closing(DriverStandIn(tmp_path_factory.mktemp("volumes"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def server(site, driver, tmp_path_factory):
    """Two nodes in one zone and a third in another."""
    port = driver.serve(f"{site.network.address}:0")
    parameters = {"tier": "gold", "csi.storage.k8s.io/fstype": "ext4"}
    in_west = [{"matchLabelExpressions": [{"key": ZONE, "values": ["north", "west"]}]}]
    documents = [
        driver_config(f"tcp://{site.network.address}:{port}", f"tcp://{NODE_PLUG_IN}"),
        storage_class("fast", parameters=parameters, mountOptions=["noatime"]),
        storage_class("kept-in-west", reclaimPolicy="Retain", allowedTopologies=in_west),
        storage_class("orphan", provisioner="nobody.test"),
        storage_class("secretive", parameters={"csi.storage.k8s.io/provisioner-secret-name": "key"}),
    ]
    (config := tmp_path_factory.mktemp("config") / "volumes.yaml").write_text(yaml.dump_all(documents))
    flags = ["--preview=ExternalVolumes", "--volume-config", config, "--lease=2s"]
    with Cluster(site, nodes=3, control_flags=flags) as cluster:
        for node, zone in zip(cluster.nodes, ["east", "east", "west"], strict=True):
            driver.serve(NODE_PLUG_IN, node.name, zone, inside=node.host.inside)
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def template(server):
    return with_volume(server.shared)


@pytest.fixture
def space(server, driver):
    """Whatever a test did, no rule was broken, and once its actors are deleted nothing is left."""
    space = Atespace(server)
    driver.calls.clear()
    # The test before may have killed a member.
    active = ate.WORKER_STATE_ACTIVE
    until(lambda: all(node.worker.status.state == active for node in server.nodes), "the nodes' leases")
    yield space
    space.empty()
    violations, driver.violations = driver.violations, []
    assert (violations, driver.volumes) == ([], {})
    assert [left for node in server.nodes for left in node.data_dir.glob("volumes/*")] == []


@pytest.fixture
def actor(space, server, template):
    return actor_of(space, template, worker_selector=server.nodes[0].selector)


def test_a_volume_is_made_at_the_first_resume_moves_with_its_actor_and_is_deleted_with_it(
    server, driver, actor
):
    first, second, elsewhere = server.nodes
    [recorded] = actor.status.external_volumes.volumes
    assert (recorded.name, recorded.volume_type, recorded.storage_volume_id) == ("data", "stand-in.test", "")
    assert driver.calls == []

    actor.mark("moved")
    volume = volume_of(actor, driver)
    assert (volume.node, (volume.directory / "file").read_text()) == (first.name, "moved\n")
    assert (volume.order.parameters, volume.order.capacity_range.required_bytes) == (
        {"tier": "gold"},
        5 * MIB,
    )
    mount = volume.order.volume_capabilities[0].mount
    assert (mount.fs_type, mount.mount_flags) == ("ext4", ["noatime"])
    assert volume.directory.stat().st_mode & 0o777 == 0o777
    # Its golden snapshot's memory, but no spare.
    assert woke(actor) == ("UNPREPARED", "")

    actor.sh("chmod 750 /data; exec 6>>/data/open; echo before >&6")
    actor.suspend()
    assert (volume.is_free, actor.tier) == (True, "LOCAL")
    actor.update(worker_selector=elsewhere.selector)
    with refused("FAILED_PRECONDITION", "volume data", elsewhere.name):
        actor.resume()
    actor.update(worker_selector=second.selector)
    assert actor.marks() == ["moved"] * 3
    assert actor.sh("echo after >&6; cat /data/open; stat -c %a /data") == "before\nafter\n750"
    assert volume.node == second.name

    actor.delete()
    assert driver.calls == ["CreateVolume", *ATTACH, *DETACH, *ATTACH, *DETACH, "DeleteVolume"]


def test_a_revert_and_a_crash_leave_the_volume_as_it_is(driver, actor):
    actor.mark("old")
    actor.sh("echo short >/data/open; exec 6</data/open")
    actor.suspend()
    actor.mark("new")
    actor.sh("echo replaced by a longer one >/data/other; mv /data/other /data/open")
    volume = volume_of(actor, driver)
    actor.revert()
    assert volume.is_free
    assert actor.marks() == ["old", "old", "new"]
    assert actor.sh("cat <&6") == "replaced by a longer one"

    actor.sh("rm /data/open; mkdir /data/open")
    actor.send("exit 3")
    actor.wait_for("CRASHED")
    until(lambda: volume.is_free, "the detachment")
    until(partial(unless_aborted, actor.revert), "its lock")
    assert actor.marks() == ["", "old", "new"]
    tier, reason = woke(actor)
    assert tier == "COLD"
    assert "a file that it had open is gone" in reason


def test_what_is_on_a_volume_has_no_power_on_the_node_and_is_not_held_by_other_sandboxes(
    server, driver, space, actor
):
    def mounts_of_volumes(it):
        [note] = [
            note for note in server.nodes[0].data_dir.glob("sandboxes/*/note") if it.uid in note.read_text()
        ]
        enter = ["nsenter", f"--mount={note.parent}/mounts.ns", "cat", "/proc/self/mountinfo"]
        lines = subprocess.run(enter, capture_output=True, text=True, check=True).stdout.splitlines()
        return {line.split()[4]: line.split()[5].split(",") for line in lines if actor.uid in line}

    actor.resume()
    [options] = [options for point, options in mounts_of_volumes(actor).items() if "/sandboxes/" in point]
    assert {"nosuid", "nodev"} <= set(options)
    neighbour = space.actor(
        space.template(space.guest(), golden=False), worker_selector=server.nodes[0].selector
    )
    neighbour.resume()
    actor.suspend()
    assert mounts_of_volumes(neighbour) == {}


def test_a_golden_snapshot_that_wrote_to_its_scratch_volume_is_not_used(space, driver):
    template = with_volume(space, setup="[ -e /data/schema ] || echo made >/data/schema")
    assert driver.calls == []
    actor = actor_of(space, template)
    assert actor.sh("cat /data/schema") == "made"
    assert woke(actor) == ("COLD", "its template's golden build wrote to the external volume data")


def test_each_volume_has_its_own_class_which_can_choose_the_zone_and_keep_it(server, space, driver):
    actor = actor_of(space, with_volume(space, "kept-in-west", golden=False, scratch="fast"))
    actor.sh("echo kept >/data/file; echo gone >/scratch/file")
    assert len(driver.volumes) == 2
    assert server.node_of(actor) is server.nodes[2]
    volume_id = actor.delete().status.external_volumes.volumes[0].storage_volume_id
    kept = driver.volumes.pop(volume_id)
    assert (kept.is_free, (kept.directory / "file").read_text()) == (True, "kept\n")


def test_what_cannot_work_is_refused(space, template, actor):
    with refused("INVALID_ARGUMENT", "volumes[0].external", "--preview=ExternalVolumes"):
        with_volume(space, headers=())
    with refused("INVALID_ARGUMENT", "storage_class_name"):
        with_volume(space, "../Fast")
    launch = {"metadata": {"atespace": space.name}, "actor_template": ref(template)}
    with refused("INVALID_ARGUMENT", "ate-preview-allowed"):
        space.server.api.LaunchActor(actor=launch)
    assert space.server.api.LaunchActor(actor=launch, headers=PREVIEW).status.external_volumes.volumes
    with refused("INVALID_ARGUMENT", "ate-preview-allowed"):
        actor_of(space, template, headers=(), status={"external_volumes": {}})
    for storage, phrase in [
        ("absent", "StorageClass absent does not exist"),
        ("orphan", "no CSIDriverConfig has the driverName nobody.test"),
        ("secretive", "provisioner-secret-name is not supported"),
    ]:
        with refused("FAILED_PRECONDITION", phrase):
            actor_of(space, with_volume(space, storage, golden=False))
    with refused("FAILED_PRECONDITION", "external volumes", "forked"):
        actor.fork("twin")
    with refused("FAILED_PRECONDITION", "external volumes", "source_tag"):
        actor_of(space, template, source_tag=ref(actor.tag()))


def test_a_failure_to_attach_leaves_the_actor_suspended_and_the_volume_free(driver, actor):
    too_large = driver.failing("CreateVolume", grpc.StatusCode.OUT_OF_RANGE)
    with too_large, refused("FAILED_PRECONDITION", "volume data: CreateVolume", "made to fail"):
        actor.resume()
    for step in ["CreateVolume", *ATTACH]:
        for after_doing_it in (False, True):
            with driver.failing(step, after_doing_it=after_doing_it), refused("UNAVAILABLE", step):
                actor.resume()
            assert actor.state == "SUSPENDED"
            assert all(volume.is_free for volume in driver.volumes.values())
    with driver.mounting_nothing(), refused("FAILED_PRECONDITION", "mount propagation"):
        actor.resume()
    actor.mark("at-last")
    assert len(driver.volumes) == 1


def test_a_failure_to_detach_fails_no_suspend_and_keeps_the_volume_from_other_nodes(server, driver, actor):
    actor.mark("safe")
    for step, node in zip(DETACH, [server.nodes[1], server.nodes[0], server.nodes[1]], strict=True):
        with driver.failing(step):
            actor.suspend()
            actor.update(worker_selector=node.selector)
            with refused("UNAVAILABLE", step):
                actor.resume()
        assert actor.marks() == ["safe"] * 3
        assert volume_of(actor, driver).node == node.name

    for step in ["NodeUnpublishVolume", "DeleteVolume"]:
        with driver.failing(step), refused("UNAVAILABLE", step):
            actor.delete()
        assert actor.state == "DELETING"
        assert (volume_of(actor, driver).directory / "file").read_text() == "safe\n"


def test_a_volume_whose_id_was_never_heard_is_deleted_too(driver, actor):
    with driver.failing("CreateVolume", after_doing_it=True), refused("UNAVAILABLE"):
        actor.resume()
    assert len(driver.volumes) == 1
    actor.delete()


def test_control_finishes_by_itself_what_it_was_killed_in(server, driver, space, template):
    attaching, detaching, deleting = (actor_of(space, template) for _ in range(3))
    detaching.mark("safe")
    deleting.resume()
    with contextlib.ExitStack() as stalls:
        for step, call in [
            ("DeleteVolume", lambda: server.api.DeleteActor(actor=deleting.ref, wait=False)),
            ("NodeUnstageVolume", lambda: detaching.suspend(wait=False)),
            ("ControllerPublishVolume", lambda: attaching.resume(wait=False)),
        ]:
            reached = stalls.enter_context(driver.stalling(step))
            stalls.callback(call().cancel)
            reached()
        server.controls[0].kill()
    server.controls[0].start()
    until(lambda: all(volume.is_free for volume in driver.volumes.values()), "the detachments")
    until(lambda: len(server.api.ListActors(atespace=space.name).actors) == 2, "the deletion")
    assert (attaching.state, detaching.state, len(driver.volumes)) == ("SUSPENDED", "SUSPENDED", 2)


def test_a_restarted_node_keeps_the_volumes_in_use_and_unmounts_the_rest(
    server, driver, space, template, actor
):
    node = server.nodes[0]
    mounting = actor_of(space, template, worker_selector=node.selector)
    actor.mark("running")
    with driver.stalling("NodePublishVolume") as reached:
        resuming = mounting.resume(wait=False)
        reached()
        node.kill()
    assert resuming.exception().code() == grpc.StatusCode.UNAVAILABLE
    node.start()
    until(lambda: volume_of(mounting, driver).is_free, "the detachment")
    assert actor.marks() == ["running"] * 3
    actor.suspend()
    assert volume_of(actor, driver).is_free


def test_an_actor_waits_for_its_silent_node_and_moves_once_that_is_confirmed_dead(
    server, driver, space, template
):
    lost = server.add_node(start=False)
    driver.serve(NODE_PLUG_IN, lost.name, "east", inside=lost.host.inside)
    lost.start()
    fields = {"worker_selector": lost.selector, "policy": {"on_node_loss": "ON_NODE_LOSS_FAIL_OVER"}}
    actor = actor_of(space, template, **fields)
    plain = space.actor(space.template(space.guest(), golden=False), **fields)
    actor.mark("old")
    actor.checkpoint("SYNCHRONOUS")
    actor.mark("new")
    plain.resume()
    for each in (actor, plain):
        each.update(worker_selector=None)
    volume = volume_of(actor, driver)
    lost.kill()
    until(lambda: plain.status.recoveries, "an actor with no volume to fail over")
    assert (actor.state, server.node_of(actor), volume.node) == ("RUNNING", lost, lost.name)

    driver.lose_mounts(lost.name)
    server.remove(lost)
    server.api.DeleteWorker(worker=lost.ref)
    assert actor.wait_for("CRASHED").crash.reason == ate.CRASH_REASON_NODE_LOST
    until(partial(unless_aborted, actor.revert), "its lock")
    assert actor.marks() == ["old", "old", "new"]
    assert volume.node == server.node_of(actor).name


def test_a_drain_takes_the_volume_along(server, driver, space, template):
    leaving = server.add_node(start=False)
    driver.serve(NODE_PLUG_IN, leaving.name, "east", inside=leaving.host.inside)
    leaving.start()
    actor = actor_of(space, template, worker_selector=leaving.selector)
    actor.mark("moved")
    actor.update(worker_selector=None)
    server.remove(leaving)
    # A node leaves as soon as it has nothing that is needed.
    actor.wait_for("RUNNING")
    assert server.node_of(actor) in server.nodes[:2]
    assert actor.marks() == ["moved"] * 3


def test_one_machine_with_a_driver_that_only_mounts_and_wants_mutual_tls(tmp_path):
    config, socket = tmp_path / "volumes.yaml", f"unix://{tmp_path}/csi.sock"
    (volumes := tmp_path / "volumes").mkdir()
    flags = ["--preview=ExternalVolumes", "--volume-config", config]
    with (
        contextlib.closing(DriverStandIn(volumes, simple=True)) as driver,
        Server(tmp_path / "data", *flags) as up,
    ):
        for text, phrase in [
            (yaml.dump(storage_class("fast", mountOption=["ro"])), "mountOption"),
            (yaml.dump_all([storage_class("fast")] * 2), "twice"),
            (yaml.dump(driver_config("localhost:1", socket)), "tcp://HOST:PORT"),
            ("kind: Pod", "StorageClass or CSIDriverConfig"),
        ]:
            config.write_text(text)
            assert phrase in up.refusal()
        config.write_text("# None yet.\n")
        up.start()

        ca = Authority.of_server(up, tmp_path)
        leaf = ca.issue("driver.test")
        mutual = grpc.ssl_server_credentials([(leaf.key_pem, leaf.pem)], ca.pem, require_client_auth=True)
        port = driver.serve("127.0.0.1:0", credentials=mutual)
        driver.serve(socket, "this-machine")

        def configure(**tls):
            controller = driver_config(f"dns:///localhost:{port}", socket, tls={"enabled": True} | tls)
            text = yaml.dump_all([controller, storage_class("fast")]) + "parameters: {iops: 3000}\n---\n"
            config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

        configure(usePodIdentity=True)
        actor = actor_of(up.shared, with_volume(up.shared, golden=False))
        with refused("UNAVAILABLE", "cannot reach its driver", "certificate"):
            actor.resume()
        configure(serverName="driver.test")
        with refused("UNAVAILABLE", "volume data"):
            actor.resume()
        configure(serverName="driver.test", usePodIdentity=True)
        actor.mark("kept")
        assert volume_of(actor, driver).order.parameters == {"iops": "3000"}
        up.restart()
        assert actor.marks() == ["kept"] * 3
        actor.delete()
        mounted = ["NodePublishVolume", "NodeUnpublishVolume"]
        assert driver.calls == ["CreateVolume", *mounted, *mounted, "DeleteVolume"]
        assert (driver.violations, driver.volumes) == ([], {})
