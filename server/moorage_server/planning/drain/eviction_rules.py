"""Which pods go with their node, and which may not be evicted. The annotations are the cluster autoscaler's and
Karpenter's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from moorage_server.model.pods import Pod
from moorage_server.preemption.budgets import Budgets
from moorage_server.scheduler.decision import Decision
from moorage_server.state.node_table import NodeState, PodInfo

_AUTOSCALER = "cluster-autoscaler.kubernetes.io/"
_SAFE_TO_EVICT = _AUTOSCALER + "safe-to-evict"
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


class Block(Enum):
    """Each has a twin in the API's BlockerCode."""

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
    code: Block
    pod: Pod | None
    subject: str
    message: str
    refusal: Decision | None = None


def stays(resident: PodInfo) -> bool:
    """Whether the pod needs no other place."""
    meta = resident.pod.meta
    if meta.deleting or (resident.hold is not None and resident.hold.displaced):
        return True
    for owner in meta.owners:
        if owner.controller and owner.kind in ("DaemonSet", "Node"):
            return True
    notes = meta.annotations
    return bool(notes) and (
        "kubernetes.io/config.mirror" in notes or notes.get(_AUTOSCALER + "daemonset-pod") == "true"
    )


def movers(node: NodeState) -> list[PodInfo]:
    return [resident for _, resident in sorted(node.pods.items()) if not stays(resident)]


def eviction_blockers(
    node: NodeState, moving: Sequence[PodInfo], budgets: Budgets, spent: Counter[str]
) -> Iterator[Blocker]:
    """Adds the disruptions that the pods need to `spent`, as it goes."""
    for name in (_AUTOSCALER + "scale-down-disabled", _DO_NOT_DISRUPT):
        if node.existing.meta.annotations.get(name) == "true":
            yield Blocker(Block.ANNOTATION, None, name, f"the node is annotated {name}: true")
    for resident in moving:
        # A held pod has not started, so it has nothing to lose.
        if resident.hold is None:
            yield from _pod_blockers(resident.pod, budgets)
            yield from _budget_blockers(resident, budgets, spent)


def _pod_blockers(pod: Pod, budgets: Budgets) -> Iterator[Blocker]:
    notes = pod.meta.annotations
    for name, value in ((_SAFE_TO_EVICT, "false"), (_DO_NOT_DISRUPT, "true")):
        if notes.get(name) == value:
            yield Blocker(Block.ANNOTATION, pod, name, f"it is annotated {name}: {value}")
    if notes.get(_SAFE_TO_EVICT) == "true":
        return
    if not any(owner.controller for owner in pod.meta.owners):
        yield Blocker(Block.NO_CONTROLLER, pod, "", "no controller would create it again")
    if pod.meta.namespace == "kube-system" and not budgets.selecting(pod):
        yield Blocker(Block.SYSTEM_POD, pod, "", "it is in kube-system, and has no PodDisruptionBudget")
    disposable = notes.get(_SAFE_TO_EVICT + "-local-volumes", "").split(",")
    for name, source in _local_storage(pod):
        if name not in disposable:
            yield Blocker(Block.LOCAL_STORAGE, pod, name, f"the data in its {source} volume {name} would be lost")


def _local_storage(pod: Pod) -> Iterator[tuple[str, str]]:
    if b"emptyDir" not in pod.packed and b"hostPath" not in pod.packed:
        return
    for volume in pod.document()["spec"].get("volumes") or ():
        if volume.get("hostPath") is not None:
            yield volume.get("name", ""), "hostPath"
        elif isinstance(scratch := volume.get("emptyDir"), dict) and scratch.get("medium") != "Memory":
            yield volume.get("name", ""), "emptyDir"


def _budget_blockers(resident: PodInfo, budgets: Budgets, spent: Counter[str]) -> Iterator[Blocker]:
    pod = resident.pod
    if len(selecting := budgets.selecting(pod)) > 1:
        message = f"Kubernetes evicts no pod that several PodDisruptionBudgets select: {', '.join(selecting)}"
        yield Blocker(Block.BUDGET, pod, selecting[0], message)
    for key in budgets.charged(resident):
        spent[key] += 1
        if spent[key] > (allowed := budgets.allowed(key)):
            allows = f"{allowed} disruption{'s' * (allowed != 1)}"
            message = f"PodDisruptionBudget {key} allows {allows}, and this would be number {spent[key]}"
            yield Blocker(Block.BUDGET, pod, key, message)
