"""A node whose containerd runs Pods in gVisor: through its own shim, and the wrapper of Pod snapshots.

It lives in a user namespace, as a rootless node does. Elsewhere the shim does not start without
CAP_SYS_RESOURCE, to lower its OOM score, and a machine that runs these tests may lack that.
"""

import json
import os
import subprocess
from pathlib import Path

from rig.internet import ip
from rig.kube import GVISOR_NODES
from rig.kubelet import Kubelet
from rig.network import BRIDGE, SUBNET, hardware_address
from rig.paths import RUNSC

HANDLER = "runsc-snapshots"
STATE = "/var/lib/hibernal-pods"
LABEL = {"gvisor": "true"}
TAINT = {"key": "gvisor", "effect": "NoSchedule"}


class GvisorNode(Kubelet):
    """It needs the first node's scheduler."""

    taints = (TAINT,)

    def __init__(self, kubernetes, number=0):
        self.name = GVISOR_NODES[number]
        self.own_address, self.pod_addresses = f"10.77.203.{1 + number}", f"10.77.{202 + 2 * number}"
        super().__init__(kubernetes)

    def _start(self):
        self.address = self.own_address
        programs = self.directory / "bin"
        programs.mkdir()
        self._runsc = programs / "runsc"
        self.use_runsc(RUNSC)
        (programs / "containerd-shim-runsc-v1").symlink_to(os.environ["HIBERNAL_RUNSC_SHIM"])
        path = f"PATH={programs}:{os.environ['CONTAINERD_BIN']}:{os.environ['PATH']}"
        self._cleanup.callback(self.kubernetes.http.delete, f"/api/v1/nodes/{self.name}")
        self._start_node(*self._make_namespaces(), "env", path)
        self.kubernetes.patch(f"/api/v1/nodes/{self.name}", {"metadata": {"labels": LABEL}})

    def _make_namespaces(self):
        """Returns what runs a command in them. The node's bridge is joined to the site's."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(["unshare", "--user", "--net", "sh", "-c", "echo; read _"], **pipes)
        self._cleanup.enter_context(holder)
        holder.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text("0 0 65536")
        within = ["nsenter", f"--target={holder.pid}", "--user", "--net"]
        ip(f"link add to-{self.name} up master {BRIDGE} type veth peer name eth0 netns {holder.pid}")
        commands = f"""
            link add {BRIDGE} address {hardware_address(self.address)} up type bridge
            link set eth0 up master {BRIDGE}
            link set lo up
            address add {self.address}/{SUBNET.prefixlen} dev {BRIDGE}
        """
        subprocess.run([*within, "ip", "-batch", "-"], input=commands.strip(), text=True, check=True)
        return within

    def _write_settings(self):
        super()._write_settings()
        directory = self.directory
        with (directory / "containerd.toml").open("a") as settings:
            settings.write(f"""
                [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
                runtime_type = "io.containerd.runc.v2"
                [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{HANDLER}]
                runtime_type = "io.containerd.runsc.v1"
                options.TypeUrl = "io.containerd.runsc.v1.options"
                options.ConfigPath = "{directory}/runsc.toml"
            """)
        (directory / "runsc.toml").write_text(f"""
            binary_name = "{STATE}/hibernal-runsc"
            runsc_config = {{host-settings = "ignore"}}
        """)
        more = {"featureGates": {"KubeletInUserNamespace": True}, "registerWithTaints": self.taints}
        settings = directory / "kubelet.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | more))

    def path(self, path):
        """One of the node's own files, as it is reached from outside."""
        return Path(f"/proc/{self._process.pid}/root{path}")

    def use_runsc(self, program):
        self._runsc.unlink(missing_ok=True)
        self._runsc.symlink_to(program)

    def images(self, *words):
        """Runs `ctr images`."""
        address = f"--address={self.path('/run/containerd/containerd.sock')}"
        subprocess.run(["ctr", address, "--namespace=k8s.io", "images", *words], check=True)
