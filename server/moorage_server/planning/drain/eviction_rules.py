"""Which pods need a new node when theirs is drained, and what forbids evicting them.

The rules and annotations are those of the Cluster Autoscaler and Karpenter. `plan.py` reports each violation as a
blocker, unless the caller has waived its code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from moorage_server.model.pods import Pod
from moorage_server.preemption.budgets import DisruptionBudgets
from moorage_server.scheduler.decision import Decision
from moorage_server.state.node_table import NodeState, PodInfo

_AUTOSCALER = "cluster-autoscaler.kubernetes.io/"
_SAFE_TO_EVICT = _AUTOSCALER + "safe-to-evict"
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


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


@dataclass(slots=True)
class Blocker:
    """One thing that keeps a node from being drained."""

    code: BlockerCode
    pod: Pod | None
    """None if it is about the node itself."""
    subject: str
    """The budget, volume, annotation or claim at fault."""
    message: str
    refusal: Decision | None = None
    """For NO_PLACE, the scheduler's decision on the pod's replacement."""


def goes_with_node(pod_info: PodInfo) -> bool:
    """Whether the pod needs no new node.

    That is true of DaemonSet, static and terminating pods. It is also true of a pod that only has a hold (a reserved
    place) if the hold is displaced, which means that it has stopped fitting its node.
    """
    meta = pod_info.pod.meta
    if meta.deleting or (pod_info.hold is not None and pod_info.hold.displaced):
        return True
    for owner in meta.owners:
        if owner.controller and owner.kind in ("DaemonSet", "Node"):
            return True
    annotations = meta.annotations
    return bool(annotations) and (
        "kubernetes.io/config.mirror" in annotations or annotations.get(_AUTOSCALER + "daemonset-pod") == "true"
    )


def pods_to_move(node: NodeState) -> list[PodInfo]:
    return [pod_info for _, pod_info in sorted(node.pods.items()) if not goes_with_node(pod_info)]


def eviction_blockers(
    node: NodeState, moving: Sequence[PodInfo], budgets: DisruptionBudgets, disruptions: Counter[str]
) -> Iterator[Blocker]:
    """What forbids evicting these pods from the node. As it is consumed, it adds to `disruptions`, by budget key."""
    for name in (_AUTOSCALER + "scale-down-disabled", _DO_NOT_DISRUPT):
        if node.existing.meta.annotations.get(name) == "true":
            yield Blocker(BlockerCode.ANNOTATION, None, name, f"the node is annotated {name}: true")
    for pod_info in moving:
        # A pod that only has a hold has not started, so it has nothing to lose.
        if pod_info.hold is None:
            yield from _pod_blockers(pod_info.pod, budgets)
            yield from _budget_blockers(pod_info, budgets, disruptions)


def _pod_blockers(pod: Pod, budgets: DisruptionBudgets) -> Iterator[Blocker]:
    annotations = pod.meta.annotations
    for name, value in ((_SAFE_TO_EVICT, "false"), (_DO_NOT_DISRUPT, "true")):
        if annotations.get(name) == value:
            yield Blocker(BlockerCode.ANNOTATION, pod, name, f"it is annotated {name}: {value}")
    if annotations.get(_SAFE_TO_EVICT) == "true":
        return
    if not any(owner.controller for owner in pod.meta.owners):
        yield Blocker(BlockerCode.NO_CONTROLLER, pod, "", "no controller would create it again")
    if pod.meta.namespace == "kube-system" and not budgets.selecting(pod):
        yield Blocker(BlockerCode.SYSTEM_POD, pod, "", "it is in kube-system, and has no PodDisruptionBudget")
    disposable = annotations.get(_SAFE_TO_EVICT + "-local-volumes", "").split(",")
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
    pod = pod_info.pod
    if len(selecting := budgets.selecting(pod)) > 1:
        message = f"Kubernetes evicts no pod that several PodDisruptionBudgets select: {', '.join(selecting)}"
        yield Blocker(BlockerCode.BUDGET, pod, selecting[0], message)
    for key in budgets.charged_for(pod_info):
        disruptions[key] += 1
        if disruptions[key] > (allowed := budgets.allowed(key)):
            allows = "1 disruption" if allowed == 1 else f"{allowed} disruptions"
            message = f"PodDisruptionBudget {key} allows {allows}, and this would be number {disruptions[key]}"
            yield Blocker(BlockerCode.BUDGET, pod, key, message)
