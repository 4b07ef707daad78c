"""Static analysis of a CEL device selector: what is known about each subexpression before any device is seen.

For each node of the syntax tree, it infers how large the value can be, and whether it is a part of the `device`
variable. The sizes are used to estimate the selector's cost. The parts are used to find which attributes it reads.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from moorage_server.plugins.dra.cel.tree import BOOL, DOUBLE, INT, STRING, UINT, ExprNode

UNBOUNDED = 10**9
MAX_ATTRIBUTE_SIZE = 64
"""The most characters or list items in an attribute. The cost estimate does not hold for larger ones."""
LOOKUPS = frozenset({"_[_]", "_[?_]", "_?._"})
"""CEL's internal names for the operators a[b], a[?b] and a.?b."""
_MAX_FORMATTED_LENGTH = 1400  # A double with 1,000 decimal places.


class DevicePart(Enum):
    DEVICE = auto()
    """The variable `device` itself."""
    DOMAIN_MAP = auto()
    """device.attributes or device.capacity, whose keys are domains."""
    NAME_MAP = auto()
    """The entries of one domain, such as device.attributes["gpu.example.com"]."""
    ATTRIBUTE = auto()
    """The value of one attribute."""


class Lookup(NamedTuple):
    container: ExprNode
    key: str | None
    """None unless the key is a field name or a string literal."""


class ValueInfo(Struct, frozen=True, gc=False):
    """What is known about one value. An optional is described by the value that it may hold."""

    size: int
    """The most characters, list items or map entries that it can have."""
    weight: int
    """The cost of reading all of it: one for each value at any depth, and one for each ten characters."""
    item: ValueInfo | None = None
    """Describes a list's items or a map's values."""
    key: ValueInfo | None = None
    device_part: DevicePart | None = None
    path: str = ""
    """For a DOMAIN_MAP or a NAME_MAP, how it is written in CEL."""


