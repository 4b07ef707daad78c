"""A demand's `what_if` changes one answer, and nothing else."""

import pytest

from moorage import FailedPrecondition, InvalidArgument
from tests.support.answers import fits, funnel, outcomes
from tests.support.held_plans import a_plan
from tests.support.objects import a_claim, a_class, a_device, a_node, a_pod, a_request, a_slice, gpus
from tests.support.plans import DEVICE_SETUP, SHARED, from_template
from tests.support.queues import a_queue, group, pod_group, pool, queued

TAINTED = a_node("n", taints=[{"key": "team", "value": "x", "effect": "NoSchedule"}])
QUEUE = [*pool("a"), *a_queue("team", group(a=2))]
DEVICES = [a_node("n"), a_class(), a_slice("n", gpus(1)), a_claim("c", a_request(count=2))]
SMALL_GPU = [a_node("n"), *DEVICE_SETUP, a_slice("n", [a_device("gpu", {"memory": "20Gi"}, SHARED)])]
HELPS = {
    "request:cpu=8": ([a_node("n")], [a_pod("p", "9")]),
    "toleration:team=x:NoSchedule": ([TAINTED], [a_pod("p")]),
    "devices:c/gpu=1": (DEVICES, [a_pod("p", claims=["c"])]),
    "capacity:gpu/gpu/memory=20Gi": (SMALL_GPU, [a_pod("p", **from_template("share"))]),
    "pods=1": ([a_node("n")], pod_group("g", "8", "8")),
    "no-gate:hold": ([a_node("n")], [a_pod("p", schedulingGates=[{"name": "hold"}])]),
    "quota:team/a/cpu=3": (QUEUE, [queued("p", "3")]),
}


@pytest.mark.parametrize("change", HELPS)
def test_a_change_is_assumed_for_one_answer_and_never_reserved(cluster, change):
    objects, demand = HELPS[change]
    client = cluster(*objects)
    refused = client.allocate(demand)
    assert set(outcomes(client.allocate(demand, what_if=change))) == {"PLACED"}
    assert client.allocate(demand) == refused
    with pytest.raises(InvalidArgument, match="a reservation cannot assume changes"):
        client.reserve(demand, what_if=change)
    assert not client.reserve(demand).reservation_id


def test_a_held_plan_assumes_nothing(cluster):
    client = cluster(a_node("n"))
    with pytest.raises(InvalidArgument, match="a reservation cannot assume changes"):
        client.reserve([], plan=a_plan(empty_nodes=["n"]), what_if="pods=1")


@pytest.mark.parametrize(("change", "demand"), [("request:cpu=8", "9"), ("toleration:team=x:NoSchedule", "1")])
def test_a_plan_that_assumed_a_change_cannot_be_held_without_it(cluster, change, demand):
    client, pod = cluster(a_node("n") if demand == "9" else TAINTED), a_pod("p", demand)
    plan = a_plan(*client.allocate(pod, what_if=change).decisions)
    with pytest.raises(FailedPrecondition, match="default/p does not fit on n"):
        client.reserve(pod, plan=plan)


def test_the_other_rules_still_hold(cluster):
    client = cluster(*QUEUE)
    (decision,) = client.allocate(queued("p", "9"), what_if="quota:team/a/cpu=100").decisions
    assert [code for code, _ in funnel(decision)] == ["INSUFFICIENT_RESOURCE"]
    (decision,) = client.allocate(queued("p", "9"), what_if="request:cpu=8").decisions
    assert [code for code, _ in funnel(decision)] == ["QUOTA"]
    assert fits(client, queued("p", "2"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("shrink:cpu=1", "shrink"),
        ("request:cpu", "write it as in a manifest"),
        ("request:cpu=-1", "is negative"),
        ("request:cpu=3", "give less than 3"),
        ("request:gpu=1", "use cpu"),
        ("pods=0", "cannot be cut to '0'; use 1"),
        ("no-selector:pool", "would change nothing about these pods; leave it out"),
        ("quota:other/a/cpu=1", "use team/a/cpu"),
        (["pods=1"] * 65, "give up to 64"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(cluster, change, words):
    client = cluster(*QUEUE, *a_queue("other", group(a=2)))
    with pytest.raises(InvalidArgument, match=words):
        client.allocate(pod_group("g", "3", "3"), what_if=change)
