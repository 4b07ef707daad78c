"""Fragmented racks, for each of which a separate solver has recorded how few GPUs need to move."""

from collections import Counter

import pytest

from tests.support.objects import a_node
from tests.support.plans import running, verdict
from tests.support.shared import shared_cases

pytestmark = pytest.mark.shared
GPU, RACK, GPUS, CPUS = "nvidia.com/gpu", "example.com/rack", 8, 96


def rack(node):
    return node.partition("-")[0]


def gpu_pod(name, gpus, cpus, on=None, pinned=False, protected=False):
    more = {"nodeSelector": {RACK: rack(on)}} if pinned else {}
    annotations = {"karpenter.sh/do-not-disrupt": "true"} if protected else None
    return running(name, on, str(cpus), resources={GPU: str(gpus)}, annotations=annotations, **more)


def carry_out(case, plan):
    pods = {name: dict(each) for name, each in case["pods"].items()}
    for move in plan.moves:
        pod, target = pods[move.decision.pod.name], move.decision.node
        assert not pod["protected"]
        assert not pod["pinned"] or rack(target) == rack(pod["on"])
        pod["on"] = target
        assert sum(each["gpus"] for each in pods.values() if each["on"] == target) <= GPUS
        assert sum(each["cpus"] for each in pods.values() if each["on"] == target) <= CPUS
    empty = Counter(map(rack, set(case["nodes"]) - {each["on"] for each in pods.values()}))
    assert max(empty.values()) >= case["wanted"]
    return sum(pods[move.decision.pod.name]["gpus"] for move in plan.moves)


def test_no_plan_moves_more_than_the_recorded_one(cluster):
    cases = [case for case in shared_cases("make-room.jsonl.gz") if case["fewest"] is not None]
    assert cases
    for case in cases:
        nodes = [a_node(n, str(CPUS), resources={GPU: str(GPUS)}, labels={RACK: rack(n)}) for n in case["nodes"]]
        client = cluster(*nodes, *(gpu_pod(name, **each) for name, each in case["pods"].items()))
        gang = [gpu_pod(f"job-{rank}", GPUS, CPUS // 2) for rank in range(case["wanted"])]
        plan = client.make_room(gang, topology_key=RACK)
        assert verdict(plan) == "POSSIBLE", case["name"]
        assert carry_out(case, plan) == plan.disturbed_gpus <= case["fewest"], case["name"]
