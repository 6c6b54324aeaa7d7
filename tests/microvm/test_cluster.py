"""MicroVMs in a cluster: assets by digest, as a WorkerPool gives them, and external volumes."""

import contextlib
import hashlib
import shutil

import pytest
import yaml

from rig.api import refused
from rig.atespace import Atespace
from rig.certificates import Authority
from rig.cluster import Cluster
from rig.csi_stand_in import DriverStandIn
from rig.microvm import EMULATION, GUEST_KERNEL, MONITORS, SMALL
from rig.origin import Site as Origin
from rig.site import Site
from rig.volumes import actor_of, driver_config, storage_class, volume_of, with_volume

NODE_PLUG_IN = "127.0.0.1:7000"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as site:
        yield site


@pytest.fixture
def mirror(site, tmp_path):
    host = site.network.host()
    with contextlib.closing(
        Origin("a.test", host.address, Authority(tmp_path).issue("a.test"), host.inside)
    ) as it:
        it.directory = shutil.copytree(GUEST_KERNEL, tmp_path / "files")
        yield it


@pytest.fixture
def driver(tmp_path_factory):
    with contextlib.closing(DriverStandIn(tmp_path_factory.mktemp("volumes"))) as driver:
        yield driver


def test_memory_moves_to_a_node_that_has_other_assets(site, mirror):
    def flags(modules, digest_of=None):
        def asset(name, digest_of):
            digest = hashlib.sha256((mirror.directory / digest_of).read_bytes()).hexdigest()
            return f"amd64,{digest},http://{mirror.address}/{name}"

        assets = [
            "--kata-kernel",
            asset("vmlinuz", "vmlinuz"),
            "--kata-image",
            asset(modules, digest_of or modules),
        ]
        return ["--sandbox-class", "microvm", "--pool-memory", "0", *assets, *EMULATION]

    # Padding makes it another runtime, which the second node does not have.
    (mirror.directory / "newer.cpio").write_bytes((GUEST_KERNEL / "modules.cpio").read_bytes() + bytes(512))
    with Cluster(site, nodes=0) as cluster:
        cluster.start()
        first = cluster.add_node(*flags("modules.cpio"))
        actor = Atespace(cluster).cold_actor(limits=SMALL)
        actor.mark("kept")
        actor.suspend("SYNCHRONOUS")
        cluster.remove(first)

        second = cluster.add_node(*flags("newer.cpio", digest_of="modules.cpio"), start=False)
        assert "digest" in second.refusal()
        second.flags = flags("newer.cpio")
        second.start()
        assert actor.marks() == ["kept"] * 3
        assert len(list(second.data_dir.glob("runtimes/microvm-*"))) == 2


def test_an_external_volume_shows_what_others_do_and_their_links_lead_nowhere(site, driver, tmp_path):
    port = driver.serve(f"{site.network.address}:0")
    documents = [
        driver_config(f"tcp://{site.network.address}:{port}", f"tcp://{NODE_PLUG_IN}"),
        storage_class("fast"),
    ]
    (tmp_path / "volumes.yaml").write_text(yaml.dump_all(documents))
    flags = ["--preview=ExternalVolumes", "--volume-config", tmp_path / "volumes.yaml"]
    with Cluster(site, control_flags=flags, node_flags=[*MONITORS["qemu"], "--pool-memory", "0"]) as cluster:
        [node] = cluster.nodes
        driver.serve(NODE_PLUG_IN, node.name, "east", inside=node.host.inside)
        cluster.start()
        space = Atespace(cluster)
        actor = actor_of(space, with_volume(space, golden=False))
        actor.mark("kept")
        actor.sh("mkdir /data/work; cd /data/work; exec 6>>/data/open; echo before >&6")
        actor.suspend()
        assert actor.sh("echo after >&6; cat /data/open").split() == ["before", "after"]

        volume = volume_of(actor, driver).directory
        with (volume / "open").open("a") as file:
            file.write("between\n")
        assert actor.sh("echo last >&6; cat /data/open").split() == ["before", "after", "between", "last"]
        (volume / "file").write_text("changed\n")
        assert actor.marks() == ["kept", "kept", "changed"]
        # In the steward's root, this is the container's /root.
        (volume / "work").rmdir()
        (volume / "work").symlink_to("/root.0/root")
        assert "can't open" in actor.sh("cat file", check=False)
        space.empty()


def test_an_actor_keeps_to_its_class_until_a_selector_moves_it(site):
    with Cluster(site, nodes=0, node_flags=["--pool-memory", "0"]) as cluster:
        gvisor = cluster.add_node(start=False)
        microvm = cluster.add_node(*MONITORS["qemu"], start=False)
        cluster.start()
        space = Atespace(cluster)
        actor = space.cold_actor()
        with cluster.placing_on(gvisor):
            actor.mark("kept")
        actor.suspend("SYNCHRONOUS")
        hinted = space.cold_actor(limits=SMALL, pre_v1={"sandbox_class": "microvm"})

        with cluster.placing_on(microvm), refused("RESOURCE_EXHAUSTED", "saved under gvisor"):
            actor.resume()
        assert actor.marks() == ["kept"] * 3
        actor.suspend("SYNCHRONOUS")
        with cluster.placing_on(gvisor), refused("RESOURCE_EXHAUSTED"):
            hinted.resume()
        hinted.mark("kept")
        assert cluster.node_of(hinted) is microvm

        actor.update(worker_selector=microvm.selector)
        assert actor.marks() == ["", "kept", "kept"]
        space.empty()
