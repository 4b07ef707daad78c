"""What the controllers of workloads write on their pods: which workload a pod belongs to, and its rank there."""

from __future__ import annotations

from collections.abc import Sequence

from moorage_server.model.pods import Pod
from moorage_server.plugins.gangs.markings.pod_values import whole_number
from moorage_server.plugins.gangs.members import Member

LWS = "leaderworkerset.sigs.k8s.io/"
JOB_SET = "jobset.sigs.k8s.io/"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

_INDEX_LABELS = (
    COMPLETION_INDEX,
    LWS + "worker-index",
    "training.kubeflow.org/replica-index",
    "volcano.sh/task-index",
    "ray.io/replica-host-index",
    "apps.kubernetes.io/pod-index",
)
_JOB_INDEX_LABELS = (JOB_SET + "job-index", "ray.io/worker-group-replica-index")
_ROLE_LABELS = (JOB_SET + "replicatedjob-name", "training.kubeflow.org/replica-type", "ray.io/group")


def workload_name(pod: Pod, *, replicas_together: bool = False) -> str:
    """Names the pods that a scheduler's own controller would make one gang of, for a pod that names no gang.

    Each replica of a Deployment stands alone, unless `replicas_together`.
    """
    labels = pod.meta.labels
    if name := labels.get(JOB_SET + "jobset-name"):
        return f"JobSet/{name}"
    if name := labels.get(LWS + "name"):
        return f"LeaderWorkerSet/{name}-{labels.get(LWS + 'group-index', '')}"
    owner = pod.meta.controller
    alone = ("DaemonSet",) if replicas_together else ("DaemonSet", "Deployment", "ReplicaSet", "ReplicationController")
    return f"Pod/{pod.meta.name}" if owner is None or owner.kind in alone else f"{owner.kind}/{owner.name}"


def role_of(pod: Pod) -> str:
    """The name of the pod's template, in a workload that has several."""
    return _first_label(pod, _ROLE_LABELS) or ""


def index_of(pod: Pod) -> int | None:
    """The pod's index within its Job or template."""
    return whole_number(_first_label(pod, _INDEX_LABELS) or pod.meta.annotations.get(COMPLETION_INDEX))


def job_size(members: Sequence[Member]) -> int:
    """The number of pods in each Job, as far as these members' indexes show."""
    return max((index_of(member.pod) or 0 for member in members), default=0) + 1


def ranks_of(members: Sequence[Member]) -> list[int | None]:
    """Each member's rank among the pods of their template."""
    size, ranks = job_size(members), list[int | None]()
    for member in members:
        index, job = index_of(member.pod), whole_number(_first_label(member.pod, _JOB_INDEX_LABELS))
        ranks.append(None if index is None and job is None else (index or 0) + (job or 0) * size)
    return ranks


def by_rank(members: Sequence[Member], ranks: Sequence[int | None]) -> dict[int, Member] | None:
    """The members in order of rank. None if a rank is missing or repeated."""
    ranked = {rank: member._replace(rank=rank) for rank, member in zip(ranks, members, strict=True) if rank is not None}
    return dict(sorted(ranked.items())) if len(ranked) == len(members) else None


def in_order(members: Sequence[Member]) -> list[Member]:
    """The members, in order of rank if they have ranks."""
    ranked = by_rank(members, ranks_of(members))
    return list(ranked.values() if ranked else members)


def _first_label(pod: Pod, keys: Sequence[str]) -> str | None:
    labels = pod.meta.labels
    return next((labels[key] for key in keys if key in labels), None)
