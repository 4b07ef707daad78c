"""What a bound pod takes from its node in each release. The values are those of component-helpers' PodRequests."""

import pytest

from moorage_server.manifests import read_object, unpack_object
from tests.support.answers import fits
from tests.support.objects import a_node, a_pod

INFEASIBLE = {"conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}


def cpus(amount):
    return {"cpu": str(amount)}


def wants(name, amount):
    return {"name": name, "resources": {"requests": cpus(amount)}}


def has(amount, **more):
    return {"allocatedResources": cpus(amount), "resources": {"requests": cpus(amount)}, **more}


def extra(amount):
    entries = [{"containerName": "a", "requests": cpus(1)}, {"containerName": "", "requests": cpus(amount)}]
    return {"extraNodeAllocatableResources": entries}


def bound(spec, status):
    document = a_pod("old", nodeName="n", containers=[wants("a", 1)])
    return {**document, "spec": document["spec"] | spec, "status": status}


SWAP = (
    {"containers": [wants("a", 3), wants("b", 1)]},
    {"containerStatuses": [has(1, name="a"), has(3, name="b")]},
)
POD_LEVEL = {"resources": {"requests": cpus(3)}}
OVERHEAD = {"overhead": cpus(1)}
CLAIM_1_37 = {
    "containers": ["a", "b"],
    "mapping": [{"name": "cpu", "quantity": "2"}],
    "overhead": [{"name": "cpu", "perPod": "1", "perContainer": "2"}],
}
# The spec, the status, and the CPUs in 1.36, 1.37 and 1.38.
CASES = {
    "containers swap their amounts": (*SWAP, (6, 4, 4)),
    "an init container is resized": (
        {"initContainers": [wants("i", 1)]},
        {"initContainerStatuses": [has(2, name="i")]},
        (1, 2, 2),
    ),
    "only allocated is reported": (
        {},
        {"containerStatuses": [{"name": "a", "allocatedResources": cpus(2)}]},
        (1, 2, 2),
    ),
    "an infeasible resize": (
        {"containers": [wants("a", 9)]},
        {"containerStatuses": [has(2, name="a")], **INFEASIBLE},
        (2, 2, 2),
    ),
    "pod-level status includes the overhead": (POD_LEVEL | OVERHEAD, has(4), (5, 5, 4)),
    "so it does without pod-level requests": (OVERHEAD, has(2), (2, 3, 2)),
    "the pod's totals replace its containers'": ({}, has(2, containerStatuses=[has(5, name="a")]), (5, 2, 2)),
    "pod-level status has only allocated": (POD_LEVEL, {"allocatedResources": cpus(5)}, (3, 3, 5)),
    "a removed container still runs": ({}, {"containerStatuses": [has(2, name="x", state={"running": {}})]}, (1, 1, 3)),
    "a removed container has stopped": (
        {},
        {"containerStatuses": [has(2, name="x", state={"terminated": {}})]},
        (1, 1, 1),
    ),
    # Kubernetes reads only its own release's form of what devices take. Moorage reads all three in every release.
    "devices, 1.38": ({}, extra(6), (7, 7, 7)),
    "devices are in the pod's status already": ({}, has(7, **extra(6)), (7, 7, 7)),
    "pod-level requests cover devices": (POD_LEVEL, extra(2), (3, 3, 3)),
    "devices, 1.37": ({}, {"nodeAllocatableResourceClaimStatuses": [CLAIM_1_37]}, (8, 8, 8)),
    "devices, 1.36": ({}, {"nodeAllocatableResourceClaimStatuses": [{"resources": cpus(2)}] * 2}, (5, 5, 5)),
}


@pytest.mark.parametrize(("spec", "status", "expected"), CASES.values(), ids=CASES)
def test_cpus_in_each_release(spec, status, expected):
    pod = read_object(bound(spec, status))
    assert tuple(dict(pod.requests_in(minor))["cpu"] / 1000 for minor in (36, 37, 38)) == expected
    assert pod.requests_in(34) == pod.requests_in(36)
    assert bool(pod.older_requests) == (len(set(expected)) > 1)
    assert unpack_object(pod.packed) == pod


@pytest.mark.parametrize(("kubelet", "room"), [("v1.36.2", False), ("v1.37.0", True)])
def test_room_follows_the_clusters_release(api, kubelet, room):
    node = a_node("n", cpu="8")
    node["status"]["nodeInfo"] = {"kubeletVersion": kubelet}
    api.apply([node, bound(*SWAP)])
    assert fits(api, a_pod("new", cpu="4")) == room
