"""Stores that hold wrong bytes, or cannot be reached."""

import pytest

from rig.api import ate, refused
from rig.snapshots import flipped, is_stored, uri
from rig.waiting import until

NOT_STORED = ("UNAVAILABLE", "INTERNAL")


def test_a_bad_object_is_named_and_older_snapshots_still_work(store, space):
    actor = space.actor(policy={"keep_snapshots": 2})
    actor.mark("old")
    actor.suspend("SYNCHRONOUS")
    actor.mark("new")
    old, new = actor.suspend("SYNCHRONOUS").actor.status.snapshots

    objects = store.sizes(uri(new))
    assert len(objects) >= 2
    for name in objects:
        whole = store.read(name)
        of_another_snapshot = store.read(name.replace(uri(new), uri(old)))
        for content in (flipped(whole), whole[:-1], whole[: len(whole) // 2], b"", of_another_snapshot, None):
            actor.demote("REMOTE")
            if content is None:
                store.remove(name)
            else:
                store.write(name, content)
            with refused("FAILED_PRECONDITION", name):
                actor.resume()
            assert actor.state == "SUSPENDED"
        assert actor.request().status_code in (500, 503)
        store.write(name, whole)
    assert actor.marks() == ["new"] * 3

    actor.revert()
    actor.demote("REMOTE")
    for name in objects:
        store.remove(name)
    with refused("FAILED_PRECONDITION", uri(new)):
        actor.resume()
    actor.roll_back(old.generation)
    assert actor.marks() == ["old"] * 3
    actor.suspend_to("REMOTE")
    assert actor.marks() == ["old"] * 3


def test_an_outage_delays_an_upload_and_the_last_stored_snapshot_stays(store, actor):
    actor.mark("stored")
    [stored] = actor.suspend("SYNCHRONOUS").actor.status.snapshots
    objects = store.sizes(uri(stored))

    with store.outage():
        for word in ("first", "second"):
            actor.mark(word)
            actor.suspend_to("PACKED")
            until(lambda: actor.status.upload_error, "the upload to fail")
            older, newest = actor.status.snapshots
            assert (older.uuid, is_stored(older), is_stored(newest)) == (stored.uuid, True, False)
            with refused("FAILED_PRECONDITION"):
                actor.demote("REMOTE")
            assert actor.marks() == [word] * 3
        assert store.sizes(uri(stored)) == objects

    actor.wait_for_upload()
    status = actor.status
    assert ([each.uuid for each in status.snapshots], status.upload_error) == ([newest.uuid], "")
    actor.revert()
    actor.demote("REMOTE")
    assert actor.marks() == ["second"] * 3


def test_an_outage_fails_a_synchronous_suspend_and_the_actor_runs_on(store, actor):
    assert actor.count() == 1
    with store.outage():
        with refused(NOT_STORED):
            actor.suspend("SYNCHRONOUS")
        status = actor.status
        assert (status.state, is_stored(status.snapshots[-1])) == (ate.ACTOR_STATE_RUNNING, False)
        assert actor.count() == 2
    actor.wait_for_upload()
    actor.suspend("SYNCHRONOUS")
    actor.demote("REMOTE")
    assert actor.count() == 3


def test_an_outage_across_restarts_loses_nothing(own_server, own_store):
    space = own_server.shared
    suspended, running = actors = [space.actor(), space.actor()]
    for actor in actors:
        actor.mark(actor.name)

    with own_store.outage():
        template = space.template(wait=False)
        suspended.suspend()
        own_server.kill()
        own_server.start()
        own_server.restart()
        assert running.state == "SUSPENDED"
        for actor in actors:
            until(lambda actor=actor: actor.status.upload_error, "the upload to fail")
            assert actor.marks() == [actor.name] * 3
            actor.revert()
        assert not space.golden_status(template).HasField("golden_tag")

    assert space.golden(template).error_message == ""
    for actor in actors:
        actor.wait_for_upload()
    until(lambda: not own_server.outbox(), "the outbox to empty")
    own_server.restart(without_cache=True)
    for actor in actors:
        assert actor.marks() == [actor.name] * 3


@pytest.mark.parametrize("kind", ["s3", "gcs-stand-in"], indirect=True)
def test_a_wake_that_needs_an_unreachable_bucket_is_refused_until_it_is_back(store, actor):
    actor.mark("kept")
    actor.suspend_to("REMOTE")
    with store.outage(), refused("UNAVAILABLE"):
        actor.resume()
    assert actor.state == "SUSPENDED"
    assert actor.marks() == ["kept"] * 3


def test_an_outage_does_not_fill_the_outbox_with_superseded_snapshots(server, store, actor):
    actor.count()
    with store.outage():
        for _ in range(8):
            actor.sh("head -c 1m /dev/urandom >/data/file")
            actor.checkpoint()

        def unsent():
            return [file.stem for file in (server.data_dir / "outbox").glob("*.manifest")]

        until(lambda: unsent() == [actor.status.snapshots[-1].uuid], "all but the newest to be dropped")
    actor.wait_for_upload()
