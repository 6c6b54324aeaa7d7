"""The published SDK against `hibernal-sandboxd` in real Pods, directly and through the router."""

import hashlib
import os

import pytest
from k8s_agent_sandbox.exceptions import SandboxRequestError
from k8s_agent_sandbox.models import (
    PtySize,
    SandboxDirectConnectionConfig,
    SandboxdRouterTunnelConnectionConfig,
)

from rig.kubelet import IMAGE, PAUSE
from rig.pod_model import CLAIM, POD, POOL, SANDBOX, uid_of
from rig.pod_runtime import direct, runtime_pod, sdk_client
from rig.router import account, charts_routers

BYTES = bytes(range(256)) * 4096


def warm_pool(namespace, template):
    namespace.pool("pool", 1, podTemplate=template)
    namespace.wait(POOL, "pool", lambda it: it.get("status", {}).get("readyReplicas") == 1)
    return namespace.members("pool", 1)[0]


def use_and_delete(namespace, sandbox):
    sandbox.files.write("in/data", BYTES)
    result = sandbox.commands.run("sh -c 'mkdir out && cat in/data in/data >out/twice && ls out; exit 3'")
    assert (result.stdout, result.stderr, result.exit_code) == ("twice\n", "", 3)
    assert sandbox.files.read("out/twice") == BYTES * 2
    assert [(it.name, it.type) for it in sandbox.files.list(".")] == [
        ("in", "directory"),
        ("out", "directory"),
    ]
    claim = sandbox.claim_name
    # Its replacement would run for the rest of the session.
    namespace.edit(POOL, "pool", replicas=0)
    sandbox.terminate()
    namespace.gone(CLAIM, claim)
    namespace.gone(POD, sandbox.sandbox_id)


def test_the_legacy_api_in_an_image_that_holds_the_program(kubernetes, namespace):
    # The Pod goes in time only if its first process heeds SIGTERM.
    member = warm_pool(namespace, runtime_pod(terminationGracePeriodSeconds=600))
    with sdk_client(kubernetes, direct("legacy")) as client:
        sandbox = client.create_sandbox("pool", namespace.name)
        assert sandbox.sandbox_id == member
        assert sandbox.commands.run("sh -c 'echo $PPID $PWD'").stdout == "1 /app\n"
        use_and_delete(namespace, sandbox)


def test_sandboxd_copied_into_a_restricted_pod_with_a_token(kubernetes, namespace):
    restricted = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    shared = {
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("runtime", "workspace")],
        "securityContext": restricted,
    }
    copy = {"name": "copy", "image": IMAGE, "command": ["hibernal-sandboxd", "--copy-to=/runtime"]}
    command = ["/runtime/hibernal-sandboxd", "--api=sandboxd"]
    command += [f"--auth-token-sha256={hashlib.sha256(b'sesame').hexdigest()}", "--", "sleep", "1000"]
    template = runtime_pod(
        container={"image": PAUSE, "command": command} | shared,
        initContainers=[copy | shared],
        volumes=[{"name": name, "emptyDir": {}} for name in ("runtime", "workspace")],
        securityContext={"runAsUser": 1234, "runAsGroup": 1234, "seccompProfile": {"type": "RuntimeDefault"}},
        terminationGracePeriodSeconds=600,
    )
    member = warm_pool(namespace, template)
    with sdk_client(kubernetes, direct("sandboxd", "sesame")) as client:
        sandbox = client.create_sandbox("pool", namespace.name)
        assert sandbox.sandbox_id == member
        assert sandbox.commands.run("echo $PPID $PWD $(id -u)").stdout == "1 /workspace 1234\n"
        with sandbox.commands.start("test -t 0", pty=PtySize()) as process:
            assert [it.exit_code for it in process.events()] == [0]

        stranger = sdk_client(kubernetes, direct("sandboxd")).get_sandbox(sandbox.claim_name, namespace.name)
        with pytest.raises(SandboxRequestError) as refusal:
            stranger.files.list(".")
        assert refusal.value.status_code == 401
        stranger.close_connection()
        use_and_delete(namespace, sandbox)


def test_a_user_with_the_charts_role_works_through_the_router_and_resumes_by_a_command(kubernetes, namespace):
    warm_pool(namespace, runtime_pod(metadata={"annotations": {"hibernal/idle-timeout": "1h"}}))
    user = account(namespace)
    headers = {"Authorization": f"Bearer {kubernetes.token(namespace.name, user, 'sandbox-router')}"}
    connection = SandboxDirectConnectionConfig(api_url=charts_routers(kubernetes)[0], extra_headers=headers)
    kubeconfig = kubernetes.kubeconfig_for(kubernetes.token(namespace.name, user))
    with sdk_client(kubernetes, connection, kubeconfig) as client:
        sandbox = client.create_sandbox("pool", namespace.name)
        name = sandbox.sandbox_id
        assert sandbox.commands.run("sh -c 'echo $HOSTNAME'").stdout == f"{name}\n"
        first = uid_of(namespace.get(POD, name))
        namespace.edit(SANDBOX, name, operatingMode="Suspended")
        namespace.reaches(SANDBOX, name, "PodTerminated", "Suspended")
        # The SDK still sends the address of the Pod that has gone.
        assert sandbox.commands.run("sh -c 'echo again'").stdout == "again\n"
        assert uid_of(namespace.get(POD, name)) != first
        use_and_delete(namespace, sandbox)


def test_through_kubectls_tunnel_it_needs_a_token_too(kubernetes, namespace, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["KUBERNETES_BIN"], prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(kubernetes.directory))
    warm_pool(namespace, runtime_pod(f"--auth-token-sha256={hashlib.sha256(b'sesame').hexdigest()}"))
    token = kubernetes.token(namespace.name, account(namespace), "sandbox-router")
    connection = SandboxdRouterTunnelConnectionConfig(router_auth_token=token, auth_token="sesame")
    with sdk_client(kubernetes, connection) as client:
        sandbox = client.create_sandbox("pool", namespace.name)
        by_default = sdk_client(kubernetes, None).get_sandbox(sandbox.claim_name, namespace.name)
        with pytest.raises(SandboxRequestError) as refusal:
            by_default.files.list(".")
        by_default.close_connection()
        assert "send a Kubernetes token" in refusal.value.response.json()["detail"]
        use_and_delete(namespace, sandbox)
