"""Pod snapshots, on nodes that run real gVisor sandboxes under containerd. Storage is a directory, or S3."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from k8s_agent_sandbox.gke_extensions.snapshots.podsnapshot_client import PodSnapshotSandboxClient

from rig.gvisor_node import LABEL, STATE, TAINT, GvisorNode
from rig.kubelet import IMAGE, PAUSE, is_true
from rig.paths import ROOT, RUNSC
from rig.pod_model import (
    CLAIM,
    POD,
    SANDBOX,
    SNAPSHOT,
    SNAPSHOT_POLICY,
    TRIGGER,
    A,
    Namespace,
    condition,
    helm,
    name_of,
    running,
    uid_of,
)
from rig.pod_runtime import LEGACY_PORT, direct, runtime_pod, sdk_client
from rig.router import account
from rig.seaweedfs import SeaweedFs
from rig.stores import Bucket
from rig.waiting import PATIENCE, until

AGENTS = "hibernal-pod-snapshots"
CONFIGS = "/apis/podsnapshot.gke.io/v1/podsnapshotstorageconfigs"
WANTED = "podsnapshot.gke.io/ps-name"
GVISOR = {"runtimeClassName": "gvisor-snapshots"}
# The count is only ever in this shell's memory.
COUNTER = """
    mkfifo /tmp/ask /tmp/answer
    while read _ </tmp/ask; do echo counted $((n += 1)); echo $n >/tmp/answer; done
"""
COUNT = "until [ -p /tmp/answer ]; do sleep 0.1; done; echo >/tmp/ask; cat /tmp/answer"


class Site:
    """The gVisor node with its agent, and the directory that the storage config `bucket` names."""

    def __init__(self, kubernetes, node, bucket):
        self.kubernetes, self.node, self.bucket = kubernetes, node, bucket

    def store_in(self, name, **storage):
        manifest = {"apiVersion": "podsnapshot.gke.io/v1", "kind": "PodSnapshotStorageConfig"}
        spec = {"snapshotStorageConfig": storage}
        self.kubernetes.create(CONFIGS, manifest | {"metadata": {"name": name}, "spec": spec})

    def agent(self, other_than=None):
        def ready():
            pods = self.kubernetes.get(f"/api/v1/namespaces/{AGENTS}/pods")["items"]
            return next((it for it in pods if is_true(it, "Ready") and uid_of(it) != other_than), None)

        return until(ready, "the agent", interval=0.1)

    def kill_agent(self):
        """It returns once another is ready."""
        old = self.agent()
        # The agent holds a lock on its directory.
        inode = self.node.path(STATE).stat().st_ino
        locks = re.findall(rf"FLOCK\s+\S+\s+WRITE (\d+) \S+:{inode} ", Path("/proc/locks").read_text())
        [pid] = (int(it) for it in locks if Path(f"/proc/{it}/root{self.bucket}/mark").exists())
        os.kill(pid, signal.SIGKILL)
        # The kubelet would wait longer after each death.
        self.kubernetes.delete(f"/api/v1/namespaces/{AGENTS}/pods/{name_of(old)}")
        self.agent(other_than=uid_of(old))

    def scratch(self, pod):
        """The emptyDir of a `counter`."""
        return self.node.path(f"/var/lib/kubelet/pods/{uid_of(pod)}/volumes/kubernetes.io~empty-dir/scratch")

    def holds(self, namespace):
        """The snapshots of which there is anything in storage, and those of which the node has anything."""
        pattern = re.compile(rf"{namespace.name}\.([-0-9a-f]{{36}})")
        places = self.bucket, self.node.path(STATE)
        return [{name for top, *rest in os.walk(it) for name in pattern.findall(str(rest))} for it in places]


@pytest.fixture(scope="module")
def s3(kubernetes, tmp_path_factory):
    with (
        contextlib.closing(SeaweedFs(tmp_path_factory.mktemp("seaweedfs"))) as service,
        contextlib.closing(Bucket(service, kubernetes.site.network.address)) as bucket,
    ):
        yield bucket


@pytest.fixture(scope="module")
def site(kubernetes, kubelet, s3, tmp_path_factory):
    bucket = tmp_path_factory.mktemp("bucket")
    (bucket / "mark").touch()
    values = {
        "enabled": True,
        "args": ["--lease=4s"],
        "nodeSelector": LABEL,
        "storageSecret": "s3",
        "tolerations": [TAINT | {"operator": "Exists"}],
        "volumes": [{"name": "bucket", "hostPath": {"path": str(bucket)}}],
        "volumeMounts": [{"name": "bucket", "mountPath": str(bucket)}],
    }
    helm(kubernetes, "upgrade", f"--set-json=podSnapshots={json.dumps(values)}")
    kubernetes.create(
        f"/api/v1/namespaces/{AGENTS}/secrets", {"metadata": {"name": "s3"}, "stringData": s3.env}
    )
    with contextlib.closing(GvisorNode(kubernetes)) as node:
        site = Site(kubernetes, node, bucket)
        site.agent()
        site.store_in("bucket", url=f"file://{bucket}")
        yield site
    helm(kubernetes, "upgrade")


@pytest.fixture(autouse=True)
def tidy(request):
    """Ends a test's Pods, which shows that none is stuck."""
    if "site" not in request.fixturenames:
        yield
        return
    site, namespace = map(request.getfixturevalue, ("site", "namespace"))
    failed = request.session.testsfailed
    yield
    site.node.use_runsc(RUNSC)
    for name in ("fault", "stuck"):
        (site.bucket / name).unlink(missing_ok=True)
    if request.session.testsfailed > failed:
        subprocess.run(["tail", "--lines=30", *site.node.logs.glob(f"{AGENTS}_*/*/*.log")], check=False)
        return
    for kind in (CLAIM, SANDBOX, POD):
        namespace.delete(kind, "")
    until(lambda: not namespace.all(POD), "the Pods to go", interval=0.1)


