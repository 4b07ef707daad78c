"""Decisions recorded from kube-scheduler, replayed against the volume rule alone."""

import pytest

from moorage_server.model.reasons import Unschedulable
from tests.support.shared import shared_cases
from tests.support.volumes import Storage


@pytest.mark.shared
def test_every_recorded_volume_decision():
    judged = 0
    for case in shared_cases("scheduler", "volumes.jsonl.gz"):
        cluster = Storage(*case["objects"])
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
            judged += 1
            if step["node"]:
                cluster.apply({**pod, "spec": {**pod["spec"], "nodeName": step["node"]}})
    assert judged == 427
