"""A CEL device selector from a DeviceClass or ResourceClaim: compiles it, and evaluates it on one device.

The DRA allocator calls `compile_selector`, which caches its results, and then `Selector.matches` for each device.
"""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

from cel_expr_python import cel

from moorage_server.model.errors import quote
from moorage_server.model.features import Feature, Features
from moorage_server.model.slices import Attribute, Device
from moorage_server.plugins.dra.cel import literals
from moorage_server.plugins.dra.cel.checker import TOO_DEEP, check
from moorage_server.plugins.dra.cel.cost import check_cost
from moorage_server.plugins.dra.cel.errors import SelectorFailed, SelectorInvalid
from moorage_server.plugins.dra.cel.quantities import CelQuantity
from moorage_server.plugins.dra.cel.reads import find_reads
from moorage_server.plugins.dra.cel.rewrite import rewrite
from moorage_server.plugins.dra.cel.runtime import CelProgram, EvaluationError, encode
from moorage_server.plugins.dra.cel.semver import parse_semver
from moorage_server.plugins.dra.cel.tree import ExprNode
from moorage_server.plugins.dra.cel.validation import validate
from moorage_server.plugins.dra.cel.value_info import MAX_ATTRIBUTE_SIZE, ValueInfos, infer_values

_ALL_FEATURES = Features()
_MAX_SHARED_LENGTH = 1000
"""Longer expressions are compiled as they are, without sharing a program with similar ones."""

_ByDomain = dict[str, dict[str, Any]]
"""A device's attributes or capacities as CEL sees them: by domain, and then by name."""


class _CompiledExpression:
    """The result of compiling one text. With placeholders for its strings, it serves many similar selectors."""

    __slots__ = ("_has_placeholders", "_minor", "_programs", "_text", "map_paths", "reads")

    def __init__(self, text: str, features: Features, has_placeholders: bool) -> None:
        root = check(text)
        infos = infer_values(root)
        check_cost(root, infos)
        validate(infos, features)
        reads = find_reads(root, infos)
        self.reads = None if reads.may_read_others else frozenset(reads.named)
        self.map_paths = reads.named
        """For each name that is read, the CEL text of the map that it is read from. Error messages quote it."""
        self._text = text
        self._minor = features.minor
        self._has_placeholders = has_placeholders
        try:
            self._programs = {False: self._make_program(root, infos, has_versions=False)}
        except RuntimeError as error:
            raise SelectorInvalid(TOO_DEEP) from error

    def program(self, has_versions: bool) -> CelProgram:
        """The program for a device. One that has version attributes needs a slower program, with stricter equality."""
        if has_versions not in self._programs:
            # Few selectors ever read a version, so the text is parsed again instead of keeping every syntax tree.
            root = check(self._text)
            try:
                self._programs[has_versions] = self._make_program(root, infer_values(root), has_versions)
            except RuntimeError as error:
                raise EvaluationError(TOO_DEEP) from error
        return self._programs[has_versions]

    def _make_program(self, root: ExprNode, infos: ValueInfos, has_versions: bool) -> CelProgram:
        rewritten = rewrite(root, infos, has_versions, self._minor)
        return CelProgram(literals.replace_placeholders(rewritten) if self._has_placeholders else rewritten)


_compile_shared = lru_cache(maxsize=512)(_CompiledExpression)


