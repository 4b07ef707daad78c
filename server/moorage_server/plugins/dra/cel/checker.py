"""Parses a CEL device selector and checks its types, against the same variables and functions as Kubernetes declares.

This is the first step of compiling a selector. The engine's environment here is used only for checking. `runtime` has a
different one, in which expressions run.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from functools import cache
from itertools import product

from cel_expr_python import cel
from google.protobuf.message import DecodeError

from moorage_server.model.errors import quote
from moorage_server.plugins.dra.cel.errors import SelectorInvalid, read_engine_error
from moorage_server.plugins.dra.cel.library import CALLBACKS, TEXT_TYPES, CelSignature, parse_signature
from moorage_server.plugins.dra.cel.proto_schema import declare_messages
from moorage_server.plugins.dra.cel.tree import BOOL, DYN, ExprNode, read_checked, read_parsed

MAX_EXPRESSION_BYTES = 10 * 1024
TOO_DEEP = "the expression is nested too deeply; split it into several selectors"
_MAX_COMPUTED_KEY_MAPS = 8

_POOL = declare_messages(
    "kubernetes",
    {
        "DRADevice": "string driver 1, bool allowMultipleAllocations 2,"
        "map:string .google.protobuf.Struct attributes 3, map:string .google.protobuf.Struct capacity 4"
    },
)
# The engine does not allow a function to be declared twice. So the standard functions to which Kubernetes adds
# overloads are excluded, as is the strings extension, and all their overloads are listed in _DECLARATIONS.
_REDECLARED = ("_<_", "_<=_", "_>_", "_>=_", "string")
_EXTENSIONS = ("bindings", "optional", "lists", "sets", "two-var-comprehensions")
_NUMBERS = ("int", "uint", "double")
_ORDERED = (*_NUMBERS, "bool", "string", "bytes", "duration", "timestamp")
_COMPARABLE = {*product(_NUMBERS, _NUMBERS), *zip(_ORDERED, _ORDERED, strict=True)}
_DECLARATIONS = (
    *(f"_{sign}_({one}, {other}) bool" for sign in ("<", "<=", ">", ">=") for one, other in sorted(_COMPARABLE)),
    *(f"string({type_name}) string" for type_name in (*_ORDERED, "IP", "CIDR")),
    *(f"string.{name}() string" for name in ("lowerAscii", "upperAscii", "trim")),
    *(f"string.{name}(string{start}) int" for name in ("indexOf", "lastIndexOf") for start in ("", ", int")),
    *(f"string.{name}(string{limit}) list<string>" for name in ("split", "findAll") for limit in ("", ", int")),
    "string.charAt(int) string",
    "string.find(string) string",
    "string.format(list<dyn>) string",
    "string.replace(string, string) string",
    "string.replace(string, string, int) string",
    "string.substring(int) string",
    "string.substring(int, int) string",
    "strings.quote(string) string",
    "list<string>.join() string",
    "list<string>.join(string) string",
    *(f"list<{type_name}>.isSorted() bool" for type_name in _ORDERED),
    *(f"list<{type_name}>.{name}() {type_name}" for name in ("min", "max") for type_name in _ORDERED),
    *(f"list<{type_name}>.sum() {type_name}" for type_name in (*_NUMBERS, "duration")),
    "list<~T>.indexOf(~T) int",
    "list<~T>.lastIndexOf(~T) int",
    "optional.unwrap(list<optional_type<~T>>) list<~T>",
    "list<optional_type<~T>>.unwrapOpt() list<~T>",
    "format.named(string) optional_type<NamedFormat>",
    "NamedFormat.validate(string) optional_type<list<string>>",
    "dyn.includes(dyn) bool",
)
"""The functions that are not in library.CALLBACKS, because the engine has them or `rewrite` replaces them."""
# Matches has(device.capacity), with any spacing.
_HAS_DEVICE_CAPACITY = re.compile(r"has\W+device\W+capacity\s*\)")
_KUBERNETES_TYPE = re.compile("|".join(("Quantity", *TEXT_TYPES)))


def check(expression: str) -> ExprNode:
    """Parse and type-check a selector, which must be able to give a bool. Raises SelectorInvalid."""
    _check_text(expression)
    try:
        if expression.count("{") > _MAX_COMPUTED_KEY_MAPS:
            _check_type_growth(parse(expression))
        # Capacities get their type from a variable named "device.capacity", but has() cannot be applied to a variable.
        compiled = _environment(typed_capacity=not _HAS_DEVICE_CAPACITY.search(expression)).compile(expression)
        root = read_checked(compiled.serialize())
    except (RuntimeError, UnicodeDecodeError) as error:
        engine_error = read_engine_error(error)
        raise SelectorInvalid(TOO_DEEP if engine_error.too_deep else engine_error.message) from error
    except DecodeError as error:  # Protobuf has a limit on nesting too.
        raise SelectorInvalid(TOO_DEEP) from error
    if root.type not in (BOOL, DYN):
        raise SelectorInvalid(f"the expression must give a bool, but gives {compiled.return_type().name().lower()}")
    return root


def parse(expression: str) -> ExprNode:
    """The syntax tree of an expression, without checking its types."""
    return read_parsed(_environment(typed_capacity=True).compile(expression, disable_check=True).serialize())


@cache
def static_type(example: str) -> bytes:
    """The type of an example expression such as "quantity('1')", to compare with ExprNode.type."""
    return read_checked(_environment(typed_capacity=True).compile(example).serialize()).type


def _check_text(expression: str) -> None:
    try:
        length = len(expression.encode())
    except UnicodeEncodeError as error:
        raise SelectorInvalid(f"{quote(expression)} is not valid Unicode") from error
    if length > MAX_EXPRESSION_BYTES:
        raise SelectorInvalid(f"the expression has {length} bytes, and the limit is {MAX_EXPRESSION_BYTES}")


def _check_type_growth(root: ExprNode) -> None:
    """Limit maps such as {x: x}. Each can double the size of a type, and the engine's checker has no limit on that."""
    # A map node's arguments alternate between keys and values.
    keys_by_map = [node.args[::2] for node in root.walk() if node.kind == "map"]
    without_literal_key = [keys for keys in keys_by_map if not any(key.kind == "constant" for key in keys)]
    if len(without_literal_key) > _MAX_COMPUTED_KEY_MAPS:
        raise SelectorInvalid(
            f"the expression has more than {_MAX_COMPUTED_KEY_MAPS} map literals without a literal key"
        )


