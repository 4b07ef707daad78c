"""Tells a pod's owner why it is pending, where `kubectl describe` and autoscalers look."""

from __future__ import annotations

from datetime import UTC, datetime

from moorage_kube.api.client import Json, Kubernetes
from moorage_kube.scheduler.claims import pod_path
from moorage_kube.scheduler.writer import changing

_LONGEST_NOTE = 1024


def report(kube: Kubernetes, scheduler_name: str, pod: Json, reason: str, message: str) -> bool:
    """Sets PodScheduled and posts an event, unless the pod says this already. True if it wrote.

    The write is conditional, so of several copies only one posts, and none marks a pod that has just been bound.
    """
    metadata, now = pod["metadata"], datetime.now(UTC)
    message = message.encode()[:_LONGEST_NOTE].decode(errors="ignore")
    conditions = pod.get("status", {}).get("conditions", ())
    before: Json = next((each for each in conditions if each["type"] == "PodScheduled"), {})
    if (before.get("reason"), before.get("message")) == (reason, message):
        return False
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    condition["lastTransitionTime"] = before.get("lastTransitionTime") or f"{now:%Y-%m-%dT%H:%M:%SZ}"
    kube.send("PATCH", f"{pod_path(pod)}/status", changing(pod, status={"conditions": [condition]}))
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
