"""What every call has in common: TLS, credentials, discovery, and the checks on a request."""

import stat
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rig.api import LEGACY_METHODS, METHODS, Api, ate, path_of, ref, refused
from rig.atespace import Atespace, probe
from rig.layouts import archive
from rig.paths import IMAGES

CONTROL = "substrate.ateapi.v1.Control"
# Not for the installation's token. tests/security/test_identity.py calls it.
EGRESS_ONLY = {"MintActorJwt"}
LISTS = {name for name in METHODS if name.startswith("List")} - {"ListFiles", "ListProcesses"}
NEED_NO_FIELD = LISTS | {"CheckStorage", "RotateSnapshotKey", "SignIn", "WatchActors"}


def test_every_rpc_answers(start_server):
    server = start_server()
    api, space = server.api, Atespace(server, "tour")
    assert api.GetAtespace(atespace={"name": "tour"}) in api.ListAtespaces().atespaces

    [image] = api.ImportImage(*archive(IMAGES / "static")).images
    assert list(api.PullImage(reference=image.reference))[-1].image == image
    template = space.template(space.shell("echo booted", image=image.reference))
    assert [ref(each) for each in api.ListActorTemplates().actor_templates] == [ref(template)]

    actor = space.actor(template)
    assert api.UpdateActor(actor=actor.get()) in api.ListActors().actors
    worker = {"name": actor.resume().actor.status.worker_assignment.worker.name}
    assert api.ListWorkerActorAssignments(worker=worker).actor_assignments[0].actor_uid == actor.uid
    actor.sh("echo working >&3")
    actor.wait_for_log("working")
    assert actor.hold(60).status.holds
    assert actor.demote("FROZEN").status.tier == ate.TIER_FROZEN
    generation = actor.checkpoint().status.last_assigned_generation
    assert actor.roll_back(generation).status.last_assigned_generation > generation
    assert actor.revert().actor.status.state == ate.ACTOR_STATE_SUSPENDED
    assert actor.suspend().actor.status.state == ate.ACTOR_STATE_SUSPENDED
    preview = api.PreviewTemplateChange(actor=actor.ref, actor_template=ref(template))
    assert preview.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
    [fork] = actor.fork("fork")
    assert fork.delete().metadata.name == "fork"
    tag = api.UpdateTag(tag=api.GetTag(tag=ref(actor.tag())))
    assert tag in api.ListTags().tags
    assert api.DeleteTag(tag=ref(tag)).metadata.uid == tag.metadata.uid

    tour_workspace(api, space, template)
    tour_security(api, actor)
    assert api.RotateSnapshotKey().rewrapped > 0
    assert [reply.checked for reply in api.CheckStorage() if not reply.damage]
    for runtime in api.ListRuntimes().runtimes:
        with refused("FAILED_PRECONDITION"):
            api.RetireRuntime(name=runtime.name)

    assert api.GetWorker(worker=worker) in api.ListWorkers().workers
    other = api.GetWorker(worker=worker)
    other.metadata.name = "other"
    other = api.UpdateWorker(worker=api.CreateWorker(worker=other))
    for call in (api.MarkWorkerAvailable, api.MarkWorkerUnavailable, api.DrainWorker):
        assert call(worker=ref(other)).worker.metadata.uid == other.metadata.uid

    assert not api.ListMembers().members
    with refused("FAILED_PRECONDITION", "hibernal migrate"):
        api.CreateJoinToken(role="MEMBER_ROLE_NODE")
    with refused("NOT_FOUND"):
        api.DeleteMember(role="MEMBER_ROLE_NODE", name="other")

    assert api.DeleteWorker(worker=ref(other)).metadata.uid == other.metadata.uid
    assert actor.delete().metadata.uid == actor.uid
    assert api.DeleteActorTemplate(actor_template=ref(template)).metadata.uid == template.metadata.uid
    assert api.DeleteAtespace(atespace={"name": "tour"}).metadata.name == "tour"
    assert api.called == METHODS.keys() - EGRESS_ONLY


