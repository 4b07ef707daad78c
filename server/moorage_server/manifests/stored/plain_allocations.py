"""Rebuilds the stored allocation of a hold, with a shortcut for the usual kind: devices or shares on one node.

The structs refuse every other field, and such an allocation is read by `read_allocation`, which gives the same result
for the usual kind too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from moorage_server.manifests.claims import read_allocation
from moorage_server.model.claims import Allocation, DeviceResult
from moorage_server.model.quantity import parse_quantity
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm

ConsumedCounters = tuple[tuple[str, str, int], ...] | None


class _Part(Struct, gc=False, rename="camel", forbid_unknown_fields=True):
    """The base of the structs."""


class _Result(_Part):
    request: str
    driver: str
    pool: str
    device: str
    share_id: str = msgspec.field(default="", name="shareID")
    consumed_capacity: dict[str, str] | None = None


class _Devices(_Part):
    results: tuple[_Result, ...]


class _NodeName(_Part):
    key: Literal["metadata.name"]
    operator: Literal["In"]
    values: tuple[str]


class _Term(_Part):
    match_fields: tuple[_NodeName]


class _Selector(_Part):
    node_selector_terms: tuple[_Term]


class _PlainAllocation(_Part):
    devices: _Devices
    node_selector: _Selector


_decode_plain = msgspec.json.Decoder(_PlainAllocation).decode


def unpack_allocation(text: bytes, counters: Sequence[ConsumedCounters]) -> Allocation:
    """`text` is an AllocationResult as JSON, and `counters` has each device's `DeviceResult.counters`."""
    try:
        plain = _decode_plain(text)
    except msgspec.ValidationError:
        allocation = read_allocation(msgspec.json.decode(text))
        results = [replace(result, counters=each) for result, each in zip(allocation.results, counters, strict=True)]
        return replace(allocation, results=tuple(results), text=text)
    results = [_result(result, each) for result, each in zip(plain.devices.results, counters, strict=True)]
    node_names = plain.node_selector.node_selector_terms[0].match_fields[0].values
    return Allocation(tuple(results), _selector_of(node_names), text)


def _result(plain: _Result, counters: ConsumedCounters) -> DeviceResult:
    consumed: tuple[tuple[str, int], ...] = ()
    if plain.consumed_capacity:
        consumed = tuple(sorted((name, parse_quantity(text).nanos) for name, text in plain.consumed_capacity.items()))
    return DeviceResult(
        plain.request, plain.driver, plain.pool, plain.device, False, plain.share_id, consumed, counters=counters
    )


@lru_cache(maxsize=8192)
def _selector_of(node_names: tuple[str]) -> NodeSelector:
    return NodeSelector((NodeSelectorTerm((), (Expression("metadata.name", "In", node_names),)),))
