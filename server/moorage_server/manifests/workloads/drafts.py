"""Makes one pod of a role: first a draft, which can still be marked as part of a gang, and then its manifests."""

from __future__ import annotations

from collections.abc import Iterator

from moorage_server.manifests.workloads.base import DraftPod, Role
from moorage_server.manifests.workloads.pod_parts import claim_volume, named
from moorage_server.model.base import Json


def draft_pod(role: Role, gang: int, index: int) -> DraftPod:
    metadata = role.pod["metadata"]
    pod = DraftPod("", dict(metadata["labels"]), dict(metadata.get("annotations", {})), role.pod["spec"])
    assert role.finish
    role.finish(pod, gang, index)
    return pod


def pod_manifests(role: Role, pod: DraftPod) -> Iterator[Json]:
    """Yield the pod's own volume claims, and then the pod."""
    metadata = {**role.pod["metadata"], "name": pod.name, "labels": pod.labels}
    if pod.annotations:
        metadata["annotations"] = pod.annotations
    spec = pod.spec
    if role.volume_claims:
        for volume, claim in role.volume_claims.items():
            yield named(claim, f"{volume}-{pod.name}")
        volumes = [claim_volume(volume, f"{volume}-{pod.name}") for volume in role.volume_claims]
        others = [each for each in spec.get("volumes") or () if str(each.get("name")) not in role.volume_claims]
        spec = {**spec, "volumes": volumes + others}
    yield {**role.pod, "metadata": metadata, "spec": spec}
