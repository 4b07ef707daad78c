"""What forbids evicting the pods of a drained node.

The rules are those of the Eviction API, the Cluster Autoscaler and Karpenter. `plan.py` reports each violation as a
blocker, unless the caller has waived its code. A hold is Moorage's record that a node is reserved for a pod.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.planning.drain.annotations import (
    SAFE_TO_EVICT,
    autoscaler_protections,
    karpenter_protections,
    node_protections,
)
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.preemption.running_gangs import RunningGangs
from moorage_server.scheduler.decision import Decision
from moorage_server.state.node_table import PodInfo


class BlockerCode(Enum):
    """Why a node cannot be drained. The names match those of BlockerCode in the API."""

    NO_PLACE = auto()
    BUDGET = auto()
    NO_CONTROLLER = auto()
    LOCAL_STORAGE = auto()
    LOCAL_VOLUME = auto()
    ANNOTATION = auto()
    SYSTEM_POD = auto()
    SHARED_CLAIM = auto()
    GANG = auto()
    NOT_READY = auto()


@dataclass(slots=True)
class Blocker:
    """One thing that keeps a node from being drained."""

    code: BlockerCode
    pod: Pod | None
    """None if it is about the node itself."""
    subject: str
    """The budget, volume, annotation, claim or gang at fault."""
    message: str
    refusal: Decision | None = None
    """For NO_PLACE, the scheduler's decision on the pod's replacement."""


def eviction_blockers(
    node: Node,
    moving: Sequence[PodInfo],
    staying: Sequence[PodInfo],
    budgets: DisruptionBudgets,
    gangs: RunningGangs,
    disruptions: Counter[str],
    now: int,
) -> Iterator[Blocker]:
    """What forbids draining the node at the time `now`. As it is consumed, it adds to `disruptions`, by budget key.

    The pods in `moving` are evicted, wherever they are, and those in `staying` are deleted with the node.
    """
    yield from _annotation_blockers(None, node_protections(node))
    for pod_info in filter(_can_be_disrupted, moving):
        yield from _annotation_blockers(pod_info.pod, karpenter_protections(pod_info.pod, now))
        yield from _autoscaler_blockers(pod_info.pod, budgets)
        yield from _budget_blockers(pod_info, budgets, disruptions)
        if (group := gangs.group_of(pod_info)) and not group.preemptible:
            gang = group.root.group
            yield Blocker(BlockerCode.GANG, pod_info.pod, gang.pod_group, f"{gang.name} is not preemptible")
    for pod_info in filter(_can_be_disrupted, staying):
        yield from _annotation_blockers(pod_info.pod, karpenter_protections(pod_info.pod, now))


def _can_be_disrupted(pod_info: PodInfo) -> bool:
    """A pod that only has a hold has not started, and a terminating pod is going anyway."""
    return pod_info.hold is None and not pod_info.pod.meta.deleting


def _annotation_blockers(pod: Pod | None, protections: Iterable[tuple[str, str]]) -> Iterator[Blocker]:
    return (Blocker(BlockerCode.ANNOTATION, pod, name, message) for name, message in protections)


def _autoscaler_blockers(pod: Pod, budgets: DisruptionBudgets) -> Iterator[Blocker]:
    annotations = pod.meta.annotations
    if annotations.get(SAFE_TO_EVICT) == "true":
        return
    yield from _annotation_blockers(pod, autoscaler_protections(pod))
    if pod.meta.controller is None:
        yield Blocker(BlockerCode.NO_CONTROLLER, pod, "", "no controller would create it again")
    if pod.meta.namespace == "kube-system" and not budgets.selecting(pod):
        yield Blocker(BlockerCode.SYSTEM_POD, pod, "", "it is in kube-system, and has no PodDisruptionBudget")
    disposable = annotations.get(SAFE_TO_EVICT + "-local-volumes", "").split(",")
    for name, source in _local_storage(pod):
        if name not in disposable:
            yield Blocker(BlockerCode.LOCAL_STORAGE, pod, name, f"the data in its {source} volume {name} would be lost")


def _local_storage(pod: Pod) -> Iterator[tuple[str, str]]:
    """The name and type of each volume whose data is on the node's disk."""
    # Searching the encoded manifest avoids decoding it for the many pods that have neither.
    if b"emptyDir" not in pod.packed and b"hostPath" not in pod.packed:
        return
    for volume in pod.document()["spec"].get("volumes") or ():
        if volume.get("hostPath") is not None:
            yield volume.get("name", ""), "hostPath"
        elif isinstance(empty_dir := volume.get("emptyDir"), dict) and empty_dir.get("medium") != "Memory":
            yield volume.get("name", ""), "emptyDir"


def _budget_blockers(pod_info: PodInfo, budgets: DisruptionBudgets, disruptions: Counter[str]) -> Iterator[Blocker]:
    if not (charged := budgets.charged_for(pod_info)):
        return
    key = charged[0]
    if len(charged) > 1:
        message = f"Kubernetes evicts no pod that several PodDisruptionBudgets select: {', '.join(charged)}"
    elif unusable := budgets.unusable_because(key):
        message = f"PodDisruptionBudget {key} allows no disruption while {unusable}"
    else:
        disruptions[key] += 1
        if disruptions[key] <= (allowed := budgets.allowed(key)):
            return
        allows = "1 disruption" if allowed == 1 else f"{allowed} disruptions"
        message = f"PodDisruptionBudget {key} allows {allows}, and this would be number {disruptions[key]}"
    yield Blocker(BlockerCode.BUDGET, pod_info.pod, key, message)
