"""Joining a cluster, the certificates that members hold, and what replicas share."""

import contextlib
import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rig.access import outcome
from rig.api import Api, Calls, methods_of, names, ref, refused
from rig.atespace import Atespace, probe, unique
from rig.certificates import Authority, alternative_names, private_pem
from rig.cli import assert_failed, table
from rig.cluster import Cluster
from rig.paths import BINARY
from rig.waiting import PATIENCE, until

INNER = methods_of(*(grpc.protos(f"hibernal/cluster/v1/{it}.proto").DESCRIPTOR for it in ("members", "node")))
MEMBERS_NAME = "members.hibernal.internal"
CERTIFICATE_SECONDS = 10


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def inner(control, certificate=None, server_name=MEMBERS_NAME):
    """A client of the members' services."""
    return Calls(Api(control.api_address, control.cluster.ca, None, server_name, certificate).channel, INNER)


def join(control, name, key, role="node", endorser=None, **proofs):
    """The key with the certificate that it is given, as PEM."""
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    der = request.public_bytes(serialization.Encoding.DER)
    endorsement = endorser and endorser.sign(der, ec.ECDSA(hashes.SHA256()))
    fields = {"role": f"MEMBER_ROLE_{role.upper()}", "name": name, "endorsement": endorsement}
    return private_pem(key) + inner(control).Join(signing_request=der, **fields | proofs).certificate.encode()


def is_served(control, certificate, **options):
    """For a node that has not registered, this call does nothing."""
    return outcome(inner(control, certificate, **options).Leave) == "OK"


def held_by(member):
    return x509.load_pem_x509_certificate((member.data_dir / "member.pem").read_bytes())


def init(directory, *flags):
    done = subprocess.run([BINARY, "init", directory, *flags], capture_output=True, text=True, check=True)
    return done.stdout


class Traffic:
    """Requests through the gateway and calls through each replica to the node, with no retry."""

    def __init__(self, cluster, actor):
        self.first = [held_by(member) for member in cluster.nodes + cluster.gateways]
        self.actor, self.rounds = actor, 0
        self._stop = threading.Event()
        self._threads = ThreadPoolExecutor(1)
        self.running = self._threads.submit(self._send, cluster, actor)

    def _send(self, cluster, actor):
        while not self._stop.wait(0.1):
            assert actor.count() == self.rounds + 1
            for control in cluster.controls[:2]:
                assert control.api.ListUsage(**actor.ref).actors
            self.rounds += 1

    def close(self):
        self._stop.set()
        self._threads.shutdown()


@pytest.fixture(scope="module")
def users_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("users"))


@pytest.fixture(scope="module")
def server(site, kubernetes, users_ca):
    flags = [
        *("--certificate-lifetime", f"{CERTIFICATE_SECONDS}s", "--client-ca-file", users_ca.file),
        *("--kubernetes", "--node-account", "*/worker"),
    ]
    env = {"KUBECONFIG": str(kubernetes.kubeconfig)}
    with Cluster(site, controls=2, control_flags=flags, env=env) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def traffic(server):
    """It runs beside the other tests, so that little is spent waiting for certificates to end."""
    actor = Atespace(server).actor()
    actor.resume()
    with contextlib.closing(Traffic(server, actor)) as traffic:
        yield traffic


@pytest.fixture
def one(server):
    return server.controls[0]


@pytest.fixture
def other(server):
    return server.controls[1]


def test_a_token_admits_one_member_of_its_role_and_a_lost_reply_can_be_asked_for_again(server, one, other):
    token, name, key = server.join_token("node"), unique("node"), new_key()
    assert token.split("_")[-1].encode().hex() not in str(server.query("SELECT body FROM members"))
    with refused("PERMISSION_DENIED", "is for a node"):
        join(one, name, key, "gateway", join_token=token)
    with refused("UNAUTHENTICATED", "wrong"):
        join(one, name, key, join_token=token + "0")
    with refused("INVALID_ARGUMENT", "--name"):
        join(one, "../control/a", key, join_token=token)
    for api_name in (
        "api.ate-system.svc",
        "*.ATE-system.svc",
        "idp.ate-system.svc",
        "operator.ate-system.svc",
    ):
        with refused("PERMISSION_DENIED", "no gateway may have"):
            join(one, name, key, "gateway", server_names=[api_name])
    with refused("INVALID_ARGUMENT", "P-256"):
        join(one, name, ec.generate_private_key(ec.SECP384R1()), join_token=token)

    for control in (one, other):
        pem = join(control, name, key, join_token=token, server_names=["api.ate-system.svc"])
        assert is_served(one, pem)
    given = list(map(str, alternative_names(x509.load_pem_x509_certificate(pem))))
    assert given == [server.site.network.address, f"spiffe://hibernal.internal/node/{name}"]
    with refused("UNAUTHENTICATED", "has been used"):
        join(other, unique("node"), new_key(), join_token=token)
    with refused("PERMISSION_DENIED", "--worker-pod-uid"):
        inner(one, pem).Register(registration={"worker": {"metadata": {"name": name}, "worker_pod_uid": "a"}})


