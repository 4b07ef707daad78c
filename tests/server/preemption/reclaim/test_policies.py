"""What Kueue's own cases leave out: nodes, flavors, devices, budgets, and pods that are not an ordinary queue's."""

import pytest

from moorage.v1.cluster_pb2 import FairSharing
from tests.server.preemption.reclaim.teams import RECLAIMS, on, reasons, teams
from tests.support.answers import outcomes
from tests.support.markings import bound
from tests.support.objects import a_class, a_pod, a_slice, a_template, allocated, gpus, manifest
from tests.support.plans import a_budget, from_template, made_for, verdict, victims
from tests.support.queues import GPU, KUEUE, a_queue, a_workload, group, pod_group, pool, queued, timestamp

STOP, NEXT = "MayStopSearch", "TryNextFlavor"


@pytest.mark.parametrize(
    ("fungibility", "want"),
    [
        ({}, []),
        ({"whenCanPreempt": STOP}, ["low"]),
        ({"whenCanBorrow": NEXT}, []),
        ({"whenCanBorrow": NEXT, "whenCanPreempt": NEXT, "preference": "PreemptionOverBorrowing"}, ["low"]),
    ],
)
def test_fungibility_chooses_between_evicting_in_one_flavor_and_borrowing_in_the_next(cluster, fungibility, want):
    team = a_queue("team", group(a=4, b=0), cohortName="all", preemption=RECLAIMS, flavorFungibility=fungibility)
    lender = a_queue("lender", group(b=4), cohortName="all")
    client = cluster(*pool("a"), *pool("b"), *team, *lender, on("a-0", "low", 4, "team"))
    plan = client.preempt(queued("new", "4", priority=1))
    assert (victims(plan), plan.decisions[0].node) == (want, "a-0" if want else "b-0")


def test_nothing_is_evicted_for_the_quota_of_a_flavor_that_has_no_room(cluster):
    team = a_queue("team", group(a=4, b=4), preemption=RECLAIMS, flavorFungibility={"whenCanPreempt": STOP})
    client = cluster(*pool("a", 1, "2"), *pool("b"), *team, on("a-0", "low", 2, "team"))
    plan = client.preempt(queued("new", "4", priority=1))
    assert (victims(plan), plan.decisions[0].node) == ([], "b-0")


def test_a_flavor_in_which_it_reclaims_comes_before_one_in_which_it_evicts_its_own(cluster):
    team = a_queue("team", group(a=4, b=4), cohortName="all", preemption=RECLAIMS)
    other = a_queue("other", group(b=0), cohortName="all")
    client = cluster(*pool("a"), *pool("b"), *team, *other, on("a-0", "own", 4, "team"), on("b-0", "guest", 4, "other"))
    assert reasons(client.preempt(queued("new", "4", priority=1))) == {"guest": "InCohortReclamation"}


def test_victims_for_quota_and_for_room_are_joined(cluster):
    pods = [on("a-0", "in-the-way", 1, "other", priority=5), on("a-1", "has-quota", 3, "other")]
    client = cluster(*pool("a", 2, "4"), *teams(team=4, other=0), *pods)
    plan = client.preempt(queued("new", "4", nodeSelector={"kubernetes.io/hostname": "a-0"}))
    assert [(each.pod.name, each.cluster_queue) for each in plan.victims] == [
        ("in-the-way", "other"),
        ("has-quota", "other"),
    ]


def test_one_pod_goes_before_a_newer_gang_of_its_priority(cluster):
    alone = on("a-0", "alone", 2, "other")
    alone["status"]["startTime"] = timestamp(0)
    gang = [bound(pod, "a-0") for pod in pod_group("g", "2", "2", "2", queue="other")]
    assert victims(cluster(*pool("a"), *teams(team=8, other=0), alone, *gang).preempt(queued("new", "2"))) == ["alone"]


def test_devices_are_reclaimed_and_held(cluster):
    pods = [on("a-0", f"p{n}", 0, "other", uid=f"uid-p{n}", priority=n, **from_template("one")) for n in range(3)]
    claims = [made_for(f"p{n}", allocated("a-0", f"gpu-{n}")) for n in range(3)]
    devices = [a_class(extendedResourceName=GPU), a_slice("a-0", gpus(8)), a_template("one")]
    client = cluster(*pool("a"), *devices, *teams(resource=GPU, team=2, other=1), *pods, *claims)
    plan = client.preempt(new := queued("new", "0", resources={GPU: 2}))
    assert [list(each.freed_claims) for each in plan.victims] == [["default/p0-gpu"], ["default/p1-gpu"]]
    assert outcomes(client.reserve(new, victims=[each.pod for each in plan.victims])) == ["PLACED"]
    assert verdict(client.preempt(queued("next", "0", resources={GPU: 1}))) == "BLOCKED"


