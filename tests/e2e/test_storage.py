"""The operator's side of snapshots: keys, locations, caches and full disks."""

import os
import shutil
import stat

import pytest

from rig.api import ref, refused
from rig.atespace import MIB
from rig.layouts import derive
from rig.server import Server
from rig.snapshots import file_sizes, flipped, is_stored, uri
from rig.stores import Directory
from rig.waiting import until


def test_rotation_replaces_the_key_and_rewrites_no_object(start_server, tmp_path):
    key_file = tmp_path / "keys"
    server = start_server("--key-file", key_file)
    space = server.shared
    actor = space.actor()
    actor.mark("tagged")
    actor.suspend()
    tag = actor.tag()
    actor.mark("own")
    actor.suspend("SYNCHRONOUS")
    old_keys, objects = key_file.read_bytes(), {file: file.read_bytes() for file in server.stored()}

    rotated = server.api.RotateSnapshotKey()
    new_keys = key_file.read_bytes()
    assert rotated.key_file == str(key_file)
    assert rotated.rewrapped >= 3
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert {file: file.read_bytes() for file in server.stored()} == objects

    server.stop()
    key_file.write_bytes(old_keys)
    assert str(key_file) in server.refusal()
    key_file.write_bytes(new_keys)
    shutil.rmtree(server.data_dir / "cache")
    server.start()
    assert actor.marks() == ["own"] * 3
    assert space.actor(source_tag=ref(tag)).marks() == ["tagged"] * 3
    actor.suspend_to("REMOTE")
    assert actor.marks() == ["own"] * 3


