"""The chart, the operator and `kubectl ate`, on a real API server, scheduler, kubelet and containerd."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from rig.api import Api, ate, refused
from rig.atespace import Atespace, unique
from rig.cli import assert_failed, table
from rig.kube import CHART, NODE
from rig.kubelet import IMAGE
from rig.paths import BINARY, ROOT, RUNSC
from rig.release import CONFIGS, ROLES, SYSTEM, TEAM, WORKERS, Release, eventually, pools, resource
from rig.snapshots import is_stored

MAIN = "ate.dev/worker-pool=main"
RESOURCES = {
    "limits": {"cpu": "4", "memory": "2Gi", "ephemeral-storage": "8Gi"},
    "requests": {"cpu": "10m", "memory": "16Mi", "ephemeral-storage": "0"},
}
PROTECTION = ["sandboxconfig.ate.dev/workerpool-protection"]
IS_DEFAULT = {"sandboxconfig.ate.dev/is-class-default": "true"}
TEXT = {"capture_output": True, "text": True, "check": False}
LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases/hibernal-operator"


def pool(name, config=None, sandbox_class="gvisor", labels=None, **fields):
    classes = [{"name": sandbox_class, "configRef": config and {"name": config}}]
    spec = {"replicas": 0, "workerImage": IMAGE, "sandboxClasses": classes} | fields
    return resource("WorkerPool", name, labels=labels, spec=spec)


def config(name, assets=None, annotations=None, **fields):
    spec = {"defaultVersion": "v1", "versions": [{"name": "v1", "assets": assets}]} | fields
    return resource("SandboxConfig", name, annotations=annotations, spec=spec)


def asset(url, name="gvisor", architecture="amd64", sha256="0" * 64):
    return {architecture: {name: {"url": url, "sha256": sha256}}}


@pytest.fixture(scope="module")
def installed(kubernetes):
    with contextlib.closing(Release(kubernetes)) as release:
        release.install()
        kubernetes.create(CONFIGS, config("local", release.runsc))
        template = {"resources": RESOURCES, "labels": {"owner": "tests"}}
        kubernetes.create(
            pools(TEAM), pool("main", "local", labels={"zone": "a"}, replicas=2, template=template)
        )
        yield release


@pytest.fixture
def release(installed, request):
    failed = request.session.testsfailed
    yield installed
    if request.session.testsfailed > failed:
        installed.report()


@pytest.fixture(scope="module")
def resident(installed):
    """An actor of the pool `main`, with something in its memory."""
    installed.ready(TEAM, MAIN, 2)
    space = Atespace(installed)
    actor = space.actor(space.template(golden=False), worker_selector={"match_labels": {"zone": "a"}})
    actor.sh("kept=memory")
    return actor


def name_of(it):
    return it["metadata"]["name"]


def pod_of(actor):
    return actor.status.worker_assignment.worker_pod


def workers(release):
    return {it.worker_pod: it for it in release.api.ListWorkers().workers}


def sandboxes_within(pod_uid):
    """The cgroups of sandboxes that have a process, under one of this Pod's containers."""
    files = Path("/proc").glob("[0-9]*/cgroup")
    lines = subprocess.run(["grep", "-sh", pod_uid, *files], **TEXT).stdout
    return re.findall(rf"^0::.*/pod{pod_uid}/\w+/hibernal-.*", lines, re.MULTILINE)


def wait_for_status(kubernetes, name, resolved, served, uses=None, namespace=WORKERS):
    """`resolved` and `served` are the conditions' reasons."""

    def matches():
        it = kubernetes.get(f"{pools(namespace)}/{name}")
        [status] = it.get("status", {}).get("sandboxClasses", [{}])
        found = [(it["type"], it["status"], it["reason"]) for it in status.get("conditions", [])]
        wanted = [(it, str(it == why), why) for it, why in [("Resolved", resolved), ("Served", served)]]
        return found == wanted and status.get("configRef", {}).get("name") == uses and status

    return eventually(matches, f"pool {name} to be {resolved} and {served}, on {uses}")


