"""Admission from Kueue's queues, with a real worker and a stand-in for Kubernetes."""

import asyncio
import random
from collections import Counter
from functools import partial, wraps

import pytest

from moorage import AsyncClient
from moorage.v1.cluster_pb2 import FairSharing
from moorage.v1.queue_pb2 import WAIT_REASON_CAN_PREEMPT, WAIT_REASON_CAN_START
from moorage_kube.scheduler import reports, turns, waiting_line
from moorage_kube.scheduler import scheduler as main_loop
from tests.support.fake_cluster import pending, scheduling, until
from tests.support.queues import KUEUE, a_queue, a_workload, group, pool

STRICT = {"queueingStrategy": "StrictFIFO"}
RECLAIMS = {"cohortName": "all", "preemption": {"reclaimWithinCohort": "Any"}}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    for module, name in (
        (reports, "_FIRST_REPORT_SECONDS"),
        (reports, "_REPORT_SECONDS"),
        (waiting_line, "_MAX_PAUSE_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(main_loop, "_BATCH_SECONDS", 0.01)


def in_event_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


def with_queues(*objects, **options):
    return scheduling(*objects, enforce_queues=True, **options)


def job(name, cpu="1", queue="team", *, age=0, gang=None, **fields):
    """`age` is in minutes, and `gang` is a name and a size."""
    pod = pending(name, cpu, memory="0", labels={KUEUE + "queue-name": queue}, **fields)
    pod["metadata"]["creationTimestamp"] = f"2026-01-01T00:{59 - age:02}:00Z"
    if gang:
        pod["metadata"]["labels"]["moorage/gang"] = gang[0]
        pod["metadata"]["annotations"] = {"moorage/gang-size": str(gang[1])}
    return pod


def bound(kube):
    return sorted(name for name in kube.pods if kube.node_of(name))


async def settled(kube):
    """Waits until each pod is bound or has been told why not."""
    await until(lambda: all(kube.node_of(name) or name in kube.conditions for name in kube.pods))
    return bound(kube)


def counting_calls(kube):
    calls = Counter()

    def counted(name, call, *arguments, **options):
        calls[name] += 1
        return call(*arguments, **options)

    for name in ("reserve", "preempt", "list_queues", "hold_room"):
        setattr(kube.client, name, partial(counted, name, getattr(kube.client, name)))
    return calls


@pytest.mark.parametrize("seed", range(4))
@in_event_loop
async def test_pods_start_as_they_would_if_each_were_tried_in_turn(seed):
    """The nodes are too small for some pods, and the quota too small for others."""
    rng, quotas = random.Random(seed), {"strict": 9, "loose": 9}
    queues = [*a_queue("strict", group(a=9), **STRICT), *a_queue("loose", group(a=9))]
    ages = rng.sample(range(60), 24)
    jobs = [(rng.randrange(2), age, rng.choice([1, 1, 2, 3, 5]), rng.choice(list(quotas))) for age in ages]
    expected = []
    for _, age, cpu, queue in sorted(jobs, reverse=True):
        if cpu <= min(4, quotas[queue]):
            quotas[queue] -= cpu
            expected.append(f"p{age}")
        elif queue == "strict":
            quotas[queue] = 0
    async with with_queues(*pool("a", 20, "4"), *queues) as kube:
        await kube.put(*(job(f"p{age}", str(cpu), queue, age=age, priority=rank) for rank, age, cpu, queue in jobs))
        await until(lambda: len(bound(kube)) >= len(expected))
        assert await settled(kube) == sorted(expected)


@in_event_loop
async def test_a_pod_is_woken_when_its_queue_starts_its_quota_is_raised_and_quota_is_returned():
    async with with_queues(*pool("a"), *a_queue("team", group(a=1), stopPolicy="Hold")) as kube:
        await kube.put(job("new", age=1), job("old", age=3), job("middle", age=2))
        assert await settled(kube) == []
        assert kube.conditions["old"].startswith("Queued: ")
        assert "stopPolicy Hold" in kube.conditions["old"]
        await kube.client.apply(a_queue("team", group(a=1)))
        await until(lambda: "too little quota of cpu" in kube.conditions["middle"])
        await until(lambda: bound(kube) == ["old"])
        assert kube.conditions["middle"].startswith("Queued: ")
        await kube.client.apply(a_queue("team", group(a=2)))
        await until(lambda: bound(kube) == ["middle", "old"])
        await kube.delete("old")
        await until(lambda: bound(kube) == ["middle", "new"])


@in_event_loop
async def test_a_strict_queue_waits_behind_a_head_that_lacks_room_until_it_is_deleted():
    async with with_queues(*pool("a"), *a_queue("team", group(a=99), **STRICT)) as kube:
        await kube.put(job("head", "9", age=1), job("small"))
        assert await settled(kube) == []
        assert kube.conditions["head"].startswith("Unschedulable: 1 node: 1 has too little cpu")
        assert kube.conditions["small"].startswith("Queued: waits behind Pod default/head")
        await kube.delete("head")
        await until(lambda: bound(kube) == ["small"])


@pytest.mark.parametrize(("fair_sharing", "winner"), [(False, "greedy"), (True, "modest")])
@in_event_loop
async def test_with_fair_sharing_the_queue_that_borrows_less_goes_first(fair_sharing, winner):
    teams = [each for name in ("one", "two") for each in a_queue(name, group(a=0), cohortName="all")]
    async with with_queues(*pool("a"), *teams, *a_queue("lender", group(a=3), cohortName="all")) as kube:
        await kube.client.configure(fair_sharing=FairSharing(enabled=fair_sharing))
        await kube.put(
            job("runs", "2", "one", nodeName="a-0"), job("greedy", "1", "one", age=9), job("modest", "1", "two")
        )
        await until(lambda: len(bound(kube)) == 2)
        assert await settled(kube) == [winner, "runs"]


def busy_nodes_and_a_gang(**fields):
    """Each of two nodes runs a small pod, and the gang needs both nodes whole."""
    running = [job(f"runs-{index}", nodeName=f"a-{index}", **fields) for index in range(2)]
    return running, [job(f"big-{index}", "8", age=9, gang=("big", 2)) for index in range(2)]


@in_event_loop
async def test_room_is_held_for_a_gang_and_only_a_pod_that_ends_in_time_uses_it():
    async with with_queues(*pool("a", 2), *a_queue("team", group(a=99))) as kube:
        running, gang = busy_nodes_and_a_gang(activeDeadlineSeconds=3600)
        for pod in running:
            pod["status"] = {"startTime": kube.now()}
        await kube.put(*running, *gang, job("short", activeDeadlineSeconds=60), job("long"))
        await until(lambda: kube.node_of("short"))
        assert await settled(kube) == ["runs-0", "runs-1", "short"]
        assert ". Room is held for it on a-0, a-1, and it is expected to start by " in kube.conditions["big-0"]
        for name in ("short", "runs-0", "runs-1"):
            await kube.delete(name)
        await until(lambda: len(bound(kube)) >= 2)
        assert bound(kube) == ["big-0", "big-1"]


@pytest.mark.parametrize("namespace", ["default", "without-queues"])
@in_event_loop
async def test_a_gang_takes_its_held_room_although_a_pod_ahead_of_it_fits_nowhere(namespace):
    async with with_queues(*pool("a", 2), *a_queue("team", group(a=99))) as kube:
        running, gang = busy_nodes_and_a_gang()
        await kube.put(*running, *gang, job("huge", "9", age=30, namespace=namespace))
        await settled(kube)
        await until(lambda: "Room is held" in kube.conditions["big-0"])
        for name in ("runs-0", "runs-1"):
            await kube.delete(name)
        await until(lambda: bound(kube) == ["big-0", "big-1"])


@in_event_loop
async def test_held_room_is_given_up_when_the_namespace_loses_its_queues():
    async with with_queues(*pool("a", 2), *a_queue("team", group(a=99))) as kube:
        running, gang = busy_nodes_and_a_gang()
        await kube.put(*running, *gang, job("small"))
        assert await settled(kube) == ["runs-0", "runs-1"]
        await kube.client.delete("LocalQueue.kueue.x-k8s.io/default/team")
        await until(lambda: kube.node_of("small"))


@in_event_loop
async def test_held_room_is_given_up_on_time_although_nothing_else_happens():
    async with with_queues(*pool("a", 2), *a_queue("team", group(a=99)), max_hold=1) as kube:
        running, gang = busy_nodes_and_a_gang()
        await kube.put(*running, *gang, job("long"))
        await until(lambda: kube.node_of("long"))
        assert any("Room is held" in note for note in kube.notes)
        await until(lambda: "Room is held" not in kube.conditions["big-0"])


@pytest.mark.parametrize("preempt", [True, False])
@in_event_loop
async def test_lent_quota_is_reclaimed_from_equal_priority_and_kept_for_its_owner(preempt):
    teams = [each for name in ("owner", "borrower") for each in a_queue(name, group(a=2), **RECLAIMS)]
    async with with_queues(*pool("a"), *teams, preempt=preempt) as kube:
        await kube.put(job("victim", "4", "borrower", nodeName="a-0"), job("claimant", "2", "owner"))
        if not preempt:
            await settled(kube)
            assert kube.conditions["claimant"].startswith("Queued: ")
            assert "DELETE victim" not in kube.requests
            return
        await until(lambda: "DELETE victim" in kube.requests)
        await kube.put(job("again", "4", "borrower", age=9, priority=9))
        await until(lambda: "again" in kube.conditions)
        await kube.delete("victim")
        await until(lambda: bound(kube))
        assert bound(kube) == ["claimant"]


@in_event_loop
async def test_a_pod_that_kueue_admits_and_one_without_a_queue_pass_the_line():
    async with with_queues(*pool("a"), *a_queue("team", group(a=1), **STRICT)) as kube:
        admitted = job("admitted")
        admitted["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "u"}]
        await kube.put(job("head", "2", age=9), admitted, pending("free", namespace="other"))
        await until(lambda: "admitted" in kube.conditions and bound(kube) == ["free"])
        # The scheduler may see a pod before the mirror has reported its Workload.
        await kube.client.apply(a_workload("Job"))
        await until(lambda: bound(kube) == ["admitted", "free"])


@pytest.mark.parametrize(("queues", "enforced"), [([], True), (a_queue("team", group(a=0)), False)])
@in_event_loop
async def test_without_enforced_queues_the_line_is_never_asked_for(queues, enforced):
    async with scheduling(*pool("a"), *queues, enforce_queues=enforced) as kube:
        calls = counting_calls(kube)
        await kube.put(job("fits"), job("large", "9"))
        await until(lambda: bound(kube))
        assert await settled(kube) == ["fits"]
        assert calls == {"reserve": 1}


@in_event_loop
async def test_a_long_line_makes_no_calls_while_nothing_happens_and_few_when_quota_returns():
    policy = {"preemption": {"withinClusterQueue": "LowerPriority"}}
    async with with_queues(*pool("a"), *a_queue("team", group(a=1), **policy), preempt=True) as kube:
        await kube.put(job("runs", nodeName="a-0"), *(job(f"p{age}", age=age) for age in range(60)))
        await settled(kube)
        calls, kube.requests = counting_calls(kube), []
        await asyncio.sleep(0.3)
        assert (calls, kube.requests) == ({}, [])
        assert kube.conditions["p0"].startswith("Queued: waits for quota in ClusterQueue team, behind others")
        await kube.delete("runs")
        await until(lambda: "default/p59" in kube.conditions[f"p{59 - turns._FRONT}"])
        assert bound(kube) == ["p59"]
        assert calls["reserve"] <= turns._FRONT + 1
        assert len({request.split()[1] for request in kube.requests}) == turns._FRONT + 1


async def finish_evictions_until_quiet(kube, calls):
    """Returns once the scheduler has stopped calling, and no workload that waits could start or preempt."""
    async with asyncio.timeout(30):
        while True:
            before = calls.total()
            await asyncio.sleep(0.1)
            leaving = [name for name, pod in kube.pods.items() if "deletionTimestamp" in pod["metadata"]]
            for name in leaving:
                await kube.delete(name)
            line = (await AsyncClient.list_queues(kube.client, try_placement=True)).workloads
            is_stuck = not any(each.reason in (WAIT_REASON_CAN_START, WAIT_REASON_CAN_PREEMPT) for each in line)
            unbound = len(kube.pods) - len(bound(kube))
            if is_stuck and not leaving and calls.total() == before and unbound == sum(len(each.pods) for each in line):
                return


@pytest.mark.parametrize("seed", range(2))
@in_event_loop
async def test_as_jobs_come_and_go_all_that_can_start_do_and_the_scheduler_comes_to_rest(seed):
    rng = random.Random(seed)
    policy = {"preemption": {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}}
    specs = {name: rng.choice([{}, STRICT]) | rng.choice([{}, policy]) for name in ("x", "y", "z")}
    teams = [each for name, spec in specs.items() for each in a_queue(name, group(a=5), cohortName="all", **spec)]
    async with with_queues(*pool("a", 3, "4"), *teams, preempt=True) as kube:
        await kube.client.configure(fair_sharing=FairSharing(enabled=seed % 2))
        calls = counting_calls(kube)
        for step in range(18):
            size, cpu, queue, rank = rng.choice([1, 1, 2, 3]), rng.choice("11245"), rng.choice("xyz"), rng.randrange(2)
            gang = (f"j{step}", size) if size > 1 else None
            await kube.put(
                *(job(f"j{step}-{n}", cpu, queue, age=30 - step, gang=gang, priority=rank) for n in range(size))
            )
            if step % 3 == 2:
                await finish_evictions_until_quiet(kube, calls)
                ending = rng.choice(sorted(kube.pods)).partition("-")[0]
                for name in [name for name in kube.pods if name.startswith(f"{ending}-")]:
                    await kube.delete(name)
        await finish_evictions_until_quiet(kube, calls)
        assert calls["reserve"]


@in_event_loop
async def test_the_line_moves_when_an_unreadable_queue_is_deleted_and_not_for_a_heartbeat():
    async with with_queues(*pool("a"), *a_queue("team", group(a=1), cohortName="all")) as kube:
        typo, _ = a_queue("typo", group(a="8GB"))
        await kube.client.apply([typo], fence_unreadable=True)
        await kube.put(job("p"))
        assert await settled(kube) == []
        # The Watch must have told of the pod, or that change would move the line.
        await asyncio.sleep(0.2)
        calls = counting_calls(kube)
        await kube.client.heartbeat()
        await asyncio.sleep(0.15)
        assert not calls
        await kube.client.delete(["ClusterQueue.kueue.x-k8s.io/typo"])
        await until(lambda: bound(kube) == ["p"])
