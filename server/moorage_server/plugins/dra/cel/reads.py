"""Finds which of a device's attributes and capacities a CEL selector can read.

Only those are passed to the CEL engine, and devices that agree on them are known to give the same result.

A node is a node of the syntax tree. The DOMAIN_MAPs are device.attributes and device.capacity, and a NAME_MAP has the
entries of one domain, such as device.attributes["gpu.example.com"].
"""

from __future__ import annotations

from typing import NamedTuple

from moorage_server.plugins.dra.cel.tree import ExprNode
from moorage_server.plugins.dra.cel.value_info import DevicePart, Lookup, ValueInfos, as_lookup

_DEVICE_MAPS = (DevicePart.DEVICE, DevicePart.DOMAIN_MAP, DevicePart.NAME_MAP)


class Reads(NamedTuple):
    named: dict[str, str]
    """Each name that is looked up with a literal, and the CEL text of one map in which it is looked up."""
    may_read_others: bool
    """Whether the device's maps are also used in another way, such as in a loop, so that any entry may matter."""


def find_reads(root: ExprNode, infos: ValueInfos) -> Reads:
    """Check every use of the device or one of its maps. Any use but a plain lookup counts as reading everything."""
    named: dict[str, str] = {}
    may_read_others = infos[root].device_part in _DEVICE_MAPS
    for node in infos:
        if node.kind == "bind":  # cel.bind only names a value. The uses of that name are checked like any other.
            continue
        for arg in node.args:
            info = infos[arg]
            if info.device_part not in _DEVICE_MAPS:
                continue
            lookup = _lookup(node, info.device_part)
            if lookup is None or lookup.container is not arg:
                may_read_others = True
            elif lookup.key is None:
                # A computed domain is harmless, because names are tracked without their domain.
                may_read_others |= info.device_part is not DevicePart.DOMAIN_MAP
            elif info.device_part is DevicePart.NAME_MAP:
                named.setdefault(lookup.key, info.path)
    return Reads(named, may_read_others)


def _lookup(node: ExprNode, device_part: DevicePart) -> Lookup | None:
    # `"name" in map` reads one name. `"domain" in device.attributes` is different: it depends on all names in a domain.
    if node.kind == "call" and node.name == "@in" and device_part is DevicePart.NAME_MAP:
        key, container = node.args
        return Lookup(container, key.string_value)
    return as_lookup(node)
