"""Scale-up from Karpenter NodePools and a list of node sizes."""

import random
import re
from collections import Counter
from itertools import product

import pytest

from moorage import InvalidArgument
from tests.server.planning.scale_up.plans import (
    a_daemon_set,
    add_nodes,
    carry_out,
    node_counts,
    objects_of,
    one_of,
    placements,
    pod_affinity,
    reasons,
    requirements_of,
    reserve_as_planned,
    some_pods,
    spread,
)
from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod, manifest
from tests.support.plan_gangs import kubernetes, members

POOL, CAPACITY_TYPE = "karpenter.sh/nodepool", "karpenter.sh/capacity-type"
TYPE, AWS = "node.kubernetes.io/instance-type", "karpenter.k8s.aws/instance-"
CLASS = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
TAINT = {"key": "dedicated", "value": "x", "effect": "NoSchedule"}


def a_pool(name="pool", *requirements, labels=None, claim=(), **spec):
    """A requirement is a mapping, or (key, operator, values...)."""
    listed = [
        each if isinstance(each, dict) else {"key": each[0], "operator": each[1], "values": list(each[2:])}
        for each in requirements
    ]
    template = {"metadata": {"labels": labels}, "spec": {"nodeClassRef": CLASS, "requirements": listed, **dict(claim)}}
    return manifest("karpenter.sh/v1", "NodePool", name, spec={"template": template, **spec})


def a_size(name, cpu, price=None, **more):
    return {"name": name, "price": price or cpu, "capacity": {"cpu": cpu, "memory": "64Gi"}, **more}


SIZES = [
    a_size("m5.large", 2),
    a_size("c7gn.xlarge", 4),
    a_size("m7i-flex.2xlarge", 8),
    a_size("g6.4xlarge", 16, labels={f"{AWS}gpu-name": "l4"}, allocatable={"nvidia.com/gpu": 1}),
]
SELECTED = {
    "category": ((f"{AWS}category", "In", "c", "g"), {"c7gn.xlarge", "g6.4xlarge"}),
    "family": ((f"{AWS}family", "In", "m7i-flex"), {"m7i-flex.2xlarge"}),
    "size": ((f"{AWS}size", "NotIn", "large", "xlarge"), {"m7i-flex.2xlarge", "g6.4xlarge"}),
    "Gt": ((f"{AWS}generation", "Gt", "6"), {"c7gn.xlarge", "m7i-flex.2xlarge"}),
    "Gte": ((f"{AWS}cpu", "Gte", "8"), {"m7i-flex.2xlarge", "g6.4xlarge"}),
    "Lte": ((f"{AWS}cpu", "Lte", "4"), {"m5.large", "c7gn.xlarge"}),
    "architecture": (("beta.kubernetes.io/arch", "In", "arm64"), {"c7gn.xlarge"}),
    "instance type": ((TYPE, "In", "m5.large", "m9.large"), {"m5.large"}),
    "a label that one size has": ((f"{AWS}gpu-name", "Exists"), {"g6.4xlarge"}),
    "a GPU's maker": ((f"{AWS}gpu-manufacturer", "In", "nvidia"), {"g6.4xlarge"}),
    "its absence": ((f"{AWS}gpu-name", "DoesNotExist"), {"m5.large", "c7gn.xlarge", "m7i-flex.2xlarge"}),
}


@pytest.mark.parametrize(("requirement", "want"), SELECTED.values(), ids=SELECTED.keys())
def test_requirements_select_sizes(client, requirement, want):
    pods = [a_pod(f"p{index}", nodeSelector={TYPE: size["name"]}) for index, size in enumerate(SIZES)]
    plan = client.scale_up(pods, templates=[a_pool("pool", requirement), *SIZES])
    assert {node.labels[TYPE] for node in plan.nodes} == want
    assert [each.object.kind for each in plan.skipped] == ["size"] * (len(SIZES) - len(want))


def test_a_size_with_a_grace_cpu_is_arm(client):
    (node,) = client.scale_up(a_pod("p"), templates=[a_pool(), a_size("p6e-gb200.36xlarge", 144)]).nodes
    assert node.labels["kubernetes.io/arch"] == "arm64"


