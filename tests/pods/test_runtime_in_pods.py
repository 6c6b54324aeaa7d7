"""The published SDK against `hibernal-sandboxd` in real Pods, which it dials itself."""

import hashlib

import pytest
from k8s_agent_sandbox.exceptions import SandboxRequestError
from k8s_agent_sandbox.models import PtySize

from rig.kubelet import IMAGE, PAUSE
from rig.pod_model import CLAIM, POD, POOL
from rig.pod_runtime import direct, runtime_pod, sdk_client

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
