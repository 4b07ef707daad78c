"""Decisions recorded from kube-scheduler, replayed against the volume plugin alone."""

import pytest

from moorage_server.model.reasons import Unschedulable
from tests.support.shared import shared_cases
from tests.support.volumes import StorageCluster


@pytest.mark.shared
def test_every_recorded_volume_decision():
    checked = 0
    for case in shared_cases("scheduler", "volumes.jsonl.gz"):
        cluster = StorageCluster(*case["objects"])
        for number, step in enumerate(case["steps"]):
            if gone := step.get("delete"):
                cluster.delete("Pod", f"{gone['namespace']}/{gone['name']}")
                continue
            pod = step["pod"]
            try:
                nodes = cluster.feasible(pod)
            except Unschedulable:
                nodes = []
            assert nodes == step["feasible"], (case["name"], number)
            checked += 1
            if step["node"]:
                cluster.apply({**pod, "spec": {**pod["spec"], "nodeName": step["node"]}})
    assert checked == 427
