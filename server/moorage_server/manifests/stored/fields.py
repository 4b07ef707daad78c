"""What the shortcuts' structs have in common. A field of type `Raw` stays as undecoded bytes."""

from __future__ import annotations

from msgspec import Raw, Struct

from moorage_server.manifests.fields import pack
from moorage_server.manifests.metadata import resource_version
from moorage_server.model.base import Labels, Meta, OwnerRef

NULL = Raw(pack(None))
"""The default of a `Raw` field."""
MAX_KEY_BYTES = 16384
"""An object with a longer cache key is not cached."""

_EMPTY: Labels = {}


class Part(Struct, gc=False, rename="camel", omit_defaults=True):
    """Some fields of a manifest. The decoder skips the others, and encoding it again gives a cache key."""


class _Owner(Part):
    kind: str
    name: str
    api_version: str = ""
    uid: str = ""
    controller: bool = False


class ClusterScopedMetadata(Part):
    name: str
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    uid: str = ""
    resource_version: str = ""
    owner_references: tuple[_Owner, ...] = ()
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None

    def to_meta(self) -> Meta:
        owners = [OwnerRef(o.api_version, o.kind, o.name, o.uid, o.controller) for o in self.owner_references]
        return Meta(
            self.name,
            "",
            self.name,
            self.labels or _EMPTY,
            self.annotations or _EMPTY,
            self.uid,
            resource_version(self.resource_version),
            tuple(owners),
            bool(self.deletion_timestamp),
            self.creation_timestamp or "",
        )
