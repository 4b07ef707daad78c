"""The hard rules, the preferences, and what a refusal says."""

import pytest

from tests.support.answers import devices, fits, funnel, outcome
from tests.support.objects import DRA, a_claim, a_class, a_node, a_pod, a_request, a_slice, gpus, manifest

GPU = "nvidia.com/gpu"


def container(name, cpu="0", **fields):
    return {"name": name, "image": "app", "resources": {"requests": {"cpu": cpu}}, **fields}


def sidecar(cpu="0", **fields):
    return container("sidecar", cpu, restartPolicy="Always", **fields)


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def requiring(*terms):
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}}


def feasible(api, *manifests):
    return sorted(each.node for each in api.allocate(list(manifests), candidates=100).decisions[0].candidates)


def decide(api, *manifests, **options):
    return api.allocate(list(manifests), **options).decisions[0]


def test_a_sidecar_adds_to_the_main_containers_and_to_later_init_containers(api):
    api.apply([a_node(f"cpu-{cpu}", cpu=str(cpu)) for cpu in (2, 3, 4, 5)])
    assert feasible(api, a_pod("a", "1", initContainers=[sidecar("2")])) == ["cpu-3", "cpu-4", "cpu-5"]
    assert feasible(api, a_pod("a", "1", initContainers=[sidecar("2"), container("init", "3")])) == ["cpu-5"]
    assert feasible(api, a_pod("a", "1", initContainers=[container("init", "4"), sidecar("2")])) == ["cpu-4", "cpu-5"]


@pytest.mark.parametrize(
    "hidden",
    [
        {"initContainers": [sidecar(ports=[{"containerPort": 1, "hostPort": 80}])]},
        {"hostNetwork": True, "containers": [container("main", ports=[{"containerPort": 80}])]},
    ],
    ids=["sidecar", "host network"],
)
def test_hidden_host_ports_conflict_both_ways(api, hidden):
    api.apply([a_node("n"), a_node("m"), a_pod("x", nodeName="n", **hidden), a_pod("y", nodeName="m", ports=[80])])
    assert feasible(api, a_pod("a", ports=[80])) == feasible(api, a_pod("a", **hidden)) == []


def test_a_port_that_two_bound_pods_use_stays_taken_until_both_are_gone(api):
    api.apply([a_node("n"), a_pod("x", nodeName="n", ports=[80]), a_pod("y", nodeName="n", ports=[80])])
    api.delete("Pod/x")
    assert not fits(api, a_pod("a", ports=[80]))
    api.delete("Pod/y")
    assert fits(api, a_pod("a", ports=[80]))


def test_affinity_terms_are_alternatives_and_not_in_matches_a_missing_label(api):
    api.apply([a_node("plain"), a_node("ssd", labels={"disk": "ssd"}), a_node("hdd", labels={"disk": "hdd"})])
    terms = term("disk", "In", "nvme"), term("rack", "Exists"), term("disk", "In", "ssd")
    assert feasible(api, a_pod("a", affinity=requiring(*terms))) == ["ssd"]
    assert feasible(api, a_pod("a", affinity=requiring(term("disk", "NotIn", "hdd")))) == ["plain", "ssd"]


def test_a_node_at_its_pod_limit_refuses_a_pod_that_requests_nothing(api):
    api.apply([a_node("n", resources={"pods": "1"}), a_pod("x", nodeName="n")])
    assert decide(api, a_pod("a", "0", "0")).message.startswith("1 node: 1 is at its pod limit.")