def test_a_node_has_its_pools_labels_and_taints_and_not_its_startup_taints(client):
    claim = {"taints": [TAINT], "startupTaints": [{"key": "boot", "effect": "NoSchedule"}]}
    pool = a_pool("pool", (ZONE, "In", "a", "b", "c"), ("tier", "In", "1", "2"), labels={"team": "ml"}, claim=claim)
    client.apply(a_daemon_set("agent", nodeSelector={"karpenter.sh/initialized": "true"}, tolerations=[TAINT]))
    pods = [a_pod("yes", nodeSelector={"team": "ml", "tier": "2"}, tolerations=[TAINT]), a_pod("no")]
    size = a_size("m5.large", 2, requirements=[one_of(ZONE, "b", "c", "d")])
    plan = client.scale_up(pods, templates=[pool, size])
    (node,) = plan.nodes
    assert placements(plan) == {"yes": "pool-m5-large-1"}
    assert objects_of(node, "Node")[0]["spec"]["taints"] == [TAINT]
    assert (node.labels[POOL], node.labels["karpenter.k8s.aws/ec2nodeclass"]) == ("pool", "default")
    assert {(ZONE, "In", "b", "c"), ("tier", "In", "2")} <= requirements_of(node)
    assert len(objects_of(node, "Pod")) == 1
    carry_out(client, plan, pods)


def test_one_instance_type_can_have_a_price_for_each_capacity_type(client):
    sizes = [a_size("m5.large", 2, price, labels={CAPACITY_TYPE: kind}) for kind, price in (("spot", 1), ("od", 3))]
    for allowed, cost in ((["spot", "od"], 1), (["od"], 3)):
        assert (
            client.scale_up(a_pod("p"), templates=[a_pool("p", (CAPACITY_TYPE, "In", *allowed)), *sizes]).cost == cost
        )


def test_min_values_keep_zones_open(client):
    pool = a_pool("pool", {"key": ZONE, "operator": "In", "values": ["a", "b"], "minValues": 2})
    plan = client.scale_up([a_pod("any"), a_pod("one", nodeSelector={ZONE: "a"})], templates=[pool, SIZES[0]])
    assert placements(plan).keys() == {"any"}


