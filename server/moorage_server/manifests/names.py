"""The syntax that Kubernetes requires of names, label keys and label values. `Fields.name` validates against these."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from moorage_server.model.label_names import (
    DNS_LABEL_PATTERN,
    LABEL_KEY_PATTERN,
    LABEL_VALUE_PATTERN,
    SUBDOMAIN_PATTERN,
)


class NameFormat(NamedTuple):
    """A syntax rule, with the words for its error: "... is not a valid <noun>; <fix>"."""

    noun: str
    matches: Callable[[str], object]
    fix: str


def _format(noun: str, pattern: str, fix: str) -> NameFormat:
    return NameFormat(noun, re.compile(pattern, re.DOTALL).fullmatch, fix)


_ENDS = "starting and ending with a letter or digit"
_NUMBER = r"(?:0|[1-9][0-9]*)"
# One dot-separated part of a pre-release, such as the "rc" or the "1" of 1.2.3-rc.1.
_PRERELEASE = rf"(?:{_NUMBER}|[0-9]*[-A-Za-z][-A-Za-z0-9]*)"

# A leading `(?!.{64})` limits a name to 63 characters, and likewise for other lengths.
DNS_LABEL = _format(
    "name", rf"(?!.{{64}}){DNS_LABEL_PATTERN}", f"use up to 63 lower-case letters, digits and '-', {_ENDS}"
)
SUBDOMAIN = _format(
    "name", rf"(?!.{{254}}){SUBDOMAIN_PATTERN}", f"use up to 253 lower-case letters, digits, '-' and '.', {_ENDS}"
)
# Anything that can be one segment of a URL path, such as "system:web", but not "." or "..".
PATH_SEGMENT = _format("name", r"(?!\.\.?\Z)[^/%\x00-\x1f\x7f]{1,253}", "use up to 253 characters, without '/' or '%'")
DRIVER = _format("driver name", rf"(?ai)(?!.{{64}}){SUBDOMAIN_PATTERN}", "use a DNS name of up to 63 characters")
POOL = _format(
    "pool name", rf"(?!.{{254}}){SUBDOMAIN_PATTERN}(?:/{SUBDOMAIN_PATTERN})*", "use lower-case DNS names, joined by '/'"
)
LABEL_KEY = _format(
    "key",
    LABEL_KEY_PATTERN,
    f"use up to 63 letters, digits, '-', '_' and '.', {_ENDS}, after an optional prefix such as example.com/",
)
LABEL_VALUE = _format("label value", LABEL_VALUE_PATTERN, f"use up to 63 letters, digits, '-', '_' and '.', {_ENDS}")
ATTRIBUTE = _format("attribute name", r"(?:[^/]{1,63}/)?[^/]{1,63}", "write it as name or example.com/name")
FULL_ATTRIBUTE = _format("attribute name", r"[^/]{1,63}/[^/]{1,63}", "give its domain, as in gpu.example.com/numa")
SEMVER = _format(
    "semantic version",
    rf"(?!.{{65}}){_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?"
    r"(?:\+[-A-Za-z0-9]+(?:\.[-A-Za-z0-9]+)*)?",
    "use up to 64 characters in the form 1.2.3 or 1.2.3-rc.1",
)