def policy(namespace, name="all", group=(f"{A}sandbox-name-hash",), most=None, **spec):
    rules = {"labels": group, "groupRetentionPolicy": {"maxSnapshotCountPerGroup": most}}
    defaults = {
        "storageConfigName": "bucket",
        "selector": {},
        "triggerConfig": {"type": "manual", "postCheckpoint": "resume"},
        "snapshotGroupingRules": {"groupByLabelValue": rules},
    }
    namespace.create(SNAPSHOT_POLICY, name, **defaults | spec)


def counter(metadata=None, container=None, **spec):
    scratch = {"volumeMounts": [{"name": "scratch", "mountPath": "/app"}]}
    spec = GVISOR | {"volumes": [{"name": "scratch", "emptyDir": {}}]} | spec
    return runtime_pod(
        "--", "sh", "-c", COUNTER, metadata=metadata, container=scratch | (container or {}), **spec
    )


def start(namespace, name, template, wanted=None):
    """A bare Pod."""
    metadata = (template["metadata"] or {}) | {"annotations": {WANTED: wanted} if wanted else {}}
    namespace.create(POD, name, metadata, **template["spec"])


def ready(namespace, pod):
    return namespace.wait(POD, pod, lambda it: is_true(it, "Ready"))


def count(namespace, pod):
    url = f"http://{ready(namespace, pod)['status']['podIP']}:{LEGACY_PORT}/execute"
    reply = httpx.post(url, json={"command": f"sh -c '{COUNT}'"}, timeout=PATIENCE, trust_env=False)
    return int(reply.json()["stdout"])


def trigger(namespace, pod, **labels):
    return name_of(namespace.create(TRIGGER, "", {"generateName": "t-", "labels": labels}, targetPod=pod))


def take(namespace, pod):
    ready(namespace, pod)
    ended = lambda it: condition(it, "Triggered").get("reason") in {"Complete", "Failed"}  # noqa: E731
    found = namespace.wait(TRIGGER, trigger(namespace, pod), ended)
    assert is_true(found, "Triggered"), found["status"]
    return found["status"]["snapshotCreated"]["name"]


def told(namespace, kind, name, reason, phrase):
    """Both the condition and a warning must name the cause."""
    of = {POD: "PodRestored", TRIGGER: "Triggered"}.get(kind, "Ready")
    found = condition(namespace.wait(kind, name, lambda it: condition(it, of).get("reason") == reason), of)
    event = namespace.event(kind, name, reason)
    assert (found["status"], event["type"]) == ("False", "Warning")
    assert phrase in found["message"]
    assert phrase in event["message"]


