"""Finds which objects a user means, on the command line or in a file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import click
import ryaml

from moorage._batches import json_values
from moorage._errors import InvalidArgument
from moorage._manifests import Source
from moorage.v1.common_pb2 import ObjectRef
from moorage_cli.options import Parsed

# Each kind that a worker stores, with its API group.
KINDS = {
    "Node": "",
    "Pod": "",
    "Namespace": "",
    "PersistentVolume": "",
    "PersistentVolumeClaim": "",
    "DaemonSet": "apps",
    "RuntimeClass": "node.k8s.io",
    "PodDisruptionBudget": "policy",
    **dict.fromkeys(("PriorityClass", "PodGroup"), "scheduling.k8s.io"),
    **dict.fromkeys(
        ("DeviceClass", "DeviceTaintRule", "ResourceSlice", "ResourceClaim", "ResourceClaimTemplate"), "resource.k8s.io"
    ),
    **dict.fromkeys(
        ("StorageClass", "CSINode", "CSIDriver", "CSIStorageCapacity", "VolumeAttachment"), "storage.k8s.io"
    ),
}
_SPELLINGS = {
    **{kind.lower() + ending: kind for kind in KINDS for ending in ("", "es" if kind.endswith("s") else "s")},
    "csistoragecapacities": "CSIStorageCapacity",
    "no": "Node",
    "po": "Pod",
    "ns": "Namespace",
    "pv": "PersistentVolume",
    "pvc": "PersistentVolumeClaim",
    "ds": "DaemonSet",
    "pdb": "PodDisruptionBudget",
    "pc": "PriorityClass",
    "sc": "StorageClass",
}
# The YAML parser takes time in the square of the depth.
_DEEPEST_BRACKETS = 2000

KIND = Parsed("kind", lambda text: _SPELLINGS.get(text.lower()), f"one of {', '.join(KINDS)}")


def split_name(name: str, namespace: str | None) -> tuple[str, str]:
    space, _, own = name.rpartition("/")
    if not own or "/" in space:
        raise click.UsageError(f"{name!r} is not valid; write NAMESPACE/NAME, or NAME alone.")
    if space and namespace and space != namespace:
        raise click.UsageError(f"{name!r} and --namespace name different namespaces.")
    return space or namespace or "", own


def objects_in(source: Source, namespace: str) -> Iterator[ObjectRef]:
    """The objects of a file, of the kinds that a worker stores."""
    waiting: list[tuple[Any, dict[str, Any]]] = [(documents_in(source), {})]
    # Aliases can make a small file hold a list a billion times.
    seen: set[int] = set()
    while waiting:
        value, implied = waiting.pop()
        if isinstance(value, list):
            if id(value) not in seen:
                seen.add(id(value))
                waiting += [(each, implied) for each in reversed(value) if each not in (None, {})]
            continue
        document = implied | value if isinstance(value, dict) else {}
        kind, version = document.get("kind"), document.get("apiVersion")
        if not isinstance(kind, str):
            raise InvalidArgument(f"{source.name}: a document has no kind; give Kubernetes objects")
        if kind.endswith("List") and "items" in document:
            header = {"kind": kind.removesuffix("List"), "apiVersion": version}
            waiting.append((document["items"] or [], header if header["kind"] else {}))
        elif KINDS.get(kind) == str(version).rpartition("/")[0]:
            yield _named(source, kind, document.get("metadata"), namespace)


def _named(source: Source, kind: str, metadata: object, namespace: str) -> ObjectRef:
    given = metadata if isinstance(metadata, dict) else {}
    name, space = given.get("name"), given.get("namespace") or namespace
    if not (name and isinstance(name, str) and isinstance(space, str) and (name + space).isprintable()):
        raise InvalidArgument(f"{source.name}: a {kind} has no metadata.name, or its name or namespace is not text")
    return ObjectRef(kind=kind, namespace=space, name=name)


def documents_in(source: Source) -> list[Any]:
    text = str(source)
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", source))
    try:
        if max(accumulate(steps, lambda depth, step: max(depth + step, 0)), default=0) > _DEEPEST_BRACKETS:
            raise RecursionError("it nests too deeply")
        return [json.loads(value) for value in json_values(text)] or list(ryaml.loads_all(text))
    except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        problem = " ".join(str(error).split())[:200]
        raise InvalidArgument(f"{source.name}: the text is neither JSON nor YAML: {problem}") from error