class Selector:
    """A compiled selector. It is safe to share between threads."""

    __slots__ = ("_compiled", "_lists_enabled", "_literals", "expression", "reads")

    expression: str
    reads: frozenset[str] | None
    """The names, without their domain, of the attributes and capacities that can affect the result, or None if any can.

    Besides these, the result depends only on the device's driver and on its allowMultipleAllocations.
    """

    def __init__(self, expression: str, features: Features) -> None:
        self.expression = expression
        # From 1.37, a list that a slice already has stays readable when the gate is turned off.
        self._lists_enabled = features.minor >= 37 or features.on(Feature.LIST_ATTRIBUTES)
        self._literals: list[str] = []
        shared = None
        if len(expression) <= _MAX_SHARED_LENGTH:
            text, self._literals = literals.extract_literals(expression)
            if self._literals:
                # If this fails, the real text decides: an error must quote it, and its estimated cost may be lower.
                with suppress(SelectorInvalid):
                    shared = _compile_shared(text, features, has_placeholders=True)
        self._compiled = shared or _CompiledExpression(expression, features, has_placeholders=False)
        self.reads = self._compiled.reads

    def matches(self, driver: str, device: Device) -> bool:
        """Whether the selector accepts the device. Raises SelectorFailed if it gives an error or is not a bool."""
        try:
            variable, has_versions = self._device_variable(driver, device)
            program = self._compiled.program(has_versions)
            result = program.run({"device": variable, literals.LITERALS_VARIABLE: self._literals})
            if result.type() != cel.Type.BOOL:
                raise EvaluationError(f"it must give a bool, but gave {result.type().name().lower()}")
        except (EvaluationError, ValueError) as error:
            problem = str(error)
            if isinstance(error, EvaluationError) and error.missing_key is not None:
                problem = self._explain_missing_key(error.missing_key, driver, device)
            subject = f"selector {quote(self.expression)} failed on device {quote(device.name)} of {quote(driver)}"
            raise SelectorFailed(f"{subject}: {problem}") from error
        return bool(result.value())

    def _device_variable(self, driver: str, device: Device) -> tuple[dict[str, Any], bool]:
        """The CEL variable `device`, with only what the selector can read, and whether that includes a version."""
        reads, has_versions = self.reads, False
        attributes: _ByDomain = {}
        capacity: _ByDomain = {}
        for name, attribute in device.attributes:
            if reads is None or name.rpartition("/")[2] in reads:
                _put(attributes, driver, name, self._attribute_value(name, attribute))
                has_versions |= attribute.type == "version"
        for name, amount in device.capacity:
            if reads is None or name.rpartition("/")[2] in reads:
                _put(capacity, driver, name, encode("Quantity", CelQuantity(amount.value.nanos)))
        shareable = bool(device.shareable)
        variable = {
            "driver": encode("string", driver),
            "attributes": attributes,
            "capacity": capacity,
            "allowMultipleAllocations": shareable,
        }
        return variable, has_versions

    def _attribute_value(self, name: str, attribute: Attribute) -> Any:
        if attribute.is_list and not self._lists_enabled:
            raise ValueError(f"attribute {quote(name)} is a list, and the feature {Feature.LIST_ATTRIBUTES} is off")
        if len(attribute.values) > MAX_ATTRIBUTE_SIZE:
            raise ValueError(f"attribute {quote(name)} has more than {MAX_ATTRIBUTE_SIZE} values")
        if attribute.type == "version":
            values = [encode("Semver", parse_semver(str(value))) for value in attribute.values]
        else:
            values = [encode(attribute.type, value) for value in attribute.values]
        return values if attribute.is_list else values[0]

    def _explain_missing_key(self, name: str, driver: str, device: Device) -> str:
        """Say what the device has instead, and how the selector can test for the key before using it."""
        attributes = _qualified_names(driver, device.attributes)
        capacities = _qualified_names(driver, device.capacity)
        path = self._compiled.map_paths.get(name)
        if path is None:
            listing = f"attributes: {attributes}; capacities: {capacities}"
            return f"there is no key {quote(name)}; the device has {listing}; test for the key with 'in' first"
        kind, present = ("capacity", capacities) if path.startswith("device.capacity") else ("attribute", attributes)
        if not path.isprintable() or len(path) >= 100:
            path = quote(path)
        if name.isidentifier():
            test = f"has({path}.{name}) or {path}.?{name}.orValue(...)"
        else:
            test = f"{quote(name)} in {path}"
        return f"it has no {kind} {quote(name)} in {path}; it has {present}; guard the use with {test}"


def _put(values: _ByDomain, driver: str, name: str, value: Any) -> None:
    """Add an attribute or a capacity. A name with the driver's domain hides the same name without it."""
    domain, _, identifier = name.rpartition("/")
    in_domain = values.setdefault(domain or driver, {})
    if domain or identifier not in in_domain:
        in_domain[identifier] = value


def _qualified_names(driver: str, entries: tuple[tuple[str, object], ...]) -> str:
    return ", ".join(quote(name if "/" in name else f"{driver}/{name}") for name, _ in entries) or "none"


def compile_selector(expression: str, features: Features = _ALL_FEATURES) -> Selector:
    """Compile a selector for a cluster with these feature gates, or get it from the cache. Raises SelectorInvalid."""
    return _cached_selector(expression, features)


# lru_cache tells default, keyword and positional arguments apart, so compile_selector always passes both by position.
_cached_selector = lru_cache(maxsize=2048)(Selector)
