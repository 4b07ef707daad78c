"""A cache that speeds up loading stored pods, which mostly differ from others of their workload only in name and node.

Each pod is decoded just far enough to build a cache key from everything else that affects how it is read. On a hit, the
cached Pod is copied with this pod's metadata, node and start time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from moorage_server.manifests.fields import pack
from moorage_server.manifests.metadata import resource_version
from moorage_server.manifests.node_features import are_plain_mounts, is_plain_volume
from moorage_server.manifests.storage import RELEVANT_IN_POD
from moorage_server.manifests.stored.fields import MAX_KEY_BYTES, NULL
from moorage_server.model.base import KubeObject, Meta
from moorage_server.model.caching import BoundedCache
from moorage_server.model.pods import Pod


class _PodMetadata(Struct, gc=False, rename="camel"):
    name: str
    namespace: str
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    labels: Raw = NULL
    annotations: dict[str, str] | None = None
    owner_references: Raw = NULL


class _PodCondition(Struct, gc=False, omit_defaults=True):
    type: str = ""
    reason: str = ""


class _Running(Struct, gc=False):
    """Has no fields, because the time at which a container started differs for each pod."""


class _ContainerState(Struct, gc=False):
    running: _Running | None = None


class _ContainerStatus(Struct, gc=False, rename="camel"):
    name: Raw = NULL
    state: _ContainerState | None = None
    resources: Raw = NULL
    allocated_resources: Raw = NULL


class PodStatusFields(Struct, gc=False, rename="camel", omit_defaults=True):
    """Must list every status field that `read_pod` uses, or different pods would share a key. A test checks this."""

    start_time: str | None = None
    """Differs for each pod, so it is taken out before the key is built."""
    phase: Raw = NULL
    nominated_node_name: Raw = NULL
    conditions: tuple[_PodCondition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] | None = None
    init_container_statuses: tuple[_ContainerStatus, ...] | None = None
    resources: Raw = NULL
    allocated_resources: Raw = NULL
    extra_node_allocatable_resources: Raw = NULL
    node_allocatable_resource_claim_statuses: Raw = NULL
    resource_claim_statuses: Raw = NULL
    extended_resource_claim_status: Raw = NULL


class _PartlyDecodedPod(Struct, gc=False):
    kind: Literal["Pod"]
    metadata: _PodMetadata
    spec: dict[str, Raw]
    status: PodStatusFields | None = None


_decode_pod = msgspec.msgpack.Decoder(_PartlyDecodedPod).decode
_decode_text = msgspec.msgpack.Decoder(str).decode
_decode_mappings = msgspec.msgpack.Decoder(list[dict[str, Raw]]).decode
_decode_mounts = msgspec.msgpack.Decoder(list[dict[str, Raw]] | None).decode
_pods_by_common_fields: BoundedCache[bytes, Pod] = BoundedCache(16384)


def unpack_pod(packed: bytes, read_uncached: Callable[[bytes], KubeObject]) -> KubeObject:
    """Rebuild a stored pod, calling `read_uncached` on a cache miss and for anything that cannot be cached."""
    try:
        stored = _decode_pod(packed)
        metadata, spec = stored.metadata, stored.spec
        node = _decode_text(spec.pop("nodeName")) if "nodeName" in spec else ""
        spec.pop("hostname", None)
        shared = _without_token_volumes(spec) if "volumes" in spec else spec
    except msgspec.DecodeError:
        return read_uncached(packed)
    if shared is None:
        return read_uncached(packed)
    start_time = ""
    if stored.status:
        start_time, stored.status.start_time = stored.status.start_time or "", None
    # Reading a pod depends on whether it has been through an API server and is on a node, but not on when or which.
    from_api_server, bound = bool(metadata.creation_timestamp), bool(node)
    key = pack(
        (metadata.namespace, metadata.labels, metadata.owner_references, from_api_server, bound, shared, stored.status)
    )
    if (cached := _pods_by_common_fields.get(key)) is None:
        pod = read_uncached(packed)
        if isinstance(pod, Pod) and len(key) <= MAX_KEY_BYTES:
            _pods_by_common_fields.remember(key, pod)
        return pod
    cached_meta, annotations = cached.meta, metadata.annotations or {}
    meta = Meta(
        name=metadata.name,
        namespace=cached_meta.namespace,
        key=f"{cached_meta.namespace}/{metadata.name}",
        labels=cached_meta.labels,
        # Sharing one mapping among equal annotations saves memory.
        annotations=cached_meta.annotations if annotations == cached_meta.annotations else annotations,
        uid=metadata.uid,
        resource_version=resource_version(metadata.resource_version),
        owners=cached_meta.owners,
        deleting=bool(metadata.deletion_timestamp),
        created=metadata.creation_timestamp,
    )
    return replace(cached, meta=meta, packed=packed, node=node, start_time=start_time)


def _without_token_volumes(spec: dict[str, Raw]) -> dict[str, object] | None:
    """The spec without its volumes and ordinary volumeMounts, or None if a volume affects placement.

    They would defeat the cache, because each pod's service account token volume has a random name.
    """
    for volume in _decode_mappings(spec.pop("volumes")):
        if not (RELEVANT_IN_POD.isdisjoint(volume) and is_plain_volume(volume)):
            return None
    shared: dict[str, object] = dict(spec)
    for key in spec.keys() & {"containers", "initContainers"}:
        shared[key] = containers = _decode_mappings(spec[key])
        for container in containers:
            if "volumeMounts" in container and are_plain_mounts(_decode_mounts(container["volumeMounts"])):
                del container["volumeMounts"]
    return shared