def deployment(kubernetes, name, namespace=WORKERS):
    return kubernetes.get(f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}")


# The first few need no Pod, and so run while those start.


@pytest.mark.parametrize(
    ("invalid", "phrase"),
    [
        (pool("bad", replicas=-1), "spec.replicas"),
        (pool("bad", replicas=None), "spec.replicas: Required"),
        (pool("bad", workerImage=""), "spec.workerImage"),
        (pool("bad", sandboxClasses=[]), "at least 1"),
        (pool("bad", sandboxClasses=[{"name": "gvisor"}, {"name": "microvm"}]), "at most 1"),
        (pool("bad", sandbox_class="runc"), "Unsupported value"),
        (pool("bad.name"), "no dot"),
        (pool("bad", template={"labels": {"ate.dev/worker-pool": "other"}}), "reserved"),
        (pool("bad", template={"annotations": {"x.ate.dev/y": ""}}), "reserved"),
        (pool("bad", template={"labels": {"a b": "c"}}), "each key must be a name"),
        (pool("bad", template={"labels": {f"k{it}": "" for it in range(65)}}), "at most 64"),
        (pool("bad", template={"tolerations": [{}] * 17}), "at most 16"),
        (pool("bad", template={"resources": {"limits": {"memory": "2 gigs"}}}), "limits.memory"),
        (config("bad", defaultVersion="v2"), "an enabled version"),
        (config("bad", versions=[{"name": "v1", "state": "Disabled"}]), "an enabled version"),
        (config("bad", versions=[{"name": "v1"}] * 2), "Duplicate"),
        (config("bad", asset("https://a.test/runsc", architecture="x86_64")), "amd64 or arm64"),
        (config("bad", asset("https://a.test/runsc", name="runsc")), "needs the asset gvisor"),
        (config("bad", asset("https://a.test/runsc"), sandboxClass="microvm"), "kata-kernel"),
        (config("bad", asset("https://a.test/runsc", sha256="abc")), "sha256"),
        (resource("CSIDriverConfig", "bad", spec={"driverName": "d", "controllerEndpoint": "d:1"}), "tcp://"),
    ],
)
def test_an_invalid_resource_is_refused(installed, kubernetes, invalid, phrase):
    is_pool = invalid["kind"] == "WorkerPool"
    path = pools(WORKERS) if is_pool else f"/apis/ate.dev/v1/{invalid['kind'].lower()}s"
    reply = kubernetes.http.post(path, json=invalid)
    assert reply.status_code == 422
    assert phrase in reply.json()["message"]


def test_the_chart_refuses_values_that_are_wrong_or_unsafe(release):
    for flags, phrase in [
        (["--set=storage.url=/tmp"], "storage/url"),
        (["--set=control.replica=3"], "replica"),
        (["--set=workers.otherNamespaces={ate-system}"], "workers cannot be in ate-system"),
        (["--set=access.secretNamespaces={ate-system}"], "holds Hibernal's own Secrets"),
        (["--namespace=default"], "--namespace ate-system"),
    ]:
        assert phrase in release.helm("template", *flags, check=False).stderr


def test_the_charts_options_and_the_guides_examples_are_valid(release, kubernetes):
    options = "tlsSecret=tls,domain=a.test,preview={ALL},gateway.service.type=LoadBalancer"
    options += ",access.credentialConfig.grants[0].atespace=demo,control.nodeSelector.a=b"
    blocks = re.findall(r"```yaml\n(apiVersion.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    assert len(blocks) >= 3
    manifests = "\n---\n".join([release.helm("template", f"--set={options}").stdout, *blocks])
    strictly = ["--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict"]
    objects = [it for it in yaml.safe_load_all(manifests) if it]
    for it in objects:
        it["metadata"].setdefault("namespace", SYSTEM)
    kubernetes.run("kubectl", "apply", *strictly, "-f-", input=yaml.safe_dump_all(objects))


def test_the_default_config_names_the_pinned_gvisor(installed, kubernetes):
    [version] = kubernetes.get(f"{CONFIGS}/gvisor-default")["spec"]["versions"]
    assert set(version["assets"]) == {"amd64", "arm64"}
    pins = (ROOT / "crates/cli/src/server/runsc.rs").read_text()
    for it in version["assets"].values():
        assert it["gvisor"]["sha256"] in pins
        assert f'RELEASE: &str = "{it["gvisor"]["url"].split("/")[-3]}"' in pins
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] in subprocess.check_output([BINARY, "--version"], text=True)


