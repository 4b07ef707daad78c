"""Makes placeholders: pods that hold room for the members of a gang that do not exist yet."""

from __future__ import annotations

from moorage_server.manifests import read_object
from moorage_server.model.base import Json
from moorage_server.model.pods import Pod
from moorage_server.model.reasons import CannotEvaluate

MAX_PLACEHOLDERS = 10_000
_SUFFIX = "-placeholder"
_UID = "placeholder"
"""Keeps its hold apart from that of a real pod, should one have the same name."""
_INHERITED_KEYS = (
    "moorage/gang", "moorage/gang-size", "moorage/gang-topology", "kueue.x-k8s.io/queue-name",
    "kueue.x-k8s.io/pod-group-name", "kueue.x-k8s.io/pod-group-total-count", "scheduling.x-k8s.io/pod-group",
    "scheduling.k8s.io/group-name", "pod-group-name", "kueue.x-k8s.io/priority-class",
)  # fmt: skip
"""Webhooks put the real pods of a template in the same gangs as their leader, by these labels and annotations."""


def check_placeholder_count(count: int, gang: str) -> None:
    if count > MAX_PLACEHOLDERS:
        problem = f"{gang} has {count:,} members that do not exist yet"
        raise CannotEvaluate(f"{problem}, and Moorage holds room for at most {MAX_PLACEHOLDERS:,}")


def placeholder(name: str, template: Json, leader: Pod) -> Pod:
    """A pod from the template that is in the same gangs as the leader, and has its priority.

    Its name differs from the real pod's, so that it outlasts an earlier pod of that name that is being deleted.
    """
    metadata, spec = template.get("metadata") or {}, dict(template["spec"])
    marks = {
        part: {key: inherited[key] for key in _INHERITED_KEYS if key in inherited} | (metadata.get(part) or {})
        for part, inherited in (("labels", leader.meta.labels), ("annotations", leader.meta.annotations))
    }
    spec.pop("schedulingGates", None)
    if leader.group:
        spec.setdefault("schedulingGroup", {"podGroupName": leader.group})
    if leader.priority is not None and spec.get("priorityClassName", "") in ("", leader.priority_class):
        spec |= {"priority": leader.priority, "priorityClassName": leader.priority_class or None}
    metadata = {"name": name + _SUFFIX, "namespace": leader.meta.namespace, "uid": _UID, **marks}
    pod = read_object({"apiVersion": "v1", "kind": Pod.kind, "metadata": metadata, "spec": spec})
    assert isinstance(pod, Pod)
    return pod
