"""The options of a demand and the fields of a decision that a scheduler relies on."""

from collections import Counter

import pytest

from moorage import InvalidArgument
from moorage.v1.decision_pb2 import REASON_CODE_QUOTA, DeviceName
from tests.support import markings, queues
from tests.support.answers import devices, outcomes
from tests.support.objects import DRIVER, a_claim, a_class, a_node, a_pod, a_request, a_slice, gpus, manifest

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"


def device(pool):
    return DeviceName(driver=DRIVER, pool=pool, device="gpu-0")


def test_an_answer_names_the_reservation_that_holds_a_pod_also_on_a_retry(cluster):
    api = cluster(a_node("n"), a_pod("bound", nodeName="n"))
    held = api.reserve(a_pod("held"))
    demand = [a_pod("held"), a_pod("bound"), a_pod("new"), a_pod("big", "99")]
    first = api.reserve(demand, request_id="r")
    assert [each.reservation_id for each in first.decisions] == [held.reservation_id, "", "", ""]
    assert first.decisions[3].preemption_cannot_help
    assert api.reserve(demand, request_id="r") == first


@pytest.mark.parametrize(
    "option",
    [{"excluded_nodes": ["x"]}, {"spread_replicas": True}, {"defer_queued": True}, {"avoided_devices": [device("n")]}],
)
def test_an_option_makes_it_another_request(cluster, option):
    api = cluster(a_node("n"))
    api.reserve(a_pod("a"), request_id="r")
    with pytest.raises(InvalidArgument, match="different demand"):
        api.reserve(a_pod("a"), request_id="r", **option)


def test_excluded_nodes_are_left_out_of_every_call(cluster):
    api = cluster(a_node("a"), a_node("b"), a_pod("low", "6", nodeName="b"))
    pod = a_pod("p", "4", priority=5)
    assert outcomes(api.allocate(pod, excluded_nodes=["a"])) == ["UNSCHEDULABLE"]
    assert outcomes(api.reserve(pod, nodes=["a", "b"], excluded_nodes=["a"])) == ["UNSCHEDULABLE"]
    assert [each.pod.name for each in api.preempt(pod, excluded_nodes=["a"]).victims] == ["low"]
    assert [api.headroom(pod, excluded_nodes=names).pods[0].count for names in ([], ["a"])] == [2, 0]
    templates = {"name": "t", "manifests": a_node("t")}
    api.apply(pod)
    for given in (pod, None):
        plans = [api.scale_up(given, templates=templates, excluded_nodes=names) for names in ([], ["a"])]
        assert [len(plan.nodes) for plan in plans] == [0, 1]


def replica(name, kind="ReplicaSet", labels=None, **spec):
    pod = a_pod(name, "10m", labels={"app": "web", **(labels or {})}, **spec)
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": "web", "uid": "u", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


@pytest.mark.parametrize(
    ("kind", "spread", "nodes"),
    [("ReplicaSet", True, 3), ("StatefulSet", True, 3), ("DaemonSet", True, 1), ("ReplicaSet", False, 1)],
)
def test_replicas_spread_over_nodes_without_a_zone(cluster, kind, spread, nodes):
    busy = [a_pod(f"busy-{name}", "2", nodeName=name) for name in "bc"]
    api = cluster(*(a_node(name, labels={HOST: name}) for name in "abc"), *busy)
    pods = [replica(f"web-{index}", kind, {"apps.kubernetes.io/pod-index": str(index)}) for index in range(3)]
    assert len({each.node for each in api.allocate(pods, spread_replicas=spread).decisions}) == nodes


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_the_replicas_of_a_workload_in_the_request_spread(cluster, kind):
    busy = [a_pod(f"busy-{name}", "2", nodeName=name) for name in "bc"]
    api = cluster(*(a_node(name) for name in "abc"), *busy)
    template = {"metadata": {"labels": {"app": "web"}}, "spec": a_pod("web", "10m")["spec"]}
    workload = manifest("apps/v1", kind, "web", spec={"replicas": 3, "template": template})
    assert {each.node for each in api.allocate(workload, spread_replicas=True).decisions} == set("abc")