def test_limits_count_the_capacity_of_the_pools_nodes_except_those_being_deleted(client):
    old, going, other = (a_node(name, "1", labels={POOL: pool}, taints=[TAINT]) for name, pool in ("ap", "bp", "cq"))
    old["status"]["capacity"] = {"cpu": "4"}
    going["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    client.apply([old, going, other])
    size = a_size("m5.xlarge", 4, allocatable={"cpu": 3})
    for limits, want in (({"cpu": 12}, 2), ({"cpu": "11999m"}, 1), ({"nodes": 4}, 3), ({"cpu": 0}, 0)):
        plan = client.scale_up(some_pods(5, "3"), templates=[a_pool("p", limits=limits), size])
        assert len(plan.nodes) == want
    message = "another node would pass NodePool p's limit of 0 cpu, counting the plan's nodes and 4 on existing ones"
    assert reasons(plan) == {"p-m5-xlarge": [("NOT_CONSIDERED", message)]}


def test_the_pools_share_a_sizes_max_count(client):
    plan = client.scale_up(some_pods(5, "2"), templates=[a_pool("a"), a_pool("b"), a_size("m5.large", 2, maxCount=3)])
    assert len(plan.nodes) == 3


WORKLOADS = {
    "single pods": some_pods(3, "2"),
    "spread pods": some_pods(3, "2", labels={"app": "a"}, topologySpreadConstraints=spread("a", HOSTNAME)),
    "a gang": kubernetes("job", members("job", [None] * 3, 2), level=ZONE),
}


@pytest.mark.parametrize("demand", WORKLOADS.values(), ids=WORKLOADS.keys())
def test_a_higher_weight_goes_before_a_lower_price_up_to_its_limit(client, demand):
    sizes = [a_size("m5.large", 2, 1), a_size("m7.large", 2, 9)]
    dear = a_pool("dear", (TYPE, "In", "m7.large"), (ZONE, "In", "a"), weight=10, limits={"cpu": 4})
    plan = client.scale_up(demand, templates=[a_pool("cheap", (ZONE, "In", "a")), dear, *sizes])
    assert node_counts(plan) == {"dear-m7-large": 2, "cheap-m5-large": 1}


def test_a_limited_pool_goes_first_to_the_pods_that_have_no_other(client):
    pods = [*some_pods(2, "2"), a_pod("z", "1", nodeSelector={POOL: "first"})]
    plan = client.scale_up(pods, templates=[a_pool("first", weight=2, limits={"nodes": 1}), a_pool("other"), SIZES[0]])
    assert len(placements(plan)) == 3


def test_a_copy_takes_its_pools_zones_and_serves_no_other_pool(client):
    client.apply(a_node("old", "2", labels={POOL: "own", ZONE: "a"}))
    pools = [a_pool("own", (ZONE, "In", "a", "b")), a_pool("other", weight=9)]
    plan = client.scale_up(a_pod("p", nodeSelector={ZONE: "b"}), templates=[*pools, {"copy": "old"}])
    assert node_counts(plan) == {"own-old": 1}
    assert "cannot copy a node of NodePool own" in plan.skipped[0].reason


def test_a_node_with_its_pools_startup_taint_is_not_asked_for_again(client):
    boot = {"key": "boot", "effect": "NoSchedule"}
    client.apply(a_node("new", "2", labels={POOL: "pool", TYPE: "m5.large"}, taints=[boot]))
    plan = client.scale_up(a_pod("p"), templates=[a_pool(claim={"startupTaints": [boot]}), *SIZES])
    assert (node_counts(plan), placements(plan)) == ({}, {"p": "new"})


KUBELET = {
    "maxPods": ({"maxPods": 2}, "100m", "1Mi", 2),
    "podsPerCore": ({"podsPerCore": 2}, "100m", "1Mi", 4),
    "reserved": ({"kubeReserved": {"cpu": "300m"}, "systemReserved": {"cpu": "300m"}}, "500m", "1Mi", 2),
    "a threshold": ({"evictionHard": {"memory.available": "1Gi"}}, "100m", "16Gi", 3),
    "a percentage": ({"evictionHard": {"memory.available": "26%"}}, "100m", "16Gi", 2),
}


@pytest.mark.parametrize(("kubelet", "cpu", "memory", "want"), KUBELET.values(), ids=KUBELET.keys())
def test_kubelet_settings_of_the_pool_or_its_class_leave_less_room(client, kubelet, cpu, memory, want):
    node_class = manifest("karpenter.k8s.aws/v1", "EC2NodeClass", "default", spec={"kubelet": kubelet, "role": "r"})
    for given in ([a_pool(limits={"nodes": 1}), node_class], [a_pool(limits={"nodes": 1}, claim={"kubelet": kubelet})]):
        assert len(placements(client.scale_up(some_pods(6, cpu, memory=memory), templates=[*given, SIZES[0]]))) == want


NOT_READY = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
BAD = {
    "no sizes": ([a_pool()], "a NodePool lacks node sizes"),
    "static": ([a_pool(replicas=2), *SIZES], "NodePool pool: spec.replicas is set"),
    "not ready": ([a_pool() | NOT_READY, *SIZES], "NodePool pool: it is not Ready"),
    "a label of no size": (
        [a_pool("pool", (f"{AWS}hypervisor", "NotIn", "xen")), *SIZES],
        f"requires {AWS}hypervisor!=xen, and no size has that label",
    ),
    "minValues over sizes": (
        [a_pool("pool", {"key": f"{AWS}family", "operator": "Exists", "minValues": 2}), *SIZES],
        f"minValues 2 of {AWS}family needs a choice of sizes",
    ),
    "an unknown field": ([a_pool(claim={"placement": {"a": 1}}), *SIZES], "spec.template.spec.placement: is not a"),
    "a misspelt field": ([a_pool(limit={"cpu": 1}), *SIZES], "did you mean limits?"),
    "a misspelt limit": ([a_pool(limits={"cpus": 1}), *SIZES], "spec.limits.cpus: is not a resource"),
    "a weight": ([a_pool(weight=101), *SIZES], "spec.weight: 101 is out of range"),
    "a bound": ([a_pool("pool", (f"{AWS}cpu", "Gte", "many")), *SIZES], "requirements[0].values: ['many'] is not one"),
    "a label against a requirement": ([a_pool("pool", ("a", "In", "1"), labels={"a": "2"}), *SIZES], "they leave a"),
    "an expression": ([a_pool(claim={"kubelet": {"maxPods": "vcpus * 2"}}), *SIZES], "kubelet.maxPods: 'vcpus * 2'"),
    "twice": ([a_pool(), a_pool(), *SIZES], "two NodePools have this name"),
    "another project's": (
        [a_pool() | {"apiVersion": "apps.openyurt.io/v1beta1"}, *SIZES],
        "use one of karpenter.sh/v1",
    ),
    "an overlay": ([a_pool(), a_pool() | {"kind": "NodeOverlay"}, *SIZES], "NodeOverlay pool: kind"),
    "too many": ([*(a_pool(f"p{each}") for each in range(65)), *SIZES], "more than 64"),
    "a size without memory": ([{"name": "m", "capacity": {"cpu": 1}}], "capacity: has no memory"),
    "a size and a copy": ([a_size("m", 1, copy="n")], "`capacity` does not go with `copy`"),
}


@pytest.mark.parametrize(("templates", "said"), BAD.values(), ids=BAD.keys())
def test_what_cannot_be_kept_is_refused_by_name(client, templates, said):
    with pytest.raises(InvalidArgument, match=re.escape(said)):
        client.scale_up(a_pod("p"), templates=templates)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(each, marks=pytest.mark.slow) for each in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(8, 40))
