"""`hibernal check` on one machine. tests/cluster/test_artifacts.py has it on a cluster."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rig.api import ref, refused
from rig.checks import affected, spoiled
from rig.cli import assert_failed, table
from rig.layouts import archive, derive
from rig.paths import IMAGES
from rig.snapshots import uri
from rig.stores import Directory
from rig.upgrades import with_other_guest

# Its methods take any file's URI.
FILES = Directory(IMAGES)


@pytest.fixture
def own(start_server):
    return start_server("--pool-memory", "0")


def test_it_names_all_that_need_a_bad_object_and_no_other(own):
    space, store = own.shared, Directory(own.data_dir / "storage")
    source = space.actor(name="source", policy={"keep_snapshots": 2})
    source.mark("old")
    source.suspend()
    source.tag("tag")
    source.fork("fork")
    source.mark("new")
    old, new = source.suspend("SYNCHRONOUS").actor.status.snapshots
    space.actor(name="unwoken")
    assert "is whole" in own.cli("check").stdout

    for name in store.sizes(uri(new)):
        for change in (lambda whole: whole[:-1], None):
            with spoiled(store, name, change):
                assert affected(own, name) == {"source"}
    with spoiled(store, f"{uri(old)}/manifest"):
        done = own.cli("check", check=False)
        rows = {(it["KIND"], it["NAME"], it["GENERATION"]) for it in table(done)}
        assert rows == {("actor", "source", str(old.generation)), ("actor", "fork", "1"), ("tag", "tag", "-")}
        assert (done.returncode, "3 of " in done.stderr) == (1, True)

    template = own.shell_template.metadata
    everything = {"source", "fork", "tag", "unwoken", template.name, template.uid}
    [golden] = (name for name in store.sizes() if "/tags/" in name and name.endswith("manifest"))
    with spoiled(store, golden):
        assert affected(own, golden, "damaged") == everything
    [blob] = sorted(own.data_dir.glob("images/blobs/*"), key=lambda it: it.stat().st_size)[-1:]
    with spoiled(FILES, blob.as_uri()):
        assert affected(own, blob.name, "localhost/static") == everything
    [preload] = own.data_dir.glob("runtimes/guest-*/preload/node.cjs")
    with spoiled(FILES, preload.as_uri()):
        assert affected(own, "guest-", "digest") == everything
    with spoiled(FILES, (own.data_dir / "snapshot.keys").as_uri(), None):
        assert_failed(own.cli("check", check=False), "snapshot.keys", "missing")
    assert affected(own) == set()


@pytest.mark.full
def test_a_snapshot_that_is_not_in_storage_yet_is_read_in_the_outbox(own):
    actor = own.shared.actor()
    actor.count()
    with Directory(own.data_dir / "storage").outage():
        actor.suspend()
        assert affected(own) == set()
        for file in own.outbox():
            with spoiled(FILES, file.as_uri()):
                assert affected(own, "damaged") == {actor.name}


@pytest.mark.full
def test_a_lost_runtime_is_a_fault_until_it_is_retired(own, tmp_path):
    actor = own.shared.actor()
    actor.mark("kept")
    [guest] = own.data_dir.glob("runtimes/guest-*")
    own.binary = with_other_guest(own.data_dir, tmp_path)
    own.restart()
    aside = shutil.move(guest, tmp_path)

    assert actor.name in affected(own, guest.name, "missing")
    with refused("FAILED_PRECONDITION", guest.name, "retire it"):
        actor.resume()
    shutil.move(aside, guest)
    assert actor.marks() == ["kept"] * 3

    actor.suspend()
    shutil.rmtree(guest)
    own.api.RetireRuntime(name=guest.name)
    assert affected(own) == set()
    assert actor.marks() == ["", "kept", "kept"]


class EmptyRegistry(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


@pytest.mark.full
def test_a_lost_image_is_named_until_it_is_imported_again(own):
    with HTTPServer(("127.0.0.1", 0), EmptyRegistry) as registry:
        threading.Thread(target=registry.serve_forever, args=[0.02], daemon=True).start()
        upload = [{"name": f"127.0.0.1:{registry.server_port}/lost"}, *archive(IMAGES / "static")[1:]]
        [image] = own.api.ImportImage(*upload).images
        template = own.shared.template(own.shared.shell() | {"image": image.reference}, golden=False)
        actor = own.shared.actor(template)
        for shelf, phrase in [("layers", "missing"), ("images", "its registry does not give it")]:
            for item in own.data_dir.glob(f"images/{shelf}/*"):
                shutil.rmtree(item) if item.is_dir() else item.unlink()
            assert affected(own, image.reference, phrase) == {actor.name, ref(template)["name"]}
            own.api.ImportImage(*upload)
            assert affected(own) == set()
        assert actor.count() == 1
        registry.shutdown()


@pytest.mark.full
def test_a_pulled_image_that_has_lost_its_layers_is_pulled_again(own, registry, tmp_path):
    reference = registry.push(derive(tmp_path / "pulled", ["env=A=1"]), "pulled")
    actor = own.shared.cold_actor(own.shared.shell() | {"image": reference})
    assert actor.count() == 1
    own.stop()
    shutil.rmtree(own.data_dir / "images/layers")
    own.start()
    assert affected(own) == set()
    assert actor.count() == 2
