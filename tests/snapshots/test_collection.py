"""Objects stay while anything needs them, and no longer."""

from rig.api import ref
from rig.snapshots import uri
from rig.waiting import until


def assert_empties(server, store):
    server.shared.empty()
    until(lambda: not store.sizes(), "the store to empty")
    until(lambda: not server.cached("sealed") | server.cached("plain"), "the cache to empty")
    until(lambda: not server.outbox(), "the outbox to empty")


def test_clones_outlive_their_tag_source_and_template(own_server, own_store):
    space, api = own_server.shared, own_server.api
    template = space.template(space.shell("head -c 1m /dev/urandom >/root/golden"))
    source = space.actor(template)
    source.fill(mib=1)
    source.suspend()
    source.mark("source")
    check = "md5sum /root/golden"
    expected = ["source"] * 3, source.ballast(), source.sh(check)
    [fork] = source.fork("fork")
    source.suspend()
    tag = source.tag()
    unwoken, woken = (space.actor(template, source_tag=ref(tag)) for _ in range(2))
    woken.resume()
    woken.suspend()

    # An actor that nothing needs. Once its objects are gone, a collection has seen all the deletes.
    witness = space.actor(template)
    witness.resume()
    witnessed = uri(witness.suspend("SYNCHRONOUS").actor.status.snapshots[-1])
    api.DeleteTag(tag=ref(tag))
    source.delete()
    api.DeleteActorTemplate(actor_template=ref(template))
    witness.delete()
    until(lambda: not own_store.sizes(witnessed), "a collection")

    own_server.restart(without_cache=True)
    for clone in (fork, unwoken, woken):
        for _ in range(2):
            assert (clone.marks(), clone.ballast(), clone.sh(check)) == expected
            clone.suspend_to("REMOTE")
        clone.delete()
    assert_empties(own_server, own_store)


def test_data_that_no_kept_snapshot_needs_is_removed(store, actor):
    actor.fill(mib=4)
    first = actor.suspend("SYNCHRONOUS").actor.status.snapshots[-1]
    actor.sh("rm /dev/shm/ballast /root/ballast /data/ballast")
    # One snapshot finds that a pack is mostly dead, and the next leaves it out.
    for _ in range(2):
        actor.mark("kept")
        actor.suspend("SYNCHRONOUS")
    own = uri(first).rpartition("/")[0]
    until(lambda: sum(store.sizes(own).values()) < first.new_bytes / 4, "the old data to go")
    actor.demote("REMOTE")
    assert actor.marks() == ["kept"] * 3
    actor.delete()
    until(lambda: not store.sizes(own), "the rest to go")


def test_a_kill_during_an_upload_loses_nothing_and_leaves_nothing(own_server, own_store):
    def kill_while_uploading(actor):
        actor.fill(mib=8)
        ballast, before = actor.ballast(), own_store.sizes().keys()
        with own_store.stall():
            actor.suspend()
            until(lambda: own_store.sizes().keys() - before, "the upload to start", interval=0.001)
            own_server.kill()
        return ballast

    kept, abandoned = own_server.shared.actor(), own_server.shared.actor()
    ballast = kill_while_uploading(kept)
    own_server.start()
    kept.evict("REMOTE")
    assert kept.ballast() == ballast

    kill_while_uploading(abandoned)
    with own_store.outage():
        own_server.start()
        abandoned.delete()
        own_server.kill()
    own_server.start()
    assert_empties(own_server, own_store)
