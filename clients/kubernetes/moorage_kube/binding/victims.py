"""Evicts a pod as kube-scheduler does in a preemption: it marks the pod with a condition, and deletes it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from moorage import PermissionDenied
from moorage_kube.api.client import Json, Kubernetes, KubernetesError
from moorage_kube.api.pods import new_condition, pod_path, status_patch

Send = Callable[[str, str, Json], Awaitable[Json]]
"""Sends a method, a path and a body."""

# The pod has gone, or another has taken its name. A patch with the wrong UID gets 422.
_GONE_CODES = (404, 409, 422)
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def require_permission(kube: Kubernetes) -> None:
    """Without it, victims would be marked and keep running, and a gang that has started would keep its annotation."""
    for verb in ("delete", "patch"):
        review = {"spec": {"resourceAttributes": {"verb": verb, "resource": "pods"}}}
        if not (await kube.send("POST", _ACCESS_REVIEWS, review))["status"]["allowed"]:
            raise PermissionDenied(
                f"--preempt needs permission to {verb} pods in all namespaces; "
                "grant it as deploy/kubernetes/components/preemption does"
            )


async def evict(send: Send, pod: Json, message: str) -> bool:
    """Returns False if the pod was gone already. A Job's podFailurePolicy can tell the condition from a failure."""
    condition = new_condition(pod, "DisruptionTarget", "True", "PreemptionByScheduler", message)
    try:
        await send("PATCH", f"{pod_path(pod)}/status", status_patch(pod, conditions=[condition]))
        await send("DELETE", pod_path(pod), {"preconditions": {"uid": pod["metadata"]["uid"]}})
    except KubernetesError as error:
        if error.code not in _GONE_CODES:
            raise
        return False
    return True
