"""Gangs as the victims of a preemption, and as its demand."""

import itertools
import random
from collections import Counter

import pytest

from tests.support.objects import a_pod, manifest
from tests.support.plan_gangs import (
    BLOCK,
    KAI_TOPOLOGY,
    KUEUE_TOPOLOGY,
    RACK,
    broken,
    composite,
    coscheduling,
    kai,
    kubernetes,
    kueue,
    members,
    racked,
    volcano,
)
from tests.support.plans import a_budget, running, verdict, victims

NAMES = ["ax1", "ax2", "ay1", "ay2"]
NODES = [racked(name) for name in NAMES]
NEW = a_pod("new", "8", priority=100)
ALL = {"disruptionMode": {"all": {}}}
HIGH = manifest("scheduling.k8s.io/v1", "PriorityClass", "high", value=500)
THREE_SMALL = members("small", ["ay2"] * 3, 2)
CONVENTIONS = [kubernetes, coscheduling, volcano, kai]


def train(count=3, **more):
    return members("train", NAMES[:count], **more)


@pytest.mark.parametrize("convention", [*CONVENTIONS, kueue])
def test_two_lone_pods_cost_less_than_one_member_that_breaks_its_gang(cluster, convention):
    api = cluster(*NODES, *convention("train", train()), *members("web", ["ay2"] * 2, 4))
    plan = api.preempt(NEW)
    assert (victims(plan), broken(plan), plan.least_harm) == (["web-0", "web-1"], [], True)
    plan = api.preempt(NEW, nodes=["ax1", "ax2"])
    assert (victims(plan), broken(plan)) == (["train-0"], [("train", 1, 3)])
    assert "train" in plan.victims[0].gang


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_member_beyond_the_minimum_costs_only_itself(cluster, convention):
    plan = cluster(*NODES, *convention("train", train(), 2), *members("web", ["ay2"] * 2, 4)).preempt(NEW)
    assert (victims(plan), broken(plan)) == (["train-0"], [])


PROTECTED = {
    "a PodGroup's priority": kubernetes("train", train(), 1, priority=500),
    "a PodGroup's class": kubernetes("train", train(), 1, priorityClassName="high"),
    "a CompositePodGroup's priority": composite("train", [[pod] for pod in train()], 1, priority=500),
    "Volcano's class": volcano("train", train(), 1, priorityClassName="high"),
    "KAI's class": kai("train", train(), 1, priorityClassName="high"),
    "KAI's preemptibility": kai("train", train(), 1, preemptibility="non-preemptible"),
    "one important pod of a unit": kubernetes("train", [*train(2), running("top", "ay1", "8", priority=500)], 1, **ALL),
}


@pytest.mark.parametrize("objects", PROTECTED.values(), ids=PROTECTED.keys())
def test_what_protects_a_gang(cluster, objects):
    api = cluster(*NODES, HIGH, *objects, *THREE_SMALL)
    assert victims(api.preempt(NEW)) == ["small-0", "small-1", "small-2"]
    assert verdict(api.preempt(NEW, nodes=["ax1", "ax2"])) == "BLOCKED"


def test_a_groups_priority_stands_for_its_pods_in_both_directions(cluster):
    api = cluster(NODES[0], *kubernetes("train", train(1, priority=900), priority=50))
    assert [(each.pod.name, each.priority) for each in api.preempt(NEW).victims] == [("train-0", 50)]
    assert victims(api.preempt(kubernetes("new", members("new", [None]), priority=60))) == ["train-0"]
    assert verdict(api.preempt(kubernetes("new", members("new", [None], priority=999), priority=40))) == "BLOCKED"


UNITS = {
    "1.36": kubernetes("train", train(), 1, version="v1alpha2", disruptionMode="PodGroup"),
    "1.37": kubernetes("train", train(), 1, **ALL),
    "composite": composite("train", [[pod] for pod in train()], 1, **ALL),
}


@pytest.mark.parametrize("objects", UNITS.values(), ids=UNITS.keys())
def test_a_unit_goes_whole_and_frees_all_its_nodes(cluster, objects):
    api = cluster(*NODES[:3], *objects)
    for plan in (api.preempt(NEW), api.preempt(members("new", [None] * 3, priority=100), gang=True)):
        assert (victims(plan), broken(plan)) == (["train-0", "train-1", "train-2"], [("train", 3, 3)])