def refused(namespace, pod, phrase):
    told(namespace, POD, pod, "RestoreFailed", phrase)
    assert not is_true(namespace.get(POD, pod), "Ready")


def test_a_counter_and_files_survive_the_sdks_snapshot_suspend_and_resume(kubernetes, site, namespace):
    mounts = [{"name": "scratch", "mountPath": "/app"}, {"name": "memory", "mountPath": "/memory"}]
    once = {"name": "once", "image": IMAGE, "command": ["sh", "-c", "echo ran >>/app/init"]}
    template = counter(
        container={"volumeMounts": mounts},
        initContainers=[
            {"name": "sidecar", "image": PAUSE, "restartPolicy": "Always"},
            once | {"volumeMounts": mounts},
        ],
        volumes=[{"name": "scratch", "emptyDir": {}}, {"name": "memory", "emptyDir": {"medium": "Memory"}}],
        automountServiceAccountToken=True,
    )
    policy(namespace)
    namespace.pool("pool", 0, podTemplate=template)
    binding = ["--clusterrole=hibernal-snapshot-user", f"--group=system:serviceaccounts:{namespace.name}"]
    kubernetes.run("kubectl", "create", "rolebinding", "snapshots", "--namespace", namespace.name, *binding)
    token = kubernetes.token(namespace.name, account(namespace))
    client = sdk_client(
        kubernetes, direct("legacy"), kubernetes.kubeconfig_for(token), PodSnapshotSandboxClient
    )
    sandbox = client.create_sandbox("pool", namespace.name)

    def sh(script):
        result = sandbox.commands.run(f"sh -c '{script}'")
        assert result.exit_code == 0, result.stderr
        return result.stdout.split()

    def write(word):
        sh(f"for it in /root-file /app/file /memory/file; do echo {word} >$it; done")

    state = f"{COUNT}; cat /root-file /app/file /memory/file /app/init"
    own_token = "cat /var/run/secrets/kubernetes.io/serviceaccount/token"
    write("old")
    assert sh(COUNT) == ["1"]
    older = sandbox.snapshots.create("older")
    assert older.success, older.error_reason
    write("new")
    assert sh(COUNT) == ["2"]
    before, token_before = namespace.get(POD, sandbox.sandbox_id), sh(own_token)

    suspended = sandbox.suspend()
    assert suspended.success, suspended.error_reason
    newer = suspended.snapshot_response.snapshot_uid
    assert namespace.get(POD, sandbox.sandbox_id) is None
    listed = [(it.snapshot_uid, it.source_pod) for it in sandbox.snapshots.list().snapshots]
    assert listed == [(newer, sandbox.sandbox_id), (older.snapshot_uid, sandbox.sandbox_id)]
    # A new agent has no copies, so it comes from storage, as on another node.
    site.kill_agent()
    assert site.holds(namespace)[1] == set()

    resumed = sandbox.resume(PATIENCE)
    assert (resumed.success, resumed.snapshot_uid) == (True, newer), resumed.error_reason
    after = namespace.wait(SANDBOX, sandbox.sandbox_id, lambda it: is_true(it, "Ready"))
    assert after["status"]["podIPs"] != [before["status"]["podIP"]]
    assert sh(state) == ["3", "new", "new", "new", "ran"]
    assert sh(own_token) != token_before
    [log] = site.node.logs.glob(f"{namespace.name}_*_{uid_of(namespace.get(POD, sandbox.sandbox_id))}/main/*")
    until(lambda: "counted 3" in log.read_text(), "the restored container's output")

    # A restored Pod can have a snapshot too.
    assert sandbox.suspend().success
    restored = sandbox.restore(older.snapshot_uid, PATIENCE)
    assert restored.success, restored.error_reason
    namespace.wait(SANDBOX, sandbox.sandbox_id, lambda it: is_true(it, "Ready"))
    assert sh(state) == ["2", "old", "old", "old", "ran"]

    assert len(site.holds(namespace)[0]) == 3
    assert sandbox.snapshots.delete_all(timeout=PATIENCE).success
    assert site.holds(namespace)[0] == set()
    until(lambda: not site.holds(namespace)[1], "the node to drop its copies")
    sandbox.terminate()