def test_each_account_has_only_the_rights_that_it_needs(installed, kubernetes):
    def may(account, verb, what, namespace, name=""):
        wanted = {"verb": verb, "namespace": namespace, "name": name}
        wanted |= dict(zip(("resource", "group"), what.split(".", 1), strict=False))
        spec = {"user": f"system:serviceaccount:{account}", "resourceAttributes": wanted}
        review = kubernetes.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return review["status"]["allowed"]

    control, operator = f"{SYSTEM}:ate-api-server", f"{SYSTEM}:ate-controller"
    assert may(control, "get", "secrets", "granted")
    assert may(operator, "create", "deployments.apps", TEAM)
    for account in (control, operator, f"{SYSTEM}:atenet-router", f"{TEAM}:ateworker", f"{TEAM}:user"):
        assert not may(account, "get", "secrets", TEAM), account
        assert not may(account, "get", "secrets", SYSTEM, "hibernal-database"), account
        assert not may(account, "create", "deployments.apps", SYSTEM), account
        assert not may(account, "create", "deployments.apps", "default"), account
        for verb in ("patch", "update", "delete"):
            assert not may(account, verb, "secrets", SYSTEM, "hibernal-credentials"), account


def test_a_pool_says_why_it_has_no_config_and_keeps_the_last(release, kubernetes):
    kubernetes.create(pools(WORKERS), pool("named", "late"))
    wait_for_status(kubernetes, "named", "SandboxConfigNotFound", "NotResolved")
    assert not deployment(kubernetes, "named")
    kubernetes.create(CONFIGS, config("late", sandboxClass="microvm"))
    wait_for_status(kubernetes, "named", "SandboxClassMismatch", "NotResolved")
    kubernetes.patch(f"{CONFIGS}/late", {"spec": {"sandboxClass": "gvisor"}})
    wait_for_status(kubernetes, "named", "Resolved", "Served", uses="late")

    assert kubernetes.delete(f"{CONFIGS}/late")["metadata"]["finalizers"] == PROTECTION
    wait_for_status(kubernetes, "named", "SandboxConfigDeleting", "Served", uses="late")
    other_class = {"spec": {"sandboxClasses": [{"name": "microvm"}]}}
    with pytest.raises(AssertionError, match="cannot change"):
        kubernetes.patch(f"{pools(WORKERS)}/named", other_class)
    assert deployment(kubernetes, "named")["metadata"]["ownerReferences"][0]["name"] == "named"
    kubernetes.delete(f"{pools(WORKERS)}/named")
    eventually(lambda: not kubernetes.get(f"{CONFIGS}/late"), "the config to go")
    eventually(lambda: not deployment(kubernetes, "named"), "the Deployment to go")


def test_a_pool_with_no_config_follows_the_newest_default(release, kubernetes):
    def flags():
        return deployment(kubernetes, "default")["spec"]["template"]["spec"]["containers"][0]["args"]

    wait_for_status(kubernetes, "default", "Resolved", "Served", uses="gvisor-default")
    # Its name wins a tie, as times are in whole seconds.
    kubernetes.create(CONFIGS, config("a-newer", asset("gs://mirror/runsc"), IS_DEFAULT))
    wait_for_status(kubernetes, "default", "Resolved", "Served", uses="a-newer")
    assert f"--gvisor=amd64,{'0' * 64},https://storage.googleapis.com/mirror/runsc" in flags()
    old = f"{CONFIGS}/gvisor-default"
    eventually(lambda: not kubernetes.get(old)["metadata"].get("finalizers"), "the old one to be let go")

    archive = {"versions": [{"name": "v1", "assets": asset("gs://mirror/gvisor.tar.zstd")}]}
    kubernetes.patch(f"{CONFIGS}/a-newer", {"spec": archive})
    wait_for_status(kubernetes, "default", "Resolved", "AssetNotServed", uses="a-newer")
    assert "tar.zstd" not in str(flags())
    kubernetes.delete(f"{CONFIGS}/a-newer")
    wait_for_status(kubernetes, "default", "Resolved", "Served", uses="gvisor-default")
    eventually(lambda: not kubernetes.get(f"{CONFIGS}/a-newer"), "the newer one to go")


