"""The annotation of a pod that has its place. Reading it never fails: a bound pod is a fact, however it is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import msgspec

from moorage_server.model.base import Json
from moorage_server.model.pods import Pod
from moorage_server.plugins.group_resources.annotations import (
    CONCURRENT,
    INIT,
    RUNNING,
    folded,
    pod_annotation,
    pod_groups,
)
from moorage_server.plugins.group_resources.values import PREFIX, ContainerAssignment


def annotation(pod: Pod, node_name: str, assignment: ContainerAssignment) -> str:
    """The pod's annotation with the outcome of a fit, as KubeDevice's scheduler would write it."""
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


def cleared(annotation: str) -> str:
    """The annotation as a pending pod's: without its node and its sources, preset ones too."""
    document = _document(annotation)
    if not document:
        return annotation
    document.pop("nodename", None)
    for _, _, container in _containers(document):
        for key in ("devrequests", "allocatefrom", CONCURRENT):
            container.pop(key, None)
    return msgspec.json.encode(document).decode()


def assignments(annotation: str) -> Mapping[str, Mapping[str, str]]:
    """For each container that has any, the node's resource that meets each request."""
    found = {name: _sources(container) for _, name, container in _containers(_document(annotation))}
    return {name: sources for name, sources in found.items() if sources}


def bookings(annotation: str) -> Iterator[tuple[bool, list[tuple[str, int]]]]:
    """For each container: whether it ends before the main ones start, and what it takes from which resource."""
    for section, _, container in _containers(_document(annotation)):
        amounts = _object(container.get("requests")) | _object(container.get("devrequests"))
        taken = ((source, amounts.get(request)) for request, source in _sources(container).items())
        is_init = section == INIT and container.get(CONCURRENT) is not True
        yield is_init, [(source, amount) for source, amount in taken if type(amount) is int and amount > 0]


def _document(text: str) -> Json:
    try:
        return folded(_object(msgspec.json.decode(text)))
    except (ValueError, RecursionError):
        return {}


def _containers(document: Json) -> Iterator[tuple[str, str, Json]]:
    """Each container with its section and name. Editing it edits the document."""
    for section in (RUNNING, INIT):
        entries = _object(document.get(section))
        for name, entry in entries.items():
            entries[name] = folded(_object(entry))
            yield section, name, entries[name]


def _sources(container: Json) -> dict[str, str]:
    pairs = _object(container.get("allocatefrom")).items()
    return {request: source for request, source in pairs if request.startswith(PREFIX) and isinstance(source, str)}


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
