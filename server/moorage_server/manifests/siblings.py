"""A short cut for loading stored pods, most of which differ from a sibling only in their names and nodes.

A pod is decoded only as far as it takes to find a sibling that was read in full. `_Status` must list every part of a
status that the reader of pods looks at, and a test holds the two together.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from moorage_server.manifests.fields import pack
from moorage_server.manifests.metadata import resource_version
from moorage_server.manifests.storage import IRRELEVANT_IN_POD
from moorage_server.model.base import KubeObject, Meta
from moorage_server.model.caching import BoundedCache
from moorage_server.model.pods import Pod

_NIL = Raw(pack(None))
_LARGEST_KEY = 16384


class _Metadata(Struct, gc=False, rename="camel"):
    name: str
    namespace: str
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    labels: Raw = _NIL
    annotations: dict[str, str] | None = None
    owner_references: Raw = _NIL


class _Condition(Struct, gc=False, omit_defaults=True):
    type: str = ""
    reason: str = ""


class _ContainerStatus(Struct, gc=False, rename="camel"):
    name: Raw = _NIL
    resources: Raw = _NIL
    allocated_resources: Raw = _NIL


class _Status(Struct, gc=False, rename="camel", omit_defaults=True):
    phase: Raw = _NIL
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] | None = None
    init_container_statuses: tuple[_ContainerStatus, ...] | None = None
    resources: Raw = _NIL
    allocated_resources: Raw = _NIL
    node_allocatable_resource_claim_statuses: Raw = _NIL
    resource_claim_statuses: Raw = _NIL
    extended_resource_claim_status: Raw = _NIL


class _Pod(Struct, gc=False):
    kind: Literal["Pod"]
    metadata: _Metadata
    spec: dict[str, Raw]
    status: _Status | None = None


_decode_pod = msgspec.msgpack.Decoder(_Pod).decode
_decode_text = msgspec.msgpack.Decoder(str).decode
_decode_mappings = msgspec.msgpack.Decoder(list[dict[str, Raw]]).decode
_siblings: BoundedCache[bytes, Pod] = BoundedCache(16384)


def unpack_pod(packed: bytes, in_full: Callable[[bytes], KubeObject]) -> KubeObject:
    try:
        stored = _decode_pod(packed)
        own, spec = stored.metadata, stored.spec
        node = _decode_text(spec.pop("nodeName")) if "nodeName" in spec else ""
        spec.pop("hostname", None)
        shared = _without_token_volumes(spec) if "volumes" in spec else spec
    except msgspec.DecodeError:
        return in_full(packed)
    if shared is None:
        return in_full(packed)
    key = pack(
        (own.namespace, own.labels, own.owner_references, not own.creation_timestamp, not node, shared, stored.status)
    )
    if (sibling := _siblings.get(key)) is None:
        pod = in_full(packed)
        if isinstance(pod, Pod) and len(key) <= _LARGEST_KEY:
            _siblings.remember(key, pod)
        return pod
    like, annotations = sibling.meta, own.annotations or {}
    meta = Meta(
        own.name,
        like.namespace,
        f"{like.namespace}/{own.name}",
        like.labels,
        like.annotations if annotations == like.annotations else annotations,
        own.uid,
        resource_version(own.resource_version),
        like.owners,
        bool(own.deletion_timestamp),
        own.creation_timestamp,
    )
    return replace(sibling, meta=meta, packed=packed, node=node)


def _without_token_volumes(spec: dict[str, Raw]) -> dict[str, object] | None:
    """Each pod's token volume has a random name. None if the pod has a volume that matters to placement."""
    if not all(volume.keys() <= IRRELEVANT_IN_POD for volume in _decode_mappings(spec.pop("volumes"))):
        return None
    shared: dict[str, object] = dict(spec)
    for key in spec.keys() & {"containers", "initContainers"}:
        shared[key] = containers = _decode_mappings(spec[key])
        for container in containers:
            container.pop("volumeMounts", None)
    return shared
