"""Which pods get nodes: pending ones, gangs, pods that depend on each other, and upcoming nodes."""

import random
import sys
from datetime import UTC, datetime, timedelta

import pytest

from moorage import Client, InvalidArgument
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED, OUTCOME_ERROR, OUTCOME_UNSCHEDULABLE
from moorage_server.commit.timer import Timer
from moorage_server.manifests import read_object
from moorage_server.model.call_errors import Abandoned
from moorage_server.planning.scale_up.nodes.templates import Template
from moorage_server.planning.scale_up.plan import plan_scale_up
from moorage_server.plugins.registry import empty_state
from moorage_server.scheduler.demand import Demand
from moorage_server.state import keys
from moorage_server.state.transaction import Transaction
from moorage_store import ORIGIN
from tests.server.planning.scale_up.plans import (
    a_daemon_set,
    add_nodes,
    carry_out,
    gpu_pod,
    node_counts,
    node_template,
    objects_of,
    one_of,
    owned_by_daemon_set,
    placements,
    pod_affinity,
    reasons,
    requirements_of,
    some_pods,
    spread,
)
from tests.support.objects import HOSTNAME, ZONE, a_claim, a_node, a_pod, a_request, a_slice, gpus
from tests.support.workers import running_worker

NOT_READY = {"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}
UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
ZONES = [one_of(ZONE, "a", "b", "c")]


def aged(node, minutes):
    node["metadata"]["creationTimestamp"] = f"{datetime.now(UTC) - timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}"
    return node


def test_pods_that_fit_on_existing_nodes_cause_no_new_node(client):
    client.apply(a_node("old", "4"))
    assert node_counts(client.scale_up(some_pods(4), templates=node_template("t"))) == {}
    plan = client.scale_up(some_pods(5), templates=node_template("t"))
    assert sorted(placements(plan).values()) == ["old"] * 4 + ["t-1"]
    assert set(placements(client.scale_up(some_pods(4), templates=node_template("t"), nodes=[])).values()) == {"t-1"}


def test_without_a_demand_the_pending_pods_are_planned_for(client):
    gated = a_pod("gated", schedulingGates=[{"name": "wait"}])
    others = [a_pod("done", phase="Failed"), owned_by_daemon_set(a_pod("agent"), "agent"), gated, a_pod("held")]
    assert not client.scale_up(templates=node_template("t")).decisions
    client.apply([a_node("old", "2"), a_pod("bound", nodeName="old"), a_pod("pending"), *others])
    client.reserve(a_pod("held"))
    plan = client.scale_up(templates=node_template("t"))
    assert [(each.pod.name, each.node) for each in plan.decisions] == [("pending", "t-1")]
    (held,) = client.scale_up(a_pod("held"), templates=node_template("t")).decisions
    assert (held.outcome, held.node) == (OUTCOME_ALREADY_PLACED, "old")


def test_a_pod_that_no_new_node_takes_adds_none_however_often_it_is_asked(client):
    client.apply([a_daemon_set("agent", "1"), *gpu_pod("big", 2, "8")])
    templates = [
        node_template("gpu", devices=2),
        node_template("cpu", "16"),
        node_template("off", "16", devices=2, max_count=0),
    ]
    for _ in range(3):
        plan = client.scale_up(templates=templates)
        assert not plan.nodes
        assert plan.decisions[0].outcome == OUTCOME_UNSCHEDULABLE
    why = reasons(plan)
    assert why["gpu"] == [("INSUFFICIENT_RESOURCE", "cpu: wants 8, 7 of 8 is free")]
    assert [code for code, _ in why["cpu"]] == ["DEVICES"]
    assert why["off"] == [("NOT_CONSIDERED", "the template is at its limit of 0 new nodes")]


def test_a_missing_claim_adds_no_node(client):
    plan = client.scale_up(a_pod("p", claims=["gone"]), templates=node_template("t", devices=1))
    assert (node_counts(plan), reasons(plan)) == (
        {},
        {"t": [("MISSING_OBJECT", "ResourceClaim default/gone does not exist")]},
    )


def test_a_selector_that_fails_is_an_error_and_not_a_lack_of_room(client):
    client.apply([a_node("old"), a_slice("old", gpus(1))])
    demand = gpu_pod("p", request=a_request("gpu", 1, 'device.attributes["gpu.example.com"].model == "x"'))
    plan = client.scale_up(demand, templates=node_template("t", devices=gpus(1, model="x")))
    assert (node_counts(plan), plan.decisions[0].outcome) == ({}, OUTCOME_ERROR)


def test_pods_that_share_a_claim_share_a_node(client):
    demand = [a_claim("shared"), *some_pods(3, claims=["shared"])]
    plan = client.scale_up(
        demand, templates=[node_template("one", "1", devices=1), node_template("four", "4", devices=1)]
    )
    assert list(placements(plan).values()) == ["four-1"] * 3
    carry_out(client, plan, demand)


GPU_LABEL = {"accelerator": "h100"}
TYPE = {"node.kubernetes.io/instance-type": "g1"}
UPCOMING = {
    "slices not published": ([a_node("new", labels=GPU_LABEL)], ["slices of gpu.example.com"]),
    "some slices published": (
        [a_node("new", labels=GPU_LABEL), a_slice("new", gpus(1), slices=2)],
        ["slices of gpu.example.com"],
    ),
    "still tainted": (
        [aged(a_node("new", taints=[NOT_READY]), 5), a_slice("new", gpus(2))],
        ["taint node.kubernetes.io/not-ready:NoSchedule"],
    ),
    "young, and with a pod already": (
        [aged(a_node("new", labels=GPU_LABEL), 1), a_pod("early", nodeName="new")],
        ["slices of gpu.example.com"],
    ),
    "too old": ([aged(a_node("new", labels=GPU_LABEL), 20)], None),
    "unreachable": ([a_node("new", labels=GPU_LABEL, taints=[UNREACHABLE])], None),
    "broken after running pods": (
        [a_node("new", labels=GPU_LABEL, taints=[NOT_READY]), a_pod("x", nodeName="new")],
        None,
    ),
    "of the same size and another kind": ([a_node("new")], None),
}


@pytest.mark.parametrize(("cluster", "waits_for"), UPCOMING.values(), ids=UPCOMING.keys())
def test_an_upcoming_node_causes_no_second_scale_up(client, cluster, waits_for):
    client.apply(cluster)
    plan = client.scale_up(gpu_pod("p", 2), templates=node_template("t", devices=2, labels=GPU_LABEL))
    assert placements(plan) == {"p": "new" if waits_for else "t-1"}
    assert [each.waits_for for each in plan.upcoming_nodes] == ([waits_for] if waits_for else [])


def test_a_node_is_recognised_by_its_instance_type_and_waits_for_its_device_plugin(client):
    gpu = {"example.com/gpu": "2"}
    client.apply([a_node("new", "7900m", labels=TYPE), a_daemon_set("agent", "4")])
    plan = client.scale_up(
        some_pods(2, "3", resources={"example.com/gpu": "1"}), templates=node_template("t", resources=gpu, labels=TYPE)
    )
    assert sorted(placements(plan).values()) == ["new", "t-1"]
    assert plan.upcoming_nodes[0].waits_for == ["resource example.com/gpu"]


def test_the_startup_limit_can_be_raised(client):
    client.apply(aged(a_node("new", taints=[NOT_READY]), 20))
    assert placements(client.scale_up(a_pod("p"), templates=node_template("t"), startup_limit=1800)) == {"p": "new"}


@pytest.mark.parametrize("annotated", [True, False], ids=["as planned", "without the plan's annotations"])
def test_a_tight_plan_is_not_bought_twice_while_its_nodes_have_no_slices(client, annotated):
    rng = random.Random(3)
    client.apply([part for i in range(40) for part in gpu_pod(f"p{i}", rng.choice([1, 2, 3]), str(rng.randint(2, 7)))])
    templates = [
        node_template("a", "16", devices=4, labels={"kind": "a"}, price=5),
        node_template("b", "24", devices=8, labels={"kind": "b"}, price=9),
    ]
    first = client.scale_up(templates=templates)
    nodes = [objects_of(node)[0] for node in first.nodes]
    for node in () if annotated else nodes:
        del node["metadata"]["annotations"]
    client.apply(nodes)
    second = client.scale_up(templates=templates)
    assert (len(second.nodes), len(placements(second)), len(second.upcoming_nodes)) == (0, 40, len(nodes))
    add_nodes(client, first)
    assert not client.scale_up(templates=templates).nodes


def test_a_gang_gets_the_cheapest_domain_and_uses_the_room_that_is_there(client):
    client.apply([a_node("in-a", "4", labels={ZONE: "a"}), a_node("in-b", "8", labels={ZONE: "b"})])
    pods = some_pods(4, "4")
    plan = client.scale_up(pods, templates=node_template("t", open=ZONES, price=1), topology_key=ZONE)
    assert [requirements_of(node) for node in plan.nodes] == [{(ZONE, "In", "b")}]
    assert (plan.gangs[0].placed, plan.gangs[0].domain) == (True, "b")
    carry_out(client, plan, pods, topology_key=ZONE)


GANGS = {
    "all or no node": ({"gang": True}, 2, {}, 0),
    "as many as the limit allows": ({"min_count": 3}, 2, {"small": 2}, 4),
    "on one node": ({"topology_key": HOSTNAME}, 9, {"large": 1}, 5),
    "a label that no template has": ({"topology_key": "rack"}, 9, {}, 0),
}


@pytest.mark.parametrize(("gang", "max_count", "expected", "placed"), GANGS.values(), ids=GANGS.keys())
def test_gangs(client, gang, max_count, expected, placed):
    templates = [
        node_template("small", max_count=max_count, price=1),
        node_template("large", "32", max_count=max_count // 9, price=9),
    ]
    plan = client.scale_up(some_pods(5, "4"), templates=templates, **gang)
    assert (node_counts(plan), len(placements(plan)), plan.gangs[0].placed) == (expected, placed, bool(placed))
    assert sum(len(each.pods) for each in plan.refusals) == 5 - placed
    carry_out(client, plan, some_pods(5, "4"), **gang)


RELATED = {
    "one to a node": ({"affinity": pod_affinity("podAntiAffinity", "web", HOSTNAME)}, {"small": 6}, 6),
    "one to a zone": ({"affinity": pod_affinity("podAntiAffinity", "web", ZONE)}, {"small": 3}, 3),
    "all on a node": ({"affinity": pod_affinity("podAffinity", "web", HOSTNAME)}, {"large": 1}, 6),
    "spread over zones": ({"topologySpreadConstraints": spread("web", ZONE)}, {"small": 3}, 6),
    "spread over nodes, some of them full": ({"topologySpreadConstraints": spread("web", HOSTNAME)}, {"small": 6}, 6),
}


@pytest.mark.parametrize(("rule", "expected", "placed"), RELATED.values(), ids=RELATED.keys())
def test_pods_that_depend_on_each_other(client, rule, expected, placed):
    client.apply([a_node(f"full-{zone}", "0", labels={ZONE: zone}) for zone in "abc"])
    pods = some_pods(6, labels={"app": "web"}, **rule)
    templates = [node_template("small", "2", open=ZONES, price=2), node_template("large", "8", open=ZONES, price=5)]
    plan = client.scale_up(pods, templates=templates)
    assert (node_counts(plan), len(placements(plan))) == (expected, placed)
    carry_out(client, plan, pods)


def test_a_long_plan_is_not_moved_to_a_second_replica_while_no_other_request_waits():
    with running_worker() as worker, Client(worker.address) as client:
        assert node_counts(client.scale_up(some_pods(400), templates=node_template("t", "100", "1Ti"))) == {"t": 4}
        assert worker.clusters.counters.slow_requests == 0


def test_a_templates_taints_are_merged_with_the_nodes_own(client):
    node = a_node("t", taints=[{"key": "team", "value": "own", "effect": "NoSchedule"}])
    template = {"manifests": node, "taints": ["team=other:NoSchedule", "spot:NoExecute"]}
    own = {"key": "team", "value": "own"}
    pods = [a_pod("both", tolerations=[own, {"key": "spot", "operator": "Exists"}]), a_pod("one", tolerations=[own])]
    assert [pod.name for each in client.scale_up(pods, templates=template).nodes for pod in each.pods] == ["both"]
    with pytest.raises(InvalidArgument, match=r"taints\[0\]: 'spot' is not a taint"):
        client.scale_up(pods, templates={**template, "taints": ["spot"]})


def test_a_cancelled_plan_stops():
    state, template = empty_state(), Template("t", objects=[read_object(a_node("t"))])
    timer = Timer(wanted=lambda: not state.holds.by_id)
    demand = Demand([read_object(pod) for pod in some_pods(2000)])
    with pytest.raises(Abandoned):
        plan_scale_up(Transaction(state, 10**15, ORIGIN, "", budget=timer), demand, [template])
    assert state.records == {}


def lines_run_by_a_fork(size):
    state = empty_state()
    for name in (f"n{index}" for index in range(size)):
        for each in map(read_object, (a_node(name), a_slice(name, gpus(1)), a_pod(name, nodeName=name))):
            state.put(keys.key_of(each), each)
    added = [read_object(each) for each in (a_node("new"), a_slice("new", gpus(1)), a_pod("new", nodeName="new"))]
    lines = []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    # The first round builds the columns, and may grow them.
    for tracer in (None, trace):
        before = sys.gettrace()
        sys.settrace(tracer)
        with state.fork():
            for each in added:
                state.put(keys.key_of(each), each)
            state.resources.free("cpu")
            state.nodes.label(HOSTNAME)
        sys.settrace(before)
    return len(lines)


def test_a_fork_costs_what_it_changes_whatever_the_size_of_the_cluster():
    assert lines_run_by_a_fork(10) == lines_run_by_a_fork(1000) > 0
