"""A plan promises nothing that Reserve would refuse for quota."""

import pytest

from tests.server.planning.scale_up.plans import node_counts, node_template, placements
from tests.support.objects import a_class, a_slice, a_template, gpus
from tests.support.plans import from_template, running, verdict, victims
from tests.support.queues import GPU, KUEUE, a_flavor, a_queue, group, pod_group, pool, queued


def replica(name, node, cpu, **fields):
    return running(name, node, cpu, memory="0", labels={KUEUE + "queue-name": "team"}, **fields)


def test_headroom_ends_with_the_quota(cluster):
    devices = [a_class(extendedResourceName=GPU), a_slice("a-0", gpus(8)), a_template("one")]
    team = a_queue("team", group(a=3, b=4), group(GPU, any=2))
    client = cluster(*pool("a"), *pool("b"), a_flavor("any", nodeLabels={}), *team, *devices)
    assert client.headroom(queued("p")).pods[0].count == 7
    assert client.headroom(queued("p", "0", **from_template("one"))).pods[0].count == 2
    assert client.headroom(pod_group("g", "1", "1")).pods[0].count == 3


@pytest.mark.parametrize(("quota", "want"), [(2, "POSSIBLE"), (1, "BLOCKED")])
def test_a_drain_needs_quota_in_the_flavor_that_the_pods_move_to(cluster, quota, want):
    pods = [replica("p", "a-0", "1"), replica("q", "a-0", "1")]
    client = cluster(*pool("a"), *pool("b"), *a_queue("team", group(a=2, b=quota)), *pods)
    assert verdict(client.drain("a-0")) == want


def test_no_node_is_added_for_pods_without_quota(cluster):
    client = cluster(a_flavor("a"), a_flavor("b"), *a_queue("team", group(a=0, b=8)))
    templates = [node_template(name, "4", labels={"pool": name}) for name in "ab"]
    plan = client.scale_up([queued(f"p{n}", "2") for n in range(10)], templates=templates)
    assert (node_counts(plan), len(placements(plan))) == ({"b": 2}, 4)
    assert node_counts(client.scale_up(pod_group("g", *["2"] * 4), templates=templates)) == {"b": 2}
    assert node_counts(client.scale_up(pod_group("g", *["2"] * 5), templates=templates)) == {}


@pytest.mark.parametrize("demand", [[queued("new", "4", priority=9)], pod_group("g", "2", "2", priority=9)])
def test_without_policies_a_queues_pod_evicts_none_of_its_queue(cluster, demand):
    client = cluster(*pool("a"), *a_queue("team", group(a=9)), replica("low", "a-0", "6"))
    assert "frees enough: withinClusterQueue is Never" in client.preempt(demand).message
    client.apply(a_queue("team", group(a=10)))
    assert "has the quota, but no allowed eviction makes room" in client.preempt(demand).message
    client.apply(a_queue("team", group(a=9), preemption={"withinClusterQueue": "LowerPriority"}))
    assert victims(client.preempt(demand)) == ["low"]
