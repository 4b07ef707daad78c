"""The Quantity type of CEL device selectors, as in `quantity('80Gi')`."""

from __future__ import annotations

import re
from typing import NamedTuple

from moorage_server.model.quantity import NANO, parse_quantity

# Captures the whole digits without leading zeros, the decimals and the suffix: "1.5Gi" gives 1, 5 and Gi.
_NOTATION = re.compile(r"[+-]?0*([0-9]*)\.?([0-9]*)(.*)")


class CelQuantity(NamedTuple):
    nanos: int
    """The exact value, in billionths."""
    fractional: bool = False
    """Whether isInteger() is false because of how it was written. To Kubernetes, 1000m and 1.5Gi are not integers."""

    def is_integer(self) -> bool:
        return not self.fractional and self.nanos % NANO == 0 and -(2**63) <= self.nanos // NANO < 2**63

    def as_integer(self) -> int:
        if not self.is_integer():
            raise ValueError("the quantity cannot be converted to an integer")
        return self.nanos // NANO

    def as_float(self) -> float:
        try:
            return self.nanos / NANO
        except OverflowError:
            return float("inf" if self.nanos > 0 else "-inf")

    def add(self, other: CelQuantity) -> CelQuantity:
        return CelQuantity(self.nanos + other.nanos, self.fractional or other.fractional)

    def subtract(self, other: CelQuantity) -> CelQuantity:
        return CelQuantity(self.nanos - other.nanos, self.fractional or other.fractional)


def quantity(text: str) -> CelQuantity:
    """Parse a quantity and forget its notation, so that equal amounts compare equal."""
    return CelQuantity(parse_quantity(text).nanos)


def quantity_as_written(text: str) -> CelQuantity:
    """Parse a quantity for isInteger() or asInteger(), whose results depend on the notation.

    It is `fractional` if Kubernetes would store it with a negative scale, or as an arbitrary-precision decimal.
    """
    nanos = parse_quantity(text).nanos
    whole, fraction, suffix = _NOTATION.findall(text)[0]
    digits = max(len(whole), 1)
    # Kubernetes keeps a quantity as an int64 only if it has few digits: 11 with Ki, three fewer for each larger binary
    # suffix, and 18 with a decimal suffix.
    if suffix.endswith("i"):
        return CelQuantity(nanos, bool(fraction) or digits + 3 * "KMGTPE".index(suffix[0]) > 11)
    last_digit_nanos = parse_quantity(f"1{suffix}").nanos // 10 ** len(fraction)
    return CelQuantity(nanos, last_digit_nanos < NANO or digits + len(fraction) > 18)
