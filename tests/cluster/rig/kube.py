"""A real Kubernetes API server and etcd, with the chart's CRDs. rig/kubelet.py adds what runs Pods."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx
import yaml
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import NoEncryption, PrivateFormat

from rig.atespace import unique
from rig.certificates import PEM, Authority
from rig.network import SUBNET
from rig.paths import ROOT
from rig.pausing import paused
from rig.waiting import PATIENCE, until

CHART = ROOT / "deploy/helm/hibernal"
NODE, GVISOR_NODES = "machine", ("gvisor", "gvisor-2")
# Within the site's network, so that Pods reach the first of them with no kube-proxy.
SERVICES, OWN_SERVICE = "10.77.201.0/24", "10.77.201.1"
USERS = {"admin": "system:masters"} | {f"system:node:{it}": "system:nodes" for it in (NODE, *GVISOR_NODES)}
ETCD = "http://127.0.0.1:2379"


def program(name):
    return Path(os.environ["KUBERNETES_BIN"]) / name


class Kubernetes:
    """It has a host of its own, which every other reaches. `kubeconfig` and `http` are an administrator's."""

    def __init__(self, site):
        self.site = site
        self.directory = site.directory / unique("kubernetes")
        self.directory.mkdir()
        self.host = site.network.host()
        self.url = f"https://{self.host.address}"
        self.authority = Authority(self.directory)
        self.tokens = {user: secrets.token_hex() for user in USERS}
        self.kubeconfig = self.kubeconfig_for(self.tokens["admin"])
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {self.tokens['admin']}"},
            verify=ssl.create_default_context(cafile=self.authority.file),
            timeout=PATIENCE,
            trust_env=False,
        )
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self.http)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        address = f"{OWN_SERVICE}/{SUBNET.prefixlen}"
        subprocess.run(self.host.command("ip", "address", "add", address, "dev", "eth0"), check=True)
        # In memory, since etcd syncs every write.
        (state := self.directory / "etcd").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "etcd", state], check=True)
        self._cleanup.callback(subprocess.run, ["umount", "--lazy", state], check=True)
        self.spawn(
            "etcd", f"--data-dir={state}/data", "--logger=zap", "--log-level=error", "--election-timeout=500"
        )

        signer, tokens = self.directory / "accounts.key", self.directory / "tokens.csv"
        key = ec.generate_private_key(ec.SECP256R1())
        signer.write_bytes(key.private_bytes(PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()))
        tokens.write_text("".join(f"{self.tokens[it]},{it},{it},{group}\n" for it, group in USERS.items()))
        self.leaf = self.authority.issue(self.host.address, OWN_SERVICE, self.site.network.address)
        flags = f"""
            --etcd-servers={ETCD} --secure-port=443 --advertise-address={self.host.address}
            --tls-cert-file={self.leaf.cert_file} --tls-private-key-file={self.leaf.key_file}
            --kubelet-client-certificate={self.leaf.cert_file} --kubelet-client-key={self.leaf.key_file}
            --kubelet-preferred-address-types=InternalIP --service-cluster-ip-range={SERVICES}
            --service-account-key-file={signer} --service-account-signing-key-file={signer}
            --service-account-issuer={self.url} --token-auth-file={tokens} --authorization-mode=Node,RBAC
            --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement
            --allow-privileged --enable-priority-and-fairness=false
        """
        server = self._server = self.spawn("kube-apiserver", *flags.split())

        def is_ready():
            assert server.poll() is None, (self.directory / "kube-apiserver.log").read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        until(is_ready, "the API server", interval=0.1)
        for file in (CHART / "crds").iterdir():
            definition = yaml.safe_load(file.read_text())
            self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        for file in (CHART / "crds").iterdir():
            until(lambda file=file: self.get(f"/apis/ate.dev/v1/{file.stem}"), file.stem)

    def paused(self):
        return paused(self._server)

    def spawn(self, name, *flags):
        """Runs one of Kubernetes' programs on its host, until `close`."""
        with (self.directory / f"{name}.log").open("a") as log:
            process = subprocess.Popen(self.host.command(program(name), *flags), stdout=log, stderr=log)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def kubeconfig_for(self, token):
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": self.url, "certificate-authority": str(self.authority.file)},
                }
            ],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        file = self.directory / unique("kubeconfig")
        file.write_text(yaml.safe_dump(settings))
        return file

    def get(self, path, **parameters):
        """The object or list, or None if there is none."""
        reply = self.http.get(path, params=parameters)
        return None if reply.status_code == 404 else _body(reply)

    def create(self, path, body):
        return _body(self.http.post(path, json=body))

    def patch(self, path, body):
        headers = {"content-type": "application/merge-patch+json"}
        return _body(self.http.patch(path, json=body, headers=headers))

    def delete(self, path, **parameters):
        return _body(self.http.delete(path, params=parameters))

    def token(self, namespace, account, *audiences, **spec):
        """A service account's. With no audience, it is for the API server."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {"audiences": audiences} | spec})["status"]["token"]

    def apply(self, *objects):
        self.run("kubectl", "apply", "--validate=false", "-f-", input="\n".join(map(json.dumps, objects)))

    def run(self, name, *words, check=True, **options):
        """Runs kubectl or Helm as the administrator."""
        env = {"KUBECONFIG": self.kubeconfig, "HOME": self.directory, "PATH": os.environ["PATH"]}
        defaults = {"env": env, "capture_output": True, "text": True, "timeout": PATIENCE}
        done = subprocess.run([program(name), *words], check=False, **defaults | options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def close(self):
        self._cleanup.close()


def _body(reply):
    assert reply.is_success, reply.text
    return reply.json()
