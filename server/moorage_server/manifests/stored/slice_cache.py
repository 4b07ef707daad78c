"""A cache that speeds up loading stored ResourceSlices.

Nodes with the same hardware publish slices that differ only in their metadata, node and pool, and in string attributes
such as UUIDs. Everything else is the cache key, and on a hit the cached slice is copied with those parts replaced.

The structs refuse unknown fields, and a slice that has any is read in full.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from moorage_server.manifests.fields import pack
from moorage_server.manifests.stored.fields import MAX_KEY_BYTES, NULL, ClusterScopedMetadata, Part
from moorage_server.model.base import KubeObject
from moorage_server.model.caching import BoundedCache
from moorage_server.model.slices import Attribute, Device, NodeAvailability, ResourceSlice

_MAX_KEY_BYTES = 8 * MAX_KEY_BYTES
"""A slice may have 128 devices, but a cluster has few kinds of slices."""


class _Part(Part, forbid_unknown_fields=True):
    """A part of the slice whose every field is listed."""


class _Attribute(_Part):
    string: str | None = None
    int: Raw = NULL
    bool: Raw = NULL
    version: Raw = NULL


class _Device(_Part):
    name: Raw
    attributes: dict[str, _Attribute] = msgspec.field(default_factory=dict)
    capacity: Raw = NULL
    consumes_counters: Raw = NULL
    taints: Raw = NULL
    allow_multiple_allocations: Raw = NULL


class _Pool(_Part):
    name: str
    resource_slice_count: Raw
    generation: int = 0


class _Spec(_Part):
    driver: Raw
    pool: _Pool
    node_name: Annotated[str, msgspec.Meta(min_length=1)]
    devices: tuple[_Device, ...] = ()
    shared_counters: Raw = NULL


class _PartlyDecodedSlice(_Part):
    api_version: Raw
    kind: Literal["ResourceSlice"]
    metadata: ClusterScopedMetadata
    spec: _Spec


_decode_slice = msgspec.msgpack.Decoder(_PartlyDecodedSlice).decode
_slices_by_common_fields: BoundedCache[bytes, ResourceSlice] = BoundedCache(256)


def unpack_slice(packed: bytes, read_uncached: Callable[[bytes], KubeObject]) -> KubeObject:
    """Rebuild a stored slice, calling `read_uncached` on a cache miss and for anything that cannot be cached."""
    try:
        stored = _decode_slice(packed)
    except msgspec.DecodeError:
        return read_uncached(packed)
    spec, pool = stored.spec, stored.spec.pool
    strings = [_take_strings(device) for device in spec.devices]
    key = pack((stored.api_version, spec.driver, pool.resource_slice_count, spec.devices, spec.shared_counters))
    if (cached := _slices_by_common_fields.get(key)) is None:
        read = read_uncached(packed)
        if isinstance(read, ResourceSlice) and len(key) <= _MAX_KEY_BYTES:
            _slices_by_common_fields.remember(key, read)
        return read
    return replace(
        cached,
        meta=stored.metadata.to_meta(),
        packed=packed,
        pool=pool.name,
        generation=pool.generation,
        available_on=NodeAvailability(spec.node_name),
        devices=tuple(map(_with_strings, cached.devices, strings)),
    )


def _take_strings(device: _Device) -> dict[str, str]:
    """The values of the device's string attributes, which are left empty."""
    strings = {}
    for name, attribute in device.attributes.items():
        if attribute.string is not None:
            strings[name], attribute.string = attribute.string, ""
    return strings


def _with_strings(device: Device, strings: dict[str, str]) -> Device:
    if not strings:
        return device
    attributes = list(device.attributes)
    for position, (name, attribute) in enumerate(attributes):
        # An attribute that is the same as in the cached slice is shared with it, which saves memory.
        if name in strings and strings[name] != attribute.values[0]:
            attributes[position] = (name, Attribute("string", (strings[name],)))
    return replace(device, attributes=tuple(attributes))
