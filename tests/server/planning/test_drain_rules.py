"""Drain's rules about annotations, budgets, cordons, and terminating and nominated pods."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod, manifest
from tests.support.plans import a_budget, blockers, moves, running, verdict, victims
from tests.support.topology import constraint, having

TWO = [a_node("n1"), a_node("n2")]
WEB = {"app": "web"}
SAFE = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


def with_status(document, **status):
    return {**document, "status": status}


def an_hour_old(document):
    return with_status(document, startTime=f"{datetime.now(UTC) - timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}")


@pytest.mark.parametrize(
    ("name", "value", "protects"),
    [
        *((DO_NOT_DISRUPT, value, True) for value in ("true", "4h", "1h30m", "1.5h", "+90m", "5400000ms")),
        *((DO_NOT_DISRUPT, value, False) for value in ("30m", ".5h", "90ms", "0", "0s", "-4h")),
        # Karpenter cannot parse these. The last is too long for Go.
        *((DO_NOT_DISRUPT, value, False) for value in ("false", "True", "", "1d", "7200", "4h ", "9999999h")),
        ("karpenter.sh/do-not-evict", "true", True),
        ("karpenter.sh/do-not-evict", "4h", False),
        ("karpenter.sh/do-not-consolidate", "true", False),
        (SAFE, "on-completion", True),
        (SAFE, "False", False),
    ],
)
def test_the_annotations_of_a_pod_that_started_an_hour_ago(cluster, name, value, protects):
    api = cluster(*TWO, an_hour_old(running("a", "n1", annotations={name: value})))
    for plan in (api.drain("n1"), api.drain(node_selector=f"{HOSTNAME}=n1")):
        assert [each.subject for each in plan.nodes[0].blockers] == ([name] if protects else [])


PROTECTED_PODS = {
    "a duration without a start time": ({"annotations": {DO_NOT_DISRUPT: "1s"}}, True),
    "safe-to-evict does not lift do-not-disrupt": ({"annotations": {DO_NOT_DISRUPT: "true", SAFE: "true"}}, True),
    "do-not-disrupt on a DaemonSet pod": ({"annotations": {DO_NOT_DISRUPT: "true"}, "owner": "DaemonSet"}, True),
    "do-not-disrupt on a static pod": ({"annotations": {DO_NOT_DISRUPT: "true"}, "owner": "Node"}, True),
    "safe-to-evict on a DaemonSet pod": ({"annotations": {SAFE: "false"}, "owner": "DaemonSet"}, False),
    "a terminating pod": ({"annotations": {DO_NOT_DISRUPT: "true"}, "deleting": True}, False),
    "a pod that has completed": ({"annotations": {SAFE: "on-completion"}, "phase": "Succeeded"}, False),
}


@pytest.mark.parametrize(("fields", "protects"), PROTECTED_PODS.values(), ids=PROTECTED_PODS.keys())
def test_which_pods_an_annotation_protects(cluster, fields, protects):
    api = cluster(*TWO, running("a", "n1", **fields))
    assert blockers(api.drain("n1")) == ([("ANNOTATION", "a")] if protects else [])
    assert verdict(api.drain("n1", waive="annotation")) == "POSSIBLE"


@pytest.mark.parametrize(
    ("name", "value", "protects"),
    [
        (DO_NOT_DISRUPT, "true", True),
        (DO_NOT_DISRUPT, "4h", False),
        ("karpenter.sh/do-not-consolidate", "true", True),
        ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "true", True),
        ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "false", False),
    ],
)
def test_the_annotations_of_a_node(cluster, name, value, protects):
    plan = cluster(a_node("n1", annotations={name: value})).drain("n1")
    assert blockers(plan) == ([("ANNOTATION", "")] if protects else [])


def web(phase="Running", ready="True", **more):
    document = running("a", "n1", "8", labels=WEB, priority=0, **more)
    return with_status(document, phase=phase, conditions=[{"type": "Ready", "status": ready}])


def budget(allowed, healthy, desired, *, generation=1, disrupted=(), **spec):
    status = {"disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": desired}
    status |= {"observedGeneration": 1, "disruptedPods": dict.fromkeys(disrupted, "2026-01-01T00:00:00Z")}
    document = a_budget("web", status=status, **spec)
    document["metadata"]["generation"] = generation
    return document


UNREADY = web(ready="False")
EVICTIONS = {
    "a disruption is allowed": ([web(), budget(1, 2, 1)], True),
    "none is allowed": ([web(), budget(0, 1, 1)], False),
    "a Pending pod": ([web("Pending", "False"), budget(0, 0, 1)], True),
    "a pod in phase Unknown": ([web("Unknown", "False"), budget(0, 0, 1)], False),
    "a terminating pod": ([web(deleting=True, owner="StatefulSet"), budget(0, 0, 1)], True),
    "an unready pod of a healthy budget": ([UNREADY, budget(0, 1, 1)], True),
    "an unready pod where none need be healthy": ([UNREADY, budget(0, 0, 0)], False),
    "the same without a status": ([UNREADY, a_budget("web", maxUnavailable=1)], False),
    "AlwaysAllow": ([UNREADY, budget(0, 0, 1, unhealthyPodEvictionPolicy="AlwaysAllow")], True),
    "AlwaysAllow and a ready pod": ([web(), budget(0, 1, 1, unhealthyPodEvictionPolicy="AlwaysAllow")], False),
    "an outdated status": ([web(), budget(1, 2, 1, generation=2)], False),
    "an outdated status and an unready pod": ([UNREADY, budget(0, 1, 1, generation=2)], True),
    "a pod that is in disruptedPods": ([web(), budget(0, 1, 1, disrupted="a")], False),
    "too many disruptedPods": ([web(), budget(1, 2, 1, disrupted=map(str, range(2001)))], False),
    "two budgets": ([web(), budget(1, 2, 1), budget(1, 2, 1, name="too")], False),
    "two budgets and an unready pod": ([UNREADY, budget(1, 2, 1), budget(1, 2, 1, name="too")], False),
    "two budgets and a Pending pod": ([web("Pending"), budget(0, 1, 1), budget(0, 1, 1, name="too")], True),
    "an empty selector": ([web(), budget(0, 1, 1, selector={})], False),
    "no selector": ([web(), budget(0, 1, 1, selector=None)], True),
    "neither a status nor an amount": ([web(), a_budget("web")], False),
}


@pytest.mark.parametrize(("objects", "allowed"), EVICTIONS.values(), ids=EVICTIONS.keys())
def test_drain_and_preempt_answer_as_the_eviction_api(cluster, objects, allowed):
    api = cluster(*TWO, *objects)
    assert blockers(api.drain("n1")) == ([] if allowed else [("BUDGET", "a")])
    plan = api.preempt(a_pod("urgent", "8", priority=10), nodes="n1", keep_budgets=True)
    assert victims(plan) == (["a"] if allowed else [])


def test_an_unreadable_budget_protects_its_whole_namespace(cluster):
    api = cluster(*TWO, web(), running("b", "n2", "0", namespace="other"))
    api.apply(a_budget("db", minAvailable="most"), fence_unreadable=True)
    plan = api.drain("n1")
    assert (blockers(plan), plan.no_budgets) == ([("BUDGET", "a")], False)
    assert "cannot be read: spec.minAvailable" in plan.nodes[0].blockers[0].message
    assert verdict(api.drain("n2")) == "POSSIBLE"
    assert verdict(api.preempt(a_pod("urgent", "8", priority=10), nodes="n1", keep_budgets=True)) == "BLOCKED"


def test_an_unreadable_pod_is_given_no_place(cluster):
    api = cluster(*TWO)
    api.apply(running("a", "n1", "plenty"), fence_unreadable=True)
    for plan in (api.drain("n1"), api.drain(node_selector=f"{HOSTNAME}=n1")):
        assert blockers(plan) == [("NO_PLACE", "a")]
        assert "Pod default/a cannot be read" in plan.nodes[0].blockers[0].message


def test_a_drain_says_when_it_saw_no_budgets(cluster):
    api = cluster(*TWO)
    assert (api.drain("n1").no_budgets, api.drain().no_budgets) == (True, True)
    api.apply(a_budget("other", minAvailable=1))
    assert (api.drain("n1").no_budgets, api.drain().no_budgets) == (False, False)


EVERYTHING = [{"operator": "Exists"}]
SPREADS = {
    "the default policy": ({}, [], "BLOCKED"),
    "Ignore": ({"nodeTaintsPolicy": "Ignore"}, [], "BLOCKED"),
    "Honor": ({"nodeTaintsPolicy": "Honor"}, [], "POSSIBLE"),
    "Honor, but the cordon is tolerated": ({"nodeTaintsPolicy": "Honor"}, EVERYTHING, "BLOCKED"),
    "a larger skew": ({"skew": 2}, [], "POSSIBLE"),
    "a larger skew, and the cordon is tolerated": ({"skew": 2}, EVERYTHING, "POSSIBLE"),
    "ScheduleAnyway": ({"when": "ScheduleAnyway"}, [], "POSSIBLE"),
}


@pytest.mark.parametrize(("fields", "tolerations", "want"), SPREADS.values(), ids=SPREADS.keys())
def test_a_drained_node_is_a_cordoned_spread_domain(cluster, fields, tolerations, want):
    spread = {"labels": WEB, "spreads": [constraint(having(**WEB), HOSTNAME, **fields)], "tolerations": tolerations}
    api = cluster(*TWO, running("a", "n1", **spread), running("b", "n2", **spread))
    for plan in (api.drain("n1"), api.drain(node_selector=f"{HOSTNAME}=n1")):
        assert (verdict(plan), moves(plan)) == (want, {"a": "n2"} if want == "POSSIBLE" else {})


def test_a_spread_pod_can_move_within_its_zone_but_not_empty_it(cluster):
    spread = {"labels": WEB, "spreads": [constraint(having(**WEB))]}
    nodes = [a_node(name, labels={ZONE: name[0]}) for name in ("a1", "a2", "b1")]
    api = cluster(*nodes, running("a", "a1", **spread), running("b", "b1", **spread))
    assert moves(api.drain("a1")) == {"a": "a2"}
    assert blockers(api.drain(["a1", "a2"])) == [("NO_PLACE", "a")]
    assert [node.node for node in api.drain().nodes if verdict(node) == "POSSIBLE"] == ["a2"]


def test_a_terminating_statefulset_pod_needs_a_place_unless_its_successor_has_one(cluster):
    leaving = running("db-0", "n1", "5", owner="StatefulSet", deleting=True, annotations={SAFE: "false"})
    api = cluster(*TWO, leaving)
    plan = api.drain("n1")
    assert (verdict(plan), moves(plan)) == ("POSSIBLE", {"db-0": "n2"})
    assert blockers(cluster(*TWO, leaving, running("b", "n2", "5")).drain("n1")) == [("NO_PLACE", "db-0")]
    assert api.reserve(a_pod("db-0", "5", uid="successor")).decisions[0].node == "n2"
    plan = api.drain("n1")
    assert (verdict(plan), moves(plan)) == ("POSSIBLE", {})


def nominated(name, node, cpu, **more):
    return with_status(running(name, None, cpu, **more), phase="Pending", nominatedNodeName=node)


def test_a_nominated_pod_is_on_its_node_and_uses_no_disruption(cluster):
    api = cluster(*TWO, nominated("a", "n1", "6", labels=WEB), budget(0, 0, 1))
    plan = api.drain("n1")
    assert (verdict(plan), moves(plan), plan.nodes[0].utilisation) == ("POSSIBLE", {"a": "n2"}, 0.75)
    assert [(node.node, verdict(node)) for node in api.drain().nodes] == [("n2", "POSSIBLE"), ("n1", "BLOCKED")]


def test_a_nominated_pod_with_a_hold_is_where_the_hold_is(cluster):
    pod = nominated("a", "n1", "6")
    api = cluster(*TWO, pod)
    assert api.reserve(pod, nodes="n2").decisions[0].node == "n2"
    assert (moves(api.drain("n1")), moves(api.drain("n2"))) == ({}, {"a": "n1"})


@pytest.mark.parametrize(("priority", "want"), [(0, "BLOCKED"), (10, "BLOCKED"), (11, "POSSIBLE")])
def test_only_a_higher_priority_moves_into_the_room_of_a_nominated_pod(cluster, priority, want):
    api = cluster(*TWO, running("a", "n1", "6", priority=priority), nominated("b", "n2", "6", priority=10))
    assert verdict(api.drain("n1")) == want


def test_a_nominated_pod_cannot_leave_the_node_that_its_volume_is_being_made_for(cluster):
    disks = manifest(
        "storage.k8s.io/v1", "StorageClass", "disk", provisioner="example.com", volumeBindingMode="WaitForFirstConsumer"
    )
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "disk", "resources": {"requests": {"storage": "1"}}}
    selected = {"volume.kubernetes.io/selected-node": "n1"}
    claim = manifest("v1", "PersistentVolumeClaim", "data", "default", annotations=selected, spec=spec)
    pod = nominated("a", "n1", "1", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    assert blockers(cluster(*TWO, disks, claim, pod).drain("n1")) == [("NO_PLACE", "a")]


def test_a_drained_node_is_not_a_near_miss(cluster):
    pod = running("web", "n1", "4", labels=WEB, spreads=[constraint(having(**WEB))])
    client = cluster(a_node("n1", labels={ZONE: "a"}), a_node("n2", "1", labels={ZONE: "b"}), pod)
    (blocker,) = client.drain("n1").nodes[0].blockers
    assert "Nearest is n2" in blocker.message
    assert "limit of 0 pods" not in str(blocker)