def test_retention_keeps_the_newest_of_each_group_for_as_long_as_the_policy_says(site, namespace):
    policy(namespace, group=["user"], most=2)
    for user in ("ann", "bob"):
        start(namespace, user, running({"labels": {"user": user}}, **GVISOR))
    kept = {take(namespace, "bob")} | set([take(namespace, "ann") for _ in range(3)][1:])
    until(lambda: {name_of(it) for it in namespace.all(SNAPSHOT)} == kept, "the oldest to go")
    assert site.holds(namespace)[0] == kept
    # Snapshots outlive their triggers.
    namespace.delete(TRIGGER, "")
    assert not any(it["metadata"].get("ownerReferences") for it in namespace.all(SNAPSHOT))

    namespace.edit(SNAPSHOT_POLICY, "all", retentionConfig={"lastAccessTimeout": "2s"})
    until(lambda: not namespace.all(SNAPSHOT), "the rest to expire")
    assert site.holds(namespace)[0] == set()


def test_a_pod_gets_only_a_snapshot_that_is_meant_for_it(kubernetes, site, namespace):
    def sandbox(**annotations):
        namespace.create(SANDBOX, "box", podTemplate=counter({"annotations": annotations}))

    def delete_sandbox():
        namespace.delete(SANDBOX, "box")
        namespace.gone(POD, "box")

    policy(namespace)
    sandbox()
    assert count(namespace, "box") == 1
    snapshot = take(namespace, "box")
    # It is lost, and put back from a backup that lacks its status.
    real = namespace.get(SNAPSHOT, snapshot)
    backup = {key: real["metadata"][key] for key in ("labels", "finalizers")}
    kubernetes.patch(namespace.path(SNAPSHOT, snapshot), {"metadata": {"finalizers": None}})
    namespace.delete(SNAPSHOT, snapshot)
    # The bucket is not all back yet.
    [manifest] = site.bucket.glob(f"**/{namespace.name}.{snapshot}/manifest")
    aside = manifest.rename(site.bucket / "aside")
    namespace.create(SNAPSHOT, snapshot, backup, **real["spec"])
    told(namespace, SNAPSHOT, snapshot, "Failed", "not all of its data")
    aside.rename(manifest)
    namespace.reaches(SNAPSHOT, snapshot, "Stored")

    alike = {"labels": namespace.get(POD, "box")["metadata"]["labels"]}
    delete_sandbox()
    sandbox()
    told(namespace, POD, "box", "StartedCold", "belongs to an earlier or another Sandbox")
    assert count(namespace, "box") == 1
    namespace.edit(SANDBOX, "box", podTemplate={"metadata": {"annotations": {WANTED: snapshot}}})
    namespace.wait(POD, "box", lambda it: "running before" in condition(it, "PodRestored")["message"])
    delete_sandbox()

    start(namespace, "asks", counter(alike), snapshot)
    start(namespace, "group", counter(), snapshot)
    start(namespace, "spec", counter(alike, {"env": [{"name": "A", "value": "b"}]}), snapshot)
    start(namespace, "runc", running(nodeName=site.node.name), snapshot)
    start(namespace, "path", counter(alike), f"{snapshot}/status")
    refused(namespace, "path", "no name of a resource")
    assert count(namespace, "asks") == 2
    refused(namespace, "group", "another group")
    refused(namespace, "spec", "another spec")
    told(namespace, POD, "runc", "StartedCold", "does not run gVisor through hibernal-runsc")

    elsewhere = Namespace(kubernetes)
    policy(elsewhere)
    start(elsewhere, "named", counter(alike), snapshot)
    refused(elsewhere, "named", "has none so named")
    elsewhere.delete(POD, "named")
    # Nor does a copy of the resource reach its data, to read it or to delete it.
    elsewhere.create(SNAPSHOT, snapshot, backup, **real["spec"])
    elsewhere.reaches(SNAPSHOT, snapshot, "Failed")
    elsewhere.delete(SNAPSHOT, snapshot)
    elsewhere.gone(SNAPSHOT, snapshot)
    assert manifest.exists()


