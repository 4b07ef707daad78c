"""The whole scheduler after a failure, with a stand-in for Kubernetes."""

import asyncio
import json

import pytest

from moorage.v1.common_pb2 import Position
from moorage_kube.api.client import KubernetesError
from moorage_kube.binding import claims
from moorage_kube.binding.cycle import BindingCycle
from moorage_kube.binding.steps import STARTING_GANG_ANNOTATION
from moorage_kube.scheduler import preemption, starting_gangs, take_overs
from moorage_kube.scheduler.queue import SchedulingQueue
from moorage_kube.scheduler.wake_ups import WakeUps
from tests.support.fake_cluster import MARGIN, fake_cluster, pending, scheduling, until
from tests.support.objects import a_node


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(starting_gangs, "_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(take_overs, "_CHECK_SECONDS", 0.05)


def fail_once(*requests):
    left = set(requests)

    async def before(request):
        if request in left:
            left.remove(request)
            raise KubernetesError(403, "denied")

    return before


def members():
    return [pending(name, gang_size=2) for name in ("m0", "m1")]


def is_marked(kube, name):
    return STARTING_GANG_ANNOTATION in kube.pods[name]["metadata"]["annotations"]


def test_the_rest_of_a_half_bound_gang_gets_its_room_back_before_an_older_pod():
    async def run():
        async with scheduling(a_node("a", cpu="2")) as kube:
            older, fail = pending("older"), fail_once("POST m1 binding")
            older["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"

            async def before(request):
                if request == "POST m1 binding" and "older" not in kube.pods:
                    await kube.put(older)
                    await until(lambda: "PATCH older status" in kube.requests)
                await fail(request)

            kube.before = before
            await kube.put(*members())
            await until(lambda: kube.node_of("m1") or ("older" in kube.pods and kube.node_of("older")))
            assert list(map(kube.node_of, ["m0", "m1", "older"])) == ["a", "a", ""]

    asyncio.run(run())


def test_a_mark_that_could_not_be_removed_goes_long_before_the_timeout():
    async def run():
        async with scheduling(a_node("a"), preempt=True) as kube:
            kube.before = fail_once("PATCH m0")
            await kube.put(*members())
            await until(lambda: kube.node_of("m0") and not is_marked(kube, "m0"))
            assert kube.requests.count("PATCH m0") >= 2

    asyncio.run(run())


def test_a_gang_is_neither_complete_nor_evicted_while_a_member_is_being_bound():
    async def run():
        async with scheduling(a_node("a"), preempt=True, gang_start_timeout=0) as kube:
            kube.before = lambda request: asyncio.sleep(0.7 if request == "POST m1 binding" else 0)
            await kube.put(*members())
            await until(lambda: kube.node_of("m0"))
            await asyncio.sleep(0.4)
            assert kube.node_of("m1") or is_marked(kube, "m0")
            await until(lambda: not is_marked(kube, "m0"))
            assert "DELETE m0" not in kube.requests

    asyncio.run(run())


def test_a_pod_is_bound_although_its_first_binding_crashed(monkeypatch, caplog):
    run_cycle = BindingCycle.run

    async def crash(*_):
        monkeypatch.setattr(BindingCycle, "run", run_cycle)
        raise KeyError("unexpected")

    async def run():
        async with scheduling(a_node("a")) as kube:
            await kube.put(pending("p"))
            await until(lambda: kube.node_of("p"))

    monkeypatch.setattr(BindingCycle, "run", crash)
    monkeypatch.setattr(take_overs, "_MISSED_RENEWALS", 0)
    asyncio.run(run())
    assert "KeyError: 'unexpected'" in caplog.text


def test_freeing_a_refused_pods_claims_is_tried_again_on_a_quiet_cluster(monkeypatch):
    calls = []

    async def release(*_):
        calls.append(None)
        if len(calls) == 1:
            raise KubernetesError(0, "dropped")

    async def run():
        async with scheduling(a_node("a")) as kube:
            await kube.put(pending("m0", gang_size=2, claims=["gpu"]))
            await until(lambda: len(calls) == 2)

    monkeypatch.setattr(claims, "release", release)
    asyncio.run(run())
    assert len(calls) == 2


def test_a_preemptor_does_not_take_a_node_that_is_kept_for_pods_ahead_of_it():
    async def run():
        async with fake_cluster(a_node("a", cpu="2")) as kube:
            await kube.put(pending("low", nodeName="a"), urgent := pending("urgent", "2", priority=5))
            assert (await kube.client.preempt(urgent)).victims
            await preemption.preempt(kube.client, None, [urgent], {"a"}, MARGIN, "moorage", {})
            assert [each async for each in kube.client.list_reservations()] == []

    asyncio.run(run())


def test_a_refusal_from_before_the_last_recheck_is_woken_by_the_changes_between_them():
    async def run():
        async with fake_cluster() as kube:
            queue, codes = SchedulingQueue(), frozenset()
            wake_ups, refused = WakeUps(kube.client, queue), await kube.client.reserve(pending("p"))
            added = await kube.client.apply(a_node("a"))
            wake_ups.note_refusal(codes, Position(revision=added.revision, history=added.history))
            queue.put(pending("p"))
            queue.park(queue.by_uid["p"], codes)
            wake_ups.note_refusal(codes, refused.judged_at)
            await wake_ups.recheck()
            wake_ups.close()
            assert queue.has_retries

    asyncio.run(run())


def test_members_that_take_their_placeholders_room_do_not_give_it_up_for_an_older_pod():
    groups = [{"name": name, "minMember": count, "minResource": {"cpu": 1}} for name, count in (("d", 1), ("e", 2))]

    def member(name, group):
        annotations = {"task-group-name": group, "task-groups": json.dumps(groups)}
        annotations = {f"yunikorn.apache.org/{key}": value for key, value in annotations.items()}
        return pending(name, memory="0", labels={"yunikorn.apache.org/app-id": "app"}, annotations=annotations)

    async def run():
        async with scheduling(a_node("a", cpu="3")) as kube:
            await kube.put(member("driver", "d"))
            await until(lambda: kube.node_of("driver"))
            await kube.put(pending("older"))
            await until(lambda: "PATCH older status" in kube.requests)
            for name in ("e0", "e1"):
                await kube.put(member(name, "e"))
                await until(lambda name=name: kube.node_of(name) or kube.node_of("older"))
            assert list(map(kube.node_of, ["e0", "e1", "older"])) == ["a", "a", ""]

    asyncio.run(run())
