"""Refuses the CEL device selectors that Kubernetes refuses at compile time even though their types are correct.

These are: use of a feature gate that is off or of a function that the cluster's release lacks, list or map literals
that mix types, constants that cannot be converted, invalid regular expressions, and format strings that do not match
their arguments.
"""

from __future__ import annotations

import re

from moorage_server.model.errors import quote
from moorage_server.model.features import Feature, Features
from moorage_server.plugins.dra.cel.checker import static_type
from moorage_server.plugins.dra.cel.errors import SelectorInvalid
from moorage_server.plugins.dra.cel.runtime import CelProgram, EvaluationError
from moorage_server.plugins.dra.cel.tree import BOOL, BYTES, DOUBLE, DYN, INT, STRING, UINT, ExprNode, string_literal
from moorage_server.plugins.dra.cel.value_info import DevicePart, ValueInfos, as_lookup

_FIRST_MINOR = {"isMask": 38}
"""The functions that older releases lack, each with the first release that has it."""
_CONVERSIONS = frozenset({"int", "uint", "double", "bool", "string", "bytes", "duration", "timestamp", "dyn"})
# A clause of a format string, such as %d or %.2f, with its letter captured. %% matches but captures nothing.
_CLAUSE = re.compile(r"%(?:%|(?:\.[0-9]+)?(.?))", re.DOTALL)
_CLAUSE_TYPES = {
    "d": (INT, UINT),
    "o": (INT, UINT),
    "f": (DOUBLE, STRING),
    "e": (DOUBLE, STRING),
    "b": (INT, UINT, BOOL),
    "x": (INT, UINT, STRING, BYTES),
    "X": (INT, UINT, STRING, BYTES),
}
"""The types that each clause of a format string accepts, such as %d. %s is handled separately."""


def validate(infos: ValueInfos, features: Features) -> None:
    """Check every node in `infos`. Raises SelectorInvalid."""
    inside_format_call: set[ExprNode] = set()  # The list of values for format() may mix types.
    for node in reversed(infos):  # Parents come before their children.
        if features.disabled:
            _check_features(node, infos, features)
        if node.kind in ("list", "map") and node not in inside_format_call:
            _check_same_types(node)
        elif node.kind != "call":
            continue
        elif features.minor < _FIRST_MINOR.get(node.name, 0):
            needed = f"{node.name}() needs Kubernetes 1.{_FIRST_MINOR[node.name]}"
            raise SelectorInvalid(f"{needed}, and this cluster has 1.{features.minor}")
        elif node.name in _CONVERSIONS and _is_constant(node):
            _require_evaluates(node, f"{node.name}() cannot convert its constant")
        elif node.name in ("matches", "find", "findAll") and (pattern := node.args[1].string_value) is not None:
            trial = ExprNode("call", "matches", [string_literal(""), string_literal(pattern)], value=True)
            _require_evaluates(trial, f"the pattern {quote(pattern)} is wrong")
        elif node.name == "format":
            inside_format_call.update(node.walk())
            _check_format(*node.args)


def _check_features(node: ExprNode, infos: ValueInfos, features: Features) -> None:
    lookup = as_lookup(node)
    if lookup and lookup.key == "allowMultipleAllocations" and infos[lookup.container].device_part is DevicePart.DEVICE:
        _require(Feature.CONSUMABLE_CAPACITY, features, "device.allowMultipleAllocations")
    elif node.kind == "call" and node.name == "includes" and features.minor < 37:
        # From 1.37 it is part of the list library, which no gate controls.
        _require(Feature.LIST_ATTRIBUTES, features, "includes()")
    elif node.kind == "loop" and node.args[0].type == DYN and infos[node.args[0]].device_part is DevicePart.ATTRIBUTE:
        _require(Feature.LIST_ATTRIBUTES, features, "a loop over an attribute")


def _require(feature: Feature, features: Features, what: str) -> None:
    if not features.on(feature):
        raise SelectorInvalid(f"{what} needs the feature {feature}, which is off in this cluster")


def _check_same_types(literal: ExprNode) -> None:
    """A list's items must have one type, as must a map's keys and a map's values. Optional entries are exempt."""
    groups = [literal.args] if literal.kind == "list" else [literal.args[::2], literal.args[1::2]]
    for group in groups:
        # `value` has the indexes of the optional entries. In a map, only their values are exempt.
        optional = literal.value if group is groups[-1] else ()
        if len({item.type for index, item in enumerate(group) if index not in optional}) > 1:
            raise SelectorInvalid(f"a {literal.kind} literal mixes types; wrap each item in dyn() if that is meant")


def _is_constant(node: ExprNode) -> bool:
    return node.kind == "constant" or (node.kind == "call" and node.name in _CONVERSIONS and _is_constant(node.args[0]))


def _require_evaluates(constant: ExprNode, problem: str) -> None:
    try:
        CelProgram(constant).run({})
    except EvaluationError as error:
        raise SelectorInvalid(f"{problem}: {error}") from error


def _check_format(template: ExprNode, values: ExprNode) -> None:
    if template.string_value is None or values.kind != "list":
        return
    clauses = [match[1] for match in _CLAUSE.finditer(template.string_value) if match[1] is not None]
    subject = f"the format {quote(template.string_value)}"
    if len(clauses) != len(values.args):
        raise SelectorInvalid(f"{subject} has {len(clauses)} clauses, but is given {len(values.args)} values")
    for index, (clause, value) in enumerate(zip(clauses, values.args, strict=True)):
        if clause == "s":
            fits = value.type not in (static_type("quantity('1')"), static_type("semver('1.0.0')"))
        else:
            fits = clause in _CLAUSE_TYPES and value.type in (DYN, *_CLAUSE_TYPES[clause])
        if not fits:
            raise SelectorInvalid(f"{subject} cannot write value {index + 1} with {quote('%' + clause)}")