def test_a_gateway_is_not_given_the_apis_address(server, one):
    asked = {"server_names": [one.address, "a.test"], "join_token": server.join_token("gateway")}
    pem = join(one, unique("gateway"), new_key(), "gateway", **asked)
    given = set(map(str, alternative_names(x509.load_pem_x509_certificate(pem))))
    assert given & {one.address, "a.test"} == {"a.test"}


def test_of_many_uses_of_a_token_at_once_one_wins(server):
    token, wanted = server.join_token("node"), [unique("node") for _ in range(8)]

    def attempt(at):
        return outcome(join, server.controls[at % 2], wanted[at], new_key(), join_token=token)

    with ThreadPoolExecutor(len(wanted)) as threads:
        outcomes = list(threads.map(attempt, range(len(wanted))))
    assert outcomes.count("OK") == 1
    assert set(wanted) & set(names(server.api.ListMembers().members)) == {wanted[outcomes.index("OK")]}


def test_a_token_expires(api, one):
    made = api.CreateJoinToken(role="MEMBER_ROLE_NODE", lifetime=timedelta(seconds=1))
    until(lambda: time.time_ns() > made.expire_time.ToNanoseconds(), "the token's end")
    with refused("UNAUTHENTICATED", "expired"):
        join(one, unique("node"), new_key(), join_token=made.token)


def test_a_name_belongs_to_its_key_unless_a_token_was_made_for_it(server, one, other):
    name, first, second = unique("node"), new_key(), new_key()
    join(one, name, first, join_token=server.join_token("node"))
    with refused("ALREADY_EXISTS", f"--name {name}"):
        join(one, name, second, join_token=server.join_token("node"))
    with refused("UNAUTHENTICATED"):
        join(one, name, second, endorser=new_key())
    renewed = join(other, name, second, endorser=first)
    with refused("UNAUTHENTICATED"):
        join(one, name, new_key(), endorser=first)
    assert is_served(other, renewed)

    token = server.join_token("node", "--name", name)
    with refused("PERMISSION_DENIED", name):
        join(one, unique("node"), new_key(), join_token=token)
    assert is_served(other, join(one, name, new_key(), join_token=token))
    assert not is_served(one, renewed)


def test_an_expelled_member_is_refused_by_every_replica_and_cannot_renew(server, one, other):
    name, key, token = unique("node"), new_key(), server.join_token("node")
    connected = inner(other, join(one, name, key, join_token=token))
    connected.Leave()
    assert (name, "node") in [(it["NAME"], it["ROLE"]) for it in table(server.cli("get", "members"))]
    assert_failed(server.cli("delete", "member", name, "--role", "gateway", check=False), "is no member")
    server.cli("delete", "member", name, "--role", "node")
    until(lambda: outcome(connected.Leave) != "OK", "the other replica to hear", timeout=30)
    with refused("PERMISSION_DENIED", "expelled"):
        connected.Leave()
    with refused("UNAUTHENTICATED"):
        join(other, name, key, endorser=key, join_token=token)


def test_a_member_is_no_user_and_a_user_is_no_member(server, one, users_ca, traffic):
    name = unique("node")
    member = join(one, name, new_key(), join_token=server.join_token("node"))
    for server_name in ("api.ate-system.svc", MEMBERS_NAME):
        # Any user may make this call.
        assert outcome(Api(one.api_address, server.ca, None, server_name, member).SignIn) == "UNAUTHENTICATED"
    assert not is_served(one, member, server_name="api.ate-system.svc")

    file = users_ca.directory / "member.pem"
    file.write_bytes(member)
    trust = ssl.create_default_context(cadata=server.ca.decode())
    trust.load_cert_chain(file)
    with server.gateway_client(verify=trust, headers=traffic.actor.target) as client:
        assert client.get("/readyz").status_code == 401

    user = users_ca.issue("spiffe://example.com/ada").file.read_bytes()
    assert Api(one.api_address, server.ca, None, certificate=user).SignIn().user == "spiffe://example.com/ada"
    look_alike = users_ca.issue(f"spiffe://hibernal.internal/node/{name}").file.read_bytes()
    for certificate in (user, look_alike, None):
        for server_name in ("api.ate-system.svc", MEMBERS_NAME):
            assert not is_served(one, certificate, server_name=server_name)
    assert outcome(Api(one.api_address, server.ca, None, certificate=look_alike).SignIn) == "UNAUTHENTICATED"
    assert is_served(one, member)


