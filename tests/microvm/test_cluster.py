"""Nodes that get their assets by digest, as those of a WorkerPool do."""

import contextlib
import hashlib
import shutil

import pytest

from rig.atespace import Atespace
from rig.certificates import Authority
from rig.cluster import Cluster
from rig.microvm import EMULATION, GUEST_KERNEL, SMALL
from rig.origin import Site as Origin
from rig.site import Site


@pytest.fixture
def site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as site:
        yield site


@pytest.fixture
def mirror(site, tmp_path):
    host = site.network.host()
    with contextlib.closing(Origin("a.test", host.address, Authority(tmp_path).issue("a.test"), host.inside)) as it:
        it.directory = shutil.copytree(GUEST_KERNEL, tmp_path / "files")
        yield it


def test_memory_moves_to_a_node_that_has_other_assets(site, mirror):
    def flags(modules, digest_of=None):
        def asset(name, digest_of):
            digest = hashlib.sha256((mirror.directory / digest_of).read_bytes()).hexdigest()
            return f"amd64,{digest},http://{mirror.address}/{name}"

        assets = ["--kata-kernel", asset("vmlinuz", "vmlinuz"), "--kata-image", asset(modules, digest_of or modules)]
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