def test_budgets_are_checked_for_a_whole_unit(cluster):
    pods = [*train(1), running("far", "ax2", "8", labels={"app": "web"})]
    api = cluster(*NODES[:2], a_budget("web", maxUnavailable=0), *kubernetes("train", pods, **ALL))
    plan = api.preempt(NEW, nodes=["ax1"])
    assert {each.pod.name: each.broken_budgets for each in plan.victims} == {"train-0": [], "far": ["default/web"]}
    assert verdict(api.preempt(NEW, nodes=["ax1"], keep_budgets=True)) == "BLOCKED"


def test_a_gang_does_not_evict_its_own_members(cluster):
    group, first, second = kubernetes("job", [*members("job", ["ax1"]), *members("job", [None], start=1, priority=9)])
    assert verdict(cluster(NODES[0], group, first).preempt(second)) == "BLOCKED"


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_new_member_of_a_gang_that_has_its_minimum_gets_victims(cluster, convention):
    group, first, second = convention("job", members("job", ["ax1", None], priority=100), 1)
    plan = cluster(*NODES[:2], group, first, running("web", "ax2", "8")).preempt(second)
    assert (victims(plan), plan.decisions[0].node) == (["web"], "ax2")


def test_pending_members_are_added_and_markings_are_ignored_on_request(cluster):
    group, *pods = coscheduling("new", members("new", [None] * 2, priority=100))
    api = cluster(*NODES[:2], *members("web", NAMES[:2]), group, *pods)
    assert verdict(api.preempt(pods[0])) == "BLOCKED"
    assert victims(api.preempt(pods[0], add_pending_members=True)) == ["web-0", "web-1"]
    assert len(api.preempt(pods[0], ignore_gang_markings=True).victims) == 1


def test_among_many_nodes_lone_pods_are_found_and_one_gang_is_broken_at_most(cluster):
    names = [f"ax{index:03}" for index in range(160)]
    gangs = [each for at in range(4) for each in volcano(f"g{at}", members(f"g{at}", names[at::4]))]
    api = cluster(*map(racked, names), *gangs)
    plan = api.preempt(members("new", [None] * 6, priority=100), gang=True)
    assert [(evicted, size) for _, evicted, size in broken(plan)] == [(6, 40)]
    api.apply([racked("bz1"), *members("web", ["bz1"] * 2, 4)])
    plan = api.preempt(NEW)
    assert (victims(plan), plan.least_harm) == (["web-0", "web-1"], True)


def test_slices_get_the_cheapest_racks_of_one_block_in_a_full_cluster(cluster):
    names = [f"{block}{rack}{host}" for block in "ab" for rack in "wxyz" for host in range(4)]
    cheap = {"aw": 1, "bx": 2, "bz": 2}
    pods = [running(name, name, "8", priority=cheap.get(name[:2], 9)) for name in names]
    api = cluster(*map(racked, names), KUEUE_TOPOLOGY, *pods)
    demand = kueue("new", members("new", [None] * 6, priority=100), BLOCK, (RACK, 3))
    plan = api.preempt(demand)
    assert Counter(name[:2] for name in victims(plan)) == {"bx": 3, "bz": 3}
    assert plan.gangs[0].placed
    assert all(each.node for each in api.reserve(demand, victims=victims(plan)).decisions)


def test_later_slices_take_the_room_of_a_gang_that_is_broken_already(cluster):
    racks = {rack: [f"a{rack}{host}" for host in range(9)] for rack in "stuvwxyz"}
    gangs = [each for rack, names in racks.items() for each in volcano(rack, members(rack, names[1:]))]
    api = cluster(KUEUE_TOPOLOGY, *(racked(name) for names in racks.values() for name in names), *gangs)
    plan = api.preempt(kueue("new", members("new", [None] * 8, priority=100), BLOCK, (RACK, 4)))
    assert [(evicted, size) for _, evicted, size in broken(plan)] == [(7, 8)]


