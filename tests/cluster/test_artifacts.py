"""What one node has and another needs: imported images, runtimes, pending snapshots and logs."""

import json
import os

import pytest
from blake3 import blake3

from rig.api import ate, ref, refused
from rig.checks import affected, spoiled
from rig.cli import assert_failed
from rig.cluster import Cluster
from rig.layouts import archive, derive
from rig.snapshots import flipped, is_stored, uri
from rig.upgrades import other_runsc, with_other_guest
from rig.waiting import until

KEPT = ["kept"] * 3


def move(actor, node):
    actor.suspend()
    actor.update(worker_selector=node.selector)
    actor.resume()


def edition(directory, word):
    """A layout of the image localhost/app, whose $EDITION is the word."""
    (directory / word).mkdir()
    return derive(directory / word / "app", config=[f"env=EDITION={word}"])


def import_image(cluster, layout):
    return cluster.api.ImportImage(*archive(layout)).images[0].reference


def edition_on(node, space, reference):
    actor = space.launch(image={"reference": reference}, worker_selector=node.selector)
    found = actor.run("echo $EDITION")
    actor.delete()
    return found


def record_of(reference, node):
    return node.data_dir / "images/images" / reference.rpartition(":")[2]


def test_the_newest_import_of_a_name_runs_on_every_node(cluster, space, tmp_path):
    first = import_image(cluster, edition(tmp_path, "first"))
    assert [edition_on(node, space, "localhost/app") for node in cluster.nodes] == ["first"] * 3

    second = edition(tmp_path, "second")
    with cluster.store.outage():
        with refused("UNAVAILABLE", cluster.store.url):
            import_image(cluster, second)
        # It might hide a registry's image of that name, or have been moved.
        with refused("UNAVAILABLE", cluster.store.url):
            list(cluster.api.PullImage(reference="localhost/app"))
    assert list(cluster.api.PullImage(reference="localhost/app"))[-1].image.reference == first

    import_image(cluster, second)
    assert [edition_on(node, space, "localhost/app") for node in cluster.nodes] == ["second"] * 3
    assert edition_on(cluster.nodes[0], space, first) == "first"


def test_a_damaged_image_is_refused_until_it_is_imported_again(cluster, space, tmp_path):
    layout = edition(tmp_path, "mended")
    reference = import_image(cluster, layout)
    manifest = json.loads((layout / "blobs/sha256" / reference.rpartition(":")[2]).read_text())
    piece = f"{cluster.store.url}/images/blobs/{manifest['config']['digest'].removeprefix('sha256:')}.0"
    cluster.store.write(piece, flipped(cluster.store.read(piece)))

    actor = space.cold_actor(space.guest() | {"image": reference})
    node = next(node for node in cluster.nodes if not record_of(reference, node).exists())
    actor.update(worker_selector=node.selector)
    with refused("FAILED_PRECONDITION", piece, "damaged"):
        actor.resume()
    assert actor.state == "SUSPENDED"

    cluster.store.remove(piece)
    import_image(cluster, layout)
    assert actor.run("echo $EDITION") == "mended"


def test_check_reads_storage_and_no_nodes_copy(new_cluster):
    cluster = new_cluster(nodes=2)
    store, actor = cluster.store, cluster.shared.actor()
    actor.mark("kept")
    snapshot = actor.suspend("SYNCHRONOUS").actor.status.snapshots[-1]
    assert affected(cluster) == set()

    for name in store.sizes(uri(snapshot)):
        with spoiled(store, name):
            assert affected(cluster, name) == {actor.name}
    for folder in ("images/blobs/", "runtimes/guest-"):
        sizes = store.sizes(f"{store.url}/{folder}")
        with spoiled(store, largest := max(sizes, key=sizes.get), None):
            assert affected(cluster, largest, "missing") >= {actor.name, cluster.shell_template.metadata.name}
    with store.outage():
        assert_failed(cluster.cli("check", check=False), "cannot finish", "cannot reach")


def test_a_move_takes_all_that_pending_snapshots_share_and_a_missing_one_is_refused(cluster, space):
    here, there, third = cluster.nodes
    actor = space.actor(worker_selector=here.selector)
    actor.fill(1)
    ballast = actor.ballast()
    with cluster.store.outage():
        first = actor.suspend().actor.status.snapshots[-1]
        actor.mark("kept")
        second = actor.suspend().actor.status.snapshots[-1]
        assert second.new_bytes < first.new_bytes / 2
        assert not is_stored(second)
        actor.update(worker_selector=there.selector)
        with refused("UNAVAILABLE"):
            actor.resume()
    assert (actor.marks(), actor.ballast()) == (KEPT, ballast)
    assert cluster.node_of(actor) is there

    manifest = uri(actor.suspend("SYNCHRONOUS").actor.status.snapshots[-1]) + "/manifest"
    actor.update(worker_selector=third.selector)
    content = cluster.store.read(manifest)
    cluster.store.remove(manifest)
    with refused("FAILED_PRECONDITION", "missing"):
        actor.resume()
    assert actor.state == "SUSPENDED"
    cluster.store.write(manifest, content)
    assert actor.marks() == KEPT