def test_a_server_with_snapshots_does_not_start_without_their_keys(start_server):
    server = start_server()
    actor = server.shared.actor()
    assert actor.count() == 1
    server.stop()
    key_file = server.data_dir / "snapshot.keys"
    keys = key_file.read_bytes()

    key_file.unlink()
    assert str(key_file) in server.refusal()
    assert not key_file.exists()
    key_file.write_bytes(keys[: len(keys) // 2])
    assert str(key_file) in server.refusal()
    key_file.write_bytes(keys)
    server.start()
    assert actor.count() == 2


def test_a_templates_location_must_lie_inside_an_allowed_one(start_server, tmp_path):
    allowed = Directory(tmp_path / "allowed")
    server = start_server("--allow-storage", allowed.url, "--preview", "PerTemplateSnapshotLocation")
    space = server.shared

    def template(location):
        spec = space.spec(snapshot_config={"storage_location": location})
        return server.api.CreateActorTemplate(actor_template=spec, headers=[("ate-preview-allowed", "true")])

    for outside in ("-not", "/../outside", "/%2E%2E/outside"):
        with refused("INVALID_ARGUMENT", "storage_location"):
            template(allowed.url + outside)
    with refused("INVALID_ARGUMENT", "--allow-storage"):
        template(tmp_path.as_uri())

    for location in (f"{allowed.url}/team", f"{(server.data_dir / 'storage').as_uri()}/team"):
        actor = space.actor(template(location))
        actor.mark("kept")
        actor.suspend_to("REMOTE")
        assert uri(actor.status.snapshots[-1]).startswith(f"{location}/atespaces/")
        assert actor.marks() == ["kept"] * 3
        actor.suspend("SYNCHRONOUS")
        with refused("FAILED_PRECONDITION", "location"):
            actor.change_template(server.shell_template)
    assert allowed.sizes()
    space.empty()
    until(lambda: not allowed.sizes(), "the template's own location to empty")


def test_the_snapshot_cache_is_bounded_and_never_drops_an_only_copy(start_server, tmp_path):
    limit = 24 * MIB
    store = Directory(tmp_path / "storage")
    server = start_server("--snapshot-cache", str(limit), "--storage", store.url, "--pool-memory", "0")
    actors = [server.shared.actor() for _ in range(4)]

    def assert_all_are_whole():
        for actor in actors:
            assert actor.ballast() == ballasts[actor]
            actor.revert()

    ballasts = {}
    for actor in actors:
        actor.fill(mib=3)
        ballasts[actor] = actor.ballast()
    with store.outage():
        for actor in actors:
            actor.suspend()
        assert sum(server.outbox().values()) > limit
        assert_all_are_whole()
    for actor in actors:
        actor.wait_for_upload()
    assert_all_are_whole()
    until(lambda: not server.outbox(), "the outbox to empty")
    until(
        lambda: sum((server.cached("sealed") | server.cached("plain")).values()) <= limit,
        "the cache to shrink",
    )
    assert "REMOTE" in [actor.tier for actor in actors]


@pytest.mark.parametrize(("part", "tier"), [("plain", "LOCAL"), ("sealed", "PACKED")])
def test_a_damaged_cache_file_is_made_again(server, actor, part, tier):
    actor.mark("kept")
    actor.fill(mib=1)
    ballast, of_others = actor.ballast(), server.cached(part)
    actor.suspend("SYNCHRONOUS")
    actor.demote(tier)
    own = [file for file, size in server.cached(part).items() if size and file not in of_others]
    assert own
    for file in own:
        file.write_bytes(flipped(file.read_bytes()))
    assert (actor.marks(), actor.ballast()) == (["kept"] * 3, ballast)


def test_the_image_cache_drops_only_what_can_be_pulled_again_and_is_not_needed(
    start_server, registry, tmp_path
):
    def layout(name):
        return derive(tmp_path / name, ["env=A=1"], f"touch is-{name}")

    def unpacked():
        return {path.name for path in file_sizes(server.data_dir / "images") if path.name.startswith("is-")}

    server = start_server("--image-cache", "1Ki")
    space = server.shared
    imported = server.image(layout("imported"))
    used, unused = (space.shell(image=registry.push(layout(name), name)) for name in ("used", "unused"))
    templates = [space.template(container) for container in (used, unused, space.shell(image=imported))]
    assert unpacked() == {"is-imported", "is-used", "is-unused"}
    actor = space.actor(templates[0])
    for template in reversed(templates):
        server.api.DeleteActorTemplate(actor_template=ref(template))
    server.stop()
    # An image that was used a moment ago is spared.
    for record in server.data_dir.glob("images/**/images/*"):
        os.utime(record, (0, 0))
    server.start()
    until(lambda: "is-unused" not in unpacked(), "the unused image to go")

    assert space.cold_actor(unused).sh("ls /is-*") == "/is-unused"
    registry.close()
    assert actor.sh("ls /is-*") == "/is-used"
    assert space.cold_actor(space.shell(image=imported)).sh("ls /is-*") == "/is-imported"


def test_full_storage_delays_an_upload_or_fails_a_synchronous_suspend(disk, start_server):
    actor = start_server("--storage", disk.path.as_uri()).shared.actor()
    actor.fill(mib=2)
    ballast = actor.ballast()
    disk.leave_free(MIB)

    with refused(("UNAVAILABLE", "INTERNAL"), "No space left"):
        actor.suspend("SYNCHRONOUS")
    assert (actor.state, actor.count()) == ("RUNNING", 1)
    actor.suspend()
    until(lambda: "No space left" in actor.status.upload_error, "the upload to fail")
    assert not is_stored(actor.status.snapshots[-1])

    disk.leave_free(64 * MIB)
    actor.evict("REMOTE")
    assert (actor.count(), actor.ballast()) == (2, ballast)


def test_a_full_data_directory_fails_a_suspend_and_loses_nothing(disk):
    with Server(disk.path / "data", "--pool-memory", "0") as server:
        server.start()
        actor = server.shared.actor()
        assert actor.count() == 1
        [snapshot] = actor.suspend("SYNCHRONOUS").actor.status.snapshots
        actor.sh("head -c 24m /dev/urandom >/dev/shm/ballast")
        ballast = actor.sh("md5sum /dev/shm/ballast")

        # Room for gVisor's image but not for its packs, and then for neither.
        for count, free in enumerate([40 * MIB, 4 * MIB], start=2):
            disk.leave_free(free)
            with refused("INTERNAL"):
                actor.suspend()
            assert (actor.state, actor.count()) == ("RUNNING", count)
            assert list(actor.status.snapshots) == [snapshot]
            until(lambda: not server.outbox(), "what was half written to go")

        disk.leave_free(512 * MIB)
        actor.suspend_to("REMOTE")
        assert (actor.count(), actor.sh("md5sum /dev/shm/ballast")) == (4, ballast)
