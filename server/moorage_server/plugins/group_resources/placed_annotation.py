"""Writes and reads the KubeDevice annotation of a pod that has been given group resources on a node.

Each container's `allocatefrom` field maps its requests to the node's resources, which are called *sources* here. Unlike
the parser for pending pods, these functions skip whatever is malformed and never raise, because a pod that is already
bound must be accounted for however its annotation is written.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import msgspec

from moorage_server.model.base import Json
from moorage_server.model.pods import Pod
from moorage_server.plugins.group_resources.annotations import (
    CONCURRENT,
    INIT,
    RUNNING,
    pod_annotation,
    pod_groups,
    with_lowercase_fields,
)
from moorage_server.plugins.group_resources.values import PREFIX, ContainerAssignment


def annotation_with_assignment(pod: Pod, node_name: str, assignment: ContainerAssignment) -> str:
    """The pod's annotation with the node and the assignment added, as KubeDevice's scheduler would write it."""
    document = _document(pod_annotation(pod))
    document["nodename"] = node_name
    groups, sources = pod_groups(pod), dict(assignment)
    running = {container.name for container in groups.running} if groups else set()
    for section, name, container in _containers(document):
        container["devrequests"] = _object(container.get("requests"))
        container["allocatefrom"] = dict(sources.get(name, ()))
        container.pop(CONCURRENT, None)
        if section == INIT and name in running:
            container[CONCURRENT] = True
    return msgspec.json.encode(document).decode()


def without_assignment(annotation: str) -> str:
    """The annotation as it would be on a pending pod: without its node or any `allocatefrom`, even a preset one."""
    document = _document(annotation)
    if not document:
        return annotation
    document.pop("nodename", None)
    for _, _, container in _containers(document):
        for key in ("devrequests", "allocatefrom", CONCURRENT):
            container.pop(key, None)
    return msgspec.json.encode(document).decode()


def assignments(annotation: str) -> Mapping[str, Mapping[str, str]]:
    """The `allocatefrom` of each container that has one, by container name."""
    found = {name: _sources(container) for _, name, container in _containers(_document(annotation))}
    return {name: sources for name, sources in found.items() if sources}


def container_usage(annotation: str) -> Iterator[tuple[bool, list[tuple[str, int]]]]:
    """For each container: whether it ends before the main ones start, and the (resource, amount) pairs it uses."""
    for section, _, container in _containers(_document(annotation)):
        amounts = _object(container.get("requests")) | _object(container.get("devrequests"))
        taken = ((source, amounts.get(request)) for request, source in _sources(container).items())
        is_init = section == INIT and container.get(CONCURRENT) is not True
        yield is_init, [(source, amount) for source, amount in taken if type(amount) is int and amount > 0]


def _document(text: str) -> Json:
    try:
        return with_lowercase_fields(_object(msgspec.json.decode(text)))
    except (ValueError, RecursionError):
        return {}


def _containers(document: Json) -> Iterator[tuple[str, str, Json]]:
    """The section, name and fields of each container. The fields are part of `document`, so editing them edits it."""
    for section in (RUNNING, INIT):
        entries = _object(document.get(section))
        for name, entry in entries.items():
            entries[name] = with_lowercase_fields(_object(entry))
            yield section, name, entries[name]


def _sources(container: Json) -> dict[str, str]:
    pairs = _object(container.get("allocatefrom")).items()
    return {request: source for request, source in pairs if request.startswith(PREFIX) and isinstance(source, str)}


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
