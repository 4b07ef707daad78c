"""The faults that users have reported of systems that decide quota apart from placement, and their loops."""

import random

import pytest

from moorage.v1.cluster_pb2 import FairSharing
from moorage_server.model.queues import FINAL_SHARE, INITIAL_SHARE
from tests.server.preemption.reclaim.history import History, Work
from tests.server.preemption.reclaim.teams import RECLAIMS, on, teams
from tests.support.answers import fits, outcomes
from tests.support.markings import RACK, bound
from tests.support.objects import HOSTNAME, a_claim, a_class, a_device, a_node, a_request, a_slice
from tests.support.plans import SHARED, verdict, victims
from tests.support.queues import GPU, a_flavor, pod_group, pool, queued
from tests.support.volumes import bound_pair

BOTH = (FINAL_SHARE, INITIAL_SHARE)


def gpu_nodes(count, **resources):
    nodes = [a_node(f"a-{n}", resources={GPU: 8, **resources}, labels={"pool": "a"}) for n in range(count)]
    return [a_flavor("a"), *nodes]


def test_a_job_that_fits_no_node_takes_no_quota_from_one_that_does(cluster):
    client = cluster(*pool("a", 2, "4"), *teams(team=8))
    assert outcomes(client.reserve(queued("too-large", "6"))) == ["UNSCHEDULABLE"]
    assert outcomes(client.reserve(pod_group("g", "3", "3", "2"))) == ["UNSCHEDULABLE"] * 3
    assert outcomes(client.reserve(pod_group("fits", "4", "4"))) == ["PLACED"] * 2


def test_scattered_victims_are_not_evicted_for_a_pod_that_needs_a_whole_node(cluster):
    pods = [
        on(f"a-{node}", f"p{node}-{n}", 0, "team", resources={GPU: 1}, priority=9 if n < 6 else 0)
        for node in range(4)
        for n in range(8)
    ]
    client = cluster(*gpu_nodes(4), *teams(resource=GPU, team=32), *pods)
    plan = client.preempt(queued("new", "0", resources={GPU: 8}, priority=5))
    assert (verdict(plan), victims(plan)) == ("BLOCKED", [])
    assert "could reclaim the quota, but no allowed eviction makes room" in plan.message
    assert victims(client.preempt(queued("new", "0", resources={GPU: 2}, priority=5))) == ["p0-6", "p0-7"]


