"""Turns a validated workload into the manifests of its pods, and of the objects that they need."""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.manifests.workloads.base import Workload
from moorage_server.manifests.workloads.drafts import draft_pod, pod_manifests
from moorage_server.manifests.workloads.kinds import WORKLOAD_KINDS
from moorage_server.manifests.workloads.markings.base import DraftGang
from moorage_server.manifests.workloads.markings.choice import mark_gang
from moorage_server.manifests.workloads.pod_parts import short_digest
from moorage_server.model.base import Json


def expand(workload: Workload) -> Iterator[Json]:
    """Yield the manifests. Each pod comes after its PodGroup and its volume claims."""
    kind = WORKLOAD_KINDS[workload.root.text("apiVersion"), workload.kind]
    yield from workload.objects
    roles = [role for role in workload.roles if role.count]
    for number in range(workload.gangs):
        members = [(role, [draft_pod(role, number, index) for index in range(role.count)]) for role in roles]
        yield from mark_gang(DraftGang(_gang_name(workload, number), workload, members), kind)
        for role, pods in members:
            for pod in pods:
                yield from pod_manifests(role, pod)


def _gang_name(workload: Workload, number: int) -> str:
    """A name that fits in a label. It includes the kind, so that workloads of one name do not share a gang."""
    name = f"{workload.meta.name}-{workload.kind.lower()}"
    if workload.kind == "LeaderWorkerSet":
        name = f"{workload.meta.name}-lws-{number}"
    return name if len(name) <= 63 else f"{name[:54].rstrip('.')}-{short_digest({'name': name})}"