def test_without_groups_a_replica_neither_gets_nor_pushes_out_anothers_snapshot(kubernetes, site, namespace):
    policy(namespace, group=[], most=1)
    # A stand-in for a StatefulSet, whose controller does not run here.
    owner = kubernetes.create(
        f"/api/v1/namespaces/{namespace.name}/configmaps", {"metadata": {"name": "web"}}
    )
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "web", "uid": uid_of(owner)}
    replica = counter({"ownerReferences": [reference | {"controller": True}]})
    kept = set()
    for name in ("web-0", "web-1"):
        start(namespace, name, replica)
        assert count(namespace, name) == 1
        kept.add(take(namespace, name))
    namespace.delete(POD, "web-0")
    namespace.gone(POD, "web-0")
    start(namespace, "web-0", replica)
    assert count(namespace, "web-0") == 2
    assert {name_of(it) for it in namespace.all(SNAPSHOT)} == kept


def test_a_group_shares_its_snapshot_and_one_that_cannot_be_restored_holds_the_pod_back(site, namespace):
    image = "localhost/moving:test"
    template = counter({"labels": {"user": "ann"}}, {"image": image, "imagePullPolicy": "Never"})
    site.node.images("tag", IMAGE, image)
    policy(namespace, group=["user"])
    start(namespace, "first", template)
    assert count(namespace, "first") == 1
    snapshot = take(namespace, "first")
    start(namespace, "second", template)
    assert [count(namespace, "second"), count(namespace, "first")] == [2, 2]

    site.node.use_runsc(faulty_runsc(site))
    start(namespace, "runsc", template)
    refused(namespace, "runsc", "another runsc")
    namespace.delete(POD, "runsc")
    site.node.use_runsc(RUNSC)

    site.node.images("tag", "--force", PAUSE, image)
    start(namespace, "image", template)
    refused(namespace, "image", "container main: its image is now")

    [manifest] = site.bucket.glob(f"**/*.{snapshot}/manifest")
    manifest.write_bytes(manifest.read_bytes()[:-1])
    site.node.path(f"{STATE}/cache/sealed/{namespace.name}.{snapshot}.manifest").unlink()
    start(namespace, "damaged", template)
    refused(namespace, "damaged", "fails authentication")


def test_a_pod_can_be_deleted_while_only_some_of_its_containers_are_restored(site, namespace):
    image = "localhost/vanishing:test"
    template = running(**GVISOR)
    template["spec"]["containers"].append({"name": "last", "image": image, "imagePullPolicy": "Never"})
    site.node.images("tag", PAUSE, image)
    policy(namespace, group=[])
    start(namespace, "first", template)
    snapshot = take(namespace, "first")
    site.node.images("remove", image)
    start(namespace, "half", template, snapshot)
    half = namespace.wait(POD, "half", lambda it: "ErrImageNeverPull" in str(it["status"]))
    assert condition(half, "PodRestored")["reason"] == "Restoring"
    namespace.delete(POD, "half")
    namespace.gone(POD, "half")


def faulty_runsc(site):
    """The real one, behind a script that first runs the file `fault` for a checkpoint or restore, if there is
    one, and that cannot resume while there is a file `stuck`."""
    script, fault = site.bucket / "runsc", site.bucket / "fault"
    script.write_text(f"""#!/bin/sh
        case " $* " in
        *--image-path=*) [ ! -e {fault} ] || . {fault} ;;
        *" resume "*) [ ! -e {site.bucket}/stuck ] || exit 128 ;;
        esac
        exec /proc/1/root{RUNSC.resolve()} "$@"
    """)
    script.chmod(0o755)
    return script


