"""Turns the mappings that `scale_up` takes as templates into messages. Karpenter's manifests may be among them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from moorage._errors import InvalidArgument
from moorage._manifests import read_manifests, to_message
from moorage.v1.scale_up_pb2 import NodeTemplate

_SIZE_FIELDS = ("capacity", "allocatable", "labels")
_PROTO_FIELDS = NodeTemplate.DESCRIPTOR.fields_by_name
_FIELDS = (*NodeTemplate.DESCRIPTOR.fields_by_camelcase_name, *_SIZE_FIELDS)
_DEFAULT_PODS = {"pods": "110"}


def is_karpenter_manifest(given: object) -> bool:
    kind = str(given.get("kind")) if isinstance(given, Mapping) else ""
    return kind in ("NodePool", "NodeOverlay", "Provisioner") or kind.endswith("NodeClass")


def node_template(given: object, field: str) -> NodeTemplate:
    """Converts a mapping into a NodeTemplate message. `field` is what an error calls the template."""
    if isinstance(given, NodeTemplate):
        return given
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{field}: a {type(given).__name__} is not a template; give its fields, such as `copy`")
    if str(given.get("apiVersion")).startswith("karpenter.sh/"):
        raise InvalidArgument(f"{field}: kind: {given.get('kind') or ''!r:.80} is not read; write `kind: NodePool`")
    if "kind" in given:
        raise InvalidArgument(f"{field}: it is a manifest, not a template; put a Node and its slices under `manifests`")
    if unknown := [str(name) for name in given if name not in _FIELDS and name not in _PROTO_FIELDS]:
        close = difflib.get_close_matches(unknown[0][:80], _FIELDS, n=1)
        fix = f"did you mean `{close[0]}`?" if close else f"use {', '.join(_FIELDS)}"
        raise InvalidArgument(f"{field}: a template has no field {unknown[0]!r:.80}; {fix}")
    fields = dict(given)
    manifests = read_manifests(fields.pop("manifests", None) or ())
    size = {name: value for name in _SIZE_FIELDS if (value := fields.pop(name, None)) is not None}
    if size:
        if manifests or fields.get("copy"):
            raise InvalidArgument(f"{field}: `{next(iter(size))}` does not go with `copy` or `manifests`; keep one")
        manifests = read_manifests(_node_of_size(fields.pop("name", None), size, field))
    try:
        template = json_format.ParseDict(fields, NodeTemplate())
    except (json_format.ParseError, TypeError, OverflowError) as error:
        raise InvalidArgument(f"{field}: {' '.join(str(error).split())[:400]}") from error
    template.manifests.extend(map(to_message, manifests))
    return template


def _node_of_size(instance_type: object, size: Mapping[str, Any], field: str) -> dict[str, Any]:
    if not isinstance(instance_type, str) or not instance_type:
        raise InvalidArgument(f"{field}: name: is missing or not text; give the instance type, such as m7i.large")
    for name, value in size.items():
        if not isinstance(value, Mapping):
            raise InvalidArgument(f"{field}: {name}: a {type(value).__name__} is not a mapping; write `key: value`")
    capacity = {**_DEFAULT_PODS, **size.get("allocatable", {}), **size.get("capacity", {})}
    if missing := [name for name in ("cpu", "memory") if name not in capacity]:
        raise InvalidArgument(f"{field}: capacity: has no {missing[0]}; give at least cpu and memory")
    metadata = {
        "name": re.sub(r"[^a-z0-9]+", "-", instance_type.lower()).strip("-"),
        "labels": {"node.kubernetes.io/instance-type": instance_type, **size.get("labels", {})},
    }
    status = {"capacity": capacity, "allocatable": {**capacity, **size.get("allocatable", {})}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
