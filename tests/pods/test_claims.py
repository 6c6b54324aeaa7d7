"""How a claim gets its Sandbox, what it may add to it, and how it ends."""

from rig.kubelet import PAUSE
from rig.pod_model import (
    CLAIM,
    POD,
    POOL,
    SAFE_TO_EVICT,
    SANDBOX,
    SYSTEM,
    VOLUME_CLAIM,
    A,
    condition,
    fnv,
    owners,
    running,
    soon,
    uid_of,
    unscheduled,
    volume,
)

USER = "sandbox.users.io/user"


def variable(name, container=None):
    return {"name": name, "value": "claimed", "containerName": container}


def test_a_claim_adopts_a_real_pod_without_a_restart_and_takes_it_along(namespace):
    namespace.pool("main", 1, podTemplate=running(), service=True)
    [member] = namespace.members("main", 1, lambda it: condition(it).get("status") == "True")
    before = namespace.get(POD, member)
    creator = {f"{A}created-by": "python-client"}
    namespace.claim("claim", "main", {"labels": creator}, additionalPodMetadata={"labels": {USER: "ann"}})

    claim = namespace.reaches(CLAIM, "claim", "DependenciesReady")
    assert claim["metadata"]["annotations"] == {f"{A}sandbox-name": member}
    assert claim["status"]["sandbox"] == {
        "name": member,
        "podIPs": [before["status"]["podIP"]],
        "serviceFQDN": f"{member}.{namespace.name}.svc.example.test",
    }
    sandbox = namespace.get(SANDBOX, member)
    inherited = {f"{A}claim-uid": uid_of(claim), f"{A}sandbox-template-ref-hash": fnv("main")}
    assert sandbox["metadata"]["labels"] == inherited | creator | {f"{A}launch-type": "warm"}
    assert owners(sandbox) == [(CLAIM, "claim")]
    labels = inherited | {USER: "ann", f"{A}sandbox-name-hash": fnv(member)}
    pod = namespace.wait(POD, member, lambda it: it["metadata"]["labels"] == labels)
    assert SAFE_TO_EVICT not in pod["metadata"]["annotations"]
    assert pod["status"]["containerStatuses"] == before["status"]["containerStatuses"]
    assert member in namespace.event(CLAIM, "claim", "SandboxAdopted")["message"]
    assert namespace.members("main", 1) != [member]

    namespace.delete(POOL, "main")
    namespace.delete(CLAIM, "claim")
    namespace.gone(SANDBOX, member)


def test_ready_does_not_outlive_the_pod(namespace):
    namespace.pool("main", 1)
    [member] = namespace.warm("main", 1)
    namespace.claim("claim", "main")
    namespace.reaches(CLAIM, "claim", "DependenciesReady")
    path = namespace.path(POD, member)
    namespace.kubernetes.patch(path, {"metadata": {"finalizers": ["example.test/hold"]}})
    namespace.delete(POD, member)
    for kind, name in [(SANDBOX, member), (CLAIM, "claim")]:
        assert "being deleted" in condition(namespace.reaches(kind, name, "DependenciesNotReady"))["message"]
    assert condition(namespace.get(POD, member))["status"] == "True"

    namespace.edit(SANDBOX, member, operatingMode="Suspended")
    namespace.reaches(SANDBOX, member, "PodTerminating", "Suspended")
    namespace.kubernetes.patch(path, {"metadata": {"finalizers": None}})
    namespace.wait(CLAIM, "claim", lambda it: it["status"]["sandbox"] == {"name": member})
    namespace.reaches(CLAIM, "claim", "SandboxSuspended")

    [next_member] = namespace.warm("main", 1)
    namespace.delete(SANDBOX, member)
    assert namespace.reaches(CLAIM, "claim", "DependenciesReady")["status"]["sandbox"]["name"] == next_member


def test_ready_members_go_first_then_those_with_an_address_and_then_it_starts_cold(namespace):
    namespace.pool("main", 3)
    _, starting, ready = namespace.members("main", 3)
    namespace.play_kubelet(starting, ready=False)
    namespace.play_kubelet(ready)
    for member in (starting, ready):
        namespace.wait(SANDBOX, member, lambda it: "podIPs" in it.get("status", {}))
    for claim, expected in [("first", ready), ("second", starting), ("third", "third")]:
        namespace.claim(claim, "main")
        assert namespace.bound(claim) == expected
    assert namespace.get(SANDBOX, "third")["metadata"]["labels"][f"{A}launch-type"] == "cold"
    assert "third" in namespace.event(CLAIM, "third", "SandboxProvisioned")["message"]