def test_a_volume_that_two_pods_use_counts_once_and_is_freed_by_the_last(api):
    def volume(name):
        size, csi = {"storage": "1Gi"}, {"driver": "disk.example.com", "volumeHandle": name}
        shared = {"accessModes": ["ReadWriteMany"]}
        bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}, "status": {"phase": "Bound"}}
        spec = {**shared, "resources": {"requests": size}, "volumeName": name}
        yield manifest("v1", "PersistentVolume", name, spec={**shared, "capacity": size, "csi": csi})
        yield manifest("v1", "PersistentVolumeClaim", name, "default", spec=spec, **bound)

    def mounting(pod, claim, **spec):
        return a_pod(pod, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": claim}}], **spec)

    drivers = [{"name": "disk.example.com", "nodeID": "n", "allocatable": {"count": 1}}]
    limit = manifest("storage.k8s.io/v1", "CSINode", "n", spec={"drivers": drivers})
    api.apply([a_node("n"), limit, *volume("one"), *volume("two"), mounting("x", "one", nodeName="n")])
    reserved = api.reserve(mounting("y", "one"))
    snapshot = api.snapshot()
    assert (snapshot.volume_claims[0].pods, snapshot.holds[0].volumes_bound) == (["x", "y"], True)
    api.delete("Pod/x")
    assert funnel(decide(api, mounting("z", "two"))) == [("VOLUME_LIMIT", 1)]
    api.release(reserved.reservation_id)
    assert fits(api, mounting("z", "two"))


def test_a_set_of_nodes_is_never_widened(api):
    api.apply([a_node("n"), a_node("m")])
    assert decide(api, a_pod("a"), nodes=["m", "unknown"]).node == "m"
    assert funnel(decide(api, a_pod("a"), nodes=[])) == [("NOT_CONSIDERED", 2)]


def test_a_refusal_counts_each_node_once_and_names_the_nearest(api):
    pool = {"pool": "gpu"}
    api.apply([a_node(f"cpu-{index}") for index in range(4)])
    api.apply([a_node("tiny", memory="1Gi", labels=pool), a_node("full", memory="10Gi", labels=pool)])
    api.apply([a_node("web", labels=pool), a_pod("proxy", nodeName="web", ports=[8080])])
    api.apply(a_pod("hog", memory="3Gi", nodeName="full"))
    refused = decide(api, a_pod("a", memory="8Gi", ports=[8080], nodeSelector=pool))
    assert refused.message == (
        "7 nodes: 4 lack label pool=gpu, 1 has port 8080 taken, 2 have too little memory. "
        "Nearest is web: host port 8080 is taken (held by default/proxy)."
    )
    assert funnel(refused) == [("NODE_SELECTOR", 4), ("HOST_PORT", 1), ("INSUFFICIENT_RESOURCE", 2)]
    assert [miss.node for miss in refused.near_misses] == ["web", "full", "tiny"]
    short = refused.near_misses[1].failures[0]
    assert (short.wanted, short.available, short.holders) == (8 << 30, 7 << 30, ["default/hog"])
    assert short.message == "memory: wants 8Gi, 7Gi of 10Gi is free"


def test_asked_about_one_node_it_lists_every_rule_that_fails_there(api):
    taint = {"key": "gpu", "effect": "NoSchedule"}
    api.apply([a_node("other"), a_node("n", cpu="1", unschedulable=True, taints=[taint]), a_class()])
    pod = a_pod("a", "2", claims=["c"], nodeSelector={"pool": "gpu"}, affinity=requiring(term("disk", "Exists")))
    (miss,) = decide(api, a_claim("c"), pod, nodes="n").near_misses
    assert [failure.subject for failure in miss.failures] == ["", "gpu", "pool", "", "cpu", ""]


def test_a_label_that_looks_misspelt_gets_a_hint(api):
    api.apply(a_node("n", labels={"topology.kubernetes.io/zone": "a"}))
    refused = decide(api, a_pod("a", nodeSelector={"topology.kubernetes.io/zome": "a"}))
    assert "did you mean topology.kubernetes.io/zone?" in refused.message


def test_a_node_with_devices_of_the_right_kind_is_nearer_than_one_without(api):
    api.apply([*(a_node(f"cpu-{index}") for index in range(9)), a_node("gpu"), a_class(), a_slice("gpu", gpus(2))])
    api.reserve([a_claim("first"), a_pod("holder", claims=["first"])])
    nearest = decide(api, a_claim("c", a_request(count=2)), a_pod("a", claims=["c"])).near_misses[0]
    (failure,) = nearest.failures
    assert (nearest.node, failure.holders, failure.requests[0].holders) == (
        "gpu",
        ["default/holder"],
        ["default/first"],
    )
    assert decide(api, a_claim("c", a_request(count=3)), a_pod("a", claims=["c"])).near_misses[0].node == "gpu"
    assert {step.step: step.left for step in failure.requests[0].steps}["taken"] == 1


NOT_ABOUT_NODES = {
    "claim": (a_pod("a", claims=["c"]), "UNSCHEDULABLE", "ResourceClaim default/c does not exist"),
    "template": (
        a_pod("a", resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}]),
        "UNSCHEDULABLE",
        "ResourceClaimTemplate default/t does not exist",
    ),
    "runtime class": (a_pod("a", runtimeClassName="kata"), "UNSCHEDULABLE", "RuntimeClass kata does not exist"),
    "priority class": (a_pod("a", priorityClassName="top"), "UNSCHEDULABLE", "PriorityClass top does not exist"),
    "gate": (a_pod("a", schedulingGates=[{"name": "example.com/quota"}]), "UNSCHEDULABLE", "example.com/quota"),
    "unknown field": (a_pod("a", nodeSelecter={"a": "b"}), "ERROR", "spec.nodeSelecter"),
}


