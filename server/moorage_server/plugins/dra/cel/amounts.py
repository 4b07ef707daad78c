"""Quantities and semantic versions, as selectors see them."""

from __future__ import annotations

import re
from typing import NamedTuple

from moorage_server.model.errors import quote
from moorage_server.model.quantity import NANO, parse_quantity

_NUMBER = r"0|[1-9][0-9]*"
_PRE_RELEASE_PART = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_VERSION = re.compile(
    rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:-({_PRE_RELEASE_PART}(?:\.{_PRE_RELEASE_PART})*))?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)
_NOTATION = re.compile(r"[+-]?0*([0-9]*)\.?([0-9]*)(.*)")


class Amount(NamedTuple):
    nanos: int
    fractional: bool = False
    """Kubernetes goes by notation: to it, 1000m and 1.5Gi are not integers."""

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

    def plus(self, other: Amount, sign: int) -> Amount:
        return Amount(self.nanos + sign * other.nanos, self.fractional or other.fractional)


def amount(text: str) -> Amount:
    return Amount(parse_quantity(text).nanos)


def amount_as_written(text: str) -> Amount:
    """Marks the notations that Kubernetes keeps with a negative scale, or as an arbitrary-precision decimal."""
    nanos = parse_quantity(text).nanos
    whole, fraction, suffix = _NOTATION.findall(text)[0]
    digits = max(len(whole), 1)
    if suffix.endswith("i"):
        return Amount(nanos, bool(fraction) or digits + 3 * "KMGTPE".index(suffix[0]) > 11)
    last_digit = parse_quantity(f"1{suffix}").nanos // 10 ** len(fraction)
    return Amount(nanos, last_digit < NANO or digits + len(fraction) > 18)


class Version(NamedTuple):
    """Without the build part, which no comparison looks at."""

    major: int
    minor: int
    patch: int
    pre_release: str

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}" + (f"-{self.pre_release}" if self.pre_release else "")

    def order(self) -> tuple[object, ...]:
        parts = [(0, int(part)) if part.isdigit() else (1, part) for part in self.pre_release.split(".")]
        return (self.major, self.minor, self.patch, not self.pre_release, parts)


def version(text: str, normalise: bool = False) -> Version:
    match = _VERSION.fullmatch(_normalised(text) if normalise else text)
    if match:
        major, minor, patch, pre_release = match.groups("")
        numbers = (major, minor, patch, *filter(str.isdigit, pre_release.split(".")))
        if all(len(number) <= 20 and int(number) < 2**64 for number in numbers):
            return Version(int(major), int(minor), int(patch), pre_release)
    raise ValueError(f"{quote(text)} is not a semantic version such as '1.2.3'")


def _normalised(text: str) -> str:
    """Drops a leading v and leading zeros, and fills in a missing minor or patch number."""
    parts = [_without_leading_zeros(part) for part in text.removeprefix("v").split(".", 2)]
    return ".".join(parts + ["0"] * (3 - len(parts)))


def _without_leading_zeros(part: str) -> str:
    if len(part) < 2:
        return part
    rest = part.lstrip("0")
    return rest if rest[:1].isdigit() else f"0{rest}"
