"""The Semver type of CEL device selectors, as in `semver('1.2.3')`. It follows Semantic Versioning 2.0.0."""

from __future__ import annotations

import re
from typing import NamedTuple

from moorage_server.model.errors import quote

_NUMBER = r"0|[1-9][0-9]*"
_PRE_RELEASE_PART = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
# Captures the major, minor and patch numbers and the pre-release, but not the build, as in 1.2.3-rc.1+build5.
_VERSION = re.compile(
    rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:-({_PRE_RELEASE_PART}(?:\.{_PRE_RELEASE_PART})*))?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)


class Semver(NamedTuple):
    """A version. Its build metadata is dropped, because no comparison looks at it."""

    major: int
    minor: int
    patch: int
    pre_release: str

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}" + (f"-{self.pre_release}" if self.pre_release else "")

    def sort_key(self) -> tuple[object, ...]:
        """A release sorts after its pre-releases. Within those, numbers sort before words."""
        parts = [(0, int(part)) if part.isdigit() else (1, part) for part in self.pre_release.split(".")]
        return (self.major, self.minor, self.patch, not self.pre_release, parts)


def parse_semver(text: str, normalise: bool = False) -> Semver:
    """With `normalise`, forms such as "v1.02" are accepted too. Raises ValueError."""
    match = _VERSION.fullmatch(_normalised(text) if normalise else text)
    if match:
        major, minor, patch, pre_release = match.groups("")
        numbers = (major, minor, patch, *filter(str.isdigit, pre_release.split(".")))
        # Each number must fit in a uint64, which has at most 20 digits.
        if all(len(number) <= 20 and int(number) < 2**64 for number in numbers):
            return Semver(int(major), int(minor), int(patch), pre_release)
    raise ValueError(f"{quote(text)} is not a semantic version such as '1.2.3'")


def _normalised(text: str) -> str:
    """Drop a leading v and leading zeros, and fill in a missing minor or patch number."""
    parts = [_without_leading_zeros(part) for part in text.removeprefix("v").split(".", 2)]
    return ".".join(parts + ["0"] * (3 - len(parts)))


def _without_leading_zeros(part: str) -> str:
    if len(part) < 2:
        return part
    rest = part.lstrip("0")
    return rest if rest[:1].isdigit() else f"0{rest}"
