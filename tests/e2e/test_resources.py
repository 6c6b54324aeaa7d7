"""Records: creating, listing, updating and deleting them."""

import uuid

import pytest

from rig.api import ate, names, ref, refused
from rig.atespace import Atespace, unique

OTHER_UID = str(uuid.UUID(int=1))


def pages(call, field, **fields):
    token = ""
    while True:
        page = call(options={"page_size": 2, "page_token": token}, **fields)
        yield names(getattr(page, field))
        if not (token := page.next_page_token):
            return


def test_create_sets_the_metadata_and_drops_the_callers(api, space):
    given = space.named("a") | {"uid": OTHER_UID, "version": 77, "create_time": {"seconds": 1}}
    actor = space.actor(metadata=given, status={"state": "ACTOR_STATE_RUNNING"})
    metadata = actor.get().metadata
    assert str(uuid.UUID(metadata.uid)) == metadata.uid != OTHER_UID
    assert 1 <= metadata.version < 77
    assert metadata.update_time.seconds >= metadata.create_time.seconds > 1
    assert not metadata.HasField("delete_time")
    assert actor.state == "SUSPENDED"


def test_defaults_are_stored(api, space):
    container = space.shell(wakeup_probe={"http_get": {"port": 80}})
    created = space.template(container, snapshot_config=None, wait=False)
    for template in (created, api.GetActorTemplate(actor_template=ref(created))):
        probe, config = template.containers[0].wakeup_probe, template.snapshot_config
        assert (probe.http_get.path, probe.timeout_seconds) == ("/", 30)
        assert config.preferred_fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
        assert config.golden_snapshot_config.mode == ate.GOLDEN_SNAPSHOT_MODE_ENABLED


def test_names_are_unique_within_their_scope(server, space):
    for create in (
        lambda: Atespace(server, "twice"),
        lambda: space.template(name="twice", golden=False),
        lambda: space.actor(name="twice"),
    ):
        create()
        with refused("ALREADY_EXISTS", "twice"):
            create()
    assert Atespace(server).actor(name="twice").delete().metadata.name == "twice"


def test_a_missing_object_is_not_found(api, space):
    missing = space.named("missing")
    for calls, request in [
        ([api.GetAtespace, api.DeleteAtespace], {"atespace": {"name": "missing"}}),
        ([api.GetActorTemplate, api.DeleteActorTemplate], {"actor_template": missing}),
        (
            [api.GetActor, api.DeleteActor, api.ResumeActor, api.SuspendActor, api.RevertActor],
            {"actor": missing},
        ),
        ([api.GetWorker, api.DeleteWorker, api.DrainWorker], {"worker": {"name": "missing"}}),
        ([api.MarkWorkerAvailable, api.ListWorkerActorAssignments], {"worker": {"name": "missing"}}),
    ]:
        for call in calls:
            with refused("NOT_FOUND", "missing"):
                call(**request)


def test_a_missing_referent_is_a_failed_precondition(space):
    nowhere = {"atespace": "missing", "name": "a"}
    for create in (
        lambda: space.template(metadata=nowhere),
        lambda: space.actor(metadata=nowhere),
        lambda: space.actor(actor_template=space.named("missing")),
        lambda: space.actor(source_tag=space.named("missing")),
    ):
        with refused("FAILED_PRECONDITION", "missing"):
            create()


def test_lists_come_in_pages(server, api, space):
    template = [space.template(golden=False) for _ in range(5)]
    actors = [space.actor(template[0]).name for _ in range(5)]
    spaces = [Atespace(server).name for _ in range(5)]
    for listed, expected in [
        (pages(api.ListActorTemplates, "actor_templates", atespace=space.name), names(template)),
        (pages(api.ListActors, "actors", atespace=space.name), actors),
        (pages(api.ListAtespaces, "atespaces"), names(api.ListAtespaces().atespaces)),
    ]:
        listed = list(listed)
        assert max(map(len, listed)) == 2
        assert sorted(name for page in listed for name in page) == sorted(expected)
    assert set(spaces) <= set(names(api.ListAtespaces().atespaces))