def tour_workspace(api, space, template):
    """What these calls bring about is in tests/workspace."""
    labels = {"tour": "yes"}
    actor = space.launch(template, labels=labels)
    actor.call_each()
    assert api.ListUsage(**actor.ref).actors[0].memory_bytes > 0
    assert api.ListWakes(atespace=space.name).wakes[-1].actor.name == actor.name
    assert list(api.StreamEvents(actor=actor.ref)) == []
    assert next(api.WatchActors(**actor.ref)).actor.metadata.uid == actor.uid

    another = {"metadata": space.named(""), "actor_template": ref(template), "labels": labels}
    assert [it.code for it in api.LaunchActors(actors=[{"actor": another}])] == [0]
    both = {"atespace": space.name, "selector": {"match_labels": labels}}
    assert [it.code for it in api.MoveActors(**both, actor_template=ref(template))] == [0, 0]
    assert [it.code for it in api.DeleteActors(**both)] == [0, 0]


def tour_security(api, actor):
    """What these calls bring about is in tests/security."""
    default, space = {"metadata": {"name": "default"}}, {"name": actor.ref["atespace"]}
    for kind, field, policy, where in [
        ("ActorEgress", "egress_policy", {"metadata": actor.ref | default["metadata"]}, {"actor": actor.ref}),
        ("AtespaceAccess", "access_policy", default, {"atespace": space}),
        ("GlobalAccess", "access_policy", default, {}),
    ]:
        for verb in ("Create", "Update"):
            policy = getattr(api, f"{verb}{kind}Policy")(**{field: policy}, **where)
        assert getattr(api, f"Get{kind}Policy")(name="default", **where) == policy
        if where:
            assert (
                getattr(api, f"Delete{kind}Policy")(name="default", **where).metadata.uid
                == policy.metadata.uid
            )

    secret = api.UpdateSecret(secret=api.CreateSecret(secret={"metadata": actor.ref}, value=b"value"))
    assert api.GetSecret(secret=ref(secret)) in api.ListSecrets().secrets
    assert api.DeleteSecret(secret=ref(secret)).metadata.uid == secret.metadata.uid

    assert api.SignIn().global_role == "owner"
    token = api.CreateToken(user="ada").token
    assert token in api.ListTokens().tokens
    assert api.DeleteToken(token=ref(token)).user == "ada"
    assert actor.name in api.CreateActorLink(actor=actor.ref).link
    assert api.SetQuota(atespace=space, quota={"actors": 9}).limit == api.GetQuota(atespace=space).limit

    [old] = api.ListSigningKeys(pool="KEY_POOL_JWT").keys
    assert api.ActivateSigningKey(pool=old.pool, id=api.AddSigningKey(pool=old.pool).id).active
    assert api.RemoveSigningKey(pool=old.pool, id=old.id).id == old.id


