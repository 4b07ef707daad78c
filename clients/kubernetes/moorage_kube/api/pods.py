"""Builds what a scheduler writes about a pod: a patch of its status, a condition, and an event."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from moorage_kube.api.client import Json
from moorage_kube.api.kinds import PODS

# The API server's limit for an event's note.
_MAX_NOTE_BYTES = 1024
_MAX_NAMES = 3


def pod_path(pod: Json) -> str:
    return PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])


def controller_of(pod: Json) -> Json:
    """The owner reference of the pod's controller. Empty if it has none."""
    return next((owner for owner in pod["metadata"].get("ownerReferences", ()) if owner.get("controller")), {})


def status_patch(pod: Json, **status: object) -> Json:
    """A patch that fails if the pod has been replaced by another of its name."""
    return {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}


def condition_of(pod: Json, kind: str) -> Json:
    """Empty if the pod has no such condition."""
    return next((each for each in pod.get("status", {}).get("conditions", ()) if each["type"] == kind), {})


def new_condition(pod: Json, kind: str, status: str, reason: str, message: str) -> Json:
    before = condition_of(pod, kind)
    since = before.get("lastTransitionTime") if before.get("status") == status else None
    since = since or f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {"type": kind, "status": status, "reason": reason, "message": _cut(message), "lastTransitionTime": since}


def events_path(pod: Json) -> str:
    return f"/apis/events.k8s.io/v1/namespaces/{pod['metadata']['namespace']}/events"


def new_event(pod: Json, reporter: str, kind: str, action: str, reason: str, note: str) -> Json:
    """`kind` is "Normal" or "Warning"."""
    metadata = pod["metadata"]
    identity = {key: metadata[key] for key in ("namespace", "name", "uid")}
    return {
        "metadata": {"generateName": f"{metadata['name'][:50].rstrip('.-')}-"},
        "regarding": {"apiVersion": "v1", "kind": "Pod", **identity},
        "eventTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        "type": kind,
        "action": action,
        "reason": reason,
        "note": _cut(note),
        "reportingController": reporter,
        "reportingInstance": reporter,
    }


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:_MAX_NAMES]) + (" and others" if len(names) > _MAX_NAMES else "")


def _cut(message: str) -> str:
    return message.encode()[:_MAX_NOTE_BYTES].decode(errors="ignore")