def test_a_pool_of_microvms_gives_its_workers_the_class_and_its_assets(release, kubernetes):
    used = ["cloud-hypervisor", "kata-kernel", "kata-image"]
    assets = {name: asset(f"https://a.test/{name}", name)["amd64"][name] for name in [*used, "virtiofsd"]}
    kubernetes.create(CONFIGS, config("machines", {"amd64": assets}, sandboxClass="microvm"))
    kubernetes.create(pools(WORKERS), pool("machines", "machines", sandbox_class="microvm"))
    wait_for_status(kubernetes, "machines", "Resolved", "Served", uses="machines")
    flags = deployment(kubernetes, "machines")["spec"]["template"]["spec"]["containers"][0]["args"]
    assert "--sandbox-class=microvm" in flags
    assert [it for it in flags if "a.test" in it] == [
        f"--{it}=amd64,{'0' * 64},https://a.test/{it}" for it in used
    ]
    kubernetes.delete(f"{pools(WORKERS)}/machines")
    kubernetes.delete(f"{CONFIGS}/machines")


def test_a_pool_that_cannot_or_may_not_have_pods_says_so(release, kubernetes):
    unlisted = {"serviceAccountName": "admin"}
    backward = {"limits": {"cpu": 1}, "requests": {"cpu": 2}}
    for namespace, it, *status in [
        (
            WORKERS,
            pool("vm", sandbox_class="microvm"),
            "DefaultConfigNotFound",
            "NotResolved",
            None,
        ),
        ("default", pool("stray", "local"), "Resolved", "AccountNotAllowed", "local"),
        (TEAM, pool("as", "local", template=unlisted), "Resolved", "AccountNotAllowed", "local"),
        (TEAM, pool("odd", "local", template={"resources": backward}), "Resolved", "WriteFailed", "local"),
    ]:
        kubernetes.create(pools(namespace), it)
        wait_for_status(kubernetes, name_of(it), *status, namespace=namespace)
        assert not deployment(kubernetes, name_of(it), namespace)
        kubernetes.delete(f"{pools(namespace)}/{name_of(it)}")


def test_the_charts_pods_run_under_the_restricted_standard(release):
    for role in ROLES:
        for pod in release.replicas(role):
            assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
            assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert set(release.credentials()) == {"ca.pem", "ca.key", "token", "snapshot.keys"}
    with release.client("idp", 443) as issuer:
        assert (
            issuer.get("/.well-known/openid-configuration").json()["issuer"] == "https://idp.ate-system.svc"
        )
    with release.client("atenet-router", 8444, headers=release.gateway.headers) as connect:
        assert connect.get("/").status_code == 405


def test_a_pool_yields_workers_that_run_an_actor(release, kubernetes, resident):
    pods, found = release.ready(TEAM, MAIN, 2), workers(release)
    assert set(found) == set(map(name_of, pods))
    for pod in pods:
        worker = found[name_of(pod)]
        assert (worker.worker_namespace, worker.worker_pool, worker.node_name) == (TEAM, "main", NODE)
        assert (worker.worker_pod_uid, *worker.status.ips) == (pod["metadata"]["uid"], pod["status"]["podIP"])
        assert worker.labels == {"zone": "a", "ate.dev/worker-pool": "main"}
        assert (worker.status.capacity.cpu_millicores, worker.status.capacity.memory_bytes) == (4000, 2 << 30)
        assert pod["metadata"]["labels"]["owner"] == "tests"
        assert "--disk=$(DISK)" in pod["spec"]["containers"][0]["args"]
    assert resident.sh("echo $kept") == "memory"

    assert sandboxes_within(resident.status.worker_assignment.worker_pod_uid)
    scale = f"{pools(TEAM)}/main/scale"
    eventually(lambda: kubernetes.get(scale)["status"] == {"replicas": 2, "selector": MAIN}, "its status")


