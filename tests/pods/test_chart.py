"""The chart: its schemas, its rights and its guide."""

import re

import pytest
import yaml

from rig.kube import CHART
from rig.paths import ROOT
from rig.pod_model import CLAIM, POOL, SANDBOX, SYSTEM, TEMPLATE, helm, unscheduled, volume

MAIN = {"name": "main"}


def test_the_schemas_refuse_what_is_malformed(namespace):
    for kind, spec, phrase in [
        (SANDBOX, {}, "podTemplate: Required"),
        (SANDBOX, {"podTemplate": {"spec": {"containers": ["main"]}}}, "containers[0]"),
        (SANDBOX, {"podTemplate": unscheduled(), "operatingMode": "Paused"}, "operatingMode"),
        (SANDBOX, {"podTemplate": unscheduled(), "shutdownTime": "tomorrow"}, "shutdownTime"),
        (TEMPLATE, {"podTemplate": unscheduled(dnsConfig="none")}, "dnsConfig"),
        (POOL, {"sandboxTemplateRef": MAIN, "replicas": -1}, "replicas"),
        (CLAIM, {"sandboxTemplateRef": MAIN}, "warmPoolRef: Required"),
        (
            CLAIM,
            {"warmPoolRef": MAIN, "lifecycle": {"ttlSecondsAfterFinished": -1}},
            "ttlSecondsAfterFinished",
        ),
    ]:
        with pytest.raises(AssertionError, match=re.escape(phrase)):
            namespace.create(kind, "bad", **spec)

    namespace.create(SANDBOX, "box", podTemplate=unscheduled(), volumeClaimTemplates=[volume("data")])
    for changed in (None, [volume("other")], [volume("data", "2Mi")]):
        with pytest.raises(AssertionError, match="volumeClaimTemplates is immutable"):
            namespace.edit(SANDBOX, "box", volumeClaimTemplates=changed)


def test_the_operator_has_only_the_rights_that_it_needs(kubernetes, kubelet):
    def may(verb, resource, namespace="default", **more):
        wanted = {"verb": verb, "resource": resource, "namespace": namespace} | more
        spec = {"user": f"system:serviceaccount:{SYSTEM}:hibernal-pods", "resourceAttributes": wanted}
        review = kubernetes.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return review["status"]["allowed"]

    assert may("create", "pods")
    assert not may("create", "pods", subresource="exec")
    assert not may("create", "leases", group="coordination.k8s.io")
    for namespace in ("default", SYSTEM):
        assert not any(
            may(verb, it, namespace) for verb in ("get", "list") for it in ("secrets", "configmaps")
        )


def test_the_chart_refuses_wrong_values_and_has_the_programs_version(kubernetes):
    for flag, phrase in [
        ("--set=operator.replica=1", "replica"),
        ("--namespace=ate-system", "outside ate-system"),
    ]:
        assert phrase in helm(kubernetes, "template", flag, check=False).stderr
    own, main = (
        yaml.safe_load((it / "Chart.yaml").read_text()) for it in (CHART.with_name("hibernal-pods"), CHART)
    )
    assert own["appVersion"] == main["appVersion"]


def test_the_guides_example_is_valid(namespace):
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/pods.md").read_text(), re.DOTALL)
    strictly = {"dryRun": "All", "fieldValidation": "Strict"}
    for it in yaml.safe_load_all(example):
        reply = namespace.kubernetes.http.post(namespace.path(it["kind"]), json=it, params=strictly)
        assert reply.is_success, reply.text
