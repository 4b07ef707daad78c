"""Parses and formats Kubernetes quantities such as "500m" or "2Gi", with exact integer arithmetic."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from functools import lru_cache

from moorage_server.model.base import Value
from moorage_server.model.errors import quote

NANO = 10**9
_MAX_LENGTH = 256
_MAX_EXPONENT = 1000

_MAX_BINARY_NANOS = (2**63 - 1) * NANO
_BINARY_SUFFIXES = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_DECIMAL_POWERS = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_DECIMAL_SUFFIXES = {power: suffix for suffix, power in _DECIMAL_POWERS.items()}
_GRAMMAR = re.compile(r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE]i)|[eE]([+-]?[0-9]+)|([numkMGTPE]?))")
_BYTE_RESOURCES = ("memory", "ephemeral-storage", "storage", "hugepages-")
_BINARY_UNITS = {suffix: 1024**power for power, suffix in enumerate(_BINARY_SUFFIXES)}
_DECIMAL_UNITS = {suffix: 10**power for suffix, power in _DECIMAL_POWERS.items() if power >= 0}
_CPU_UNITS = {"m": 1, "": 1000}
_MAX_READABLE = 100_000
"""A number of this size is too long to compare at a glance."""


class Quantity(Value, frozen=True):
    """Kubernetes' resource.Quantity. `str` gives its canonical form."""

    nanos: int
    """The amount in billionths of a unit, which is the finest precision that Kubernetes keeps."""
    format: str = "DecimalSI"
    """DecimalSI, BinarySI or DecimalExponent. It decides only how the amount is written."""

    @property
    def whole(self) -> int:
        """The amount in units, rounded away from zero."""
        return _divide_away_from_zero(self.nanos, NANO)

    @property
    def millis(self) -> int:
        """The amount in thousandths, rounded away from zero."""
        return _divide_away_from_zero(self.nanos, NANO // 1000)

    def __str__(self) -> str:
        if self.nanos == 0:
            return "0"
        if self.format == "BinarySI" and self.nanos % NANO == 0 and abs(self.nanos) >= 1024 * NANO:
            number, index = self.nanos // NANO, 0
            while number % 1024 == 0 and index < len(_BINARY_SUFFIXES) - 1:
                number, index = number // 1024, index + 1
            return f"{number}{_BINARY_SUFFIXES[index]}"
        number, power = self.nanos, -9
        while number % 1000 == 0:
            number, power = number // 1000, power + 3
        if power and (self.format == "DecimalExponent" or power not in _DECIMAL_SUFFIXES):
            return f"{number}e{power}"
        return f"{number}{_DECIMAL_SUFFIXES[power]}"


def parse_quantity(value: str | int | float) -> Quantity:
    """Parse a string or a number, or raise ValueError.

    As in Kubernetes, an amount finer than a billionth is rounded away from zero, and an amount with a binary suffix is
    capped at 2^63 - 1.
    """
    if isinstance(value, str):
        return _parse(value)
    if type(value) is int:
        # A decimal digit is worth a little over three bits.
        if value.bit_length() > 3 * _MAX_LENGTH:
            raise ValueError("the number is too large for a quantity")
        return Quantity(value * NANO)
    if type(value) is float and math.isfinite(value):
        return _parse(str(int(value)) if value.is_integer() and abs(value) < 1e21 else repr(value))
    raise ValueError(f"{quote(value)} is not a quantity")


def format_amount(resource: str, amount: int) -> str:
    """Write a node's or pod's amount as a quantity. `amount` is in millicores for CPU, and otherwise in whole units."""
    if resource == "cpu":
        return str(Quantity(amount * (NANO // 1000)))
    if not resource.startswith(_BYTE_RESOURCES):
        return str(amount)
    binary, decimal = str(Quantity(amount * NANO, "BinarySI")), str(Quantity(amount * NANO))
    # Prefer a binary suffix such as Gi, unless the decimal form is clearly shorter.
    return binary if binary.endswith("i") and len(binary) <= len(decimal) + 1 else decimal


def format_comparable(resource: str, first: int, *others: int) -> list[str]:
    """Write amounts of a resource in the unit that suits the first, as in 2500Gi and 1968.29Gi.

    They are rounded, but never so far that two different amounts look equal, or that one looks like zero. An amount
    that is far too large or small for that unit gets a unit of its own.
    """
    amounts = (first, *others)
    if resource != "cpu" and not resource.startswith(_BYTE_RESOURCES):
        return [str(amount) for amount in amounts]
    shared = _unit_for(resource, first)
    readable = range(shared[1] // 1000, shared[1] * _MAX_READABLE)
    units = [shared if abs(amount) in readable else _unit_for(resource, amount) for amount in amounts]
    places = 3 if resource == "cpu" else 2
    while True:
        texts = [_in_unit(amount, *unit, places) for amount, unit in zip(amounts, units, strict=True)]
        if len({"0", *texts}) == len({0, *amounts}):
            return texts
        places += 1


def _unit_for(resource: str, amount: int) -> tuple[str, int]:
    """A unit's suffix and size: the one that a manifest would use for the amount, or else the largest within it."""
    units = _CPU_UNITS if resource == "cpu" else _BINARY_UNITS | _DECIMAL_UNITS
    exact = format_amount(resource, amount).lstrip("-0123456789")
    if exact in units and abs(amount) < _MAX_READABLE * units[exact]:
        return exact, units[exact]
    ascending = list((_CPU_UNITS if resource == "cpu" else _BINARY_UNITS).items())
    # Nodes are sold by the Gi, so Ti and above are used only for an amount that is too long in Gi.
    return next(
        (unit for unit in ascending if abs(amount) < unit[1] * (_MAX_READABLE if unit[0] == "Gi" else 1024)),
        ascending[-1],
    )


def _in_unit(amount: int, suffix: str, size: int, places: int) -> str:
    whole, fraction = divmod(round(Fraction(abs(amount) * 10**places, size)), 10**places)
    number = f"{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")
    return number if number == "0" else f"{'-' * (amount < 0)}{number}{suffix}"


@lru_cache(maxsize=8192)
def _parse(text: str) -> Quantity:
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"{quote(text)} is longer than the {_MAX_LENGTH} characters that a quantity may have")
    match = _GRAMMAR.fullmatch(text) if text else None
    if match is None:
        raise ValueError(f"{quote(text)} is not a quantity")
    sign, whole, fraction, binary, exponent, decimal = match.groups("")
    number = int(whole + fraction or "0")
    power = int(exponent) if exponent else _DECIMAL_POWERS[decimal]
    if abs(power) > _MAX_EXPONENT:
        raise ValueError(f"{quote(text)} has an exponent beyond {_MAX_EXPONENT}")
    # Each binary suffix is 2^10 times the one before it.
    number <<= 10 * _BINARY_SUFFIXES.index(binary)
    # Scale to billionths, allowing for the decimal point that `number` leaves out.
    power += 9 - len(fraction)
    nanos = number * 10**power if power >= 0 else _divide_away_from_zero(number, 10**-power)
    style = "DecimalExponent" if exponent else "DecimalSI"
    if binary:
        nanos = min(nanos, _MAX_BINARY_NANOS)
        style = "DecimalSI" if 0 < nanos < NANO else "BinarySI"
    return Quantity(-nanos if sign == "-" else nanos, style)


def _divide_away_from_zero(number: int, divisor: int) -> int:
    return number // divisor if number < 0 else -(-number // divisor)