def test_a_node_runs_only_the_gvisor_whose_digest_it_is_given(release, tmp_path):
    def refusal(architecture, sha256, url):
        flags = [f"--data-dir={tmp_path}/data", f"--ca-file={tmp_path}/absent.pem", "--control=127.0.0.1:1"]
        flags += [
            "--node-addr=127.0.0.1:0",
            "--relay-addr=127.0.0.1:0",
            f"--gvisor={architecture},{sha256},{url}",
        ]
        return subprocess.run([BINARY, "node", *flags], timeout=60, **TEXT)

    [(architecture, assets)] = release.runsc.items()
    sha256, listing = assets["gvisor"]["sha256"], assets["gvisor"]["url"].removesuffix(RUNSC.name)
    assert_failed(refusal(architecture, "0" * 64, listing), "cannot download", "0" * 64)
    other = {"amd64": "arm64", "arm64": "amd64"}[architecture]
    assert_failed(refusal(other, sha256, listing), f"no --gvisor is for {architecture}")
    # The one that is installed has this digest, so it downloads nothing and goes on to join.
    assert_failed(refusal(architecture, sha256, listing), "absent.pem")


def test_a_pools_labels_reach_its_workers_with_no_restart(release, kubernetes):
    before = set(map(name_of, release.ready(TEAM, MAIN, 2)))
    kubernetes.patch(f"{pools(TEAM)}/main", {"metadata": {"labels": {"disk": "fast"}}})
    eventually(lambda: all(it.labels.get("disk") for it in workers(release).values()), "the label")
    assert deployment(kubernetes, "main", TEAM)["metadata"]["generation"] == 1
    assert set(workers(release)) == before


def test_the_metric_is_for_those_whom_rbac_allows(release, kubernetes, resident):
    def scrape(token):
        with release.client("operator", 9090, headers={"authorization": f"Bearer {token}"}) as operator:
            return operator.get("/metrics")

    assert scrape("wrong").status_code == 401
    assert scrape(kubernetes.token(TEAM, "stranger")).status_code == 403
    lines = scrape(kubernetes.tokens["admin"]).text.splitlines()
    # The actor's limits are half of a worker's CPU and a quarter of its memory.
    for name, value in [("workers", 2), ("actors", 1), ("busy_workers", 0.5)]:
        assert f'hibernal_pool_{name}{{pool_namespace="{TEAM}",pool="main"}} {value}' in lines


def test_kubectl_ate_acts_with_what_the_users_rbac_allows(release, kubernetes):
    def as_account(name, *words, **options):
        file = kubernetes.kubeconfig_for(kubernetes.token(TEAM, name))
        return release.cli("--kubeconfig", file, "--context", "test", "whoami", *words, **options)

    [row] = table(as_account("admin"))
    assert (row["USER"], row["GLOBAL ROLE"]) == (f"system:serviceaccount:{SYSTEM}:ate-client", "owner")
    assert_failed(as_account("stranger", check=False), "hibernal-ca", "forbidden")
    assert_failed(as_account("user", check=False), "--token-file", "hibernal-admin")
    own = kubernetes.token(TEAM, "user", "api.ate-system.svc")
    [row] = table(as_account("user", "--token-file=-", input=own))
    assert (row["USER"], row["GLOBAL ROLE"]) == (f"system:serviceaccount:{TEAM}:user", "<none>")

    address, ca = release.address_of("api", 443), release.credentials()["ca.pem"].encode()
    for audience in ([], ["hibernal"]):
        with refused("UNAUTHENTICATED", "api.ate-system.svc"):
            Api(address, ca, kubernetes.token(SYSTEM, "ate-client", *audience)).ListAtespaces()