def test_of_claims_that_have_all_chosen_one_member_one_wins(namespace, background):
    """As a leader leaves them that dies between an adoption's two writes."""
    namespace.pool("main", 1)
    [member] = namespace.warm("main", 1)
    names, chosen = [f"claim-{it}" for it in range(8)], {"annotations": {f"{A}sandbox-name": member}}
    for made in [background(namespace.claim, name, "later", chosen) for name in names]:
        made.result()
    for edited in [background(namespace.edit, CLAIM, name, warmPoolRef={"name": "main"}) for name in names]:
        edited.result()
    namespace.wait(SANDBOX, member, lambda it: owners(it)[0][0] == CLAIM)
    namespace.edit(POOL, "main", replicas=0)
    bound = {namespace.bound(name): name for name in names}
    assert len(bound) == len(names)
    assert owners(namespace.get(SANDBOX, member)) == [(CLAIM, bound[member])]


def test_a_former_leaders_late_adoption_gives_a_claim_no_second_sandbox(namespace):
    namespace.pool("main", 2)
    members = namespace.warm("main", 2)
    namespace.claim("claim", "main")
    bound = namespace.bound("claim")
    [late] = set(members) - {bound}
    owner = {"ownerReferences": namespace.get(SANDBOX, bound)["metadata"]["ownerReferences"]}
    namespace.kubernetes.patch(namespace.path(SANDBOX, late), {"metadata": owner})
    namespace.gone(SANDBOX, late)
    assert namespace.bound("claim") == bound
    assert namespace.get(CLAIM, "claim")["metadata"]["annotations"] == {f"{A}sandbox-name": bound}


def test_variables_and_volumes_force_a_cold_start(namespace):
    template = unscheduled(container={"env": [{"name": "SET", "value": "template"}, {"name": "LAST"}]})
    template["spec"]["containers"].append({"name": "side", "image": PAUSE})
    policies = {"envVarsInjectionPolicy": "Overrides", "volumeClaimTemplatesPolicy": "Overrides"}
    namespace.pool("main", 1, podTemplate=template, volumeClaimTemplates=[volume("data")], **policies)
    namespace.warm("main", 1)
    namespace.claim("variables", "main", env=[variable("SET"), variable("NEW"), variable("SIDE", "side")])
    namespace.claim("volumes", "main", volumeClaimTemplates=[volume("data", "2Mi"), volume("more", "3Mi")])

    containers = namespace.wait(POD, "variables")["spec"]["containers"]
    assert [[(it["name"], it.get("value")) for it in one["env"]] for one in containers] == [
        [("SET", "claimed"), ("LAST", None), ("NEW", "claimed")],
        [("SIDE", "claimed")],
    ]
    mounted = [
        it["persistentVolumeClaim"]["claimName"] for it in namespace.wait(POD, "volumes")["spec"]["volumes"]
    ]
    sizes = [namespace.get(VOLUME_CLAIM, it)["spec"]["resources"]["requests"]["storage"] for it in mounted]
    assert (mounted, sizes) == (["data-volumes", "more-volumes"], ["2Mi", "3Mi"])


def test_pod_metadata_stays_in_step_even_without_the_pool(namespace):
    kept = {"sandbox.users.io/kept": "template"}
    namespace.pool("main", 0, podTemplate=unscheduled({"labels": kept}))
    added = {"labels": {USER: "ann"} | kept, "annotations": {"note": "1", SAFE_TO_EVICT: "false"}}
    namespace.claim("claim", "main", additionalPodMetadata=added)
    assert added["annotations"].items() <= namespace.wait(POD, "claim")["metadata"]["annotations"].items()
    namespace.delete(POOL, "main")

    edit = {"labels": {USER: "bob"} | dict.fromkeys(kept), "annotations": None}
    namespace.edit(CLAIM, "claim", additionalPodMetadata=edit)
    pod = namespace.wait(POD, "claim", lambda it: it["metadata"]["labels"][USER] == "bob")["metadata"]
    assert kept.items() <= pod["labels"].items()
    assert list(pod["annotations"]) == [f"{A}propagated-labels"]

    namespace.edit(CLAIM, "claim", additionalPodMetadata={"labels": {"team.example.test/name": "a"}})
    namespace.fault(CLAIM, "claim", "InvalidMetadata", "is not under sandbox.users.io")
    assert namespace.bound("claim") == "claim"
    settings = f"/api/v1/namespaces/{SYSTEM}/configmaps"
    domains = {"allowed-label-domains": "sandbox.users.io, example.test"}
    namespace.kubernetes.create(settings, {"metadata": {"name": "agent-sandbox-config"}, "data": domains})
    namespace.wait(POD, "claim", lambda it: "team.example.test/name" in it["metadata"]["labels"])
    namespace.kubernetes.delete(f"{settings}/agent-sandbox-config")


