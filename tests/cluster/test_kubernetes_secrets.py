"""What `hibernal control --kubernetes` reads from a real API server: Secrets, drivers and classes."""

import base64
import contextlib
import re

import pytest
import yaml

from rig.api import refused
from rig.atespace import unique
from rig.cluster import Cluster
from rig.csi_stand_in import DriverStandIn
from rig.egress import Agent, bearer, http
from rig.network import SUBNET
from rig.volumes import actor_of, driver_config, storage_class, volume_of, with_volume
from rig.waiting import until

RBAC = "/apis/rbac.authorization.k8s.io/v1"


def namespace(kubernetes):
    return kubernetes.create("/api/v1/namespaces", {"metadata": {"name": unique("secrets")}})["metadata"][
        "name"
    ]


def encoded(**values):
    return {"data": {key: base64.b64encode(value).decode() for key, value in values.items()}}


def secret(kubernetes, within, **values):
    kubernetes.create(
        f"/api/v1/namespaces/{within}/secrets", {"metadata": {"name": "api"}} | encoded(**values)
    )


def allow(kubernetes, account, rules, within=None):
    """In one namespace, or in the whole cluster. Returns once it applies."""
    prefix, kind = (f"{RBAC}/namespaces/{within}", "Role") if within else (RBAC, "ClusterRole")
    metadata = {"name": unique("reader")}
    kubernetes.create(f"{prefix}/{kind.lower()}s", {"metadata": metadata, "rules": rules})
    binding = {"roleRef": {"kind": kind} | metadata, "subjects": [{"kind": "ServiceAccount"} | account]}
    kubernetes.create(f"{prefix}/{kind.lower()}bindings", {"metadata": metadata} | binding)
    [group], [resource], [verb] = (rules[0][it] for it in ("apiGroups", "resources", "verbs"))
    asked = {"namespace": within, "group": group, "resource": resource, "verb": verb}
    review = {
        "spec": {
            "user": "system:serviceaccount:{namespace}:{name}".format(**account),
            "resourceAttributes": asked,
        }
    }
    reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    until(lambda: kubernetes.create(reviews, review)["status"]["allowed"], "the binding")


def rule(verb, group, resource):
    return {"verbs": [verb], "apiGroups": [group], "resources": [resource]}


@pytest.fixture(scope="module")
def account(kubernetes):
    """The control plane's. It has only the rights that each test gives it."""
    within = namespace(kubernetes)
    kubernetes.create(f"/api/v1/namespaces/{within}/serviceaccounts", {"metadata": {"name": "control"}})
    return {"namespace": within, "name": "control"}


@pytest.fixture(scope="module")
def grants(tmp_path_factory):
    (file := tmp_path_factory.mktemp("grants") / "credentials.yaml").touch()
    return file


@pytest.fixture(scope="module")
def server(site, kubernetes, account, grants):
    env = {
        "KUBECONFIG": str(kubernetes.kubeconfig_for(kubernetes.token(account["namespace"], account["name"])))
    }
    flags = ["--kubernetes", "--credential-config", grants, "--preview=ExternalVolumes"]
    with Cluster(
        site, control_flags=flags, node_flags=[f"--egress-allow-private={SUBNET}"], env=env
    ) as cluster:
        cluster.start()
        yield cluster


def test_a_secret_is_injected_only_where_it_is_granted_and_rotates(
    kubernetes, account, grants, space, origin
):
    granted, other, unreadable = (namespace(kubernetes) for _ in range(3))
    for within in (granted, other, unreadable):
        secret(kubernetes, within, token=b"s3cr3t-1\n", empty=b"")
    for within in (granted, other):
        allow(kubernetes, account, [rule("get", "", "secrets")], within)
    template = space.template(golden=False)
    agent = Agent.of(space.actor(template))

    def injected(path, by=agent):
        """What reaches the origin, or else the status of the refusal."""
        by.allow(http(origin, inject=bearer(f"ate-secret://k8s.io/{path}")))
        before = len(origin.requests)
        said = by.wget(origin.http)
        if len(origin.requests) == before:
            return int(re.search(r"HTTP/1.1 (\d+)", said)[1])
        return origin.last.headers["authorization"].removeprefix("Bearer ")

    token = f"default/{granted}/api/token"
    assert injected(token) == 403
    # In Agent Substrate's form.
    policies = [
        {"atespace": space.name, "allowedNamespaces": [granted, unreadable]},
        {"atespace": "somebody-else", "allowedNamespaces": [other]},
    ]
    grants.write_text(yaml.dump({"policies": policies}))
    until(lambda: injected(token) == "s3cr3t-1", "the grant")
    kubernetes.patch(f"/api/v1/namespaces/{granted}/secrets/api", encoded(token=b"s3cr3t-2"))
    for path, status in [
        (f"default/{other}/api/token", 403),
        (f"default/{unreadable}/api/token", 403),
        (f"default/{granted}/absent/token", 403),
        (f"default/{granted}/api/absent", 403),
        (f"default/{granted}/api", 403),
        (f"elsewhere/{granted}/api/token", 403),
        (f"default/{granted}/api/empty", 503),
    ]:
        assert injected(path) == status, path
    until(lambda: injected(token) == "s3cr3t-2", "the rotation", interval=0.2)

    grants.write_text("")
    until(lambda: injected(token) == 403, "the revocation")
    assert not any("s3cr3t" in member.log() for member in space.server.controls + space.server.nodes)


def test_drivers_and_classes_are_found_in_kubernetes(kubernetes, account, server, space, tmp_path):
    [node], storage = server.nodes, unique("class")
    template = with_volume(space, storage, golden=False)
    with refused("UNAVAILABLE", "cannot get a StorageClass"):
        actor_of(space, template)
    rules = [rule("get", "storage.k8s.io", "storageclasses"), rule("list", "ate.dev", "csidriverconfigs")]
    allow(kubernetes, account, rules)

    with contextlib.closing(DriverStandIn(tmp_path)) as driver:
        driver.serve(socket := f"unix://{tmp_path}/csi.sock", node.name)
        classes, configs = "/apis/storage.k8s.io/v1/storageclasses", "/apis/ate.dev/v1/csidriverconfigs"
        kubernetes.create(classes, storage_class(storage, parameters={"tier": "gold"}))
        kubernetes.create(configs, driver_config(socket, socket))
        actor = actor_of(space, template)
        # The actor has all that it needs of its class.
        kubernetes.delete(f"{classes}/{storage}")
        with refused("FAILED_PRECONDITION", f"StorageClass {storage} does not exist"):
            actor_of(space, template)
        with kubernetes.paused():
            actor.sh("echo written >/data/file")
        volume = volume_of(actor, driver)
        assert (volume.order.parameters, (volume.directory / "file").read_text()) == (
            {"tier": "gold"},
            "written\n",
        )
        actor.delete()
        assert (driver.violations, driver.volumes) == ([], {})
        kubernetes.delete(f"{configs}/stand-in")