def test_a_budget_is_broken_only_if_nothing_else_helps(cluster):
    pods = [on("a-0", "guarded", 4, "other", labels={"app": "x"}), on("a-0", "plain", 4, "other", priority=5)]
    client = cluster(*pool("a"), *teams(team=8, other=0), a_budget("x", minAvailable=1), *pods)
    assert victims(client.preempt(queued("new", "4"))) == ["plain"]
    assert victims(client.preempt(queued("new", "8"))) == ["guarded", "plain"]
    assert verdict(client.preempt(queued("new", "8"), keep_budgets=True)) == "BLOCKED"


def test_a_terminating_pod_is_awaited_instead_of_a_new_victim(cluster):
    leaving = on("a-0", "leaving", 4, "other", priority=9)
    leaving["metadata"]["deletionTimestamp"] = timestamp(0)
    client = cluster(*pool("a"), *teams(team=8, other=0), leaving, on("a-0", "low", 4, "other"))
    assert reasons(client.preempt(queued("new", "4"))) == {"leaving": "AlreadyEvicting"}


def test_a_workload_priority_class_counts_before_the_pods_own_priority(cluster):
    high = manifest(KUEUE + "v1beta2", "WorkloadPriorityClass", "high", value=9)
    client = cluster(*pool("a"), *teams(team=4), high, on("a-0", "old", 4, "team", priority=5))
    assert victims(client.preempt(queued("new", "4", labels={KUEUE + "priority-class": "high"}))) == ["old"]
    assert verdict(client.preempt(queued("new", "4", priority=9, preemptionPolicy="Never"))) == "BLOCKED"


def test_priority_alone_evicts_only_pods_without_a_queue(cluster):
    def unqueued(name, priority):
        return a_pod(name, "4", "0", namespace="elsewhere", priority=priority)

    client = cluster(*pool("a"), *teams(team=8), on("a-0", "queued", 4, "team"), bound(unqueued("free", 5), "a-0"))
    assert reasons(client.preempt(queued("new", "4", priority=0))) == {}
    assert victims(client.preempt(unqueued("new", 9))) == ["free"]
    assert "priority alone evicts no pod of a queue" in client.preempt(unqueued("new", 5)).message
    assert victims(client.preempt(unqueued("new", 2_000_000_000))) == ["queued"]
    assert reasons(client.preempt(queued("new", "8", priority=9))) == {"free": "", "queued": "InClusterQueue"}


def test_what_kueue_admitted_is_left_to_kueue(cluster):
    pod = on("a-0", "old", 4, "team")
    pod["metadata"]["ownerReferences"] = a_workload("Job")["metadata"]["ownerReferences"]
    client = cluster(*pool("a"), *teams(team=4), pod)
    assert victims(client.preempt(queued("new", "4", priority=1))) == ["old"]
    client.apply(a_workload("Job"))
    assert verdict(client.preempt(queued("new", "4", priority=1))) == "BLOCKED"


def test_pods_of_two_queues_are_not_decided_together(cluster):
    client = cluster(*pool("a"), *teams(x=1, y=1), on("a-0", "old", 2, "x"))
    plan = client.preempt([queued("p", "1", "x", priority=1), queued("q", "1", "y")])
    assert (verdict(plan), "preempt for each set by itself" in plan.message) == ("UNDECIDED", True)


def replace_by_eviction(client, pod):
    """Evict for a pod, and bind it. Gives the victims."""
    plan = client.preempt(pod)
    if verdict(plan) == "POSSIBLE":
        reserved = client.reserve(pod, victims=[each.pod for each in plan.victims])
        client.delete([f"Pod/default/{name}" for name in victims(plan)])
        client.confirm(reserved.reservation_id)
        client.apply(bound(pod, reserved.decisions[0].node))
    return victims(plan)


def test_queues_that_come_one_after_another_end_with_equal_shares(cluster):
    names = "vwxyz"
    pods = [on("a-0", f"v{n}", 1, "v") for n in range(20)]
    client = cluster(*pool("a", 1, "20"), *teams(lender=20, **dict.fromkeys(names, 0)), *pods)
    client.configure(fair_sharing=FairSharing(enabled=True))
    running = {f"v{n}" for n in range(20)}
    for name in (f"{queue}{n}" for queue in names[1:] for n in range(10)):
        if evicted := replace_by_eviction(client, queued(name, "1", name[0])):
            running = running - set(evicted) | {name}
    assert "".join(sorted(name[0] for name in running)) == "vvvvwwwwxxxxyyyyzzzz"


def test_a_long_chain_yields_only_to_a_higher_priority_or_to_a_lender(cluster):
    policy = RECLAIMS | {"withinClusterQueue": "LowerOrNewerEqualPriority"}

    def older(number, **fields):
        pod = queued(f"p{number}", "4", **fields)
        pod["metadata"]["creationTimestamp"] = timestamp(-number)
        return pod

    client = cluster(*pool("a"), *teams(policy, team=4, lender=0), bound(older(0), "a-0"))
    evicted = [replace_by_eviction(client, older(number)) for number in range(1, 10)]
    assert evicted == [*([f"p{number}"] for number in range(8)), []]
    assert victims(client.preempt(older(9, priority=1))) == ["p8"]
    client.apply(teams(policy, team=0, lender=4))
    assert victims(client.preempt(queued("new", "4", "lender"))) == ["p8"]
