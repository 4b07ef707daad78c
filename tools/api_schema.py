"""Reads the kinds and fields of a Kubernetes release from its OpenAPI v2 or v3 files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LIST, MAP = "[]", "[*]"
"""The steps of a path that lead to an entry of a list, and to a value of a map such as a device's attributes."""

ABSENT = object()
"""As the value of a field, this removes the field."""

FieldPath = tuple[str, ...]
_SCALARS = {"string": "1", "integer": 1, "number": 1, "boolean": True}
"""The text "1" is valid both as a name and as a quantity."""
_MAP_KEY = "cpu"
"""This is valid both as a resource name and as a label key."""


@dataclass(frozen=True)
class Schema:
    """The schema of one value. `definition` is the short name of its type, such as PodSpec, if it has one."""

    body: dict[str, Any]
    definitions: dict[str, Any]
    ancestors: tuple[str, ...] = ()
    definition: str = ""

    @property
    def description(self) -> str:
        return str(self.body.get("description", ""))

    def children(self) -> dict[str, Schema]:
        """The schemas one step down, by field name, LIST or MAP."""
        bodies = self.body.get("properties", {})
        if "items" in self.body:
            bodies = {LIST: self.body["items"]}
        elif isinstance(self.body.get("additionalProperties"), dict):
            bodies = {MAP: self.body["additionalProperties"]}
        return {step: self._child(body) for step, body in bodies.items()}

    def walk(self, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Schema]]:
        """Everything below this value, each parent before its children."""
        for step, child in self.children().items():
            yield (*path, step), child
            yield from child.walk((*path, step))

    def sample(self) -> Any:
        """A value of this type, with every field set at every depth."""
        kind = self.body.get("type", "string")
        if kind in _SCALARS:
            return self.body.get("enum", [_SCALARS[kind]])[0]
        value = None
        for step, child in self.children().items():
            value = with_value(value, (step,), child.sample())
        return value or {}

    def _child(self, body: dict[str, Any]) -> Schema:
        # OpenAPI v3 wraps a reference in allOf.
        name = body.get("allOf", [body])[0].get("$ref", "").rpartition("/")[2]
        if not name:
            return Schema(body, self.definitions, self.ancestors)
        # A type that contains itself is followed only once.
        target = {"type": "object"} if name in self.ancestors else self.definitions[name]
        return Schema(target | body, self.definitions, (*self.ancestors, name), name.rpartition(".")[2])


def with_value(parent: Any, path: FieldPath, value: Any) -> Any:
    """A copy of `parent` that has `value` at `path`. Missing parents are created, and a list has one entry."""
    if not path:
        return value
    if path[0] == LIST:
        return [with_value(parent[0] if parent else None, path[1:], value)]
    key, parent = _MAP_KEY if path[0] == MAP else path[0], parent or {}
    changed = {**parent, key: with_value(parent.get(key), path[1:], value)}
    return {name: part for name, part in changed.items() if part is not ABSENT}


def read_kinds(files: Iterable[Path]) -> dict[tuple[str, str], Schema]:
    """The schema of each kind, by kind and apiVersion. Raises ValueError if a file cannot be read or has no kinds."""
    kinds = {}
    for file in files:
        try:
            found = _kinds_in(json.loads(file.read_bytes()))
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {file} as JSON: {error}") from error
        if not found:
            raise ValueError(f"{file} defines no Kubernetes kinds; give the output of: kubectl get --raw /openapi/v2")
        kinds.update(found)
    return kinds


def _kinds_in(document: Any) -> dict[tuple[str, str], Schema]:
    if not isinstance(document, dict):
        return {}
    definitions = document.get("definitions") or document.get("components", {}).get("schemas", {})
    return {
        (each["kind"], f"{each['group']}/{each['version']}".lstrip("/")): Schema(body, definitions, (name,))
        for name, body in definitions.items()
        for each in body.get("x-kubernetes-group-version-kind", ())
    }
