"""The base classes of all Kubernetes objects in Moorage, and their metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

Json = dict[str, Any]
Labels = Mapping[str, str]


class Value(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """An immutable struct, which can be shared without copying. It is hashable unless it holds a mapping."""


class OwnerRef(Value, frozen=True):
    """An entry of metadata.ownerReferences."""

    api_version: str
    kind: str
    name: str
    uid: str = ""
    controller: bool = False


class Meta(Value, frozen=True):
    """The parts of an object's metadata that Moorage uses."""

    name: str
    namespace: str
    """Empty for a cluster-scoped object."""
    key: str
    """The object's "namespace/name", or only its name if it is cluster-scoped."""
    labels: Labels
    annotations: Mapping[str, str]
    uid: str = ""
    resource_version: int | None = None
    """None if it is absent or is not a number."""
    owners: tuple[OwnerRef, ...] = ()
    deleting: bool = False
    """Whether the deletionTimestamp is set."""
    created: str = ""
    """The creationTimestamp, in RFC 3339. Empty if the object has not been through an API server."""

    @property
    def controller(self) -> OwnerRef | None:
        return next((owner for owner in self.owners if owner.controller), None)


class KubeObject(Value, frozen=True):
    """A Kubernetes object. Each subclass has typed fields for the parts of one kind that affect scheduling."""

    kind: ClassVar[str]

    meta: Meta
    packed: bytes
    """The manifest as msgpack, without fields that may hold secrets.

    This is what gets stored, and reading it again gives an equal object.
    """

    def document(self) -> Json:
        """The stored manifest, as a new dict that the caller may change."""
        document: Json = msgspec.msgpack.decode(self.packed)
        return document


def object_key(namespace: str, name: str) -> str:
    """The key of an object. It is unique within a kind, because neither part may contain a slash."""
    return f"{namespace}/{name}" if namespace else name


def same_uid(one: str, other: str) -> bool:
    """Whether two UIDs may belong to the same object. Hand-written manifests have none, so an empty UID matches any."""
    return one == other or not one or not other