@pytest.mark.parametrize("token", [None, "wrong"])
def test_only_health_is_open_without_the_token(server, token):
    stranger = Api(server.config["api"], server.ca, token)
    reflection = [f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")]
    for path in [*map(path_of, [*METHODS.values(), *LEGACY_METHODS.values()]), *reflection]:
        with refused("UNAUTHENTICATED"):
            stranger.raw(path, b"")
    health = health_pb2_grpc.HealthStub(stranger.channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    assert health.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("name", ["api.ate-system.svc", "localhost", "127.0.0.1"])
def test_the_certificate_has_the_names_that_clients_check(server, name):
    assert Api(server.config["api"], server.ca, server.token, name).ListWorkers().workers


def test_the_api_needs_tls(server):
    with grpc.insecure_channel(server.config["api"]) as channel, refused("UNAVAILABLE"):
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)


def test_credentials_are_private(server):
    for file in (server.config_file, Path(server.config["token_file"])):
        assert stat.S_IMODE(file.stat().st_mode) & 0o077 == 0, file


def test_reflection_describes_the_api(api):
    database = ProtoReflectionDescriptorDatabase(api.channel)
    assert {CONTROL, "hibernal.v1.Hibernal", "hibernal.v1.Workspace"} <= set(database.get_services())
    control = DescriptorPool(database).FindServiceByName(CONTROL)
    assert len(control.methods) == 42
    assert control.methods_by_name["ResumeActor"].output_type.fields_by_name["resumed"].number == 2

    # The two versions differ only in their package's name.
    request = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    [reply] = api.raw("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", request)
    assert CONTROL.encode() in reply


def test_a_request_encoded_by_hand_is_understood(api):
    # atespace (1) { metadata (1) { name (2): "by-hand" } }
    [reply] = api.raw(path_of(METHODS["CreateAtespace"]), b"\x0a\x0b\x0a\x09\x12\x07by-hand")
    assert reply[:1] == b"\x0a"
    assert reply[2:13] == b"\x12\x07by-hand\x1a\x24"


def test_unknown_fields_are_refused_at_any_depth(api, space):
    field_99 = b"\x98\x06\x01"
    with refused("INVALID_ARGUMENT", "99"):
        api.raw(path_of(METHODS["ListAtespaces"]), field_99)

    template = ate.ActorTemplate(**space.spec())
    template.containers[0].wakeup_probe.MergeFromString(field_99)
    with refused("INVALID_ARGUMENT", "actor_template.containers[0].wakeup_probe"):
        api.CreateActorTemplate(actor_template=template)
    assert not api.ListActorTemplates(atespace=space.name).actor_templates


@pytest.mark.parametrize("rpc", sorted(METHODS.keys() - EGRESS_ONLY - NEED_NO_FIELD))
def test_an_empty_request_is_invalid(api, rpc):
    with refused("INVALID_ARGUMENT"):
        api.raw(path_of(METHODS[rpc]), b"")


@pytest.mark.parametrize("name", ["", "Upper", "-edge", "a.b", "../up", "x" * 64])
def test_names_must_be_labels(api, name):
    with refused("INVALID_ARGUMENT", "atespace.metadata.name"):
        api.CreateAtespace(atespace={"metadata": {"name": name}})


def test_references_must_have_the_right_scope(api):
    with refused("INVALID_ARGUMENT", "atespace.atespace"):
        api.GetAtespace(atespace={"atespace": "a", "name": "b"})
    with refused("INVALID_ARGUMENT", "actor.atespace"):
        api.GetActor(actor={"name": "b"})


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"image": "app:latest"}, "image"),
        ({"env": [{"name": "A=B"}]}, "env[0].name"),
        ({"wakeup_probe": probe(port=0)}, "wakeup_probe.http_get.port"),
        ({"volume_mounts": [{"name": "other", "mount_path": "/x"}]}, "volume_mounts[0].name"),
        ({"volume_mounts": [{"name": "data", "mount_path": "/a/../b"}]}, "volume_mounts[0].mount_path"),
        ({"security_context": {"capabilities": {"add": ["ALL"]}}}, "security_context.capabilities.add[0]"),
    ],
)
def test_a_wrong_value_is_named_by_its_path(space, fields, path):
    with refused("INVALID_ARGUMENT", f"actor_template.containers[0].{path}"):
        space.template(space.shell(**fields))


def test_fields_that_are_not_honoured_are_refused(space):
    def with_volume(**source):
        mounts = [{"name": "it", "mount_path": "/it"}]
        space.template(space.shell(volume_mounts=mounts), volumes=[{"name": "it"} | source])

    with refused("INVALID_ARGUMENT", "external"):
        with_volume(external={"template": {"capacity_bytes": 1, "storage_class_name": "fast"}})
    with refused("INVALID_ARGUMENT", "golden_egress_policy"):
        space.template(golden_egress_policy={"rules": [{"http": {"hostnames": ["a.example"]}}]})
    with refused("INVALID_ARGUMENT", "containers[0].resources"):
        space.template(space.shell(resources={"limits": {"disk_bytes": 1 << 30}}))


def test_a_preview_field_needs_the_flag_and_the_header(space, start_server, tmp_path):
    def create(space, **options):
        spec = space.spec(snapshot_config={"storage_location": (tmp_path / "own").as_uri()})
        return space.server.api.CreateActorTemplate(actor_template=spec, **options)

    agreed = [("ate-preview-allowed", "true")]
    with refused("INVALID_ARGUMENT", "--preview"):
        create(space, headers=agreed)
    previewing = Atespace(
        start_server("--preview", "PerTemplateSnapshotLocation", "--allow-storage", tmp_path.as_uri())
    )
    with refused("INVALID_ARGUMENT", "ate-preview-allowed"):
        create(previewing)

    actor = previewing.actor(create(previewing, headers=agreed))
    actor.resume()
    actor.suspend()
    assert actor.snapshot_directory.is_relative_to(tmp_path / "own")
    assert any(actor.snapshot_directory.iterdir())