def test_within_limits_as_many_pods_are_placed_as_cheaply_as_by_brute_force(client, seed):
    rng = random.Random(seed)
    sizes = [(cpu, rng.randint(1, 9)) for cpu in rng.sample([3, 4, 7, 9, 12], 3)]
    limits, count = {"cpu": rng.randint(3, 30), "nodes": rng.randint(1, 4)}, rng.randint(2, 10)
    given = [a_size(f"s{cpu}", cpu, price) for cpu, price in sizes]
    plan = client.scale_up(some_pods(count, "3"), templates=[a_pool(limits=limits), *given])
    mixes = ([size for size, n in zip(sizes, ns, strict=True) for _ in range(n)] for ns in product(range(5), repeat=3))
    best = min(
        (-min(count, sum(cpu // 3 for cpu, _ in mix)), sum(price for _, price in mix))
        for mix in mixes
        if len(mix) <= limits["nodes"] and sum(cpu for cpu, _ in mix) <= limits["cpu"]
    )
    assert (-len(placements(plan)), plan.cost) == best


@pytest.mark.parametrize("seed", seeds(8, 50))
def test_a_plan_keeps_each_pools_rules_and_works_as_promised(client, seed):
    rng = random.Random(seed)
    rules = {
        name: (rng.sample("abc", rng.randint(1, 3)), rng.sample("mcg", 2), rng.choice([8, 20, 1000]))
        for name in ("p0", "p1", "p2")[: rng.randint(1, 3)]
    }
    pools = [
        a_pool(
            name,
            (ZONE, "In", *zones),
            (f"{AWS}category", "In", *categories),
            limits={"cpu": limit},
            weight=rng.choice([None, 1, 2]),
            claim={"taints": [TAINT]} if rng.random() < 0.2 else {},
        )
        for name, (zones, categories, limit) in rules.items()
    ]
    client.apply([a_node("old", "3", labels={POOL: "p0", ZONE: "a"}), a_daemon_set("agent", "200m")])
    demand = []
    for app in ("w0", "w1", "w2"):
        spec = rng.choice(
            [
                {},
                {"nodeSelector": {ZONE: rng.choice("abc")}},
                {"nodeSelector": {POOL: "p0"}, "tolerations": [TAINT]},
                {"topologySpreadConstraints": spread(app, ZONE)},
                {"affinity": pod_affinity("podAffinity", app, ZONE)},
            ]
        )
        pods = some_pods(rng.randint(1, 5), rng.choice("135"), f"{app}-", labels={"app": app}, **spec)
        demand += kubernetes(app, pods, level=ZONE) if not spec and rng.random() < 0.7 else pods

    plan = client.scale_up(demand, templates=[*pools, *SIZES])

    cpus, used = {size["name"]: size["capacity"]["cpu"] for size in SIZES}, Counter(p0=3)
    for node in plan.nodes:
        zones, categories, limit = rules[node.labels[POOL]]
        used[node.labels[POOL]] += cpus[node.labels[TYPE]]
        assert node.labels[ZONE] in zones
        assert node.labels[TYPE][0] in categories
        assert used[node.labels[POOL]] <= limit
    assert plan.lower_bound <= plan.cost
    add_nodes(client, plan)
    if not plan.refusals:
        assert not client.scale_up(demand, templates=[*pools, *SIZES]).nodes
    reserve_as_planned(client, plan, demand)
