"""Drops what must never be stored, and what only heartbeats change.

Each function leaves its argument untouched and copies only what it alters. It passes over anything of the wrong shape,
which the readers then refuse.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

from moorage_server.manifests.pod_fields import SCRUBBED_CONTAINER_FIELDS
from moorage_server.model.base import Json

# Deployment tools keep a copy of the whole manifest, environment included, in these.
_MANIFEST_COPIES = frozenset(
    {"kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original", "objectset.rio.cattle.io/applied"}
)
_CONTAINER_LISTS = ("containers", "initContainers", "ephemeralContainers")
_STATUS_LISTS = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")


def scrub_metadata(metadata: Any) -> Any:
    if type(metadata) is not dict or ("annotations" not in metadata and "managedFields" not in metadata):
        return metadata
    metadata = _without(metadata, {"managedFields"})
    annotations = metadata.get("annotations")
    if type(annotations) is not dict or _MANIFEST_COPIES.isdisjoint(annotations):
        return metadata
    kept = _without(annotations, _MANIFEST_COPIES)
    return {**metadata, "annotations": kept} if kept else _without(metadata, {"annotations"})


def scrub_pod(pod: Json) -> Json:
    spec = pod.get("spec")
    if type(spec) is dict:
        for key in _CONTAINER_LISTS:
            if key in spec and _runs_anything(spec[key]):
                spec = _each(spec, key, lambda container: _without(container, SCRUBBED_CONTAINER_FIELDS))
                pod = {**pod, "spec": spec}
    return _inside(pod, "status", _pod_status) if "status" in pod else pod


def scrub_template(template: Any) -> Any:
    return scrub_pod(_inside(template, "metadata", scrub_metadata)) if type(template) is dict else template


def scrub_daemon_set(daemon_set: Json) -> Json:
    return _inside(daemon_set, "spec", lambda spec: _inside(spec, "template", scrub_template))


def scrub_node(node: Json) -> Json:
    return _inside(node, "status", lambda status: _each(status, "conditions", _without_heartbeat))


def _without_heartbeat(condition: Json) -> Json:
    return {key: value for key, value in condition.items() if key != "lastHeartbeatTime"}


def _runs_anything(containers: Any) -> bool:
    if type(containers) is list:
        for container in containers:
            if type(container) is dict and not SCRUBBED_CONTAINER_FIELDS.isdisjoint(container):
                return True
    return False


def _pod_status(status: Json) -> Json:
    for key in _STATUS_LISTS:
        if key in status:
            status = _each(status, key, _container_status)
    return status


def _container_status(status: Json) -> Json:
    """A container that failed to start has its command line in the message."""
    for key in ("state", "lastState"):
        state = status.get(key)
        if type(state) is dict and ("waiting" in state or "terminated" in state):
            status = {**status, key: {name: _without(details, {"message"}) for name, details in state.items()}}
    return status


def _without(value: Any, keys: Set[str]) -> Any:
    if type(value) is not dict or keys.isdisjoint(value):
        return value
    return {key: part for key, part in value.items() if key not in keys}


def _inside(parent: Json, key: str, change: Callable[[Json], Json]) -> Json:
    value = parent.get(key)
    return {**parent, key: change(value)} if type(value) is dict else parent


def _each(parent: Json, key: str, change: Callable[[Json], Json]) -> Json:
    values = parent.get(key)
    if type(values) is not list:
        return parent
    return {**parent, key: [change(value) if type(value) is dict else value for value in values]}