def random_running_gang(rng, name, pods):
    """Its objects, and a function from evicted pods to all that are evicted and all that are lost."""
    names = [pod["metadata"]["name"] for pod in pods]
    minimum, kind = rng.randint(1, len(pods)), rng.choice(["flat", "flat", "unit", "tree"])
    parts, parts_needed = [set(names[:2]), set(names[2:])], rng.randint(1, 2)
    if kind == "tree" and len(pods) > 2:

        def lose_parts(gone):
            hit = [part for part in parts if part & gone]
            return gone, set(names) if 2 - len(hit) < parts_needed else set().union(*hit)

        return composite(name, [pods[:2], pods[2:]], parts_needed), lose_parts
    if kind == "unit":
        return kubernetes(name, pods, minimum, **ALL), lambda gone: [set(names) if gone else set()] * 2
    objects = rng.choice(CONVENTIONS)(name, pods, minimum)
    return objects, lambda gone: (gone, set(names) if len(names) - len(gone) < minimum else gone)


def random_demand(rng):
    """Its objects, its pods' CPUs, and a test of their nodes."""
    cpu = rng.randint(2, 4)
    size, make, allowed = rng.choice(
        [
            (1, lambda pods: pods, lambda _: True),
            (1, lambda pods: pods, lambda _: True),
            (2, lambda pods: kai("new", pods, level=RACK), lambda at: at[0][:2] == at[1][:2]),
            (3, lambda pods: coscheduling("new", pods), lambda _: True),
            (
                4,
                lambda pods: composite("new", [pods[:2], pods[2:]], part_level=BLOCK),
                lambda at: at[0][0] == at[1][0] and at[2][0] == at[3][0],
            ),
        ]
    )
    return make(members("new", [None] * size, cpu, priority=100)), [cpu] * size, allowed


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(each, marks=pytest.mark.slow) for each in range(12, 40))])
def test_victims_are_as_cheap_as_brute_force_finds_and_reserve_accepts_them(cluster, seed):
    rng = random.Random(seed)
    room = {name: rng.choice([4, 6]) for name in ("ax1", "ax2", "ay1", "bx1")}
    objects, pods, gangs = [KAI_TOPOLOGY, *(racked(name, cpu) for name, cpu in room.items())], {}, []
    for index, size in enumerate([3, rng.randint(2, 3), 1, 1, 1]):
        priority, app, own = rng.choice([0, 0, 0, 10, 200]), rng.choice("abc"), []
        for name in (f"g{index}-{number}" for number in range(size)):
            node = rng.choice([each for each in room if room[each] > 1] or [max(room, key=room.get)])
            if cpu := min(rng.randint(2, 3), room[node]):
                room[node] -= cpu
                pods[name] = (node, cpu, priority, app)
                own.append(running(name, node, str(cpu), priority=priority, labels={"app": app}))
        made, outcome = random_running_gang(rng, f"g{index}", own) if len(own) > 1 else (own, lambda gone: (gone, gone))
        objects += made
        gangs.append(({pod["metadata"]["name"] for pod in own}, outcome))
    demand, cpus, allowed = random_demand(rng)

    def cost(chosen):
        """None if the demand does not fit without these pods, or if others would go with them."""
        outcomes = [outcome(names & set(chosen)) for names, outcome in gangs]
        evicted, lost = (set().union(*each) for each in zip(*outcomes, strict=True))
        free = Counter(room) + sum((Counter({pods[name][0]: pods[name][1]}) for name in evicted), Counter())
        placements = filter(allowed, itertools.product(room, repeat=len(cpus)))
        if evicted != set(chosen) or not any(all(at.count(n) * cpus[0] <= free[n] for n in at) for at in placements):
            return None
        priorities = [pods[name][2] + 2**31 for name in lost]
        violations = max(sum(pods[name][3] == "a" for name in evicted) - 1, 0)
        return violations, max(priorities, default=-1), sum(priorities), len(lost)

    lower = [name for name in pods if pods[name][2] < 100]
    costs = (cost(each) for size in range(len(lower) + 1) for each in itertools.combinations(lower, size))
    least = min(filter(None, costs), default=None)
    api = cluster(*objects, a_budget("a", status={"disruptionsAllowed": 1}))
    plan = api.preempt(demand)
    assert verdict(plan) == ("BLOCKED" if least is None else "POSSIBLE")
    if least is not None:
        assert (cost(victims(plan)), plan.least_harm) == (least, True)
        reserved = api.reserve(demand, victims=victims(plan))
        assert [each.node for each in reserved.decisions] == [each.node for each in plan.decisions]
