"""What all objects share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

Json = dict[str, Any]
Labels = Mapping[str, str]


class Value(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """Immutable, so replicas, forks and caches share it freely. Hashable unless it holds a mapping."""


class OwnerRef(Value, frozen=True):
    api_version: str
    kind: str
    name: str
    uid: str = ""
    controller: bool = False


class Meta(Value, frozen=True):
    name: str
    namespace: str
    """Empty for a cluster-scoped object."""
    key: str
    """See `object_key`."""
    labels: Labels
    annotations: Mapping[str, str]
    uid: str = ""
    resource_version: int | None = None
    owners: tuple[OwnerRef, ...] = ()
    deleting: bool = False
    created: str = ""
    """The creationTimestamp, in RFC 3339."""


class KubeObject(Value, frozen=True):
    kind: ClassVar[str]

    meta: Meta
    packed: bytes
    """The scrubbed manifest as msgpack. It is what gets stored, and reading it again gives an equal object."""

    def document(self) -> Json:
        """A fresh copy of the scrubbed manifest."""
        document: Json = msgspec.msgpack.decode(self.packed)
        return document


def object_key(namespace: str, name: str) -> str:
    """Unique within a kind, because neither part may hold a slash."""
    return f"{namespace}/{name}" if namespace else name


def same_uid(one: str, other: str) -> bool:
    """Objects of one name are told apart by UID only where both sides have one."""
    return one == other or not one or not other
