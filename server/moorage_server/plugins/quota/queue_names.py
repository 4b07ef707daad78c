"""Names the queue that a pod is in, for showing who uses what. It works whether or not queues are enforced."""

from __future__ import annotations

from collections.abc import Iterable

from moorage_server.model.base import object_key
from moorage_server.model.pods import Pod
from moorage_server.model.queues import QUEUE_LABEL, KueueWorkload, LocalQueue
from moorage_server.plugins.quota.ledger import DEFAULT_QUEUE
from moorage_server.plugins.quota.workloads import AdmittedWorkloads

_CLUSTER_WIDE_QUEUE_KEYS = (
    "kueue.x-k8s.io/cluster-queue-name",
    "kai.scheduler/queue",
    "volcano.sh/queue-name",
    "scheduling.volcano.sh/queue-name",
)


class QueueNames:
    def __init__(self, local_queues: Iterable[LocalQueue], workloads: Iterable[KueueWorkload]) -> None:
        self._cluster_queues = {local.meta.key: local.cluster_queue for local in local_queues}
        self._workloads = AdmittedWorkloads(workloads)

    def of(self, pod: Pod) -> str:
        """The pod's ClusterQueue, or else the queue that its labels or annotations name. Empty if there is none."""
        if admitted := self._workloads.find(pod):
            return admitted.admission.cluster_queue
        labels, annotations = pod.meta.labels, pod.meta.annotations
        local = object_key(pod.meta.namespace, labels.get(QUEUE_LABEL) or DEFAULT_QUEUE)
        if known := self._cluster_queues.get(local):
            return known
        for key in _CLUSTER_WIDE_QUEUE_KEYS:
            if name := labels.get(key) or annotations.get(key):
                return name
        return local if labels.get(QUEUE_LABEL) else ""
