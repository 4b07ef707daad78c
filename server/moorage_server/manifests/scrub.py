"""Removes from a manifest the fields that Moorage never stores.

Some may hold secrets, such as a container's env and command. Others change often without affecting placement, such as
managedFields and a node's heartbeat times.

Each function leaves its argument untouched and copies only what it alters. A value of the wrong type is passed through,
so that the reader that runs next can refuse it with a proper error.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

from moorage_server.manifests.pod_fields import SCRUBBED_CONTAINER_FIELDS
from moorage_server.model.base import Json

# Deployment tools keep a copy of the whole manifest in these annotations, including its environment variables.
_MANIFEST_COPY_ANNOTATIONS = frozenset(
    {"kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original", "objectset.rio.cattle.io/applied"}
)
_CONTAINER_LISTS = ("containers", "initContainers", "ephemeralContainers")
_STATUS_LISTS = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")


def scrub_metadata(metadata: Any) -> Any:
    if type(metadata) is not dict or ("annotations" not in metadata and "managedFields" not in metadata):
        return metadata
    metadata = _without(metadata, {"managedFields"})
    annotations = metadata.get("annotations")
    if type(annotations) is not dict or _MANIFEST_COPY_ANNOTATIONS.isdisjoint(annotations):
        return metadata
    kept = _without(annotations, _MANIFEST_COPY_ANNOTATIONS)
    return {**metadata, "annotations": kept} if kept else _without(metadata, {"annotations"})


def scrub_pod(pod: Json) -> Json:
    spec = pod.get("spec")
    if type(spec) is dict:
        for key in _CONTAINER_LISTS:
            if key in spec and _has_scrubbed_fields(spec[key]):
                spec = _map_list(spec, key, lambda container: _without(container, SCRUBBED_CONTAINER_FIELDS))
                pod = {**pod, "spec": spec}
    return _map_field(pod, "status", _scrub_pod_status) if "status" in pod else pod


def scrub_template(template: Any) -> Any:
    return scrub_pod(_map_field(template, "metadata", scrub_metadata)) if type(template) is dict else template


def scrub_daemon_set(daemon_set: Json) -> Json:
    return _map_field(daemon_set, "spec", lambda spec: _map_field(spec, "template", scrub_template))


def scrub_leader_worker_set(leader_worker_set: Json) -> Json:
    def scrub_templates(templates: Json) -> Json:
        return _map_field(_map_field(templates, "leaderTemplate", scrub_template), "workerTemplate", scrub_template)

    return _map_field(leader_worker_set, "spec", lambda spec: _map_field(spec, "leaderWorkerTemplate", scrub_templates))


def scrub_kueue_workload(workload: Json) -> Json:
    def without_templates(spec: Json) -> Json:
        return _map_list(spec, "podSets", lambda pod_set: _without(pod_set, {"template"}))

    return _map_field(workload, "spec", without_templates)


def scrub_node(node: Json) -> Json:
    return _map_field(node, "status", lambda status: _map_list(status, "conditions", _without_heartbeat))


def _without_heartbeat(condition: Json) -> Any:
    return _without(condition, {"lastHeartbeatTime"})


def _has_scrubbed_fields(containers: Any) -> bool:
    if type(containers) is list:
        for container in containers:
            if type(container) is dict and not SCRUBBED_CONTAINER_FIELDS.isdisjoint(container):
                return True
    return False


def _scrub_pod_status(status: Json) -> Json:
    for key in _STATUS_LISTS:
        if key in status:
            status = _map_list(status, key, _scrub_container_status)
    return status


def _scrub_container_status(status: Json) -> Json:
    """Remove the state's message, which includes the command line if the container failed to start."""
    for key in ("state", "lastState"):
        state = status.get(key)
        if type(state) is dict and ("waiting" in state or "terminated" in state):
            status = {**status, key: {name: _without(details, {"message"}) for name, details in state.items()}}
    return status


def _without(value: Any, keys: Set[str]) -> Any:
    if type(value) is not dict or keys.isdisjoint(value):
        return value
    return {key: part for key, part in value.items() if key not in keys}


def _map_field(parent: Json, key: str, change: Callable[[Json], Json]) -> Json:
    """`parent`, with `change` applied to its mapping `key`."""
    value = parent.get(key)
    return {**parent, key: change(value)} if type(value) is dict else parent


def _map_list(parent: Json, key: str, change: Callable[[Json], Json]) -> Json:
    """`parent`, with `change` applied to each mapping in its list `key`."""
    values = parent.get(key)
    if type(values) is not list:
        return parent
    return {**parent, key: [change(value) if type(value) is dict else value for value in values]}
