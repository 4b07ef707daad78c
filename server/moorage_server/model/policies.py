"""The smaller kinds that affect how pods are admitted, grouped, evicted or started, reduced to what scheduling uses."""

from __future__ import annotations

from moorage_server.model.base import KubeObject
from moorage_server.model.pods import Amounts, Pod, PodClaim
from moorage_server.model.selectors import LabelSelector, Toleration


class Namespace(KubeObject, frozen=True):
    kind = "Namespace"


class PriorityClass(KubeObject, frozen=True):
    kind = "PriorityClass"

    value: int
    global_default: bool = False
    preempts: bool = True
    """False if preemptionPolicy is Never."""


class RuntimeClass(KubeObject, frozen=True):
    kind = "RuntimeClass"

    selector: tuple[tuple[str, str], ...] = ()
    """scheduling.nodeSelector, as sorted (key, value) pairs."""
    tolerations: tuple[Toleration, ...] = ()
    overhead: Amounts = ()


class PodGroup(KubeObject, frozen=True):
    kind = "PodGroup"

    min_count: int | None = None
    """The gang policy's minCount. None for the basic policy, under which pods are placed one by one."""
    topology_key: str = ""
    """If set, all of the group's pods must be on nodes that have the same value for this label."""
    claims: tuple[PodClaim, ...] = ()
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may constrain placement and that Moorage cannot evaluate."""
    preempts: bool = True
    """False if preemptionPolicy is Never."""
    priority: int | None = None
    priority_class: str = ""
    disrupted_together: bool = False
    """Whether the disruptionMode is to evict all its pods or none."""
    parent: str = ""
    """The name of the CompositePodGroup that it is a part of, if any."""


class PodDisruptionBudget(KubeObject, frozen=True):
    kind = "PodDisruptionBudget"

    selector: LabelSelector | None
    min_available: int | str | None = None
    """A count, or a percentage such as "50%"."""
    max_unavailable: int | str | None = None
    allowed: int | None = None
    """status.disruptionsAllowed. None if the manifest has no status."""
    disrupted: frozenset[str] = frozenset()
    """The pod names in status.disruptedPods, whose evictions `allowed` already counts."""


class DaemonSet(KubeObject, frozen=True):
    kind = "DaemonSet"

    pod: Pod
    """The pod that it runs on each node, with the tolerations that its controller adds."""
