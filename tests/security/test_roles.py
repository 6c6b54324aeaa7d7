"""Every RPC against every role."""

import uuid
from typing import NamedTuple

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rig.access import (
    CONTROLLER,
    EGRESS,
    ROUTER,
    User,
    access_policy,
    bind,
    bind_globally,
    client,
    outcome,
    running,
    workload_id,
)
from rig.api import LEGACY_METHODS, METHODS, path_of
from rig.atespace import Atespace, unique
from rig.certificates import Authority
from rig.oidc_stand_in import authentication_flags
from rig.workspace import sample_calls

# Those who have at least a role. Each call below is about the atespace `home`.
GLOBAL_OWNERS = {"installation", "bootstrap owner", "global owner"}
GLOBAL_VIEWERS = GLOBAL_OWNERS | {"global viewer"}
OWNERS = GLOBAL_OWNERS | {"owner"}
EDITORS = OWNERS | {"editor"}
VIEWERS = EDITORS | GLOBAL_VIEWERS | {"viewer"}
EDITORS_OF_ANY = EDITORS | {"editor elsewhere", "owner elsewhere"}
ANYONE = VIEWERS | EDITORS_OF_ANY | {"viewer elsewhere", "no role", "egress", "router", "controller"}
WORKER_READERS = GLOBAL_VIEWERS | {"controller"}
WORKER_WRITERS = GLOBAL_OWNERS | {"controller"}
STRANGERS = {"no credential", "wrong token"}

HOME = {"name": "home"}
REAL, GONE, DEFAULT = ({"atespace": "home", "name": name} for name in ("real", "gone", "default"))
STALE = {"uid": str(uuid.uuid4()), "version": 999_999}
NOTHING = {"name": "gone"}
IMAGE = "localhost/static"
ACTOR = {"metadata": REAL, "actor_template": REAL}
TEMPLATE = {
    "metadata": REAL,
    "resources": {"limits": {"cpu_millicores": 1000, "memory_bytes": 1 << 28}},
    "containers": [{"name": "main", "image": f"{IMAGE}@sha256:{'0' * 64}"}],
}
TAG = {"metadata": GONE, "scope": "TAG_SCOPE_ATESPACE", "source_actor": GONE}
WORKER = {
    "metadata": {"name": "real"},
    "worker_namespace": "a",
    "worker_pool": "a",
    "worker_pod": "a",
    "node_name": "a",
    "worker_pod_uid": STALE["uid"],
}
STALE_POLICY = access_policy({"name": "default"} | STALE)
NOBODY = {"atespace": "home", "selector": {"match_labels": {"gone": "yes"}}}
JWT_KEY = {"pool": "KEY_POOL_JWT", "id": "gone"}
UNKNOWN_FIELD = b"\x98\x06\x01"


class Row(NamedTuple):
    """`answer` is what the handler tells those who are `allowed`. No row changes another's answer."""

    rpc: str
    allowed: set[str]
    answer: str
    fields: dict

    @property
    def method(self):
        package, _, name = self.rpc.rpartition(".")
        return (LEGACY_METHODS if package else METHODS)[name]

    @property
    def request(self):
        return GetMessageClass(self.method.input_type)(**self.fields).SerializeToString()

    def expected(self, role, answer):
        if role in STRANGERS:
            return "UNAUTHENTICATED"
        return answer if role in self.allowed else "PERMISSION_DENIED"


def row(rpc, allowed, answer, **fields):
    return Row(rpc, allowed, answer, fields)


def stale(resource):
    return resource | {"metadata": resource["metadata"] | STALE}