@pytest.fixture(scope="module")
def small(site):
    """Its one node keeps no image that it can do without."""
    with Cluster(site, node_flags=("--image-cache", "0", "--pool-memory", "0")) as cluster:
        cluster.start()
        yield cluster


def test_a_node_evicts_an_imported_image_and_fetches_it_again(small, tmp_path):
    space, [node] = small.shared, small.nodes
    reference = import_image(small, edition(tmp_path, "evicted"))
    os.utime(record_of(reference, node), (0, 0))
    # Collecting a template starts a trim.
    small.api.DeleteActorTemplate(actor_template=ref(space.template(space.guest(), golden=False)))
    until(lambda: not record_of(reference, node).exists(), "the eviction")
    assert edition_on(node, space, "localhost/app") == "evicted"


def test_a_new_node_of_a_newer_build_fetches_the_runtime_that_memory_needs(small, tmp_path):
    def runtimes(current):
        return sorted(it.name for it in api.ListRuntimes().runtimes if it.current == current)

    cluster = small
    api, store, [old_node] = cluster.api, cluster.store, cluster.nodes
    kept = cluster.shared.actor()
    kept.mark("kept")
    kept.suspend("SYNCHRONOUS")
    old_guest, old_runsc = runtimes(current=True)

    node = cluster.add_node("--runsc", other_runsc(tmp_path), start=False)
    node.binary = with_other_guest(old_node.data_dir, tmp_path)
    cluster.remove(old_node)
    stored = f"{store.url}/runtimes/{old_guest}"
    originals = {name: store.read(name) for name in store.sizes(stored)}
    store.remove(stored)
    node.start()
    assert runtimes(current=False) == [old_runsc]

    with refused("FAILED_PRECONDITION", old_guest, "missing"):
        kept.resume()
    with store.outage(), refused("UNAVAILABLE", old_guest):
        kept.resume()

    # Another program under its name, with checksums that are right.
    piece, note = originals[f"{stored}.0"], originals[stored]
    body = note[44:].replace(blake3(piece).digest(), blake3(flipped(piece)).digest())
    store.write(f"{stored}.0", flipped(piece))
    store.write(stored, note[:12] + blake3(body).digest() + body)
    with refused("FAILED_PRECONDITION", old_guest, "digest"):
        kept.resume()
    assert kept.state == "SUSPENDED"

    for name, content in originals.items():
        store.write(name, content)
    assert kept.marks() == KEPT
    assert "BEGIN CERTIFICATE" in kept.sh("cat $NODE_EXTRA_CA_CERTS")
    assert runtimes(current=False) == [old_guest, old_runsc]

    with refused("FAILED_PRECONDITION", "running"):
        api.RetireRuntime(name=old_guest)
    assert store.sizes(stored).keys() == originals.keys()
    kept.suspend("SYNCHRONOUS")
    api.RetireRuntime(name=old_guest)
    assert list(store.sizes(stored)) == [f"{stored}.retired"]
    assert runtimes(current=False) == [old_runsc]
    assert kept.marks() == ["", "kept", "kept"]
    assert kept.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_ROOTFS


@pytest.fixture
def extra_node(cluster):
    node = cluster.add_node()
    yield node
    if node in cluster.nodes:
        cluster.remove(node)


def test_logs_are_merged_across_nodes_and_follow_a_move(cluster, extra_node, space):
    def say(*words):
        for word in words:
            actor.sh(f"echo {word} >&3")
            actor.wait_for_log(word)

    def hear(follower, *words):
        assert [next(follower).text.decode() for _ in words] == [f"{word}\n" for word in words]

    home = cluster.nodes[0]
    actor = space.actor(worker_selector=home.selector)
    follower = actor.log_lines(follow=True)
    assert actor.logs() == ""
    say("one", "two")
    move(actor, extra_node)
    say("three", "four")
    hear(follower, "one", "two", "three", "four")
    move(actor, home)
    say("five")
    hear(follower, "five")

    words = ["one", "two", "three", "four", "five"]
    assert actor.logs().split() == words
    for tail in range(7):
        assert actor.logs(tail=tail).split() == words[max(0, 5 - tail) :]
    late = actor.log_lines(follow=True, tail=2)
    hear(late, "four", "five")

    extra_node.kill()
    away = f"worker {extra_node.name} is out of reach, and so is its part of this log"
    assert actor.logs().splitlines() == ["one", "two", "five", away]
    for each in (follower, late):
        hear(each, away)
    extra_node.start()
    move(actor, extra_node)
    say("six")
    for each in (follower, late):
        hear(each, "six")

    move(actor, home)
    cluster.remove(extra_node)
    assert actor.logs().split() == ["one", "two", "five"]
    last = actor.logs(source="LOG_SOURCE_LIFECYCLE").splitlines()[-1]
    assert last == f"worker {extra_node.name} has been removed, and its part of the logs with it"
    actor.delete()
    assert list(follower) == list(late) == []
