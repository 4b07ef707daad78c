"""The environment in which lowered expressions run, and the values that cross into it.

Kubernetes' own types are protobuf messages there. The engine compares messages field by field, so each holds its
value in one canonical form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from cel_expr_python import cel
from google.protobuf.wrappers_pb2 import StringValue

from moorage_server.plugins.dra.cel.amounts import Amount
from moorage_server.plugins.dra.cel.errors import engine_message
from moorage_server.plugins.dra.cel.library import CALLBACKS, TEXT_TYPES, Signature
from moorage_server.plugins.dra.cel.literals import VARIABLE
from moorage_server.plugins.dra.cel.schema import declare, message_class
from moorage_server.plugins.dra.cel.tree import Node, write

MOST_ITERATIONS = 10_000
"""The engine's fixed limit, over all loops of one evaluation."""

_FIELDS = {"Quantity": "string canonical 1, bool fractional 2", **dict.fromkeys(TEXT_TYPES, "string canonical 1")}
_POOL = declare("kubernetes", _FIELDS)
_MESSAGES = {name: message_class(_POOL, f"kubernetes.{name}") for name in _FIELDS}
_CONFIG = """
extensions: [{name: bindings}, {name: optional}, {name: strings, version: 2}, {name: lists}, {name: sets},
             {name: two-var-comprehensions}, {name: regex}]
"""


class EvaluationError(Exception):
    """The engine's message, made readable."""


class Program:
    __slots__ = ("_expression",)

    def __init__(self, root: Node) -> None:
        self._expression = _environment().deserialize(write(root))

    def run(self, variables: dict[str, Any]) -> cel.Value:
        try:
            result = self._expression.eval(data=variables)
            if result.type() == cel.Type.ERROR:
                raise EvaluationError(engine_message(result.value()))
        except RuntimeError as error:
            raise EvaluationError(engine_message(str(error))) from error
        except UnicodeDecodeError as error:
            raise EvaluationError(engine_message(error.object.decode(errors="replace"))) from error
        return result


def encode(kind: str, value: Any) -> Any:
    """A Python value as the engine must be given it, to see a value of this CEL type."""
    if kind == "string":
        return StringValue(value=value) if "\0" in value else value  # The engine cuts a plain string at a NUL.
    if kind == "Quantity":
        return _MESSAGES[kind](canonical=hex(value.nanos), fractional=value.fractional)
    return _MESSAGES[kind](canonical=str(value)) if kind in _MESSAGES else value


def _decode(kind: str, value: Any) -> Any:
    if kind == "Quantity":
        return Amount(int(value.canonical, 16), value.fractional)
    return TEXT_TYPES[kind](value.canonical) if kind in TEXT_TYPES else value


def _dispatcher(candidates: list[Signature]) -> Callable[..., Any]:
    """To the engine all messages are one type, so overloads that differ only in those are told apart here."""
    by_messages = {
        tuple(kind for kind in candidate.parameters if kind in _MESSAGES): candidate for candidate in candidates
    }
    positions = [index for index, kind in enumerate(candidates[0].parameters) if kind in _MESSAGES]

    def call(*args: Any) -> Any:
        kinds = tuple(type(args[index]).__name__ for index in positions)
        chosen = by_messages.get(kinds)
        if chosen is None:
            raise ValueError(f"{candidates[0].name} does not take a {' and a '.join(kinds)}")
        return encode(chosen.result, CALLBACKS[chosen](*map(_decode, chosen.parameters, args)))

    return call


def _runtime_type(kind: str) -> cel.Type:
    return cel.Type("kubernetes.Quantity") if kind == "message" else getattr(cel.Type, kind.upper())


@cache
def _environment() -> cel.Env:
    groups: dict[tuple[str, bool, tuple[str, ...]], list[Signature]] = defaultdict(list)
    for each in CALLBACKS:
        kinds = tuple("message" if kind in _MESSAGES else kind for kind in each.parameters)
        groups[each.name, each.member, kinds].append(each)
    overloads = defaultdict(list)
    for index, ((name, member, kinds), candidates) in enumerate(groups.items()):
        parameters = [_runtime_type(kind) for kind in kinds]
        overloads[name].append(cel.Overload(f"k8s_{index}", cel.Type.DYN, parameters, member, _dispatcher(candidates)))
    return cel.NewEnv(
        descriptor_pool=_POOL,
        config=cel.NewEnvConfigFromYaml(_CONFIG),
        variables={"device": cel.Type.DYN, VARIABLE: cel.Type.DYN},
        functions=[cel.FunctionDecl(name, each) for name, each in overloads.items()],
    )
