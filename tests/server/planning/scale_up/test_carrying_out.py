"""Random plans are carried out through Apply and Reserve."""

import random

import pytest

from moorage.v1.decision_pb2 import OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE
from tests.server.planning.scale_up.plans import (
    a_daemon_set,
    add_nodes,
    affinity,
    node_counts,
    node_template,
    objects_of,
    one_of,
    placements,
    pod_affinity,
    reserve_as_planned,
    spread,
)
from tests.support.objects import (
    HOSTNAME,
    ZONE,
    a_claim,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    gpus,
    manifest,
)

ZONES = ("a", "b", "c")
TAINT = {"key": "dedicated", "value": "x", "effect": "NoSchedule"}


def shareable(count):
    return [a_device(f"gpu-{i}", {"share": "100"}, {"allowMultipleAllocations": True}) for i in range(count)]


def a_cluster(rng):
    objects = [a_template("one")]
    for name in ("old-1", "old-2", "old-3")[: rng.randint(1, 3)]:
        objects += [a_node(name, "4", labels={ZONE: rng.choice(ZONES)}), a_slice(name, gpus(rng.randint(1, 2)))]
        objects.append(a_pod(f"on-{name}", str(rng.randint(1, 4)), nodeName=name))
    daemons = [
        a_daemon_set("agent", "500m", ports=[9100]),
        a_daemon_set("zonal", "1", nodeSelector={ZONE: "b"}),
        a_daemon_set("watcher", "100m", resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one"}]),
    ]
    return objects + rng.sample(daemons, rng.randint(0, 2))


def some_templates(rng):
    templates = [{"copy": "old-1", "price": 3}] if rng.random() < 0.4 else []
    for index in range(rng.randint(1, 3)):
        cpu, zones = rng.choice([4, 8, 16]), rng.sample(ZONES, rng.randint(1, 3))
        templates.append(
            node_template(
                f"t{index}",
                str(cpu),
                devices=rng.choice([(), 2, 4, shareable(2)]),
                price=round(cpu * rng.uniform(0.4, 1), 2),
                max_count=rng.choice([None, None, None, 1, 2]),
                open=[one_of(ZONE, *zones, min_values=rng.choice([0, 0, 0, min(2, len(zones))]))],
                taints=[TAINT] if rng.random() < 0.15 else [],
            )
        )
    return templates


def a_workload(rng, app):
    spec = rng.choice(
        [
            {},
            {},
            {"ports": [rng.choice([80, 9100])]},
            {"nodeSelector": {ZONE: rng.choice(ZONES)}},
            {"affinity": affinity([(ZONE, "In", *rng.sample(ZONES, 2))], [(ZONE, "In", "elsewhere")])},
            {"affinity": pod_affinity("podAntiAffinity", app, rng.choice([HOSTNAME, ZONE]))},
            {"affinity": pod_affinity("podAffinity", rng.choice([app, "w0"]), ZONE)},
            {"topologySpreadConstraints": spread(app, rng.choice([HOSTNAME, ZONE]))},
            {"tolerations": [{"operator": "Exists"}]},
            {"schedulingGroup": {"podGroupName": app}},
        ]
    )
    count, cpu, objects = rng.randint(1, 5), rng.choice(["500m", "1", "2", "3", "6"]), []
    if "schedulingGroup" in spec:
        group = {"schedulingPolicy": {"gang": {"minCount": count}}}
        group |= {"schedulingConstraints": {"topology": [{"key": ZONE}]}} if rng.random() < 0.6 else {}
        objects.append(manifest("scheduling.k8s.io/v1alpha2", "PodGroup", app, "default", spec=group))
    share = a_request(capacity={"requests": {"share": str(rng.choice([30, 60]))}})
    request = rng.choice([None, None, a_request(), a_request(count=2), share])
    for name in (f"{app}-{index}" for index in range(count)):
        objects += [a_claim(name, request)] if request else []
        objects.append(a_pod(name, cpu, labels={"app": app}, claims=[name] if request else [], **spec))
    return objects


def admits(requirement, labels):
    value = labels.get(requirement.key)
    return (value in requirement.values) == (requirement.operator == "In")


@pytest.mark.parametrize("seed", [*range(40), 86, 113])
def test_a_plan_changes_nothing_and_works_as_promised(client, seed):
    rng = random.Random(seed)
    client.apply(a_cluster(rng))
    templates = some_templates(rng)
    demand = [each for index in range(rng.randint(1, 5)) for each in a_workload(rng, f"w{index}")]
    before = client.snapshot(), client.allocate(demand)

    plan = client.scale_up(demand, templates=templates)

    assert (client.snapshot(), client.allocate(demand)) == before
    assert client.scale_up(demand, templates=templates) == plan
    names = sorted(each["metadata"]["name"] for each in demand if each["kind"] == "Pod")
    assert sorted(each.pod.name for each in plan.decisions) == names
    assert {each.outcome for each in plan.decisions} <= {OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE}
    assert {pod.name for each in plan.refusals for pod in each.pods} == set(names) - placements(plan).keys()
    assert 0 <= plan.lower_bound <= plan.cost == pytest.approx(sum(node.price for node in plan.nodes))
    for template in (each for each in templates if each.get("max_count")):
        assert node_counts(plan).get(template["manifests"][0]["metadata"]["name"], 0) <= template["max_count"]
    for node in plan.nodes:
        assert (
            {pod.name for pod in node.pods}
            == {pod for pod, node_name in placements(plan).items() if node_name == node.name}
            != set()
        )
        assert objects_of(node)[0]["metadata"]["labels"] == node.labels
        assert all(admits(each, node.labels) and len(each.values) >= each.min_values for each in node.requirements)

    add_nodes(client, plan)
    # The limits count only new nodes, so asking again would rightly get more of those.
    unlimited = [each for each in templates if not each.get("max_count")] or [node_template("none", max_count=0)]
    assert not client.scale_up(demand, templates=unlimited).nodes
    reserve_as_planned(client, plan, demand)
    left = [each for each in demand if each["kind"] != "Pod" or each["metadata"]["name"] not in placements(plan)]
    # Reserve knows nothing of minimum values, so it may put a refused pod on a node that has to keep some open.
    if plan.refusals and not any(each.min_values for node in plan.nodes for each in node.requirements):
        assert not placements(client.allocate(left))
