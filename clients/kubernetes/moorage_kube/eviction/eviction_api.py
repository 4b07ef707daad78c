"""Evicts a pod through the Eviction API, which honours PodDisruptionBudgets as `kubectl drain` does."""

from __future__ import annotations

from moorage.v1.common_pb2 import ObjectRef
from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.api.kinds import PODS

# A budget's refusal has the status 429, and the client repeats such a request until its time is up.
_REQUEST_SECONDS = 5.0


async def evict(kube: Kubernetes, pod: ObjectRef, *, dry_run: bool = False) -> None:
    """Raises KubernetesError, with 404 or 409 if the pod is gone or another has its name."""
    options: Json = {"preconditions": {"uid": pod.uid}, **({"dryRun": ["All"]} if dry_run else {})}
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": options}
    # The query tells admission webhooks too that this is a dry run. Some of them act on an eviction.
    query = {"dryRun": "All"} if dry_run else {}
    await kube.send("POST", f"{PODS.path(pod.namespace, pod.name)}/eviction", eviction, _REQUEST_SECONDS, **query)


async def find_pod(kube: Kubernetes, pod: ObjectRef) -> Json | None:
    """None if it is gone, or another pod has its name."""
    found = await kube.find(PODS.path(pod.namespace, pod.name))
    return found if found and found["metadata"]["uid"] == pod.uid else None
