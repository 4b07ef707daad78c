"""Random plans are carried out through Apply and Reserve."""

import random

import pytest

from moorage.v1.decision_pb2 import OUTCOME_PLACED, OUTCOME_UNSCHEDULABLE
from tests.server.planning.scale_up.plans import (
    a_daemon_set,
    add_nodes,
    affinity,
    described,
    homes,
    mix,
    objects_of,
    one_of,
    reserve_as_planned,
    spread,
    towards,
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
    templates = [{"copy": "old-1", "price": 3}] * (rng.random() < 0.4)
    for index in range(rng.randint(1, 3)):
        cpu, zones = rng.choice([4, 8, 16]), rng.sample(ZONES, rng.randint(1, 3))
        templates.append(
            described(
                f"t{index}",
                str(cpu),
                devices=rng.choice([(), 2, 4, shareable(2)]),
                price=round(cpu * rng.uniform(0.4, 1), 2),
                most=rng.choice([None, None, None, 1, 2]),
                open=[one_of(ZONE, *zones, least=rng.choice([0, 0, 0, min(2, len(zones))]))],
                taints=[TAINT] * (rng.random() < 0.15),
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
            {"affinity": towards("podAntiAffinity", app, rng.choice([HOSTNAME, ZONE]))},
            {"affinity": towards("podAffinity", rng.choice([app, "w0"]), ZONE)},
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
        objects.append(a_pod(name, cpu, labels={"app": app}, claims=[name] * bool(request), **spec))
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
    assert {pod.name for each in plan.refusals for pod in each.pods} == set(names) - homes(plan).keys()
    assert 0 <= plan.lower_bound <= plan.cost == pytest.approx(sum(node.price for node in plan.nodes))
    for template in (each for each in templates if each.get("max_count")):
        assert mix(plan).get(template["manifests"][0]["metadata"]["name"], 0) <= template["max_count"]
    for node in plan.nodes:
        assert (
            {pod.name for pod in node.pods} == {pod for pod, home in homes(plan).items() if home == node.name} != set()
        )
        assert objects_of(node)[0]["metadata"]["labels"] == node.labels
        assert all(admits(each, node.labels) and len(each.values) >= each.min_values for each in node.requirements)

    add_nodes(client, plan)
    # The limits count only new nodes, so asking again would rightly get more of those.
    unlimited = [each for each in templates if not each.get("max_count")] or [described("none", most=0)]
    assert not client.scale_up(demand, templates=unlimited).nodes
    reserve_as_planned(client, plan, demand)
    left = [each for each in demand if each["kind"] != "Pod" or each["metadata"]["name"] not in homes(plan)]
    # Reserve knows nothing of minimum values, so it may put a refused pod on a node that has to keep some open.
    if plan.refusals and not any(each.min_values for node in plan.nodes for each in node.requirements):
        assert not homes(client.allocate(left))
