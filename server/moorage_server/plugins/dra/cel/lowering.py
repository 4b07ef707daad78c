"""Rewrites a checked expression into one that means in the engine what the original means in Kubernetes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from moorage_server.plugins.dra.cel.checker import parse, static_type
from moorage_server.plugins.dra.cel.library import MATCH_MARK
from moorage_server.plugins.dra.cel.shapes import Role, Shapes, looked_up
from moorage_server.plugins.dra.cel.tree import DOUBLE, DYN, STRING, UINT, Node, string

# In a template, A, B and C stand for the call's receiver and arguments, and a leading underscore for @.
_MARKED = f"regex.replace(A, B, '{MATCH_MARK}\\\\0{MATCH_MARK}')"
_POSITIONS = "_list.transformList(_i, _item, _item in [_wanted], _i)"
_UNWRAP = "A.map(_each, _each.hasValue(), _each.value())"
_TEMPLATES = {
    ("includes", 2): "cel.bind(_all, A, cel.bind(_wanted, B, type(_all) != list ? _wanted in [_all]"
    " : size(_all) <= 48 ? _wanted in _all"
    " : _wanted in _all.slice(0, 48) || _fail('includes cannot be applied to a list of more than 48 values')))",
    ("isSorted", 1): "_isSorted(A)",
    ("min", 1): "cel.bind(_list, A, _list[_positionOfMin(_list)])",
    ("max", 1): "cel.bind(_list, A, _list[_positionOfMax(_list)])",
    ("find", 2): f"_matches({_MARKED}, 1)[?0].orValue('')",
    ("findAll", 2): f"_matches({_MARKED}, -1)",
    ("findAll", 3): f"_matches({_MARKED}, C)",
    **{
        (name, 3): "cel.bind(_text, A, cel.bind(_part, B, cel.bind(_start, C,"
        f" _part == '' ? _start : _start >= _text.size() ? -1 : _text.{name}(_part, _start))))"
        for name in ("indexOf", "lastIndexOf")
    },
    # The engine refuses a range that ends where the text does.
    ("substring", 3): "cel.bind(_text, A, cel.bind(_start, B, cel.bind(_end, C,"
    " _end == _text.size() ? _text.substring(_start) : _text.substring(_start, _end))))",
    ("optional.unwrap", 1): _UNWRAP,
    ("unwrapOpt", 1): _UNWRAP,
    ("format.named", 1): "cel.bind(_name, A, _isFormat(_name) ? optional.of(_format(_name)) : optional.none())",
    ("validate", 2): "optional.ofNonZeroValue(_complaints(A, B))",
    ("cel.@mapInsert", 2): "_merge(A, B)",
    ("cel.@mapInsert", 3): "_merge(A, {B: C})",
}
_INDEX_OF = {
    name: f"cel.bind(_list, A, cel.bind(_wanted, B, type(_list) == list ? {_POSITIONS}.{end}().orValue(-1)"
    f" : _list.{name}(_wanted)))"
    for name, end in (("indexOf", "first"), ("lastIndexOf", "last"))
}
_SUMS = {UINT: "uint(_sum(A))", DOUBLE: "double(_sum(A))"}

# A domain that the device lacks reads as an empty map.
_DOMAIN = "A[?B].orValue({})"
_OPTIONAL_DOMAIN = "A[?B].or(optional.of({}))"

# A version or a quantity on the left of == refuses any other type. Everywhere else, other types are just unequal.
_MISMATCH = "_fail('a version or a quantity cannot be compared with another type; use semver() or quantity()')"
_STRICT_EQUALS = (
    "cel.bind(_left, A, cel.bind(_right, B, type(_left) in [kubernetes.Semver, kubernetes.Quantity]"
    f" && type(_left) != type(_right) && _right != null ? {_MISMATCH} : _left == _right))"
)


def lower(node: Node, shapes: Shapes, versions: bool) -> Node:
    """`versions` says whether an attribute may be a version, which makes == on attributes dearer."""
    if not node.args or node not in shapes:
        return node
    args = [lower(arg, shapes, versions) for arg in node.args]
    if (lookup := looked_up(node)) and shapes[lookup[0]].role is Role.DOMAINS:
        return _lower_domain(node, args)
    if node.kind != "call":
        return node.having(args)
    if node.name in ("matches", "find", "findAll") and args[1].text is None:
        args[1] = _fill("_bounded(A)", args[1:])
    elif node.name in ("isInteger", "asInteger"):
        args[0] = _as_written(args[0])
    template = _equality(node, shapes, versions) if node.name == "_==_" else _template(node)
    return _fill(template, args) if template else node.having(args)


def _lower_domain(node: Node, args: list[Node]) -> Node:
    if node.kind == "has":
        return _fill(f"{_OPTIONAL_DOMAIN}.hasValue()", [*args, string(node.name)])
    if node.kind == "select":
        return _fill(_DOMAIN, [*args, string(node.name)])
    return _fill(_DOMAIN if node.name == "_[_]" else _OPTIONAL_DOMAIN, args)


def _template(call: Node) -> str | None:
    match call.name:
        case "indexOf" | "lastIndexOf" if len(call.args) == 2 and call.args[0].type != STRING:
            return _INDEX_OF[call.name]
        case "sum" if call.type == static_type("duration('0s')"):
            return "duration(_sum([duration('0s')] + A))"
        case "sum":
            return _SUMS.get(call.type, "_sum(A)")
        case "string" if call.args[0].type in (static_type("ip('::')"), static_type("cidr('::/0')")):
            return "_string(A)"
    return _TEMPLATES.get((call.name, len(call.args)))


def _equality(call: Node, shapes: Shapes, versions: bool) -> str | None:
    left, right = call.args
    if left.type == DYN:
        return _STRICT_EQUALS if versions or shapes[left].role is not Role.ATTRIBUTE else None
    strict = right.type == DYN and left.type in (static_type("quantity('1')"), static_type("semver('1.0.0')"))
    return _STRICT_EQUALS if strict else None


def _as_written(node: Node) -> Node:
    """Keeps the notation of the quantities in a sum. Elsewhere it is dropped, so that equal amounts compare equal."""
    if node.kind == "call" and node.name == "quantity":
        return _fill("_quantityAsWritten(A)", node.args)
    if node.kind == "call" and node.name in ("add", "sub"):
        return node.having([_as_written(arg) for arg in node.args])
    return node


def _fill(template: str, args: Sequence[Node]) -> Node:
    def substitute(node: Node) -> Node:
        if node.args:
            return node.having([substitute(arg) for arg in node.args])
        return args["ABC".index(node.name)] if node.name in ("A", "B", "C") else node

    return substitute(_parsed(template))


@cache
def _parsed(template: str) -> Node:
    root = parse(template)
    for node in root.walk():
        node.name = _hidden(node.name)
        if node.kind == "loop":
            node.value = tuple(map(_hidden, node.value))
    return root


def _hidden(name: str) -> str:
    return f"@{name[1:]}" if name.startswith("_") and name[1:].isalpha() else name