FP = "FAILED_PRECONDITION"
TABLE = [
    row("CreateAtespace", GLOBAL_OWNERS, "ALREADY_EXISTS", atespace={"metadata": HOME}),
    row("GetAtespace", VIEWERS, "OK", atespace=HOME),
    row("ListAtespaces", GLOBAL_VIEWERS, "OK"),
    row("DeleteAtespace", OWNERS, FP, atespace=HOME),
    row("CreateActorTemplate", EDITORS, "ALREADY_EXISTS", actor_template=TEMPLATE),
    row("GetActorTemplate", VIEWERS, "OK", actor_template=REAL),
    row("ListActorTemplates", VIEWERS, "OK", atespace="home"),
    row("ListActorTemplates", GLOBAL_VIEWERS, "OK"),
    row("DeleteActorTemplate", EDITORS, "NOT_FOUND", actor_template=GONE),
    row("CreateActor", EDITORS, "ALREADY_EXISTS", actor=ACTOR),
    row("GetActor", VIEWERS, "OK", actor=REAL),
    row("ListActors", VIEWERS, "OK", atespace="home"),
    row("ListActors", GLOBAL_VIEWERS, "OK"),
    row("UpdateActor", EDITORS, "ABORTED", actor=stale(ACTOR)),
    row("DeleteActor", EDITORS, "NOT_FOUND", actor=GONE),
    row("ResumeActor", EDITORS | {"router"}, "NOT_FOUND", actor=GONE),
    row("SuspendActor", EDITORS, "OK", actor=REAL),
    row("RevertActor", EDITORS, "NOT_FOUND", actor=GONE),
    row("CreateActorEgressPolicy", EDITORS, FP, actor=GONE, egress_policy={"metadata": DEFAULT}),
    row("GetActorEgressPolicy", VIEWERS, "NOT_FOUND", actor=REAL, name="default"),
    row(
        "UpdateActorEgressPolicy",
        EDITORS,
        "NOT_FOUND",
        actor=REAL,
        egress_policy={"metadata": DEFAULT | STALE},
    ),
    row("DeleteActorEgressPolicy", EDITORS, "NOT_FOUND", actor=REAL, name="default"),
    row("MintActorJwt", {"egress"}, "OK", actor=REAL, audiences=["a"], expiration_seconds=300),
    row("CreateTag", EDITORS, FP, tag=TAG),
    row("GetTag", VIEWERS, "NOT_FOUND", tag=GONE),
    row("ListTags", VIEWERS, "OK", atespace="home"),
    row("ListTags", GLOBAL_VIEWERS, "OK"),
    row("UpdateTag", EDITORS, "NOT_FOUND", tag=stale(TAG)),
    row("DeleteTag", EDITORS, "NOT_FOUND", tag=GONE),
    row("CreateWorker", WORKER_WRITERS, "ALREADY_EXISTS", worker=WORKER),
    row("GetWorker", WORKER_READERS, "OK", worker={"name": "real"}),
    row("ListWorkers", WORKER_READERS, "OK"),
    row("UpdateWorker", WORKER_WRITERS, "ABORTED", worker=stale(WORKER)),
    row("DeleteWorker", WORKER_WRITERS, "NOT_FOUND", worker=NOTHING),
    row("DrainWorker", WORKER_WRITERS, "NOT_FOUND", worker=NOTHING),
    row("MarkWorkerAvailable", WORKER_WRITERS, "NOT_FOUND", worker=NOTHING),
    row("MarkWorkerUnavailable", WORKER_WRITERS, "NOT_FOUND", worker=NOTHING),
    row("ListWorkerActorAssignments", WORKER_READERS, "OK", worker={"name": "real"}),
    row("CreateGlobalAccessPolicy", GLOBAL_OWNERS, "ALREADY_EXISTS", access_policy=access_policy()),
    row("GetGlobalAccessPolicy", GLOBAL_VIEWERS, "OK", name="default"),
    row("UpdateGlobalAccessPolicy", GLOBAL_OWNERS, "ABORTED", access_policy=STALE_POLICY),
    row("CreateAtespaceAccessPolicy", OWNERS, "ALREADY_EXISTS", atespace=HOME, access_policy=access_policy()),
    row("GetAtespaceAccessPolicy", VIEWERS, "OK", atespace=HOME, name="default"),
    row("UpdateAtespaceAccessPolicy", OWNERS, "ABORTED", atespace=HOME, access_policy=STALE_POLICY),
    row("DeleteAtespaceAccessPolicy", OWNERS, "ABORTED", atespace=HOME, name="default", options=STALE),
    # hibernal.v1
    row("StreamLogs", VIEWERS, "OK", actor=REAL),
    row("ImportImage", GLOBAL_OWNERS, "INVALID_ARGUMENT", chunk=b"not an archive"),
    row("PullImage", EDITORS_OF_ANY, "OK", reference=IMAGE),
    row("CheckpointActor", EDITORS, "NOT_FOUND", actor=GONE),
    row("RollBackActor", EDITORS, "NOT_FOUND", actor=GONE, generation=1),
    row("ForkActor", EDITORS, "NOT_FOUND", actor=GONE, names=["fork"]),
    row("DemoteActor", EDITORS, "NOT_FOUND", actor=GONE, tier="TIER_LOCAL"),
    row("HoldActor", EDITORS, "NOT_FOUND", actor=GONE, name="hold", duration={"seconds": 1}),
    row("PreviewTemplateChange", VIEWERS, "OK", actor=REAL, actor_template=REAL),
    row("LaunchActor", EDITORS, "ALREADY_EXISTS", actor=ACTOR),
    row("LaunchActors", EDITORS, "OK", actors=[{"actor": ACTOR}]),
    row("DeleteActors", EDITORS, "OK", **NOBODY),
    row("MoveActors", EDITORS, "OK", **NOBODY, actor_template=REAL),
    # A watch that is accepted never ends.
    row("WatchActors", VIEWERS, "OUT_OF_RANGE", atespace="home", after_revision=1 << 60),
    row("WatchActors", GLOBAL_VIEWERS, "OUT_OF_RANGE", after_revision=1 << 60),
    row("StreamEvents", VIEWERS, "OK", actor=REAL),
    row("ListUsage", VIEWERS, "OK", atespace="home"),
    row("ListUsage", GLOBAL_VIEWERS, "OK"),
    row("ListWakes", VIEWERS, "OK", atespace="home"),
    row("ListWakes", GLOBAL_VIEWERS, "OK"),
    row("RotateSnapshotKey", GLOBAL_OWNERS, "OK"),
    row("ListRuntimes", GLOBAL_VIEWERS, "OK"),
    row("CheckStorage", GLOBAL_OWNERS, "OK"),
    row("RetireRuntime", GLOBAL_OWNERS, "NOT_FOUND", name=f"runsc-{'0' * 16}"),
    row("CreateSecret", EDITORS, "ALREADY_EXISTS", secret={"metadata": REAL}, value=b"value"),
    row("GetSecret", VIEWERS, "OK", secret=REAL),
    row("ListSecrets", VIEWERS, "OK", atespace="home"),
    row("ListSecrets", GLOBAL_VIEWERS, "OK"),
    row("UpdateSecret", EDITORS, "OK", secret={"metadata": REAL}),
    row("DeleteSecret", EDITORS, "NOT_FOUND", secret=GONE),
    row("SignIn", ANYONE, "OK"),
    # Anyone may call it, and is then refused another's token. Their own are in test_access.py.
    row("CreateToken", GLOBAL_OWNERS, "OK", user="someone"),
    row("ListTokens", ANYONE, "OK"),
    row("DeleteToken", ANYONE, "NOT_FOUND", token=NOTHING),
    row("CreateActorLink", EDITORS, "OK", actor=REAL),
    row("CreateJoinToken", GLOBAL_OWNERS, FP, role="MEMBER_ROLE_NODE"),
    row("ListMembers", GLOBAL_VIEWERS, "OK"),
    row("DeleteMember", GLOBAL_OWNERS, "NOT_FOUND", role="MEMBER_ROLE_NODE", name="gone"),
    row("GetQuota", VIEWERS, "OK", atespace=HOME),
    row("SetQuota", GLOBAL_OWNERS, "OK", atespace=HOME),
    row("ListSigningKeys", ANYONE, "OK"),
    row("AddSigningKey", GLOBAL_OWNERS, "OK", pool="KEY_POOL_JWT"),
    row("ActivateSigningKey", GLOBAL_OWNERS, "NOT_FOUND", **JWT_KEY),
    row("RemoveSigningKey", GLOBAL_OWNERS, "NOT_FOUND", **JWT_KEY),
    *(row(rpc, EDITORS, "NOT_FOUND", actor=GONE, **fields) for rpc, fields in sample_calls(pid=2).items()),
    # The older package
    row("ateapi.CreateAtespace", GLOBAL_OWNERS, "ALREADY_EXISTS", atespace={"metadata": HOME}),
    row("ateapi.GetActor", VIEWERS, "OK", actor=REAL),
    row("ateapi.CreateActor", EDITORS, "ALREADY_EXISTS", actor=ACTOR),
    row("ateapi.CreateActorEgressPolicy", EDITORS, FP, actor=GONE, egress_policy={"metadata": DEFAULT}),
    row("ateapi.ResumeActor", EDITORS | {"router"}, "NOT_FOUND", actor=GONE),
    row("ateapi.SuspendActor", EDITORS, "OK", actor=REAL),
    row("ateapi.DeleteActor", EDITORS, "NOT_FOUND", actor=GONE),
]
each_row = pytest.mark.parametrize("row", TABLE, ids=lambda it: it.rpc)