def test_a_pod_joins_as_itself_and_in_its_accounts_role(server, kubernetes, one):
    within = unique("workers")
    kubernetes.create("/api/v1/namespaces", {"metadata": {"name": within}})
    kubernetes.create(f"/api/v1/namespaces/{within}/serviceaccounts", {"metadata": {"name": "worker"}})
    spec = {
        "serviceAccountName": "worker",
        "schedulerName": "none",
        "containers": [{"name": "a", "image": "a"}],
    }
    pod = {"metadata": {"name": "a.long-" + "name" * 20}, "spec": spec}
    metadata = kubernetes.create(f"/api/v1/namespaces/{within}/pods", pod)["metadata"]
    bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"]}}
    for unfit in (
        kubernetes.token(within, "worker", "hibernal"),
        kubernetes.token(within, "worker", **bound),
    ):
        with refused("UNAUTHENTICATED"):
            join(one, "any", new_key(), service_account_token=unfit)
    token = kubernetes.token(within, "worker", "hibernal", **bound)
    with refused("PERMISSION_DENIED", "--gateway-account"):
        join(one, "any", new_key(), "gateway", service_account_token=token)

    # The second time as a container that has lost its key.
    for _ in range(2):
        pem = join(one, server.nodes[0].name, new_key(), service_account_token=token)
    [member] = [it for it in server.api.ListMembers().members if it.pod_uid == metadata["uid"]]
    assert member.metadata.name == f"a-long-{'name' * 20}"[:54] + "-" + metadata["uid"][:8]
    for claim in ({"worker_namespace": "default"}, {"worker_pod": "another"}):
        with refused("PERMISSION_DENIED", "its service account's token"):
            inner(one, pem).Register(registration={"worker": {"metadata": ref(member)} | claim})


def test_a_gateway_says_why_it_cannot_join_and_restarts_on_its_key_alone(server):
    gateway = server.add_gateway(start=False)
    gateway.token_file.write_text("\n")
    assert "missing or empty" in gateway.refusal()
    gateway.token_file.write_text(server.join_token("node"))
    assert "is for a node" in gateway.refusal()
    gateway.token_file.write_text(f"\ufeff{server.join_token('gateway')}\r\n")
    gateway.start()
    gateway.stop()

    key = serialization.load_pem_private_key((gateway.data_dir / "member.pem").read_bytes(), None)
    held, ca_key = held_by(gateway), (server.credentials / "ca.key").read_bytes()
    times = [datetime.now(UTC) - timedelta(days=days) for days in (2, 1)]
    expired = x509.CertificateBuilder(
        held.issuer, held.subject, key.public_key(), 1, *times, held.extensions[:]
    )
    expired = expired.sign(serialization.load_pem_private_key(ca_key, None), hashes.SHA256())
    pem = private_pem(key) + expired.public_bytes(serialization.Encoding.PEM)
    (gateway.data_dir / "member.pem").write_bytes(pem)
    gateway.token_file.write_text("")
    gateway.start()
    assert held_by(gateway).not_valid_after_utc > times[1] + timedelta(days=1)
    server.remove(gateway)


def test_a_change_on_one_replica_shows_on_the_other(server, space, one, other):
    made = one.api.CreateToken(user="ada")
    ada = Api(other.api_address, server.ca, made.bearer)
    assert ada.SignIn().user == "ada"
    one.api.DeleteToken(token=ref(made.token))
    until(lambda: outcome(ada.SignIn) == "UNAUTHENTICATED", "the token to be revoked")

    added = one.api.AddSigningKey(pool="KEY_POOL_JWT")
    until(lambda: added in other.api.ListSigningKeys().keys, "the signing key")

    changes = other.api.WatchActors(atespace=space.name)
    next(changes)
    actor = space.actor()
    assert next(changes).actor.metadata.uid == actor.uid
    changes.cancel()
    # Without news from the other replica, it would look again only after 30 s.
    events = other.api.StreamEvents(actor=actor.ref, follow=True, timeout=29)
    events.initial_metadata()
    actor.sh("wget -qO- --post-data=hello http://169.254.17.1/events")
    assert next(events).data == "hello"
    actor.delete()
    assert list(events) == []


