"""A cache that speeds up loading stored Nodes, of which those in one node pool differ only in their metadata.

Most of a Node, such as its images and addresses, is skipped. The fields that are read are the cache key, and on a hit
the cached Node is copied with this one's metadata.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from moorage_server.manifests.fields import pack
from moorage_server.manifests.stored.fields import MAX_KEY_BYTES, NULL, ClusterScopedMetadata, Part
from moorage_server.model.base import KubeObject
from moorage_server.model.caching import BoundedCache


class _Spec(Part):
    taints: Raw = NULL
    unschedulable: Raw = NULL


class _Condition(Part):
    type: Raw = NULL
    status: Raw = NULL


class _NodeInfo(Part):
    kubelet_version: Raw = NULL


class _Status(Part):
    capacity: Raw = NULL
    allocatable: Raw = NULL
    conditions: tuple[_Condition, ...] = ()
    node_info: _NodeInfo | None = None
    declared_features: Raw = NULL


class _PartlyDecodedNode(Part):
    """Must list every field that `read_node` uses, or different nodes would share a key."""

    kind: Literal["Node"]
    metadata: ClusterScopedMetadata
    spec: _Spec | None = None
    status: _Status | None = None


_decode_node = msgspec.msgpack.Decoder(_PartlyDecodedNode).decode
_nodes_by_common_fields: BoundedCache[bytes, KubeObject] = BoundedCache(1024)


def unpack_node(packed: bytes, read_uncached: Callable[[bytes], KubeObject]) -> KubeObject:
    """Rebuild a stored Node, calling `read_uncached` on a cache miss and for anything that cannot be cached."""
    try:
        stored = _decode_node(packed)
    except msgspec.DecodeError:
        return read_uncached(packed)
    key = pack((stored.spec, stored.status))
    if (cached := _nodes_by_common_fields.get(key)) is not None:
        return replace(cached, meta=stored.metadata.to_meta(), packed=packed)
    node = read_uncached(packed)
    return _nodes_by_common_fields.remember(key, node) if len(key) <= MAX_KEY_BYTES else node