@pytest.fixture(scope="module")
def server(tmp_path_factory, issuer):
    flags = authentication_flags(tmp_path_factory.mktemp("oidc") / "config.yaml", issuer.provider())
    with running(tmp_path_factory, *flags, "--authz-bootstrap-owners", "first,second") as server:
        yield server


@pytest.fixture(scope="module")
def home(server):
    home = Atespace(server, "home")
    home.actor(home.template(name="real", golden=False), "real")
    server.api.CreateSecret(secret={"metadata": REAL}, value=b"value")
    server.api.CreateWorker(worker=WORKER)
    return home


@pytest.fixture(scope="module")
def callers(server, home, issuer, tmp_path_factory):
    """A client for each role and kind of credential."""
    authority = Authority.of_server(server, tmp_path_factory.mktemp("certificates"))
    callers = {
        ("no credential", ""): client(server),
        ("wrong token", ""): client(server, "hib_wrong"),
        ("installation", "token"): server.api,
        ("bootstrap owner", "OIDC"): client(server, issuer.token("second")),
    }
    for role, name in {"egress": EGRESS, "router": ROUTER, "controller": CONTROLLER}.items():
        callers[role, "certificate"] = client(server, leaf=authority.issue(name))

    def holders(role):
        user, subject, workload = User(server), unique("subject"), workload_id()
        callers[role, "token"] = user.api
        callers[role, "OIDC"] = client(server, issuer.token(subject))
        callers[role, "certificate"] = client(server, leaf=authority.issue(workload))
        return [user.name, subject, workload]

    roles = ("viewer", "editor", "owner")
    holders("no role")
    bind(home, **{role: holders(role) for role in roles})
    bind(Atespace(server), **{role: holders(f"{role} elsewhere") for role in roles})
    bind_globally(server, viewer=holders("global viewer"), owner=holders("global owner"))
    assert {role for role, _ in callers} == ANYONE | STRANGERS
    return callers