def test_invalid_claims_name_the_cause_and_cost_the_pool_nothing(namespace):
    template = unscheduled({"annotations": {"set": "template"}}, {"env": [{"name": "SET"}]})
    template["spec"]["volumes"] = [{"name": "config", "configMap": {"name": "a"}}]
    template["spec"]["containers"].append(
        {"name": "side", "image": PAUSE, "envFrom": [{"secretRef": {"name": "a"}}]}
    )
    policies = {"envVarsInjectionPolicy": "Allowed", "volumeClaimTemplatesPolicy": "Allowed"}
    namespace.pool("main", 1, podTemplate=template, volumeClaimTemplates=[volume("data")], **policies)
    namespace.pool("strict", 0)
    namespace.pool("broken", 0, podTemplate=unscheduled(container={"image": ""}))
    namespace.create(POOL, "empty", sandboxTemplateRef={"name": "absent"})
    namespace.create(SANDBOX, "taken", podTemplate=unscheduled())
    [member] = namespace.warm("main", 1)

    def metadata(field, key, value, phrase):
        return "main", {"additionalPodMetadata": {field: {key: value}}}, "InvalidMetadata", phrase

    def env(pool, phrase, *variables):
        return pool, {"env": variables}, "EnvVarsInjectionRejected", phrase

    def volumes(pool, phrase, *names):
        return pool, {"volumeClaimTemplates": [*map(volume, names)]}, "VolumeClaimTemplatesError", phrase

    invalid = {
        "no-pool": ("absent", {}, "WarmPoolNotFound", "SandboxWarmPool absent"),
        "no-template": ("empty", {}, "TemplateNotFound", "SandboxTemplate absent"),
        "bad-template": ("broken", {}, "InvalidConfiguration", "spec.containers[0].image"),
        "taken": ("strict", {}, "ReconcilerError", "Sandbox taken exists already"),
        "bare-label": metadata("labels", "app", "sandbox-router", "app is not under"),
        "like-label": metadata("labels", "notsandbox.users.io/a", "", "is not under"),
        "bad-value": metadata("labels", USER, "a b", "cannot have the value"),
        "bad-key": metadata("annotations", "a,b", "", "not a valid key"),
        "reserved": metadata("annotations", "apparmor.security.beta.kubernetes.io/main", "", "reserved"),
        "changed": metadata("annotations", "set", "claim", "in the template"),
        "no-env": env("strict", "Disallowed", variable("NEW")),
        "set-env": env("main", "SET: it is set already", variable("SET")),
        "env-from": env("main", "envFrom", variable("NEW", "side")),
        "no-container": env("main", "no container absent", variable("NEW", "absent")),
        "no-volumes": volumes("strict", "Disallowed", "more"),
        "set-volume": volumes("main", "set already", "data"),
        "mounted": volumes("main", "a volume of that name", "config"),
        "twice": volumes("main", "a name of its own", "more", "more"),
    }
    for name, (pool, spec, _, _) in invalid.items():
        namespace.claim(name, pool, **spec)
    for name, (_, _, reason, phrase) in invalid.items():
        namespace.fault(CLAIM, name, reason, phrase)
    namespace.claim("valid", "main")
    assert namespace.bound("valid") == member
    namespace.pool("absent", 0)
    assert namespace.bound("no-pool") == "no-pool"


def test_a_claim_expires_by_time_or_after_finishing_and_by_its_policy(namespace):
    namespace.pool("main", 0)
    for policy in ("Retain", "Delete", "DeleteForeground"):
        namespace.claim(policy.lower(), "main", lifecycle={"shutdownPolicy": policy})
        namespace.wait(POD, policy.lower())
    held = namespace.path(POD, "deleteforeground")
    namespace.kubernetes.patch(held, {"metadata": {"finalizers": ["example.test/hold"]}})
    for name in ("retain", "delete", "deleteforeground"):
        namespace.edit(CLAIM, name, lifecycle={"shutdownTime": soon()})
    namespace.claim("finishing", "main", lifecycle={"ttlSecondsAfterFinished": 1})
    namespace.play_kubelet("finishing", "Succeeded", ready=False)

    for name in ("retain", "finishing"):
        assert "sandbox" not in namespace.reaches(CLAIM, name, "ClaimExpired")["status"]
        namespace.gone(POD, name)
        assert namespace.event(CLAIM, name, "ClaimExpired")["type"] == "Normal"
    assert condition(namespace.get(CLAIM, "finishing"), "Finished")["reason"] == "PodSucceeded"
    namespace.gone(CLAIM, "delete")
    namespace.wait(POD, "deleteforeground", lambda it: "deletionTimestamp" in it["metadata"])
    assert namespace.get(CLAIM, "deleteforeground")["metadata"]["finalizers"] == ["foregroundDeletion"]
    namespace.kubernetes.patch(held, {"metadata": {"finalizers": None}})
    for name in ("retain", "finishing", "delete", "deleteforeground"):
        namespace.gone(SANDBOX, name)
