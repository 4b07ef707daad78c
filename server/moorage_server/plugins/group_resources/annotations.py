"""Parses and validates the KubeDevice/DeviceInfo annotation of nodes and pods.

The annotation is JSON. On a node it lists group resources (devices arranged in a hierarchy), and on a pod it lists what
each container requests of them. Results are cached by the annotation's text, which many objects have in common.

Each resource has a scorer, which says how a request is compared with it: LEFTOVER for an amount that is used up, and
ENUM for a bitmask. A container's `allocatefrom` maps its requests to the node resources that meet them.
"""

from __future__ import annotations

from functools import lru_cache

import msgspec

from moorage_server.model.base import Json
from moorage_server.model.errors import InvalidInput, quote
from moorage_server.model.label_names import INT64_MAX, INT64_MIN
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.plugins.group_resources.names import split_resource_name
from moorage_server.plugins.group_resources.values import (
    PREFIX,
    GroupContainer,
    GroupRequest,
    NodeGroups,
    OfferedResource,
    PodGroups,
    Scorer,
)

ANNOTATION = "KubeDevice/DeviceInfo"
OLD_NODE_ANNOTATION = "node.alpha/DeviceInformation"
OLD_POD_ANNOTATION = "pod.alpha/DeviceInformation"

RUNNING, INIT = "runningcontainer", "initcontainer"
CONCURRENT = "concurrent"
"""A field that Moorage adds to an init container that runs alongside the main ones. KubeDevice ignores it."""

MAX_ANNOTATION_LENGTH = 256 * 1024
MAX_NAME_LENGTH = 253
MAX_NESTING = 8
MAX_RESOURCES = 4096
MAX_REQUESTS = 1024

_FIELDS = frozenset(
    {RUNNING, INIT, "allocatable", "allocatefrom", "devrequests", "nodename", "requests", "scorer", "used"}
)


def node_groups(node: Node) -> NodeGroups | None:
    """The node's group resources, or None if it has none. Raises InvalidInput."""
    annotations = node.meta.annotations
    key = ANNOTATION if annotations.get(ANNOTATION) else OLD_NODE_ANNOTATION
    text = annotations.get(key)
    if not text:
        return None
    try:
        return _read_node(text)
    except InvalidInput as error:
        raise _with_location(error, key, f"Node {node.meta.key}") from None


def pod_annotation(pod: Pod) -> str:
    """The text of the pod's annotation, under the current or the old key. Empty if it has neither."""
    return pod.meta.annotations.get(ANNOTATION) or pod.meta.annotations.get(OLD_POD_ANNOTATION, "")


def pod_groups(pod: Pod, annotation: str | None = None) -> PodGroups | None:
    """The pod's group requests, or None if it has none. Raises InvalidInput.

    If `annotation` is given, it is read in place of the pod's own. Pass the result of `without_assignment` to find out
    where a pod that is already placed could move.
    """
    text = pod_annotation(pod) if annotation is None else annotation
    if not text:
        return None
    try:
        groups = _read_pod(text, frozenset())
    except InvalidInput as error:
        key = ANNOTATION if pod.meta.annotations.get(ANNOTATION) else OLD_POD_ANNOTATION
        raise _with_location(error, key, f"Pod {pod.meta.key}") from None
    if groups is None or not groups.init:
        return groups
    # Which init containers count as running depends on the first result, so the annotation is read again.
    return _read_pod(text, _concurrent_init_containers(pod, groups))


def with_lowercase_fields(document: Json) -> Json:
    """A copy with KubeDevice's field names in lower case, because Go's JSON decoder accepts them in any case."""
    return {key.lower() if key.lower() in _FIELDS else key: value for key, value in document.items()}


def _concurrent_init_containers(pod: Pod, groups: PodGroups) -> frozenset[str]:
    """The init containers with requests that must be counted as running: the first such sidecar, and all after it.

    A sidecar never stops, so neither the main containers nor later init containers can reuse its resources.
    """
    with_requests = {container.name for container in groups.init}
    specs = [spec for spec in pod.document()["spec"].get("initContainers") or () if spec.get("name") in with_requests]
    first = next((index for index, spec in enumerate(specs) if spec.get("restartPolicy") == "Always"), len(specs))
    return frozenset(spec["name"] for spec in specs[first:])


def _with_location(error: InvalidInput, key: str, subject: str) -> InvalidInput:
    """The same error, with the object and the annotation's key added."""
    return InvalidInput(f"metadata.annotations[{key}]{error.field}", error.problem, error.fix, subject)


@lru_cache(maxsize=8192)
def _read_node(text: str) -> NodeGroups | None:
    document = _decode(text)
    allocatable, used, scorers = (_group_entries(document, key, "") for key in ("allocatable", "used", "scorer"))
    _refuse_more_than(MAX_RESOURCES, len(allocatable), ".allocatable")
    resources = []
    for name in sorted(allocatable):
        scorer = _scorer(scorers, name, ".scorer") or Scorer.default_for(name)
        is_mask = scorer is Scorer.ENUM
        amount = _amount(allocatable, name, ".allocatable", is_mask)
        used_amount = _amount(used, name, ".used", is_mask) if name in used else 0
        resources.append(OfferedResource(name, amount, scorer, 0 if is_mask else used_amount))
    return _intern(NodeGroups(tuple(resources))) if resources else None