def test_a_failed_snapshot_leaves_the_pod_running_and_holds_up_no_other(site, namespace):
    fault, reached, stuck = (site.bucket / it for it in ("fault", "reached", "stuck"))
    site.node.use_runsc(faulty_runsc(site))
    (blocked := site.bucket / "blocked").touch()
    site.store_in(namespace.name, url=f"file://{blocked}")
    policy(namespace, group=[], storageConfigName=namespace.name)
    start(namespace, "pod", counter())
    assert count(namespace, "pod") == 1

    fault.write_text("echo no space left >&2; exit 128")
    told(namespace, TRIGGER, trigger(namespace, "pod"), "Failed", "runsc checkpoint failed: no space left")
    assert count(namespace, "pod") == 2

    # The Pod is paused by then.
    fault.write_text(f": >{reached}; exec sleep 1000")
    cut_short = trigger(namespace, "pod")
    until(reached.exists, "the checkpoint")
    # More than the agent works on at once.
    for _ in range(40):
        last = trigger(namespace, "pod", flood="yes")
    namespace.reaches(TRIGGER, last, "Queued", of="Triggered")
    told(namespace, TRIGGER, trigger(namespace, "absent"), "Failed", "no such Pod")
    namespace.delete(TRIGGER, "", labelSelector="flood")
    site.kill_agent()
    told(namespace, TRIGGER, cut_short, "Failed", "agent was stopped")
    assert count(namespace, "pod") == 3
    fault.unlink()

    stuck.touch()
    told(namespace, TRIGGER, trigger(namespace, "pod"), "Failed", "runsc resume failed")
    stuck.unlink()
    assert count(namespace, "pod") == 4

    told(namespace, TRIGGER, trigger(namespace, "pod"), "Failed", str(blocked))
    [failed] = map(name_of, namespace.all(SNAPSHOT))
    told(namespace, SNAPSHOT, failed, "DeletionFailed", str(blocked))
    blocked.unlink()
    namespace.gone(SNAPSHOT, failed)
    assert count(namespace, "pod") == 5
    snapshot = take(namespace, "pod")
    assert site.holds(namespace) == [{snapshot}, {snapshot}]


def test_a_failed_restore_is_tried_again_and_leaves_nothing_to_a_cold_start(kubernetes, site, namespace):
    fault, outside = site.bucket / "fault", site.bucket / "outside"
    site.node.use_runsc(faulty_runsc(site))
    policy(namespace, group=[])
    start(namespace, "pod", counter())
    assert count(namespace, "pod") == 1
    pod = namespace.get(POD, "pod")
    # The agent could reach what this link names, to save it or to delete it.
    outside.mkdir()
    (outside / "file").touch()
    (site.scratch(pod) / "link").symlink_to(outside)
    for number in range(200):
        (site.scratch(pod) / str(number)).write_text("saved")
    snapshot = take(namespace, "pod")

    fault.write_text("exit 128")
    for name in ("copy", "cold"):
        start(namespace, name, counter(), snapshot)
    for name in ("copy", "cold"):
        refused(namespace, name, "runsc failed")
    copy, cold = (namespace.get(POD, name) for name in ("copy", "cold"))
    kubernetes.patch(namespace.path(POD, "cold"), {"metadata": {"annotations": {WANTED: None}}})

    # A stand-in for starts that the kubelet gave up on, which overlap the next.
    runsc = json.loads(site.node.path(f"{STATE}/pods-v1/{uid_of(pod)}").read_text())["runsc"]
    call = {
        "Begin": {"pod": {"namespace": namespace.name, "name": "copy", "uid": uid_of(copy)}, "runsc": runsc}
    }
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(4)]
        for it in callers:
            it.settimeout(PATIENCE)
            it.connect(str(site.node.path(f"{STATE}/agent.sock")))
            it.sendall(f"{json.dumps(call)}\n".encode())
        answers = [json.load(stack.enter_context(it.makefile())) for it in callers]
    assert all("Ok" in it for it in answers), answers

    told(namespace, POD, "cold", "StartedCold", "it was held back")
    assert count(namespace, "cold") == 1
    assert list(site.scratch(cold).iterdir()) == []
    fault.unlink()
    assert count(namespace, "copy") == 2
    assert is_true(namespace.get(POD, "copy"), "PodRestored")
    assert len(list(site.scratch(copy).iterdir())) == 201
    assert (site.scratch(copy) / "link").readlink() == outside
    assert (outside / "file").exists()


