"""Objects by which Kubernetes and other schedulers declare gangs, topologies and queues.

They have no typed fields: the plugin that uses one reads its manifest. Several projects have a kind called PodGroup or
Topology, so Moorage names a custom resource's kind as kubectl does, with its API group after a dot.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject


class CompositePodGroup(KubeObject, frozen=True):
    kind = "CompositePodGroup"


class CoschedulingPodGroup(KubeObject, frozen=True):
    kind = "PodGroup.scheduling.x-k8s.io"


class VolcanoPodGroup(KubeObject, frozen=True):
    kind = "PodGroup.scheduling.volcano.sh"


class HyperNode(KubeObject, frozen=True):
    kind = "HyperNode.topology.volcano.sh"


class KaiPodGroup(KubeObject, frozen=True):
    kind = "PodGroup.scheduling.run.ai"


class KaiTopology(KubeObject, frozen=True):
    kind = "Topology.kai.scheduler"


class KueueTopology(KubeObject, frozen=True):
    kind = "Topology.kueue.x-k8s.io"


class ResourceFlavor(KubeObject, frozen=True):
    kind = "ResourceFlavor.kueue.x-k8s.io"


class ClusterQueue(KubeObject, frozen=True):
    kind = "ClusterQueue.kueue.x-k8s.io"


class LocalQueue(KubeObject, frozen=True):
    kind = "LocalQueue.kueue.x-k8s.io"


class LeaderWorkerSet(KubeObject, frozen=True):
    kind = "LeaderWorkerSet.leaderworkerset.x-k8s.io"