def test_victims_of_fair_sharing_are_in_the_one_domain_that_the_gang_needs(cluster):
    nodes = [a_node(f"a-{n}", "4", labels={"pool": "a", RACK: f"r{n // 2}"}) for n in range(6)]
    # By share and priority alone, one victim would come from the first rack and one from the second.
    pods = [on(f"a-{n}", f"p{n}", 4, "xy"[n // 2 % 2], priority=n % 2) for n in range(6)]
    client = cluster(a_flavor("a"), *nodes, *teams(team=24, x=0, y=0), *pods)
    client.configure(fair_sharing=FairSharing(enabled=True))
    plan = client.preempt([queued(f"g{n}", "4") for n in range(2)], gang=True, topology_key=RACK)
    assert victims(plan) in (["p0", "p1"], ["p2", "p3"], ["p4", "p5"])
    assert {each.node for each in plan.decisions} == {each.node for each in plan.victims}


def test_a_pod_without_a_gpu_is_a_victim_if_it_has_the_last_pod_slot(cluster):
    pods = [on("a-0", "gpus", 0, "team", resources={GPU: 4}, priority=9), on("a-0", "none", 0, "team")]
    client = cluster(*gpu_nodes(1, pods="2"), *teams(resource=GPU, team=8), *pods)
    assert victims(client.preempt(queued("new", "0", resources={GPU: 4}, priority=5))) == ["none"]


@pytest.mark.parametrize("tie", ["volume", "leader"])
def test_room_is_made_where_the_volume_or_the_leaders_selector_allows(cluster, tie):
    volume = bound_pair("data", on="a-1")
    ties = {
        "volume": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]},
        "leader": {"nodeSelector": {HOSTNAME: "a-1"}},
    }
    gang = [*pod_group("g", "4", total=2, role="leader", **ties[tie]), *pod_group("g", "0", total=2, role="worker")]
    pods = [on("a-0", "cheap", 4, "other"), on("a-1", "dear", 4, "other", priority=9)]
    client = cluster(*pool("a", 3, "4"), *teams(team=8, other=0), *volume, *pods)
    assert victims(client.preempt(gang)) == ["dear"]
    client.delete("Pod/default/cheap")
    assert outcomes(client.reserve(gang)) == ["UNSCHEDULABLE"] * 2
    assert fits(client, queued("takes-the-quota", "4"))


def test_nothing_is_evicted_for_a_gang_that_would_still_not_start(cluster):
    pods = [on("a-0", "borrower", 4, "other"), on("a-1", "within-quota", 4, "third")]
    client = cluster(*pool("a", 2, "4"), *teams(team=8, other=0, third=4), *pods)
    plan = client.preempt(pod_group("g", "4", "4"))
    assert (verdict(plan), victims(plan)) == ("BLOCKED", [])
    assert victims(client.preempt(pod_group("g", "2", "2"))) == ["borrower"]


def test_one_whole_gang_goes_instead_of_one_pod_of_each(cluster):
    pods = [bound(pod, f"a-{n}") for name in "wxyz" for n, pod in enumerate(pod_group(name, *"1111", queue="other"))]
    client = cluster(*pool("a", 4, "4"), *teams(team=16, other=0), *pods)
    plan = client.preempt(pod_group("g", *"1111"))
    assert [(each.members, each.evicted) for each in plan.broken_gangs] == [(4, 4)]
    assert len(plan.victims) == 4


def test_two_shares_of_sixty_percent_do_not_pass_a_quota_of_one(cluster):
    devices = a_slice("a-0", [a_device(f"gpu-{n}", {"memory": "100Gi"}, SHARED) for n in range(2)])
    client = cluster(*pool("a"), a_class(extendedResourceName=GPU), devices, *teams(resource=GPU, team=1))
    client.apply([a_claim(name, a_request(capacity={"requests": {"memory": "60Gi"}})) for name in ("low", "high")])
    assert outcomes(client.reserve(queued("low", "0", claims=["low"]))) == ["PLACED"]
    assert outcomes(client.reserve(high := queued("high", "0", claims=["high"], priority=1))) == ["UNSCHEDULABLE"]
    assert victims(client.preempt(high)) == ["low"]


def settled(cluster, objects, running, pending, strategies=()):
    history = History(cluster, random.Random(0), objects, strategies)
    history.pending += [*running, *pending]
    assert all(map(history.schedule, running))
    history.settle()
    return history


@pytest.mark.parametrize("strategies", [(), BOTH])
def test_two_queues_do_not_take_an_odd_cpu_from_each_other(cluster, strategies):
    x, y = ([Work(f"{queue}{n}", queue, 2) for n in range(5)] for queue in "xy")
    history = settled(cluster, [*pool("a", 1, "11"), *teams(x=5, y=5, spare=1)], x, y, strategies)
    assert sorted(work.queue for work in history.running) == list("xxxyy")
    assert len(history.log) == 2


def test_a_victim_that_comes_back_first_gets_neither_the_room_nor_the_quota(cluster):
    client = cluster(*pool("a", 2, "4"), *teams(team=4, other=0), on("a-0", "victim", 4, "other"))
    client.configure(fair_sharing=FairSharing(enabled=True))
    held = client.reserve(
        new := queued("new", "4"), victims=[each.pod for each in client.preempt(queued("new", "4")).victims]
    )
    client.delete("Pod/default/victim")
    again = queued("victim", "4", "other", priority=9)
    assert (fits(client, again), verdict(client.preempt(again))) == (False, "BLOCKED")
    client.confirm(held.reservation_id)
    client.apply(bound(new, held.decisions[0].node))
    assert verdict(client.preempt(again)) == "BLOCKED"


@pytest.mark.parametrize("weight", [1, 10**6, 0])
@pytest.mark.parametrize("strategies", [(FINAL_SHARE,), (INITIAL_SHARE,)])
def test_equal_shares_do_not_evict_each_other_however_they_would_round(cluster, weight, strategies):
    queues = teams(weights={"x": weight, "y": weight}, x=0, y=0, lender=4)
    history = settled(cluster, [*pool("a"), *queues], [Work("x", "x", 4)], [Work("y", "y", 4)], strategies)
    assert history.log == []


def test_shares_are_compared_again_after_victims_are_given_back(cluster):
    """Without `small`, x would have the lower share. But `large` frees enough alone, so `small` would stay."""
    running = [Work("small", "x", 2), Work("large", "y", 5)]
    objects = [*pool("a"), *teams(x=0, y=0, lender=7)]
    history = settled(cluster, objects, running, [Work("new", "x", 4, priority=1)], BOTH)
    assert history.log == []
    assert history.running == running


BORROWS = RECLAIMS | {"borrowWithinCohort": {"policy": "LowerPriority"}}
CYCLES = {
    "each queue swaps a small workload for a large one": (
        teams(x=3, y=3),
        [Work("x-large", "x", 4, 1), Work("y-small", "y", 3), Work("y-large", "y", 4, 1), Work("x-small", "x", 3)],
        (),
    ),
    "a borrower evicts the large one": (
        teams(BORROWS, x=2, y=1),
        [Work("x-large", "x", 3, 1), Work("y-large", "y", 3, 2), Work("x-small", "x", 2)],
        (),
    ),
    "fair sharing evicts the large one": (
        teams(x=0, y=0, lender=4),
        [Work("x-large", "x", 4, 1), Work("y-middle", "y", 3), Work("x-small", "x", 2)],
        BOTH,
    ),
}


@pytest.mark.parametrize(("queues", "works", "strategies"), CYCLES.values(), ids=CYCLES.keys())
def test_a_cycle_that_kueues_policies_allow_ends(cluster, queues, works, strategies):
    history = settled(cluster, [*pool("a", 1, "4"), *queues], works[:1], works[1:], strategies)
    assert 4 <= len(history.log) <= 5
    refusals = [history.client.preempt(work.manifests()).message for work in history.pending]
    assert any("evictions in a row" in message for message in refusals)