def test_bad_resources_are_told_why(kubernetes, site, namespace):
    def case(name):
        return {"selector": {"matchLabels": {"case": name}}, "group": []}

    start(namespace, "runc", running({"labels": {"case": "runc"}}, nodeName=site.node.name))
    start(namespace, "unscheduled", running(schedulerName="none"))
    site.store_in("misspelt", url="s4://bucket")
    policy(namespace, "runc", **case("runc"))
    policy(namespace, "ungrouped", **case("ungrouped") | {"group": ["user"]})
    for name in ("one", "two"):
        policy(namespace, name, **case("twice"))
    for name, spec, phrase in [
        ("lost", {"storageConfigName": "none"}, "no PodSnapshotStorageConfig none"),
        ("misspelt", {"storageConfigName": "misspelt"}, "cannot use s4://bucket"),
        ("workload", {"triggerConfig": {"type": "workload"}}, 'only "manual" is served'),
        ("never", {"retentionConfig": {"lastAccessTimeout": "never"}}, "lastAccessTimeout"),
    ]:
        policy(namespace, name, **case(name) | spec)
        told(namespace, SNAPSHOT_POLICY, name, "InvalidConfiguration", phrase)
    namespace.wait(SNAPSHOT_POLICY, "runc", lambda it: is_true(it, "Ready"))
    until(lambda: is_true(kubernetes.get(f"{CONFIGS}/bucket"), "Ready"), "the storage to be tried")
    events = {"fieldSelector": "involvedObject.name=misspelt"}
    until(lambda: kubernetes.get("/api/v1/namespaces/default/events", **events)["items"], "a warning")
    assert "s3://BUCKET" in condition(kubernetes.get(f"{CONFIGS}/misspelt"))["message"]

    told(namespace, TRIGGER, trigger(namespace, "absent"), "Failed", "no such Pod")
    told(namespace, TRIGGER, trigger(namespace, "unscheduled"), "Failed", "not on a node")
    for label, phrase in [
        ("runc", "does not run gVisor"),
        ("none", "no PodSnapshotPolicy selects it"),
        ("twice", "two policies"),
        ("ungrouped", "no label user"),
        ("lost", "no PodSnapshotStorageConfig none"),
    ]:
        kubernetes.patch(namespace.path(POD, "runc"), {"metadata": {"labels": {"case": label}}})
        told(namespace, TRIGGER, trigger(namespace, "runc"), "Failed", phrase)
    assert namespace.all(SNAPSHOT) == []


def test_a_pod_moves_to_another_node_through_s3(kubernetes, site, s3, namespace):
    site.store_in("s3", url=s3.url)
    policy(namespace, group=["user"], storageConfigName="s3")
    labels = {"labels": {"user": "one"}}
    start(namespace, "first", counter(labels))
    assert count(namespace, "first") == 1
    snapshot = take(namespace, "first")
    assert any(snapshot in uri for uri in s3.sizes())

    with contextlib.closing(GvisorNode(kubernetes, 1)) as other:
        start(namespace, "second", counter(labels, nodeName=other.name), snapshot)
        assert count(namespace, "second") == 2
        namespace.delete(POD, "second")
        namespace.gone(POD, "second")
    # No controller here removes the Pods of a node that is gone.
    on_it = f"spec.nodeName={other.name}"
    kubernetes.delete(f"/api/v1/namespaces/{AGENTS}/pods", fieldSelector=on_it, gracePeriodSeconds=0)
    namespace.delete(SNAPSHOT, snapshot)
    namespace.gone(SNAPSHOT, snapshot)
    assert not s3.sizes()


def test_the_guides_example_is_valid(kubernetes, site, namespace):
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/pod-snapshots.md").read_text(), re.DOTALL)
    for it in yaml.safe_load_all(example):
        path = CONFIGS if it["kind"] == "PodSnapshotStorageConfig" else namespace.path(it["kind"])
        reply = kubernetes.http.post(path, json=it, params={"dryRun": "All", "fieldValidation": "Strict"})
        assert reply.is_success, reply.text


def test_the_chart_leaves_gkes_resources_alone(kubernetes):
    assert "podsnapshot" not in helm(kubernetes, "template", "--include-crds").stdout
    on_gke = ["--set=podSnapshots.enabled=true", "--api-versions=networking.gke.io/v1"]
    assert "GKE serves" in helm(kubernetes, "template", *on_gke, check=False).stderr
