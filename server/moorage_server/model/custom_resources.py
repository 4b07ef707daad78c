"""Objects by which Kubernetes and other schedulers declare gangs and topologies.

They have no typed fields: the plugin that uses one reads its manifest. Several projects have a kind called PodGroup or
Topology, so Moorage names a custom resource's kind as kubectl does, with its API group after a dot.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject
from moorage_server.model.queues import QUEUE_KINDS, WorkloadPriorityClass


class UntypedObject(KubeObject, frozen=True):
    """To add a kind, subclass this, and list it in manifests/objects.py and in the mirror's api/kinds.py."""


class CompositePodGroup(UntypedObject, frozen=True):
    kind = "CompositePodGroup"


class Workload(UntypedObject, frozen=True):
    kind = "Workload.scheduling.k8s.io"


class CoschedulingPodGroup(UntypedObject, frozen=True):
    kind = "PodGroup.scheduling.x-k8s.io"


class VolcanoPodGroup(UntypedObject, frozen=True):
    kind = "PodGroup.scheduling.volcano.sh"


class HyperNode(UntypedObject, frozen=True):
    kind = "HyperNode.topology.volcano.sh"


class KaiPodGroup(UntypedObject, frozen=True):
    kind = "PodGroup.scheduling.run.ai"


class KaiTopology(UntypedObject, frozen=True):
    kind = "Topology.kai.scheduler"


class KueueTopology(UntypedObject, frozen=True):
    kind = "Topology.kueue.x-k8s.io"


class LeaderWorkerSet(UntypedObject, frozen=True):
    kind = "LeaderWorkerSet.leaderworkerset.x-k8s.io"


_OPTIONAL_MODELS: tuple[type[KubeObject], ...] = (*UntypedObject.__subclasses__(), *QUEUE_KINDS, WorkloadPriorityClass)
OPTIONAL_KINDS = frozenset(model.kind for model in _OPTIONAL_MODELS)
"""Only some pods need these kinds, so a cluster is served even if its mirror does not list them."""
