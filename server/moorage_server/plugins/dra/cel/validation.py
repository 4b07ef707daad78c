"""What Kubernetes refuses at compile time although it type-checks."""

from __future__ import annotations

import re

from moorage_server.model.errors import quote
from moorage_server.model.features import Feature, Features
from moorage_server.plugins.dra.cel.checker import static_type
from moorage_server.plugins.dra.cel.errors import SelectorInvalid
from moorage_server.plugins.dra.cel.runtime import EvaluationError, Program
from moorage_server.plugins.dra.cel.shapes import Role, Shapes, looked_up
from moorage_server.plugins.dra.cel.tree import BOOL, BYTES, DOUBLE, DYN, INT, STRING, UINT, Node, string

_CONVERSIONS = frozenset({"int", "uint", "double", "bool", "string", "bytes", "duration", "timestamp", "dyn"})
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


def validate(shapes: Shapes, features: Features) -> None:
    formatted: set[Node] = set()
    for node in reversed(shapes):  # Parents come before their children.
        if features.disabled:
            _check_features(node, shapes, features)
        if node.kind in ("list", "map") and node not in formatted:
            _check_one_type(node)
        elif node.kind != "call":
            continue
        elif node.name in _CONVERSIONS and _is_constant(node):
            _try(node, f"{node.name}() cannot convert its constant")
        elif node.name in ("matches", "find", "findAll") and (pattern := node.args[1].text) is not None:
            _try(Node("call", "matches", [string(""), string(pattern)], True), f"the pattern {quote(pattern)} is wrong")
        elif node.name == "format":
            formatted.update(node.walk())
            _check_format(*node.args)


def _check_features(node: Node, shapes: Shapes, features: Features) -> None:
    lookup = looked_up(node)
    if lookup and lookup[1] == "allowMultipleAllocations" and shapes[lookup[0]].role is Role.DEVICE:
        _require(Feature.CONSUMABLE_CAPACITY, features, "device.allowMultipleAllocations")
    elif node.kind == "call" and node.name == "includes":
        _require(Feature.LIST_ATTRIBUTES, features, "includes()")
    elif node.kind == "loop" and node.args[0].type == DYN and shapes[node.args[0]].role is Role.ATTRIBUTE:
        _require(Feature.LIST_ATTRIBUTES, features, "a loop over an attribute")


def _require(feature: Feature, features: Features, what: str) -> None:
    if not features.on(feature):
        raise SelectorInvalid(f"{what} needs the feature {feature}, which is off in this cluster")


def _check_one_type(literal: Node) -> None:
    columns = [literal.args] if literal.kind == "list" else [literal.args[::2], literal.args[1::2]]
    for column in columns:
        optional = literal.value if column is columns[-1] else ()
        if len({item.type for index, item in enumerate(column) if index not in optional}) > 1:
            raise SelectorInvalid(f"a {literal.kind} literal mixes types; wrap each item in dyn() if that is meant")


def _is_constant(node: Node) -> bool:
    return node.kind == "constant" or (node.kind == "call" and node.name in _CONVERSIONS and _is_constant(node.args[0]))


def _try(constant: Node, problem: str) -> None:
    try:
        Program(constant).run({})
    except EvaluationError as error:
        raise SelectorInvalid(f"{problem}: {error}") from error


def _check_format(template: Node, values: Node) -> None:
    if template.text is None or values.kind != "list":
        return
    clauses = [match[1] for match in _CLAUSE.finditer(template.text) if match[1] is not None]
    subject = f"the format {quote(template.text)}"
    if len(clauses) != len(values.args):
        raise SelectorInvalid(f"{subject} has {len(clauses)} clauses, but is given {len(values.args)} values")
    for index, (clause, value) in enumerate(zip(clauses, values.args, strict=True)):
        if clause == "s":
            fits = value.type not in (static_type("quantity('1')"), static_type("semver('1.0.0')"))
        else:
            fits = clause in _CLAUSE_TYPES and value.type in (DYN, *_CLAUSE_TYPES[clause])
        if not fits:
            raise SelectorInvalid(f"{subject} cannot write value {index + 1} with {quote('%' + clause)}")
