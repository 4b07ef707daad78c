"""Kueue's queues, cohorts, flavors and Workloads. v1beta1 and v1beta2 are read into these same types.

Amounts are in billionths of a unit, so that a part of a device is a whole number too.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject, Labels, OwnerRef, Value
from moorage_server.model.pods import NodeConstraints
from moorage_server.model.quantity import NANO
from moorage_server.model.requirements import Requirements
from moorage_server.model.selectors import LabelSelector, Taint, Toleration

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
FINAL_SHARE, INITIAL_SHARE = "LessThanOrEqualToFinalShare", "LessThanInitialShare"
"""The preemption strategies of fair sharing."""


class ResourceQuota(Value, frozen=True):
    """The quota for one resource in one flavor. A limit of None is no limit."""

    flavor: str
    resource: str
    nominal: int
    borrowing_limit: int | None = None
    lending_limit: int | None = None


class ResourceGroup(Value, frozen=True):
    """Resources that a pod set takes from one and the same flavor."""

    resources: tuple[str, ...]
    flavors: tuple[str, ...]
    """In the order in which they are tried."""
    quotas: tuple[ResourceQuota, ...]


class QueuePreemption(Value, frozen=True):
    """A ClusterQueue's spec.preemption, with Kueue's words for the policies."""

    within_cluster_queue: str = "Never"
    reclaim_within_cohort: str = "Never"
    borrow_within_cohort: str = "Never"
    max_priority_threshold: int | None = None

    @property
    def evicts(self) -> bool:
        """borrowWithinCohort only widens reclaimWithinCohort."""
        return self.within_cluster_queue != "Never" or self.reclaim_within_cohort != "Never"


class FlavorFungibility(Value, frozen=True):
    """Whether a later flavor is tried before borrowing or preempting in an earlier one."""

    next_before_borrowing: bool = False
    next_before_preempting: bool = True
    preempts_before_borrowing: bool = False


class Cohort(KubeObject, frozen=True):
    kind = "Cohort.kueue.x-k8s.io"

    parent: str = ""
    groups: tuple[ResourceGroup, ...] = ()
    weight: int = NANO
    """fairSharing.weight."""
    unsupported: tuple[str, ...] = ()
    """The paths of fields that may limit admission and that Moorage cannot evaluate."""


class ClusterQueue(KubeObject, frozen=True):
    kind = "ClusterQueue.kueue.x-k8s.io"

    parent: str = ""
    """The name of its cohort."""
    groups: tuple[ResourceGroup, ...] = ()
    namespaces: LabelSelector | None = None
    """None selects no namespace."""
    stop_policy: str = "None"
    fungibility: FlavorFungibility = FlavorFungibility()
    strict_fifo: bool = False
    preemption: QueuePreemption = QueuePreemption()
    weight: int = NANO
    unsupported: tuple[str, ...] = ()


class LocalQueue(KubeObject, frozen=True):
    kind = "LocalQueue.kueue.x-k8s.io"

    cluster_queue: str = ""
    stop_policy: str = "None"
    weight: int = NANO
    unsupported: tuple[str, ...] = ()


class ResourceFlavor(KubeObject, frozen=True):
    kind = "ResourceFlavor.kueue.x-k8s.io"

    node_labels: Labels
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: str = ""
    unsupported: tuple[str, ...] = ()

    def is_selected_by(self, constraints: NodeConstraints) -> bool:
        """As in Kueue, only a pod's requirements on the flavor's own labels count."""
        labels = self.node_labels
        if any(labels.get(key, value) != value for key, value in constraints.selector):
            return False
        return constraints.required is None or any(
            Requirements.of(each for each in term.expressions if each.key in labels).admits(labels)
            for term in constraints.required.terms
        )


class WorkloadPriorityClass(KubeObject, frozen=True):
    kind = "WorkloadPriorityClass.kueue.x-k8s.io"

    value: int = 0


class WorkloadAdmission(Value, frozen=True):
    cluster_queue: str
    pods: int
    """How many pods were admitted, over all pod sets."""
    owners: tuple[OwnerRef, ...]
    """The Workload's owners, such as a Job or the pods of a pod group."""


class KueueWorkload(KubeObject, frozen=True):
    kind = "Workload.kueue.x-k8s.io"

    admission: WorkloadAdmission | None = None
    """None unless Kueue has admitted it, and it has not finished."""


QUEUE_KINDS: tuple[type[KubeObject], ...] = (ResourceFlavor, Cohort, ClusterQueue, LocalQueue, KueueWorkload)
"""What every queued pod depends on. A WorkloadPriorityClass concerns only the pods that name it."""
