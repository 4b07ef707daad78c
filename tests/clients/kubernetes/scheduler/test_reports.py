"""What the scheduler tells a cluster's owner, with a stand-in for Kubernetes."""

import asyncio

import pytest
from click.testing import CliRunner
from prometheus_client import REGISTRY

from moorage import DeadlineExceeded, PermissionDenied, Unavailable
from moorage_cli import main
from moorage_kube.api.client import KubernetesError
from moorage_kube.binding import writer
from moorage_kube.monitoring import problem_of
from moorage_kube.scheduler import reports, take_overs
from moorage_kube.scheduler.attempts import SchedulerOptions
from moorage_kube.scheduler.bindings import Bindings
from moorage_kube.scheduler.queue import SchedulingQueue
from moorage_kube.scheduler.scheduler import Scheduler
from tests.support.fake_cluster import fake_cluster, pending, scheduling, until
from tests.support.objects import a_node


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(reports, "_FIRST_REPORT_SECONDS", 0)
    monkeypatch.setattr(writer, "_ANNOUNCE_AFTER_SECONDS", 0)


def test_a_preemptor_and_its_victim_name_each_other_and_neither_is_called_unschedulable():
    async def run():
        async with scheduling(a_node("a", cpu="1"), preempt=True) as kube:
            await kube.put(pending("low", nodeName="a"), pending("urgent", priority=9))
            await until(lambda: len(kube.notes) > 1)
            assert sorted(kube.notes) == [
                "Preempted by pod urgent on node a",
                "placed on a, and waiting for preempted pods to end: default/low",
            ]
            await kube.delete("low")

    asyncio.run(run())


@pytest.mark.parametrize("gang_size", [0, 1])
def test_a_refusal_says_why_preemption_does_not_help(gang_size):
    async def run():
        async with scheduling(a_node("a", cpu="2"), preempt=True) as kube:
            others = pending("low", nodeName="a"), pending("high", nodeName="a", priority=99)
            await kube.put(*others, pending("urgent", "2", priority=9, gang_size=gang_size))
            await until(lambda: kube.notes)
            assert kube.notes[0].endswith("). Preemption: evicting pods of priority below 9 does not help.")

    asyncio.run(run())


def test_a_refusal_that_is_not_about_nodes_does_not_mention_preemption():
    async def run():
        async with scheduling(a_node("a"), preempt=True) as kube:
            await kube.put(pending("low", nodeName="a"), pending("m0", priority=9, gang_size=2))
            await until(lambda: kube.notes)
            assert kube.notes == ["gang default/team has too few members: it needs 2, and has 1 pending"]

    asyncio.run(run())


@pytest.mark.parametrize(("at_refusal", "patches"), [("", []), ("a", ["PATCH p status"])])
def test_a_late_refusal_leaves_alone_a_nomination_that_another_copy_has_made_since(at_refusal, patches):
    async def run():
        async with fake_cluster() as kube:
            queue, pod = SchedulingQueue(), pending("p")
            await kube.put(pod)
            queue.put(pod | {"status": {"nominatedNodeName": at_refusal}})
            sender = reports.Reports(kube, "moorage", queue)
            sender.refused(queue.by_uid["p"], reports.Refusal("Unschedulable", "no room", clears_nomination=True))
            queue.put(pod | {"status": {"nominatedNodeName": "a"}})
            sending = asyncio.create_task(sender.run())
            await asyncio.sleep(0.05)
            await sender.finished()
            sending.cancel()
            assert kube.requests == patches

    asyncio.run(run())


@pytest.mark.parametrize("loses", ["before its plan", "after its plan"])
def test_a_copy_that_loses_the_race_to_preempt_reports_nothing_and_follows_the_winner(monkeypatch, loses):
    async def run():
        async with scheduling(a_node("a", cpu="1"), preempt=True) as kube:
            preempt, follow, followed = kube.client.preempt, take_overs.TakeOvers.follow, []

            async def racing(pods, **options):
                plan = await preempt(pods, **options)
                await kube.client.reserve(pods, victims=["low"], owner="moorage")
                return plan if loses == "after its plan" else await preempt(pods, **options)

            monkeypatch.setattr(kube.client, "preempt", racing)
            monkeypatch.setattr(take_overs.TakeOvers, "follow", lambda *arguments: followed.append(follow(*arguments)))
            await kube.put(pending("low", nodeName="a"), pending("urgent", priority=9))
            await until(lambda: followed or kube.notes)
            assert (kube.notes, kube.requests) == ([], [])

    asyncio.run(run())


def test_a_pod_still_preempts_after_a_failure_in_the_rest_of_its_batch(monkeypatch):
    units_of, errors = Bindings.units_of, [KubernetesError(500, "broken")]

    async def fail_once(self, decisions):
        if errors:
            raise errors.pop()
        return await units_of(self, decisions)

    monkeypatch.setattr(Bindings, "units_of", fail_once)

    async def run():
        async with scheduling(a_node("a", cpu="1"), preempt=True) as kube:
            await kube.put(pending("low", nodeName="a"), pending("urgent", priority=9))
            await until(lambda: "DELETE low" in kube.requests)
            await kube.delete("low")
            await until(lambda: kube.node_of("urgent"))
            assert not errors

    asyncio.run(run())


@pytest.mark.parametrize("verb", ["delete", "patch"])
def test_preemption_does_not_start_without_its_permissions(verb):
    async def run():
        async with fake_cluster() as kube, asyncio.timeout(30):
            kube.denied_verbs = {verb}
            with pytest.raises(PermissionDenied, match=f"--preempt needs permission to {verb} pods"):
                await Scheduler(kube, kube.client, SchedulerOptions("moorage", None, True, 120)).run()

    asyncio.run(run())


def test_the_gang_timeout_is_not_ignored_without_preempt(tmp_path):
    (kubeconfig := tmp_path / "empty").touch()
    result = CliRunner().invoke(main, ["schedule", f"--kubeconfig={kubeconfig}", "--gang-start-timeout=1m"])
    assert (result.exit_code, "it needs --preempt" in result.output) == (2, True)


def test_an_outage_names_who_does_not_answer():
    for error in (DeadlineExceeded("late"), Unavailable("late")):
        assert problem_of(error) == "Moorage's workers or their store are unavailable: late"
    assert problem_of(KubernetesError(503, "Kubernetes says: late")) == "Kubernetes says: late"


def test_counters_exist_before_their_first_increase():
    assert REGISTRY.get_sample_value("moorage_scheduler_evictions_total", {"cause": "incomplete_gang"}) is not None
    assert REGISTRY.get_sample_value("moorage_scheduler_attempts_total", {"result": "error"}) is not None