def test_saved_settings_come_before_the_kubeconfig_unless_a_flag_names_it(release, tmp_path):
    address = release.address_of("api", 443)
    assert table(release.cli("whoami", "--endpoint", address))[0]["API"] == address
    assert_failed(release.cli("whoami", "--context=other", check=False), "kubeconfig", "other")

    for name, text in release.credentials().items():
        (tmp_path / name).write_text(text)
    settings = {
        "api": address,
        "gateway": "",
        "ca_file": f"{tmp_path}/ca.pem",
        "token_file": f"{tmp_path}/token",
    }
    (tmp_path / "hibernal").mkdir()
    (tmp_path / "hibernal/client.json").write_text(json.dumps(settings))
    saved = release.env | {"XDG_CONFIG_HOME": tmp_path}
    assert table(release.cli("whoami", env=saved))[0]["USER"] == "<installation token>"
    assert table(release.cli("whoami", "--context=test", env=saved))[0]["USER"].endswith("ate-client")
    assert_failed(subprocess.run([BINARY, "whoami"], env=release.env, **TEXT), "client.json")


def test_kubectl_ate_proxies_through_a_gateway(release, resident):
    words = ["proxy", "actor", resident.name, "0:80", "-a", resident.ref["atespace"]]
    plug_in = release.directory / "kubectl-ate"
    with subprocess.Popen([plug_in, *words], env=release.env, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            address = proxy.stdout.readline().split()[2]
            assert httpx.get(f"http://{address}/readyz", timeout=60, trust_env=False).text == "ok\n"
        finally:
            proxy.kill()


def test_an_evicted_worker_hands_its_actor_over_with_its_memory(release, kubernetes, resident):
    release.ready(TEAM, MAIN, 2)
    evicted = pod_of(resident)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
    path = f"/api/v1/namespaces/{TEAM}/pods/{evicted}"
    # The disruption budget refuses until its controller has counted the Pods.
    eventually(lambda: kubernetes.http.post(f"{path}/eviction", json=eviction).is_success, "the eviction")

    def has_gone():
        assert resident.sh("echo $kept") == "memory"
        return not kubernetes.get(path)

    eventually(has_gone, "the Pod to go")
    assert pod_of(resident) != evicted
    pods = release.ready(TEAM, MAIN, 2)
    assert set(workers(release)) == set(map(name_of, pods))
    assert all(it.labels["disk"] == "fast" for it in workers(release).values())


def test_a_pool_shrinks_by_its_emptiest_worker_and_rolls_out_without_loss(release, kubernetes, resident):
    home = pod_of(resident)
    path, cost = f"/api/v1/namespaces/{TEAM}/pods/{home}", "controller.kubernetes.io/pod-deletion-cost"
    eventually(lambda: kubernetes.get(path)["metadata"]["annotations"].get(cost) == "1", "its cost")
    kubernetes.patch(f"{pools(TEAM)}/main/scale", {"spec": {"replicas": 1}})
    assert [*map(name_of, release.ready(TEAM, MAIN, 1))] == [home] == [pod_of(resident)]

    kubernetes.patch(f"{pools(TEAM)}/main", {"spec": {"template": {"annotations": {"rolled": "out"}}}})

    def has_gone():
        assert resident.sh("echo $kept") == "memory"
        return not kubernetes.get(path)

    eventually(has_gone, "the rollout")
    assert [*workers(release)] == [pod_of(resident)] != [home]


def test_a_worker_whose_process_is_killed_comes_back_with_its_snapshots(release, kubernetes, resident):
    resident.checkpoint()
    pod, uid = pod_of(resident), resident.status.worker_assignment.worker_pod_uid
    # The node is the first `hibernal` in its Pod.
    kill = """cd /proc; for it in ? ?? ???; do
        read name <$it/comm && [ $name = hibernal ] && kill -9 $it && break
    done"""
    kubernetes.run("kubectl", "exec", "-n", TEAM, pod, "--", "sh", "-c", kill, check=False)
    resident.wait_for("CRASHED")
    assert not sandboxes_within(uid)
    resident.revert()
    release.ready(TEAM, MAIN, 1)
    assert resident.sh("echo $kept") == "memory"
    assert pod_of(resident) == pod


@pytest.mark.parametrize("proof", ["kubelet", "taint", "node deleted"])
def test_a_worker_is_deleted_only_on_proof_that_its_pod_is_dead(release, kubernetes, proof):
    """The Node has no kubelet, like one that is cut off. Its Pod and the worker's record are made here."""
    name = unique("far")
    kubernetes.create("/api/v1/nodes", {"metadata": {"name": name}, "spec": {"unschedulable": True}})
    metadata = {"name": name, "labels": {"ate.dev/worker-pool": "far"}, "finalizers": ["ate.dev/worker"]}
    spec = {"nodeName": name, "containers": [{"name": "node", "image": IMAGE}]}
    pods = f"/api/v1/namespaces/{WORKERS}/pods"
    uid = kubernetes.create(pods, {"metadata": metadata, "spec": spec})["metadata"]["uid"]
    place = {"worker_namespace": WORKERS, "worker_pool": "far", "worker_pod": name, "node_name": name}
    release.api.CreateWorker(worker={"metadata": {"name": name}, "worker_pod_uid": uid} | place)

    # What the Pod collector writes is not the kubelet's word.
    collected = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
    kubernetes.patch(f"{pods}/{name}/status", {"status": {"phase": "Failed", "conditions": [collected]}})
    kubernetes.delete(f"{pods}/{name}", gracePeriodSeconds=0)
    eventually(lambda: workers(release)[name].status.state == ate.WORKER_STATE_DRAINING, "the drain")
    assert kubernetes.get(f"{pods}/{name}")

    if proof == "kubelet":
        kubernetes.patch(f"{pods}/{name}/status", {"status": {"conditions": []}})
    elif proof == "taint":
        taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
        kubernetes.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": [taint]}})
    else:
        kubernetes.delete(f"/api/v1/nodes/{name}")
    eventually(lambda: not kubernetes.get(f"{pods}/{name}"), "the Pod to be let go")
    assert name not in workers(release)


def test_another_replica_leads_when_one_leaves_or_falls_silent(release, kubernetes):
    def leader():
        return kubernetes.get(LEASE)["spec"].get("holderIdentity", "").partition("_")[0]

    release.replicas("operator")
    credentials, first = release.credentials(), eventually(leader, "a leader")
    kubernetes.delete(f"/api/v1/namespaces/{SYSTEM}/pods/{first}")
    eventually(lambda: leader() not in ("", first), "a second leader")

    turns = kubernetes.patch(LEASE, {"spec": {"holderIdentity": "silent"}})["spec"]["leaseTransitions"]
    eventually(lambda: leader() != "silent", "a third leader")
    assert kubernetes.get(LEASE)["spec"]["leaseTransitions"] > turns
    kubernetes.create(pools(WORKERS), pool("after", "local"))
    wait_for_status(kubernetes, "after", "Resolved", "Served", uses="local")
    assert leader() in map(name_of, release.replicas("operator"))
    assert release.credentials() == credentials


def test_removing_it_all_leaves_actors_in_the_bucket_and_keeps_the_credentials(release, kubernetes, resident):
    resident.resume()
    kubernetes.run("kubectl", "delete", "workerpools", "--all", "--all-namespaces", "--cascade=foreground")
    assert not release.pods(TEAM, MAIN)
    assert not workers(release)
    assert resident.state == "SUSPENDED"
    assert is_stored(resident.status.snapshots[-1])

    credentials = release.credentials()
    kubernetes.run("helm", "uninstall", "hibernal", "--namespace", SYSTEM)
    eventually(lambda: not kubernetes.get(f"{CONFIGS}/gvisor-default"), "the default config to go")
    assert release.credentials() == credentials