@lru_cache(maxsize=1024)
def _intern(groups: NodeGroups) -> NodeGroups:
    """Return the same object for equal values, which saves memory and makes comparing identical nodes fast."""
    return groups


@lru_cache(maxsize=1024)
def _read_pod(text: str, concurrent: frozenset[str]) -> PodGroups | None:
    """`concurrent` names the init containers that count as running containers."""
    document = _decode(text)
    running, init = _containers(document, RUNNING), _containers(document, INIT)
    init = [container for container in init if container.requests]
    if duplicates := {container.name for container in running} & {container.name for container in init}:
        raise InvalidInput(
            f".{INIT}[{quote(min(duplicates))}]", "is a running container too", "list each container once"
        )
    requests = sum(len(container.requests) for container in running + init)
    _refuse_more_than(MAX_REQUESTS, requests, "")
    if not requests:
        return None
    running += [container for container in init if container.name in concurrent]
    return PodGroups(
        tuple(sorted(running, key=lambda container: container.name)),
        tuple(container for container in init if container.name not in concurrent),
    )


def _containers(document: Json, section: str) -> list[GroupContainer]:
    entries = _object(document.get(section), f".{section}")
    return [_container(name, entries[name], f".{section}[{quote(name)}]") for name in sorted(entries)]


def _container(name: str, entry: object, path: str) -> GroupContainer:
    fields = with_lowercase_fields(_object(entry, path))
    amounts, scorers = _group_entries(fields, "requests", path), _group_entries(fields, "scorer", path)
    requests = []
    for request in sorted(amounts):
        scorer = _scorer(scorers, request, f"{path}.scorer")
        is_mask = (scorer or Scorer.default_for(request)) is Scorer.ENUM
        requests.append(GroupRequest(request, _amount(amounts, request, f"{path}.requests", is_mask), scorer))
    preset = _object(fields.get("allocatefrom"), f"{path}.allocatefrom")
    for request, source in preset.items():
        if not isinstance(source, str):
            problem = f"{quote(source)} is not a name"
            raise InvalidInput(f"{path}.allocatefrom[{quote(request)}]", problem, "name one of the node's resources")
    sources = tuple((request, preset[request]) for request in sorted(amounts) if request in preset)
    return GroupContainer(name, tuple(requests), sources if preset else None)


def _decode(text: str) -> Json:
    if len(text) > MAX_ANNOTATION_LENGTH:
        raise InvalidInput("", f"has {len(text):,} characters", f"keep it to {MAX_ANNOTATION_LENGTH:,}")
    try:
        document = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput("", f"{quote(text)} cannot be read ({error})", "write it as one JSON object") from None
    return with_lowercase_fields(_object(document, ""))


def _object(value: object, path: str) -> Json:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InvalidInput(path, f"{quote(value)} is not an object", "write it as a JSON object")
    return value


def _group_entries(parent: Json, key: str, path: str) -> Json:
    """The entries of one JSON field whose names are group resources. `path` locates `parent` in error messages."""
    path = f"{path}.{key}"
    entries = {name: value for name, value in _object(parent.get(key), path).items() if name.startswith(PREFIX)}
    for name in entries:
        if len(name) > MAX_NAME_LENGTH:
            problem = f"the name has {len(name):,} characters"
            raise InvalidInput(f"{path}[{quote(name)}]", problem, f"keep it to {MAX_NAME_LENGTH}")
        if (depth := len(split_resource_name(name)[0])) > MAX_NESTING:
            problem = f"groups nest {depth} deep"
            raise InvalidInput(f"{path}[{quote(name)}]", problem, f"nest them at most {MAX_NESTING} deep")
    return entries


def _amount(entries: Json, name: str, path: str, is_mask: bool) -> int:
    """Read an amount or a bitmask. Only a bitmask may be negative, which means that its highest bit is set."""
    value, minimum = entries[name], INT64_MIN if is_mask else 0
    if type(value) is not int or not minimum <= value <= INT64_MAX:
        fix = "use a 64-bit integer" + ("" if is_mask else " that is not negative")
        raise InvalidInput(f"{path}[{quote(name)}]", f"{quote(value)} is not an amount", fix)
    return value


def _scorer(entries: Json, name: str, path: str) -> Scorer | None:
    if name not in entries:
        return None
    code = entries[name]
    if type(code) is not int or not 0 <= code <= 2:
        fix = "use 0 (chosen by name), 1 (leftover) or 2 (enum)"
        raise InvalidInput(f"{path}[{quote(name)}]", f"{quote(code)} is not a scorer", fix)
    return Scorer(code) if code else Scorer.default_for(name)


def _refuse_more_than(limit: int, count: int, path: str) -> None:
    if count > limit:
        raise InvalidInput(path, f"names {count:,} group resources", f"name at most {limit:,}")
