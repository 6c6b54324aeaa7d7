"""A warm pool's size, and what it makes of a change to its template."""

from rig.pod_model import POD, POOL, SAFE_TO_EVICT, SANDBOX, TEMPLATE, A, fnv, owners, unscheduled

NEWER = unscheduled(container={"workingDir": "/newer"})


def is_newer(sandbox):
    return "workingDir" in sandbox["spec"]["podTemplate"]["spec"]["containers"][0]


def test_a_pool_scales_and_sheds_its_unready_members_first(namespace):
    namespace.pool("main", 3)
    _, ready, _ = namespace.members("main", 3)
    namespace.play_kubelet(ready)
    status = namespace.wait(POOL, "main", lambda it: it.get("status", {}).get("readyReplicas") == 1)["status"]
    assert (status["replicas"], status["observedGeneration"]) == (3, 1)
    assert len(namespace.all(SANDBOX, labelSelector=status["selector"])) == 3

    member, pod = namespace.get(SANDBOX, ready), namespace.get(POD, ready)["metadata"]
    labels = member["metadata"]["labels"]
    assert (labels[f"{A}launch-type"], labels[f"{A}created-by"]) == ("warm", "controller")
    assert {f"{A}sandbox-template-hash", f"{A}sandbox-pod-template-hash"} <= set(labels)
    assert member["metadata"]["annotations"] == {f"{A}sandbox-template-ref": "main"}
    assert (owners(member), member["metadata"]["generateName"]) == ([(POOL, "main")], "main-")
    assert (pod["annotations"][SAFE_TO_EVICT], pod["labels"][f"{A}warm-pool-sandbox"]) == (
        "true",
        fnv("main"),
    )

    namespace.kubernetes.patch(f"{namespace.path(POOL, 'main')}/scale", {"spec": {"replicas": 1}})
    assert namespace.members("main", 1) == [ready]
    namespace.delete(POOL, "main")
    namespace.gone(POD, ready)


def test_recreate_replaces_stale_members_but_not_for_metadata(namespace):
    namespace.pool("main", 2, {"type": "Recreate"})
    first = namespace.warm("main", 2)
    namespace.edit(TEMPLATE, "main", podTemplate={"metadata": {"labels": {"edited": "yes"}}})
    namespace.reaches(TEMPLATE, "main", "TemplateReady")
    namespace.claim("early", "main")
    assert namespace.bound("early") in first
    namespace.wait(POD, namespace.bound("early"), lambda it: "edited" in it["metadata"]["labels"])

    namespace.edit(TEMPLATE, "main", podTemplate=NEWER)
    assert not set(first) & set(namespace.members("main", 2, is_newer))
    assert not is_newer(namespace.get(SANDBOX, namespace.bound("early")))


def test_on_replenish_hands_out_stale_members_and_refills_with_new(namespace):
    namespace.pool("main", 1)
    [stale] = namespace.warm("main", 1)
    namespace.edit(TEMPLATE, "main", podTemplate=NEWER)
    namespace.reaches(TEMPLATE, "main", "TemplateReady")
    namespace.claim("claim", "main")
    assert namespace.bound("claim") == stale
    namespace.members("main", 1, is_newer)


def test_a_member_from_a_former_template_stays_under_its_policy(namespace):
    namespace.pool("main", 1)
    [stale] = namespace.warm("main", 1)
    namespace.create(TEMPLATE, "open", podTemplate=NEWER, networkPolicyManagement="Unmanaged")
    namespace.edit(POOL, "main", sandboxTemplateRef={"name": "open"})
    namespace.reaches(POOL, "main", "WarmPoolProgressing", "Progressing")
    namespace.claim("claim", "main")
    assert namespace.bound("claim") == stale
    pod = namespace.wait(POD, stale, lambda it: f"{A}claim-uid" in it["metadata"]["labels"])
    assert pod["metadata"]["labels"][f"{A}sandbox-template-ref-hash"] == fnv("main")


def test_a_policy_that_changes_the_resolver_makes_members_stale(namespace):
    namespace.pool("main", 1, {"type": "Recreate"})
    namespace.members("main", 1, lambda it: "dnsPolicy" in it["spec"]["podTemplate"]["spec"])
    namespace.edit(TEMPLATE, "main", networkPolicyManagement="Unmanaged")
    namespace.members("main", 1, lambda it: "dnsPolicy" not in it["spec"]["podTemplate"]["spec"])


def test_a_pool_says_why_it_cannot_fill_and_recovers(namespace):
    namespace.create(POOL, "main", sandboxTemplateRef={"name": "late"})
    namespace.fault(POOL, "main", "TemplateNotFound", "late")
    namespace.create(TEMPLATE, "late", podTemplate=unscheduled(container={"image": ""}))
    namespace.fault(POOL, "main", "InvalidConfiguration", "spec.containers[0].image")
    namespace.edit(TEMPLATE, "late", podTemplate=NEWER)
    namespace.members("main", 1, is_newer)
    namespace.reaches(POOL, "main", "WarmPoolProgressing", "Progressing")
    assert namespace.event(POOL, "main", "WarmPoolProgressing")["type"] == "Normal"

    namespace.create(TEMPLATE, "forbidden", podTemplate=unscheduled(runtimeClassName="absent"))
    namespace.create(POOL, "other", sandboxTemplateRef={"name": "forbidden"})
    namespace.fault(POOL, "other", "WarmPoolNotProgressing", 'RuntimeClass "absent" not found')
