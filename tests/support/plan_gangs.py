"""Gangs in several conventions, and racks of nodes, for the tests of the plans."""

from tests.support.objects import HOSTNAME, a_node, manifest
from tests.support.plans import running

BLOCK, RACK = "example.com/block", "example.com/rack"
_LEVELS = {"levels": [{"nodeLabel": each} for each in (BLOCK, RACK, HOSTNAME)]}
KUEUE_TOPOLOGY = manifest("kueue.x-k8s.io/v1beta2", "Topology", "fabric", spec=_LEVELS)
KAI_TOPOLOGY = manifest("kai.scheduler/v1alpha1", "Topology", "fabric", spec=_LEVELS)


def racked(name, cpu="8"):
    """A node named like "ax1", which is in rack x of block a. Both blocks have a rack x."""
    return a_node(name, str(cpu), labels={BLOCK: name[0], RACK: name[1]})


def members(name, nodes, cpu=8, start=0, **more):
    """A pod on each node, or a pending one for None."""
    return [running(f"{name}-{index}", node, str(cpu), **more) for index, node in enumerate(nodes, start)]


def _marked(pods, field, marks):
    for pod in pods:
        pod["metadata"][field] = {**pod["metadata"].get(field, {}), **marks}
    return pods


def kubernetes(name, pods, minimum=None, level=None, version="v1beta1", **spec):
    spec["schedulingPolicy"] = {"gang": {"minCount": minimum or len(pods)}}
    if level:
        spec["schedulingConstraints"] = {"topology": [{"key": level}]}
    for pod in pods:
        pod["spec"]["schedulingGroup"] = {"podGroupName": name}
    return [manifest(f"scheduling.k8s.io/{version}", "PodGroup", name, "default", spec=spec), *pods]


def composite(name, parts, minimum=None, level=None, part_level=None, **spec):
    """A CompositePodGroup with a PodGroup for each list of pods."""
    spec["schedulingPolicy"] = {"gang": {"minGroupCount": minimum or len(parts)}}
    if level:
        spec["schedulingConstraints"] = {"topology": [{"key": level}]}
    objects = [manifest("scheduling.k8s.io/v1alpha3", "CompositePodGroup", name, "default", spec=spec)]
    for index, pods in enumerate(parts):
        objects += kubernetes(f"{name}-part{index}", pods, None, part_level, parentCompositePodGroupName=name)
    return objects


def coscheduling(name, pods, minimum=None):
    spec = {"minMember": minimum or len(pods)}
    group = manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, "default", spec=spec)
    return [group, *_marked(pods, "labels", {"scheduling.x-k8s.io/pod-group": name})]


def volcano(name, pods, minimum=None, **spec):
    spec["minMember"] = minimum or len(pods)
    group = manifest("scheduling.volcano.sh/v1beta1", "PodGroup", name, "default", spec=spec)
    return [group, *_marked(pods, "annotations", {"scheduling.k8s.io/group-name": name})]


def kai(name, pods, minimum=None, level=None, **spec):
    spec["minMember"] = minimum or len(pods)
    if level:
        spec["topologyConstraint"] = {"topology": "fabric", "requiredTopologyLevel": level}
    group = manifest("scheduling.run.ai/v2alpha2", "PodGroup", name, "default", spec=spec)
    return [group, *_marked(pods, "annotations", {"pod-group-name": name})]


def kueue(name, pods, level=None, slices=None):
    """`slices` is a level and a size."""
    marks = {"pod-group-total-count": str(len(pods)), "role-hash": "workers"}
    if level:
        marks["podset-required-topology"] = level
    if slices:
        marks |= {"podset-slice-required-topology": slices[0], "podset-slice-size": str(slices[1])}
    for index, pod in enumerate(pods):
        labels = {"kueue.x-k8s.io/pod-group-name": name, "kueue.x-k8s.io/pod-group-pod-index": str(index)}
        _marked([pod], "labels", labels)
    return _marked(pods, "annotations", {f"kueue.x-k8s.io/{key}": value for key, value in marks.items()})


def hyper_node(name, nodes):
    listed = [{"type": "Node", "selector": {"exactMatch": {"name": node}}} for node in nodes]
    return manifest("topology.volcano.sh/v1alpha1", "HyperNode", name, spec={"tier": 1, "members": listed})


def broken(plan):
    return [(gang.pod_group.removeprefix("default/"), gang.evicted, gang.members) for gang in plan.broken_gangs]
