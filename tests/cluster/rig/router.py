"""The Pod model's router, and users of it."""

import contextlib
import socket
import subprocess

import httpx

from rig.atespace import unique
from rig.kubelet import is_true
from rig.paths import BINARY
from rig.pod_model import SYSTEM
from rig.waiting import PATIENCE, until

RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces"


def charts_routers(kubernetes):
    """The URL of each, found by the label that the default NetworkPolicy admits."""
    pods = kubernetes.get(f"/api/v1/namespaces/{SYSTEM}/pods", labelSelector="app=sandbox-router")["items"]
    return [f"http://{it['status']['podIP']}:8080" for it in pods if is_true(it, "Ready")]


def free_port():
    with socket.create_server(("", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def own_router(kubernetes, *flags):
    """Gives the port of one more, with the rights of the chart's. It is a process, and no Pod."""
    port, health = free_port(), f"127.0.0.1:{free_port()}"
    env = {"KUBECONFIG": kubernetes.kubeconfig_for(kubernetes.token(SYSTEM, "hibernal-router"))}
    command = [BINARY, "router", f"--addr=0.0.0.0:{port}", f"--health-addr={health}", *flags]

    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{health}/readyz", trust_env=False).is_success

    with subprocess.Popen(command, env=env) as process:
        try:
            until(is_ready, "the router")
            yield port
        finally:
            process.kill()


def account(namespace, rules=None):
    """A new service account with these rules, or else with the chart's role for users."""
    kubernetes, name = namespace.kubernetes, unique("user")
    metadata = {"metadata": {"name": name}}
    kubernetes.create(namespace.path("ServiceAccount"), metadata)
    role = {"kind": "ClusterRole", "name": "hibernal-sandbox-user"}
    if rules is not None:
        kubernetes.create(f"{RBAC}/{namespace.name}/roles", metadata | {"rules": rules})
        role = {"kind": "Role", "name": name}
    subjects = [{"kind": "ServiceAccount", "name": name, "namespace": namespace.name}]
    kubernetes.create(
        f"{RBAC}/{namespace.name}/rolebindings", metadata | {"roleRef": role, "subjects": subjects}
    )
    if rules != []:
        # The API server's own view of its bindings may be behind.
        wanted = {
            "verb": "create",
            "group": "agents.x-k8s.io",
            "resource": "sandboxes",
            "subresource": "proxy",
        }
        wanted |= {"namespace": namespace.name, "name": (rules or [{}])[0].get("resourceNames", [""])[0]}
        spec = {"user": f"system:serviceaccount:{namespace.name}:{name}", "resourceAttributes": wanted}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(lambda: kubernetes.create(reviews, {"spec": spec})["status"]["allowed"], "the binding")
    return name


def client(url, namespace, sandbox, token, **options):
    headers = {"x-sandbox-id": sandbox, "x-sandbox-namespace": namespace.name}
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False, **options)
