"""Parsing and type checking, against exactly the declarations that Kubernetes has."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from functools import cache
from itertools import product

from cel_expr_python import cel
from google.protobuf.message import DecodeError

from moorage_server.model.errors import quote
from moorage_server.plugins.dra.cel.errors import SelectorInvalid, engine_message
from moorage_server.plugins.dra.cel.library import CALLBACKS, TEXT_TYPES, Signature, signature
from moorage_server.plugins.dra.cel.schema import declare
from moorage_server.plugins.dra.cel.tree import BOOL, DYN, Node, read_checked, read_parsed

LONGEST_EXPRESSION = 10 * 1024
TOO_DEEP = "the expression is nested too deeply; split it into several selectors"
_MOST_OPEN_MAPS = 8

_POOL = declare(
    "kubernetes",
    {
        "DRADevice": "string driver 1, bool allowMultipleAllocations 2,"
        "map:string .google.protobuf.Struct attributes 3, map:string .google.protobuf.Struct capacity 4"
    },
)
# The engine lets no function be declared twice. So those to which Kubernetes adds overloads are left out here, with
# the strings extension, and declared whole below.
_REDECLARED = ("_<_", "_<=_", "_>_", "_>=_", "string")
_EXTENSIONS = ("bindings", "optional", "lists", "sets", "two-var-comprehensions")
_NUMBERS = ("int", "uint", "double")
_ORDERED = (*_NUMBERS, "bool", "string", "bytes", "duration", "timestamp")
_COMPARABLE = {*product(_NUMBERS, _NUMBERS), *zip(_ORDERED, _ORDERED, strict=True)}
_DECLARATIONS = (
    *(f"_{sign}_({one}, {other}) bool" for sign in ("<", "<=", ">", ">=") for one, other in sorted(_COMPARABLE)),
    *(f"string({kind}) string" for kind in (*_ORDERED, "IP", "CIDR")),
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
    *(f"list<{kind}>.isSorted() bool" for kind in _ORDERED),
    *(f"list<{kind}>.{name}() {kind}" for name in ("min", "max") for kind in _ORDERED),
    *(f"list<{kind}>.sum() {kind}" for kind in (*_NUMBERS, "duration")),
    "list<~T>.indexOf(~T) int",
    "list<~T>.lastIndexOf(~T) int",
    "optional.unwrap(list<optional_type<~T>>) list<~T>",
    "list<optional_type<~T>>.unwrapOpt() list<~T>",
    "format.named(string) optional_type<NamedFormat>",
    "NamedFormat.validate(string) optional_type<list<string>>",
    "dyn.includes(dyn) bool",
)
_TESTS_CAPACITY = re.compile(r"has\W+device\W+capacity\s*\)")
_OWN_TYPE = re.compile("|".join(("Quantity", *TEXT_TYPES)))
_POSITION = re.compile(r"ERROR: <input>:(-?\d+):(-?\d+): ")


def check(expression: str) -> Node:
    """The typed tree of an expression that may give a bool."""
    _check_text(expression)
    try:
        if expression.count("{") > _MOST_OPEN_MAPS:
            _check_type_growth(parse(expression))
        # Capacities get their type from a variable named "device.capacity", which has() cannot test.
        compiled = _environment(typed_capacity=not _TESTS_CAPACITY.search(expression)).compile(expression)
        root = read_checked(compiled.serialize())
    except RuntimeError as error:
        raise SelectorInvalid(_explain(str(error))) from error
    except UnicodeDecodeError as error:
        # The engine's message quotes one byte of a character that it did not expect.
        raise SelectorInvalid(_explain(error.object.decode(errors="replace"))) from error
    except DecodeError as error:
        raise SelectorInvalid(TOO_DEEP) from error
    if root.type not in (BOOL, DYN):
        raise SelectorInvalid(f"the expression must give a bool, but gives {compiled.return_type().name().lower()}")
    return root


def parse(expression: str) -> Node:
    return read_parsed(_environment(typed_capacity=True).compile(expression, disable_check=True).serialize())


@cache
def static_type(example: str) -> bytes:
    """The type of one of this package's own expressions, to compare others' with."""
    return read_checked(_environment(typed_capacity=True).compile(example).serialize()).type


def _check_text(expression: str) -> None:
    try:
        length = len(expression.encode())
    except UnicodeEncodeError as error:
        raise SelectorInvalid(f"{quote(expression)} is not valid Unicode") from error
    if length > LONGEST_EXPRESSION:
        raise SelectorInvalid(f"the expression has {length} bytes, and the limit is {LONGEST_EXPRESSION}")


def _check_type_growth(root: Node) -> None:
    """A map whose key type is open, as in {x: x}, can double the size of a type, and the checker has no limit."""
    maps = [node.args[::2] for node in root.walk() if node.kind == "map"]
    if sum(not any(key.kind == "constant" for key in keys) for keys in maps) > _MOST_OPEN_MAPS:
        raise SelectorInvalid(f"the expression has more than {_MOST_OPEN_MAPS} map literals without a literal key")


def _explain(error: str) -> str:
    if "recursion limit" in error:
        return TOO_DEEP
    message = engine_message(error).replace(" (in container '')", "")
    return _POSITION.sub(r"line \1, column \2: ", message)


def _spelt(kind: str) -> str:
    return _OWN_TYPE.sub(r"kubernetes.\g<0>", kind)


def _declare(overload: Signature) -> dict[str, str]:
    parameters = [_spelt(kind) for kind in overload.parameters]
    receiver = f"{parameters.pop(0)}." if overload.member else ""
    name = overload.name.replace(".", "\\.").replace("<", "\\<").replace(">", "\\>")
    return {"signature": f"{receiver}{name}({','.join(parameters)})", "return": _spelt(overload.result)}


@cache
def _environment(*, typed_capacity: bool) -> cel.Env:
    overloads = defaultdict(list)
    for overload in (*map(signature, _DECLARATIONS), *CALLBACKS):
        if not overload.name.startswith("@"):
            overloads[overload.name].append(_declare(overload))
    variables = {"device": "kubernetes.DRADevice"}
    if typed_capacity:
        variables["device.capacity"] = "map<string,map<string,kubernetes.Quantity>>"
    # Only the configuration can declare a function with type parameters.
    config = {
        "stdlib": {"exclude_functions": [{"name": name} for name in _REDECLARED]},
        "extensions": [{"name": name} for name in _EXTENSIONS],
        "variables": [{"name": name, "type": kind} for name, kind in variables.items()],
        "functions": [{"name": name, "overloads": each} for name, each in overloads.items()],
    }
    return cel.NewEnv(
        _POOL, cel.NewEnvConfigFromYaml(json.dumps(config)), options=cel.Options(enable_pratt_parser=True)
    )
