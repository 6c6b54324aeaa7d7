"""What runs Pods: Kubernetes' own scheduler, controllers and kubelet, on Debian's containerd and runc.

The node is confined by machine.sh, and its Pods are on the site's bridge. There is no kube-proxy, so no
cluster IP works but the API server's own. DNS is a stand-in, and the image is made of this machine's files.
"""

import contextlib
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from rig.atespace import unique
from rig.dns_stand_in import DnsStandIn
from rig.kube import NODE, OWN_SERVICE, program
from rig.network import BRIDGE, SUBNET
from rig.paths import BINARY, SANDBOXD
from rig.waiting import until

IMAGE, PAUSE = "localhost/hibernal:test", "localhost/pause:test"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
CONTROLLERS = """
    deployment replicaset disruption endpointslice garbagecollector namespace serviceaccount
    root-ca-cert-publisher daemonset
"""
CGROUPS = Path("/sys/fs/cgroup")


class Kubelet:
    """One node, named `NODE`. Its containers' logs are under `logs`."""

    name = NODE
    pod_addresses = "10.77.200"
    taints = None

    def __init__(self, kubernetes):
        self.kubernetes = kubernetes
        self.address = kubernetes.site.network.address
        self.directory = kubernetes.directory / self.name
        self.directory.mkdir()
        self.logs = self.directory / "pods"
        self._cleanup = contextlib.ExitStack()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        kubernetes = self.kubernetes
        alone = [f"--kubeconfig={kubernetes.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        controllers = [
            f"--controllers={','.join(CONTROLLERS.split())}",
            f"--root-ca-file={kubernetes.authority.file}",
        ]
        for name, flags in [("kube-scheduler", alone), ("kube-controller-manager", alone + controllers)]:
            self._cleanup.callback(kubernetes.spawn(name, *flags).kill)
        self._cleanup.enter_context(contextlib.closing(DnsStandIn(kubernetes, OWN_SERVICE)))
        self._start_node()

    def _start_node(self, *within):
        kubernetes, directory = self.kubernetes, self.directory
        _write_images(directory / "images.tar")
        self._write_settings()

        cgroups = _new_cgroups(f"{unique('kubelet')}-{os.getpid()}")
        self._cleanup.callback(until, lambda: _remove_cgroups(cgroups), "the node's cgroups to empty")
        # Between the two `unshare`s, so that only the node's first process is in them.
        enter = "".join(f"echo 0 >{cgroup}/cgroup.procs && " for cgroup in cgroups) + 'exec "$@"'
        kubeconfig = kubernetes.kubeconfig_for(kubernetes.tokens[f"system:node:{self.name}"])
        command = [
            *within,
            *("unshare", "--mount", "--pid", "--kill-child", "--mount-proc", "--uts", "--ipc"),
            *("sh", "-c", enter, "enter", "unshare", "--cgroup"),
            *(Path(__file__).with_name("machine.sh"), directory, program("kubelet")),
            *(f"--config={directory}/kubelet.json", f"--kubeconfig={kubeconfig}"),
            *(f"--hostname-override={self.name}", f"--node-ip={self.address}"),
        ]
        with (directory / "kubelet.log").open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        self._cleanup.callback(self._process.wait)
        self._cleanup.callback(self._process.kill)

        def is_ready():
            assert self._process.poll() is None, (directory / "kubelet.log").read_text()
            return is_true(kubernetes.get(f"/api/v1/nodes/{self.name}") or {}, "Ready")

        until(is_ready, "the node", interval=0.1)
        # The controller that would lift this also evicts Pods from a node that a busy machine makes late.
        kubernetes.patch(f"/api/v1/nodes/{self.name}", {"spec": {"taints": self.taints}})

    def _write_settings(self):
        kubernetes, directory = self.kubernetes, self.directory
        (directory / "containerd.toml").write_text(f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE}"
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{directory}/networks"}}
        """)
        first, last = f"{self.pod_addresses}.1", f"{self.pod_addresses}.254"
        addresses = {"subnet": str(SUBNET), "rangeStart": first, "rangeEnd": last}
        bridge = {"type": "bridge", "bridge": BRIDGE, "ipam": {"type": "host-local", "ranges": [[addresses]]}}
        network = {"cniVersion": "1.0.0", "name": "site", "plugins": [bridge]}
        (directory / "networks").mkdir()
        (directory / "networks/site.conflist").write_text(json.dumps(network))
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": self.address,
            "tlsCertFile": str(kubernetes.leaf.cert_file),
            "tlsPrivateKeyFile": str(kubernetes.leaf.key_file),
            "authentication": {
                "x509": {"clientCAFile": str(kubernetes.authority.file)},
                "webhook": {"enabled": False},
            },
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "podLogsDir": str(self.logs),
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            "clusterDNS": [OWN_SERVICE],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "nodeStatusUpdateFrequency": "2s",
            "makeIPTablesUtilChains": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "localStorageCapacityIsolation": False,
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "healthzPort": 0,
        }
        (directory / "kubelet.json").write_text(json.dumps(settings))

    def close(self):
        self._cleanup.close()


def is_true(resource, condition):
    conditions = resource.get("status", {}).get("conditions", [])
    return any((it["type"], it["status"]) == (condition, "True") for it in conditions)


def _write_images(path):
    """As `docker save` would: the program under test, and a first process for Pods that reaps orphans."""
    programs = {"/usr/local/bin/hibernal": BINARY}
    programs |= {f"/bin/{name}": shutil.which(name) for name in ("mkfifo", "mkfs.ext4", "sh", "sleep")}
    programs |= {f"/bin/{name}": shutil.which(name) for name in ("cat", "echo", "id", "ls", "mkdir")}
    linked = subprocess.check_output(["ldd", *programs.values()], text=True)
    programs |= {f"/usr/local/bin/{SANDBOXD.name}": SANDBOXD} if SANDBOXD.exists() else {}
    others = ["/etc/mke2fs.conf", "/etc/ssl/certs/ca-certificates.crt", *re.findall(r"(/\S+) \(0x", linked)]
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as files:
        for name, source in (programs | {it: it for it in others}).items():
            files.add(source, name)
        # `runsc` builds its root there.
        files.add("/tmp", recursive=False)
    root = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getbuffer()).hexdigest()}"]}
    commands = {
        IMAGE: ["hibernal"],
        PAUSE: ["sh", "-c", "trap exit TERM; while :; do sleep 1000 & wait; done"],
    }
    members, manifest = {"layer.tar": layer.getvalue()}, []
    for number, (name, command) in enumerate(commands.items()):
        config = {"Entrypoint": command, "Env": ["PATH=/usr/local/bin:/bin"]}
        image = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": root, "config": config}
        members[f"{number}.json"] = json.dumps(image).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": ["layer.tar"]})
    members["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def _new_cgroups(name):
    """One in each hierarchy, under this process's own where the kernel allows that."""
    if (CGROUPS / "cgroup.controllers").exists():
        cgroups = [CGROUPS / name]
    else:
        own = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        cgroups = [
            CGROUPS / (controllers.removeprefix("name=") or "unified") / path[1:] / name
            for _, controllers, path in own
        ]
    for cgroup in cgroups:
        cgroup.mkdir()
        # A new cpuset of version 1 has no CPU.
        if (cgroup / "tasks").exists():
            for file in (*cgroup.glob("cpuset.cpus"), *cgroup.glob("cpuset.mems")):
                file.write_text((cgroup.parent / file.name).read_text())
    return cgroups


def _remove_cgroups(cgroups):
    for cgroup in cgroups:
        for directory, _, _ in os.walk(cgroup, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(directory)
    return not any(cgroup.exists() for cgroup in cgroups)
