"""Drain's budget verdicts equal a real API server's answers to dry-run evictions, for random pods and budgets.

No disruption controller runs, so a budget keeps whatever status the test gives it. A dry run uses up no disruption, so
each pod has a node of its own, which is drained alone.
"""

import random
from collections import Counter

import pytest

from moorage import Client
from moorage_kube.api.client import KubernetesError
from tests.support.control_plane import ControlPlane, path_of
from tests.support.objects import a_node, manifest
from tests.support.plans import blockers, running
from tests.support.workers import running_worker

pytestmark = pytest.mark.slow

NAMESPACES = 150
PODS_PER_NAMESPACE = 4
TIME = "2026-01-01T00:00:00Z"
SELECTORS = [
    None,
    {},
    *[{"matchLabels": {"app": "a"}}, {"matchLabels": {"app": "b"}}] * 2,
    {"matchExpressions": [{"key": "app", "operator": "In", "values": ["a", "b"]}]},
    {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]},
    {"matchExpressions": [{"key": "app", "operator": "Exists"}]},
    {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]},
]


def create_pod(plane, rng, namespace, name):
    labels = rng.choice([{}, {"app": "a"}, {"app": "a"}, {"app": "b"}])
    pod = running(name, name, namespace=namespace, labels=labels, owner=None)
    del pod["metadata"]["uid"]
    # Only a StatefulSet's pod is still looked at by Drain once it is terminating.
    owner = {"apiVersion": "apps/v1", "kind": rng.choice(["ReplicaSet", "StatefulSet"]), "name": "x", "uid": "x"}
    pod["metadata"]["ownerReferences"] = [{**owner, "controller": True}]
    plane.create(pod)
    ready = rng.choice(["True", "True", "True", "False", "False", "Unknown", None])
    conditions = [{"type": "Ready", "status": ready}] if ready else []
    phase = rng.choice([*["Running"] * 12, "Pending", "Pending", "Unknown", "Succeeded", "Failed"])
    plane.patch(pod, {"status": {"phase": phase, "conditions": conditions}}, "/status")
    if phase == "Running" and rng.random() < 0.1:
        # Without a kubelet, the pod stays terminating.
        plane.admin.send("DELETE", path_of(pod), {"gracePeriodSeconds": 3600})


def create_budget(plane, rng, namespace, name, pod_names):
    spec = {
        "selector": rng.choice(SELECTORS),
        "unhealthyPodEvictionPolicy": rng.choice([None, None, "IfHealthyBudget", "AlwaysAllow"]),
        **rng.choice([{}, {"minAvailable": 1}, {"minAvailable": "50%"}, {"maxUnavailable": 0}, {"maxUnavailable": 2}]),
    }
    budget = manifest("policy/v1", "PodDisruptionBudget", name, namespace, spec=spec)
    plane.create(budget)
    if rng.random() < 0.1:
        return
    disrupted = rng.choice(
        [[], [], [], pod_names[:2], pod_names, *([f"gone-{n}" for n in range(k)] for k in (2000, 2001))]
    )
    status = {
        "observedGeneration": 1,
        "disruptionsAllowed": rng.choice([0, 0, 1, 3]),
        "currentHealthy": rng.randint(0, 2),
        "desiredHealthy": rng.randint(0, 2),
        "disruptedPods": dict.fromkeys(disrupted, TIME),
    }
    plane.patch(budget, {"status": status}, "/status")
    if rng.random() < 0.2:
        # A change to the spec raises the generation, which leaves the status outdated.
        plane.patch(budget, {"spec": {"minAvailable": 7, "maxUnavailable": None}})


def evict(plane, pod):
    """The HTTP status of a dry-run eviction."""
    eviction = manifest("policy/v1", "Eviction", pod["metadata"]["name"], pod["metadata"]["namespace"])
    try:
        return plane.admin.send("POST", f"{path_of(pod)}/eviction", eviction, dryRun="All")["code"]
    except KubernetesError as error:
        return error.code


def listed(plane, version, kind, path):
    return [{"apiVersion": version, "kind": kind, **item} for item in plane.admin.get(path)["items"]]


@pytest.mark.timeout(600)
def test_drain_blocks_on_a_budget_exactly_when_the_api_server_refuses_the_eviction(tmp_path):
    rng = random.Random(0)
    with ControlPlane(tmp_path, controllers=False) as plane:
        for namespace in (f"ns-{index}" for index in range(NAMESPACES)):
            plane.create(manifest("v1", "Namespace", namespace))
            names = [f"{namespace}-{index}" for index in range(PODS_PER_NAMESPACE)]
            for name in names:
                create_pod(plane, rng, namespace, name)
            for index in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 3])):
                create_budget(plane, rng, namespace, f"budget-{index}", names)
        pods = listed(plane, "v1", "Pod", "/api/v1/pods")
        budgets = listed(plane, "policy/v1", "PodDisruptionBudget", "/apis/policy/v1/poddisruptionbudgets")
        answers = {pod["metadata"]["name"]: evict(plane, pod) for pod in pods}

    with running_worker() as worker, Client([worker.address], cluster="evictions") as client:
        client.apply([*map(a_node, answers), *pods, *budgets])
        found = {name: blockers(client.drain(name)) for name in answers}

    assert found == {name: [] if code == 201 else [("BUDGET", name)] for name, code in answers.items()}
    # Granted, too many disruptedPods, no disruption allowed, and several budgets.
    counts = Counter(answers.values())
    assert counts.keys() == {201, 403, 429, 500}
    assert counts.total() == NAMESPACES * PODS_PER_NAMESPACE
    assert min(counts[201], counts[429]) >= 50, counts
