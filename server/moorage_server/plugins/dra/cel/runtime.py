"""Runs a compiled CEL device selector on Google's CEL engine, and converts values between Python and the engine.

Kubernetes' own CEL types, such as Quantity and Semver, are protobuf messages inside the engine. The engine compares
messages field by field, so each message holds its value in one canonical form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from cel_expr_python import cel
from google.protobuf.wrappers_pb2 import StringValue

from moorage_server.plugins.dra.cel.errors import EngineError, read_engine_error
from moorage_server.plugins.dra.cel.library import CALLBACKS, TEXT_TYPES, CelSignature
from moorage_server.plugins.dra.cel.literals import LITERALS_VARIABLE
from moorage_server.plugins.dra.cel.proto_schema import declare_messages, message_class
from moorage_server.plugins.dra.cel.quantities import CelQuantity
from moorage_server.plugins.dra.cel.tree import ExprNode, write

MAX_ITERATIONS = 10_000
"""The engine's own fixed limit on the iterations of all loops in one evaluation."""

_FIELDS = {"Quantity": "string canonical 1, bool fractional 2", **dict.fromkeys(TEXT_TYPES, "string canonical 1")}
_POOL = declare_messages("kubernetes", _FIELDS)
_MESSAGES = {name: message_class(_POOL, f"kubernetes.{name}") for name in _FIELDS}
_CONFIG = """
extensions: [{name: bindings}, {name: optional}, {name: strings, version: 2}, {name: lists}, {name: sets},
             {name: two-var-comprehensions}, {name: regex}]
"""


class EvaluationError(Exception):
    """An expression failed while it ran."""

    def __init__(self, message: str, missing_key: str | None = None) -> None:
        super().__init__(message)
        self.missing_key = missing_key
        """Set if the cause was a lookup of a key that a map does not have."""


class CelProgram:
    """An expression that is loaded into the engine and ready to run."""

    __slots__ = ("_expression",)

    def __init__(self, root: ExprNode) -> None:
        self._expression = _environment().deserialize(write(root))

    def run(self, variables: dict[str, Any]) -> cel.Value:
        """Raises EvaluationError."""
        try:
            result = self._expression.eval(data=variables)
            if result.type() == cel.Type.ERROR:
                raise _evaluation_error(read_engine_error(result.value()))
        except (RuntimeError, UnicodeDecodeError) as error:
            raise _evaluation_error(read_engine_error(error)) from error
        return result


def _evaluation_error(error: EngineError) -> EvaluationError:
    if error.too_many_iterations:
        return EvaluationError(f"its loops took more than the limit of {MAX_ITERATIONS:,} turns")
    return EvaluationError(error.message, error.missing_key)


def encode(type_name: str, value: Any) -> Any:
    """Convert a Python value to the engine's form of the named CEL type."""
    if type_name == "string":
        return StringValue(value=value) if "\0" in value else value  # The engine cuts a plain string at a NUL.
    if type_name == "Quantity":
        return _MESSAGES[type_name](canonical=hex(value.nanos), fractional=value.fractional)
    return _MESSAGES[type_name](canonical=str(value)) if type_name in _MESSAGES else value


def _decode(type_name: str, value: Any) -> Any:
    if type_name == "Quantity":
        return CelQuantity(int(value.canonical, 16), value.fractional)
    return TEXT_TYPES[type_name](value.canonical) if type_name in TEXT_TYPES else value


def _dispatcher(signatures: list[CelSignature]) -> Callable[..., Any]:
    """One Python callback for overloads that differ only in their message types, which the engine cannot tell apart."""
    by_messages = {
        tuple(type_name for type_name in signature.parameters if type_name in _MESSAGES): signature
        for signature in signatures
    }
    positions = [index for index, type_name in enumerate(signatures[0].parameters) if type_name in _MESSAGES]

    def call(*args: Any) -> Any:
        type_names = tuple(type(args[index]).__name__ for index in positions)
        chosen = by_messages.get(type_names)
        if chosen is None:
            raise ValueError(f"{signatures[0].name} does not take a {' and a '.join(type_names)}")
        return encode(chosen.result, CALLBACKS[chosen](*map(_decode, chosen.parameters, args)))

    return call


def _runtime_type(type_name: str) -> cel.Type:
    return cel.Type("kubernetes.Quantity") if type_name == "message" else getattr(cel.Type, type_name.upper())


@cache
def _environment() -> cel.Env:
    signatures_by_overload: dict[tuple[str, bool, tuple[str, ...]], list[CelSignature]] = defaultdict(list)
    for entry in CALLBACKS:
        type_names = tuple("message" if type_name in _MESSAGES else type_name for type_name in entry.parameters)
        signatures_by_overload[entry.name, entry.is_method, type_names].append(entry)
    overloads = defaultdict(list)
    for index, ((name, is_method, type_names), signatures) in enumerate(signatures_by_overload.items()):
        parameters = [_runtime_type(type_name) for type_name in type_names]
        overloads[name].append(
            cel.Overload(f"k8s_{index}", cel.Type.DYN, parameters, is_method, _dispatcher(signatures))
        )
    return cel.NewEnv(
        descriptor_pool=_POOL,
        config=cel.NewEnvConfigFromYaml(_CONFIG),
        variables={"device": cel.Type.DYN, LITERALS_VARIABLE: cel.Type.DYN},
        functions=[cel.FunctionDecl(name, declared) for name, declared in overloads.items()],
    )
