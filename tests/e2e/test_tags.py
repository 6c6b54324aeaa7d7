"""Tags, and the actors that are made from them."""

import pytest

from rig.api import ate, names, ref, refused
from rig.atespace import Atespace
from rig.snapshots import is_stored, uri
from rig.stores import Directory
from rig.waiting import until


@pytest.fixture
def source(actor):
    """A suspended actor that is marked `tagged`."""
    actor.mark("tagged")
    actor.suspend()
    return actor


def test_a_tag_keeps_a_snapshot_for_clones_while_its_source_goes_on(server, api, space, source):
    tag = source.tag("first")
    [snapshot] = source.status.snapshots
    assert (tag.scope, tag.source_actor.name) == (ate.TAG_SCOPE_ATESPACE, source.name)
    assert tag.status.actor_template_uid == server.shell_template.metadata.uid
    assert is_stored(tag.status.snapshot)
    assert uri(tag.status.snapshot) == uri(snapshot)
    assert api.GetTag(tag=ref(tag)) == tag
    assert list(api.ListTags(atespace=space.name).tags) == [tag]
    assert tag in api.ListTags().tags
    source.mark("later")
    source.suspend("SYNCHRONOUS")

    clones = [space.actor(source_tag=ref(tag)) for _ in range(2)]
    for clone in clones:
        [seed] = clone.status.snapshots
        assert (clone.state, seed.generation, seed.owner) == ("SUSPENDED", 1, ate.SNAPSHOT_OWNER_TAG)
        assert clone.marks() == ["tagged"] * 3
        assert clone.sh("cat /run/ate/uid") == clone.uid
        clone.mark(clone.name)
        clone.suspend_to("PACKED")
    for clone in clones:
        assert clone.marks() == [clone.name] * 3
    assert source.marks() == ["later"] * 3


def test_only_a_suspended_actor_with_a_snapshot_can_be_tagged(space, source):
    source.tag("taken")
    with refused("ALREADY_EXISTS"):
        source.tag("taken")
    with refused("FAILED_PRECONDITION"):
        space.cold_actor().tag()
    source.resume()
    with refused("FAILED_PRECONDITION"):
        source.tag()
    source.send("exit 1")
    source.wait_for("CRASHED")
    with refused("FAILED_PRECONDITION"):
        source.tag()
    source.delete()
    with refused("FAILED_PRECONDITION", source.name):
        source.tag()


def test_a_tag_needs_a_scope_and_a_source_in_its_own_atespace(source):
    with refused("INVALID_ARGUMENT", "tag.scope"):
        source.tag(scope="UNSPECIFIED")
    with refused("INVALID_ARGUMENT", "tag.source_actor"):
        source.tag(metadata={"atespace": "shared", "name": "stolen"})


def test_a_tag_is_made_only_once_its_snapshot_is_stored(start_server, tmp_path):
    store = Directory(tmp_path / "storage")
    actor = start_server("--storage", store.url).shared.actor()
    actor.resume()
    with store.outage():
        actor.suspend()
        with refused("UNAVAILABLE"):
            actor.tag()
    snapshot = actor.tag().status.snapshot
    assert is_stored(snapshot)
    assert store.sizes(uri(snapshot))


def test_only_a_published_tag_serves_other_atespaces(server, api, source):
    tag, other = source.tag(), Atespace(server)
    with refused("FAILED_PRECONDITION"):
        other.actor(source_tag=ref(tag))
    tag.scope = ate.TAG_SCOPE_PUBLISHED
    tag = api.UpdateTag(tag=tag)
    clone = other.actor(source_tag=ref(tag))

    tag.scope = ate.TAG_SCOPE_ATESPACE
    api.UpdateTag(tag=tag)
    with refused("FAILED_PRECONDITION"):
        other.actor(source_tag=ref(tag))
    assert clone.marks() == ["tagged"] * 3
    clone.suspend_to("REMOTE")
    assert f"/atespaces/{other.name}/" in uri(clone.status.snapshots[-1])
    assert clone.marks() == ["tagged"] * 3
    other.empty()


def test_a_tag_serves_only_the_template_it_was_made_under(space, source):
    with refused("FAILED_PRECONDITION", "template"):
        space.actor(space.template(golden=False), source_tag=ref(source.tag()))


def test_updates_and_deletes_are_guarded(api, space, source):
    stale = source.tag()
    tag = api.UpdateTag(tag=stale)
    assert tag.metadata.version > stale.metadata.version
    with refused("ABORTED"):
        api.UpdateTag(tag=stale)
    moved = api.GetTag(tag=ref(tag))
    moved.source_actor.name = "another"
    with refused("INVALID_ARGUMENT", "source_actor"):
        api.UpdateTag(tag=moved)
    with refused("ABORTED"):
        api.DeleteTag(tag=ref(tag), options={"version": stale.metadata.version})

    assert api.DeleteTag(tag=ref(tag)).metadata.uid == tag.metadata.uid
    for call in (api.GetTag, api.DeleteTag):
        with refused("NOT_FOUND"):
            call(tag=ref(tag))
    with refused("FAILED_PRECONDITION"):
        space.actor(source_tag=ref(tag))


def test_a_tag_outlives_its_source_and_holds_its_atespace(server, api, space, source):
    tag = source.tag()
    source.delete()
    with refused("FAILED_PRECONDITION", "tag"):
        api.DeleteAtespace(atespace={"name": space.name})
    clone = space.actor(source_tag=ref(tag))
    api.DeleteTag(tag=ref(tag))
    clone.evict("REMOTE")
    assert clone.marks() == ["tagged"] * 3
    clone.delete()
    until(lambda: not server.stored(space.name), "the snapshot to go with its last user")


def test_a_golden_is_a_published_tag_that_goes_with_its_template(api, space):
    template = space.template()
    tag = api.GetTag(tag=space.golden(template).golden_tag)
    assert (tag.metadata.name, tag.scope) == (template.metadata.uid, ate.TAG_SCOPE_PUBLISHED)
    assert tag.status.actor_template_uid == template.metadata.uid
    assert is_stored(tag.status.snapshot)
    assert names(api.ListTags(atespace=space.name).tags) == [tag.metadata.name]
    api.DeleteActorTemplate(actor_template=ref(template))
    assert not api.ListTags(atespace=space.name).tags
