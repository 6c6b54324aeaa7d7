"""The chart, installed by Helm on a real API server and kubelet, with the site's database and bucket."""

import base64
import contextlib
import functools
import hashlib
import http.server
import json
import os
import ssl
import subprocess
import threading

import httpx

from rig.api import Api
from rig.kube import CHART, program
from rig.kubelet import ARCHITECTURE, IMAGE, Kubelet, is_true
from rig.paths import BINARY, RUNSC
from rig.server import Installation
from rig.stores import Bucket
from rig.waiting import PATIENCE, until

SYSTEM, WORKERS, TEAM = "ate-system", "ate-workers", "team"
ROLES = ("operator", "control", "gateway")
CONFIGS = "/apis/ate.dev/v1/sandboxconfigs"
# The one node must hold them all, however small it is.
SMALL = {"resources": {"requests": {"cpu": "10m", "memory": "16Mi"}}}
VALUES = {
    "image": IMAGE,
    "storage": {"url": "s3://bucket", "secret": "bucket"},
    "shutdownDelaySeconds": 1,
    "control": SMALL,
    "gateway": SMALL,
    "operator": SMALL | {"args": ["--lease=4s"]},
    "access": {
        "admins": [{"kind": "ServiceAccount", "namespace": TEAM, "name": "admin"}],
        "users": [{"kind": "ServiceAccount", "namespace": TEAM, "name": "user"}],
        "secretNamespaces": ["granted"],
    },
    "workers": {"otherNamespaces": [TEAM], "args": ["--pool-memory=0"]},
    # With no Pods, since its gVisor is out of reach.
    "pool": {"enabled": True, "replicas": 0},
}


def resource(kind, name, namespace=None, version="ate.dev/v1", labels=None, annotations=None, **fields):
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    return {"apiVersion": version, "kind": kind, "metadata": metadata} | fields


def pools(namespace):
    return f"/apis/ate.dev/v1/namespaces/{namespace}/workerpools"


def eventually(condition, what):
    """As `until`, at a pace that leaves the API server some time."""
    return until(condition, what, timeout=2 * PATIENCE, interval=0.1)


class Release(Installation):
    """Client verbs go through `kubectl ate` and the kubeconfig. `api` and `gateway` dial a ready Pod."""

    def __init__(self, kubernetes):
        super().__init__()
        self.kubernetes = kubernetes
        self.directory = kubernetes.directory / "release"
        self.directory.mkdir()
        (self.directory / "kubectl-ate").symlink_to(BINARY)
        self._cleanup = contextlib.ExitStack()

    def install(self):
        kubernetes, site, enter = self.kubernetes, self.kubernetes.site, self._cleanup.enter_context
        self.kubelet = enter(contextlib.closing(Kubelet(kubernetes)))
        store = enter(contextlib.closing(Bucket(site.seaweedfs, site.network.address)))
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        database = {"url": site.postgres.new_database()}
        kubernetes.apply(
            resource("Namespace", SYSTEM, version="v1", labels=restricted),
            *(resource("Namespace", name, version="v1") for name in (TEAM, "granted")),
            *(resource("ServiceAccount", name, TEAM, "v1") for name in ("admin", "user", "stranger")),
            resource("Secret", "hibernal-database", SYSTEM, "v1", stringData=database),
            resource("Secret", "bucket", SYSTEM, "v1", stringData=store.env),
        )
        self.helm("install", "--set", f"storage.url={store.url}")
        self.runsc = self._serve_runsc()

    def helm(self, verb, *flags, namespace=SYSTEM, **options):
        words = [verb, "hibernal", CHART, "--namespace", namespace, "--values=-", *flags]
        return self.kubernetes.run("helm", *words, input=json.dumps(VALUES), **options)

    def _serve_runsc(self):
        """Returns the assets of a SandboxConfig."""
        files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=RUNSC.parent)
        server = http.server.ThreadingHTTPServer((self.kubernetes.site.network.address, 0), files)
        self._cleanup.enter_context(server)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._cleanup.callback(server.shutdown)
        url = "http://{}:{}/".format(*server.server_address) + RUNSC.name
        with RUNSC.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return {ARCHITECTURE: {"gvisor": {"url": url, "sha256": sha256}}}

    def pods(self, namespace, selector):
        return self.kubernetes.get(f"/api/v1/namespaces/{namespace}/pods", labelSelector=selector)["items"]

    def ready(self, namespace, selector, count):
        """Waits until there are just so many Pods, and all are ready."""

        def settled():
            pods = self.pods(namespace, selector)
            is_ready = all(is_true(it, "Ready") and "deletionTimestamp" not in it["metadata"] for it in pods)
            return len(pods) == count and is_ready and pods

        return eventually(settled, f"{count} ready Pods of {selector}")

    def replicas(self, role):
        return self.ready(SYSTEM, f"app.kubernetes.io/component={role}", 2)

    def address_of(self, service, port):
        """Where kube-proxy would send a connection to this port of a Service."""
        ports = self.kubernetes.get(f"/api/v1/namespaces/{SYSTEM}/services/{service}")["spec"]["ports"]
        [name] = [it["name"] for it in ports if it["port"] == port]

        def ready():
            path = f"/apis/discovery.k8s.io/v1/namespaces/{SYSTEM}/endpointslices"
            return [
                f"{endpoint['addresses'][0]}:{target['port']}"
                for it in self.kubernetes.get(path, labelSelector=f"kubernetes.io/service-name={service}")[
                    "items"
                ]
                for endpoint in it["endpoints"] or []
                for target in it["ports"]
                if endpoint["conditions"]["ready"] and target["name"] == name
            ]

        return eventually(ready, f"the Service {service}")[0]

    def credentials(self):
        path = f"/api/v1/namespaces/{SYSTEM}/secrets/hibernal-credentials"
        secret = eventually(lambda: self.kubernetes.get(path), "the credentials")
        return {name: base64.b64decode(it).decode() for name, it in secret["data"].items()}

    def client(self, service, port, **options):
        """It checks that the certificate is for the Service's name."""
        name = f"{service}.{SYSTEM}.svc"
        return httpx.Client(
            base_url=f"https://{self.address_of(service, port)}",
            verify=ssl.create_default_context(cadata=self.credentials()["ca.pem"]),
            event_hooks={"request": [lambda request: request.extensions.update(sni_hostname=name)]},
            timeout=PATIENCE,
            trust_env=False,
            **options,
        )

    @functools.cached_property
    def api(self):
        files = self.credentials()
        return Api(self.address_of("api", 443), files["ca.pem"].encode(), files["token"].strip())

    @functools.cached_property
    def gateway(self):
        headers = {"hibernal-token": self.credentials()["token"].strip()}
        return self._cleanup.enter_context(self.client("atenet-router", 443, headers=headers))

    @property
    def env(self):
        path = f"{self.directory}:{os.environ['PATH']}"
        return {"PATH": path, "HOME": self.directory, "KUBECONFIG": self.kubernetes.kubeconfig}

    def cli(self, *words, **options):
        return super().cli("ate", *words, binary=program("kubectl"), **options)

    def report(self):
        """For a test that has failed."""
        print(self.kubernetes.run("kubectl", "get", "pods,workerpools,events", "--all-namespaces").stdout)
        subprocess.run(["tail", "--verbose", "--lines=30", *self.kubelet.logs.glob("*/*/*.log")], check=False)

    def close(self):
        self._cleanup.close()
