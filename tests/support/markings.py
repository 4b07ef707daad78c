"""Pods that are marked as gangs in each scheduler's way. Every pod fills one node of `racks`."""

import json

from tests.server.scheduler.gang.builders import RACK, decide
from tests.support.objects import a_node, a_pod, manifest

KUEUE, LWS, YUNIKORN = "kueue.x-k8s.io/", "leaderworkerset.sigs.k8s.io/", "yunikorn.apache.org/"


def racks(**sizes):
    """`racks(a=2)` has the nodes a0 and a1."""
    return [a_node(f"{rack}{at}", "1", labels={RACK: rack}) for rack, size in sizes.items() for at in range(size)]


def pods(count, labels=None, annotations=None, *, name="p", index=None, **spec):
    """`index` is a label that gets each pod's number."""
    made = []
    for number in range(count):
        own = {**(labels or {}), **({index: str(number)} if index else {})}
        made.append(a_pod(f"{name}{number}", "1", "1Mi", labels=own, annotations=dict(annotations or {}), **spec))
    return made


def marked(members, labels=None, annotations=None):
    for pod in members:
        pod["metadata"]["labels"] |= labels or {}
        pod["metadata"]["annotations"] |= annotations or {}
    return members


def bound(pod, node, phase="Running"):
    return {**pod, "spec": {**pod["spec"], "nodeName": node}, "status": {"phase": phase}}


def own(members, size=None, level=None, name="job"):
    wishes = {"moorage/gang-size": str(size or len(members)), **({"moorage/gang-topology": level} if level else {})}
    return marked(members, {"moorage/gang": name}, wishes)


def kueue(members, total=None, **podset):
    """`required_topology=x` gives the annotation podset-required-topology."""
    wishes = {f"{KUEUE}podset-{key.replace('_', '-')}": value for key, value in podset.items()}
    wishes[KUEUE + "pod-group-total-count"] = str(total or len(members))
    return marked(members, {KUEUE + "pod-group-name": "job"}, wishes)


def volcano(members, **spec):
    group = manifest("scheduling.volcano.sh/v1beta1", "PodGroup", "job", "default", spec=spec)
    return [group, *marked(members, annotations={"scheduling.k8s.io/group-name": "job"})]


def kai(members, **spec):
    group = manifest("scheduling.run.ai/v2alpha2", "PodGroup", "job", "default", spec=spec)
    return [group, *marked(members, annotations={"pod-group-name": "job"})]


def hypernodes(*names):
    def one(rack):
        members = [{"type": "Node", "selector": {"labelMatch": {"matchLabels": {RACK: rack}}}}]
        return manifest("topology.volcano.sh/v1alpha1", "HyperNode", rack, spec={"tier": 1, "members": members})

    return list(map(one, names))


def replica(size, annotations=None, **spec):
    """The pods of one replica of the LeaderWorkerSet "serve"."""
    labels = {LWS + "name": "serve", LWS + "group-index": "0", LWS + "group-key": "key"}
    return pods(size, labels, {LWS + "size": str(size), **(annotations or {})}, index=LWS + "worker-index", **spec)


def leader_worker_set(size, annotations=None, **spec):
    templates = {"size": size, "workerTemplate": {"spec": pods(1)[0]["spec"]}}
    spec = {"leaderWorkerTemplate": templates, **spec}
    return manifest(
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "serve", "default", annotations=annotations, spec=spec
    )


def task_group(count, group, /, **minimums):
    """YuniKorn's pods of one task group. With `minimums`, they also list the task groups."""
    listed = [{"name": name, "minMember": size, "minResource": {"cpu": 1}} for name, size in minimums.items()]
    annotations = {YUNIKORN + "task-group-name": group}
    if listed:
        annotations[YUNIKORN + "task-groups"] = json.dumps(listed)
    return pods(count, {YUNIKORN + "app-id": "app"}, annotations, name=group)


def answer(cluster, manifests, **fields):
    return decide(cluster, manifests, **{"gang": False, **fields})


def where(cluster, manifests, **fields):
    """A letter for each decision: its rack, "-" if it does not fit, "!" for an error, or "?" if undecided."""
    signs = {"UNSCHEDULABLE": "-", "ERROR": "!", "UNDECIDED": "?"}
    return "".join(each.node[:1] or signs[each.outcome.name] for each in answer(cluster, manifests, **fields).decisions)