def _qualified(type_name: str) -> str:
    return _KUBERNETES_TYPE.sub(r"kubernetes.\g<0>", type_name)


def _overload_config(overload: CelSignature) -> dict[str, str]:
    """One overload, in the form that the engine's configuration takes."""
    parameters = [_qualified(type_name) for type_name in overload.parameters]
    receiver = f"{parameters.pop(0)}." if overload.is_method else ""
    name = overload.name.replace(".", "\\.").replace("<", "\\<").replace(">", "\\>")
    return {"signature": f"{receiver}{name}({','.join(parameters)})", "return": _qualified(overload.result)}


@cache
def _environment(*, typed_capacity: bool) -> cel.Env:
    overloads = defaultdict(list)
    for overload in (*map(parse_signature, _DECLARATIONS), *CALLBACKS):
        if not overload.name.startswith("@"):
            overloads[overload.name].append(_overload_config(overload))
    variables = {"device": "kubernetes.DRADevice"}
    if typed_capacity:
        variables["device.capacity"] = "map<string,map<string,kubernetes.Quantity>>"
    # Only the configuration can declare a function with type parameters.
    config = {
        "stdlib": {"exclude_functions": [{"name": name} for name in _REDECLARED]},
        "extensions": [{"name": name} for name in _EXTENSIONS],
        "variables": [{"name": name, "type": type_name} for name, type_name in variables.items()],
        "functions": [{"name": name, "overloads": declared} for name, declared in overloads.items()],
    }
    return cel.NewEnv(
        _POOL, cel.NewEnvConfigFromYaml(json.dumps(config)), options=cel.Options(enable_pratt_parser=True)
    )