def test_an_empty_atespace_lists_them_all(server, api, space):
    here, there = space.actor(name="same"), Atespace(server).actor(name="same")
    assert [ref(each) for each in api.ListActors(atespace=space.name).actors] == [here.ref]
    assert {here.uid, there.uid} <= {each.metadata.uid for each in api.ListActors().actors}
    everything = [name for page in pages(api.ListActors, "actors") for name in page]
    assert everything.count("same") == 2
    there.delete()


@pytest.mark.parametrize("options", [{"page_size": -1}, {"page_token": "not a token"}])
def test_bad_list_options_are_refused(api, options):
    for call in (api.ListAtespaces, api.ListActorTemplates, api.ListActors, api.ListWorkers):
        with refused("INVALID_ARGUMENT", *options):
            call(options=options)


def test_every_write_raises_the_version(api, actor):
    versions = [actor.get().metadata.version]
    versions.append(actor.resume().actor.metadata.version)
    versions.append(api.UpdateActor(actor=actor.get()).metadata.version)
    versions.append(actor.suspend("SYNCHRONOUS").actor.metadata.version)
    assert versions == sorted(set(versions))
    assert actor.get().metadata.version == versions[-1]


def test_an_update_replaces_the_whole_record(api, actor):
    record = actor.get()
    record.worker_selector.match_labels["pool"] = "a"
    record.status.state = ate.ACTOR_STATE_CRASHED
    record = api.UpdateActor(actor=record)
    assert (record.worker_selector.match_labels, actor.state) == ({"pool": "a"}, "SUSPENDED")
    record.ClearField("worker_selector")
    api.UpdateActor(actor=record)
    assert not actor.get().HasField("worker_selector")


def test_an_update_must_name_the_current_version(api, actor):
    stale = actor.get()
    current = api.UpdateActor(actor=stale)
    with refused("ABORTED"):
        api.UpdateActor(actor=stale)
    for field, value, code in [
        ("uid", OTHER_UID, "ABORTED"),
        ("uid", "", "INVALID_ARGUMENT"),
        ("version", 0, "INVALID_ARGUMENT"),
    ]:
        record = actor.get()
        setattr(record.metadata, field, value)
        with refused(code):
            api.UpdateActor(actor=record)
    assert actor.get() == current


def test_one_of_many_concurrent_updates_wins(api, actor, background):
    record = actor.get()
    errors = [each.exception() for each in [background(api.UpdateActor, actor=record) for _ in range(8)]]
    assert sorted(error.code().name if error else "OK" for error in errors) == ["ABORTED"] * 7 + ["OK"]


def test_the_source_tag_is_the_golden_and_cannot_change(server, api, space):
    golden = space.golden(server.shell_template).golden_tag
    actor = space.actor(source_tag=golden)
    assert actor.count() == 1
    record = actor.get()
    record.ClearField("source_tag")
    with refused("INVALID_ARGUMENT", "source_tag"):
        api.UpdateActor(actor=record)
    with refused("FAILED_PRECONDITION"):
        space.actor(space.template(golden=False), source_tag=golden)


def test_delete_honours_its_guards(server, api, space):
    running = space.actor().resume().actor
    for field, record, get, delete in [
        ("actor", running, api.GetActor, api.DeleteActor),
        ("actor_template", space.template(golden=False), api.GetActorTemplate, api.DeleteActorTemplate),
        (
            "atespace",
            api.CreateAtespace(atespace={"metadata": {"name": unique("guarded")}}),
            api.GetAtespace,
            api.DeleteAtespace,
        ),
    ]:
        target, uid, version = {field: ref(record)}, record.metadata.uid, record.metadata.version
        for guards in ({"version": version + 1}, {"uid": OTHER_UID}):
            with refused("ABORTED"):
                delete(**target, options=guards)
        assert get(**target) == record
        assert delete(**target, options={"uid": uid, "version": version}).metadata.uid == uid
        with refused("NOT_FOUND"):
            get(**target)


def test_only_an_empty_atespace_can_be_deleted(server, api):
    space = Atespace(server)
    for fill in (space.actor, lambda: space.template(golden=False)):
        fill()
        with refused("FAILED_PRECONDITION"):
            api.DeleteAtespace(atespace={"name": space.name})
        space.empty()
    api.DeleteAtespace(atespace={"name": space.name})
    assert space.name not in names(api.ListAtespaces().atespaces)