def surprises(callers, row, request, answer):
    seen = {who: outcome(api.raw, path_of(row.method), request) for who, api in callers.items()}
    return {who: code for who, code in seen.items() if code != row.expected(who[0], answer)}


def test_the_table_has_every_rpc_that_the_server_lists(api):
    database = ProtoReflectionDescriptorDatabase(api.channel)
    pool = DescriptorPool(database)
    # gRPC's own health and reflection are in tests/e2e/test_protocol.py, and below.
    services = [pool.FindServiceByName(it) for it in database.get_services() if not it.startswith("grpc.")]
    assert {path_of(it) for service in services for it in service.methods} == {
        path_of(row.method) for row in TABLE
    }


@each_row
def test_an_rpc_answers_those_who_have_its_role(callers, row):
    assert surprises(callers, row, row.request, row.answer) == {}


@each_row
def test_who_may_call_is_settled_before_the_request_is_checked(callers, row):
    if row.rpc == "CreateToken":
        row = row._replace(allowed=ANYONE)
    assert surprises(callers, row, row.request + UNKNOWN_FIELD, "INVALID_ARGUMENT") == {}


def test_reflection_is_for_any_caller(callers):
    for (role, _), api in callers.items():
        seen = outcome(ProtoReflectionDescriptorDatabase(api.channel).get_services)
        assert seen == ("UNAUTHENTICATED" if role in STRANGERS else "OK"), role
