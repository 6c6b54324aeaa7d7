"""`hibernal-sandboxd`, in a Pod or alone on loopback, and Agent Sandbox's published SDK to drive it."""

import contextlib
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.async_sandbox import AsyncSandbox
from k8s_agent_sandbox.commands._process_stubs import process_pb2, process_pb2_grpc
from k8s_agent_sandbox.models import SandboxdInClusterConnectionConfig, SandboxInClusterConnectionConfig
from k8s_agent_sandbox.sandbox import Sandbox
from kubernetes.config import new_client_from_config

from rig.kubelet import IMAGE
from rig.paths import RUNSC, SANDBOXD
from rig.pod_model import running
from rig.waiting import PATIENCE, until

LEGACY_PORT, REST_PORT, GRPC_PORT = 8888, 8080, 9090
LOOPBACK = "127.0.0.1"
OPEN = "--allow-unauthenticated"
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SETTINGS = ("root", "nobody", "gvisor")
POWERLESS = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
NOBODY = (*POWERLESS, "--reuid=65534", "--regid=65534", "--clear-groups")


def with_access(flags):
    """Open to all, unless the flags choose."""
    has_chosen = any(str(it).startswith(("--auth-token-", OPEN)) for it in flags)
    return flags if has_chosen else (OPEN, *flags)


def runtime_pod(*flags, metadata=None, container=None, **spec):
    """A Pod template that serves both APIs on their usual ports. Its programs are those of rig/kubelet.py."""
    assert SANDBOXD.exists(), f"build {SANDBOXD} too"
    main = {
        "image": IMAGE,
        "command": [SANDBOXD.name, *with_access(flags)],
        "ports": [{"containerPort": port} for port in (LEGACY_PORT, REST_PORT, GRPC_PORT)],
        "readinessProbe": {
            "httpGet": {"path": "/v1/health", "port": REST_PORT},
            "periodSeconds": 1,
            "timeoutSeconds": PATIENCE,
        },
    }
    return running(metadata, main | (container or {}), **spec)


def direct(api, token=None, ports=None):
    """The SDK's settings for dialling a Pod's own address, for the API `legacy` or `sandboxd`."""
    ports = ports or {"legacy": LEGACY_PORT, "rest": REST_PORT, "grpc": GRPC_PORT}
    if api == "legacy":
        return SandboxInClusterConnectionConfig(server_port=ports["legacy"])
    return SandboxdInClusterConnectionConfig(
        mode="in-cluster-pod-ip", rest_port=ports["rest"], grpc_port=ports["grpc"], auth_token=token
    )


def sdk_client(kubernetes, connection, kubeconfig=None, kind=SandboxClient):
    """The SDK, by default as the cluster's administrator. On leaving a `with`, it deletes its claims."""
    api_client = new_client_from_config(str(kubeconfig or kubernetes.kubeconfig))
    return kind(connection, api_client=api_client)


def shell(script, **fields):
    return process_pb2.ProcessConfig(command=["sh", "-c", script], **fields)


class Runtime:
    """The program with no Pod round it. `wrapper` is a command to run it under, or makes one."""

    def __init__(self, directory, *flags, wrapper=(), program=SANDBOXD, **options):
        self.root, self.log = directory / "root", directory / "log"
        self._cleanup = contextlib.ExitStack()
        ports = [f"--{name}-port=0" for name in ("legacy", "rest", "grpc")]
        command = [program, f"--root-dir={self.root}", f"--listen-host={LOOPBACK}", *ports]
        command += with_access(flags)
        command = wrapper(directory, command) if callable(wrapper) else [*wrapper, *command]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=directory, **options
            )
        self._cleanup.callback(self._stop)
        try:
            self.ports = until(self._ports, "the runtime to listen")
        except BaseException:
            self.close()
            raise
        self.legacy, self.rest = (
            self._cleanup.enter_context(
                httpx.Client(base_url=f"http://{LOOPBACK}:{self.ports[name]}", timeout=PATIENCE, verify=False)
            )
            for name in ("legacy", "rest")
        )
        options = [("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(f"{LOOPBACK}:{self.ports['grpc']}", options)
        self._cleanup.callback(self.channel.close)
        self.processes = process_pb2_grpc.ProcessServiceStub(self.channel)

    def sh(self, script):
        """What it prints. It must succeed."""
        reply = self.processes.Execute(process_pb2.ExecuteRequest(config=shell(script)), timeout=PATIENCE)
        assert reply.exit_code == 0, reply.stderr
        return reply.stdout.decode()

    def until_gone(self, pid):
        """It must be reaped too."""
        until(lambda: self.sh(f"test -e /proc/{int(pid)} || echo gone"), f"process {pid} to end")

    def _ports(self):
        has_ended = self.process.poll() is not None
        found = re.findall(r"sandboxd: (\w+) on \S+:(\d+), ", self.log.read_text())
        assert len(found) == 3 or not has_ended, self.log.read_text()
        return len(found) == 3 and {name: int(port) for name, port in found}

    def _stop(self):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def sandbox(self, api="sandboxd", token=None):
        """The SDK's handle. A stand-in for Kubernetes tells it that the Pod's address is loopback."""
        helper = SimpleNamespace(get_sandbox=lambda *_: {"status": {"podIPs": [LOOPBACK]}})
        sandbox = Sandbox("claim", "sandbox", "default", direct(api, token, self.ports), k8s_helper=helper)
        self._cleanup.callback(sandbox.close_connection)
        return sandbox

    @contextlib.asynccontextmanager
    async def async_sandbox(self, api="sandboxd", token=None):
        async def get_sandbox(*_):
            return {"status": {"podIPs": [LOOPBACK]}}

        helper = SimpleNamespace(get_sandbox=get_sandbox)
        sandbox = AsyncSandbox(
            "claim", "sandbox", "default", direct(api, token, self.ports), k8s_helper=helper
        )
        try:
            yield sandbox
        finally:
            await sandbox.close_connection()

    def close(self):
        self._cleanup.close()


@contextlib.contextmanager
def runtime_in(setting):
    """With no capability: as root, as nobody under a strict umask, or as nobody and PID 1 under gVisor."""
    # Nobody can reach pytest's directories, or perhaps the program's.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o777)
        wrapper = {"root": POWERLESS, "nobody": NOBODY, "gvisor": _under_gvisor}[setting]
        options = {"program": shutil.copy(SANDBOXD, directory), "env": {"PATH": PATH}}
        options["umask"] = 0o077 if setting == "nobody" else 0o022
        with contextlib.closing(Runtime(directory, wrapper=wrapper, **options)) as runtime:
            yield runtime


def _under_gvisor(directory, command):
    """On this machine's files and this test's network. What it writes stays in its memory."""
    process = {
        "args": list(map(str, command)),
        "env": [f"PATH={PATH}"],
        "cwd": "/",
        "user": {"uid": 65534, "gid": 65534},
    }
    (directory / "config.json").write_text(
        json.dumps({"ociVersion": "1.0.0", "process": process, "root": {"path": "/"}, "linux": {}})
    )
    flags = ["--network=host", "--overlay2=all:memory", "--ignore-cgroups", "--host-settings=ignore"]
    return [RUNSC, f"--root={directory}/runsc", *flags, "run", directory.name]
