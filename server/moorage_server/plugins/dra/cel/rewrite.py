"""Rewrites a CEL device selector so that it gives the same result in Google's CEL engine as it does in Kubernetes.

The engine lacks some of Kubernetes' functions, and treats some edge cases differently. Each such call in the syntax
tree is replaced with a template, which is itself written in CEL. This is the last step of compiling a selector.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from moorage_server.plugins.dra.cel.checker import parse, static_type
from moorage_server.plugins.dra.cel.library import MATCH_MARK
from moorage_server.plugins.dra.cel.tree import DOUBLE, DYN, STRING, UINT, ExprNode, string_literal
from moorage_server.plugins.dra.cel.value_info import DevicePart, ValueInfos, as_lookup

# In a template, A, B and C stand for the call's receiver and arguments, in order. A leading underscore becomes @, which
# users cannot write, so a template's variables and helper functions never clash with their names.
_MARK_MATCHES = f"regex.replace(A, B, '{MATCH_MARK}\\\\0{MATCH_MARK}')"
_POSITIONS = "_list.transformList(_i, _item, _item in [_wanted], _i)"
_UNWRAP = "A.map(_each, _each.hasValue(), _each.value())"
_TEMPLATES = {
    (
        "includes",
        2,
    ): "cel.bind(_all, A, cel.bind(_wanted, B, type(_all) == list ? _wanted in _all : _wanted in [_all]))",
    ("isSorted", 1): "_isSorted(A)",
    ("min", 1): "cel.bind(_list, A, _list[_positionOfMin(_list)])",
    ("max", 1): "cel.bind(_list, A, _list[_positionOfMax(_list)])",
    ("find", 2): f"_matches({_MARK_MATCHES}, 1)[?0].orValue('')",
    ("findAll", 2): f"_matches({_MARK_MATCHES}, -1)",
    ("findAll", 3): f"_matches({_MARK_MATCHES}, C)",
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
"""By function name and number of arguments, counting the receiver."""
_INCLUDES_BEFORE_1_37 = (
    "cel.bind(_all, A, cel.bind(_wanted, B, type(_all) != list ? _wanted in [_all]"
    " : size(_all) <= 48 ? _wanted in _all"
    " : _wanted in _all.slice(0, 48) || _fail('includes cannot be applied to a list of more than 48 values')))"
)
_INDEX_OF = {
    name: f"cel.bind(_list, A, cel.bind(_wanted, B, type(_list) == list ? {_POSITIONS}.{end}().orValue(-1)"
    f" : _list.{name}(_wanted)))"
    for name, end in (("indexOf", "first"), ("lastIndexOf", "last"))
}
_SUMS = {UINT: "uint(_sum(A))", DOUBLE: "double(_sum(A))"}

# In Kubernetes, device.attributes["unknown.example.com"] is an empty map rather than an error.
_DOMAIN = "A[?B].orValue({})"
_OPTIONAL_DOMAIN = "A[?B].or(optional.of({}))"

# In Kubernetes, == is an error if a version or a quantity is on its left and another type is on its right. In all other
# cases, values of different types are simply unequal.
_MISMATCH = "_fail('a version or a quantity cannot be compared with another type; use semver() or quantity()')"
_STRICT_EQUALS = (
    "cel.bind(_left, A, cel.bind(_right, B, type(_left) in [kubernetes.Semver, kubernetes.Quantity]"
    f" && type(_left) != type(_right) && _right != null ? {_MISMATCH} : _left == _right))"
)


def rewrite(node: ExprNode, infos: ValueInfos, has_versions: bool, minor: int) -> ExprNode:
    """The tree that gives the results of Kubernetes 1.<minor>.

    Set `has_versions` if an attribute may be a version, since == then needs a template.
    """
    if not node.args or node not in infos:
        return node
    args = [rewrite(arg, infos, has_versions, minor) for arg in node.args]
    if (lookup := as_lookup(node)) and infos[lookup.container].device_part is DevicePart.DOMAIN_MAP:
        return _rewrite_domain_lookup(node, args)
    if node.kind != "call":
        return node.with_args(args)
    if node.name in ("matches", "find", "findAll") and args[1].string_value is None:
        args[1] = _fill_template("_bounded(A)", args[1:])
    elif node.name in ("isInteger", "asInteger"):
        args[0] = _keep_notation(args[0])
    template = _equality_template(node, infos, has_versions) if node.name == "_==_" else _template_for(node, minor)
    return _fill_template(template, args) if template else node.with_args(args)


def _rewrite_domain_lookup(node: ExprNode, args: list[ExprNode]) -> ExprNode:
    if node.kind == "has":
        return _fill_template(f"{_OPTIONAL_DOMAIN}.hasValue()", [*args, string_literal(node.name)])
    if node.kind == "select":
        return _fill_template(_DOMAIN, [*args, string_literal(node.name)])
    return _fill_template(_DOMAIN if node.name == "_[_]" else _OPTIONAL_DOMAIN, args)


def _template_for(call: ExprNode, minor: int) -> str | None:
    """The template that replaces this call, or None if the engine already handles it as Kubernetes does."""
    match call.name:
        case "indexOf" | "lastIndexOf" if len(call.args) == 2 and call.args[0].type != STRING:
            return _INDEX_OF[call.name]
        case "indexOf" | "lastIndexOf" if len(call.args) == 3:
            return _search_from_template(call.name, minor)
        case "includes" if minor < 37:
            return _INCLUDES_BEFORE_1_37
        case "getMilliseconds" if call.args[0].type == static_type("duration('0s')"):
            # Kubernetes gives the whole duration, and the engine only what is left after the seconds.
            return "cel.bind(_span, A, _span.getSeconds() * 1000 + _span.getMilliseconds())"
        case "sum" if call.type == static_type("duration('0s')"):
            return "duration(_sum([duration('0s')] + A))"
        case "sum":
            return _SUMS.get(call.type, "_sum(A)")
        case "string" if call.args[0].type in (static_type("ip('::')"), static_type("cidr('::/0')")):
            return "_string(A)"
    return _TEMPLATES.get((call.name, len(call.args)))


def _search_from_template(name: str, minor: int) -> str:
    """The template for a search in a string from a given position, which may be outside the string."""
    # An empty string is found where the search starts. From 1.38, that position is checked and kept within the text.
    within_text = "_start < 0 ? _fail('the position is negative') : _start > _text.size() ? _text.size() : _start"
    empty = within_text if minor >= 38 else "_start"
    return (
        f"cel.bind(_text, A, cel.bind(_part, B, cel.bind(_start, C, _part == '' ? ({empty})"
        f" : _start >= _text.size() ? -1 : _text.{name}(_part, _start))))"
    )


def _equality_template(call: ExprNode, infos: ValueInfos, has_versions: bool) -> str | None:
    """The template for an ==, or None if it cannot compare a version or a quantity with another type."""
    left, right = call.args
    if left.type == DYN:
        return _STRICT_EQUALS if has_versions or infos[left].device_part is not DevicePart.ATTRIBUTE else None
    strict = right.type == DYN and left.type in (static_type("quantity('1')"), static_type("semver('1.0.0')"))
    return _STRICT_EQUALS if strict else None


def _keep_notation(node: ExprNode) -> ExprNode:
    """Make the quantity() calls in a sum remember how they were written, which isInteger() depends on.

    Everywhere else the notation is dropped, so that equal amounts compare equal.
    """
    if node.kind == "call" and node.name == "quantity":
        return _fill_template("_quantityAsWritten(A)", node.args)
    if node.kind == "call" and node.name in ("add", "sub"):
        return node.with_args([_keep_notation(arg) for arg in node.args])
    return node


def _fill_template(template: str, args: Sequence[ExprNode]) -> ExprNode:
    def substitute(node: ExprNode) -> ExprNode:
        if node.args:
            return node.with_args([substitute(arg) for arg in node.args])
        return args["ABC".index(node.name)] if node.name in ("A", "B", "C") else node

    return substitute(_parse_template(template))


@cache
def _parse_template(template: str) -> ExprNode:
    root = parse(template)
    for node in root.walk():
        node.name = _internal_name(node.name)
        if node.kind == "loop":
            node.value = tuple(map(_internal_name, node.value))
    return root


def _internal_name(name: str) -> str:
    return f"@{name[1:]}" if name.startswith("_") and name[1:].isalpha() else name
