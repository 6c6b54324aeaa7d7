"""A template's NetworkPolicy and defaults. Nothing here enforces a policy, so its content is checked."""

from rig.pod_model import CLAIM, POD, POLICY, POOL, SANDBOX, SYSTEM, TEMPLATE, A, fnv, owners, unscheduled

NAME = "main-network-policy"
SELECTED = {f"{A}sandbox-template-ref-hash": fnv("main")}
FRAME = {"podSelector": {"matchLabels": SELECTED}, "policyTypes": ["Ingress", "Egress"]}


def test_by_default_only_the_router_gets_in_and_only_public_addresses_are_reached(namespace):
    namespace.pool("main", 1)
    [member] = namespace.members("main", 1)
    pod, policy = namespace.wait(POD, member), namespace.get(POLICY, NAME)
    router = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": SYSTEM}},
        "podSelector": {"matchLabels": {"app": "sandbox-router"}},
    }
    private = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"]
    public = [{"cidr": "0.0.0.0/0", "except": private}, {"cidr": "::/0", "except": ["fc00::/7", "fe80::/10"]}]
    rules = {"ingress": [{"from": [router]}], "egress": [{"to": [{"ipBlock": it} for it in public]}]}
    assert (policy["spec"], owners(policy)) == (FRAME | rules, [(TEMPLATE, "main")])
    assert SELECTED.items() <= pod["metadata"]["labels"].items()
    assert namespace.get(TEMPLATE, "main")["metadata"]["labels"] == SELECTED
    assert (pod["spec"]["dnsPolicy"], pod["spec"]["dnsConfig"]) == (
        "None",
        {"nameservers": ["8.8.8.8", "1.1.1.1"]},
    )
    assert pod["spec"]["automountServiceAccountToken"] is False


def test_given_rules_are_used_and_kept_until_the_policy_is_unmanaged(namespace):
    rules = {"ingress": [], "egress": [{"ports": [{"port": 443}]}]}
    namespace.pool("main", 1, networkPolicy=rules, podTemplate=unscheduled(automountServiceAccountToken=True))
    pod = namespace.wait(POD, *namespace.members("main", 1))["spec"]
    assert (pod["dnsPolicy"], pod["automountServiceAccountToken"]) == ("ClusterFirst", True)
    wanted = FRAME | {"egress": [{"ports": [{"port": 443, "protocol": "TCP"}]}]}
    assert namespace.get(POLICY, NAME)["spec"] == wanted

    namespace.edit(POLICY, NAME, ingress=[{}], podSelector={"matchLabels": {"only": "these"}})
    namespace.wait(POLICY, NAME, lambda it: it["spec"] == wanted)
    namespace.delete(POLICY, NAME)
    namespace.wait(POLICY, NAME, lambda it: it["spec"] == wanted)
    namespace.edit(TEMPLATE, "main", networkPolicy={"egress": []})
    namespace.wait(POLICY, NAME, lambda it: it["spec"] == FRAME)
    namespace.edit(TEMPLATE, "main", networkPolicyManagement="Unmanaged")
    namespace.gone(POLICY, NAME)


def test_no_sandbox_is_made_without_its_policy(namespace):
    # Were the misspelt field dropped, the rule would let everyone in.
    namespace.pool("main", 1, networkPolicy={"ingress": [{"form": [{"podSelector": {}}]}]})
    namespace.claim("claim", "main")
    for kind, name in [(TEMPLATE, "main"), (POOL, "main"), (CLAIM, "claim")]:
        namespace.fault(kind, name, "InvalidConfiguration", "spec.ingress[0].form")
    assert not namespace.all(SANDBOX)

    namespace.edit(TEMPLATE, "main", networkPolicy={"ingress": []})
    namespace.members("main", 1)
    namespace.reaches(TEMPLATE, "main", "TemplateReady")


def test_anothers_policy_is_left_alone(namespace):
    others = namespace.create(POLICY, NAME, podSelector={})
    namespace.pool("main", 1)
    for kind in (TEMPLATE, POOL):
        namespace.fault(kind, "main", "ReconcilerError", f"NetworkPolicy {NAME} exists already")
    namespace.edit(TEMPLATE, "main", networkPolicyManagement="Unmanaged")
    namespace.members("main", 1)
    assert namespace.get(POLICY, NAME) == others