@pytest.mark.parametrize(("pod", "expected", "named"), NOT_ABOUT_NODES.values(), ids=NOT_ABOUT_NODES.keys())
def test_what_is_missing_or_not_understood_is_named(api, pod, expected, named):
    api.apply(a_node("n"))
    decision = decide(api, pod)
    assert (outcome(decision), named in decision.message) == (expected, True)


def test_a_claim_in_a_demand_must_agree_with_the_stored_one(api):
    api.apply([a_node("n"), a_class(), a_slice("n", gpus(2)), a_claim("c")])
    decision = decide(api, a_claim("c", a_request(count=2)), a_pod("a", claims=["c"]))
    assert (outcome(decision), "another spec" in decision.message) == ("ERROR", True)


def test_a_claim_takes_at_most_256_consumers(api):
    api.apply([a_node("n", resources={"pods": "999"}), a_class(), a_slice("n", gpus(1)), a_claim("c")])
    *placed, last = api.reserve([a_pod(f"p{index}", "0", "0", claims=["c"]) for index in range(257)]).decisions
    assert ({outcome(each) for each in placed}, funnel(last)) == ({"PLACED"}, [("CLAIM_UNAVAILABLE", 0)])
    assert api.snapshot().claims[0].full


def test_a_feature_that_is_switched_off_is_an_error_that_names_it(api):
    api.apply([a_node("n"), a_class(), a_slice("n", gpus(1))])
    demand = a_claim("c", {"name": "gpu", "firstAvailable": [{"name": "any", "deviceClassName": "gpu"}]})
    assert fits(api, demand, a_pod("a", claims=["c"]))
    api.configure(feature_gates={"DRAPrioritizedList": False})
    decision = decide(api, demand, a_pod("a", claims=["c"]))
    assert (outcome(decision), "DRAPrioritizedList" in decision.message) == ("ERROR", True)


def test_an_extended_resource_comes_from_the_plugin_where_there_is_one_and_else_from_its_class(api):
    api.apply([a_node("plugin", resources={GPU: "2"}), a_node("dra"), a_node("neither"), a_slice("dra", gpus(2))])
    assert feasible(api, a_pod("a", resources={GPU: "2"})) == ["plugin"]
    api.apply(a_class(extendedResourceName=GPU))
    reserved = api.reserve([a_pod(name, resources={GPU: "2"}) for name in "abc"]).decisions
    assert {each.node: devices(each) for each in reserved} == {"plugin": [], "dra": ["gpu-0", "gpu-1"], "": []}
    assert sorted(funnel(reserved[2])) == [("DEVICES", 1), ("DEVICES", 1), ("INSUFFICIENT_RESOURCE", 1)]
    assert f'"apiVersion":"{DRA}"' in next(each for each in reserved if each.claims).claims[0].generated_claim_json
    assert api.snapshot(nodes="dra").nodes[0].requested.get(GPU, 0) == 0


def test_the_emptiest_node_wins_and_preferences_show_as_parts_of_the_score(api):
    soft = [{"key": "noisy", "effect": "PreferNoSchedule"}]
    api.apply([a_node("large", cpu="64"), a_node("ssd", labels={"disk": "ssd"})])
    assert decide(api, a_pod("a")).node == "large"
    api.apply(a_node("noisy", cpu="99", taints=soft))
    preferred = [{"weight": 5, "preference": term("disk", "In", "ssd")}]
    pod = a_pod("a", affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}})
    candidates = decide(api, pod, candidates=3).candidates
    assert [(each.node, each.parts["node-affinity"], each.parts["taints"]) for each in candidates] == [
        ("ssd", 200, 300),
        ("large", 0, 300),
        ("noisy", 0, 0),
    ]
    assert all(each.score == pytest.approx(sum(each.parts.values())) for each in candidates)
