"""Ties between victims, and nominated and terminating pods, as kube-scheduler treats them."""

import random

import pytest

from tests.support.nominated import nominated, terminating, with_status
from tests.support.objects import a_node, manifest
from tests.support.plans import verdict, victims
from tests.support.topology import pod

N1, N2 = a_node("n1", "4"), a_node("n2", "4")
URGENT, JOB = nominated("urgent", "n1"), pod("job", "n2", cpu="4", priority=5)
VICTIM = terminating("victim", "n1", priority=10)


def started(name, node, day, cpu="2", priority=0):
    document = pod(name, node, cpu=cpu, priority=priority)
    return with_status(document, startTime=f"2026-01-{day:02}T00:00:00Z") if day else document


def new(cpu="4", priority=100):
    return pod(cpu=cpu, priority=priority)


CASES = {
    "the youngest on a node": ([N1, started("a", "n1", 1), started("z", "n1", 2)], new("2"), ["z"]),
    "one that has not started is the youngest": ([N1, started("a", "n1", 9), started("z", "n1", 0)], new("2"), ["z"]),
    "priority comes before age": ([N1, started("a", "n1", 1), started("z", "n1", 2, priority=1)], new("2"), ["a"]),
    "offsets are compared as times": (
        [N1, with_status(started("a", "n1", 0), startTime="2026-01-02T01:00:00+09:00"), started("z", "n1", 2)],
        new("2"),
        ["z"],
    ),
    "the node whose oldest victim is youngest": (
        [N1, N2, started("a", "n1", 1), started("b", "n1", 9), started("y", "n2", 2), started("z", "n2", 3)],
        new(),
        ["y", "z"],
    ),
    "only victims of the highest priority count for that": (
        [
            *(N1, N2, started("a", "n1", 5, priority=1), started("b", "n1", 9)),
            *(started("y", "n2", 6, priority=1), started("z", "n2", 1)),
        ],
        new(),
        ["y", "z"],
    ),
    "the younger of two lesser victims, although the other frees more": (
        [a_node("n1", "8"), started("top", "n1", 1, "5", 1), started("a", "n1", 1), started("z", "n1", 2, "1")],
        new("6"),
        ["top", "z"],
    ),
    "a terminating pod is no cheaper than another": ([N1, N2, VICTIM, JOB], new(), ["job"]),
    "a nominated pod waits for its victim": ([N1, N2, VICTIM, JOB, URGENT], URGENT, ["victim"]),
    "also if only the cluster has its status": (
        [N1, N2, VICTIM, JOB, URGENT],
        pod("urgent", cpu="4", priority=100),
        ["victim"],
    ),
    "even if that will not be enough": (
        [N1, N2, terminating("victim", "n1", "2"), pod("late", "n1", cpu="2"), JOB, URGENT],
        URGENT,
        None,
    ),
    "but not for a pod that terminates for another reason": (
        [N1, N2, terminating("victim", "n1", reason="EvictionByEvictionAPI", priority=10), JOB, URGENT],
        URGENT,
        ["job"],
    ),
    "nor for one of its own priority": ([N1, N2, terminating("v", "n1", priority=100), JOB, URGENT], URGENT, ["job"]),
    "nor on a node that was cordoned": ([a_node("n1", "4", unschedulable=True), N2, VICTIM, JOB], URGENT, ["job"]),
    "nor on one that is too small": ([a_node("n1", "3"), N2, VICTIM, JOB], URGENT, ["job"]),
    "another pod of the request still preempts": ([N1, N2, VICTIM, JOB, URGENT], [new(), URGENT], ["job", "victim"]),
    "no eviction frees a nominated pod's room": ([N1, VICTIM, URGENT], new(), None),
    "a higher priority takes it, and the nominated pod is no victim": ([N1, VICTIM, URGENT], new("4", 101), ["victim"]),
    "victims make room for both": (
        [N1, started("a", "n1", 1), started("z", "n1", 2), nominated("urgent", "n1", "2")],
        new("2"),
        ["a", "z"],
    ),
}


@pytest.mark.parametrize(("objects", "demand", "want"), CASES.values(), ids=CASES.keys())
def test_victims(cluster, objects, demand, want):
    plan = cluster(*objects).preempt(demand)
    assert (verdict(plan), victims(plan)) == (("BLOCKED", []) if want is None else ("POSSIBLE", want))


def test_a_nominated_gang_waits_for_its_victims(cluster):
    members = [URGENT, nominated("second", "n2")]
    spare = [a_node("n3", "4"), pod("job", "n3", cpu="4")]
    api = cluster(N1, N2, *spare, VICTIM, terminating("other", "n2", priority=10), *members)
    plan = api.preempt(members, gang=True)
    assert victims(plan) == ["other", "victim"]
    assert "default/urgent is nominated to n1" in plan.message


@pytest.mark.parametrize(("policy", "want"), [("Never", []), ("PreemptLowerPriority", ["job"])])
def test_a_pod_group_has_a_preemption_policy(cluster, policy, want):
    spec = {"schedulingPolicy": {"gang": {"minCount": 1}}, "preemptionPolicy": policy}
    api = cluster(N2, JOB, manifest("scheduling.k8s.io/v1beta1", "PodGroup", "group", "default", spec=spec))
    assert victims(api.preempt(pod(cpu="4", priority=100, schedulingGroup={"podGroupName": "group"}))) == want


def test_ties_between_many_nodes_leave_the_proof_of_least_harm(cluster):
    days = random.Random(0).choices(range(1, 20), k=120)
    pods = [started(f"p{index}", f"n{index}", day, "4") for index, day in enumerate([*days, 28])]
    plan = cluster(*(a_node(f"n{index}", "4") for index in range(121)), *pods).preempt(new())
    assert (victims(plan), plan.least_harm) == (["p120"], True)


def test_victims_are_kube_schedulers_unless_others_cost_less(cluster):
    api, same = cluster(*(a_node(f"n{index}", "6") for index in range(3))), 0

    def cost(chosen):
        top = max((priority, -day) for priority, day, _ in chosen)
        return top[0], sum(priority + 2**31 for priority, _, _ in chosen), len(chosen), top[1]

    for seed in range(60):
        rng, options, by_name, documents = random.Random(seed), [], {}, []
        days, wanted = rng.sample(range(1, 29), 9), rng.randint(3, 6)
        for node in ("n0", "n1", "n2"):
            sizes = rng.choice([(2, 2, 2), (1, 2, 3), (1, 1, 2)])
            here = {f"{node}-{index}": (rng.choice((0, 0, 1)), days.pop(), size) for index, size in enumerate(sizes)}
            documents += [started(name, node, day, str(size), rank) for name, (rank, day, size) in here.items()]
            by_name |= here
            room, evicted = 6 - wanted, []
            for name in sorted(here, key=lambda name: (-here[name][0], here[name][1])):
                if here[name][2] <= room:
                    room -= here[name][2]
                else:
                    evicted.append(name)
            options.append(sorted(evicted))
        api.apply(documents)
        theirs = min(options, key=lambda names: cost([by_name[name] for name in names]))
        ours = victims(api.preempt(new(str(wanted))))
        same += ours == theirs
        assert ours == theirs or cost([by_name[n] for n in ours]) < cost([by_name[n] for n in theirs]), seed
    assert same > 45
