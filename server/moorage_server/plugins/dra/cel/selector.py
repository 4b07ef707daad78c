"""Compiled selectors, and their evaluation on one device."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from cel_expr_python import cel

from moorage_server.model.errors import quote
from moorage_server.model.features import Feature, Features
from moorage_server.model.slices import Attribute, Device
from moorage_server.plugins.dra.cel import literals
from moorage_server.plugins.dra.cel.amounts import Amount, version
from moorage_server.plugins.dra.cel.checker import TOO_DEEP, check
from moorage_server.plugins.dra.cel.cost import check_cost
from moorage_server.plugins.dra.cel.errors import SelectorFailed, SelectorInvalid
from moorage_server.plugins.dra.cel.lowering import lower
from moorage_server.plugins.dra.cel.reads import find_reads
from moorage_server.plugins.dra.cel.runtime import MOST_ITERATIONS, EvaluationError, Program, encode
from moorage_server.plugins.dra.cel.shapes import LONGEST_ATTRIBUTE, Shapes, infer
from moorage_server.plugins.dra.cel.tree import Node
from moorage_server.plugins.dra.cel.validation import validate

_ALL_FEATURES = Features()
_LONGEST_LIFTED = 1000
_MISSING_KEY = re.compile(r'Key not found in map : "?(.*?)"?$')

Domains = dict[str, dict[str, Any]]


class _Form:
    """All that compiling an expression gives."""

    __slots__ = ("_lifted", "_programs", "_text", "named", "reads")

    def __init__(self, text: str, features: Features, lifted: bool) -> None:
        root = check(text)
        shapes = infer(root)
        check_cost(root, shapes)
        validate(shapes, features)
        self.named, reads_others = find_reads(root, shapes)
        self.reads = None if reads_others else frozenset(self.named)
        self._text, self._lifted = text, lifted
        try:
            self._programs = {False: self._program(root, shapes, versions=False)}
        except RuntimeError as error:
            raise SelectorInvalid(TOO_DEEP) from error

    def program(self, versions: bool) -> Program:
        """Few selectors ever meet a version, so the tree is made again for those rather than kept for all."""
        if versions not in self._programs:
            root = check(self._text)
            try:
                self._programs[versions] = self._program(root, infer(root), versions)
            except RuntimeError as error:
                raise EvaluationError(TOO_DEEP) from error
        return self._programs[versions]

    def _program(self, root: Node, shapes: Shapes, versions: bool) -> Program:
        lowered = lower(root, shapes, versions)
        return Program(literals.with_variables(lowered) if self._lifted else lowered)


_lifted_form = lru_cache(maxsize=512)(_Form)


class Selector:
    """Safe to share between threads."""

    __slots__ = ("_form", "_lists", "_literals", "expression", "reads")

    expression: str
    reads: frozenset[str] | None
    """The identifiers, without domain, of the attributes and capacities that can decide the result or make it fail.
    None: any can. Beyond these, only the driver and whether the device is shareable matter."""

    def __init__(self, expression: str, features: Features) -> None:
        text, self._literals = literals.lift(expression) if len(expression) <= _LONGEST_LIFTED else (expression, [])
        form = None
        # An error must quote the caller's own text, and the placeholders may cost more than the real strings.
        with suppress(SelectorInvalid):
            form = _lifted_form(text, features, True) if self._literals else None
        self._form = form or _Form(expression, features, False)
        self.expression, self.reads = expression, self._form.reads
        self._lists = features.on(Feature.LIST_ATTRIBUTES)

    def matches(self, driver: str, device: Device) -> bool:
        """Raises SelectorFailed."""
        try:
            variable, has_versions = self._variable(driver, device)
            result = self._form.program(has_versions).run({"device": variable, literals.VARIABLE: self._literals})
            if result.type() != cel.Type.BOOL:
                raise EvaluationError(f"it must give a bool, but gave {result.type().name().lower()}")
        except (EvaluationError, ValueError) as error:
            subject = f"selector {quote(self.expression)} failed on device {quote(device.name)} of {quote(driver)}"
            raise SelectorFailed(f"{subject}: {self._explain(str(error), driver, device)}") from error
        return bool(result.value())

    def _variable(self, driver: str, device: Device) -> tuple[dict[str, Any], bool]:
        """As much of the device as the expression can see, and whether that holds a version."""
        reads, has_versions = self.reads, False
        attributes: Domains = {}
        capacity: Domains = {}
        for name, attribute in device.attributes:
            domain, _, identifier = name.rpartition("/")
            if reads is None or identifier in reads:
                attributes.setdefault(domain or driver, {})[identifier] = self._value(name, attribute)
                has_versions |= attribute.type == "version"
        for name, amount in device.capacity:
            domain, _, identifier = name.rpartition("/")
            if reads is None or identifier in reads:
                capacity.setdefault(domain or driver, {})[identifier] = encode("Quantity", Amount(amount.value.nanos))
        shareable = bool(device.shareable)
        fields = {"attributes": attributes, "capacity": capacity, "allowMultipleAllocations": shareable}
        return {"driver": encode("string", driver), **fields}, has_versions

    def _value(self, name: str, attribute: Attribute) -> Any:
        if attribute.is_list and not self._lists:
            raise ValueError(f"attribute {quote(name)} is a list, and the feature {Feature.LIST_ATTRIBUTES} is off")
        if len(attribute.values) > LONGEST_ATTRIBUTE:
            raise ValueError(f"attribute {quote(name)} has more than {LONGEST_ATTRIBUTE} values")
        if attribute.type == "version":
            values = [encode("Semver", version(str(value))) for value in attribute.values]
        else:
            values = [encode(attribute.type, value) for value in attribute.values]
        return values if attribute.is_list else values[0]

    def _explain(self, problem: str, driver: str, device: Device) -> str:
        if "Iteration budget" in problem:
            return f"its loops took more than the limit of {MOST_ITERATIONS:,} turns"
        missing = _MISSING_KEY.match(problem)
        if not missing:
            return problem
        name = missing[1]
        holder = self._form.named.get(name)
        if holder is None:
            listing = f"attributes: {_names(driver, device.attributes)}; capacities: {_names(driver, device.capacity)}"
            return f"there is no key {quote(name)}; the device has {listing}; test for the key with 'in' first"
        kind, present = (
            ("capacity", device.capacity) if "device.capacity" in holder[:15] else ("attribute", device.attributes)
        )
        holder = holder if holder.isprintable() and len(holder) < 100 else quote(holder)
        guard = f"has({holder}.{name}) or {holder}.?{name}.orValue(...)"
        if not name.isidentifier():
            guard = f"{quote(name)} in {holder}"
        return (
            f"it has no {kind} {quote(name)} in {holder}; it has {_names(driver, present)}; guard the use with {guard}"
        )


def _names(driver: str, entries: tuple[tuple[str, object], ...]) -> str:
    return ", ".join(quote(name if "/" in name else f"{driver}/{name}") for name, _ in entries) or "none"


def compile_selector(expression: str, features: Features = _ALL_FEATURES) -> Selector:
    """Raises SelectorInvalid."""
    return _compiled(expression, features)


# Called with both arguments in place, so that a default and a keyword find the same entry.
_compiled = lru_cache(maxsize=2048)(Selector)