def _string_info(size: int) -> ValueInfo:
    size = min(size, UNBOUNDED)
    return ValueInfo(size, 1 + size // 10)


def _collection_info(size: int, item: ValueInfo | None, key: ValueInfo | None = None) -> ValueInfo:
    size = min(size, UNBOUNDED)
    item = item or SCALAR
    entry_weight = item.weight + (key.weight if key else 0)
    return ValueInfo(size, min(1 + size * entry_weight, UNBOUNDED), item, key)


SCALAR = ValueInfo(size=1, weight=1)

# Kubernetes limits a device to 32 attributes and capacities, 64 characters in a name or value, and 48 values in all.
_NAME = _string_info(64)
_ATTRIBUTE = ValueInfo(MAX_ATTRIBUTE_SIZE, 48, _NAME, device_part=DevicePart.ATTRIBUTE)
_DEVICE_WEIGHT = 1000


def _domain_map_info(field: str, value: ValueInfo) -> ValueInfo:
    path = f"device.{field}"
    names = ValueInfo(32, _DEVICE_WEIGHT, item=value, key=_NAME, device_part=DevicePart.NAME_MAP, path=f"{path}[...]")
    return ValueInfo(32, _DEVICE_WEIGHT, item=names, key=_NAME, device_part=DevicePart.DOMAIN_MAP, path=path)


_FIELDS = {
    "driver": _NAME,
    "allowMultipleAllocations": SCALAR,
    "attributes": _domain_map_info("attributes", _ATTRIBUTE),
    "capacity": _domain_map_info("capacity", SCALAR),
}


def _upper_bound(*infos: ValueInfo | None) -> ValueInfo:
    """Describes a value that may be any one of these."""
    present = list({id(info): info for info in infos if info}.values())
    if len(present) < 2:
        return present[0] if present else SCALAR
    items, keys = [info.item for info in present], [info.key for info in present]
    part = next((info for info in present if info.device_part), SCALAR)
    return ValueInfo(
        max(info.size for info in present),
        max(info.weight for info in present),
        _upper_bound(*items) if any(items) else None,
        _upper_bound(*keys) if any(keys) else None,
        part.device_part,
        part.path,
    )


_DEVICE = ValueInfo(4, _DEVICE_WEIGHT, _upper_bound(*_FIELDS.values()), _NAME, DevicePart.DEVICE)

ValueInfos = dict[ExprNode, ValueInfo]


def infer_values(root: ExprNode) -> ValueInfos:
    """Describe every node that can be evaluated. In the result, each node comes after its arguments."""
    infos: ValueInfos = {}
    _infer(root, {"device": _DEVICE}, infos)
    return infos


def as_lookup(node: ExprNode) -> Lookup | None:
    """The container and the key, if the node is a field selection, a has() or an index operation."""
    if node.kind in ("select", "has"):
        return Lookup(node.args[0], node.name)
    if node.kind == "call" and node.name in LOOKUPS:
        return Lookup(node.args[0], node.args[1].string_value)
    return None


def _infer(node: ExprNode, scope: dict[str, ValueInfo], infos: ValueInfos) -> ValueInfo:
    """Describe the node and its descendants, and add them to `infos`. `scope` describes the variables."""
    match node.kind:
        case "constant":
            info = _string_info(len(node.value)) if isinstance(node.value, str | bytes) else SCALAR
        case "ident":
            info = scope.get(node.name, SCALAR)
        case "bind":
            _, value, _, _, body = node.args
            info = _infer(body, {**scope, node.name: _infer(value, scope, infos)}, infos)
        case "loop":
            info = _infer_loop(node, scope, infos)
        case _:
            info = _operation_info(node, [_infer(arg, scope, infos) for arg in node.args])
    infos[node] = info
    return info


def _infer_loop(node: ExprNode, scope: dict[str, ValueInfo], infos: ValueInfos) -> ValueInfo:
    """A loop is what macros such as all() and map() expand to. `node.name` is its accumulator variable."""
    items_node, start_node, condition_node, step_node, result_node = node.args
    items = _infer(items_node, scope, infos)
    inner = dict(scope)
    first_variable, second_variable = node.value
    if second_variable:
        inner[first_variable] = items.key or SCALAR
        inner[second_variable] = items.item or SCALAR
    else:
        inner[first_variable] = _loop_variable_info(items)
    inner[node.name] = _infer(start_node, scope, infos)
    _infer(condition_node, inner, infos)
    step = _infer(step_node, inner, infos)
    # The accumulator starts empty, so `step` describes what one iteration adds to it.
    total = _collection_info(items.size * step.size, step.item, step.key) if step.item else step
    return _infer(result_node, {**scope, node.name: total}, infos)


def _loop_variable_info(items: ValueInfo) -> ValueInfo:
    """A loop visits a map's keys or a list's items. Only the device's own maps are certain to be maps."""
    if items.key and items.device_part in (DevicePart.DOMAIN_MAP, DevicePart.NAME_MAP):
        return items.key
    return _upper_bound(items.key, items.item)


def _operation_info(node: ExprNode, args: list[ValueInfo]) -> ValueInfo:
    if node.type in (BOOL, INT, UINT, DOUBLE):
        return SCALAR
    if lookup := as_lookup(node):
        return _lookup_info(args[0], lookup.key)
    if node.kind == "list":
        return _collection_info(len(args), _upper_bound(*args))
    if node.kind == "map":
        return _collection_info(len(args) // 2, _upper_bound(*args[1::2]), _upper_bound(*args[::2]))
    info = _call_info(node, args)
    return _string_info(info.size) if node.type == STRING else info


def _lookup_info(container: ValueInfo, key: str | None) -> ValueInfo:
    if container is _DEVICE and key in _FIELDS:
        return _FIELDS[key]
    item = container.item or SCALAR
    if container.device_part is DevicePart.DOMAIN_MAP and key is not None:
        return replace(item, path=f"{container.path}[{key!r}]")
    return item


def _call_info(node: ExprNode, args: list[ValueInfo]) -> ValueInfo:
    """Describe the result of a function, given its arguments. A method's receiver is its first argument."""
    first = args[0] if args else SCALAR
    match node.name:
        case "_+_":
            return _concatenated(first, args[1])
        case "cel.@mapInsert":
            return _concatenated(first, args[1] if len(args) == 2 else _collection_info(1, args[2], args[1]))
        case "_?_:_":
            return _upper_bound(*args[1:])
        case "first" | "last" | "min" | "max":
            return first.item or SCALAR
        case "string" | "cidr" | "ip":
            return _string_info(max(first.size, 64))
        case "bytes" | "strings.quote" | "getEscapedPath":
            # At worst a character has four bytes, each escaped as three characters, and there are two quotes.
            return _string_info(12 * first.size + 2)
        case "replace":
            return _string_info(first.size + (first.size // len(node.args[1].string_value or " ") + 1) * args[2].size)
        case "join":
            return _string_info(first.size * ((first.item or SCALAR).size + sum(arg.size for arg in args[1:])))
        case "format":
            return _string_info(first.size + args[1].size * _MAX_FORMATTED_LENGTH + 400 * args[1].weight)
        case "split" | "findAll":
            return ValueInfo(first.size + 1, first.size + 1 + first.weight, _string_info(first.size))
        case "getQuery":
            values = ValueInfo(first.size, 2 * first.size, _string_info(first.size))
            return ValueInfo(first.size, 3 * first.size, values, _string_info(first.size))
        case "validate":
            return _collection_info(1, _NAME)
        case "lists.range":
            count = node.args[0]
            return _collection_info(max(count.value, 0) if count.kind == "constant" else UNBOUNDED, SCALAR)
        case "flatten":
            return ValueInfo(first.weight, first.weight, _upper_bound(*_nested_items(first)))
        case "orValue" | "or":
            return _upper_bound(*args)
    return first  # Every other function returns nothing larger than its first argument.


def _concatenated(one: ValueInfo, other: ValueInfo) -> ValueInfo:
    both = _upper_bound(one, other)
    return ValueInfo(
        min(one.size + other.size, UNBOUNDED), min(one.weight + other.weight, UNBOUNDED), both.item, both.key
    )


def _nested_items(info: ValueInfo) -> list[ValueInfo]:
    return [info.item, *_nested_items(info.item)] if info.item else []