def test_a_build_is_seen_and_stopped_from_the_other_replica(server, space, other):
    template = space.template(space.shell(wakeup_probe=probe(port=81)), wait=False)

    def phase():
        return other.api.GetActorTemplate(
            actor_template=ref(template)
        ).status.golden_snapshot_status.progress.phase

    until(lambda: phase() == "starting" and len(server.nodes[0].sandboxes()) > 1, "the build's progress")
    other.api.DeleteActorTemplate(actor_template=ref(template))
    assert server.nodes[0].worker.status.allocated.actors == 1
    assert not other.api.ListTags(atespace=space.name).tags


def test_the_master_key_rotates_only_once_every_replica_has_it(server, space, one, other, tmp_path):
    actor, key_file = space.actor(), server.credentials / "snapshot.keys"
    assert actor.count() == 1
    actor.suspend()
    assert_failed(server.cli("rotate", "key", check=False), "--add-key")

    shutil.copytree(server.credentials, tmp_path / "own")
    lagging = server.add_control("--credentials-dir", tmp_path / "own")
    init(server.credentials, "--add-key")
    before = key_file.read_text()
    assert_failed(server.cli("rotate", "key", check=False), "another replica's key file lacks")
    assert init(server.credentials, "--drop-old-keys", "--database", server.database).endswith(": 0\n")

    shutil.copy(key_file, tmp_path / "own")
    assert one.api.RotateSnapshotKey().rewrapped >= 2
    assert key_file.read_text() == before
    lagging.view(actor).resume()
    assert actor.count() == 2
    other.view(actor).suspend()
    assert init(server.credentials, "--drop-old-keys", "--database", server.database).endswith(": 1\n")
    [kept] = json.loads(key_file.read_text())["masters"]
    assert kept == json.loads(before)["masters"][1]

    shutil.copy(key_file, tmp_path / "own")
    lagging.restart()
    lagging.view(actor).resume()
    assert actor.count() == 3
    server.remove(lagging)


def test_a_replica_with_other_credentials_is_refused(server, tmp_path):
    init(tmp_path / "new")
    for files, complaint in [
        (["snapshot.keys"], "is not the one that this database goes with"),
        (["ca.pem", "ca.key"], "ca.pem is not the CA that this database goes with"),
        (["ca.key"], "there is no certificate for the key"),
    ]:
        mixed = shutil.copytree(server.credentials, tmp_path / unique("mixed"))
        for file in files:
            shutil.copy(tmp_path / "new" / file, mixed)
        replica = server.add_control("--credentials-dir", mixed, start=False)
        assert complaint in replica.refusal()
        server.remove(replica)


def test_the_ca_can_be_replaced_and_health_reflects_a_shutdown(new_cluster, tmp_path):
    cluster = new_cluster(gateways=0, nodes=0)
    [control], name, key = cluster.controls, unique("node"), new_key()
    old = join(control, name, key, join_token=cluster.join_token("node"))
    init(tmp_path / "new")
    new_ca = (tmp_path / "new" / "ca.pem").read_bytes()
    shutil.copy(tmp_path / "new" / "ca.key", cluster.credentials)

    health = health_pb2_grpc.HealthStub(control.api.channel)
    states = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert next(states).status == health_pb2.HealthCheckResponse.SERVING
    control.process.terminate()
    assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
    states.cancel()
    assert control.process.wait(PATIENCE) == 0

    (cluster.credentials / "ca.pem").write_bytes(cluster.ca + new_ca)
    cluster.ca = new_ca
    control.start()
    assert is_served(control, old)
    new = join(control, name, new_key(), endorser=key)
    (cluster.credentials / "ca.pem").write_bytes(new_ca)
    control.restart()
    assert (is_served(control, old), is_served(control, new)) == (False, True)


def test_certificates_are_renewed_with_new_keys_and_no_call_fails(server, traffic, one):
    end = max(it.not_valid_after_utc for it in traffic.first) + timedelta(seconds=1)
    until(lambda: datetime.now(UTC) > end, "the first certificates to end")
    rounds = traffic.rounds
    until(lambda: traffic.rounds > rounds + 1 or traffic.running.done(), "more traffic")
    traffic.close()
    traffic.running.result()
    for member, first in zip(server.nodes + server.gateways, traffic.first, strict=True):
        assert held_by(member).public_key() != first.public_key()

    trust = ssl.create_default_context(cadata=server.ca.decode())
    trust.check_hostname = False
    with trust.wrap_socket(
        socket.create_connection((one.address, 8443)), server_hostname=MEMBERS_NAME
    ) as tls:
        assert x509.load_der_x509_certificate(tls.getpeercert(True)).not_valid_after_utc > end