def test_default_spreading_scores_as_kube_scheduler_does(cluster):
    labels = {"a": {ZONE: "1"}, "b": {ZONE: "1"}, "c": {ZONE: "2"}, "d": {}}
    nodes = [a_node(name, labels={HOST: name, **zone}) for name, zone in labels.items()]
    api = cluster(*nodes, replica("one", nodeName="a"), replica("two", nodeName="a"))
    (decision,) = api.allocate(replica("new"), spread_replicas=True, candidates=4).decisions
    # The raw scores are 2 ln 6 + 2 + 2 ln 5 + 4, then 2 + 2 ln 5 + 4, 2 + 4 and 2: rounded, 13, 9, 6 and 2.
    assert {each.node: each.parts["topology-spread"] for each in decision.candidates} == {
        name: 2 * (100 * (13 + 2 - raw) // 13) for name, raw in zip("abcd", (13, 9, 6, 2), strict=True)
    }


@pytest.mark.parametrize("gang", [False, True])
def test_an_avoided_device_is_given_only_if_nothing_else_fits(cluster, gang):
    api = cluster(a_node("n"), a_class(), a_slice("n", gpus(3)))
    tolerant = a_request(tolerations=[{"operator": "Exists"}])

    def given(count, **options):
        demand = [each for i in range(count) for each in (a_claim(f"c{i}", tolerant), a_pod(f"p{i}", claims=[f"c{i}"]))]
        decisions = api.allocate(demand, gang=gang, **options).decisions
        return Counter(name.rpartition("/")[2] for each in decisions for name in devices(each))

    avoided = [device("n"), device("unknown")]
    assert given(2, avoided_devices=avoided) == {"gpu-1": 1, "gpu-2": 1}
    assert given(3, avoided_devices=avoided) == {"gpu-0": 1, "gpu-1": 1, "gpu-2": 1}
    assert given(1) == {"gpu-0": 1}
    with pytest.raises(InvalidArgument, match=r"avoided_devices\[0\]"):
        given(1, avoided_devices=[device("")])


@pytest.mark.parametrize(
    ("running", "pending", "cannot_help"),
    [
        ({"priority": 5}, {"priority": 5}, True),
        ({"priority": 5}, {"priority": 6}, False),
        ({}, {}, False),
        ({"priorityClassName": "low"}, {"priority": -1}, False),
        ({"priority": 5}, {"priority": 6, "preemptionPolicy": "Never"}, True),
        ({"priority": 5}, {"priority": 6, "nodeSelector": {"no": "node"}}, True),
    ],
)
def test_a_refusal_says_if_preemption_cannot_help(api, running, pending, cannot_help):
    low = manifest("scheduling.k8s.io/v1", "PriorityClass", "low", value=-10)
    api.apply(
        [a_node("n"), low, a_pod("gone", "0", nodeName="n", priority=-99), a_pod("old", "8", nodeName="n", **running)]
    )
    api.delete("Pod/default/gone")
    pod = a_pod("new", "4", **pending)
    # Each of the two workers answers once, one from the pods that it applied and one from the log.
    assert [api.allocate(pod).decisions[0].preemption_cannot_help for _ in range(2)] == [cannot_help] * 2
    assert not (cannot_help and api.preempt(pod).victims)


def test_only_the_pods_that_wait_in_a_queue_are_deferred(cluster):
    api = cluster(*queues.pool("a"), *queues.a_queue("team", queues.group(a=8)), queues.a_workload("Job"))
    admitted = queues.queued("admitted")
    admitted["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "u"}]
    pods = [queues.queued("lone"), *queues.pod_group("g", "1", "1"), admitted, a_pod("free", namespace="other")]
    answer = api.reserve(pods, defer_queued=True)
    assert outcomes(answer) == ["UNSCHEDULABLE"] * 3 + ["PLACED"] * 2
    assert all(REASON_CODE_QUOTA in [reason.code for reason in each.reasons] for each in answer.decisions[:3])


def test_a_pod_that_has_a_placeholder_is_not_deferred(cluster):
    quota = [*queues.a_queue("default", queues.group(a=8), queues.group("memory", any="8Gi")), *queues.pool("a")]
    api = cluster(
        *quota, queues.a_flavor("any", nodeLabels={}), markings.leader_worker_set(2, startupPolicy="LeaderReady")
    )
    leader, worker = markings.replica(2)
    assert [each.placeholder for each in api.reserve(leader, add_pending_members=True).decisions] == [False, True]
    assert outcomes(api.reserve(worker, defer_queued=True)) == ["PLACED"]
