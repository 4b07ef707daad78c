"""Reports why a pod is pending where `kubectl describe` and autoscalers look: its condition and an event."""

from __future__ import annotations

from datetime import UTC, datetime

from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.scheduler.claims import pod_path
from moorage_kube.scheduler.writer import conditional_patch

# The API server's limit for an event's note.
_MAX_NOTE_BYTES = 1024


def report(kube: Kubernetes, scheduler_name: str, pod: Json, reason: str, message: str) -> bool:
    """Sets the PodScheduled condition and posts an event, unless the condition is unchanged. Returns True if it wrote.

    The write is conditional on the pod's resourceVersion. So only one of several scheduler replicas posts the event,
    and none marks a pod that has just been bound.
    """
    metadata, now = pod["metadata"], datetime.now(UTC)
    message = message.encode()[:_MAX_NOTE_BYTES].decode(errors="ignore")
    conditions = pod.get("status", {}).get("conditions", ())
    before: Json = next((each for each in conditions if each["type"] == "PodScheduled"), {})
    if (before.get("reason"), before.get("message")) == (reason, message):
        return False
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    condition["lastTransitionTime"] = before.get("lastTransitionTime") or f"{now:%Y-%m-%dT%H:%M:%SZ}"
    kube.send("PATCH", f"{pod_path(pod)}/status", conditional_patch(pod, status={"conditions": [condition]}))
    event = {
        "metadata": {"generateName": f"{metadata['name'][:50].rstrip('.-')}-"},
        "regarding": {
            "apiVersion": "v1",
            "kind": "Pod",
            **{key: metadata[key] for key in ("namespace", "name", "uid")},
        },
        "eventTime": f"{now:%Y-%m-%dT%H:%M:%S.%fZ}",
        "type": "Warning",
        "action": "Scheduling",
        "reason": "FailedScheduling",
        "note": message,
        "reportingController": scheduler_name,
        "reportingInstance": scheduler_name,
    }
    kube.send("POST", f"/apis/events.k8s.io/v1/namespaces/{metadata['namespace']}/events", event)
    return True
