"""What can be known of each value before any device is seen: how large it can be, and which part of the device."""

from __future__ import annotations

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from moorage_server.plugins.dra.cel.tree import BOOL, DOUBLE, INT, STRING, UINT, Node

UNBOUNDED = 10**9
LONGEST_ATTRIBUTE = 64
"""In characters or items. Costs are estimated for no more."""
LOOKUPS = frozenset({"_[_]", "_[?_]", "_?._"})
_LONGEST_FORMATTED_VALUE = 1400  # A double with 1,000 decimal places.


class Role(Enum):
    DEVICE = auto()
    DOMAINS = auto()
    """device.attributes or device.capacity."""
    NAMES = auto()
    """One domain of either."""
    ATTRIBUTE = auto()


class Shape(Struct, frozen=True, gc=False):
    """An optional has the shape of its value."""

    size: int
    """The most characters, items or entries."""
    weight: int
    """The cost of visiting all of it: one for each value, and for each ten characters."""
    item: Shape | None = None
    key: Shape | None = None
    role: Role | None = None
    path: str = ""
    """For DOMAINS and NAMES, how to write it in CEL."""


def text(size: int) -> Shape:
    size = min(size, UNBOUNDED)
    return Shape(size, 1 + size // 10)


def collection(size: int, item: Shape | None, key: Shape | None = None) -> Shape:
    size, each = min(size, UNBOUNDED), (item or SCALAR).weight + (key.weight if key else 0)
    return Shape(size, min(1 + size * each, UNBOUNDED), item or SCALAR, key)


# Kubernetes' limits on a device: 32 attributes and capacities, names and values of 64 characters, 48 values in all.
SCALAR = Shape(1, 1)
_NAME = text(64)
_ATTRIBUTE = Shape(LONGEST_ATTRIBUTE, 48, _NAME, role=Role.ATTRIBUTE)
_DEVICE_WEIGHT = 1000


def _domains(field: str, value: Shape) -> Shape:
    names = Shape(32, _DEVICE_WEIGHT, value, _NAME, Role.NAMES, f"device.{field}[...]")
    return Shape(32, _DEVICE_WEIGHT, names, _NAME, Role.DOMAINS, f"device.{field}")


_FIELDS = {
    "driver": _NAME,
    "allowMultipleAllocations": SCALAR,
    "attributes": _domains("attributes", _ATTRIBUTE),
    "capacity": _domains("capacity", SCALAR),
}


def union(*shapes: Shape | None) -> Shape:
    """A shape that covers each of these."""
    present = list({id(shape): shape for shape in shapes if shape}.values())
    if len(present) < 2:
        return present[0] if present else SCALAR
    items, keys = [shape.item for shape in present], [shape.key for shape in present]
    part = next((shape for shape in present if shape.role), SCALAR)
    return Shape(
        max(shape.size for shape in present),
        max(shape.weight for shape in present),
        union(*items) if any(items) else None,
        union(*keys) if any(keys) else None,
        part.role,
        part.path,
    )


_DEVICE = Shape(4, _DEVICE_WEIGHT, union(*_FIELDS.values()), _NAME, Role.DEVICE)

Shapes = dict[Node, Shape]


def infer(root: Node) -> Shapes:
    """The shape of every node that can be evaluated."""
    shapes: Shapes = {}
    _infer(root, {"device": _DEVICE}, shapes)
    return shapes


def looked_up(node: Node) -> tuple[Node, str | None] | None:
    """If the node looks something up: where, and the key if that is a string literal."""
    if node.kind in ("select", "has"):
        return node.args[0], node.name
    if node.kind == "call" and node.name in LOOKUPS:
        return node.args[0], node.args[1].text
    return None


def _infer(node: Node, scope: dict[str, Shape], shapes: Shapes) -> Shape:
    match node.kind:
        case "constant":
            shape = text(len(node.value)) if isinstance(node.value, str | bytes) else SCALAR
        case "ident":
            shape = scope.get(node.name, SCALAR)
        case "bind":
            shape = _infer(node.args[4], {**scope, node.name: _infer(node.args[1], scope, shapes)}, shapes)
        case "loop":
            shape = _loop(node, scope, shapes)
        case _:
            shape = _result(node, [_infer(arg, scope, shapes) for arg in node.args])
    shapes[node] = shape
    return shape


def _loop(node: Node, scope: dict[str, Shape], shapes: Shapes) -> Shape:
    over, start = (_infer(arg, scope, shapes) for arg in node.args[:2])
    first, second = node.value
    variables = {first: over.key or SCALAR, second: over.item or SCALAR} if second else {first: _element(over)}
    inner = {**scope, **variables, node.name: start}
    _infer(node.args[2], inner, shapes)
    step = _infer(node.args[3], inner, shapes)
    # The accumulator starts empty, so the step's shape is what one turn adds.
    total = collection(over.size * step.size, step.item, step.key) if step.item else step
    return _infer(node.args[4], {**scope, node.name: total}, shapes)


def _element(over: Shape) -> Shape:
    """A map gives its keys and a list its items. Only the device's maps are known for certain to be maps."""
    return over.key if over.key and over.role in (Role.DOMAINS, Role.NAMES) else union(over.key, over.item)


def _result(node: Node, args: list[Shape]) -> Shape:
    if node.type in (BOOL, INT, UINT, DOUBLE):
        return SCALAR
    if lookup := looked_up(node):
        return _entry(args[0], lookup[1])
    if node.kind == "list":
        return collection(len(args), union(*args))
    if node.kind == "map":
        return collection(len(args) // 2, union(*args[1::2]), union(*args[::2]))
    shape = _call(node, args)
    return text(shape.size) if node.type == STRING else shape


def _entry(container: Shape, key: str | None) -> Shape:
    if container is _DEVICE and key in _FIELDS:
        return _FIELDS[key]
    item = container.item or SCALAR
    if container.role is Role.DOMAINS and key is not None:
        return replace(item, path=f"{container.path}[{key!r}]")
    return item


def _call(node: Node, args: list[Shape]) -> Shape:
    first = args[0] if args else SCALAR
    match node.name:
        case "_+_":
            return _joined(first, args[1])
        case "cel.@mapInsert":
            return _joined(first, args[1] if len(args) == 2 else collection(1, args[2], args[1]))
        case "_?_:_":
            return union(*args[1:])
        case "first" | "last" | "min" | "max":
            return first.item or SCALAR
        case "string" | "cidr" | "ip":
            return text(max(first.size, 64))
        case "bytes" | "strings.quote" | "getEscapedPath":
            return text(12 * first.size + 2)
        case "replace":
            return text(first.size + (first.size // len(node.args[1].text or " ") + 1) * args[2].size)
        case "join":
            return text(first.size * ((first.item or SCALAR).size + sum(arg.size for arg in args[1:])))
        case "format":
            return text(first.size + args[1].size * _LONGEST_FORMATTED_VALUE + 400 * args[1].weight)
        case "split" | "findAll":
            return Shape(first.size + 1, first.size + 1 + first.weight, text(first.size))
        case "getQuery":
            values = Shape(first.size, 2 * first.size, text(first.size))
            return Shape(first.size, 3 * first.size, values, text(first.size))
        case "validate":
            return collection(1, _NAME)
        case "lists.range":
            count = node.args[0]
            return collection(max(count.value, 0) if count.kind == "constant" else UNBOUNDED, SCALAR)
        case "flatten":
            return Shape(first.weight, first.weight, union(*_nested(first)))
        case "orValue" | "or":
            return union(*args)
    return first  # Every other function gives at most its first argument, in size and in content.


def _joined(one: Shape, other: Shape) -> Shape:
    both = union(one, other)
    return Shape(min(one.size + other.size, UNBOUNDED), min(one.weight + other.weight, UNBOUNDED), both.item, both.key)


def _nested(shape: Shape) -> list[Shape]:
    return [shape.item, *_nested(shape.item)] if shape.item else []
