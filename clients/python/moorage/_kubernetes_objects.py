"""Turns the objects of the official `kubernetes` package into plain manifests, without importing that package.

A model, such as a V1Pod, has Python names for its fields, and the items of a listed model have no apiVersion or kind.
The dynamic client's objects keep the API server's JSON.
"""

from __future__ import annotations

import re
from typing import Any

_MODEL_NAME = re.compile(r"[A-Za-z]*?(V\d+(?:(?:alpha|beta)\d+)?)([A-Z]\w*)")
"""Such as V1Pod or ResourceV1ResourceClaim. The name has the version and the kind, and rarely the API group."""
_DYNAMIC_CLASSES = ("ResourceInstance", "ResourceField")
_KINDS_BY_GROUP = {
    "apps": ("DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"),
    "batch": ("CronJob", "Job"),
    "node.k8s.io": ("RuntimeClass",),
    "policy": ("PodDisruptionBudget",),
    "resource.k8s.io": ("DeviceClass", "DeviceTaintRule", "ResourceClaim", "ResourceClaimTemplate", "ResourceSlice"),
    "scheduling.k8s.io": ("CompositePodGroup", "PodGroup", "PriorityClass", "Workload"),
    "storage.k8s.io": ("CSIDriver", "CSINode", "CSIStorageCapacity", "StorageClass", "VolumeAttachment"),
}
_GROUP_PREFIXES = {kind: f"{group}/" for group, kinds in _KINDS_BY_GROUP.items() for kind in kinds}


def fields_of(obj: Any) -> dict[str, Any] | None:
    """The object's fields by their JSON names, or None if it is not from that package. Values may still be models."""
    if type(obj).__name__ in _DYNAMIC_CLASSES:
        return dict(obj.to_dict())
    if not isinstance(json_names := getattr(type(obj), "attribute_map", None), dict):
        return None
    return {name: value for attribute, name in json_names.items() if (value := getattr(obj, attribute)) is not None}


def manifests_of(obj: Any) -> list[Any] | None:
    """The object's manifest, or the items of a list object. None if it is not from that package."""
    if (fields := fields_of(obj)) is None:
        return None
    if named := _MODEL_NAME.fullmatch(type(obj).__name__):
        version, kind = named.groups()
        fields = {"apiVersion": _GROUP_PREFIXES.get(kind, "") + version.lower(), "kind": kind} | fields
    return list(fields.get("items") or ()) if str(fields.get("kind")).endswith("List") else [fields]
