"""The forms that Kubernetes gives to names, keys and label values."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple


class Form(NamedTuple):
    noun: str
    fits: Callable[[str], object]
    fix: str


def _form(noun: str, pattern: str, fix: str) -> Form:
    return Form(noun, re.compile(pattern, re.DOTALL).fullmatch, fix)


_LABEL = r"[a-z0-9][-a-z0-9]*+(?<!-)"
_SUBDOMAIN = rf"{_LABEL}(?:\.{_LABEL})*+"
_WORD = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_ENDS = "starting and ending with a letter or digit"
_NUMBER = r"(?:0|[1-9][0-9]*)"
_PRERELEASE = rf"(?:{_NUMBER}|[0-9]*[-A-Za-z][-A-Za-z0-9]*)"

DNS_LABEL = _form("name", rf"(?!.{{64}}){_LABEL}", f"use up to 63 lower-case letters, digits and '-', {_ENDS}")
SUBDOMAIN = _form(
    "name", rf"(?!.{{254}}){_SUBDOMAIN}", f"use up to 253 lower-case letters, digits, '-' and '.', {_ENDS}"
)
PATH_SEGMENT = _form("name", r"(?!\.\.?\Z)[^/%\x00-\x1f\x7f]{1,253}", "use up to 253 characters, without '/' or '%'")
DRIVER = _form("driver name", rf"(?ai)(?!.{{64}}){_SUBDOMAIN}", "use a DNS name of up to 63 characters")
POOL = _form("pool name", rf"(?!.{{254}}){_SUBDOMAIN}(?:/{_SUBDOMAIN})*", "use lower-case DNS names, joined by '/'")
KEY = _form(
    "key",
    rf"(?:(?=[^/]{{1,253}}/){_SUBDOMAIN}/)?{_WORD}",
    f"use up to 63 letters, digits, '-', '_' and '.', {_ENDS}, after an optional prefix such as example.com/",
)
LABEL_VALUE = _form("label value", rf"(?:{_WORD})?", f"use up to 63 letters, digits, '-', '_' and '.', {_ENDS}")
ATTRIBUTE = _form("attribute name", r"(?:[^/]{1,63}/)?[^/]{1,63}", "write it as name or example.com/name")
FULL_ATTRIBUTE = _form("attribute name", r"[^/]{1,63}/[^/]{1,63}", "give its domain, as in gpu.example.com/numa")
SEMVER = _form(
    "semantic version",
    rf"(?!.{{65}}){_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?"
    r"(?:\+[-A-Za-z0-9]+(?:\.[-A-Za-z0-9]+)*)?",
    "use up to 64 characters in the form 1.2.3 or 1.2.3-rc.1",
)
